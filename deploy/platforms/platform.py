"""What shared code asks of a platform. Each platform's folder answers, as `PLATFORM`."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from core.errors import Problem
from core.settings import Settings
from deploy.contract import Order, Phase, Provider, Resource, Revisions, ServerStatus
from deploy.google import Google, logs
from deploy.google.clients import Clients
from deploy.google.dns import Targets
from deploy.platforms.base import made_by_hand
from deploy.platforms.bodies import Bodies
from deploy.platforms.catalog import Catalog, FoundMachine, Hardware
from deploy.platforms.quotas import QuotaReader
from deploy.spec import Spec, State

_STATES = {
    Phase.QUEUED: State.QUEUED,
    Phase.PROVISIONING: State.PROVISIONING,
    Phase.RUNNING: State.READY,
    Phase.STOPPING: State.STOPPED,
    Phase.STOPPED: State.STOPPED,
    Phase.DELETING: State.DELETING,
    Phase.FAILED: State.FAILED,
}


@dataclass(frozen=True)
class Wording:
    title: str
    # One server, as in "Orphan VM".
    server: str
    # What a teardown deletes, and what is hard to get back after it.
    deleted: str = ""
    loss: str = ""
    # What works differently on a server that was adopted.
    hand_made: str = ""
    # What it means to be stopped, with `{name}` and `{price}`.
    stopped: str = ""
    # A row of `quota`, around the chip's name.
    chip: str = "{}"
    place: str = "Zone"
    # What a rollout adds.
    spare: str = "one more server"


@dataclass(frozen=True)
class Directions:
    """What an application must know to call a backend."""

    stable_url: str | None = None
    # The variable that holds its key, and a command that sets it.
    key_variable: str | None = None
    first: str | None = None


class ServerAddress(NamedTuple):
    """How the bot itself calls a server."""

    url: str
    model: str | None
    token: Callable[[], Awaitable[str | None]]


@dataclass(frozen=True)
class Platform:
    """Its defaults suit a machine in a zone that runs one engine at its own address."""

    catalog: Catalog
    provider: Callable[[Google], Provider]
    quotas: Callable[[Clients], QuotaReader]
    # The lines of a script that creates the same server.
    gcloud_script: Callable[[Order, Bodies], list[str]]
    # Selects the log of a server whose container lacks our labels.
    log_filter: Callable[[Resource], str]
    words: Wording
    # The longest limit that Google will put on a run, as a backstop. None where it puts none.
    longest_run: timedelta | None = None
    # The options of `deploy` that are not for every platform.
    options: Sequence[str] = ()
    # Reads a server's billable seconds, where Google bills by use and not by the hour.
    meter: Callable[[Google, Resource, datetime, datetime], Awaitable[float]] | None = None
    # Lists all of the project's machines with an accelerator, where such a one can be forgotten.
    machines: Callable[[Google], Awaitable[list[FoundMachine]]] | None = None
    # Where a rollout needs no second server.
    revisions: Callable[[Google], Revisions] | None = None
    # Why it does not take a command, around the backend's name; and more for a hand-made server.
    refusals: Mapping[str, str] = field(default_factory=dict)
    hand_made_refusals: Sequence[str] = ()

    def refusal(self, command: str, name: str = "", is_hand_made: bool = False) -> str | None:
        if is_hand_made and command in self.hand_made_refusals:
            return made_by_hand(name).message
        return self.refusals[command].format(name) if command in self.refusals else None

    @property
    def ending(self) -> str:
        """The gentlest command that ends its bill, which is what the end of a lease runs."""
        return "teardown" if self.refusal("stop") else "stop"

    @property
    def lease_ending(self) -> str:
        return {"stop": "stopped", "teardown": "deleted"}[self.ending]

    def size_in_words(self, spec: Spec) -> str:
        hardware = self.catalog.hardware_called(spec.hardware)
        return hardware.size if hardware else spec.hardware

    def hardware_in_words(self, spec: Spec) -> str:
        return f"{self.size_in_words(spec)}, {spec.provisioning}"

    def follows_from(self, hardware: Hardware, spec: Spec) -> dict[str, Any]:
        """The fields of a spec that change with its size."""
        cache = {} if hardware.chip.has_fp8 else {"kv_cache_dtype": "auto"}
        return {"hardware": hardware.name, "tensor_parallel": hardware.chips, **cache}

    def why_it_is_replaced(self, old: Spec, new: Spec) -> str | None:
        """If a server cannot go from the one size or way of paying to the other where it is."""
        return self.refusal("resize")

    def require_possible(self, spec: Spec) -> None:
        """Raises for a spec that Google would refuse."""

    def gke_node(self, hardware: Hardware) -> tuple[str, dict[str, str]]:
        """What a pod asks for to get the same hardware, and the labels of a node that has it."""
        # The image needs a newer driver than GKE's default.
        labels = {"gke-accelerator": hardware.chip.gke_name, "gke-gpu-driver-version": "latest"}
        return "nvidia.com/gpu", labels

    def place_for(self, zone: str) -> str:
        return zone

    def sure_share(self, spec: Spec) -> float:
        """How much of its highest price it bills when nobody calls it."""
        return 1

    def scales_to_zero(self, spec: Spec) -> bool:
        return self.sure_share(spec) == 0

    def state_of(self, status: ServerStatus) -> State:
        """As far as Google can tell, to which every running server is ready."""
        return _STATES[status.phase]

    def has_hardware(self, status: ServerStatus) -> bool:
        return status.phase is Phase.RUNNING

    def vouches_for(self, status: ServerStatus) -> bool:
        """Whether Google itself has seen the newest engine come up."""
        return False

    def needs_reboot(self, status: ServerStatus, old: Spec, new: Spec) -> bool:
        return False

    def overlaps_engines(self) -> bool:
        """Whether Google lets the old engine finish its requests while a new one takes over."""
        return False

    def downloads_at_each_start(self, spec: Spec) -> bool:
        return False

    async def is_private(self, settings: Settings, name: str) -> bool:
        """Whether it is the team's own, which may see logs and be probed all day."""
        return True

    def logs_of(self, settings: Settings, name: str, deployment: str, at: Resource) -> str | None:
        """A filter for all of a backend's log."""
        labelled = logs.backend_filter(deployment)
        return f"({labelled}) OR ({self.log_filter(at)})" if at.location else labelled

    async def directions(self, google: Google, name: str, spec: Spec, at: Resource) -> Directions:
        with suppress(Problem):  # A project need not have a private zone.
            host = await google.dns.name(name, at.project)
            return Directions(stable_url=f"http://{host}:{spec.port}/v1")
        return Directions()

    def address(self, google: Google, name: str, spec: Spec, status: ServerStatus) -> ServerAddress:
        async def no_token() -> None:
            return None

        root = google.settings.env.gemma_ops_server_url.format(ip=status.ip, port=spec.port)
        return ServerAddress(f"{root}/v1", None, no_token)

    async def stable_url(self, google: Google, name: str, spec: Spec, status: ServerStatus) -> str:
        return f"http://{await google.dns.name(name, status.resource.project)}:{spec.port}/v1"

    async def publish(self, google: Google, name: str, project: str, targets: Targets) -> None:
        """Leads the backend's callers to these servers."""
        await google.dns.publish(name, project, targets)
