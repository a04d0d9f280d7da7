"""Compute Engine."""

from deploy.contract import ServerStatus
from deploy.platforms.gce.bodies import LONGEST_RUN, gcloud_script
from deploy.platforms.gce.catalog import CATALOG
from deploy.platforms.gce.provider import ComputeEngine, log_filter
from deploy.platforms.gce.quotas import ComputeQuotas
from deploy.platforms.platform import Platform, Wording
from deploy.spec import Provisioning, Spec


class GcePlatform(Platform):
    def needs_reboot(self, status: ServerStatus, old: Spec, new: Spec) -> bool:
        """Only a boot runs the script of a VM that was made by hand."""
        return status.generation is None or (status.spec or old).hardware != new.hardware

    def why_it_is_replaced(self, old: Spec, new: Spec) -> str | None:
        ways = {old.provisioning, new.provisioning}
        if len(ways) > 1 and Provisioning.FLEX_START in ways:
            return "A VM cannot change to or from flex-start."
        was, will_be = (CATALOG.hardware_called(spec.hardware) for spec in (old, new))
        if not was or not will_be or was is will_be:
            return None
        if was.has_local_ssd or was.chip != will_be.chip:
            return f"Google cannot turn a {was.name} into a {will_be.name}."
        return None


PLATFORM = GcePlatform(
    catalog=CATALOG,
    provider=ComputeEngine,
    quotas=ComputeQuotas,
    gcloud_script=gcloud_script,
    words=Wording(
        title="Compute Engine",
        server="VM",
        deleted="VM and disk",
        loss="the weights on its disk, and the zone may have no GPU free later.",
        hand_made="Its own script runs the engine, so update is refused and restart reboots it.",
        stopped="Its disk still costs {price}.",
        chip="{} VM",
    ),
    log_filter=log_filter,
    machines=lambda google: ComputeEngine(google).machines(),
    longest_run=LONGEST_RUN,
    options=["disk_gb"],
    refusals={"resize --lease": "A VM keeps its lease through a resize. Change that with extend."},
    hand_made_refusals=["update"],
)
