"""The one place that asks how a server is. It stores samples, which everything else reads."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial

from sqlalchemy.orm import Session

from core.errors import Problem
from core.units import now, rough_duration
from deploy import conditions
from deploy.backend import Backend
from deploy.compiling import is_compiling
from deploy.conditions import Symptom, Trouble
from deploy.contract import Phase, Resource, ServerStatus
from deploy.figures import figures_of, series_of
from deploy.fleet import Fleet, locked
from deploy.objectives import objective_of
from deploy.platforms.registry import PLATFORMS
from deploy.probing import Look, health_of, is_its_fault, load_of, look_at
from deploy.samples import Sample, fresh_since, last_seen_well, latest_sample, suspects
from deploy.server import Server
from deploy.spec import Kind, State
from deploy.tokens import add_tokens
from deploy.windows import first_sampled, probe_times, readings
from serving import chat
from serving.metrics import Load
from serving.server import ModelServer, NoAnswerInTime

STARTING = (State.QUEUED, State.PROVISIONING, State.LOADING)
# How often in one window its figures are worked out, and Monitoring is asked about a sleeper.
JUDGEMENTS, MONITORING_READS = 12, 2
MONITORING_LAG, MINUTE = timedelta(minutes=3), timedelta(minutes=1)


@dataclass(frozen=True)
class Observation:
    backend: Backend
    server: Server
    state: State
    detail: str = ""
    status: ServerStatus | None = None
    # False when Google or a proxy was in the way, or its answer was late: the state is no fact.
    is_current: bool = True
    # It was serving a moment ago, and only missed the short wait of a glance.
    is_late: bool = False
    # Set when it is running. Calling a service that scales to zero wakes it.
    endpoint: ModelServer | None = None
    # The name that the server gives its model.
    model: str | None = None


class Surveys:
    """One listing for each platform and project, shared by those who look at the same time."""

    def __init__(self, fleet: Fleet, servers: Sequence[Server]) -> None:
        self._fleet = fleet
        self._wanted = Counter((s.resource.kind, s.resource.project) for s in servers if s.exists)
        self._listings: dict[tuple[Kind, str], asyncio.Task[dict[Resource, ServerStatus]]] = {}

    async def status_of(self, server: Server) -> ServerStatus | None:
        place, listed = (server.resource.kind, server.resource.project), {}
        if server.exists and self._wanted[place] > 1:
            if place not in self._listings:
                self._listings[place] = asyncio.create_task(self._list(*place))
            listed = await self._listings[place]
        # A listing may fail, or leave out a zone in trouble, so only a direct look says "gone".
        return listed.get(server.resource) or await self._fleet.status_of(server)

    async def _list(self, kind: Kind, project: str) -> dict[Resource, ServerStatus]:
        with suppress(Problem):
            listed = await PLATFORMS[kind].provider(self._fleet.google).survey(project)
            return {status.resource: status for status in listed}
        return {}


class Observer:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._database = fleet, fleet.core.database
        self._settings, self._alerts = fleet.core.settings, fleet.core.settings.alerts
        self.every = min(self._settings.timing.sweep / 2, self._alerts.probe_every)
        self.glance_seconds = self._settings.timing.glance.total_seconds()
        # Remembered, since a container's name stops resolving when it dies.
        self._private: set[str] = set()

    async def look(self, backends: Sequence[Backend]) -> list[Observation]:
        """A fresh look for someone who waits: at the best server of each, and waking none."""
        return await self._look_at_all([(backend, backend.server) for backend in backends])

    async def look_at_replicas(self, backends: Sequence[Backend]) -> dict[str, Observation]:
        """The same at every replica and stand-in, by server id."""
        wanted = [(b, server) for b in backends for server in b.serving + b.stand_ins]
        return {seen.server.id: seen for seen in await self._look_at_all(wanted)}

    async def _look_at_all(self, wanted: Sequence[tuple[Backend, Server]]) -> list[Observation]:
        surveys = Surveys(self._fleet, [server for _, server in wanted])
        doubts = asyncio.create_task(self._database.read(lambda s: suspects(s, self._settings)))

        async def glance(backend: Backend, server: Server) -> Observation:
            seen = await self.locate(backend, server, surveys)
            if seen.endpoint is None:
                return seen
            if backend.scales_to_zero:
                return replace(seen, detail="Not probed: that wakes it.")
            return await self._glance_at(seen, seen.endpoint, (await doubts).get(server.id))

        seen = await asyncio.gather(*(glance(*each) for each in wanted))
        await doubts
        return seen

    async def _glance_at(
        self, seen: Observation, endpoint: ModelServer, doubt: Sample | None
    ) -> Observation:
        """`doubt` is its latest sample, if that was not well."""
        if problem := await health_of(endpoint, self.glance_seconds):
            is_late = isinstance(problem, NoAnswerInTime) and seen.server.state is State.READY
            return await self._late(seen, problem) if is_late else _in_trouble(seen, problem)
        seen = replace(seen, model=await endpoint.served_name())
        # A hung engine passes the health check.
        if doubt and doubt.failed_as not in (None, Symptom.COMPILING):
            seconds = min(self.glance_seconds, self._alerts.probe_timeout.total_seconds())
            try:
                await self.probe(seen.server, endpoint, seconds)
            except Problem as problem:
                return _in_trouble(seen, problem)
        return seen

    async def _late(self, seen: Observation, problem: Problem) -> Observation:
        """A glance is too short to tell a stall from a death, unless the samples agree."""
        last = await self._database.read(lambda session: latest_sample(session, seen.server))
        served_at = last_seen_well(last, seen.server.ready_at)
        if served_at is None or served_at < fresh_since(self._settings):
            return _in_trouble(seen, problem)
        detail = f"{problem.message} It was serving {rough_duration(now() - served_at)} ago."
        return replace(seen, state=State.UNHEALTHY, detail=detail, is_current=False, is_late=True)

    async def locate(self, backend: Backend, server: Server, surveys: Surveys) -> Observation:
        """What Google says, to which every running server is ready."""
        known = Observation(backend, server, server.state)
        if server.state is State.DELETING and server.operation_id:
            return known
        try:
            status = await surveys.status_of(server)
        except Problem as problem:
            age = rough_duration(now() - server.state_since)
            detail = f"Last known state, set {age} ago. It cannot be seen now: {problem.message}"
            return replace(known, detail=detail, is_current=False)
        if status is None:
            gone = replace(known, state=State.GONE, detail="It no longer exists in the cloud.")
            return known if server.operation_id else gone
        state = server.platform.state_of(status)
        if state is not State.READY:
            detail = status.detail if status.phase is Phase.FAILED else ""
            return replace(known, state=state, detail=detail, status=status)
        if (server.operation_id and server.state in STARTING) or not (status.ip or status.url):
            return replace(known, state=State.LOADING, status=status)
        endpoint = self._fleet.connect_at(backend, status, backend.spec_on(server))
        return replace(known, state=state, status=status, endpoint=endpoint)

    async def sample(
        self, seen: Observation
    ) -> tuple[Observation, Callable[[Session, Backend | None], None]]:
        """Adds what the server itself shows. Returns that, and the transaction that stores it.

        That takes the backend as locked, or None for one that has no row.
        """
        backend, server = seen.backend, seen.server
        last = await self._database.read(lambda session: latest_sample(session, server))
        sample = Sample.following(last, server)
        if seen.endpoint and await self._may_probe(backend):
            look = await self._look_at(seen.endpoint, server, last)
            if look.symptom is Symptom.HUNG and await is_compiling(
                self._fleet.google, backend, server, sample.served_at or server.state_since
            ):
                look = replace(look, symptom=Symptom.COMPILING)
            seen = _in_trouble(seen, look.problem) if look.problem else seen
            if seen.is_current and seen.state is not State.LOADING:
                sample.record(look)
        elif seen.endpoint and backend.scales_to_zero:
            await self._count_responses(server, last, sample)
        elif seen.is_current and _has_left_service(seen):
            said = Problem(f"Google says that it is {seen.state}. {seen.detail}".strip())
            sample.record(Look(problem=said, symptom=Symptom.DEAD))
        elif seen.is_current:
            sample.failures, sample.trouble = 0, None
        sample.at, sample.detail = now(), seen.detail
        sample.state = seen.state if seen.is_current else None

        def store(session: Session, stored: Backend | None) -> None:
            row = _same_engine(stored, server)
            if server.backend_id and row is None:
                return  # The engine that it is about was replaced while a probe waited.
            session.add(sample)
            is_answering = sample.state is State.READY and not backend.scales_to_zero
            if is_answering and self._is_turn(last, JUDGEMENTS):
                sample.trouble = self._degradation(session, seen, sample.trouble)
            if row:
                _count_traffic(session, row, server, sample.load)

        return seen, store

    async def look_at_traffic(self, backend: Backend, seconds: float) -> None:
        """Brings its traffic up to date, unless that takes longer than `seconds`."""
        running = [server for server in backend.serving if server.exists and not server.is_down]
        await asyncio.gather(*(self._refresh_traffic(backend, each, seconds) for each in running))

    async def _refresh_traffic(self, backend: Backend, server: Server, seconds: float) -> None:
        hour_ago = now() - timedelta(hours=1)
        load = last_hour = None
        with suppress(Problem, TimeoutError):
            async with asyncio.timeout(seconds):
                if backend.scales_to_zero:
                    monitoring = self._fleet.google.monitoring
                    last_hour = await monitoring.request_count(server.resource, hour_ago)
                else:
                    load = await load_of(await self._fleet.connect_to(backend, server))

        def store(session: Session) -> None:
            if row := _same_engine(locked_owner(session, server), server):
                _count_traffic(session, row, server, load)
                if last_hour is not None:
                    row.count_last_hour(last_hour)

        await self._database.write(store)

    async def answers(self, backend: Backend) -> bool:
        """A hung engine passes the health check, but not this."""
        with suppress(Problem):
            timeout = self._alerts.probe_timeout.total_seconds()
            await self.probe(*await self._fleet.reach(backend), timeout)
            return True
        return False

    async def is_awake(self, backend: Backend) -> bool:
        """Of one that scales to zero, by Monitoring's last measure."""
        return await self._fleet.google.monitoring.is_awake(backend.server.resource)

    async def probe(self, server: Server, endpoint: ModelServer, timeout: float = 30) -> None:
        async with self.own_request(server):
            await chat.probe(endpoint, timeout)

    @asynccontextmanager
    async def own_request(self, server: Server) -> AsyncIterator[None]:
        """It is counted before it is sent, so that no look meanwhile takes it for a caller's."""

        def count(change: int, session: Session) -> None:
            if row := _same_engine(locked_owner(session, server), server):
                row.count_own_requests(change)

        await self._database.write(partial(count, 1))
        try:
            yield
        except Problem:
            await self._database.write(partial(count, -1))
            raise

    async def _may_probe(self, backend: Backend) -> bool:
        """All day, which must wake nothing. A public server may bill by use, so it must matter."""
        if backend.scales_to_zero:
            return False
        if backend.protected or backend.id in self._private:
            return True
        if await backend.platform.is_private(self._settings, backend.name):
            self._private.add(backend.id)
        return backend.id in self._private

    async def _look_at(self, endpoint: ModelServer, server: Server, last: Sample | None) -> Look:
        seconds, as_ours = self._alerts.probe_timeout.total_seconds(), self.own_request(server)
        # Only an answer shows that it has come up.
        is_due = server.state is not State.READY
        if last is None:
            return await look_at(endpoint, None, now(), is_due, seconds, as_ours)
        is_due |= last.failures > 0 or now() - last.tested_at >= self._alerts.probe_every * 0.9
        # A request that fails half-way has moved the counters too.
        before = None if last.failures and last.failed_as is Symptom.FAILING else last.load
        return await look_at(endpoint, before, last.at, is_due, seconds, as_ours)

    def _degradation(
        self, session: Session, seen: Observation, earlier: Trouble | None
    ) -> Trouble | None:
        server, end = seen.server, now()
        start = its_start = end - self._alerts.window
        found = readings(session, [server], start, end)
        if server.backend_id:  # What an earlier engine did is not this one's state.
            found = [reading for reading in found if reading.at >= server.state_since]
            its_start = max(start, server.state_since)
        return conditions.degradation(
            figures_of(found, start, end),
            series_of(found, start, end, 3),
            probe_times(session, server, its_start),
            objective_of(session, self._settings, seen.backend).ttft_ms,
            first_sampled(session, server, its_start) or end,
            earlier,
        )

    async def _count_responses(self, server: Server, last: Sample | None, sample: Sample) -> None:
        if not self._is_turn(last, MONITORING_READS):
            return
        since = max(now() - self._alerts.window - MONITORING_LAG, server.state_since)
        # Far enough back to see when it began to wake.
        earlier = max(since - conditions.LONGEST_WAKING, server.state_since)
        with suppress(Problem):
            counted = await self._fleet.google.monitoring.responses(server.resource, earlier)
            awake = conditions.without_cold_starts(counted)
            minutes = [minute for minute in awake if minute.start + MINUTE > since]
            sample.trouble = conditions.failed_responses(minutes)
            if minutes and not minutes[-1].failed:
                sample.served_at = minutes[-1].start

    def _is_turn(self, last: Sample | None, turns_in_a_window: int) -> bool:
        step = self._alerts.window.total_seconds() / turns_in_a_window
        return last is not None and now().timestamp() // step != last.at.timestamp() // step


