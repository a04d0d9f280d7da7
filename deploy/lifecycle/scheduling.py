"""Gives a backend a schedule in place of its lease, shows what that saves, and takes it away."""

from dataclasses import replace
from datetime import datetime

from pydantic import BaseModel, Field
from sqlalchemy.orm import Session

from core.columns import new_id
from core.errors import Problem, UsageError
from core.messages import Facts, Message, Note, Paragraph, Part, Text, Tone, mention, when
from core.operations.heartbeats import bot_is_live
from core.origin import Origin
from core.results import Result
from core.settings import Settings
from core.units import dollars, now, rough_duration
from deploy import cards, notices
from deploy.backend import Backend
from deploy.fleet import Fleet, locked
from deploy.lifecycle.approvals import confirm_if_protected
from deploy.money import budget
from deploy.money.commitment import commitment_of
from deploy.planning.prices import HOURS_IN_A_MONTH, stopped_price
from deploy.rates import price_in_place
from deploy.spec import Provisioning
from deploy.timetable import DAY, EXAMPLE, Timetable


class Saving(BaseModel):
    """For an average month, against running all the time. Null where the price is unknown."""

    usd_per_month: float | None = None
    saves_usd_per_month: float | None = None
    # From 0 to 1.
    saves_share: float | None = None


class Scheduled(Saving, Result):
    backend: str
    # Null when it has none.
    schedule: str | None
    time_zone: str | None
    next_start: datetime | None
    next_stop: datetime | None
    former: str | None = Field(exclude=True)
    card: Message = Field(exclude=True)

    def to_message(self) -> Message:
        return self.card

    def what_changed(self) -> str:
        return f"schedule {self.former or 'none'} → {self.schedule or 'none'}"


def show(session: Session, fleet: Fleet, ref: str | None) -> Scheduled:
    backend = fleet.managed(session, ref)
    return _described(session, backend, fleet.core.settings, backend.timetable)


def change(
    session: Session, fleet: Fleet, ref: str | None, wanted: Timetable | None, origin: Origin
) -> Scheduled:
    """None takes the schedule away."""
    core, backend = fleet.core, locked(session, fleet.managed(session, ref).id)
    settings, former = core.settings, backend.timetable
    if wanted:
        _require_schedulable(backend)
    elif former is None:
        raise UsageError(f"{backend.name} has no schedule.")
    core.operations.require_idle(session, backend.id)
    confirm_if_protected(backend, origin, "Reschedule", _effect(backend, wanted))
    # On a refusal the transaction is rolled back, so the budget can judge the backend as changed.
    before = commitment_of(backend, settings)
    if wanted:
        backend.follow(replace(wanted, margin=settings.timing.patience), settings.money.lease)
    else:
        backend.drop_timetable()
    if backend.timetable and backend.timetable.never_stops:
        raise UsageError(
            f"Those hours leave no time to stop {backend.name} and start it again. Give fewer, "
            f"such as {EXAMPLE}, or keep it running with extend {backend.name} --keep."
        )
    after = commitment_of(backend, settings)
    budget.require_room(session, core, backend, before, after, origin)
    notices.settle(session, core, backend)
    result = _described(session, backend, settings, former)
    signed = [*result.card.parts, Note(["By ", mention(origin.actor)])]
    key = origin.grant.message_key if origin.grant else f"schedule:{new_id()}"
    core.outbox.put(session, key, replace(result.card, parts=signed), backend.address)
    return result


def saving_of(backend: Backend, timetable: Timetable, settings: Settings) -> Saving:
    """It pays for its early start, and for its disks while it is stopped."""
    spec = backend.spec
    if not (ceiling := price_in_place(backend, spec, settings)):
        return Saving()
    always = ceiling * backend.platform.sure_share(spec) * HOURS_IN_A_MONTH
    disk = stopped_price(spec, settings, backend.server.resource.location)
    disks = disk * backend.replicas * HOURS_IN_A_MONTH
    saved = (always - disks) * (1 - timetable.share)
    return Saving(
        usd_per_month=round(always - saved, 2),
        saves_usd_per_month=round(saved, 2),
        saves_share=round(saved / always, 4),
    )


