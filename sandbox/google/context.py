"""What the stand-in's services share."""

import itertools

from sandbox.engine.controls import ModelControls
from sandbox.engine.relay import RealModel
from sandbox.google import places
from sandbox.google.background import Background
from sandbox.google.billing import BillingCatalog
from sandbox.google.faults import Faults
from sandbox.google.logs import Logs
from sandbox.google.meter import Meter
from sandbox.google.policies import Policies
from sandbox.google.pubsub import PubSub
from sandbox.google.secrets import Secrets
from sandbox.google.storage import Storage
from sandbox.google.values import last_part
from sandbox.vllm.program import Vllm

# A new project's own, and the one that the Terraform module makes. Each names its subnets.
NETWORKS = ("default", "gemma-ops")
_DEMO_BOOT_SECONDS = 3.0


class Context:
    def __init__(self, boot_seconds: float) -> None:
        speedup = max(1.0, _DEMO_BOOT_SECONDS / max(boot_seconds, 0.001))
        self.base_url = ""
        self.background = Background(boot_seconds)
        self.faults = Faults(log_reads_per_minute=round(60 * speedup))
        self.model = ModelControls(speed=speedup)
        self.real_model: RealModel | None = None
        self.vllm: Vllm | None = None
        self.pubsub = PubSub(self.background, self.faults)
        self.logs = Logs(self.faults, self.pubsub)
        self.policies = Policies(self.faults)
        self.storage = Storage(self.policies)
        self.secrets = Secrets()
        self.billing = BillingCatalog()
        self.meter = Meter(self.billing)
        self._hosts = itertools.count()

    def new_address(self, region: str) -> str:
        """Never the same twice, so that a stored address goes stale as it does in a real VPC."""
        high, low = divmod(next(self._hosts), 250)
        return f"{places.subnet_prefix(region)}.{high}.{low + 2}"

    def has_network(self, network: str) -> bool:
        return last_part(network) in NETWORKS and not self.faults.missing_network

    def has_subnet(self, subnet: str, region: str) -> bool:
        in_region = "/" not in subnet or f"regions/{region}/subnetworks/" in subnet
        network = subnet.removesuffix("-gateway")
        return in_region and self.has_network(network) and region not in self.faults.missing_subnets
