"""Where a backend's log is, and what a diagnosis is told of that backend."""

from deploy.backend import Backend
from deploy.spec import Spec
from diagnosis import Source


def log_project(backend: Backend | None) -> str:
    """Empty for the configured one. A server stays in the project that it was made in."""
    return backend.server.resource.project if backend else ""


def source_of(backend: Backend | None) -> Source | None:
    return source_for(backend.spec) if backend else None


def source_for(spec: Spec) -> Source:
    facts = [f"platform: {spec.kind}", spec.hardware, spec.image, spec.model, *spec.engine_args]
    if spec.hardware:  # Of an external backend, the settings are not known.
        facts.append(f"--kv-cache-dtype {spec.kv_cache_dtype}")
        facts.append(f"--tensor-parallel-size {spec.tensor_parallel}")
    return Source(" ".join(facts))
