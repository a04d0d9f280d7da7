import asyncio
import re
from datetime import datetime
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from core.results import Result
from core.units import Duration, now
from deploy.contract import Resource
from deploy.fleet import Fleet, managed_backends
from deploy.lifecycle import extension
from deploy.lifecycle.adoption import Adoption, AdoptRequest
from deploy.lifecycle.orphans import Discarding, Orphan
from deploy.lifecycle.service import Lifecycle
from deploy.money import report
from deploy.money.period import Period, parse_period
from deploy.observer import Observer
from deploy.planning.validation import Location, Name
from deploy.upkeep.watch import Watch
from handlers.call import Call
from handlers.declaration import Args, BackendRef, Form, Lowered, OptionalBackendRef, Role, command


def check_server(word: str) -> str:
    if not re.fullmatch(r"[a-z]([a-z0-9-]{0,61}[a-z0-9])?", word):
        raise ValueError("give its name in Google Cloud: lower-case letters, digits and dashes")
    return word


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


class CostArgs(Args):
    period: Annotated[Lowered | None, Form.POSITIONAL] = Field(
        None,
        description="today, week, last-week, a month such as 2026-11, or dates such as "
        "2026-11-01..2026-11-15. Default: this month",
    )
    until: Annotated[Lowered | None, Form.POSITIONAL] = Field(
        None, description="The last day, if the period is the first"
    )
    team: Name | None = Field(None, description="Only the backends with this label")
    files: bool = Field(False, description="Add a plot and a CSV, posted in the channel")

    @model_validator(mode="after")
    def _one_period(self) -> Self:
        self.days()
        return self

    def days(self) -> Period:
        words = " ".join(filter(None, (self.period, self.until))) or "month"
        return parse_period(words, now().date())


class AdoptArgs(Args):
    server: Annotated[Lowered, AfterValidator(check_server), Form.POSITIONAL] = Field(
        description="The name of a VM, a TPU or a Cloud Run service"
    )
    zone: Location | None = Field(None, description="Its zone or region. Default: search")
    name: Name | None = Field(None, description="The backend's name. Default: the server's")
    team: Name | None = Field(None, description="Whose bill it is on, in cost and Google's labels")
    production: bool = Field(False, description="Protect it: changes ask first")


class DiscardArgs(Args):
    resource: Resource = Field(description="The orphan")
    deployment: str = Field(description="Its deployment label")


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


@command(
    "cost",
    uses=lambda s: (s.fleet, s.upkeep.watch, s.observer),
    runs_unasked=True,
    examples=["cost", "cost week --team search", "cost 2026-11-01..2026-11-15 --files"],
)
async def cost(
    args: CostArgs, call: Call, fleet: Fleet, watch: Watch, observer: Observer
) -> Result:
    """Estimate the burn rate, who spends what, and the cost of a million tokens."""
    with_files = args.files and call.origin.wants_files
    await fleet.prices.before_quoting(call.origin)
    await watch.catch_up()
    awake = [b for b in await call.read(managed_backends) if not b.scales_to_zero]
    await asyncio.gather(*(observer.look_at_traffic(b, observer.glance_seconds) for b in awake))
    return await report.cost(fleet, args.days(), args.team, with_files)


@command(
    "adopt",
    uses=lambda s: (s.adoption,),
    role=Role.OPERATOR,
    changes=True,
    examples=["adopt my-vm", "adopt my-vm --zone us-central1-a --name chat --production"],
)
async def adopt(args: AdoptArgs, call: Call, adoption: Adoption) -> Result:
    """Manage a server that was made by hand. It gets no lease."""
    request = AdoptRequest(
        server=args.server,
        zone=args.zone,
        name=args.name,
        team=args.team,
        protected=args.production,
    )
    return await call.commit(lambda s: adoption.begin(s, request, call.origin))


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
