import asyncio
import os
from contextlib import aclosing

from pydantic import Field

from core.errors import Problem
from core.results import Result
from deploy.fleet import Fleet
from deploy.tunnel import Tunnel
from handlers.call import Call
from handlers.declaration import BackendArgs, Role, command


class TunnelArgs(BackendArgs):
    port: int | None = Field(
        None, ge=0, le=65535, description="The local port. Default: the server's; 0 for any"
    )


@command(
    "tunnel",
    uses=lambda s: (s.fleet,),
    role=Role.OPERATOR,
    doors=("cli",),
    examples=["tunnel l4 --port 8001"],
)
async def tunnel(args: TunnelArgs, call: Call, fleet: Fleet) -> Result:
    """Lead a local port to a VM or a TPU, for your own programs, until Ctrl-C."""
    backend = await call.read(lambda session: fleet.managed(session, args.backend))
    if refusal := backend.platform.refusal("tunnel", backend.name):
        raise Problem(refusal)
    server, _ = await fleet.reach(backend)  # Says why, if it is not running.
    port = backend.spec.port if args.port is None else args.port
    try:
        opened = Tunnel(fleet.google, server.resource, backend.spec.port, port)
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise Problem(f"Cannot listen on port {port}: {reason}. Choose another --port.") from None
    async with aclosing(opened):
        await opened.require_open()  # Only this first failure ends the command.
        said = None
        while True:
            try:
                await opened.require_open()
                news = f"{backend.name} is at {opened.root}/v1 until you press Ctrl-C."
            except Problem as problem:
                news = problem.message
            if news != said:
                said = news
                await call.sink.write(f"{news}\n")
            await asyncio.sleep(fleet.core.settings.timing.poll.total_seconds())