def _require_schedulable(backend: Backend) -> None:
    name = backend.name
    if refusal := backend.platform.refusal("stop", name):
        raise Problem(f"A schedule stops and starts a backend. {refusal}")
    if backend.scales_to_zero:
        raise UsageError(
            f"{name} scales to zero, so a schedule would save nothing. To have it awake in set "
            f"hours, first resize {name} --min-instances 1."
        )
    if backend.spec.provisioning is Provisioning.FLEX_START:
        raise UsageError(f"{name} is flex-start, which waits in a queue and cannot start on time.")


def _effect(backend: Backend, wanted: Timetable | None) -> str:
    if wanted is None:
        return "Nothing will start or stop it any more."
    is_cut_off = not backend.server.is_down and wanted.shift_at(now()) is None
    at_once = " It is outside them, so it stops now." if is_cut_off else ""
    return f"Its callers will get errors outside these hours: {wanted.in_words()}.{at_once}"


def _described(
    session: Session, backend: Backend, settings: Settings, former: Timetable | None
) -> Scheduled:
    name, timetable = backend.name, backend.timetable
    saving = saving_of(backend, timetable, settings) if timetable else Saving()
    if timetable:
        parts = [Facts(_facts(backend, timetable, saving)), *_small_print(backend, timetable)]
        if not bot_is_live(session, settings.timing.takeover):
            parts.insert(0, Paragraph(f"{Tone.WARNING} No bot is running to start or stop it."))
        card = Message(f"{name} runs {timetable.in_words()}", parts, Tone.GOOD)
    else:
        state = cards.stopped(backend) if backend.server.is_down else [cards.lease(backend)]
        advice = Note(f"To give it one: schedule {name} {EXAMPLE}")
        card = Message(f"{name} has no schedule", [*state, advice])
    return Scheduled(
        backend=name,
        schedule=timetable.in_words() if timetable else None,
        time_zone=timetable.time_zone if timetable else None,
        next_start=backend.next_start,
        next_stop=backend.next_stop,
        former=former.in_words() if former else None,
        card=card,
        **saving.model_dump(),
    )


def _facts(backend: Backend, timetable: Timetable, saving: Saving) -> dict[str, Text]:
    moments = {"Next start": backend.next_start, "Next stop": backend.next_stop}
    in_order = sorted((at, label) for label, at in moments.items() if at)
    facts: dict[str, Text] = {label: when(at) if at > now() else "Now" for at, label in in_order}
    if saving.saves_share is None:
        return facts | {"Saves": f"{1 - timetable.share:.0%} of its hours"}
    return facts | {
        "Costs": f"About {dollars(saving.usd_per_month)} a month",
        "Saves": f"{dollars(saving.saves_usd_per_month)} a month ({saving.saves_share:.0%})",
    }


def _small_print(backend: Backend, timetable: Timetable) -> list[Part]:
    said = [f"It starts {rough_duration(timetable.lead)} early, and drains before it stops."]
    if timetable.closes > DAY:
        said.append("Each run begins on a day that you named, and ends on the next.")
    if backend.can_be_rebuilt:
        said.append(
            f"If its zone has no capacity, a new {backend.platform.words.server} is made in "
            "another. The stopped one stays until on-call approves its deletion."
        )
    shift, stop = backend.due_shift, backend.next_stop
    if shift and stop and stop < shift.ends:
        said.append("Google's limit on this run comes first, so it is restarted once, then.")
    if not backend.server.is_down and backend.run_ends_at is None:
        which = "Until its next start there" if backend.platform.longest_run else "There"
        said.append(f"{which} is no backstop: while the bot is down, it keeps billing.")
    notes: list[Part] = [Paragraph(" ".join(said))]
    if timetable.time_zone == "UTC":
        notes.append(
            Note("For local time, add a zone such as Europe/Oslo, or set [team] time_zone.")
        )
    return notes
