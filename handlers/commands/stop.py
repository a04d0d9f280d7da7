from core.results import Result
from deploy.lifecycle.service import Lifecycle
from handlers.call import Call
from handlers.declaration import BackendArgs, Role, command


@command(
    "stop",
    uses=lambda s: (s.lifecycle,),
    role=Role.OPERATOR,
    changes=True,
    destructive=True,
    needs_server=True,
    examples=["stop l4"],
)
async def stop(args: BackendArgs, call: Call, lifecycle: Lifecycle) -> Result:
    """Stop a backend and keep its disk."""
    await lifecycle.look_before_asking(args.backend, call.origin)
    return await call.commit(lambda s: lifecycle.begin_stop(s, args.backend, call.origin))
