import asyncio
from datetime import datetime

from pydantic import BaseModel, Field

from alerts.incidents import store
from alerts.incidents.incident import Incident
from core.messages import (
    Bullets,
    Button,
    Buttons,
    Message,
    Note,
    Part,
    Table,
    Text,
    bold,
    code,
    when,
)
from core.operations import ledger
from core.operations.heartbeats import bot_is_live
from core.operations.tables import Operation
from core.results import Result
from core.units import counted, now, per_hour, rough_duration
from deploy.fleet import Fleet
from deploy.gateway.health import GatewayHealth, look_at_gateway
from deploy.gateway.tables import NAME, live_gateway
from deploy.observer import Observation, Observer
from deploy.rollout.versions import VersionLine, versions_of, versions_part
from deploy.spec import Kind, State
from deploy.upkeep.watch import Watch
from handlers.call import Call
from handlers.declaration import BackendArgs, command
from handlers.health import SIGNS, is_being_mended, judged

MOST_IN_DETAIL = 8


class ServerLine(BaseModel):
    name: str
    state: State
    location: str | None
    # Whether new requests are sent to it.
    in_traffic: bool
    provisioning: str | None
    usd_per_hour: float | None

    def line(self) -> Text:
        is_idle = self.state is State.READY and not self.in_traffic
        facts = (self.location, self.provisioning, "no new requests" if is_idle else self.state)
        return ["– ", code(self.name), " ", " · ".join(filter(None, facts))]


class BackendStatus(BaseModel):
    name: str
    kind: Kind
    state: State
    # False when it cannot be seen just now, and the state is the last one known, or unhealthy
    # if it was well a moment ago and is late to answer.
    is_current: bool
    detail: str
    model: str | None
    usd_per_hour: float | None
    operation: str | None
    hardware: str | None
    provisioning: str | None
    location: str | None
    lease_ends_at: datetime | None
    # Its hours, such as "mon-fri 08:00-19:00 Europe/Oslo".
    schedule: str | None
    next_start: datetime | None
    team: str | None
    scales_to_zero: bool
    protected: bool
    owner: str | None
    # The number of its settings.
    version: int
    versions: list[VersionLine]
    # How many servers it should have.
    replicas: int
    servers: list[ServerLine]
    # The id of its open incident.
    incident: str | None
    ref: str = Field(exclude=True)
    doing: str | None = Field(exclude=True)
    is_being_mended: bool = Field(exclude=True)

    @property
    def is_ready(self) -> bool:
        return self.state is State.READY and self.is_current

    @property
    def is_in_trouble(self) -> bool:
        return self.state in (State.UNHEALTHY, State.FAILED, State.DEGRADED) or not self.is_current

    def health(self) -> str:
        return self.state if self.is_current else "cannot be seen"

    def price(self) -> str:
        if self.state is State.STOPPED:
            return "only its disk bills" if self.usd_per_hour else "not billing"
        return per_hour(self.usd_per_hour) + (" while awake" if self.scales_to_zero else "")

    def parts(self) -> list[Part]:
        doing = f" · {self.doing} in progress" if self.doing else ""
        sign = SIGNS.get(self.state, "🟡") if self.is_current else "❔"
        lines: list[Text] = [
            [f"{sign} ", bold(self.name), f" {self.health()}{doing} · {self.price()}"]
        ]
        if self.schedule:
            lines.append(self._hours())
        elif self.lease_ends_at and self.state is not State.STOPPED:
            left = rough_duration(self.lease_ends_at - now())
            is_over = self.lease_ends_at <= now()
            lease = "not yet enforced; it ended" if is_over else f"{left} left, until"
            lines.append([f"Lease: {lease} ", when(self.lease_ends_at)])
        if self.detail:
            lines.append(self.detail)
        if len(self.servers) > 1 or any(s.provisioning != self.provisioning for s in self.servers):
            lines += [server.line() for server in self.servers]
        hardware = self.hardware and f"{self.hardware} {self.provisioning}"
        facts = [self.model, hardware or "external", self.location, self.protected and "protected"]
        small_print = Note(" · ".join(fact for fact in facts if isinstance(fact, str)))
        return [Bullets(lines, "none"), small_print, *self._next_steps()]

    def _hours(self) -> Text:
        verb, moment = (
            ("stops", self.lease_ends_at) if self.lease_ends_at else ("starts", self.next_start)
        )
        coming = when(moment) if moment and moment > now() else "now"
        return [f"Schedule: {self.schedule} · {verb} ", coming]

    def history(self) -> list[Part]:
        if len(self.versions) < 2:
            return []
        can_return = not self.doing and any(v.standing == "previous" for v in self.versions)
        back = Button(f"Roll back {self.name}", "rollback", {"backend": self.ref})
        return [versions_part(self.versions), *([Buttons([back])] if can_return else [])]

    def _next_steps(self) -> list[Part]:
        backend = {"backend": self.ref}
        if self.doing:
            return []
        if self.state is State.STOPPED and not self.is_being_mended:
            return [Buttons([Button(f"Start {self.name}", "start", backend)])]
        if self.is_in_trouble:
            return [Buttons([Button(f"Check {self.name}", "check", backend, "primary")])]
        return []


