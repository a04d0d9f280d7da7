"""The VPC as a real program sees it: each server's address and port is a port on loopback."""

import asyncio
import socket
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial

from aiohttp import web

from sandbox.google.background import Background
from sandbox.google.dns import Dns
from sandbox.google.run.gateway.nameserver import NameServer, Records, Target

Reach = Callable[[web.Request, str, int, str], Awaitable[web.StreamResponse]]
_LARGEST_REQUEST = 64 * 2**20


class PrivateNetwork:
    def __init__(self, dns: Dns, reach: Reach, background: Background) -> None:
        # What a test may break, of "srv", "authorization" and "disconnects".
        self.lost: set[str] = set()
        # Completions that each address was sent.
        self.requests = Counter[str]()
        self._dns = dns
        self._reach = reach
        self._background = background
        self._ports: dict[tuple[str, int], int] = {}

    def name_server(self, project: str) -> NameServer:
        return NameServer(partial(self._lookup, project))

    def _lookup(self, project: str, name: str) -> Records:
        """Cloud DNS's records, with loopback in place of the private addresses."""
        records, targets = self._dns.records(project), []
        if not name.startswith("_"):
            return Records(["127.0.0.1"] if name in records else [], [])
        if "srv" in self.lost:
            return Records([], [])
        for record in records.get(name, []):
            priority, weight, port, target = record.split()
            for address in records.get(target, [])[:1]:
                local_port = self._port_for(address, int(port))
                targets.append(Target(int(priority), int(weight), local_port, target))
        return Records([], targets)

    def _port_for(self, address: str, port: int) -> int:
        if (address, port) not in self._ports:
            listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
            self._ports[address, port] = listener.getsockname()[1]
            self._background.spawn(self._serve(listener, address, port))
        return self._ports[address, port]

    async def _serve(self, listener: socket.socket, address: str, port: int) -> None:
        async def handle(request: web.Request) -> web.StreamResponse:
            self.requests[address] += request.method == "POST"
            return await self._reach(request, address, port, request.path)

        app = web.Application(client_max_size=_LARGEST_REQUEST)
        app.router.add_route("*", "/{path:.*}", handle)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        with listener:
            await runner.setup()
            try:
                await web.SockSite(runner, listener, backlog=1024).start()
                await asyncio.Event().wait()
            finally:
                await runner.cleanup()
