"""From a run back to the `deploy` that makes the same server."""

from collections.abc import Collection
from contextlib import suppress
from itertools import count
from typing import Any

from pydantic import ValidationError

from bench.runs import BenchRun
from core.errors import UsageError
from core.settings import Settings
from deploy.planning.options import Options, changed, options_for
from deploy.planning.presets import presets
from deploy.platforms.registry import PLATFORMS
from deploy.spec import Spec


def spec_of(run: BenchRun, settings: Settings) -> Spec | None:
    """As it was measured, on the nearest preset. A CSV holds only some of the settings."""
    catalog = PLATFORMS[run.kind].catalog
    if (hardware := catalog.hardware_called(run.hardware or "")) is None:
        return None
    alike = [
        spec
        for spec in presets(settings)
        if spec.kind is run.kind and catalog.require(spec).chip.is_like(hardware.chip)
    ]
    if not alike:
        return None
    base = min(alike, key=lambda spec: not run.spec or spec.preset != run.spec.preset)
    if run.spec:
        way = run.provisioning or run.spec.provisioning
        return run.spec.model_copy(update={"preset": base.preset, "provisioning": way})
    known = run.model_dump(include={"model", "provisioning", "max_model_len", "max_num_seqs"})
    with suppress(UsageError, ValidationError):
        return changed(base, Options(size=hardware.size, **known))
    return None


def deploy_arguments(
    spec: Spec, replicas: int, settings: Settings, taken: Collection[str]
) -> dict[str, Any]:
    base = next(each for each in presets(settings) if each.preset == spec.preset)
    arguments = {"preset": spec.preset, **options_for(spec, base)}
    if spec.preset in taken:
        arguments["name"] = next(n for i in count(2) if (n := f"{spec.preset}-{i}") not in taken)
    return arguments | ({"replicas": replicas} if replicas > 1 else {})
