from pydantic import Field

from core.results import Result
from deploy.gateway.service import Gateways
from deploy.lifecycle.service import Lifecycle
from deploy.planning.validation import Reason
from handlers.call import Call
from handlers.declaration import Args, BackendRef, Role, command


class TeardownArgs(Args):
    backend: BackendRef
    reason: Reason | None = Field(None, description="Shown to whoever approves")


@command(
    "teardown",
    uses=lambda s: (s.lifecycle, s.gateways),
    role=Role.OPERATOR,
    changes=True,
    destructive=True,
    examples=['teardown l4 --reason "the test is over"'],
)
async def teardown(
    args: TeardownArgs, call: Call, lifecycle: Lifecycle, gateways: Gateways
) -> Result:
    """Ask on-call to delete a backend, or the gateway."""
    if await call.read(lambda s: gateways.is_meant_by(s, args.backend)):
        return await call.commit(lambda s: gateways.begin_teardown(s, call.origin, args.reason))
    await lifecycle.look_before_asking(args.backend, call.origin, always_asks=True)
    return await call.commit(
        lambda s: lifecycle.begin_teardown(s, args.backend, call.origin, args.reason)
    )
