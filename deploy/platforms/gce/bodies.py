"""An order as a request body, and the same as a gcloud command."""

from datetime import timedelta

from deploy.contract import Order
from deploy.google.clients import SCOPE, Json
from deploy.platforms.bodies import NETWORK_TAG, Bodies, gcloud_with_metadata, seconds
from deploy.platforms.catalog import LONGEST_FLEX_START
from deploy.platforms.gce.catalog import CATALOG
from deploy.spec import Provisioning

DEFAULT_DISK_GB = 150
LONGEST_RUN = timedelta(days=120)
_SHORTEST_RUN = timedelta(seconds=30)
_SHORTEST_FLEX_START = timedelta(minutes=10)
# For how long Google lets a flex-start VM wait.
_SHORTEST_WAIT, _LONGEST_WAIT = timedelta(seconds=90), timedelta(hours=2)
_MODELS = {
    Provisioning.ON_DEMAND: "STANDARD",
    Provisioning.SPOT: "SPOT",
    Provisioning.FLEX_START: "FLEX_START",
}


def instance_body(order: Order, bodies: Bodies) -> Json:
    zone, cloud = order.resource.location, bodies.settings.cloud
    disk = {
        "sourceImage": cloud.vm_image,
        "diskSizeGb": str(order.spec.disk_gb or DEFAULT_DISK_GB),
        "diskType": f"zones/{zone}/diskTypes/{CATALOG.disk_of(order.spec).type}",
        "labels": bodies.labels(order),
    }
    body = {
        "name": order.resource.name,
        "machineType": f"zones/{zone}/machineTypes/{order.spec.hardware}",
        "labels": bodies.labels(order),
        "tags": {"items": [NETWORK_TAG]},
        "metadata": {"items": as_items(bodies.metadata(order))},
        "serviceAccounts": [{"email": cloud.service_account or "default", "scopes": [SCOPE]}],
        # Without accessConfigs, it has no public address.
        "networkInterfaces": [bodies.network(order)],
        "disks": [{"boot": True, "autoDelete": True, "initializeParams": disk}],
        "scheduling": scheduling(order),
    }
    if order.spec.provisioning is Provisioning.FLEX_START:
        wait = min(max(order.wait_limit, _SHORTEST_WAIT), _LONGEST_WAIT)
        body["params"] = {"requestValidForDuration": {"seconds": str(seconds(wait))}}
        body["reservationAffinity"] = {"consumeReservationType": "NO_RESERVATION"}
    return body


def scheduling(order: Order) -> Json:
    way, hardware = order.spec.provisioning, CATALOG.hardware_called(order.spec.hardware)
    body: Json = {
        "provisioningModel": _MODELS[way],
        "preemptible": way is Provisioning.SPOT,
        "onHostMaintenance": "TERMINATE",
        "automaticRestart": way is Provisioning.ON_DEMAND,
    }
    if limit := _run_limit(order):
        body["maxRunDuration"] = {"seconds": str(seconds(limit))}
        if hardware and hardware.has_local_ssd:
            body["onInstanceStopAction"] = {"discardLocalSsd": True}
    if limit or way is Provisioning.SPOT:
        body["instanceTerminationAction"] = "STOP"
    return body


def _run_limit(order: Order) -> timedelta | None:
    asked = order.run_limit
    if order.spec.provisioning is Provisioning.FLEX_START:
        return min(max(asked or LONGEST_FLEX_START, _SHORTEST_FLEX_START), LONGEST_FLEX_START)
    # A limit shorter than the lease would stop a server that someone still counts on.
    return max(asked, _SHORTEST_RUN) if asked and asked <= LONGEST_RUN else None


def as_items(metadata: dict[str, str]) -> list[Json]:
    return [{"key": key, "value": value} for key, value in metadata.items()]


def gcloud_script(order: Order, bodies: Bodies) -> list[str]:
    body = instance_body(order, bodies)
    disk, scheduling = body["disks"][0]["initializeParams"], body["scheduling"]
    network, account = body["networkInterfaces"][0], body["serviceAccounts"][0]
    limit = scheduling.get("maxRunDuration", {}).get("seconds")
    wait = body.get("params", {}).get("requestValidForDuration", {}).get("seconds")
    flags = {
        "zone": order.resource.location,
        "machine-type": order.spec.hardware,
        "provisioning-model": scheduling["provisioningModel"],
        "maintenance-policy": scheduling["onHostMaintenance"],
        "no-restart-on-failure": not scheduling["automaticRestart"],
        "max-run-duration": limit and f"{limit}s",
        "instance-termination-action": scheduling.get("instanceTerminationAction"),
        "discard-local-ssds-at-termination-timestamp": "onInstanceStopAction" in scheduling
        and "true",
        "request-valid-for-duration": wait and f"{wait}s",
        "reservation-affinity": wait and "none",
        "image": disk["sourceImage"],
        "boot-disk-size": f"{disk['diskSizeGb']}GB",
        "boot-disk-type": disk["diskType"].rpartition("/")[2],
        "network": network["network"],
        "subnet": network["subnetwork"],
        "no-address": True,
        "tags": body["tags"]["items"],
        "service-account": bodies.settings.cloud.service_account,
        "scopes": account["scopes"],
    }
    return gcloud_with_metadata("compute instances create", order, bodies, flags)
