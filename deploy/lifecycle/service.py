"""Begins what people and leases ask of a backend, as part of the caller's transaction."""

import asyncio
from dataclasses import replace
from datetime import timedelta
from typing import TypeVar

from sqlalchemy.orm import Session

from core.columns import new_id
from core.database import lock
from core.errors import Problem, UsageError
from core.messages import Button, Buttons, Paragraph, mention, when
from core.operations.started import Started
from core.origin import Address, Origin
from deploy import cards
from deploy.backend import Backend
from deploy.fleet import Fleet, named
from deploy.lease import Lease, Reservation
from deploy.lifecycle import approvals, rolling, scaling
from deploy.lifecycle.extension import require_no_schedule
from deploy.lifecycle.job import Task
from deploy.lifecycle.mending import Mending
from deploy.lifecycle.placement import unplaced
from deploy.lifecycle.search import best_first
from deploy.lifecycle.starter import Starter, Work, task_for
from deploy.money import budget
from deploy.money.commitment import commitment_of
from deploy.observer import Observer
from deploy.planning.alternatives import require_fit
from deploy.planning.options import changed
from deploy.planning.presets import preset
from deploy.planning.request import (
    DeployRequest,
    LeaseOptions,
    MoveRequest,
    ResizeRequest,
    RestartRequest,
    RollbackRequest,
    Terms,
    UpdateRequest,
    candidates,
    lease_for,
    lease_in_advance,
    require_replicable,
)
from deploy.spec import Spec, State

R = TypeVar("R", bound=RestartRequest)


class NameTaken(Problem):
    code = "exists"


