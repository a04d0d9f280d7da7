"""Whether a command suits a backend, and which commands a model that has read a log may offer."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from pydantic import ValidationError

from alerts.advice.fixes import MEMORY_STEP
from core.errors import Problem, Refused
from core.messages import Button
from core.settings import Settings
from deploy.backend import Backend, Version
from deploy.cards import differences, possible
from deploy.planning.alternatives import require_fit
from deploy.planning.options import Options, changed
from deploy.planning.prices import price_in_words, running_price
from deploy.planning.request import require_replicable
from deploy.planning.validation import split_engine_args
from deploy.spec import Spec, State

# The parser, which lives a layer above. It raises a Problem for what could not be typed.
CommandReader = Callable[[str], Button]

REMEDIES = ("restart", "start", "update", "resize", "move", "rollback")
# The least that a model may lower each to.
LEAST = {"max_model_len": 2048, "max_num_seqs": 2, "max_num_batched_tokens": 1024}
# All that a model may give. Nothing here deletes, stops, loads other code or lifts a limit.
OPEN_TO_A_MODEL: dict[str, tuple[str, ...]] = {
    "restart": (),
    "start": (),
    "rollback": (),
    "move": (),
    "update": (*LEAST, "gpu_memory_utilization", "kv_cache_dtype", "engine_args"),
    "resize": ("size", "max_instances", "replicas"),
    "check": (),
    "logs": (),
    "metrics": (),
}
HARMLESS_ENGINE_FLAGS = frozenset(
    {"--enforce-eager", "--no-enable-prefix-caching", "--no-async-scheduling"}
)
# How many times larger a model may make a setting, and how many times dearer a backend.
LARGEST_STEP, DEAREST_STEP = 8, 2


def fitted(command: Button, backend: Backend, settings: Settings) -> Button:
    """The command for this very backend, labelled by what it would do. Else a Problem."""
    named = str(command.arguments.get("backend") or backend.name).lower()
    if named not in (backend.name, backend.ref):
        raise Refused(f"That command is not about {backend.name}.")
    button = replace(command, arguments={**_shown(command), "backend": backend.ref})
    if backend.deleted_at or not possible(backend, button):
        raise Refused(f"{backend.name} does not take {button.command}.")
    if button.command == "start" and backend.state is not State.STOPPED:
        raise Refused(f"{backend.name} is not stopped.")
    if button.command == "rollback":
        return replace(button, label=_way_back(backend))
    if button.command == "resize" and (replicas := _replicas_asked(button)):
        return replace(button, label=_replicas(backend, replicas, settings))
    if button.command not in ("update", "resize"):
        options = [
            f"--{name.replace('_', '-')}{'' if value is True else f' {value}'}"
            for name, value in button.arguments.items()
            if name != "backend"
        ]
        return replace(button, label=" ".join([button.command.capitalize(), *options]))
    spec = _spec_after(button, backend)
    if spec == backend.spec:
        raise Refused(f"That changes nothing on {backend.name}.")
    require_fit(spec, settings)
    ending = " and restart" if button.command == "update" else f", {price_in_words(spec, settings)}"
    return replace(button, label=f"Set {differences(backend.spec, spec)}{ending}")


def _shown(command: Button) -> dict[str, Any]:
    """The arguments that its label will tell of. Last time's --force or --in-place is not one."""
    arguments = dict(command.arguments)
    if command.command not in ("update", "resize", "rollback"):
        return arguments
    names = ["replicas"] if arguments.get("replicas") else Options.model_fields
    return {name: value for name, value in arguments.items() if name in names}


def _way_back(backend: Backend) -> str:
    if (previous := earlier_version(backend)) is None:
        raise Refused(f"{backend.name} has no earlier settings to go back to.")
    return f"Go back: {differences(backend.spec, backend.spec.with_engine_of(previous.spec))}"


def earlier_version(backend: Backend) -> Version | None:
    """None right after a rollback, when another would return to the very settings that failed."""
    previous = backend.previous_version
    return previous if previous and previous.number < backend.version else None


def _replicas_asked(button: Button) -> int:
    """0 if it names none. The arguments are as typed, and the parser takes "2.0" too."""
    return int(float(button.arguments.get("replicas") or 0))


def _replicas(backend: Backend, replicas: int, settings: Settings) -> str:
    require_replicable(backend.spec, replicas)
    if replicas == backend.replicas:
        raise Refused(f"That changes nothing on {backend.name}.")
    price = price_in_words(backend.spec, settings, location=backend.server.resource.location)
    return f"Set replicas {backend.replicas} → {replicas}, {price} each"


@dataclass(frozen=True)
class ProposalCheck:
    """Whoever can write a log line can steer the model, so it gets only small, reversible steps."""

    read: CommandReader
    backend: Backend
    settings: Settings
    # A restart would drop every request, and the load would be back with it.
    is_under_load: bool = False

    def button(self, line: str) -> Button | None:
        try:
            command = self.read(line)
            options = OPEN_TO_A_MODEL.get(command.command)
            if options is None or not command.arguments.keys() <= {"backend", *options}:
                return None
            if self.is_under_load and command.command in ("restart", "move"):
                return None
            button = fitted(command, self.backend, self.settings)
            return button if self._is_small(button) else None
        except Problem:
            return None

    @cached_property
    def choices(self) -> list[str]:
        """What a model picks from, since a small one cannot write a command. Each would pass."""
        name, spec = self.backend.name, self.backend.spec
        share = spec.gpu_memory_utilization
        changes = [
            *(f"--max-model-len {n}" for n in (spec.max_model_len // 2, spec.max_model_len * 2)),
            *(f"--max-num-seqs {n}" for n in (spec.max_num_seqs // 2, spec.max_num_seqs * 2)),
            f"--gpu-memory-utilization {share - MEMORY_STEP:.2f}",
            "--engine-args=--enforce-eager",
        ]
        lines = [
            *(f"{command} {name}" for command in ("logs", "restart", "rollback", "start", "move")),
            *(f"update {name} {change}" for change in changes),
            f"resize {name} --replicas {self.backend.replicas + 1}",
        ]
        return list(filter(self.button, lines))

    def _is_small(self, button: Button) -> bool:
        if button.command not in ("update", "resize"):
            return True
        if (flags := button.arguments.get("engine_args")) is not None:
            added = set(split_engine_args(flags))
            if not added or added - HARMLESS_ENGINE_FLAGS:  # None at all would clear them.
                return False
        if replicas := _replicas_asked(button):
            is_alone = button.arguments.keys() == {"backend", "replicas"}
            return is_alone and replicas == self.backend.replicas + 1  # Fewer would delete.
        old, new = self.backend.spec, _spec_after(button, self.backend)
        for setting, least in LEAST.items():
            before, after = getattr(old, setting), getattr(new, setting)
            if after != before and not least <= after <= LARGEST_STEP * (before or after):
                return False
        was, will_be = (running_price(spec, self.settings) for spec in (old, new))
        return button.command == "update" or bool(was and will_be and will_be <= DEAREST_STEP * was)


def _spec_after(button: Button, backend: Backend) -> Spec:
    given = {name: v for name, v in button.arguments.items() if name in Options.model_fields}
    try:
        options = Options(**given)
    except ValidationError:  # One from the audit log may be redacted, or cut short.
        raise Refused("That command has a value that is no longer valid.") from None
    return changed(backend.spec, options)
