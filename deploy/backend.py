"""A backend, its settings and its servers. Every change to them is a method, with no I/O."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import date, datetime, timedelta
from hashlib import sha256

from sqlalchemy import ForeignKey
from sqlalchemy.orm import Mapped, mapped_column, relationship

from core.columns import Base, Document
from core.origin import Address
from core.units import now
from deploy.contract import Resource
from deploy.lease import Lease, Leased
from deploy.platforms.platform import Platform
from deploy.platforms.registry import PLATFORMS
from deploy.server import Duty, Server
from deploy.spec import Kind, Provisioning, Spec, State
from deploy.timetable import Timetable
from deploy.traffic import Traffic
from serving.server import QUICK_SECONDS, WAKING_SECONDS

# Which replica speaks for a backend: the one that is nearest to serving.
_BEST_FIRST = (
    *(State.READY, State.LOADING, State.PROVISIONING, State.QUEUED, State.FAILED),
    *(State.STOPPED, State.DELETING, State.ENDED, State.GONE),
)
# What a schedule allows for a load that nobody has timed, and the most that it believes of one.
USUAL_LOAD, LONGEST_LOAD = timedelta(minutes=15), timedelta(hours=1)
# So that the bot drains a scheduled server before Google's limit cuts it off.
BEFORE_THE_BACKSTOP = timedelta(minutes=15)


class Version(Base):
    """Settings that a backend has run, numbered from 1."""

    __tablename__ = "versions"

    backend_id: Mapped[str] = mapped_column(ForeignKey("backends.id"), primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    spec: Mapped[Spec] = mapped_column(Document(Spec))
    # Whether it has come up and served, as more than a trial.
    has_run: Mapped[bool] = mapped_column(default=False)
    created_at: Mapped[datetime]


class Backend(Leased):
    """What people want to have running. The row outlives it, as history."""

    __tablename__ = "backends"

    id: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str]
    # The name until it is deleted, so that it can then be used again.
    live_name: Mapped[str | None] = mapped_column(unique=True)
    owner: Mapped[str]
    # Whose bill it is on.
    team: Mapped[str | None]
    # Those that had it before, each under the day on which it left them.
    former_teams: Mapped[dict[date, str] | None] = mapped_column(Document(dict[date, str]))
    # Where news about it goes.
    address: Mapped[Address] = mapped_column(Document(Address))
    protected: Mapped[bool]
    # The number of the settings in force. A server may be trying others.
    version: Mapped[int]
    # Of those that served last with another model or other engine settings.
    previous: Mapped[int | None]
    # How many servers it should have.
    replicas: Mapped[int] = mapped_column(default=1)
    # The zone or region to which its servers were confined, if any.
    zone: Mapped[str | None]
    # Whether an on-demand server may take the place of a spot one that cannot be had.
    falls_back: Mapped[bool] = mapped_column(default=False)
    created_at: Mapped[datetime]
    deleted_at: Mapped[datetime | None]
    versions: Mapped[list[Version]] = relationship(lazy="joined", order_by=Version.number)
    # Every server that it has made, with those that are gone or orphaned.
    made: Mapped[list[Server]] = relationship(lazy="joined", order_by=Server.created_at)

    @classmethod
    def new(
        cls,
        identity: str,
        name: str,
        spec: Spec,
        resource: Resource,
        owner: str,
        address: Address,
        protected: bool = False,
        lease: timedelta | None = None,
        replicas: int = 1,
        zone: str | None = None,
        falls_back: bool = False,
        team: str | None = None,
    ) -> "Backend":
        return cls(
            id=identity,
            name=name,
            live_name=name,
            owner=owner,
            team=team,
            address=address,
            protected=protected,
            version=1,
            replicas=replicas,
            zone=zone,
            falls_back=falls_back,
            lease=lease,
            created_at=now(),
            versions=[Version(number=1, spec=spec, created_at=now())],
            made=[Server.at(resource, identity, Duty.SERVING, version=1)],
        )

    @classmethod
    def external(
        cls, name: str, spec: Spec, usd_per_hour: float | None, protected: bool = False
    ) -> "Backend":
        """One from the config file. It is never stored."""
        resource = Resource(kind=spec.kind, name=name, location="external")
        backend = cls.new(f"external:{name}", name, spec, resource, "", Address(), protected)
        server = backend.server
        server.id, server.state, server.usd_per_hour = backend.id, State.READY, usd_per_hour
        server.take_traffic()
        return backend

    @property
    def ref(self) -> str:
        """For buttons: unlike the name, it never comes to mean a later backend."""
        return f"{self.name}@{self.id}"

    @property
    def spec(self) -> Spec:
        return self.versions[self.version - 1].spec

    @property
    def previous_version(self) -> Version | None:
        """What `rollback` returns to."""
        version = self.versions[self.previous - 1] if self.previous else None
        return version if version and self.spec.with_engine_of(version.spec) != self.spec else None

    @property
    def known_spec(self) -> Spec | None:
        """None for an external backend, of which the config tells no settings."""
        return self.spec if self.spec.hardware else None

    @property
    def kind(self) -> Kind:
        return self.spec.kind

    @property
    def platform(self) -> Platform:
        return PLATFORMS[self.spec.kind]

    @property
    def scales_to_zero(self) -> bool:
        return self.platform.scales_to_zero(self.spec)

    @property
    def seconds_to_answer(self) -> float:
        """How long to wait for a first request, which may have to wake it."""
        return WAKING_SECONDS if self.scales_to_zero else QUICK_SECONDS

    @property
    def serving(self) -> list[Server]:
        """Its replicas, the oldest first. The last one stays here even when it is gone."""
        return [server for server in self.made if server.duty is Duty.SERVING]

    @property
    def server(self) -> Server:
        """The replica that speaks for it, and that the bot calls when any one will do."""
        return min(self.serving, key=_nearness_to_serving)

    @property
    def in_traffic(self) -> list[Server]:
        return [server for server in self.servers if server.in_traffic]

    @property
    def stand_ins(self) -> list[Server]:
        """An operation's own servers that have callers, and so are watched as replicas are."""
        return [server for server in self.in_traffic if server.duty is Duty.JOINING]

    @property
    def traffic(self) -> Traffic:
        """Of all its replicas together."""
        return Traffic.total([server.traffic for server in self.serving])

    @property
    def run_ends_at(self) -> datetime | None:
        """When Google's own limit ends the first of its replicas."""
        return min(filter(None, (server.run_ends_at for server in self.serving)), default=None)

    @property
    def may_fall_back(self) -> bool:
        return self.falls_back and self.spec.provisioning is Provisioning.SPOT

    @property
    def is_in_outage(self) -> bool:
        """A replica has stopped unasked, and is meant to come back."""
        return any(server.outage for server in self.serving)

    @property
    def servers(self) -> list[Server]:
        return [s for s in self.made if s.duty is not Duty.ORPHAN and s.state is not State.GONE]

    @property
    def state(self) -> State:
        return self.server.state

    @property
    def usd_per_hour(self) -> float | None:
        rates = [server.usd_per_hour for server in self.servers]
        return None if None in rates else round(sum(filter(None, rates), 0.0), 4)

    @property
    def ends_at(self) -> datetime | None:
        """When its lease, or else Google, ends this run. None if it is stopped or has no end."""
        if self.state in (State.STOPPED, State.GONE):
            return None
        return self.lease_ends_at or self.run_ends_at

    @property
    def can_be_rebuilt(self) -> bool:
        """In another zone. The disk of a server that was made by hand may hold anything."""
        return all(s.generation for s in self.serving) and not self.platform.refusal("move")

    @property
    def quiet_since(self) -> datetime | None:
        """None if it is not serving, or costs nothing while it waits."""
        if self.state is not State.READY or self.scales_to_zero:
            return None
        moments = (self.traffic.last_used_at, *(server.ready_at for server in self.serving))
        return max(filter(None, moments), default=None)

    @property
    def fingerprint(self) -> str:
        """Changes with anything that could change the answer to a question about it."""
        facts: tuple[object, ...] = (self.version, self.protected)
        for server in self.serving:
            run = server.granted_at and server.granted_at.timestamp()
            facts = (server.id, run, server.generation, server.is_down, *facts)
        return sha256(repr(facts).encode()).hexdigest()[:12]

    def team_on(self, day: date) -> str | None:
        """Its first team also pays for the days when it had none."""
        former = sorted((self.former_teams or {}).items())
        return next((team for left_on, team in former if day < left_on), self.team)

    def server_called(self, identity: str) -> Server:
        return next(server for server in self.made if server.id == identity)

    def spec_on(self, server: Server) -> Spec:
        return server.adapted(self.versions[(server.version or self.version) - 1].spec)

    def has_traffic_besides(self, server: Server) -> bool:
        return any(other is not server for other in self.in_traffic)

    def spare(self, count: int) -> list[Server]:
        """The replicas that it would miss least: the sick, the dear, the crowded, the new."""
        staying = self.serving

        def worth(server: Server) -> tuple[object, ...]:
            neighbours = sum(s.resource.location == server.resource.location for s in staying)
            return server.in_traffic, not server.is_down, not server.is_fallback, -neighbours

        for _ in range(count):
            staying.remove(min(reversed(staying), key=worth))
        return [server for server in self.serving if server not in staying]

    def number(self, spec: Spec) -> int:
        """Of these settings, which get one unless they have one."""
        known = next((version for version in self.versions if version.spec == spec), None)
        if known is None:
            known = Version(number=len(self.versions) + 1, spec=spec, created_at=now())
            self.versions.append(known)
        return known.number

    def assign(self, server: Server, spec: Spec) -> None:
        """The server is to run these settings."""
        server.version = self.number(spec)

    def put_in_force(self, spec: Spec) -> None:
        """At the end of a rollout. A replica that is down gets them when it starts."""
        for server in self.serving:
            self.assign(server, spec)
        self._switch_to(self.number(spec))
        self.versions[self.version - 1].has_run = True

    def pin_model(self, commit: str | None) -> None:
        """Before its first run, so that a restart or a move cannot change the weights."""
        self.versions[0].spec = self.spec.model_copy(update={"revision": commit})

    def accept(self, server: Server, lease_from: datetime | None) -> None:
        """What this server runs is now in force, with the reserved terms. None begins no lease."""
        self._switch_to(server.version)
        if reserved := self.reservation:
            self.protected |= reserved.protected
        if reserved and reserved.lease:
            self.lease = reserved.lease.length
            self.lease_ends_at = lease_from and reserved.lease.end_from(lease_from)
            self._reserve_lease(None)

    def add_server(self, resource: Resource, spec: Spec, is_fallback: bool = False) -> Server:
        server = Server.at(resource, self.id, Duty.JOINING)
        server.is_fallback = is_fallback
        self.made.append(server)
        self.assign(server, spec)
        return server

    def hand_over(self, old: Sequence[Server], new: Sequence[Server]) -> None:
        """The new servers become replicas, and the old cease to be. Either may be none."""
        for server in new:
            server.duty = Duty.SERVING
            server.take_traffic()
        for server in old:
            server.duty, server.outage = Duty.LEAVING, None
        if new:
            self.accept(new[0], new[0].granted_at)

    def scale_to(self, replicas: int) -> None:
        self.replicas = replicas

    def join_team(self, team: str) -> None:
        """For all of today. A team that had it only today is forgotten."""
        if self.team and self.team != team:
            self.former_teams = {now().date(): self.team} | (self.former_teams or {})
        self.team = team

    def confine_to(self, zone: str | None) -> None:
        self.zone = zone

    def lose(self, server: Server) -> None:
        """It has been seen gone."""
        server.vanish()
        if server.duty is Duty.SERVING and len(self.serving) > 1:
            server.duty = Duty.LEAVING

    def give_up_place(self, server: Server) -> None:
        """A lease that began with hardware which was taken back begins again with the next."""
        server.give_up_place()
        if server.duty is Duty.SERVING and self.reservation:
            self._reserve_lease(Lease(length=self.lease, at_least_until=self.lease_ends_at))
            self.lease_ends_at = None

    def release(self, operation_id: str) -> None:
        """The operation has ended. A server that it could not remove is an orphan."""
        for server in self.made:
            if server.operation_id != operation_id:
                continue
            server.operation_id = None
            if server.duty is not Duty.SERVING and server.exists:
                server.duty, server.in_traffic = Duty.ORPHAN, False
            elif server.duty is not Duty.SERVING:
                server.vanish()
        if self.reservation and self.reservation.operation_id == operation_id:
            self.reservation = None

    def come_up(self, server: Server) -> None:
        server.come_up()
        if self.timetable and server.loaded_in:
            slowest = max(self.timetable.loading, min(server.loaded_in, LONGEST_LOAD))
            self.timetable = replace(self.timetable, loading=slowest)
        self.versions[(server.version or self.version) - 1].has_run = True
        self._follow_replicas()
        if server.duty is Duty.SERVING and (self.lease is None or self.lease_ends_at is None):
            self.begin_lease(now())

    def fail(self, server: Server, usual_lease: timedelta) -> None:
        server.fail()
        self._follow_replicas()
        # Nobody chose to keep a backend that never came up.
        if not any(each.ready_at for each in self.serving) and not self.scales_to_zero:
            self.lease_ends_at = self.lease_ends_at or now() + usual_lease

    def follow(self, timetable: Timetable, usual_lease: timedelta) -> None:
        """The length of its lease remains, for a start outside the hours."""
        timed = [server.loaded_in for server in self.serving if server.loaded_in]
        known = [self.timetable.loading] if self.timetable else []
        loading = min(max([*timed, *known], default=USUAL_LOAD), LONGEST_LOAD)
        self.timetable, self.rests_until = replace(timetable, loading=loading), None
        self.lease = self.lease or usual_lease
        if not self.server.is_down or self.is_in_outage:
            self.lease_ends_at = now()
            self.carry_on()

    def drop_timetable(self) -> None:
        """A run that is under way ends when it would have, unless the backend is protected."""
        self.timetable = self.rests_until = None
        if self.protected:
            self.keep()

    def carry_on(self) -> None:
        """A lease that would end within its hours lasts to their end, as far as Google allows."""
        if self.lease_ends_at is None or self.is_resting:
            return
        if shift := self._shift_at(max(self.lease_ends_at, now())):
            limit = self.run_ends_at - BEFORE_THE_BACKSTOP if self.run_ends_at else shift.ends
            self.lease_ends_at = max(self.lease_ends_at, min(shift.ends, limit))

    def stop_recovering(self, *servers: Server) -> None:
        """Nothing will bring them back until someone starts them. The lease ends with the last."""
        for server in servers:
            server.outage = None
        if self.server.is_down and not self.is_in_outage:
            self.lease_ends_at = None

    def retire(self) -> None:
        for server in self.serving:
            server.vanish()
        self.live_name, self.deleted_at = None, now()
        self.lease_ends_at = self.reservation = None

    def _follow_replicas(self) -> None:
        """Settings are in force once every replica runs them."""
        if len({server.version for server in self.serving}) == 1:
            self._switch_to(self.server.version)

    def _switch_to(self, number: int | None) -> None:
        old = self.versions[self.version - 1]
        self.version = number or self.version
        if old.has_run and self.spec.with_engine_of(old.spec) != self.spec:
            self.previous = old.number


def _nearness_to_serving(server: Server) -> tuple[bool, int, bool]:
    return not server.in_traffic, _BEST_FIRST.index(server.state), server.outage is None
