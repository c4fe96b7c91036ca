"""What every request passes through: its record, its turn, the API key, and the answer to a failure."""

import asyncio
import base64
import hashlib
import hmac
import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from http import HTTPMethod

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from conversation.protocols.call import ErrorForm, Failure
from conversation.server.failures import describe
from conversation.server.metrics import Metrics
from conversation.server.visit import UNANSWERED, Visit

logger = logging.getLogger("conversation.server")

_OPEN_ROUTES = ("/health", "/ui")
_BROWSER_ROUTES = ("/docs", "/openapi.json")
OTHER_ROUTE = "other"


class Recorder:
    """Gives each request a `Visit`, and logs and counts it once."""

    def __init__(self, app: ASGIApp, metrics: Metrics, error_forms: Mapping[str, ErrorForm]) -> None:
        """`error_forms` has every route, and `OTHER_ROUTE`."""
        self._app, self._metrics, self._error_forms = app, metrics, error_forms

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "OTHER"
        route = self._route(scope["path"].removeprefix(scope.get("root_path", "")) or "/")
        visit = scope["visit"] = Visit(method, route, self._error_forms[route])

        async def send_and_note(message: Message) -> None:
            if message["type"] == "http.response.start":
                visit.status = message["status"]
            await send(message)

        try:
            await self._app(scope, receive, send_and_note)
        finally:
            self._metrics.count(visit)
            logger.info("%s", visit.log_line())

    def _route(self, path: str) -> str:
        """One of ours, never a path that the user made up."""
        if path.startswith(("/ui/", "/docs/", "/v1/models/")):
            return "/v1/models" if path.startswith("/v1") else f"/{path.split('/')[1]}"
        return path if path in self._error_forms else OTHER_ROUTE


class Turnstile:
    """Lets in one request for each turn of the event loop, so that /health never waits behind a crowd."""

    def __init__(self, app: ASGIApp) -> None:
        self._app, self._turn = app, asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["visit"].route != "/health":
            async with self._turn:
                await asyncio.sleep(0)
        await self._app(scope, receive, send)


class Answerer:
    """Answers whatever a route raises, so that no exception's text reaches the web server's log."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        visit: Visit = scope["visit"]
        try:
            await self._app(scope, receive, send)
        except ClientDisconnect:
            visit.left = True
        except Exception as error:
            response = visit.fail(describe(error))
            if visit.status == UNANSWERED:
                await response(scope, receive, send)


class KeyCheck:
    """Every route needs the key unless it is listed as open."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._digest = app, _digest(key.encode())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or self._allows(scope):
            return await self._app(scope, receive, send)
        visit: Visit = scope["visit"]
        message = "The API key is missing or wrong: send it as `Authorization: Bearer KEY`."
        response = visit.fail(Failure("unauthorized", message))
        if visit.route in _BROWSER_ROUTES:
            response.headers["WWW-Authenticate"] = 'Basic realm="The API key is the password"'
        return await response(scope, receive, send)

    def _allows(self, scope: Scope) -> bool:
        route = scope["visit"].route
        if route in _OPEN_ROUTES or (route == "/" and is_lost_browser(scope)):
            return True
        offered = _offered_keys(Headers(scope=scope), basic=route in _BROWSER_ROUTES)
        return any(hmac.compare_digest(_digest(key), self._digest) for key in offered)


def is_lost_browser(scope: Scope) -> bool:
    """A person who opened the bare address, and is sent on to the page."""
    request = Request(scope)
    wants_html = "text/html" in request.headers.get("accept", "")
    return request.method == "GET" and wants_html and not request.query_params.get("q")


def _digest(key: bytes) -> bytes:
    """Digests are all one length, so comparing them hides the key's length too."""
    return hashlib.sha256(key).digest()


def _offered_keys(headers: Headers, *, basic: bool) -> Iterator[bytes]:
    yield headers.get("x-api-key", "").encode("latin-1")
    scheme, _, credentials = headers.get("authorization", "").encode("latin-1").partition(b" ")
    if scheme.lower() == b"bearer":
        yield credentials.strip()
    # A browser resends Basic credentials for any site that asks, so they open the documentation alone.
    if scheme.lower() == b"basic" and basic:
        with suppress(ValueError):
            yield base64.b64decode(credentials).partition(b":")[2]
