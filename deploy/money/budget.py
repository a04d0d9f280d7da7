"""The gate for every change that raises spending."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from sqlalchemy.orm import Session

from core.database import lock
from core.messages import Button, Buttons, Facts, Message, Note, Paragraph, Text, Tone, mentions
from core.operations import ledger
from core.operations.tables import Operation
from core.origin import Origin
from core.runtime import Core
from core.settings import Settings
from core.units import dollars, now, per_hour, rough_duration
from deploy.lifecycle.job import Task
from deploy.money import notices
from deploy.money.spend import HOUR, Amount, month_of, spent_this_month, total
from deploy.planning.prices import stopped_price
from deploy.spec import Spec, State
from deploy.tables import Backend, live_backends

RESERVING = ("deploy", "start", "recovery", "resize", "move")
# A lease that carries on arrives as the time left, so its end comes out a moment later.
SAME_END = timedelta(seconds=1)
COST = Buttons([Button("Show cost", "cost")])


@dataclass(frozen=True)
class Commitment:
    """What one backend will bill, and until when. With no end, until someone ends it."""

    name: str
    spec: Spec
    usd_per_hour: float | None
    ends_at: datetime | None

    @property
    def certain_share(self) -> float:
        """Cloud Run's rate is a ceiling. Only the instances that never sleep are sure to bill."""
        spec = self.spec
        return spec.min_instances / spec.max_instances if spec.platform.serverless else 1

    def rest_of_month(self, settings: Settings) -> Amount:
        moment = now()
        month_end = month_of(moment.date())[1]
        end = max(moment, min(self.ends_at or month_end, month_end))
        running = Amount.of(self.usd_per_hour, self.certain_share * ((end - moment) / HOUR))
        disk = stopped_price(self.spec, settings)
        return running + Amount.of(disk, (month_end - end) / HOUR)

    def exceeds(self, other: "Commitment") -> bool:
        if self.usd_per_hour is None or other.usd_per_hour is None:
            return True
        runs_longer = other.ends_at is not None and (
            self.ends_at is None or self.ends_at > other.ends_at + SAME_END
        )
        return (
            runs_longer
            or self.usd_per_hour > other.usd_per_hour
            or self.usd_per_hour * self.certain_share > other.usd_per_hour * other.certain_share
        )


def allow_spending(
    session: Session,
    core: Core,
    backend: Backend,
    usd_per_hour: float | None,
    origin: Origin,
    *,
    spec: Spec,
    lease: timedelta | None,
    restoring: bool = False,
) -> None:
    """Reserves the backend's new rate, in the transaction that begins the operation.

    `restoring` is true when an outage ends with the backend at its former size.
    """
    ends_at = now() + lease if lease is not None else None
    wanted = Commitment(backend.name, spec, usd_per_hour, ends_at)
    if origin.door == "schedule" or (restoring and backend.ready_at is not None):
        _announce_overrun(session, core, backend, wanted)
    else:
        require_room(session, core, backend, wanted, origin)
    backend.planned_usd_per_hour = usd_per_hour


def require_room(
    session: Session, core: Core, backend: Backend, wanted: Commitment, origin: Origin
) -> None:
    """Raises for approval if this passes a limit. Spending less never needs it."""
    overruns = _overruns(session, core.settings, backend, wanted)
    if not overruns or not wanted.exceeds(_in_force(backend)):
        return
    price = per_hour(wanted.usd_per_hour)
    length = f"for {rough_duration(wanted.ends_at - now())}" if wanted.ends_at else "with no end"
    origin.require_approval(
        # Not the id: a deploy gets a new one when it is run again after approval.
        f"budget:{backend.name}/{wanted.spec.hardware}/{wanted.usd_per_hour}",
        f"Let {backend.name} pass the spending limit?",
        Facts({"Asks for": f"{wanted.spec.hardware}, {price}, {length}", **overruns}),
        Note("Estimated from list prices."),
        backend=backend.name,
    )


