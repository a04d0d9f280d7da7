"""The stand-in as the demo and the tests see it."""

import asyncio
import threading
from collections.abc import Callable
from dataclasses import asdict, replace
from datetime import datetime
from functools import wraps
from typing import Concatenate, ParamSpec, TypeVar

from aiohttp import web

from sandbox.engine.api import Api
from sandbox.engine.controls import Json
from sandbox.engine.failures import CrashKind
from sandbox.engine.process import drop
from sandbox.engine.relay import RealModel
from sandbox.google import hub, iap, storage
from sandbox.google.compute import handmade
from sandbox.google.compute.instances import Instances
from sandbox.google.compute.reads import Reads
from sandbox.google.context import Context
from sandbox.google.dns import Dns
from sandbox.google.docker import DockerHost
from sandbox.google.limits import CloudQuotas
from sandbox.google.longrunning import LongRunning
from sandbox.google.project import Access
from sandbox.google.rest import Call, Router
from sandbox.google.run.api import CloudRun
from sandbox.google.run.gateway.network import PrivateNetwork
from sandbox.google.run.gateway.service import GatewayRecord
from sandbox.google.run.monitoring import Monitoring
from sandbox.google.run.service import Service
from sandbox.google.servers import Resource, Server
from sandbox.google.tpu.api import Tpus
from sandbox.google.tpu.queued import QueuedTpu
from sandbox.google.values import BACKEND_LABEL
from sandbox.google.vertex import Vertex
from sandbox.vllm.program import Vllm

P = ParamSpec("P")
T = TypeVar("T")

_API_ROOTS = ("compute", "dns", "download", "storage", "upload", "v1", "v2", "v2alpha1", "v3")
_IDENTITY_PATH = "/v1/projects/-/serviceAccounts/{account}:generateIdToken"
_LINES_SHOWN = 40


def _from_any_thread(
    action: Callable[Concatenate["GoogleStandIn", P], T],
) -> Callable[Concatenate["GoogleStandIn", P], T]:
    @wraps(action)
    def call(self: "GoogleStandIn", /, *args: P.args, **kwargs: P.kwargs) -> T:
        async def on_loop() -> T:
            return action(self, *args, **kwargs)

        if self._loop is None or threading.current_thread() is self._thread:
            return action(self, *args, **kwargs)
        return asyncio.run_coroutine_threadsafe(on_loop(), self._loop).result()

    return call


