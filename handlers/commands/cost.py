import asyncio
from typing import Annotated, Self

from pydantic import Field, model_validator

from core.results import Result
from core.units import now
from deploy.fleet import Fleet, managed_backends
from deploy.money import report
from deploy.money.period import Period, parse_period
from deploy.observer import Observer
from deploy.planning.validation import Name
from deploy.upkeep.watch import Watch
from handlers.call import Call
from handlers.declaration import Args, Form, Lowered, command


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
