"""What Compute Engine refuses in an instance, beyond the types of its fields."""

import re
from datetime import timedelta

from sandbox.engine.controls import Json
from sandbox.google.compute.catalog import IMAGE_FAMILIES
from sandbox.google.context import Context
from sandbox.google.errors import ApiError, invalid_field, not_found
from sandbox.google.machines import MachineType
from sandbox.google.values import last_part, now, parse_time

_SHORTEST_RUN, _LONGEST_RUN = timedelta(seconds=30), timedelta(days=120)
_SHORTEST_FLEX_START, _LONGEST_FLEX_START = timedelta(minutes=10), timedelta(days=7)
_SHORTEST_WAIT, _LONGEST_WAIT = timedelta(seconds=90), timedelta(hours=2)
_MAX_METADATA_VALUE = 262_144


def read_scheduling(asked: Json, machine: MachineType) -> Json:
    """The scheduling with its defaults filled in."""
    spot = asked.get("provisioningModel") == "SPOT" or asked.get("preemptible", False)
    scheduling = {
        "provisioningModel": "STANDARD",
        "onHostMaintenance": "TERMINATE" if spot else "MIGRATE",
        "automaticRestart": not spot,
        **asked,
        "preemptible": spot,
    }
    if scheduling["onHostMaintenance"] == "MIGRATE" and (machine.gpus or spot):
        raise ApiError(400, "Instances with guest accelerators do not support live migration.")
    if spot and scheduling["automaticRestart"]:
        raise invalid_field(
            "resource.scheduling.preemptible",
            "true",
            "Scheduling must have preemptible be false when AutomaticRestart is true.",
        )
    limited = _check_run_limit(asked)
    action = "resource.scheduling.instanceTerminationAction"
    if spot:
        scheduling.setdefault("instanceTerminationAction", "STOP")
    elif limited and "instanceTerminationAction" not in asked:
        raise invalid_field(action, "", "It is required with a limit on the run time.")
    elif not limited and "instanceTerminationAction" in asked:
        raise invalid_field(
            action,
            asked["instanceTerminationAction"],
            "It needs the SPOT provisioning model, or a limit on the run time.",
        )
    model = scheduling["provisioningModel"]
    if model == "FLEX_START":
        _check_flex_start(scheduling, machine)
    elif not spot and not machine.is_on_demand:
        why = f"{machine.name} is only available as a Spot or Flex-start VM."
        raise invalid_field("resource.scheduling.provisioningModel", model, why)
    stops = limited and scheduling["instanceTerminationAction"] == "STOP"
    discards = scheduling.get("onInstanceStopAction", {}).get("discardLocalSsd")
    if (stops and machine.local_ssds and not discards) or (discards and not stops):
        why = "A VM with Local SSD that stops at the end of its run time must discard it."
        raise invalid_field("resource.scheduling.onInstanceStopAction", discards, why)
    return scheduling


def _check_flex_start(scheduling: Json, machine: MachineType) -> None:
    if not machine.gpus or scheduling["preemptible"]:
        why = "Flex-start needs an accelerator-optimized machine type, and is not preemptible."
        raise invalid_field("resource.scheduling.provisioningModel", "FLEX_START", why)
    run = scheduling.get("maxRunDuration", {})
    if not _SHORTEST_FLEX_START <= _length(run) <= _LONGEST_FLEX_START:
        why = "A Flex-start VM must run for between 10 minutes and 7 days."
        raise invalid_field("resource.scheduling.maxRunDuration", run, why)


def read_wait(body: Json) -> timedelta:
    """For how long the VM may wait for capacity."""
    asked = body.get("params", {}).get("requestValidForDuration", {})
    is_flex_start = body.get("scheduling", {}).get("provisioningModel") == "FLEX_START"
    wait = _length(asked)
    if wait and not (is_flex_start and _SHORTEST_WAIT <= wait <= _LONGEST_WAIT):
        why = "Only a Flex-start VM can wait, for between 90 seconds and 2 hours."
        raise invalid_field("resource.params.requestValidForDuration", asked, why)
    affinity = body.get("reservationAffinity", {}).get("consumeReservationType")
    if is_flex_start and affinity not in (None, "NO_RESERVATION"):
        why = "A Flex-start VM cannot use reservations."
        raise invalid_field("resource.reservationAffinity", affinity, why)
    return wait


