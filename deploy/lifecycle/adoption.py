"""Brings a server that gemma-ops did not make, or has no record of, under management."""

import asyncio
from functools import partial

from pydantic import BaseModel
from sqlalchemy.orm import Session

from core.columns import new_id
from core.errors import Problem, Transient, UsageError
from core.messages import Message, Note, Tone, code
from core.operations.started import Started
from core.operations.tables import Operation
from core.origin import Origin
from core.units import now
from core.workflows.run import Run, Workflow
from deploy import cards, names, notices
from deploy.backend import Backend
from deploy.contract import Order, Phase, Resource, ServerStatus, region_of
from deploy.fleet import Fleet, locked, managed_backends
from deploy.google import labels
from deploy.lifecycle import orphans
from deploy.lifecycle.installation import require_project_for
from deploy.lifecycle.service import NameTaken, address_for, require_free_name
from deploy.planning.presets import PRESETS
from deploy.planning.prices import running_price, stopped_price
from deploy.planning.validation import check_name
from deploy.platforms.registry import PLATFORMS
from deploy.spec import MANAGED, Kind

HEALTH_SECONDS = 5


class AdoptRequest(BaseModel):
    server: str
    zone: str | None
    name: str | None
    team: str | None = None
    protected: bool


class Adoption:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._core, self._settings = fleet, fleet.core, fleet.core.settings
        self.workflow = Workflow("adopt", AdoptRequest, self._adopt, self._on_end)

    def begin(self, session: Session, request: AdoptRequest, origin: Origin) -> Started:
        self._fleet.google.project  # noqa: B018 - raises, with advice, if none is set
        regions = self._settings.cloud.regions
        if request.zone and region_of(request.zone) not in regions:
            raise UsageError(f"{request.zone} is outside [cloud] regions: {', '.join(regions)}.")
        return self._core.operations.begin(
            session,
            "adopt",
            request,
            origin,
            backend_id=new_id(),
            backend_name=request.name or request.server,
            message=Message(f"Adopting {request.server}: looking for it", tone=Tone.WORKING),
        )

    async def _adopt(self, run: Run, request: AdoptRequest) -> cards.Outcome:
        await run.step(require_project_for, "adopt", self._fleet)
        status = await run.step(self._find, request)
        self._require_adoptable(status)
        await run.stop_if_cancelled()
        # The row comes first, so that our label is never seen without it.
        await run.write(partial(self._claim, run, request, status))
        try:
            status = await run.step(self._label, run, status)
        except Problem as problem:
            await run.write(lambda session: locked(session, run.backend_id).retire())
            raise problem.reworded(f"{request.server} was not adopted. {problem.message}") from None
        await run.write(partial(self._take_over, run, status))
        url, warnings = await run.step(self._reach, run, status)
        backend, words = await self._row(run), PLATFORMS[status.resource.kind].words
        parts = cards.serving(backend, url, self._settings)
        if status.phase is Phase.STOPPED:
            parts = cards.stopped(backend)
        limits = words.hand_made if status.generation is None else ""
        origin = Note([f"{words.server} ", code(status.resource.name), f". {limits}"])
        return cards.outcome(backend, f"Adopted {backend.name}", [*parts, origin], url, warnings)

    async def _find(self, request: AdoptRequest) -> ServerStatus:
        zone, regions = request.zone, self._settings.cloud.regions
        places = {
            (spec.kind, location)
            for spec in PRESETS.values()
            for location in PLATFORMS[spec.kind].catalog.locations(
                spec, [region_of(zone)] if zone else regions
            )
        }
        if zone and zone != region_of(zone):
            places = {(kind, zone) for kind in MANAGED if PLATFORMS[kind].place_for(zone) == zone}
        refusals: list[Problem] = []

        async def look(kind: Kind, location: str) -> ServerStatus | None:
            resource = Resource(kind=kind, name=request.server, location=location)
            try:
                return await PLATFORMS[kind].provider(self._fleet.google).find(resource)
            except Transient:
                raise
            except Problem as problem:
                refusals.append(problem)
                return None

        looks = await asyncio.gather(*(look(*place) for place in sorted(places)))
        found = [status for status in looks if status]
        if len(found) > 1:
            listing = ", ".join(status.resource.location for status in found)
            raise UsageError(f"There is a {request.server} in each of {listing}. Give --zone.")
        if not found:
            where = zone or f"the usual zones of {', '.join(regions)}. If it is there, give --zone"
            raise UsageError(
                f"Found no VM, TPU or Cloud Run service {request.server} in {where}.",
                *[Note(f"Not every place was searched. {one.message}") for one in refusals[:1]],
            )
        return found[0]

    def _require_adoptable(self, status: ServerStatus) -> None:
        name, ours = status.resource.name, labels.value(self._core.installation)
        if status.labels.get(labels.INSTALLATION, ours) != ours:
            raise Problem(f"{name} belongs to another gemma-ops installation.")
        if status.spec is None:
            raise Problem(
                f"{name} was not adopted: no vLLM command could be read from its startup script "
                "or container. To check, ask and benchmark it, list it under [backends]."
            )
        if status.phase not in (Phase.RUNNING, Phase.STOPPED):
            raise Problem(f"{name} is {status.phase}. It must be running or stopped.")

    def _claim(
        self, run: Run, request: AdoptRequest, status: ServerStatus, session: Session
    ) -> None:
        if session.get(Backend, run.backend_id):
            return
        resource = status.resource
        self._core.operations.require_idle(session, orphans.place_of(resource))
        for other in managed_backends(session):
            is_labelled = other.id == status.labels.get(labels.DEPLOYMENT)
            if is_labelled or any(server.resource == resource for server in other.servers):
                raise Problem(f"{resource.name} belongs to the backend {other.name} already.")
        name = request.name or status.labels.get(labels.BACKEND) or resource.name
        again = f"Use: adopt {resource.name} --zone {resource.location} --name NAME"
        try:
            require_free_name(session, self._fleet, check_name(name))
        except ValueError:
            raise UsageError(f"{name} cannot be a backend's name. {again}") from None
        except NameTaken:
            raise UsageError(f"There is a backend {name} already. {again}") from None
        assert status.spec
        owner, address = run.origin.actor, address_for(self._fleet, run.origin)
        backend = Backend.new(
            run.backend_id,
            name,
            status.spec,
            resource,
            owner,
            address,
            request.protected,
            team=request.team,
        )
        backend.server.claim(run.id)
        session.add(backend)

    async def _label(self, run: Run, status: ServerStatus) -> ServerStatus:
        backend = await self._row(run)
        provider = PLATFORMS[status.resource.kind].provider(self._fleet.google)
        order = Order(
            resource=status.resource,
            spec=backend.spec,
            backend=backend.name,
            deployment=backend.id,
            owner=backend.owner,
            team=backend.team,
            generation=run.id,
        )
        await provider.label(order, run.id)
        # A TPU may have been named by its node, and is deleted through its queued request.
        listed = await provider.survey()
        ours = (s.resource for s in listed if s.labels.get(labels.DEPLOYMENT) == backend.id)
        return status.model_copy(update={"resource": next(ours, status.resource)})

    async def _reach(self, run: Run, status: ServerStatus) -> tuple[str | None, list[str]]:
        """Its stable address, and what does not work. What scales to zero is left asleep."""
        backend, url, warnings = await self._row(run), None, []
        if status.phase is not Phase.RUNNING:
            return None, []
        try:
            await names.publish(self._fleet, backend.id)
            google = self._fleet.google
            url = await backend.platform.stable_url(google, backend.name, backend.spec, status)
        except Problem as problem:
            warnings.append(f"Its DNS name was not set. {problem.message}")
        try:
            if not backend.scales_to_zero:
                await self._fleet.connect_at(backend, status).require_ready(HEALTH_SECONDS)
        except Problem as problem:
            warnings.append(f"It does not answer the bot. {problem.message}")
        return url, warnings

    def _take_over(self, run: Run, status: ServerStatus, session: Session) -> None:
        backend = locked(session, run.backend_id)
        backend.server.identify(status)
        backend.server.grant(
            status, running_price(backend.spec, self._settings, status.resource.location), now()
        )
        backend.come_up(backend.server)
        if status.phase is Phase.STOPPED:
            backend.server.stop(
                stopped_price(backend.spec, self._settings, status.resource.location)
            )

    def _on_end(self, session: Session, operation: Operation, outcome: Message) -> None:
        if backend := session.get(Backend, operation.backend_id):
            backend.release(operation.id)
            notices.show_card(session, self._core, backend, operation.message_key)

    async def _row(self, run: Run) -> Backend:
        return await run.read(lambda session: session.get_one(Backend, run.backend_id))
