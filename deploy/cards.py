"""What messages say about a backend."""

from collections.abc import Sequence
from datetime import datetime

from pydantic import Field

from core.messages import (
    Button,
    Buttons,
    Facts,
    Message,
    Note,
    Paragraph,
    Part,
    Text,
    Tone,
    code,
    when,
)
from core.results import Result
from core.settings import Settings
from core.units import now, per_hour
from deploy.backend import Backend
from deploy.planning.family import short_name
from deploy.planning.plan import cautions, unasked
from deploy.planning.prices import (
    price_in_words,
    price_of,
    price_of_all,
    running_price,
    source_in_words,
)
from deploy.planning.request import MOST_REPLICAS, lease_in_force
from deploy.platforms.registry import PLATFORMS
from deploy.rates import price_in_place
from deploy.spec import Kind, Provisioning, Spec, State


def facts(
    spec: Spec, location: str | None, settings: Settings, replicas: int = 1
) -> dict[str, Text]:
    return {
        "Model": short_name(spec.model),
        "Hardware": PLATFORMS[spec.kind].hardware_in_words(spec),
        **({PLATFORMS[spec.kind].words.place: location} if location else {}),
        "Price": price_in_words(spec, settings, replicas, location),
    }


def places(backend: Backend) -> str:
    return ", ".join(dict.fromkeys(s.resource.location for s in backend.serving if s.exists))


def promises(backend: Backend, settings: Settings) -> dict[str, str]:
    return unasked(backend.spec, backend.replicas, backend.may_fall_back, settings)


def add_a_replica(backend: Backend, settings: Settings) -> list[Button]:
    """None where there can be no more."""
    if backend.platform.refusal("--replicas") or backend.platform.refusal("teardown"):
        return []
    label = f"Add a replica · +{per_hour(running_price(backend.spec, settings, backend.zone))}"
    more = button(label, "resize", backend, replicas=backend.replicas + 1)
    return [more] if backend.replicas < MOST_REPLICAS else []


def differences(old: Spec, new: Spec) -> str:
    """Such as `max-model-len 32768 → 19200`."""

    def shown(value: object) -> str:
        text = " ".join(value) if isinstance(value, tuple) else str(value)
        return "none" if value in (None, ()) else text

    return ", ".join(
        f"{name.replace('_', '-')} {shown(getattr(old, name))} → {shown(value)}"
        for name, value in new
        if value != getattr(old, name) and (name != "revision" or old.model == new.model)
    )


def button(label: str, command: str, backend: Backend, **arguments: object) -> Button:
    return Button(label, command, {"backend": backend.ref, **arguments})


def possible(backend: Backend, *buttons: Button) -> list[Button]:
    """Those that its platform takes."""
    is_hand_made = not backend.server.generation
    return [
        b for b in buttons if not backend.platform.refusal(b.command, is_hand_made=is_hand_made)
    ]


def ending_buttons(backend: Backend) -> list[Button]:
    """The gentlest first."""
    stop, teardown = button("Stop", "stop", backend), button("Tear down", "teardown", backend)
    return possible(backend, stop, teardown)


def failure_buttons(backend: Backend) -> list[Button]:
    return [button("Diagnose", "diagnose", backend), *ending_buttons(backend)]


def lease(backend: Backend) -> Paragraph:
    hours = [f"It runs {backend.timetable.in_words()}. "] if backend.timetable else []
    terms = lease_in_force(backend.spec, backend.lease_ends_at, backend.run_ends_at)
    return Paragraph([*hours, *terms])


def next_start(backend: Backend) -> list[Part]:
    if (start := backend.next_start) is None:
        return []
    return [Paragraph(["Its schedule starts it ", when(start) if start > now() else "now", "."])]