def still_to_come(session: Session, settings: Settings) -> Amount:
    """The rest of the month's cost, if every lease runs out and nothing else changes."""
    return total(one.rest_of_month(settings) for one in _commitments(session).values())


def announce_spent_budget(core: Core, session: Session) -> None:
    """Approved, kept and scale-to-zero backends can use up the budget with nobody asking."""
    budget = core.settings.money.monthly_budget
    if budget is not None and (spent := spent_this_month(session)).known > budget:
        figures = f"{spent.in_words()} of {dollars(budget)} so far, estimated. Nothing was stopped."
        text = Paragraph([figures, " ", *mentions(core.settings.access.on_call)])
        news = Message("This month's budget is spent", [text, COST], Tone.WARNING)
        month = f"{now():%Y-%m}"
        notices.tell_once(session, core, "budget", month, str(budget), news, core.team_channel)


def _announce_overrun(session: Session, core: Core, backend: Backend, wanted: Commitment) -> None:
    if overruns := _overruns(session, core.settings, backend, wanted):
        why = ["An outage does not wait for approval. ", *mentions(core.settings.access.on_call)]
        title = f"Restoring {backend.name} passes the spending limit"
        news = Message(title, [Facts(overruns), Paragraph(why), COST], Tone.WARNING)
        # Every try in one outage follows the same last start.
        outage = f"{backend.ready_at}/{wanted.usd_per_hour}"
        to = core.team_channel if core.team_channel.channel else backend.address
        notices.tell_once(session, core, "overrun", backend.id, outage, news, to)


def _overruns(
    session: Session, settings: Settings, backend: Backend, wanted: Commitment
) -> dict[str, Text]:
    """Each limit that this passes, or cannot be shown to keep."""
    limit, budget = settings.money.max_usd_per_hour, settings.money.monthly_budget
    if limit is None and budget is None:
        return {}
    # Held until the commit, so that the next request counts this one.
    lock(session, "budget")
    planned = list((_commitments(session) | {backend.id: wanted}).values())
    unpriced = [one.name for one in planned if one.usd_per_hour is None]
    overruns: dict[str, Text] = {}
    hourly = total(Amount.of(one.usd_per_hour) for one in planned)
    if limit is not None and (unpriced or round(hourly.known, 4) > limit):
        overruns["All backends"] = f"{hourly.in_words('/h')}; the limit is {per_hour(limit)}"
    if budget is not None:
        month = spent_this_month(session) + total(one.rest_of_month(settings) for one in planned)
        if unpriced or month.known > budget:
            overruns["This month"] = f"{month.in_words()}; the budget is {dollars(budget)}"
    if unpriced:
        overruns["No price"] = f"{', '.join(unpriced)}. Set it under [money.prices]"
    return overruns


def _commitments(session: Session) -> dict[str, Commitment]:
    # Operations first: one that ends between the two reads is then counted, not missed.
    operations = {operation.backend_id: operation for operation in ledger.running(session)}
    live = live_backends(session)
    return {b.id: _reserved(b, operations.get(b.id)) or _in_force(b) for b in live}


def _in_force(backend: Backend) -> Commitment:
    ends_at = backend.lease_ends_at or backend.run_ends_at
    return Commitment(backend.name, backend.spec, backend.usd_per_hour, ends_at)


def _reserved(backend: Backend, operation: Operation | None) -> Commitment | None:
    if operation is None or operation.kind not in RESERVING:
        return None
    task = Task.model_validate(operation.arguments)
    if operation.kind == "resize" and task.former_state is State.STOPPED:
        return None
    lease = task.lease
    ends_at = lease.ends_at or (now() + lease.length if lease.length else None)
    if ends_at and backend.lease_ends_at:
        ends_at = max(ends_at, backend.lease_ends_at)
    return Commitment(backend.name, task.order.spec, backend.planned_usd_per_hour, ends_at)
