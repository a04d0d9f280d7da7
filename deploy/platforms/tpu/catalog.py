"""What Cloud TPU offers, where, at what price, and under which quotas."""

from deploy.platforms.catalog import COMPUTE_BILLING, Accelerator, Catalog, Chip, Hardware
from deploy.platforms.quotas import Quota, QuotaName, QuotaReader
from deploy.spec import Kind, Provisioning, Spec

V5E = Chip("v5e", 15.75, "tpu-v5-lite-podslice", too_much_memory=0.95)
V6E = Chip("v6e", 31.24, "tpu-v6e-slice")
# Each family's chip, its runtime, and a chip's prices in the order of `_SKU_NAMES`.
_FAMILIES = {
    "v5litepod": (V5E, "v2-alpha-tpuv5-lite", (0.60, 0.5779, 1.20)),
    "v6e": (V6E, "v2-alpha-tpuv6e", (1.35, 1.4033, 2.70)),
}
_SKU_NAMES = {
    Provisioning.FLEX_START: "DWS Defined Duration {}",
    Provisioning.SPOT: "Tpu{} attached to Spot Preemptible VMs",
    Provisioning.ON_DEMAND: "Tpu{}",
}


def hardware_of(accelerator_type: str) -> Hardware:
    """Also of the sizes that we do not offer. A family that we do not know has no price."""
    family, _, count = accelerator_type.rpartition("-")
    if family not in _FAMILIES:
        return Hardware(accelerator_type, Chip(family, 0, ""), {})
    (chip, runtime, prices), chips = _FAMILIES[family], int(count)
    return Hardware(
        accelerator_type,
        chip,
        {way: chips * price for way, price in zip(_SKU_NAMES, prices, strict=True)},
        chips,
        alias=f"{chip.name}-{chips}",
        runtime_version=runtime,
        skus={way: {sku.format(chip.name.capitalize()): chips} for way, sku in _SKU_NAMES.items()},
    )


_V5E = Spec(
    preset="v5e",
    kind=Kind.TPU,
    hardware="v5litepod-1",
    provisioning=Provisioning.FLEX_START,
    image="vllm/vllm-tpu:v0.30.0",
    model="google/gemma-4-E2B-it",
    max_model_len=16_384,
    max_num_seqs=256,
    max_num_batched_tokens=4096,
)
_V6E = _V5E.model_copy(update={"preset": "v6e", "hardware": "v6e-1", "max_model_len": 32_768})

CATALOG = Catalog(
    kind=Kind.TPU,
    hardware=[hardware_of(f"{family}-{chips}") for family in _FAMILIES for chips in (1, 4, 8)],
    presets=[_V5E, _V6E],
    places={
        V5E: ["us-central1-a", "us-south1-a", "us-west1-c", "us-west4-a", "europe-west4-b"],
        V6E: [
            *("us-central1-b", "us-east1-d", "us-east5-a", "us-east5-b", "us-south1-ai1b"),
            *("europe-west4-a", "asia-northeast1-b", "southamerica-west1-a"),
        ],
    },
    flex_start_zones=["us-west4-a", "us-east5-a", "asia-northeast1-b", "us-south1-ai1b"],
    billing_service=COMPUTE_BILLING,
    accelerator=Accelerator(
        name="TPU",
        engine_flags={
            "--disable-chunked-mm-input": [],
            "--limit-mm-per-prompt": ['{"image":4,"audio":1}'],
        },
        loads_quantized=False,
        weights_gib={"E2B": 8.97},
        overhead_gib=0,
        fp8_cache_bytes=2,
        keeps_whole_context=True,
        unsplit_image_tokens=2496,
    ),
)


class TpuQuotas(QuotaReader):
    catalog = CATALOG
    api = "tpu"
    names = (
        QuotaName(V5E.name, "TPUV5sLitepodPerProjectPerZoneForTPUAPI"),
        QuotaName(V5E.name, "TPUV5sPreemptibleLitepodPerProjectPerZoneForTPUAPI", spot=True),
        QuotaName(V5E.name, "TPUV5sLitepodServingPerProjectPerZoneForTPUAPI"),
        QuotaName(V5E.name, "TPUV5sPreemptibleLitepodServingPerProjectPerZoneForTPUAPI", spot=True),
        QuotaName(V6E.name, "TPUV6EPerProjectPerZoneForTPUAPI"),
        QuotaName(V6E.name, "TPUV6EPreemptiblePerProjectPerZoneForTPUAPI", spot=True),
    )

    def _counting(self, spec: Spec, here: list[Quota]) -> list[Quota]:
        counting = super()._counting(spec, here)
        # Every size that we offer is a single host.
        return [quota for quota in counting if quota.single_host] or counting
