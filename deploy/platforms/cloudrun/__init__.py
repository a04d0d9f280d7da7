"""Cloud Run."""

from functools import partial
from typing import Any

from core.errors import UsageError
from deploy.contract import Phase, Resource, ServerStatus, region_of
from deploy.google import Google
from deploy.google.dns import Targets
from deploy.platforms.catalog import Hardware
from deploy.platforms.cloudrun.bodies import gcloud_script
from deploy.platforms.cloudrun.catalog import CATALOG, CloudRunQuotas
from deploy.platforms.cloudrun.provider import CloudRun, log_filter
from deploy.platforms.cloudrun.revisions import CloudRunRevisions
from deploy.platforms.platform import Directions, Platform, ServerAddress, Wording
from deploy.spec import Spec


class CloudRunPlatform(Platform):
    """Instances come and go behind a URL of its own, and a request wakes one."""

    def size_in_words(self, spec: Spec) -> str:
        hardware = CATALOG.hardware_called(spec.hardware)
        return self.words.chip.format(hardware.chip.name) if hardware else spec.hardware

    def hardware_in_words(self, spec: Spec) -> str:
        counts = sorted({spec.min_instances, spec.max_instances})
        return f"{self.size_in_words(spec)} × {'–'.join(map(str, counts))}"

    def follows_from(self, hardware: Hardware, spec: Spec) -> dict[str, Any]:
        least = {"cpu": hardware.cpu, "memory_gib": hardware.memory_gib}
        return super().follows_from(hardware, spec) | (
            {} if hardware.name == spec.hardware else least
        )

    def require_possible(self, spec: Spec) -> None:
        least = CATALOG.hardware_called(spec.hardware)
        if least and (spec.cpu < least.cpu or spec.memory_gib < least.memory_gib):
            needs = f"{least.cpu} CPUs and {least.memory_gib} GiB"
            raise UsageError(f"{self.size_in_words(spec)} needs at least {needs}.")

    def place_for(self, zone: str) -> str:
        return region_of(zone)

    def sure_share(self, spec: Spec) -> float:
        return spec.min_instances / spec.max_instances

    def has_hardware(self, status: ServerStatus) -> bool:
        """It reports on hardware and engine together, so there is no grant to wait for."""
        return True

    def vouches_for(self, status: ServerStatus) -> bool:
        return status.phase is Phase.RUNNING

    def overlaps_engines(self) -> bool:
        return True

    def downloads_at_each_start(self, spec: Spec) -> bool:
        return not spec.from_bucket

    async def directions(self, google: Google, name: str, spec: Spec, at: Resource) -> Directions:
        first = "export ID_TOKEN=$(gcloud auth print-identity-token)"
        return Directions(key_variable="ID_TOKEN", first=first)

    def address(self, google: Google, name: str, spec: Spec, status: ServerStatus) -> ServerAddress:
        token = partial(google.id_token, status.audience or status.url or "")
        return ServerAddress(f"{status.url}/v1", None, token)

    async def stable_url(self, google: Google, name: str, spec: Spec, status: ServerStatus) -> str:
        return f"{status.url}/v1"

    async def publish(self, google: Google, name: str, project: str, targets: Targets) -> None:
        """Its URL comes and goes with it."""


PLATFORM = CloudRunPlatform(
    catalog=CATALOG,
    provider=CloudRun,
    revisions=CloudRunRevisions,
    quotas=CloudRunQuotas,
    gcloud_script=gcloud_script,
    words=Wording(
        title="Cloud Run",
        server="Cloud Run service",
        deleted="Service",
        loss="its URL. A new service gets another, so callers must change.",
        hand_made="Start, restart, update and resize make a new revision with our settings.",
        stopped="It costs nothing, and refuses requests.",
        place="Region",
        spare="one instance over --max-instances",
        chip="Cloud Run {}",
    ),
    log_filter=log_filter,
    meter=lambda google, *period: google.monitoring.billable_seconds(*period),
    refusals={
        "move": "A Cloud Run service cannot move: its URL would change. Deploy another.",
        "--replicas": "Cloud Run has instances, not replicas. Set --min-instances and "
        "--max-instances.",
        "tunnel": "{0} needs no tunnel: see gemma-ops endpoint {0}.",
    },
    options=["min_instances", "max_instances", "cpu", "memory_gib"],
)
