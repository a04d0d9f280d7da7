from datetime import datetime
from typing import Annotated, Self

from pydantic import Field, model_validator

from core.results import Result
from core.units import Duration
from deploy.fleet import Fleet
from deploy.lifecycle import extension
from deploy.lifecycle.service import Lifecycle
from handlers.call import Call
from handlers.declaration import Args, BackendRef, Form, OptionalBackendRef, Role, command


class ExtendArgs(Args):
    backend: OptionalBackendRef = None
    by: Annotated[Duration | None, Form.POSITIONAL] = Field(
        None, description="How much longer, such as 2h. Default: [money] lease"
    )
    keep: bool = Field(False, description="No lease, now or at later starts")

    @model_validator(mode="before")
    @classmethod
    def _duration_alone(cls, given: dict[str, object]) -> dict[str, object]:
        """In `extend 2h` the first word is the duration, as no name begins with a digit."""
        first = given.get("backend")
        if isinstance(first, str) and first[:1].isdigit() and given.get("by") is None:
            return {**given, "backend": None, "by": first}
        return given

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.by is not None and self.keep:
            raise ValueError("Give a duration or --keep, not both")
        if self.by is not None and not self.by:
            raise ValueError("An extension must be longer than nothing")
        return self


class RenewArgs(Args):
    backend: BackendRef
    ending: datetime = Field(description="The end that the warning was about")


@command(
    "extend",
    uses=lambda s: (s.fleet, s.lifecycle),
    role=Role.OPERATOR,
    changes=True,
    needs_server=True,
    examples=["extend l4", "extend l4 2h", "extend l4 --keep"],
)
async def extend(args: ExtendArgs, call: Call, fleet: Fleet, lifecycle: Lifecycle) -> Result:
    """Give a backend more time before its lease ends."""
    await lifecycle.look_before_asking(args.backend, call.origin)
    return await call.commit(
        lambda s: extension.extend(s, fleet, args.backend, call.origin, args.by, keep=args.keep)
    )


@command("renew", uses=lambda s: (s.fleet,), role=Role.OPERATOR, changes=True, listed=False)
async def renew(args: RenewArgs, call: Call, fleet: Fleet) -> Result:
    """Extend the lease that a warning was about."""
    return await call.commit(
        lambda s: extension.extend(s, fleet, args.backend, call.origin, ending=args.ending)
    )