def _length(duration: Json) -> timedelta:
    return timedelta(seconds=int(duration.get("seconds", 0)))


def _check_run_limit(scheduling: Json) -> bool:
    duration, end = scheduling.get("maxRunDuration"), scheduling.get("terminationTime")
    if duration and end:
        raise ApiError(400, "Only one of maxRunDuration and terminationTime can be specified.")
    if duration:
        field, limit = "maxRunDuration", _length(duration)
    elif end:
        field, limit = "terminationTime", (parse_time(end) or now()) - now()
    else:
        return False
    if not _SHORTEST_RUN <= limit <= _LONGEST_RUN:
        why = "The run time must be between 30 seconds and 120 days."
        raise invalid_field(f"resource.scheduling.{field}", duration or end, why)
    return True


def read_metadata(metadata: Json) -> dict[str, str]:
    items = metadata.get("items", [])
    read = {item.get("key", ""): item.get("value", "") for item in items}
    if len(read) < len(items):
        raise invalid_field("resource.metadata", "", "Metadata has duplicate keys.")
    for key, value in read.items():
        if len(value.encode()) > _MAX_METADATA_VALUE:
            raise invalid_field("resource.metadata.items", key, "The value is too large.")
    return read


def read_tags(tags: Json) -> list[str]:
    items = tags.get("items", [])
    for tag in items:
        if not re.fullmatch(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?", tag):
            raise invalid_field("resource.tags.items", tag, "It must match RFC 1035.")
    return sorted(set(items))


def read_boot_disk(body: Json, machine: MachineType) -> Json:
    disks = body.get("disks", [])
    if not disks or not disks[0].get("boot"):
        raise invalid_field("resource.disks", "", "The first disk must be a boot disk.")
    parameters, field = disks[0].get("initializeParams", {}), "resource.disks[0].initializeParams"
    kind = parameters.get("diskType", f"zones/-/diskTypes/{machine.disk_types[0]}")
    if "/diskTypes/" not in kind:
        raise invalid_field(f"{field}.diskType", kind, "The URL is malformed.")
    if last_part(kind) not in machine.disk_types:
        raise ApiError(
            400, f"{last_part(kind)} disk type cannot be used by {machine.name} machine type."
        )
    source = parameters.get("sourceImage", "")
    image = re.search(r"projects/([^/]+)/global/images/(family/)?([^/]+)$", source)
    if image is None:
        raise invalid_field(f"{field}.sourceImage", source, "The URL is malformed.")
    if image[2] and not re.fullmatch(IMAGE_FAMILIES.get(image[1], ".*"), image[3]):
        raise not_found(image[0])
    return {
        "autoDelete": disks[0].get("autoDelete", False),
        "type": last_part(kind),
        "sizeGb": parameters.get("diskSizeGb", "50"),
        "labels": parameters.get("labels", {}),
    }


def check_network(body: Json, region: str, context: Context) -> None:
    interfaces, field = body.get("networkInterfaces"), "resource.networkInterfaces[0]"
    if not interfaces:
        why = "At least one network interface is required."
        raise invalid_field("resource.networkInterfaces", "", why)
    network = interfaces[0].get("network", "global/networks/default")
    subnet = interfaces[0].get("subnetwork", f"regions/{region}/subnetworks/default")
    for name, url in ("network", network), ("subnetwork", subnet):
        if f"/{name}s/" not in url:
            raise invalid_field(f"{field}.{name}", url, "The URL is malformed.")
    if not context.has_network(network):
        why = "The referenced network resource cannot be found."
        raise invalid_field(f"{field}.network", network, why)
    if not context.has_subnet(subnet, region):
        why = "The referenced subnetwork resource cannot be found."
        raise invalid_field(f"{field}.subnetwork", subnet, why)


def check_accelerators(accelerators: list[Json], machine: MachineType) -> None:
    if machine.takes_gpus:
        return
    for each in accelerators:
        asked = last_part(each.get("acceleratorType", "")), each.get("acceleratorCount")
        if asked != (machine.accelerator, machine.gpus):
            why = f"Machine type {machine.name} comes with {machine.gpus} {machine.accelerator}."
            raise invalid_field("resource.guestAccelerators", asked[1], why)
