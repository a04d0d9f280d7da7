"""One queued resource and the node that it becomes."""

from collections.abc import Callable
from datetime import datetime, timedelta

from sandbox.engine.controls import Json
from sandbox.google.background import Task, cancel
from sandbox.google.billing import sku_name
from sandbox.google.context import Context
from sandbox.google.docker import DockerHost
from sandbox.google.tpu import checks
from sandbox.google.values import now, numeric_id, parse_time, rfc3339, seconds

QUEUED = ("ACCEPTED", "WAITING_FOR_RESOURCES")
_SKUS = {"v5litepod": "TpuV5e", "v6e": "TpuV6e"}


class QueuedTpu(DockerHost):
    kind = "tpu"

    def __init__(
        self,
        context: Context,
        project: str,
        zone: str,
        name: str,
        body: Json,
        on_gone: Callable[["QueuedTpu"], None],
    ) -> None:
        """Raises whatever the TPU API would say against `body`."""
        super().__init__(context, project, zone, name)
        self.parent = f"projects/{project}/locations/{zone}"
        spec = checks.read_node_spec(body, self.parent)
        self.node_id: str = spec["nodeId"]
        self.node: Json = dict(spec["node"])
        self.family, self.hardware = checks.read_hardware(self.node, zone)
        self.chips = self.hardware.count
        self.provisioning = checks.read_provisioning(body, self.family, zone)
        checks.check_network(self.node, zone, context)
        self.labels = self.node.get("labels", {})
        self.metadata = self.node.get("metadata", {})
        self.has_public_address = self.node.get("networkConfig", {}).get("enableExternalIps", False)
        self.host_name = _new_vm_name()
        self.state = "CREATING"
        self.node_state: str | None = None
        self._body = body
        self._on_gone = on_gone
        self._details: Json = {}
        self._progress: Task | None = None
        self._limit: Task | None = None

    @property
    def holds_hardware(self) -> bool:
        return self.node_state is not None

    @property
    def tags(self) -> list[str]:
        return list(self.node.get("tags", []))

    @property
    def is_preemptible(self) -> bool:
        return self.provisioning in ("SPOT", "FLEX_START")

    def enqueue(self) -> None:
        self.state = "ACCEPTED"
        self._progress = self.context.background.spawn(self._provision())
        policy = self._body.get("queueingPolicy", {})
        if wait := policy.get("validUntilDuration"):
            self._set_limit(now() + timedelta(seconds=seconds(wait)))
        else:
            self._set_limit(parse_time(policy.get("validUntilTime", "")))

    def expire(self) -> None:
        if self.state in QUEUED:
            self._fail(
                4, "The request expired: no resources were found before its valid_until time."
            )
        elif self.state == "ACTIVE" and self.deadline:
            self._reclaim("TERMINATED", "MAX_RUN_DURATION_REACHED")
        else:
            raise LookupError(f"{self.name} has no time limit in force")

    @property
    def preemptible(self) -> bool:
        return self.provisioning == "SPOT" and self.state == "ACTIVE" and self.is_up

    def preempt(self) -> None:
        if not self.preemptible:
            raise LookupError(f"{self.name} is not an active spot TPU")
        self.give_notice(lambda: self._reclaim("PREEMPTED", "PREEMPTED"))

    def repair(self) -> None:
        """The node stays, and starts again on another VM."""
        self.host_name = _new_vm_name()
        self.boot()

    async def release(self, initiator: str, node_state: str = "DELETING") -> None:
        """Takes the node away. The request stays, and so does its hold on quota."""
        self._stop_work()
        self.state, self.node_state = "SUSPENDING", node_state
        self._details = {"stateInitiator": initiator}
        await self.context.background.pause(0.3)
        self.state, self.node_state = "SUSPENDED", None

    def begin_deleting(self) -> None:
        self._stop_work()
        self.state = "DELETING"
        self.node_state = self.node_state and "DELETING"

    def remove(self) -> None:
        self._stop_work()
        self._on_gone(self)

    def json(self, version: str) -> Json:
        first, *rest = self.state.lower().split("_")
        data: Json = {} if rest else {f"{first}Data": {}}
        described = {
            **self._body,
            "name": f"{self.parent}/queuedResources/{self.name}",
            "createTime": self.created,
            "state": {"state": self.state, **data, **self._details},
        }
        alpha_only = ("provisioningModel", "runDuration") if version == "v2" else ()
        return {key: value for key, value in described.items() if key not in alpha_only}

    def node_json(self, version: str) -> Json:
        scheduling: Json = {"spot": True} if self.provisioning == "SPOT" else {}
        if self.deadline and version != "v2":
            scheduling["terminationTimestamp"] = rfc3339(self.deadline)
        endpoints = (
            [] if self.node_state == "CREATING" else [{"ipAddress": self.address, "port": 8470}]
        )
        return {
            **self.node,
            "name": f"{self.parent}/nodes/{self.node_id}",
            "id": self.id,
            "state": self.node_state,
            "createTime": self.created,
            "labels": self.labels,
            "metadata": self.metadata,
            "schedulingConfig": scheduling,
            "networkEndpoints": endpoints,
            "queuedResource": f"{self.parent}/queuedResources/{self.name}",
        }

    async def _provision(self) -> None:
        await self.context.background.pause(0.1)
        await self._spend_time_in("WAITING_FOR_RESOURCES")
        if self.context.faults.is_out_of_stock(self.zone, self.provisioning == "SPOT"):
            self._fail(
                8,
                f'There is no more capacity in the zone "{self.zone}"; you can try in another zone '
                "where Cloud TPU Nodes are offered.",
            )
            return
        self._set_limit(None)
        self.node_state = "CREATING"
        await self._spend_time_in("PROVISIONING")
        self.state, self.node_state = "ACTIVE", "READY"
        self._bill_only({sku_name(_SKUS[self.family], self.provisioning): self.chips})
        if self.provisioning == "FLEX_START":
            end = parse_time(self._body.get("runDuration", {}).get("terminationTime", ""))
            self.deadline = end or now() + timedelta(seconds=checks.run_seconds(self._body))
            self._set_limit(self.deadline)
        self.boot()

    async def _spend_time_in(self, state: str) -> None:
        self.state = state
        while True:
            await self.context.background.pause(0.3)
            if self.context.faults.tpu_held_in != state:
                return

    def _fail(self, code: int, message: str) -> None:
        self._stop_work()
        self.state = "FAILED"
        self._details = {"failedData": {"error": {"code": code, "message": message}}}

    def _reclaim(self, node_state: str, reason: str) -> None:
        method = {"method": "tpu.nodes.terminate", "service": "tpu.googleapis.com"}
        self.context.logs.audit(
            self.project,
            "system_event",
            {"type": "audited_resource", "labels": {**method, "project_id": self.project}},
            "INFO",
            serviceName=method["service"],
            methodName=method["method"],
            resourceName=f"{self.parent}/nodes/{self.node_id}",
            metadata={"terminateReason": reason},
        )
        self._stop_work()
        self.state = "SUSPENDING"
        self.context.background.spawn(self.release("SERVICE", node_state))

    def _set_limit(self, moment: datetime | None) -> None:
        cancel(self._limit)
        self._limit = self.context.background.at(moment, self.expire) if moment else None

    def _stop_work(self) -> None:
        cancel(self._progress)
        self._set_limit(None)
        self._bill_only({})
        self.halt()


def _new_vm_name() -> str:
    return f"t1v-n-{numeric_id()[-8:]}-w-0"