class Lifecycle:
    def __init__(self, fleet: Fleet, observer: Observer, roll: Work) -> None:
        self._fleet, self._observer = fleet, observer
        self._core, self._settings = fleet.core, fleet.core.settings
        self._starter = Starter(fleet, observer, roll)
        self.mending = Mending(fleet.core, self._starter)
        self.workflows = self._starter.workflows

    async def look_before_asking(
        self, ref: str | None, origin: Origin, always_asks: bool = False
    ) -> None:
        """So that a question shows the traffic as it is now, and no mending is in its way."""
        await self._look(await self._fleet.find(ref), origin, always_asks)

    async def look_before_rolling(self, ref: str | None, request: R, origin: Origin) -> R:
        """Returns the request as it is to be carried out: in place, if nothing serves now."""
        backend = await self._fleet.find(ref)
        if not rolling.is_wanted(backend, request):
            await self._look(backend, origin)
            return request
        # The bot reaches its servers, or its own samples would call them down.
        is_in_network = origin.door == "slack" and not self._fleet.is_tunnelled(backend)
        seconds = self._seconds_to_look(origin)
        is_dead, _ = await asyncio.gather(
            rolling.has_just_died(self._fleet, backend, seconds, is_in_network),
            self._look(backend, origin),
        )
        return request.model_copy(update={"in_place": True}) if is_dead else request

    async def _look(self, backend: Backend, origin: Origin, always_asks: bool = False) -> None:
        await self.mending.give_way(backend)
        if always_asks or (backend.protected and not origin.confirmed):
            await self._observer.look_at_traffic(backend, self._seconds_to_look(origin))

    def _seconds_to_look(self, origin: Origin) -> float:
        """In Slack two looks and the change have to fit inside the time for the ack."""
        return self._settings.timing.ack.total_seconds() / 3 if origin.door == "slack" else 15

    def begin_deploy(
        self, session: Session, preset_name: str, request: DeployRequest, origin: Origin
    ) -> Started:
        settings = self._settings
        spec = request.applied_to(preset(preset_name, settings))
        lease = Lease(length=lease_for(spec, request, settings.money.lease))
        places = best_first(session, spec, candidates(spec, request.zone, settings))
        require_replicable(spec, request.replicas, request.fallback)
        require_fit(spec, settings, request.force)
        identity, name = new_id(), request.name or spec.preset
        resource = unplaced(spec, name, identity, self._fleet.google.project)
        require_free_name(session, self._fleet, name)
        backend = Backend.new(
            identity,
            name,
            spec,
            resource,
            origin.actor,
            address_for(self._fleet, origin),
            request.production,
            lease.length,
            request.replicas,
            request.zone,
            falls_back=request.fallback is not None,
            team=request.team,
        )
        session.add(backend)
        reserved = self._starter.allow(session, backend, spec, lease, origin)
        facts = {"Lease": lease_in_advance(spec, lease.length), **cards.promises(backend, settings)}
        servers = [backend.server, *self._starter.join(backend, spec, request.replicas - 1)]
        task = task_for(backend, servers, facts=facts, locations=places, wait=request.wait)
        return self._starter.begin(session, "deploy", backend, task, origin, reserved)

    def begin_start(
        self, session: Session, ref: str | None, origin: Origin, terms: Terms | None = None
    ) -> Started:
        backend, terms = self._starter.idle(session, ref), terms or Terms()
        if refusal := backend.platform.refusal("start", backend.name):
            restart = Buttons([cards.button("Restart its engine", "restart", backend)])
            is_stopped = backend.state is State.STOPPED
            raise Problem(refusal, *(cards.stopped(backend) if is_stopped else [restart]))
        backend.wake()
        spec = terms.applied_to(backend.spec)
        if why := backend.platform.why_it_is_replaced(backend.spec, spec):
            way = spec.provisioning.value
            raise UsageError(f"{why} Replace it: move {backend.name} --{way}")
        stopped = [server for server in backend.serving if server.state is State.STOPPED]
        if stopped and not backend.server.is_down:
            return scaling.begin_starting_the_rest(
                self._starter, session, backend, stopped, terms, origin
            )
        lease = _next_lease(backend, spec, terms, backend.lease)
        if terms.lease or (terms.spot and spec != backend.spec):
            on_these = f"{spec.provisioning}. Lease: {lease_in_advance(spec, lease.length)}."
            approvals.confirm_if_protected(backend, origin, "Start", f"It will be {on_these}")
        reserved = self._starter.allow(session, backend, spec, lease, origin, terms.production)
        return self._starter.begin(
            session, "start", backend, task_for(backend, spec=spec), origin, reserved
        )

    def begin_stop(
        self, session: Session, ref: str | None, origin: Origin, reason: str | None = None
    ) -> Started:
        backend = self._starter.idle(session, ref)
        if refusal := backend.platform.refusal("stop", backend.name):
            raise Problem(refusal, Buttons(cards.ending_buttons(backend)))
        approvals.confirm_if_protected(backend, origin, "Stop", "Its callers will get errors.")
        if origin.door != "schedule":
            backend.rest()
        return self._starter.begin(
            session, "stop", backend, _ending(backend, origin, reason), origin
        )

    def begin_restart(
        self, session: Session, ref: str | None, request: RestartRequest, origin: Origin
    ) -> Started:
        backend = self._starter.idle(session, ref, beside_a_search=True)
        if backend.state is State.STOPPED:
            return self.begin_start(session, backend.ref, origin)
        return self._run_anew(session, "restart", backend, backend.spec, request, origin)

    def begin_update(
        self, session: Session, ref: str | None, request: UpdateRequest, origin: Origin
    ) -> Started:
        backend = self._starter.idle(session, ref)
        spec = changed(backend.spec, request)
        if request.team and spec == backend.spec:
            return self._relabel(session, backend, request.team, origin)
        if request.team and request.team != backend.team:
            alone = f"update {backend.name} --team {request.team}"
            raise UsageError(f"A team is not tried or rolled back, so change it alone: {alone}")
        if spec == backend.spec:
            raise UsageError(f"That changes nothing on {backend.name}. See help update.")
        return self._change(session, "update", backend, spec, request, origin)

    def _relabel(self, session: Session, backend: Backend, team: str, origin: Origin) -> Started:
        change = f"team {backend.team or 'none'} → {team}"
        approvals.confirm_if_protected(backend, origin, "Update", f"{change}. It keeps serving.")
        backend.join_team(team)
        task = task_for(backend, facts={"Change": change})
        return self._starter.begin(session, "relabel", backend, task, origin)

    def begin_rollback(
        self, session: Session, ref: str | None, request: RollbackRequest, origin: Origin
    ) -> Started:
        backend = self._starter.idle(session, ref)
        if (previous := backend.previous_version) is None:
            raise UsageError(
                f"{backend.name} has served no other version, so has none to return to."
            )
        spec = backend.spec.with_engine_of(previous.spec)
        return self._change(session, "rollback", backend, spec, request, origin)

    def _change(
        self,
        session: Session,
        kind: str,
        backend: Backend,
        spec: Spec,
        request: UpdateRequest | RollbackRequest,
        origin: Origin,
    ) -> Started:
        if backend.state is State.STOPPED:
            raise Problem(
                f"{backend.name} is stopped, so new settings could not be tested. Start it first.",
                Buttons([cards.button("Start", "start", backend)]),
            )
        require_fit(spec, self._settings, request.force)
        return self._run_anew(session, kind, backend, spec, request, origin)

    def _run_anew(
        self,
        session: Session,
        kind: str,
        backend: Backend,
        spec: Spec,
        request: RestartRequest,
        origin: Origin,
    ) -> Started:
        """Gives every replica a new engine, by a rollout or in place."""
        settings = self._settings
        plan = rolling.plan_for(session, backend, kind, request, settings)
        effect = rolling.effect_in_words(backend, spec, plan, settings)
        effect = ". ".join(filter(None, (cards.differences(backend.spec, spec), effect)))
        verb = "Roll back" if kind == "rollback" else kind.capitalize()
        approvals.confirm_if_protected(backend, origin, verb, effect, "/rolls" if plan else "")
        if plan is None:
            return self._starter.begin(session, kind, backend, task_for(backend, spec=spec), origin)
        reserved = Reservation(
            spec=spec,
            usd_per_hour=commitment_of(backend, settings).usd_per_hour,
            servers=backend.replicas,
            spare_usd_per_hour=rolling.spare_price(backend.server.adapted(spec), settings) or 0,
        )
        budget.require_room_for(session, self._core, backend, reserved, origin)
        places = best_first(session, spec, candidates(spec, backend.zone, settings))
        search = {"locations": places, "wait": settings.timing.patience}
        task = task_for(backend, [backend.server], spec, rollout=plan, **search)
        return self._starter.begin(session, kind, backend, task, origin, reserved)

    def begin_resize(
        self, session: Session, ref: str | None, request: ResizeRequest, origin: Origin
    ) -> Started:
        backend = self._starter.idle(session, ref)
        platform, spec = backend.platform, changed(backend.spec, request)
        if request.replicas and (spec == backend.spec or request.replicas != backend.replicas):
            return scaling.begin_scale(
                self._starter, session, backend, request, origin, self._settings
            )
        if spec == backend.spec:
            raise UsageError(f"{backend.name} is {platform.hardware_in_words(spec)} already.")
        if refusal := platform.why_it_is_replaced(backend.spec, spec):
            if request.max_num_seqs:
                raise UsageError(f"{refusal} Change --max-num-seqs with update.")
            given = request.model_dump(include=set(MoveRequest.model_fields))
            return self.begin_move(session, backend.ref, MoveRequest(**given), origin)
        require_fit(spec, self._settings, request.force)
        if (request.lease or request.keep) and (refusal := platform.refusal("resize --lease")):
            raise UsageError(refusal)
        lease = None
        effect = f"{cards.differences(backend.spec, spec)}. {rolling.in_place_in_words(backend)}"
        if request.lease or request.keep or platform.scales_to_zero(spec) != backend.scales_to_zero:
            usual = None if backend.protected else self._settings.money.lease
            lease = _next_lease(backend, spec, request, usual)
            effect += f" Lease: {lease_in_advance(spec, lease.length)}."
        approvals.confirm_if_protected(backend, origin, "Resize", effect)
        if backend.state is State.STOPPED and not (backend.is_in_outage or backend.timetable):
            # It stays stopped, and its start is judged.
            reserved = Reservation(spec=spec, usd_per_hour=backend.usd_per_hour, lease=lease)
        else:
            reserved = self._starter.allow(session, backend, spec, lease, origin)
        return self._starter.begin(
            session, "resize", backend, task_for(backend, spec=spec), origin, reserved
        )

    def begin_move(
        self, session: Session, ref: str | None, request: MoveRequest, origin: Origin
    ) -> Started:
        backend, settings = self._starter.idle(session, ref), self._settings
        if refusal := backend.platform.refusal("move", backend.name):
            raise Problem(refusal)
        old, spec = backend.serving, request.applied_to(backend.spec)
        places = best_first(session, spec, candidates(spec, request.zone, settings))
        if spec != backend.spec:
            require_fit(spec, settings, request.force)
        else:
            places = _elsewhere(backend, places)
        if not places:
            raise UsageError(f"{backend.name} is there already, and no other zone is allowed.")
        lease = _next_lease(backend, spec, request, backend.lease)
        self._starter.require_enforcer(session, spec, lease, origin)
        place = (
            places[0] if len(places) == 1 else f"{request.zone or 'any zone'}, where one is free"
        )
        approvals.approve_move(backend, origin, spec, lease, place, request, settings)
        reserved = self._starter.allow(
            session, backend, spec, lease, origin, request.production, move=request
        )
        task = task_for(
            backend,
            self._starter.join(backend, spec, backend.replicas),
            spec,
            reason=request.reason,
            leaving=[server.id for server in old],
            zone=request.zone,
            locations=places,
            wait=request.wait,
        )
        return self._starter.begin(session, "move", backend, task, origin, reserved)

    def begin_teardown(
        self, session: Session, ref: str, origin: Origin, reason: str | None = None
    ) -> Started:
        """Needs approval, except where the backend's deploy announced that its lease deletes it."""
        backend = self._starter.idle(session, ref)
        is_announced = backend.platform.ending == "teardown" and backend.is_past_its_lease
        if not (origin.door == "schedule" and is_announced):
            approvals.approve_teardown(backend, origin, reason)
        return self._starter.begin(
            session, "teardown", backend, _ending(backend, origin, reason), origin
        )


