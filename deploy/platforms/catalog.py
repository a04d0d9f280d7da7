"""What a platform offers: accelerators, the machines that hold them, and where."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta

from deploy.contract import Misconfigured, ServerStatus, region_of
from deploy.platforms.engine import Flags, arguments
from deploy.spec import Kind, Provisioning, Spec

# The plain tag, which needs driver 580. This version's -cu129 image dies on import.
GPU_IMAGE = "vllm/vllm-openai:v0.30.0"
LONGEST_FLEX_START = timedelta(days=7)
HOURS_IN_A_MONTH = 730
# Compute Engine in the Cloud Billing Catalog, which lists TPUs there too.
COMPUTE_BILLING = "6F81-5844-456A"

# What something is billed as: each SKU's description up to its place, and how many of its units.
Skus = Mapping[str, float]


@dataclass(frozen=True)
class Chip:
    name: str
    # What the engine sees, which is less than the figure on the data sheet.
    memory_gib: float
    gke_name: str
    # The share of its memory at which vLLM runs out while compiling, where there is one.
    too_much_memory: float = math.inf
    # Shared by chips that differ only in memory, and so are sizes of one preset.
    family: str = ""
    has_fp8: bool = True

    def is_like(self, other: "Chip") -> bool:
        return (self.family or self.name) == (other.family or other.name)


L4 = Chip("L4", 22.03, "nvidia-l4")
RTX_PRO_6000 = Chip("RTX Pro 6000", 94.97, "nvidia-rtx-pro-6000")


@dataclass(frozen=True)
class Accelerator:
    """How vLLM runs on a kind of chip. The defaults are a GPU's."""

    name: str = "GPU"
    engine_flags: Flags = field(default_factory=dict)
    loads_quantized: bool = True
    # By model size, where it was measured to load less than the checkpoint holds.
    weights_gib: Mapping[str, float] = field(default_factory=dict)
    # Activations and CUDA graphs, from the one published GPU layout, which batched 4,096 tokens.
    overhead_gib: float = 0.5
    fp8_cache_bytes: int = 1
    # Whether sliding layers cache all of it. On a GPU they keep the window and two steps more.
    keeps_whole_context: bool = False
    # The tokens of an image, where one must fit in a single step.
    unsplit_image_tokens: int = 0


@dataclass(frozen=True, eq=False)
class Surcharge:
    """A price for each unit of a spec's field, on top of the hardware's."""

    # Its key in `[money.prices]`.
    item: str
    field: str
    usd_per_hour: float
    skus: Skus


@dataclass(frozen=True)
class Disk:
    type: str
    price: Surcharge
    # Google's name for its quota, and ours for what that counts.
    quota: str
    counted_as: str


BALANCED_DISK = Disk(
    "pd-balanced",
    Surcharge("disk-gb", "disk_gb", 0.10 / HOURS_IN_A_MONTH, {"Balanced PD Capacity": 1}),
    "SSD_TOTAL_GB",
    "GB of disk",
)
# With each GB come 6 IOPS and 1.5 MB/s, which are billed too.
_HYPERDISK_SKUS = {
    f"Hyperdisk Balanced {part}": amount
    for part, amount in {"Capacity": 1, "IOPS": 6, "Throughput": 1.5}.items()
}
HYPERDISK = Disk(
    "hyperdisk-balanced",
    Surcharge("hyperdisk-gb", "disk_gb", 0.17 / HOURS_IN_A_MONTH, _HYPERDISK_SKUS),
    "HDB_TOTAL_GB",
    "GB of Hyperdisk",
)
DISKS = (BALANCED_DISK, HYPERDISK)


