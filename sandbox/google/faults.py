"""What is wrong with the cloud just now. Tests and the demo page set these directly."""

from dataclasses import dataclass, field, fields
from fnmatch import fnmatchcase
from typing import Literal

from sandbox.engine.failures import BootFault

EVERYWHERE = "*"
CallFault = Literal[429, 503, "drop", "stall"]

# For each switch of the demo page: its field, and that field's value when on and when off.
_SWITCHES: dict[str, tuple[str, object, object]] = {
    "stockout": ("stockouts", {EVERYWHERE}, set()),
    "spot_stockout": ("spot_stockouts", {EVERYWHERE}, set()),
    "quota": ("no_quota", {EVERYWHERE}, set()),
    "rate_limit": ("rate_limited", True, False),
    "tpu_queue": ("tpu_held_in", "WAITING_FOR_RESOURCES", None),
    "duplicates": ("duplicates", True, False),
    "reordering": ("reordering", True, False),
}
_LIMITS = (
    "log_reads_per_minute", "gpus_per_region", "vm_cpus", "disk_gb_per_region",
    "run_cpus_per_region", "run_gib_per_region", "run_idle_seconds",
)  # fmt: skip


@dataclass
class Faults:
    log_reads_per_minute: int | None = 60
    gpus_per_region: int = 8
    vm_cpus: int = 512  # In all regions together. A young account has 12 or 32.
    disk_gb_per_region: int = 4096  # A young account has 250.
    run_cpus_per_region: int = 200  # A young account has 20.
    run_gib_per_region: int = 400  # A young account has 40.
    run_idle_seconds: float = 60  # Until Cloud Run scales to zero.
    stockouts: set[str] = field(default_factory=set)  # Zones, or regions for Cloud Run.
    spot_stockouts: set[str] = field(default_factory=set)  # Zones that have only on-demand.
    no_quota: set[str] = field(default_factory=set)  # Zones, regions, or "global" for all GPUs.
    # By id, a false limit for the Cloud Quotas API to report. None makes the id unknown.
    told_quotas: dict[str, int | None] = field(default_factory=dict)
    disabled_apis: set[str] = field(default_factory=set)  # Such as "tpu.googleapis.com".
    denied: set[str] = field(default_factory=set)  # Permissions, or globs of them.
    # Roles that the servers or the function have lost, as "server roles/logging.logWriter".
    revoked: set[str] = field(default_factory=set)
    missing_network: bool = False
    missing_subnets: set[str] = field(default_factory=set)  # Regions.
    missing_nat: set[str] = field(default_factory=set)  # Regions.
    missing_firewall: bool = False
    no_guest_attributes: bool = False  # As under compute.disableGuestAttributesAccess.
    sink: Literal["missing", "disabled", "edited"] | None = None
    tpu_held_in: Literal["WAITING_FOR_RESOURCES", "PROVISIONING"] | None = None
    rate_limited: bool = False
    hub_limits_cloud_run: bool = False  # Its shared addresses get 429 unless they send a token.
    partial_metrics: bool = False  # Monitoring cannot reach a region, and answers without it.
    empty_log_pages: int = 0  # The next this many reads of the log give only a page token.
    duplicates: bool = False
    reordering: bool = False
    failing_calls: list[tuple[str, CallFault]] = field(default_factory=list)
    failing_boots: list[BootFault] = field(default_factory=list)

    def fail_calls(self, method: str, how: CallFault, times: int = 1) -> None:
        """`method` is a discovery id, "hub.describe", "hub.FILE", or a glob.

        "drop" does the work and then cuts the connection. "stall" does the work and then keeps the
        answer back until the client has given up.
        """
        self.failing_calls += [(method, how)] * times

    def fail_boots(self, how: BootFault = "cuda_oom", times: int = 1) -> None:
        self.failing_boots += [how] * times

    def switch(self, name: str, on: bool) -> None:
        attribute, when_on, when_off = _SWITCHES[name]
        value = when_on if on else when_off
        setattr(self, attribute, set(value) if isinstance(value, set) else value)

    def switches(self) -> dict[str, bool]:
        return {name: bool(getattr(self, switch[0])) for name, switch in _SWITCHES.items()}

    def in_force(self) -> list[str]:
        described = []
        for each in fields(self):
            value, name = getattr(self, each.name), each.name.replace("_", " ")
            if value and each.name not in _LIMITS:
                shown = ", ".join(sorted(value)) if isinstance(value, set) else value
                described.append(name if value is True else f"{name}: {shown}")
        return described

    def is_out_of_stock(self, zone: str, is_spot: bool = False) -> bool:
        empty = self.stockouts | self.spot_stockouts if is_spot else self.stockouts
        return not empty.isdisjoint({zone, EVERYWHERE})

    def lacks_quota(self, *places: str) -> bool:
        return not self.no_quota.isdisjoint({*places, EVERYWHERE})

    def denies(self, permission: str) -> bool:
        return any(fnmatchcase(permission, pattern) for pattern in self.denied)

    def take_call_fault(self, method: str) -> CallFault | None:
        return self.take_fault(method) or (429 if self.rate_limited else None)

    def take_fault(self, method: str) -> CallFault | None:
        for index, (pattern, _) in enumerate(self.failing_calls):
            if fnmatchcase(method, pattern):
                return self.failing_calls.pop(index)[1]
        return None

    def take_boot_fault(self) -> BootFault | None:
        return self.failing_boots.pop(0) if self.failing_boots else None
