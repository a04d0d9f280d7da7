from core.results import Result
from deploy.lifecycle.service import Lifecycle
from deploy.planning.request import UpdateRequest
from handlers.call import Call
from handlers.declaration import OptionalBackendRef, Role, command


class UpdateArgs(UpdateRequest):
    backend: OptionalBackendRef = None


@command(
    "update",
    uses=lambda s: (s.lifecycle,),
    role=Role.OPERATOR,
    changes=True,
    destructive=True,
    needs_server=True,
    examples=["update l4 --max-model-len 16k", 'update l4 --engine-args "--enforce-eager"'],
)
async def update(args: UpdateArgs, call: Call, lifecycle: Lifecycle) -> Result:
    """Change the model or the engine's settings, and roll back if they fail or do worse."""
    args = await lifecycle.look_before_rolling(args.backend, args, call.origin)
    return await call.commit(lambda s: lifecycle.begin_update(s, args.backend, args, call.origin))