class GatewayStatus(BaseModel):
    url: str | None
    # Null where it cannot be seen: only callers inside the network reach it.
    state: State | None
    detail: str
    usd_per_hour: float

    def part(self) -> Part:
        sign = SIGNS.get(self.state, "🟡") if self.state else "❔"
        health = f" {self.state or 'cannot be seen'} · {per_hour(self.usd_per_hour)}"
        lines: list[Text] = [[f"{sign} ", bold("The gateway"), health]]
        return Bullets([*lines, self.detail] if self.detail else lines, "none")


class Status(Result):
    backends: list[BackendStatus]
    gateway: GatewayStatus | None = None

    def to_message(self) -> Message:
        message = self._of_backends()
        if self.gateway is None:
            return message
        if self.gateway.state is State.UNHEALTHY:
            title = f"The gateway is down · {message.title}"
            return Message(title, [self.gateway.part(), *message.parts])
        return Message(message.title, [*message.parts, self.gateway.part()])

    def _of_backends(self) -> Message:
        if not self.backends:
            presets = Buttons([Button("Show presets", "deploy", style="primary")])
            return Message("No backends yet", [presets])
        ready = sum(backend.is_ready for backend in self.backends)
        title = f"{ready} of {counted(len(self.backends), 'backend')} ready"
        worst_first = sorted(self.backends, key=lambda backend: not backend.is_in_trouble)
        if len(worst_first) == 1:
            return Message(title, [*worst_first[0].parts(), *worst_first[0].history()])
        if len(worst_first) <= MOST_IN_DETAIL:
            return Message(title, [part for backend in worst_first for part in backend.parts()])
        rows = [[b.name, b.health(), b.price()] for b in worst_first]
        return Message(title, [Table(["Backend", "State", "Price"], rows)])


@command(
    "status",
    uses=lambda s: (s.fleet, s.observer, s.upkeep.watch),
    runs_unasked=True,
    examples=["status", "status l4"],
)
async def status(
    args: BackendArgs, call: Call, fleet: Fleet, observer: Observer, watch: Watch
) -> Status:
    """Show each backend's health, price and lease."""
    silence = fleet.core.settings.timing.takeover
    if call.origin.door != "slack" and not await call.read(lambda s: bot_is_live(s, silence)):
        await watch.catch_up()
    backends = [await fleet.find(args.backend)] if args.backend else await call.read(fleet.all)
    seen, running, incidents, gateway = await asyncio.gather(
        observer.look_at_replicas(backends),
        call.read(ledger.running),
        call.read(store.open_on_backends),
        _gateway_status(call, fleet),
    )
    operations = {operation.backend_id: operation for operation in running}
    return Status(
        backends=[
            _describe(
                [seen[s.id] for s in b.serving + b.stand_ins],
                operations.get(b.id),
                incidents.get(b.id),
            )
            for b in backends
        ],
        gateway=gateway,
    )


async def _gateway_status(call: Call, fleet: Fleet) -> GatewayStatus | None:
    if (gateway := await call.read(live_gateway)) is None:
        return None
    health = GatewayHealth(State.PROVISIONING)
    if gateway.url:
        seconds = fleet.core.settings.timing.glance.total_seconds()
        health = await look_at_gateway(fleet, gateway.url, seconds)
    state = health.state
    if health.is_late:  # Only its watch waits long enough to tell a stall from a death.
        incident = await call.read(lambda session: store.latest_on(session, NAME))
        state = state if incident and incident.is_open else None
    return GatewayStatus(
        url=gateway.url, state=state, detail=health.detail, usd_per_hour=gateway.usd_per_hour
    )


def _describe(
    replicas: list[Observation], operation: Operation | None, incident: Incident | None
) -> BackendStatus:
    backend, spec = replicas[0].backend, replicas[0].backend.spec
    seen = judged(replicas, incident, is_changing=operation is not None)
    states = {replica.server.id: replica.state for replica in replicas}
    is_known = backend.known_spec is not None
    servers = [
        ServerLine(
            name=server.resource.name,
            state=states.get(server.id, server.state).shown,
            location=server.resource.location if is_known and server.exists else None,
            in_traffic=server.in_traffic,
            provisioning=backend.spec_on(server).provisioning if is_known else None,
            usd_per_hour=server.usd_per_hour,
        )
        for server in backend.servers
    ]
    return BackendStatus(
        name=backend.name,
        ref=backend.ref,
        kind=backend.kind,
        state=seen.state,
        is_current=seen.is_current,
        detail=seen.detail,
        incident=incident.id if incident else None,
        is_being_mended=is_being_mended(seen),
        model=spec.model or seen.model,
        usd_per_hour=backend.usd_per_hour,
        operation=operation.id if operation else None,
        doing=operation.kind if operation else None,
        hardware=spec.hardware or None,
        provisioning=spec.provisioning if is_known else None,
        location=seen.server.resource.location if is_known and seen.server.exists else None,
        lease_ends_at=backend.lease_ends_at,
        schedule=backend.timetable.in_words() if backend.timetable else None,
        next_start=backend.next_start,
        team=backend.team,
        scales_to_zero=backend.scales_to_zero,
        protected=backend.protected,
        owner=backend.owner or None,
        version=backend.version,
        versions=versions_of(backend),
        replicas=backend.replicas,
        servers=servers,
    )