def _has_left_service(seen: Observation) -> bool:
    """As a TPU does for repair. A server that stops or vanishes gets a state of its own."""
    return seen.server.state is State.READY and seen.state in (*STARTING, State.FAILED)


def _in_trouble(seen: Observation, problem: Problem) -> Observation:
    if is_its_fault(problem) and seen.server.state in (*STARTING, State.STOPPED):
        return replace(seen, state=State.LOADING)
    is_current = is_its_fault(problem)
    return replace(seen, state=State.UNHEALTHY, detail=problem.message, is_current=is_current)


def locked_owner(session: Session, server: Server) -> Backend | None:
    """None for an external server, which has no row."""
    return locked(session, server.backend_id) if server.backend_id else None


def _same_engine(backend: Backend | None, seen: Server) -> Server | None:
    """Its row, unless it has none or runs another engine by now."""
    if backend is None:
        return None
    row = backend.server_called(seen.id)
    return row if (row.generation, row.granted_at) == (seen.generation, seen.granted_at) else None


def _count_traffic(session: Session, row: Server, seen: Server, load: Load | None) -> None:
    # A sample that another has overtaken would look like a restart of the counter.
    if load and row.traffic.sampled_at == seen.traffic.sampled_at:
        # The first sample of an engine that we started holds every token since the grant.
        is_whole_run = row.traffic.sampled_at is None and row.generation
        since = (is_whole_run and row.granted_at) or now()
        row.count_traffic(load)
        if row.backend_id and row.traffic.new_tokens:
            add_tokens(session, row.backend_id, row.traffic.new_tokens, since)
