"""The Cloud Billing Catalog. The names are Google's; outside the US, prices are simply 10% up."""

from sandbox.engine.controls import Json
from sandbox.google.errors import ApiError
from sandbox.google.machines import GPUS, Rate
from sandbox.google.places import REGIONS
from sandbox.google.rest import Call, page, serves

COMPUTE, CLOUD_RUN = "6F81-5844-456A", "152E-C115-5142"
_PAGE_SIZE = 5000
_IN_AN_HOUR = {"s": 3600, "h": 1, "mo": 1 / 730}
_AREAS = {
    "Americas": ([region for region in REGIONS if region.startswith("us-")], 1.0),
    "Elsewhere": ([region for region in REGIONS if not region.startswith("us-")], 1.1),
}
# No machine here has this GPU. It is listed because a loose match would take it for the H100.
_LOOK_ALIKE = Rate("Nvidia H100 80GB Mega GPU", 10.344, 4.4239)
# On-demand, spot and flex-start.
_TPUS = {"V5e": (1.20, 0.5779, 0.60), "V6e": (2.70, 1.4033, 1.35)}
_STORAGE = (
    ("Balanced PD Capacity", 0.10, "GiBy.mo"),
    ("Regional Balanced PD Capacity", 0.20, "GiBy.mo"),
    ("Hyperdisk Balanced Capacity", 0.08, "GiBy.mo"),
    ("Hyperdisk Balanced IOPS", 0.005, "mo"),
    ("Hyperdisk Balanced Throughput", 0.04, "mo"),
    ("SSD backed Local Storage", 0.08, "GiBy.mo"),
    ("SSD backed Local Storage attached to Spot Preemptible VMs", 0.048, "GiBy.mo"),
    ("DWS Defined Duration SSD backed Local Storage running", 0.08, "GiBy.mo"),
)
_CLOUD_RUN = (
    ("NVIDIA L4 GPU with no zonal redundancy", 0.0001867, "s"),
    ("NVIDIA L4 GPU with zonal redundancy", 0.0002909, "s"),
    ("NVIDIA RTX Pro 6000 GPU with no zonal redundancy", 0.00036522, "s"),
    ("Services CPU (Instance-based billing)", 0.000018, "s"),
    ("Services Memory (Instance-based billing)", 0.000002, "GiBy.s"),
)


def sku(description: str, usd: float, regions: list[str], unit: str = "h") -> Json:
    units, nanos = divmod(round(usd * 10**9), 10**9)
    price = {"currencyCode": "USD", "units": str(units), "nanos": nanos}
    rates = [{"startUsageAmount": 0, "unitPrice": price}]
    return {
        "description": description,
        "category": {"usageType": "Preemptible" if "Spot" in description else "OnDemand"},
        "serviceRegions": regions,
        "pricingInfo": [{"pricingExpression": {"usageUnit": unit, "tieredRates": rates}}],
    }


def _compute() -> list[tuple[str, float, str]]:
    running = []
    for host in dict.fromkeys(gpu.rates[1:] for gpu in GPUS):
        for (series, usd, queued), part, unit in zip(
            host, ("Core", "Ram"), ("h", "GiBy.h"), strict=True
        ):
            running += [
                (f"{series} Instance {part}", usd, unit),
                (f"{series} Custom Instance {part}", 1.05 * usd, unit),
                (f"Spot Preemptible {series} Instance {part}", 0.6 * usd, unit),
            ]
            if queued:
                running.append((f"DWS Defined Duration {series} {part}", queued, unit))
    for gpu, usd, queued in (*(gpu.rates[0] for gpu in GPUS), _LOOK_ALIKE):
        running += [
            (gpu, usd, "h"),
            (f"Reserved {gpu}", 0.7 * usd, "h"),
            (f"{gpu} attached to Spot Preemptible VMs", 0.6 * usd, "h"),
        ]
        if queued:
            running.append((f"{gpu} attached to DWS Defined Duration VMs", queued, "h"))
    for tpu, (on_demand, spot, queued) in _TPUS.items():
        running += [
            (f"Tpu{tpu}", on_demand, "h"),
            (f"Capacity Optimized Tpu{tpu}", 1.2 * on_demand, "h"),
            (f"Tpu{tpu} attached to Spot Preemptible VMs", spot, "h"),
            (f"DWS Defined Duration {tpu}", queued, "h"),
        ]
    return [*((f"{name} running", usd, unit) for name, usd, unit in running), *_STORAGE]


def sku_name(sku: str, provisioning: str) -> str:
    """The name of a GPU's, a TPU's or a local SSD's SKU on these terms."""
    if provisioning == "SPOT":
        return f"{sku} attached to Spot Preemptible VMs"
    if provisioning == "FLEX_START" and any(gpu.rates[0].name == sku for gpu in GPUS):
        return f"{sku} attached to DWS Defined Duration VMs"
    if provisioning == "FLEX_START":
        return f"DWS Defined Duration {sku.removeprefix('Tpu')}"
    return sku


def host_sku_prefix(series: str, provisioning: str) -> str:
    """How the names of the SKUs of its cores and its memory begin."""
    cores = (gpu.rates[1] for gpu in GPUS)
    if provisioning == "FLEX_START" and any(c.name == series and c.flex_start for c in cores):
        return f"DWS Defined Duration {series}"
    if provisioning == "SPOT":
        return f"Spot Preemptible {series} Instance"
    return f"{series} Instance"


class BillingCatalog:
    def __init__(self) -> None:
        self.skus = {
            service: [
                sku(f"{name} in {area}", usd * factor, regions, unit)
                for name, usd, unit in listed
                for area, (regions, factor) in _AREAS.items()
            ]
            for service, listed in {COMPUTE: _compute(), CLOUD_RUN: list(_CLOUD_RUN)}.items()
        }

    def usd_per_hour(self, name: str, region: str) -> float:
        """The price of one unit of the SKU whose description begins with `name`."""
        (expression,) = (
            each["pricingInfo"][0]["pricingExpression"]
            for listed in self.skus.values()
            for each in listed
            if each["description"].startswith((f"{name} in ", f"{name} running in "))
            and region in each["serviceRegions"]
        )
        price = expression["tieredRates"][-1]["unitPrice"]
        usd: float = int(price["units"]) + price["nanos"] / 10**9
        return usd * _IN_AN_HOUR[expression["usageUnit"].removeprefix("GiBy.")]

    @serves("v1", "cloudbilling.services.skus.list", "")
    def list_skus(self, call: Call, service: str) -> Json:
        if service not in self.skus:
            raise ApiError(404, f"Service services/{service} was not found.")
        return page(call, "skus", self.skus[service], _PAGE_SIZE)
