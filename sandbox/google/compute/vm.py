"""One VM: its state, its run limit and its JSON."""

import asyncio
from collections.abc import Callable
from datetime import timedelta

from sandbox.engine.catalog import Hardware
from sandbox.engine.controls import Json
from sandbox.google.background import Task, cancel
from sandbox.google.billing import host_sku_prefix, sku_name
from sandbox.google.compute import checks
from sandbox.google.compute.catalog import LINK, machine_type
from sandbox.google.context import Context
from sandbox.google.docker import DockerHost
from sandbox.google.machines import LOCAL_SSD_GB, MachineType
from sandbox.google.places import region_of
from sandbox.google.values import check_labels, fingerprint, last_part, now, parse_time, rfc3339

_DISK_SKUS = {
    "pd-balanced": "Balanced PD Capacity",
    "hyperdisk-balanced": "Hyperdisk Balanced Capacity",
}


class Vm(DockerHost):
    kind = "gce"

    def __init__(
        self, context: Context, project: str, zone: str, body: Json, on_gone: Callable[["Vm"], None]
    ) -> None:
        """Raises whatever Compute Engine would say against `body`."""
        super().__init__(context, project, zone, body["name"])
        self.set_machine(machine_type(body.get("machineType", ""), zone))
        self.scheduling = checks.read_scheduling(body.get("scheduling", {}), self.machine)
        self.wait = checks.read_wait(body)
        self.disk = checks.read_boot_disk(body, self.machine)
        self.metadata = checks.read_metadata(body.get("metadata", {}))
        self.labels = body.get("labels", {})
        check_labels(self.labels)
        self.tags = checks.read_tags(body.get("tags", {}))
        checks.check_network(body, region_of(zone), context)
        checks.check_accelerators(body.get("guestAccelerators", []), self.machine)
        self._network = last_part(body["networkInterfaces"][0].get("network", "default"))
        self.has_public_address = bool(body["networkInterfaces"][0].get("accessConfigs"))
        self.state = "PROVISIONING"
        self.changing = asyncio.Lock()
        self.deleted = False
        self.is_cancelled = False
        self.protected = body.get("deletionProtection", False)
        self._body = body
        self._on_gone = on_gone
        self._times: Json = {}
        self._limit: Task | None = None

    @property
    def path(self) -> str:
        return f"projects/{self.project}/zones/{self.zone}/instances/{self.name}"

    @property
    def holds_hardware(self) -> bool:
        return self.state not in ("TERMINATED", "PENDING")

    @property
    def is_spot(self) -> bool:
        return bool(self.scheduling["preemptible"])

    @property
    def is_flex_start(self) -> bool:
        return bool(self.scheduling["provisioningModel"] == "FLEX_START")

    def set_machine(self, machine: MachineType) -> None:
        self.machine = machine
        self.hardware = Hardware(machine.gpu.chip, machine.gpus) if machine.gpu else None

    def power_on(self) -> None:
        self.state, self._times["lastStartTimestamp"] = "RUNNING", rfc3339()
        if duration := self.scheduling.get("maxRunDuration"):
            self.deadline = now() + timedelta(seconds=int(duration["seconds"]))
        else:
            self.deadline = parse_time(self.scheduling.get("terminationTime", ""))
        if self.deadline:
            self._limit = self.context.background.at(self.deadline, self.expire)
        self._bill_only(self._disk_skus() | self._machine_skus())
        self.boot()

    def power_off(self) -> None:
        cancel(self._limit)
        self.halt()
        self._bill_only(self._disk_skus())
        self.state, self._times["lastStopTimestamp"], self.deadline = "TERMINATED", rfc3339(), None

    def remove(self) -> None:
        self.power_off()
        if self.disk["autoDelete"]:
            self._bill_only({})
        if not self.deleted:
            self.deleted = True
            self._on_gone(self)

    @property
    def preemptible(self) -> bool:
        return self.is_spot and self.is_up

    def preempt(self) -> None:
        if not self.preemptible:
            raise LookupError(f"{self.name} is not a running spot VM")
        self.state = "STOPPING"
        self.give_notice(lambda: self._terminate("preempted", "Instance was preempted."))

    def expire(self) -> None:
        if self.deadline is None:
            raise LookupError(f"{self.name} has no run limit")
        if "terminationTime" in self.scheduling:
            self.scheduling["terminationTime"] = rfc3339(min(self.deadline, now()))
        deletes = self.scheduling["instanceTerminationAction"] == "DELETE"
        event = "deferredDelete" if deletes else "deferredStop"
        self._terminate(event, "Instance reached its run limit.")

    def _disk_skus(self) -> dict[str, float]:
        kind: str = self.disk["type"]
        return {_DISK_SKUS.get(kind, kind): float(self.disk["sizeGb"])}

    def _machine_skus(self) -> dict[str, float]:
        machine, provisioning = self.machine, self.scheduling["provisioningModel"]
        host = host_sku_prefix(machine.name.partition("-")[0].upper(), provisioning)
        skus = {
            f"{host} Core": machine.cpus,
            f"{host} Ram": machine.memory_gib,
            sku_name(machine.gpu.rates[0].name if machine.gpu else "", provisioning): machine.gpus,
            sku_name("SSD backed Local Storage", provisioning): machine.local_ssds * LOCAL_SSD_GB,
        }
        return {sku: amount for sku, amount in skus.items() if amount}

    def _terminate(self, event: str, message: str) -> None:
        self.audit(
            "system_event", f"compute.instances.{event}", "INFO", status={"message": message}
        )
        if self.scheduling.get("instanceTerminationAction") == "DELETE":
            self.remove()
        else:
            self.power_off()

    def audit(self, log: str, method: str, severity: str, **payload: object) -> None:
        self.context.logs.audit(
            self.project,
            log,
            self.log_resource,
            severity,
            serviceName="compute.googleapis.com",
            methodName=method,
            resourceName=self.path,
            **payload,
        )

    def json(self) -> Json:
        project = f"{LINK}projects/{self.project}"
        zone = f"{project}/zones/{self.zone}"
        region = f"{project}/regions/{region_of(self.zone)}"
        described = {
            **self._body,
            **self._times,
            "kind": "compute#instance",
            "id": self.id,
            "creationTimestamp": self.created,
            "selfLink": LINK + self.path,
            "zone": zone,
            "status": self.state,
            "machineType": f"{zone}/machineTypes/{self.machine.name}",
            "scheduling": self.scheduling,
            "labels": self.labels,
            "labelFingerprint": fingerprint(self.labels),
            "tags": {"items": self.tags, "fingerprint": fingerprint(self.tags)},
            "metadata": {
                "fingerprint": fingerprint(self.metadata),
                "items": [{"key": key, "value": value} for key, value in self.metadata.items()],
            },
            "networkInterfaces": [
                {
                    **self._body["networkInterfaces"][0],
                    "name": "nic0",
                    "network": f"{project}/global/networks/{self._network}",
                    "subnetwork": f"{region}/subnetworks/{self._network}",
                    "networkIP": self.address,
                }
            ],
            "disks": [
                {
                    "boot": True,
                    "type": "PERSISTENT",
                    "autoDelete": self.disk["autoDelete"],
                    "diskSizeGb": self.disk["sizeGb"],
                    "source": f"{zone}/disks/{self.name}",
                },
                *[{"type": "SCRATCH", "diskSizeGb": str(LOCAL_SSD_GB)}] * self.machine.local_ssds,
            ],
        }
        described.pop("params", None)
        if self.machine.gpus:
            kind = f"{zone}/acceleratorTypes/{self.machine.accelerator}"
            gpus = {"acceleratorType": kind, "acceleratorCount": self.machine.gpus}
            described["guestAccelerators"] = [gpus]
        if self.deadline:
            limit = {"terminationTimestamp": rfc3339(self.deadline)}
            described["resourceStatus"] = {"scheduling": limit}
        return described

    def disk_json(self) -> Json:
        zone = f"{LINK}projects/{self.project}/zones/{self.zone}"
        return {
            "kind": "compute#disk",
            "name": self.name,
            "zone": zone,
            "status": "READY",
            "creationTimestamp": self.created,
            "sizeGb": self.disk["sizeGb"],
            "type": f"{zone}/diskTypes/{self.disk['type']}",
            "labels": self.disk["labels"],
            "users": [] if self.deleted else [LINK + self.path],
            "selfLink": f"{zone}/disks/{self.name}",
        }
