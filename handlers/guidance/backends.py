"""A backend at a glance, and what one person can do with it now."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta

from sqlalchemy.orm import Session

from alerts.incidents import store
from core.messages import Button, Span, Text, bold
from core.operations import ledger
from core.operations.ledger import cancel_button
from core.operations.tables import Operation
from core.settings import Settings
from core.units import counted, exact_duration, now, per_hour, rough_duration
from deploy import cards
from deploy.backend import Backend
from deploy.lifecycle.extension import can_be_extended
from deploy.observer import Observation
from deploy.planning.family import short_name
from deploy.samples import latest_sample
from deploy.server import Server
from deploy.spec import State
from deploy.windows import window
from handlers.buttons import button_for
from handlers.declaration import commands
from handlers.guidance.viewer import Viewer, form_button
from handlers.health import SIGNS, judged
from handlers.staleness import SEEN, as_seen

# An older sample does not say that a request would be served now.
SAMPLE_HOLDS_FOR = timedelta(minutes=1)
TRAFFIC_OVER = timedelta(minutes=5)


@dataclass(frozen=True)
class Glance:
    backend: Backend
    state: State
    is_current: bool
    detail: str
    traffic: str
    operation: Operation | None

    @property
    def is_in_trouble(self) -> bool:
        is_well = self.state in (State.READY, State.STOPPED) and self.is_current
        return not is_well and self.operation is None

    def lines(self) -> list[Text]:
        backend, state = self.backend, self.state
        sign = SIGNS.get(state, "🟡") if self.is_current else "❔"
        health = state if self.is_current else "cannot be seen"
        doing = f" · {self.operation.kind} in progress" if self.operation else ""
        head: Text = [f"{sign} ", bold(backend.name), f" {health}{doing} · {_price(backend)}"]
        more = (self.detail[:300], self.traffic, _terms(backend))
        return [head, *filter(None, more)]

    def likely_steps(self, viewer: Viewer, settings: Settings) -> list[Button]:
        """Each runs at a tap."""
        backend, steps = self.backend, []
        if self.operation:
            steps.append(cancel_button(self.operation.id, f"Cancel {self.operation.kind}"))
        elif self.state is State.STOPPED:
            steps.append(cards.button("Start", "start", backend))
        else:
            steps.append(cards.button("Check", "check", backend))
            steps += [cards.button("Logs", "logs", backend)] if self.is_in_trouble else []
            if backend.previous_version:
                steps.append(cards.button("Roll back", "rollback", backend))
        steps += extension(backend, settings)
        return [guarded(step, backend) for step in viewer.allowed(cards.possible(backend, *steps))]

    def all_steps(self, viewer: Viewer) -> list[Button]:
        """Every command that takes a backend. A change opens its form, so no slip makes one."""
        backend, steps = self.backend, []
        is_stopped = self.state is State.STOPPED
        useless = ["menu"] if is_stopped else ["menu", "start"]
        useless += [] if backend.previous_version else ["rollback"]
        for command in viewer.commands():
            fields, name = command.fields("slack"), command.name
            argument = next((each for each in ("backend", "on") if each in fields), None)
            if not argument or name in useless or backend.platform.refusal(name):
                continue
            if is_stopped and command.needs_server:
                continue
            needs_more = any(f.is_required() for n, f in fields.items() if n != argument)
            if command.changes or needs_more:
                word = backend.ref if command.changes else backend.name
                steps.append(form_button(f"{name.capitalize()}…", name, **{argument: word}))
            else:
                steps.append(button_for(command, name.capitalize(), {argument: backend.name}))
        return sorted(steps, key=lambda step: step.label.endswith("…"))


def glances(
    session: Session, backends: Sequence[Backend], looks: Mapping[str, Observation]
) -> list[Glance]:
    """By the fresh `looks`, by server id, and where there is none by the observer's last sample."""
    operations = {operation.backend_id: operation for operation in ledger.running(session)}
    incidents = store.open_on_backends(session)

    def glance(backend: Backend) -> Glance:
        servers = backend.serving + backend.stand_ins
        replicas = [_seen(session, backend, one, looks.get(one.id)) for one in servers]
        operation = operations.get(backend.id)
        seen = judged(replicas, incidents.get(backend.id), is_changing=operation is not None)
        traffic = _traffic(session, backend) if seen.state is not State.STOPPED else ""
        return Glance(backend, seen.state, seen.is_current, seen.detail, traffic, operation)

    return list(map(glance, backends))


def in_brief(backend: Backend) -> list[str | Span]:
    state = f" {backend.state.shown}" if backend.known_spec else ""
    return [bold(backend.name), f"{state} · {_price(backend)}\n{_terms(backend)}"]


def extension(backend: Backend, settings: Settings) -> list[Button]:
    length = settings.money.lease
    label = f"Extend {rough_duration(length)}"
    button = cards.button(label, "extend", backend, by=exact_duration(length))
    return [button] if backend.ends_at and can_be_extended(backend) else []


def guarded(button: Button, backend: Backend) -> Button:
    """One that changes nothing once the backend is no longer as it is now."""
    if button.command not in commands() or not commands()[button.command].changes:
        return button
    if "backend" not in button.arguments:
        return button
    return replace(button, arguments={**button.arguments, SEEN: as_seen(backend)})


def _seen(
    session: Session, backend: Backend, server: Server, look: Observation | None
) -> Observation:
    # An operation may have ended while a slow look was under way.
    if look and look.server.state_since == server.state_since:
        return replace(look, backend=backend, server=server)
    known = Observation(backend, server, server.state)
    if server.state is not State.READY or server.operation_id:
        return known
    sample = latest_sample(session, server)
    seen_at = sample.at if sample else server.ready_at
    if seen_at is None or now() - seen_at > SAMPLE_HOLDS_FOR:
        age = f"Last looked at {rough_duration(now() - seen_at)} ago." if seen_at else ""
        return replace(known, is_current=False, detail=age)
    if sample is None:
        return known
    state = sample.state or server.state
    return replace(known, state=state, is_current=sample.state is not None, detail=sample.detail)


def _traffic(session: Session, backend: Backend) -> str:
    if backend.known_spec:
        traffic = backend.traffic
        return traffic.in_words() if traffic.sampled_at else "Traffic not known yet"
    rate = window(session, [backend.server], TRAFFIC_OVER).requests_per_minute
    return "Traffic not known" if rate is None else f"{rate:,.1f} requests a minute"


def _price(backend: Backend) -> str:
    price = per_hour(backend.usd_per_hour)
    if backend.state is State.STOPPED:
        return f"{price} for its disk" if backend.usd_per_hour else "not billing"
    return f"{price} while awake" if backend.scales_to_zero else price


def _terms(backend: Backend) -> str:
    end = backend.ends_at
    facts = (
        short_name(backend.spec.model),
        f"version {backend.version}" if len(backend.versions) > 1 else "",
        counted(backend.replicas, "replica") if backend.replicas > 1 else "",
        "protected" if backend.protected else "",
        f"{rough_duration(end - now())} left" if end else "",
        backend.timetable.in_words() if backend.timetable else "",
        "" if backend.known_spec else "external",
    )
    return " · ".join(filter(None, facts))
