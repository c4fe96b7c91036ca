"""One replica: the whole server, fed requests by Ray in place of a socket."""

import asyncio
import ipaddress
import math
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

import ray
from prometheus_client import Metric
from ray.serve._private import replica as serve_replica
from starlette.types import Message, Scope

from conversation.errors import ConversationError, EngineError
from conversation.server.app import create_app
from conversation.server.options import ServerOptions
from conversation.server.visit import Visit
from conversation.settings import Settings

_RELOAD_SECONDS = 15  # after a failed load is reported. At the first start, the front has ended by then.


@dataclass(frozen=True)
class Report:
    ready: bool
    load_error: str | None
    metrics: list[Metric]  # the engine's; the front counts requests


def _keep_on_loopback() -> None:
    """Serve is about to open a port for calls between replicas on every interface, with no setting for it."""
    add_port = serve_replica.add_port_to_grpc_server
    serve_replica.add_port_to_grpc_server = lambda server, address: add_port(server, "127.0.0.1:0")


class Replica:
    def __init__(self, settings: Settings, options: ServerOptions, cpus: int) -> None:
        from conversation.model.device import usable_cores  # here, so that the front never imports torch

        if ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback:
            _keep_on_loopback()
        threads = settings.threads or min(cpus, usable_cores())
        self._app = create_app(settings.model_copy(update={"threads": threads}), options)
        self._service = self._app.state.service
        self._give_up_at = math.inf
        self._service.start_loading()

    async def report(self) -> Report:
        error = self._service.load_error
        if error:
            self._give_up_at = min(self._give_up_at, time.monotonic() + _RELOAD_SECONDS)
        if error and not isinstance(error, ConversationError):
            error = f"A replica could not load the model ({type(error).__name__}: {error})."
        metrics = list(self._app.state.metrics.collect())
        return Report(self._service.state == "ok", error and str(error), metrics)

    async def check_health(self) -> None:
        """Serve replaces a replica whose check raises."""
        if self._service.state == "stopped" or time.monotonic() > self._give_up_at:
            raise EngineError("This replica has no running engine.")

    async def answer(self, scope: Scope, body: bytes) -> AsyncIterator[list[Message] | Visit]:
        """Yields an empty list to take the request, then what the app sends, and last the visit's record."""
        incoming: asyncio.Queue[Message] = asyncio.Queue()
        outgoing: asyncio.Queue[Message | None] = asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": body})
        task = asyncio.ensure_future(self._app(scope, incoming.get, outgoing.put))
        task.add_done_callback(lambda _: outgoing.put_nowait(None))
        try:
            messages: list[Message | None] = []
            while None not in messages:
                yield [message for message in messages if message]
                # All that is waiting goes together, since each trip through Ray costs more than a token.
                messages = [await outgoing.get(), *(outgoing.get_nowait() for _ in range(outgoing.qsize()))]
            yield [message for message in messages if message]
            yield scope["visit"]
        finally:
            incoming.put_nowait({"type": "http.disconnect"})
