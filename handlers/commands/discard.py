from pydantic import Field

from core.results import Result
from deploy.contract import Resource
from deploy.lifecycle.orphans import Discarding, Orphan
from handlers.call import Call
from handlers.declaration import Args, Role, command


class DiscardArgs(Args):
    resource: Resource = Field(description="The orphan")
    deployment: str = Field(description="Its deployment label")


@command(
    "discard",
    uses=lambda s: (s.discarding,),
    role=Role.OPERATOR,
    changes=True,
    destructive=True,
    listed=False,
)
async def discard(args: DiscardArgs, call: Call, discarding: Discarding) -> Result:
    """Ask on-call to delete an orphan."""
    orphan = Orphan(resource=args.resource, deployment=args.deployment)
    return await call.commit(lambda s: discarding.begin(s, orphan, call.origin))