@dataclass(frozen=True)
class Hardware:
    # Google's name for it, as in `Spec.hardware`. No two platforms share one.
    name: str
    chip: Chip
    # The list price in US regions, for each way in which it can be had.
    usd_per_hour: Mapping[Provisioning, float]
    chips: int = 1
    # What people type for it, where that is not its name.
    alias: str = ""
    # A VM's size, or the least that Cloud Run allows with this GPU.
    cpu: int = 0
    memory_gib: int = 0
    runtime_version: str = ""
    skus: Mapping[Provisioning, Skus] = field(default_factory=dict)
    disk: Disk = BALANCED_DISK
    has_local_ssd: bool = False
    # Variables that the engine needs on it.
    environment: Mapping[str, str] = field(default_factory=dict)

    @property
    def size(self) -> str:
        """As `--size` takes it."""
        return self.alias or self.name

    @property
    def accelerator_gib(self) -> float:
        return self.chip.memory_gib * self.chips


@dataclass(frozen=True)
class FoundMachine:
    """A machine with a GPU or a TPU, whoever made it and whatever it runs."""

    status: ServerStatus
    hardware: Hardware
    provisioning: Provisioning
    disk_gb: int = 0


@dataclass(frozen=True)
class Catalog:
    kind: Kind
    hardware: Sequence[Hardware] = ()
    presets: Sequence[Spec] = ()
    billing_service: str = ""
    surcharges: Sequence[Surcharge] = ()
    # The zones or regions in which Google lists each chip.
    places: Mapping[Chip, Sequence[str]] = field(default_factory=dict)
    flex_start_zones: Sequence[str] = ()
    # What follows a region's name in the places to try, where `places` lists none.
    place_endings: Sequence[str] = ("-a", "-b", "-c")
    accelerator: Accelerator = field(default_factory=Accelerator)

    def hardware_called(self, name: str) -> Hardware | None:
        """An adopted server may run on hardware that is not listed."""
        return next((hardware for hardware in self.hardware if hardware.name == name), None)

    def require(self, spec: Spec) -> Hardware:
        if hardware := self.hardware_called(spec.hardware):
            return hardware
        raise Misconfigured(
            f"gemma-ops cannot request a {spec.hardware}. Choose another with --size."
        )

    def disk_of(self, spec: Spec) -> Disk:
        hardware = self.hardware_called(spec.hardware)
        return hardware.disk if hardware else BALANCED_DISK

    @property
    def provisioning(self) -> list[Provisioning]:
        return list(dict.fromkeys(way for each in self.hardware for way in each.usd_per_hour))

    def ways_for(self, spec: Spec) -> list[Provisioning]:
        """In which its hardware can be had, as far as is known."""
        hardware = self.hardware_called(spec.hardware)
        return list(hardware.usd_per_hour) if hardware else self.provisioning

    def larger_sizes(self, spec: Spec) -> list[Hardware]:
        """Those with more memory on the same kind of chip, the cheapest first."""
        own, way = self.require(spec), spec.provisioning
        alike = (h for h in self.hardware if h.chip.is_like(own.chip) and way in h.usd_per_hour)
        larger = (h for h in alike if h.accelerator_gib > own.accelerator_gib)
        return sorted(larger, key=lambda hardware: hardware.usd_per_hour[way])

    def engine_args(self, spec: Spec, served_name: str) -> list[str]:
        return arguments(spec, served_name, self.accelerator.engine_flags)

    def offered_in(self, chip: Chip, regions: Sequence[str]) -> list[str]:
        """In the order of the regions."""
        places = self.places.get(chip, ())
        return [place for region in regions for place in places if region_of(place) == region]

    def locations(self, spec: Spec, regions: Sequence[str]) -> list[str]:
        """Where to try, best first, inside these regions. Only a create call knows for sure."""
        hardware = self.hardware_called(spec.hardware)
        known = self.offered_in(hardware.chip, regions) if hardware else []
        if spec.provisioning is Provisioning.FLEX_START:
            known.sort(key=lambda zone: zone not in self.flex_start_zones)
        # The tables age, so regions that they do not list get a try when there is nothing else.
        return known or [region + ending for region in regions for ending in self.place_endings]