def require_free_name(session: Session, fleet: Fleet, name: str) -> None:
    lock(session, f"name:{name}")
    if name in fleet.core.settings.backends:
        raise NameTaken(f"{name} is an external backend. Give the new one another --name.")
    if first := named(session, name):
        place = f" in {first.server.resource.location}" if first.server.exists else ""
        start = [cards.button("Start", "start", first)] if first.state is State.STOPPED else []
        raise NameTaken(
            f"{name} exists already, and is {first.state.shown}{place}. For a second, give --name.",
            Paragraph(["Deployed by ", mention(first.owner), ", ", when(first.created_at)]),
            Buttons([*start, Button("Status", "status", {"backend": first.ref})]),
        )


def address_for(fleet: Fleet, origin: Origin) -> Address:
    """Where news about a new backend goes."""
    asked_in = replace(origin.address, thread_ts=None, response_url=None)
    return asked_in if asked_in.channel else fleet.core.team_channel


def _next_lease(
    backend: Backend, spec: Spec, options: LeaseOptions, usual: timedelta | None
) -> Lease:
    if (length := lease_for(spec, options, usual)) is None:
        require_no_schedule(backend)
    return backend.next_lease(length, is_chosen=options.lease is not None)


def _elsewhere(backend: Backend, places: list[str]) -> list[str]:
    """For a move that changes nothing but the place."""
    held = {s.resource.location for s in backend.serving if s.exists and s.state is not State.ENDED}
    others = [place for place in places if place not in held]
    # What cannot be started afresh also moves to outlast its run limit, perhaps in place.
    may_stay = backend.platform.refusal("start") or not held.issubset(places)
    return others + [place for place in places if place in held and may_stay]


def _ending(backend: Backend, origin: Origin, reason: str | None) -> Task:
    """Nobody is asked when the bot ends a server by itself, so its message tells the traffic."""
    facts = {"Traffic": approvals.traffic_in_words(backend)} if origin.door == "schedule" else {}
    return task_for(backend, backend.serving, reason=reason, facts=facts)
