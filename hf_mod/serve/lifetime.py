"""Uvicorn's server, with the model's warm-up after it starts and an orderly end to the requests when it stops."""

import asyncio
import socket
import threading
from collections.abc import Callable

import uvicorn

from hf_mod.serve.access import Access
from hf_mod.serve.routes import build_app
from hf_mod.serve.service import Service

FAREWELL_SECONDS = 1  # for a client to take its error event, before its connection is cut
KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep an idle connection, so they never send into a closed one


class Server(uvicorn.Server):
    """Requests that arrive during the warm-up wait for it."""

    def __init__(self, service: Service, access: Access, shutdown_timeout: float, on_ready: Callable[[], None]) -> None:
        app = build_app(service, access)
        super().__init__(
            uvicorn.Config(app, ws="none", lifespan="off", log_level="warning", timeout_keep_alive=KEEP_ALIVE_SECONDS)
        )
        self.service, self.shutdown_timeout, self.on_ready = service, shutdown_timeout, on_ready
        self.failure: Exception | None = None

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        threading.Thread(target=self._warm_up, name="hf-mod-warm-up", daemon=True).start()
        try:
            super().run(sockets)
        finally:
            self.service.runtime.stop()
            self.service.workers.shutdown(cancel_futures=True)
        if self.failure is not None:
            raise self.failure

    def _warm_up(self) -> None:
        try:
            self.service.runtime.warm_up()
        except Exception as error:
            self.failure, self.shutdown_timeout, self.should_exit = error, 0, True
        if not self.should_exit:
            self.service.runtime.start()
            self.on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        loop = asyncio.get_running_loop()
        loop.call_later(self.shutdown_timeout, self.service.stop)
        loop.call_later(self.shutdown_timeout + FAREWELL_SECONDS, self._cut_connections)
        await super().shutdown(sockets)
        if self.force_exit:  # a second Ctrl-C
            self.service.stop()
            await asyncio.sleep(0.1)

    def _cut_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()
