"""A machine whose startup script runs the container that its metadata describes."""

import re
import shlex
from collections.abc import Callable

from sandbox.engine.catalog import Hardware
from sandbox.engine.controls import Json
from sandbox.engine.process import Engine
from sandbox.google.context import Context
from sandbox.google.places import region_of
from sandbox.google.servers import Server
from sandbox.google.values import numeric_id, rfc3339

_DOCKER_RESTARTS = 3
_LABELLED = ("backend", "deployment", "installation", "generation")
_VLLM_IMAGE = r"[\w.-]+(/[\w.-]+)*/[\w.-]*vllm[\w.-]*(:[\w.-]+)?"
# Every other image can be pulled.
_MISSING_IMAGE = r"^vllm/(?!vllm-(openai|tpu)\b)|typo"


class DockerHost(Server):
    def __init__(self, context: Context, project: str, zone: str, name: str) -> None:
        super().__init__(context, project, zone, name)
        self.address = context.new_address(region_of(zone))
        self.metadata: dict[str, str] = {}
        self.hardware: Hardware | None = None
        self.has_public_address = False
        self.is_up = False
        self.host_name = name
        self._pulled: set[str] = set()

    @property
    def log_resource(self) -> Json:
        labels = {"instance_id": self.id, "project_id": self.project, "zone": self.zone}
        return {"type": "gce_instance", "labels": labels}

    def boot(self) -> None:
        self.stop_container()
        self.is_up = True
        self.start_container()

    def halt(self) -> None:
        self.is_up = False
        self.stop_container()

    def give_notice(self, take_back: Callable[[], None]) -> None:
        """Begins a preemption. `take_back` is called once the engine has finished its requests."""
        engine, self.is_up = self.engine, False

        async def shut_down(engine: Engine) -> None:
            await engine.wind_down()
            if self.engine is engine:
                take_back()

        if engine and engine.seconds_to_finish:
            self.context.background.spawn(shut_down(engine))
        else:
            take_back()

    def set_metadata(self, metadata: dict[str, str]) -> None:
        changed = _watched(metadata) != _watched(self.metadata)
        self.metadata = metadata
        if changed and self.is_up:
            self.context.background.spawn(self._notice_change())

    def start_container(self) -> None:
        script = self.metadata.get("startup-script")
        if script and self.hardware:
            if "vllm-args" in self.metadata:
                self._start_from_metadata(self.hardware)
            else:
                self._start_from_script(script, self.hardware)

    async def _notice_change(self) -> None:
        # The old engine goes on answering for a moment, as it does until the script next looks.
        await self.context.background.pause(0.15)
        if self.is_up:
            self.start_container()

    def _start_from_metadata(self, hardware: Hardware) -> None:
        image = self.metadata.get("vllm-image", "")
        words = self.metadata["vllm-args"].removesuffix("\n").split("\n")
        labels = {f"gemma-ops-{key}": self.metadata.get(f"vllm-{key}", "") for key in _LABELLED}
        container = _container(image, labels)

        def report(severity: str, message: str) -> None:
            line = f"gemma-ops: {message}"
            self._log("gemma-ops-startup", {"metadata": labels}, line, severity=severity)

        def run() -> None:
            self.engine = self._launch(
                image,
                words,
                hardware,
                write=lambda line: self._log("gcplogs-docker-driver", container, line),
                on_exit=on_exit,
            )

        async def restart(crashed: Engine) -> None:
            await self.context.background.pause(0.5)
            if self.engine is crashed:
                run()

        def on_exit(code: int) -> None:
            if self.engine is None:  # It was told to stop.
                return
            # vLLM exits with 0 after a crash. A failed boot would only fail again, so it is left.
            if self.engine.has_served and self.restarts_left:
                self.restarts_left -= 1
                self.context.background.spawn(restart(self.engine))
            else:
                report("ERROR", f"gave up: the container exited with code {code}")

        if self.engine is None or self.engine.exited:
            report("INFO", f"pulling {image}")
        if refusal := self._pull(image):
            advice = "check its name, and Cloud NAT in this region"
            report("ERROR", f"gave up: could not pull {image}; {advice}: {refusal}")
            return
        self.stop_container()  # Only now, so that a failed pull leaves the old engine serving.
        self.restarts_left = _DOCKER_RESTARTS
        run()

    def _pull(self, image: str) -> str | None:
        """What Docker says if it fails."""
        if image in self._pulled:
            return None
        if region_of(self.zone) in self.context.faults.missing_nat and not self.has_public_address:
            return (
                "Error response from daemon: net/http: request canceled while waiting for "
                "connection (Client.Timeout exceeded while awaiting headers)"
            )
        if re.search(_MISSING_IMAGE, image):
            return f"Error response from daemon: manifest for {image} not found: manifest unknown"
        self._pulled.add(image)
        return None

    def _start_from_script(self, script: str, hardware: Hardware) -> None:
        self.stop_container()
        words = _docker_run(script)
        at = next((i for i, word in enumerate(words) if re.fullmatch(_VLLM_IMAGE, word)), None)
        if at is None:
            return
        options, image, rest = " ".join(words[:at]), words[at], words[at + 1 :]
        container = _container(image, dict(re.findall(r"--label[ =]([^\s=]+)=(\S+)", options)))

        def write(line: str) -> None:
            if "gcplogs" in options:
                self._log("gcplogs-docker-driver", container, line)

        arguments = rest[2:] if rest[:2] == ["vllm", "serve"] else rest
        self.engine = self._launch(image, arguments, hardware, write=write, on_exit=lambda _: None)

    def _log(self, log: str, container: Json, line: str, **fields: object) -> None:
        instance = {"name": self.host_name, "id": self.id, "zone": self.zone}
        payload = {"message": line, "instance": instance, "container": container}
        self.context.logs.emit(self.project, log, self.log_resource, jsonPayload=payload, **fields)


def _watched(metadata: dict[str, str]) -> dict[str, str]:
    return {key: value for key, value in metadata.items() if key.startswith("vllm-")}


def _container(image: str, labels: dict[str, str]) -> Json:
    identity = f"{int(numeric_id()):016x}" * 4
    container: Json = {"name": "/vllm", "id": identity, "imageName": image, "created": rfc3339()}
    return container | {"metadata": labels} if labels else container


def _docker_run(script: str) -> list[str]:
    line = re.search(r"docker run (.*)", script.replace("\\\n", " "))
    try:
        return shlex.split(line[1]) if line else []
    except ValueError:
        return []
