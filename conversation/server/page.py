"""Serves the chat page's files."""

from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter
from starlette.responses import RedirectResponse, Response

from conversation.server.failures import RefusedError

router = APIRouter(include_in_schema=False)

# Named here, because Python's own table follows the system's, which on Windows may call scripts plain text.
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_FILES = {file.name: file for file in (files("conversation.server") / "static").iterdir()}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


@router.get("/ui")
async def page() -> Response:
    return await page_file("index.html")


@router.get("/ui/")
async def page_with_slash() -> Response:
    return RedirectResponse("../ui")


@router.get("/ui/{name}")
async def page_file(name: str) -> Response:
    if name not in _FILES or (kind := _TYPES.get(PurePath(name).suffix)) is None:
        raise RefusedError("not_found", "The chat page has no such file: open /ui.")
    return Response(_FILES[name].read_bytes(), headers=_HEADERS, media_type=kind)
