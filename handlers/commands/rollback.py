from core.results import Result
from deploy.lifecycle.service import Lifecycle
from deploy.planning.request import RollbackRequest
from handlers.call import Call
from handlers.declaration import OptionalBackendRef, Role, command


class RollbackArgs(RollbackRequest):
    backend: OptionalBackendRef = None


@command(
    "rollback",
    uses=lambda s: (s.lifecycle,),
    role=Role.OPERATOR,
    changes=True,
    destructive=True,
    needs_server=True,
    examples=["rollback l4", "rollback l4 --watch 1m"],
)
async def rollback(args: RollbackArgs, call: Call, lifecycle: Lifecycle) -> Result:
    """Return to the model and engine settings that a backend had before its last update."""
    args = await lifecycle.look_before_rolling(args.backend, args, call.origin)
    return await call.commit(lambda s: lifecycle.begin_rollback(s, args.backend, args, call.origin))
