"""What would fit, when what was asked for does not."""

import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel

from core.errors import Problem
from core.messages import Bullets, Note, Paragraph, Part, code
from core.settings import Settings
from core.units import per_hour
from deploy.planning.family import W4A16, Model, identify
from deploy.planning.fit import FitEstimate, estimate
from deploy.planning.options import Options, changed, options_for
from deploy.planning.presets import PRESETS, preset, presets
from deploy.planning.prices import running_price
from deploy.platforms.registry import PLATFORMS
from deploy.spec import Spec

SHORTEST_USEFUL_CONTEXT = 2048
# Long to read on a phone, and without a bearing on the price or the fit.
UNSPELLED = ("image", "revision", "env")


class DoesNotFit(Problem):
    code = "does_not_fit"


class Alternative(BaseModel):
    preset: str
    options: dict[str, Any]
    usd_per_hour: float | None

    @property
    def words(self) -> str:
        return as_typed(self.preset, self.options)


def as_typed(preset_name: str, options: Mapping[str, Any]) -> str:
    flags = (f"--{name.replace('_', '-')} {shlex.quote(str(v))}" for name, v in options.items())
    return " ".join((preset_name, *flags))


def require_fit(spec: Spec, settings: Settings, force: bool = False) -> None:
    fit = estimate(spec)
    if fit.obstacle is None or (force and not fit.certain):
        return
    found = alternatives(spec, settings)
    # The first one is in the sentence itself, since `--json` shows no more than that.
    advice = f" This would fit: {found[0].words}" if found else ""
    raise DoesNotFit(fit.obstacle + advice, *advice_parts(fit, found[1:], "So would:"))


def advice_parts(fit: FitEstimate, found: list[Alternative], lead: str) -> list[Part]:
    lines = [(code(each.words), f" {per_hour(each.usd_per_hour)}") for each in found]
    parts: list[Part] = [Paragraph(lead), Bullets(lines)] if found else []
    if not fit.certain:
        parts.append(Note(["This is an estimate, which ", code("--force"), " overrides."]))
    return parts


def alternatives(spec: Spec, settings: Settings) -> list[Alternative]:
    """Small changes to the same preset first, then the cheapest other presets."""
    near = [found for options in _small_changes(spec) if (found := _try(spec, options, settings))]
    others = [
        found
        for other in presets(settings)
        if other.preset != spec.preset and (found := smallest_fit(other, spec.model, settings))
    ]
    others.sort(key=lambda found: found.usd_per_hour or 0)
    larger = smallest_fit(spec, spec.model, settings)
    if larger and "size" in larger.options:
        near.append(larger)
    return (near + others)[:4]


def smallest_fit(spec: Spec, model: str, settings: Settings) -> Alternative | None:
    """The preset's own size if the model fits there, else the cheapest larger one that it fits."""
    catalog = PLATFORMS[spec.kind].catalog
    if catalog.hardware_called(spec.hardware) is None:
        return None
    for size in ({}, *({"size": larger.size} for larger in catalog.larger_sizes(spec))):
        if found := _try(spec, {"model": model, **size}, settings):
            return found
    return None


def _small_changes(spec: Spec) -> Iterator[dict[str, Any]]:
    catalog = PLATFORMS[spec.kind].catalog
    model, layout = identify(spec.model), estimate(spec).layout
    hardware = catalog.require(spec)
    if spec.tensor_parallel != hardware.chips:
        yield {"tensor_parallel": hardware.chips}
    if model is None:
        return
    if spec.kv_cache_dtype != "auto" and not hardware.chip.has_fp8:
        yield {"kv_cache_dtype": "auto"}
    longest = layout.longest_context if layout else model.size.context
    if SHORTEST_USEFUL_CONTEXT <= longest < spec.max_model_len:
        yield {"max_model_len": longest}
    if model.quantized and not catalog.accelerator.loads_quantized:
        yield {"model": Model(model.size).id}
    elif not model.quantized and W4A16 in model.size.weights_gib:
        yield {"model": Model(model.size, W4A16).id}


def _try(spec: Spec, options: dict[str, Any], settings: Settings) -> Alternative | None:
    trial = changed(spec, Options.model_construct(**options))
    if not estimate(trial).fits:
        return None
    # Spelled against the preset, so that the words can be typed as they stand.
    base = preset(spec.preset, settings) if spec.preset in PRESETS else spec
    needed = {name: v for name, v in options_for(trial, base).items() if name not in UNSPELLED}
    price = running_price(trial, settings)
    return Alternative(preset=spec.preset, options=needed, usd_per_hour=price)
