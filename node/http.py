"""A daemon's HTTP listener, which serves Prometheus its metrics."""

import re
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Self

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric, generate_latest

from protocol.errors import SwarmError
from swarm.addresses import cannot_listen


@dataclass(frozen=True)
class HttpAddress:
    host: str
    port: int
    required: bool = True
    """If not, any free port will do when this one is taken."""

    @classmethod
    def from_option(cls, text: str | None, default_port: int) -> Self:
        if text is None:
            return cls("127.0.0.1", default_port, required=False)
        match = re.fullmatch(r"(?:\[?([\w.:-]*?)\]?:)?([0-9]{1,5})", text.strip())
        if match is None or int(match[2]) > 65_535:
            raise SwarmError(f"--http {text!r} is not HOST:PORT. Write it like 127.0.0.1:{default_port}.")
        return cls(match[1] or "127.0.0.1", int(match[2]))


@dataclass(frozen=True)
class _Source:
    families: Callable[[], Iterable[Metric]]

    def collect(self) -> Iterable[Metric]:
        return self.families()


@asynccontextmanager
async def serve_metrics(address: HttpAddress, families: Callable[[], Iterable[Metric]]) -> AsyncIterator[str]:
    """Yields the address of the metrics."""

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(_Source(families)), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    app = web.Application()
    app.router.add_get("/metrics", metrics)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.5)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, address.host, address.port).start()
        except OSError as error:
            if address.required:
                raise cannot_listen(address.host, address.port, "--http", error) from None
            await web.TCPSite(runner, address.host, 0).start()
        host = f"[{address.host}]" if ":" in address.host else address.host
        yield f"http://{host}:{runner.addresses[0][1]}/metrics"
    finally:
        await runner.cleanup()
