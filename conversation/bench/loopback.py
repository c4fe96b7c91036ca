"""Runs the server on a thread, on a free loopback port."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from fastapi import FastAPI

from conversation.errors import EngineError
from conversation.server.listen import Server, bind


@contextmanager
def serving(app: FastAPI) -> Iterator[str]:
    """Gives the server's URL."""
    server = Server(app)
    with bind("127.0.0.1", 0) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            while not server.started:
                if not thread.is_alive():
                    raise EngineError("The server did not start: see its log.")
                time.sleep(0.005)
            yield url
        finally:
            server.should_exit = True
            thread.join(timeout=30)
