from core.results import Result
from deploy.lifecycle.service import Lifecycle
from deploy.planning.request import Terms
from handlers.call import Call
from handlers.declaration import OptionalBackendRef, Role, command


class StartArgs(Terms):
    backend: OptionalBackendRef = None


@command(
    "start",
    uses=lambda s: (s.lifecycle,),
    role=Role.OPERATOR,
    changes=True,
    examples=["start l4", "start l4 --on-demand"],
)
async def start(args: StartArgs, call: Call, lifecycle: Lifecycle) -> Result:
    """Start a stopped backend, with a new lease unless it is kept."""
    return await call.commit(lambda s: lifecycle.begin_start(s, args.backend, call.origin, args))
