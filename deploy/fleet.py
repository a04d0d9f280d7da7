"""Finds backends by name, and the way to their servers."""

from contextlib import suppress
from datetime import timedelta
from functools import cache, partial

from sqlalchemy import ColumnElement, delete, select
from sqlalchemy.orm import Session

from core.database import lock
from core.errors import BadArgument, BadSettings, Problem, UsageError, suggestion
from core.messages import Button, Buttons
from core.runtime import Core
from core.units import now
from deploy.backend import Backend
from deploy.contract import Phase, Resource, ServerStatus
from deploy.google import Google
from deploy.planning.price_cache import PriceCache
from deploy.platforms import external
from deploy.platforms.registry import PLATFORMS
from deploy.server import Duty, Rate, Server
from deploy.spec import Spec, State
from deploy.tunnel import Tunnel, uses_tunnel
from diagnosis import load_catalogue
from serving.server import Connections, ModelServer, Unreachable

SECONDS_TO_CHOOSE = 1.5


class OtherProject(Problem):
    code = "other_project"


def stored(session: Session, *conditions: ColumnElement[bool]) -> list[Backend]:
    query = select(Backend).where(*conditions).order_by(Backend.name, Backend.created_at)
    return list(session.scalars(query).unique())


def managed_backends(session: Session) -> list[Backend]:
    return stored(session, Backend.live_name.is_not(None))


def named(session: Session, name: str) -> Backend | None:
    return next(iter(stored(session, Backend.live_name == name)), None)


def orphans(session: Session) -> list[Server]:
    query = select(Server).where(Server.duty == Duty.ORPHAN, Server.state != State.GONE)
    return list(session.scalars(query))


def prune_failed_orders(session: Session) -> None:
    """Each try to replace a server adds one, and a backend is always read with all of its own."""
    is_over = Server.state == State.GONE, Server.state_since < now() - timedelta(days=1)
    is_unused = Server.duty == Duty.JOINING, Server.operation_id.is_(None)
    never_billed = Server.id.not_in(select(Rate.server_id))
    session.execute(delete(Server).where(*is_over, *is_unused, never_billed))


def locked(session: Session, identity: str) -> Backend:
    """As it is now. Until the commit, nothing else changes it or begins an operation on it."""
    lock(session, f"backend:{identity}")
    session.flush()
    return session.get_one(Backend, identity, populate_existing=True)


