from core.results import Result
from deploy.lifecycle.service import Lifecycle
from deploy.planning.request import RestartRequest
from handlers.call import Call
from handlers.declaration import OptionalBackendRef, Role, command


class RestartArgs(RestartRequest):
    backend: OptionalBackendRef = None


@command(
    "restart",
    uses=lambda s: (s.lifecycle,),
    role=Role.OPERATOR,
    changes=True,
    destructive=True,
    needs_server=True,
    examples=["restart l4"],
)
async def restart(args: RestartArgs, call: Call, lifecycle: Lifecycle) -> Result:
    """Restart a backend's engine. A protected or replicated one drops no request."""
    args = await lifecycle.look_before_rolling(args.backend, args, call.origin)
    return await call.commit(lambda s: lifecycle.begin_restart(s, args.backend, args, call.origin))
