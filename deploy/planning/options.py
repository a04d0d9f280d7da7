"""Changes to a spec, from a command's options or from `[presets.NAME]`."""

import shlex
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from core.errors import UsageError, suggestion
from core.units import Count
from deploy.planning.validation import EngineArgs, Env, Image, ModelId, Revision, split_engine_args
from deploy.platforms.catalog import Hardware
from deploy.platforms.engine import overlaid
from deploy.platforms.platform import Platform
from deploy.platforms.registry import PLATFORMS
from deploy.spec import Provisioning, Spec


class Given(BaseModel):
    # Building every validator at import would slow `--help`.
    model_config = ConfigDict(extra="forbid", defer_build=True, allow_inf_nan=False)


class EngineOptions(Given):
    """What `update` can change, since it needs no other hardware."""

    model: ModelId | None = Field(
        None, description="A size such as e4b-qat, a Hugging Face id, or gs://bucket/folder"
    )
    revision: Revision | None = Field(None, description="The model's commit, branch or tag")
    image: Image | None = Field(None, description="The vLLM image, with its version")
    max_model_len: Count | None = Field(
        None, ge=256, le=2**20, description="The longest context, such as 16k"
    )
    max_num_seqs: int | None = Field(None, ge=1, le=1000, description="Requests served at once")
    max_num_batched_tokens: Count | None = Field(
        None, ge=256, le=2**20, description="Tokens in one engine step"
    )
    gpu_memory_utilization: float | None = Field(
        None, ge=0.1, le=0.99, description="The share of memory that vLLM takes"
    )
    kv_cache_dtype: Literal["auto", "fp8"] | None = Field(
        None, description="fp8 halves the KV cache on a GPU"
    )
    tensor_parallel: int | None = Field(None, ge=1, description="Default: the number of chips")
    engine_args: EngineArgs | None = Field(
        None, description='More vLLM flags, in quotes. They add to those it has; "" clears them'
    )
    env: Env | None = Field(
        None,
        description='Variables, as NAME=VALUE. They add to those it has; "" clears them',
    )


class SizeOptions(Given):
    size: str | None = Field(None, description="Such as g2-standard-24, a2-ultragpu-1g or v5e-4")
    min_instances: int | None = Field(None, ge=0, le=100, description="Cloud Run: kept awake")
    max_instances: int | None = Field(None, ge=1, le=100, description="Cloud Run: the most")


class Options(SizeOptions, EngineOptions):
    provisioning: Provisioning | None = Field(None, description="spot, on-demand or flex-start")
    disk_gb: int | None = Field(None, ge=100, le=4000, description="A VM's boot disk")
    cpu: int | None = Field(None, ge=4, le=30, description="Cloud Run: CPUs per instance")
    memory_gib: int | None = Field(None, ge=16, le=120, description="Cloud Run: memory")


def changed(spec: Spec, options: BaseModel) -> Spec:
    """Applies those fields of `options` that are spec options and were given."""
    given: dict[str, Any] = {
        name: value
        for name in Options.model_fields
        if (value := getattr(options, name, None)) is not None
    }
    platform = PLATFORMS[spec.kind]
    for name in given:
        takers = [each.words.title for each in PLATFORMS.values() if name in each.options]
        if takers and name not in platform.options:
            raise UsageError(f"--{name.replace('_', '-')} is for {' and '.join(takers)} only.")
    if "size" in given:
        hardware = _hardware_named(given.pop("size"), platform)
        given = platform.follows_from(hardware, spec) | given
    if given.get("model", spec.model) != spec.model:
        given.setdefault("revision", None)
    if "engine_args" in given:
        words = split_engine_args(given["engine_args"])
        given["engine_args"] = tuple(overlaid(spec.engine_args, words)) if words else ()
    if "env" in given:
        added = dict(pair.split("=") for pair in given["env"].split())
        given["env"] = tuple(map("=".join, (spec.variables | added).items())) if added else ()
    if "min_instances" in given:
        given.setdefault("max_instances", max(spec.max_instances, given["min_instances"]))
    result = spec.model_copy(update=given)
    _refuse_the_impossible(result)
    return result


def options_for(spec: Spec, base: Spec) -> dict[str, Any]:
    """The reverse of `changed`: what to type to make this spec from that one."""
    platform, size = PLATFORMS[spec.kind], {}
    if spec.hardware != base.hardware:
        hardware = platform.catalog.require(spec)
        base = base.model_copy(update=platform.follows_from(hardware, base))
        size = {"size": hardware.size}
    wanted = spec.model_dump(mode="json", include=set(Options.model_fields), exclude_none=True)
    wanted |= {"engine_args": shlex.join(spec.engine_args), "env": " ".join(spec.env)}
    differing = (name for name in wanted if getattr(spec, name) != getattr(base, name))
    return {name: wanted[name] for name in differing} | size


def _hardware_named(word: str, platform: Platform) -> Hardware:
    """Reads a size as people type it: `v5e-1` is what Google calls `v5litepod-1`."""
    for hardware in platform.catalog.hardware:
        if word.lower() in (hardware.size, hardware.name):
            return hardware
    advice = suggestion(word, (hardware.size for hardware in platform.catalog.hardware))
    title = platform.words.title
    raise UsageError(f"gemma-ops does not support the size {word[:60]} on {title}. {advice}")


def require_offered(spec: Spec) -> None:
    platform = PLATFORMS[spec.kind]
    ways = platform.catalog.ways_for(spec)
    if spec.provisioning in ways:
        return
    is_known = platform.catalog.hardware_called(spec.hardware)
    larger = platform.catalog.larger_sizes(spec) if is_known else []
    what = platform.size_in_words(spec) if larger else platform.words.title
    advice = (
        f" The smallest size that is {spec.provisioning} is {larger[0].size}." if larger else ""
    )
    raise UsageError(f"{what} is {' or '.join(ways)} here, not {spec.provisioning}.{advice}")


def _refuse_the_impossible(spec: Spec) -> None:
    platform = PLATFORMS[spec.kind]
    require_offered(spec)
    if spec.min_instances > spec.max_instances:
        raise UsageError(f"--max-instances is below the minimum of {spec.min_instances}.")
    if spec.revision and spec.from_bucket:
        raise UsageError("A folder in a bucket has no revisions. Leave out --revision.")
    platform.require_possible(spec)