class Fleet:
    def __init__(self, core: Core) -> None:
        self.core = core
        self.google = Google(core.settings, core.installation)
        self.prices = PriceCache(core, self.google)
        self.connections = Connections()
        self.externals = [
            Backend.external(name, external.spec_of(config), config.usd_per_hour, config.production)
            for name, config in core.settings.backends.items()
        ]
        # Compiled at its first use, which most commands never reach.
        self.catalogue = cache(partial(load_catalogue, core.settings))
        self._tunnels: dict[Resource, Tunnel] = {}

    def require_distinct_names(self, session: Session) -> None:
        for backend in self.externals:
            if named(session, backend.name):
                raise BadSettings(
                    f"Bad setting backends.{backend.name}: a managed backend has that name. "
                    "Give the external one another."
                )

    def all(self, session: Session) -> list[Backend]:
        return [*managed_backends(session), *self.externals]

    def by_id(self, session: Session, backend_id: str | None) -> Backend | None:
        """Finds a deleted backend too."""
        if not backend_id:
            return None
        configured = next((e for e in self.externals if e.id == backend_id), None)
        return configured or session.get(Backend, backend_id)

    def get(self, session: Session, ref: str | None) -> Backend:
        """By name, or by a button's `name@id`. With one backend, None means that one."""
        name, _, identity = (ref or "").partition("@")
        found = named(session, name) or next((e for e in self.externals if e.name == name), None)
        if identity and (found is None or found.id != identity):
            raise UsageError(f"That was for an earlier {name}, which has been deleted.")
        if found:
            return found
        backends = self.all(session)
        names = [backend.name for backend in backends]
        if not backends:
            lack = f"There is no backend {name[:60]}, or any other" if name else "No backends yet"
            raise UsageError(
                f"{lack}. Deploy one, or add your own server under [backends].",
                Buttons([Button("Show presets", "deploy")]),
            )
        if name:
            advice = suggestion(name, names)
            raise BadArgument(f"There is no backend {name[:60]}. {advice}", argument="backend")
        if len(backends) > 1:
            raise BadArgument(f"Name the backend. {suggestion('', names)}", argument="backend")
        return backends[0]

    def managed(self, session: Session, ref: str | None) -> Backend:
        backend = self.get(session, ref)
        if refusal := backend.platform.refusal("teardown", backend.name):
            raise Problem(refusal)
        return backend

    async def find(self, ref: str | None) -> Backend:
        return await self.core.database.read(lambda session: self.get(session, ref))

    async def status_of(self, server: Server) -> ServerStatus | None:
        return await self.status_at(server.resource) if server.exists else None

    async def status_at(self, resource: Resource) -> ServerStatus | None:
        """None means that it is gone, which only a process that is set to its project may say."""
        status = await PLATFORMS[resource.kind].provider(self.google).find(resource)
        if status is None and resource.project not in ("", self.google.project):
            raise OtherProject(
                f"{resource.name} is in project {resource.project}, and is not found from here, "
                f"where GOOGLE_CLOUD_PROJECT is {self.google.project}."
            )
        return status

    async def connect(self, backend: Backend) -> ModelServer:
        """Finds its address afresh. Raises Unreachable if Google says that it is not running."""
        return (await self.reach(backend))[1]

    async def reach(self, backend: Backend) -> tuple[Server, ModelServer]:
        """Any replica that is healthy, since one may have died after the observer's last look."""
        candidates = [
            server for server in backend.serving if server.in_traffic
        ] or backend.stand_ins
        for server in candidates if len(candidates) > 1 else []:
            with suppress(Problem):
                endpoint = await self.connect_to(backend, server)
                await endpoint.require_healthy(SECONDS_TO_CHOOSE)
                return server, endpoint
        server = candidates[0] if len(candidates) == 1 else backend.server
        return server, await self.connect_to(backend, server)

    async def connect_to(self, backend: Backend, server: Server) -> ModelServer:
        return self.connect_at(backend, await self.status_of(server), backend.spec_on(server))

    def connect_at(
        self, backend: Backend, status: ServerStatus | None, spec: Spec | None = None
    ) -> ModelServer:
        name, spec = backend.name, spec or backend.spec
        if status is None:
            raise Unreachable(f"{name} has no server in the cloud.")
        if status.phase is Phase.STOPPED:
            start = Button("Start", "start", {"backend": backend.ref}, "primary")
            raise Unreachable(f"{name} is stopped.", Buttons([start]))
        if status.phase is not Phase.RUNNING or not (status.url or status.ip):
            raise Unreachable(f"{name} is not running: it is {status.phase}.")
        if not self.is_tunnelled(backend):
            address = backend.platform.address(self.google, name, spec, status)
            return ModelServer(self.connections, name, *address)
        if status.resource not in self._tunnels:
            self._tunnels[status.resource] = Tunnel(self.google, status.resource, spec.port)
        tunnel = self._tunnels[status.resource]
        # A server asks for its token before each request, which is the time to explain a refusal.
        return ModelServer(self.connections, name, f"{tunnel.root}/v1", None, tunnel.require_open)

    def is_tunnelled(self, backend: Backend) -> bool:
        return uses_tunnel(self.core.settings) and not backend.platform.refusal("tunnel")

    async def close_tunnels_to_the_gone(self) -> None:
        if not (known := set(self._tunnels)):
            return
        query = select(Server.resource).where(Server.state != State.GONE)
        alive = await self.core.database.read(lambda session: set(session.scalars(query)))
        for resource in known - alive:
            if tunnel := self._tunnels.pop(resource, None):
                await tunnel.aclose()

    async def close(self) -> None:
        await self.connections.close()
        for tunnel in self._tunnels.values():
            await tunnel.aclose()