def serving(backend: Backend, url: str | None, settings: Settings) -> list[Part]:
    spec = backend.spec
    awake = []
    if backend.protected and backend.scales_to_zero:
        awake = [button("Keep one instance awake", "resize", backend, min_instances=1)]
    shown = facts(spec, backend.server.resource.location, settings)
    price = price_in_place(backend, spec, settings, len(backend.serving))
    quoted = price_of(spec, settings, backend.server.resource.location)
    if len(backend.serving) > 1:
        shown[backend.platform.words.place] = places(backend)
        shown["Price"] = f"{per_hour(price)} for {len(backend.serving)} replicas"
    if standing_in := sum(
        backend.spec_on(s).provisioning != spec.provisioning for s in backend.serving
    ):
        shown["Price"] = f"{per_hour(price)}, with {standing_in} on-demand until spot is back"
    return [
        Facts({**shown, **promises(backend, settings)}),
        lease(backend),
        *([Paragraph("Protected: changes ask first.")] if backend.protected else []),
        *(Paragraph(f"{Tone.WARNING} {one}") for one in cautions(spec, backend.protected)),
        *([Note([code(url), " · model ", code(backend.name)])] if url else []),
        *([Note(f"The price is from {source_in_words(settings, quoted)}.")] if quoted else []),
        Buttons([button("Check", "check", backend), *awake, *ending_buttons(backend)]),
    ]


def stopped(backend: Backend) -> list[Part]:
    price = per_hour(backend.usd_per_hour)
    start = possible(backend, button("Start", "start", backend))
    again = start or [button("Request another", "move", backend)]
    return [
        Paragraph(backend.platform.words.stopped.format(name=backend.name, price=price)),
        *next_start(backend),
        Buttons([*again, button("Tear down", "teardown", backend)]),
    ]


def ways_out_of_an_empty_zone(backend: Backend, settings: Settings) -> list[Part]:
    spec = backend.spec
    if not (offers := possible(backend, button("Move to another zone", "move", backend))):
        return stopped(backend)
    price = price_of_all([spec] * backend.replicas, settings)
    here = price_in_place(backend, spec, settings)
    costs = f"the same, {per_hour(price)}," if price == here else f"up to {per_hour(price)},"
    text = f"Another zone costs {costs} and needs on-call's approval."
    has_on_demand = Provisioning.ON_DEMAND in backend.platform.catalog.ways_for(spec)
    if spec.provisioning is Provisioning.SPOT and has_on_demand:
        full = price_in_place(backend, spec.on_demand, settings)
        more = "" if here is None or full is None else f", {per_hour(full - here)} more"
        text += f" On-demand here costs {per_hour(full)}{more}."
        offers += possible(backend, button("Start on-demand", "start", backend, on_demand=True))
    return [Paragraph(text), Buttons(offers)]


def past_the_backstop(backend: Backend) -> list[Part]:
    """How to run for longer than Google's own limit, which is fixed while the server runs."""
    name, server = backend.name, backend.platform.words.server
    if stop := possible(backend, button("Stop", "stop", backend)):
        advice = (
            f"Google's limit cannot be changed while the {server} runs. To run for longer, stop "
            f"it, then start {name} with --lease or --keep. It is down until the model has loaded."
        )
        return [Paragraph(advice), Buttons(stop)]
    advice = (
        f"Google's limit on a {server} cannot be changed. To go on, request another with "
        f"move {name} --lease 1d. That may wait in a queue, and on-call approves it."
    )
    return [Paragraph(advice), Buttons([button("Request another", "move", backend)])]


class Outcome(Result):
    """A backend as an operation left it."""

    backend: str
    kind: Kind
    state: State
    # The number of its settings.
    version: int
    model: str
    # None when the model could not be pinned to a commit.
    revision: str | None
    hardware: str
    location: str | None
    # Of all its replicas together.
    usd_per_hour: float | None
    replicas: int
    lease_ends_at: datetime | None
    run_ends_at: datetime | None
    # The address that stays the same through restarts, moves and updates.
    url: str | None
    warnings: list[str]
    card: Message = Field(exclude=True)

    def to_message(self) -> Message:
        return self.card


def outcome(
    backend: Backend,
    title: str,
    parts: Sequence[Part],
    url: str | None = None,
    warnings: Sequence[str] = (),
) -> Outcome:
    notes = [Paragraph(f"{Tone.WARNING} {warning}") for warning in warnings]
    return Outcome(
        backend=backend.name,
        kind=backend.kind,
        state=backend.state.shown,
        version=backend.version,
        model=backend.spec.model,
        revision=backend.spec.revision,
        hardware=backend.spec.hardware,
        location=backend.server.resource.location or None,
        usd_per_hour=backend.usd_per_hour,
        replicas=len(backend.serving),
        lease_ends_at=backend.lease_ends_at,
        run_ends_at=backend.run_ends_at,
        url=url,
        warnings=list(warnings),
        card=Message(title, [*notes, *parts], Tone.GOOD),
    )
