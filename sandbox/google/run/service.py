"""One GPU service: its revisions, and the instance that wakes, serves and goes back to sleep."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from aiohttp import web

from sandbox.engine.catalog import L4, RTX_PRO_6000, Hardware
from sandbox.engine.controls import Json
from sandbox.engine.process import Engine
from sandbox.google.background import Task, cancel
from sandbox.google.context import Context
from sandbox.google.run.checks import amount_of, probe_seconds
from sandbox.google.run.traffic import Revision, Route, Split
from sandbox.google.servers import Server

_CHIPS = {"nvidia-l4": L4, "nvidia-rtx-pro-6000": RTX_PRO_6000}
_SKU_NAMES = {L4: "L4", RTX_PRO_6000: "RTX Pro 6000"}
_REAL_BOOT_SECONDS = 120


@dataclass
class Usage:
    """What Cloud Monitoring goes on knowing after the service is gone. Times are epoch seconds."""

    project: str
    resource: Json
    began: float = field(default_factory=time.time)
    instances: list[list[float]] = field(default_factory=list)
    # When each was answered, and with what status.
    requests: list[tuple[float, int]] = field(default_factory=list)


class Service(Server):
    kind = "cloudrun"

    def __init__(
        self, context: Context, project: str, region: str, name: str, on_gone: Callable[[], None]
    ) -> None:
        super().__init__(context, project, region, name)
        self.settings: Json = {}
        # The revision with the most traffic, whose instance is `engine`.
        self.ready: Revision | None = None
        self.split = Split([])
        # The instances of other revisions, by name.
        self._other_instances: dict[str, Engine] = {}
        self._answering = Counter[Engine]()
        self.wakes = 0
        self.usage = Usage(project, self._resource(f"{name}-00001"))
        self._on_gone = on_gone
        self._in_flight = 0
        self._waking: Task | None = None
        self._watching = context.background.spawn(self._autoscale())
        self._last_busy = time.monotonic()

    @property
    def is_stopped(self) -> bool:
        scaling = self.settings.get("scaling", {})
        return scaling.get("scalingMode") == "MANUAL" and not scaling.get("manualInstanceCount")

    @property
    def holds_hardware(self) -> bool:
        """True while asleep too, since any request would wake it."""
        return not self.is_stopped and (self.ready is not None or self.state == "RECONCILING")

    def remove(self) -> None:
        cancel(self._watching)
        self.ready = None
        self.stop_instances()
        self._on_gone()

    def power_off(self) -> None:
        self.settings["scaling"] = {"scalingMode": "MANUAL", "manualInstanceCount": 0}
        self.stop_instances()

    def stop_instances(self) -> None:
        self.stop_container()
        while self._other_instances:
            self._other_instances.popitem()[1].terminate()

    def stop_container(self) -> None:
        cancel(self._waking)
        super().stop_container()

    def start_container(self) -> None:
        if (revision := self.ready) is None:
            return
        self.stop_container()
        self.wakes += 1
        self.engine = engine = self._start_instance(revision)

        async def wake() -> None:
            await self._passes_probe(engine, revision)

        self._waking = self.context.background.spawn(wake())

    async def start_revision(self, revision: Revision) -> bool:
        """Whether it passes its startup probe. It has no traffic until `route`."""
        if revision.template.get("healthCheckDisabled") or self.is_stopped:
            return True
        engine = self._start_instance(revision)
        if has_passed := await self._passes_probe(engine, revision):
            self._other_instances[revision.name] = engine
        return has_passed

    def route(self, routes: list[Route]) -> None:
        """An instance that no route leads to any more first finishes its requests."""
        busiest = max(routes, key=lambda route: route.percent).revision
        if busiest is not self.ready:
            cancel(self._waking)
            if self.ready and self.engine:
                self._other_instances[self.ready.name] = self.engine
            self.ready, self.engine = busiest, self._other_instances.pop(busiest.name, None)
        self.split = Split(routes)
        for name in self._other_instances.keys() - {route.revision.name for route in routes}:
            self.context.background.spawn(self._retire(self._other_instances.pop(name)))

    async def serve(self, request: web.Request, path: str, tag: str = "") -> web.StreamResponse:
        if self.ready is None or self.is_stopped:
            return web.Response(status=503, text="Service is disabled or has no ready revision.")
        if (revision := self.split.choose(tag)) is None:
            return web.Response(status=404, text="The requested URL was not found on this server.")
        response: web.StreamResponse = web.Response(status=503, text="Service Unavailable")
        self._in_flight += 1
        try:
            if (engine := await self._awake(revision)) and not engine.exited:
                self._answering[engine] += 1
                try:
                    response = await engine.handle(request, path)
                finally:
                    self._answering -= Counter([engine])
        finally:
            self._in_flight -= 1
        self.usage.requests.append((time.time(), response.status))
        self._last_busy = time.monotonic()
        seen = {"requestMethod": request.method, "requestUrl": str(request.url)}
        severity = {4: "WARNING", 5: "ERROR"}.get(response.status // 100, "INFO")
        self._log(
            revision, "requests", httpRequest=seen | {"status": response.status}, severity=severity
        )
        return response

    async def _awake(self, revision: Revision) -> Engine | None:
        if revision is not self.ready:
            if (engine := self._other_instances.get(revision.name)) is None or engine.exited:
                engine = self._other_instances[revision.name] = self._start_instance(revision)
            if engine.api is None:
                await self._passes_probe(engine, revision)
            return engine
        if self.engine is None or self.engine.exited:
            self.start_container()
        if self._waking and not self._waking.done():
            await asyncio.wait([self._waking])
        return self.engine

    async def _retire(self, engine: Engine) -> None:
        try:
            while self._answering[engine]:
                await self.context.background.pause(0.2)
        finally:
            engine.terminate()

    async def _autoscale(self) -> None:
        background = self.context.background
        while True:
            await background.pause(2)
            if self._in_flight or (self._waking and not self._waking.done()):
                self._last_busy = time.monotonic()
            elif self._stays_warm():
                if self.engine is None or self.engine.exited:
                    self.start_container()
            elif time.monotonic() - self._last_busy > self.context.faults.run_idle_seconds:
                self.stop_instances()

    def _stays_warm(self) -> bool:
        scaling = self.settings.get("scaling", {})
        if scaling.get("scalingMode") == "MANUAL":
            return not self.is_stopped
        of_revision = self.ready.template.get("scaling", {}) if self.ready else {}
        return any(each.get("minInstanceCount") for each in (scaling, of_revision))

    def _start_instance(self, revision: Revision) -> Engine:
        container = revision.container
        words = [*container.get("command", []), *container.get("args", [])]
        has_token = any(each["name"] == "HF_TOKEN" for each in container.get("env", []))
        if self.context.faults.hub_limits_cloud_run and not has_token:
            self._next_fault = "hub_limit"
        billed = [time.time(), float("inf")]
        self.usage.instances.append(billed)
        chip = _CHIPS[revision.template["nodeSelector"]["accelerator"]]
        gpu = f"NVIDIA {_SKU_NAMES[chip]} GPU with no zonal redundancy"
        item = self._begin_billing({gpu: 1, **host_skus(revision)})

        def on_exit(code: int) -> None:
            billed[1] = time.time()
            item.end()
            said, severity = f"Container called exit({code}).", "WARNING" if code else "INFO"
            self._log(revision, "varlog/system", textPayload=said, severity=severity)

        return self._launch(
            container["image"],
            words[2:] if words[:2] == ["vllm", "serve"] else words,
            Hardware(chip),
            write=lambda line: self._log(revision, "stderr", textPayload=line),
            on_exit=on_exit,
            locate=partial(_bucket_path, revision),
        )

    async def _passes_probe(self, engine: Engine, revision: Revision) -> bool:
        probe = revision.container.get("startupProbe", {})
        boots = max(4, probe_seconds(probe) // _REAL_BOOT_SECONDS)
        try:
            # Counted in tries, so that a busy machine delays the probe as much as the boot.
            for _ in range(2 * boots):
                await engine.booted(self.context.background.boot_seconds / 2)
        except asyncio.CancelledError:
            engine.kill()
            raise
        self._last_busy = time.monotonic()
        probed = (probe.get("httpGet") or probe.get("tcpSocket") or {}).get("port", revision.port)
        if engine.listens_on(revision.port) and probed == revision.port:
            return True
        engine.kill()
        said = (
            f'STARTUP probe failed for container "vllm" on port {probed}. '
            "The instance was not started."
        )
        self._log(revision, "varlog/system", textPayload=said, severity="ERROR")
        return False

    def _log(self, revision: Revision, log: str, **fields: object) -> None:
        self.context.logs.emit(
            self.project,
            f"run.googleapis.com/{log}",
            self._resource(revision.name),
            labels={**revision.template.get("labels", {}), "instanceId": self.id},
            **fields,
        )

    def _resource(self, revision: str) -> Json:
        labels = {
            "project_id": self.project,
            "location": self.zone,
            "service_name": self.name,
            "configuration_name": self.name,
            "revision_name": revision,
        }
        return {"type": "cloud_run_revision", "labels": labels}


def host_skus(revision: Revision) -> dict[str, float]:
    limits = revision.container.get("resources", {}).get("limits", {})
    return {
        "Services CPU (Instance-based billing)": amount_of(limits.get("cpu", "1")),
        "Services Memory (Instance-based billing)": amount_of(limits.get("memory", "512Mi")),
    }


def _bucket_path(revision: Revision, model: str) -> str:
    """Where a path under a mounted bucket really is."""
    volumes = {each.get("name"): each for each in revision.template.get("volumes", [])}
    for mount in revision.container.get("volumeMounts", []):
        bucket = volumes.get(mount.get("name"), {}).get("gcs", {}).get("bucket")
        if bucket and model.startswith(mount["mountPath"]):
            return f"gs://{bucket}{model.removeprefix(mount['mountPath'].rstrip('/'))}"
    return model
