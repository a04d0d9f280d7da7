"""TPU and Cloud Run quota, and the Cloud Quotas API, which reports limits but no usage."""

from sandbox.engine.controls import Json
from sandbox.google import places
from sandbox.google.compute.quota import FAMILY_QUOTA, gpu_limit, quota_id
from sandbox.google.errors import ApiError
from sandbox.google.faults import Faults
from sandbox.google.machines import GPUS
from sandbox.google.rest import Call, serves

_CHIPS_PER_ZONE = 16
_RUN_GPUS_PER_REGION = 3

# By family, and by whether the TPU is spot or flex-start.
TPU_QUOTAS = {
    ("v5litepod", False): [
        "TPUV5sLitepodPerProjectPerZoneForTPUAPI",
        "TPUV5sLitepodServingPerProjectPerZoneForTPUAPI",
    ],
    ("v5litepod", True): [
        "TPUV5sPreemptibleLitepodPerProjectPerZoneForTPUAPI",
        "TPUV5sPreemptibleLitepodServingPerProjectPerZoneForTPUAPI",
    ],
    ("v6e", False): ["TPUV6EPerProjectPerZoneForTPUAPI"],
    ("v6e", True): ["TPUV6EPreemptiblePerProjectPerZoneForTPUAPI"],
}
# The quota's id, and its units in one GPU.
RUN_QUOTAS = {
    "nvidia-l4": ("NvidiaL4GpuAllocNoZonalRedundancyPerProjectRegion", 1),
    "nvidia-rtx-pro-6000": ("NvidiaRtxPro6000GpuAllocNoZonalRedundancyPerProjectRegion", 1000),
}


RUN_CPU, RUN_MEMORY = "CpuAllocPerProjectRegion", "MemAllocPerProjectRegion"
# What the access token of a person's login begins with.
_PERSON = "Bearer ya29.a0"


def run_host_limits(faults: Faults) -> dict[str, int]:
    """In thousandths of a CPU, and in bytes."""
    return {
        RUN_CPU: faults.run_cpus_per_region * 1000,
        RUN_MEMORY: faults.run_gib_per_region * 2**30,
    }


def tpu_chips(zone: str, faults: Faults) -> int:
    return 0 if faults.lacks_quota(zone, places.region_of(zone)) else _CHIPS_PER_ZONE


def run_gpus(region: str, faults: Faults) -> int:
    return 0 if faults.lacks_quota(region) else _RUN_GPUS_PER_REGION


class CloudQuotas:
    def __init__(self, faults: Faults) -> None:
        self._faults = faults

    @serves(
        "v1",
        "cloudquotas.projects.locations.services.quotaInfos.get",
        "cloudquotas.quotas.get",
        route="GET /v1/projects/{project}/locations/global/services/{service}/quotaInfos/{quota}",
    )
    def get(self, call: Call, project: str, service: str, quota: str) -> Json:
        is_person = call.headers.get("Authorization", "").startswith(_PERSON)
        if is_person and "X-Goog-User-Project" not in call.headers:
            raise ApiError(
                403,
                "Your application is authenticating by using local Application Default "
                "Credentials. The cloudquotas.googleapis.com API requires a quota project, which "
                "is not set by default.",
            )
        dimension = "zone" if service == "tpu.googleapis.com" else "region"
        families = [gpu.quota for gpu in GPUS if gpu.is_new] if quota == FAMILY_QUOTA else [None]
        entries = [
            {
                "dimensions": {dimension: place, **({"gpu_family": family} if family else {})},
                "details": {"value": str(limit)} if limit else {},
                "applicableLocations": [place],
            }
            for family in families
            for place, limit in self._limits(service, quota, family).items()
        ]
        return {
            "name": call.path.removeprefix("/v1/"),
            "quotaId": quota,
            "service": service,
            "dimensions": [dimension],
            # The last entry is for everywhere else. A value of zero is left out.
            "dimensionsInfos": [*entries, {"details": {}}],
        }

    def _limits(self, service: str, quota: str, gpu_family: str | None) -> dict[str, int]:
        if quota in self._faults.told_quotas:
            if (limit := self._faults.told_quotas[quota]) is None:
                raise _unknown(service, quota)
            return dict.fromkeys(places.REGIONS, limit)
        for kind in GPUS:
            is_asked = kind.quota == gpu_family or quota == quota_id(kind, is_preemptible=True)
            if service == "compute.googleapis.com" and is_asked:
                return {region: gpu_limit(kind, region, self._faults) for region in kind.zones}
        for (family, _), ids in TPU_QUOTAS.items():
            if service == "tpu.googleapis.com" and quota in ids:
                return {zone: tpu_chips(zone, self._faults) for zone in places.TPU_ZONES[family]}
        for gpu, (known, units) in RUN_QUOTAS.items():
            if (service, quota) == ("run.googleapis.com", known):
                regions = places.RUN_GPU_REGIONS[gpu]
                return {region: run_gpus(region, self._faults) * units for region in regions}
        if service == "run.googleapis.com" and quota in (RUN_CPU, RUN_MEMORY):
            return dict.fromkeys(places.REGIONS, run_host_limits(self._faults)[quota])
        raise _unknown(service, quota)


def _unknown(service: str, quota: str) -> ApiError:
    return ApiError(404, f"Quota '{quota}' of service '{service}' was not found.")