class GoogleStandIn:
    """Wherever a method takes a `name`, it is a backend's label or a resource's own name."""

    def __init__(
        self, model_url: str | None = None, boot_seconds: float = 3.0, vllm: Vllm | None = None
    ) -> None:
        self._context = context = Context(boot_seconds)
        context.vllm = vllm
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread: threading.Thread | None = None
        self._instances = instances = Instances(context)
        self.faults = context.faults
        self.model = context.model
        self.storage = context.storage
        self.secrets = context.secrets
        self.dns = Dns()
        self.vertex = Vertex()
        self.billing = context.billing
        self.meter = context.meter
        self.model_url = model_url
        operations = LongRunning(context.background)
        self._tpus = Tpus(context, operations)
        self.network = PrivateNetwork(self.dns, self._reach, context.background)
        self._run = CloudRun(context, operations, self.network)
        services = [
            instances,
            instances.operations,
            Reads(context, instances),
            self._tpus,
            self._run,
            operations,
            Monitoring(self._run.usage, self.faults),
            context.logs,
            context.pubsub,
            self.secrets,
            self.storage,
            self.dns,
            self.vertex,
            CloudQuotas(self.faults),
            self.billing,
            Access(self.faults),
            context.policies,
        ]
        self._router = Router(self.faults, services)

    @property
    def model_url(self) -> str | None:
        return self._context.real_model.url if self._context.real_model else None

    @model_url.setter
    def model_url(self, url: str | None) -> None:
        self._context.real_model = RealModel(url) if url else None

    @property
    def push_url(self) -> str | None:
        return self._context.pubsub.push_url

    @push_url.setter
    def push_url(self, url: str | None) -> None:
        self._push_to(url)

    @property
    def calls(self) -> list[Call]:
        return list(self._router.calls)

    def add_routes(self, app: web.Application) -> None:
        app.router.add_post(_IDENTITY_PATH, self._run.issue_token)
        for root in _API_ROOTS:
            app.router.add_route("*", f"/{root}/{{path:.*}}", self._router.handle)
        app.router.add_route("*", r"/hosts/{ip}/{port:\d+}{path:.*}", self._reach_host)
        app.router.add_route("*", "/cloudrun/{host}{path:.*}", self._run.invoke)
        hub.HuggingFace(self.faults).add_routes(app)
        app.router.add_put(storage.UPLOAD_PATH, self.storage.receive)
        app.router.add_get(iap.PATH, iap.IapRelay(self.faults, self._servers).connect)

    async def start(self, base_url: str) -> None:
        self._context.base_url = base_url.rstrip("/")
        self._loop, self._thread = asyncio.get_running_loop(), threading.current_thread()
        self._context.background.spawn(self._context.pubsub.run())

    async def stop(self) -> None:
        for server in self._servers():
            if server.engine:
                server.engine.kill()
        await self._context.background.stop()
        self._loop = None

    @_from_any_thread
    def snapshot(self) -> Json:
        context = self._context
        return {
            "resources": [asdict(resource) for resource in self.resources()],
            "pipeline": {**context.logs.counts, **context.pubsub.counts},
            "lines": context.logs.last_lines(_LINES_SHOWN),
            "faults": self.faults.in_force(),
            "switches": self.faults.switches(),
            "model": context.real_model.name if context.real_model else None,
            "vllm": {"changes": context.vllm.changes} if context.vllm else None,
        }

    @_from_any_thread
    def resources(self) -> list[Resource]:
        """One for each server in any state, and one for each disk that outlived its VM."""
        disks = [
            replace(vm.describe(), kind="disk", state="READY") for vm in self._instances.left_disks
        ]
        return [server.describe() for server in self._servers()] + disks

    @_from_any_thread
    def running(self) -> list[str]:
        servers = (server for server in self._servers() if server.holds_hardware)
        return sorted(server.labels.get(BACKEND_LABEL, server.name) for server in servers)

    @_from_any_thread
    def server(self, name: str) -> Server:
        return self._find(name)

    @_from_any_thread
    def engine(self, name: str) -> Api:
        engine = self._find(name).engine
        if engine is None or engine.api is None:
            raise LookupError(f"No engine is serving on {name}")
        return engine.api

    @_from_any_thread
    def crash(self, name: str, kind: CrashKind = "cuda_oom", stays_down: bool = False) -> None:
        """After running out of memory a container is restarted, as Docker would, three times."""
        server = self._find(name)
        if stays_down:
            server.restarts_left = 0
        server.crash(kind)

    @_from_any_thread
    def preempt(self, name: str) -> None:
        self._find(name).preempt()

    @_from_any_thread
    def repair_tpu(self, name: str) -> None:
        if not isinstance(tpu := self._find(name), QueuedTpu):
            raise LookupError(f"{name} is not a TPU")
        tpu.repair()

    @_from_any_thread
    def expire(self, name: str) -> None:
        """Makes the platform's own time limit fire now."""
        self._find(name).expire()

    @_from_any_thread
    def run_limits(self) -> dict[str, datetime]:
        """When each fires. They wait in real time, so whoever moves the clock calls `expire`."""
        return {server.name: server.deadline for server in self._servers() if server.deadline}

    @_from_any_thread
    def power_off(self, name: str) -> None:
        self._find(name).power_off()

    @_from_any_thread
    def delete(self, name: str) -> None:
        self._find(name).remove()

    @_from_any_thread
    def scale_to_zero(self, name: str) -> None:
        self._service(name).stop_container()

    @_from_any_thread
    def wakes(self, name: str) -> int:
        """How many cold starts a Cloud Run service has had, not counting those of its deploys."""
        return self._service(name).wakes

    @_from_any_thread
    def create_vm(
        self,
        project: str,
        name: str,
        zone: str = "us-central1-a",
        labels: dict[str, str] | None = None,
        arguments: str = handmade.ARGUMENTS,
        machine: str = "g2-standard-4",
        gpu: str | None = None,
    ) -> None:
        body = handmade.instance(name, zone, labels or {}, arguments, machine, gpu)
        self._instances.add(project, zone, body).power_on()

    @_from_any_thread
    def write_log(self, entry: Json) -> Json:
        return self._context.logs.write(entry)

    def gateway_url(self) -> str | None:
        gateways = (each for each in self._servers() if isinstance(each, GatewayRecord))
        return next((each.uri for each in gateways if each.ready), None)

    def requests_through_gateway(self) -> dict[str, int]:
        """By server, or by its address once it is gone."""
        names = {s.address: s.name for s in self._servers() if isinstance(s, DockerHost)}
        return {names.get(at, at): count for at, count in (+self.network.requests).items()}

    @_from_any_thread
    def _push_to(self, url: str | None) -> None:
        self._context.pubsub.push_to(url)

    def _servers(self) -> list[Server]:
        return [*self._instances.vms, *self._tpus.requests, *self._run.services.values()]

    def _find(self, name: str) -> Server:
        named = [
            server
            for server in self._servers()
            if name in (server.name, server.labels.get(BACKEND_LABEL))
        ]
        if not named:
            raise LookupError(f"The sandbox has no server called {name}")
        # During a move a backend has two, and the one that is running is meant.
        return max(named, key=lambda server: (server.engine is not None, server.holds_hardware))

    def _service(self, name: str) -> Service:
        if not isinstance(service := self._find(name), Service):
            raise LookupError(f"{name} is not a Cloud Run service")
        return service

    async def _reach_host(self, request: web.Request) -> web.StreamResponse:
        address, port = request.match_info["ip"], int(request.match_info["port"])
        return await self._reach(request, address, port, request.match_info["path"])

    async def _reach(
        self, request: web.Request, address: str, port: int, path: str
    ) -> web.StreamResponse:
        if self.faults.missing_firewall:
            return drop(request)
        for server in self._servers():
            here = isinstance(server, DockerHost) and server.address == address
            if here and server.engine and server.engine.listens_on(port):
                return await server.engine.handle(request, path)
        return drop(request)
