from core.results import Result
from deploy.lifecycle.service import Lifecycle
from deploy.planning.request import ResizeRequest
from handlers.call import Call
from handlers.declaration import OptionalBackendRef, Role, command


class ResizeArgs(ResizeRequest):
    backend: OptionalBackendRef = None


@command(
    "resize",
    uses=lambda s: (s.lifecycle,),
    role=Role.OPERATOR,
    changes=True,
    destructive=True,
    examples=["resize l4 --size g2-standard-24", "resize cloudrun --max-instances 2"],
)
async def resize(args: ResizeArgs, call: Call, lifecycle: Lifecycle) -> Result:
    """Change a VM's size or a service's instances. A TPU is moved to one of the new size."""
    await lifecycle.look_before_asking(args.backend, call.origin, always_asks=True)
    return await call.commit(lambda s: lifecycle.begin_resize(s, args.backend, args, call.origin))
