"""GPU, CPU and disk quota, by region and over the whole project."""

from collections.abc import Iterable

from sandbox.engine.controls import Json
from sandbox.google.compute.operations import OperationError
from sandbox.google.compute.vm import Vm
from sandbox.google.faults import Faults
from sandbox.google.machines import GPUS, Gpu
from sandbox.google.places import region_of

FAMILY_QUOTA = "GPUS-PER-GPU-FAMILY-per-project-region"
_REGIONS_AT_FULL_QUOTA = 4


def regional(vms: Iterable[Vm], region: str, faults: Faults) -> list[Json]:
    """The quotas that `regions.get` reports."""
    here = [vm for vm in vms if region_of(vm.zone) == region]
    older = [(gpu, spot) for gpu in GPUS if not gpu.is_new for spot in (False, True)]
    return [
        *(_of_gpu(gpu, spot, filter(_counts, here), region, faults) for gpu, spot in older),
        *(_of_disk(metric, here, faults) for metric in ("SSD_TOTAL_GB", "HDB_TOTAL_GB")),
    ]


def project_wide(vms: list[Vm], faults: Faults) -> list[Json]:
    return _project_wide(list(filter(_counts, vms)), faults)


def gpu_limit(gpu: Gpu, region: str, faults: Faults) -> int:
    return faults.gpus_per_region if gpu.zones.get(region) and not faults.lacks_quota(region) else 0


def quota_id(gpu: Gpu, is_preemptible: bool) -> str:
    return f"{_metric(gpu, is_preemptible).replace('_', '-')}-per-project-region"


def refusal(vm: Vm, project_vms: list[Vm], faults: Faults) -> OperationError | None:
    """The error if starting `vm`, which is among `project_vms`, would exceed a quota."""
    if vm.machine.gpu is None:
        return None
    region = region_of(vm.zone)
    here = [other for other in project_vms if region_of(other.zone) == region]
    counted = [other for other in project_vms if other is vm or _counts(other)]
    nearby = (other for other in counted if other in here)
    gpus = _of_gpu(vm.machine.gpu, _is_preemptible(vm), nearby, region, faults)
    for quota, scope, place, words in (
        *((each, "global", "global", "globally") for each in _project_wide(counted, faults)),
        (_of_disk(_disk_metric(vm), here, faults), "region", region, f"in region {region}"),
        (gpus, "region", region, f"in region {region}"),
    ):
        if quota["usage"] > quota["limit"]:
            metric = quota["metric"]
            suffix = "per-project" if scope == "global" else "per-project-region"
            info = {
                "metricName": f"compute.googleapis.com/{metric.lower()}",
                "limitName": f"{metric.replace('_', '-')}-{suffix}",
                "limit": quota["limit"],
                "dimensions": {scope: place},
            }
            message = f"Quota '{metric}' exceeded.  Limit: {quota['limit']} {words}."
            return OperationError(403, "QUOTA_EXCEEDED", message, [{"quotaInfo": info}])
    return None


def _project_wide(counted: list[Vm], faults: Faults) -> list[Json]:
    limit = 0 if "global" in faults.no_quota else faults.gpus_per_region * _REGIONS_AT_FULL_QUOTA
    return [
        _quota("GPUS_ALL_REGIONS", limit, sum(vm.machine.gpus for vm in counted)),
        _quota("CPUS_ALL_REGIONS", faults.vm_cpus, sum(vm.machine.cpus for vm in counted)),
    ]


def _of_gpu(gpu: Gpu, is_preemptible: bool, vms: Iterable[Vm], region: str, faults: Faults) -> Json:
    alike = (vm for vm in vms if vm.machine.gpu is gpu and _is_preemptible(vm) == is_preemptible)
    usage = sum(vm.machine.gpus for vm in alike)
    return _quota(_metric(gpu, is_preemptible), gpu_limit(gpu, region, faults), usage)


def _of_disk(metric: str, vms: list[Vm], faults: Faults) -> Json:
    usage = sum(int(vm.disk["sizeGb"]) for vm in vms if _disk_metric(vm) == metric)
    return _quota(metric, faults.disk_gb_per_region, usage)


def _metric(gpu: Gpu, is_preemptible: bool) -> str:
    if is_preemptible:
        return f"PREEMPTIBLE_{gpu.quota}_GPUS"
    return "GPUS_PER_GPU_FAMILY" if gpu.is_new else f"{gpu.quota}_GPUS"


def _disk_metric(vm: Vm) -> str:
    return "HDB_TOTAL_GB" if vm.disk["type"] == "hyperdisk-balanced" else "SSD_TOTAL_GB"


def _is_preemptible(vm: Vm) -> bool:
    return vm.is_spot or vm.is_flex_start


def _counts(vm: Vm) -> bool:
    return vm.holds_hardware and vm.state != "PROVISIONING"


def _quota(metric: str, limit: int, usage: int) -> Json:
    return {"metric": metric, "limit": float(limit), "usage": float(usage)}
