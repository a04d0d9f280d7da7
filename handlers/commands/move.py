from core.results import Result
from deploy.lifecycle.service import Lifecycle
from deploy.planning.request import MoveRequest
from handlers.call import Call
from handlers.declaration import OptionalBackendRef, Role, command


class MoveArgs(MoveRequest):
    backend: OptionalBackendRef = None


@command(
    "move",
    uses=lambda s: (s.lifecycle,),
    role=Role.OPERATOR,
    changes=True,
    destructive=True,
    examples=["move l4", "move l4 --zone us-east4 --on-demand"],
)
async def move(args: MoveArgs, call: Call, lifecycle: Lifecycle) -> Result:
    """Create a new server for a backend, then delete the old one. On-call approves."""
    await lifecycle.look_before_asking(args.backend, call.origin, always_asks=True)
    return await call.commit(lambda s: lifecycle.begin_move(s, args.backend, args, call.origin))
