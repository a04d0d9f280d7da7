"""What VMs, TPUs and Cloud Run services have in common: each runs one vLLM container."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime

from sandbox.engine.catalog import Hardware
from sandbox.engine.failures import BootFault, CrashKind
from sandbox.engine.process import Engine, Launch
from sandbox.google.context import Context
from sandbox.google.meter import LineItem
from sandbox.google.values import BACKEND_LABEL, numeric_id, rfc3339
from sandbox.vllm.engine import RealEngine

_TOKENS_AFTER_KV_CRASH = 19200


@dataclass(frozen=True)
class Resource:
    kind: str
    name: str
    backend: str | None
    project: str
    zone: str
    state: str
    engine: str
    labels: dict[str, str]
    preemptible: bool


class Server(ABC):
    kind: str

    def __init__(self, context: Context, project: str, zone: str, name: str) -> None:
        self.context = context
        self.project = project
        self.zone = zone
        self.name = name
        self.state = ""
        self.labels: dict[str, str] = {}
        self.engine: Engine | None = None
        self.id = numeric_id()
        self.created = rfc3339()
        self.restarts_left = 0
        # When the platform's own run limit ends it.
        self.deadline: datetime | None = None
        self._billed: LineItem | None = None
        self._kv_limit: int | None = None
        self._next_fault: BootFault | None = None

    @property
    def preemptible(self) -> bool:
        """Whether `preempt` would work just now."""
        return False

    @property
    @abstractmethod
    def holds_hardware(self) -> bool: ...

    @abstractmethod
    def start_container(self) -> None: ...

    @abstractmethod
    def remove(self) -> None:
        """Deletes it at once, as someone might in the console."""

    def power_off(self) -> None:
        raise LookupError(f"{self.name} cannot be stopped")

    def preempt(self) -> None:
        raise LookupError(f"{self.name} cannot be preempted")

    def expire(self) -> None:
        raise LookupError(f"{self.name} has no run limit")

    def describe(self) -> Resource:
        return Resource(
            kind=self.kind,
            name=self.name,
            backend=self.labels.get(BACKEND_LABEL),
            project=self.project,
            zone=self.zone,
            state=self.state,
            engine=self.engine.state if self.engine else "down",
            labels=self.labels,
            preemptible=self.preemptible,
        )

    def crash(self, kind: CrashKind) -> None:
        engine = self.engine
        if engine is None or engine.exited:
            raise LookupError(f"No engine is running on {self.name}")
        match kind:
            case "cuda_oom":
                engine.run_out_of_memory()
            case "freeze":
                engine.freeze()
            case "overload":
                engine.overload()
            case "recover":
                engine.recover()
            case "kv_cache":
                self._kv_limit = _starved_kv_limit(engine)
                self._kill_and_start(engine)
            case "weights":
                self._next_fault = "cut_weights"
                self._kill_and_start(engine)
            case _:
                raise ValueError(f"Unknown kind of crash {kind!r}")

    def stop_container(self) -> None:
        engine, self.engine = self.engine, None
        if engine:
            engine.terminate()

    def _begin_billing(self, skus: Mapping[str, float]) -> LineItem:
        item = LineItem(self.name, self.labels.get(BACKEND_LABEL, self.name), self.zone, skus)
        self.context.meter.items.append(item)
        return item

    def _bill_only(self, skus: Mapping[str, float]) -> None:
        if self._billed:
            self._billed.end()
        self._billed = self._begin_billing(skus) if skus else None

    def _kill_and_start(self, engine: Engine) -> None:
        self.engine = None
        engine.kill()
        self.start_container()

    def _launch(
        self,
        image: str,
        words: list[str],
        hardware: Hardware,
        *,
        write: Callable[[str], None],
        on_exit: Callable[[int], None],
        locate: Callable[[str], str] = str,
    ) -> Engine:
        context = self.context
        launch = Launch(
            image,
            words,
            hardware,
            write,
            on_exit,
            has_weights=lambda model: context.storage.holds_model(locate(model)),
            kv_limit=self._kv_limit,
            fault=self._next_fault or context.faults.take_boot_fault(),
        )
        self._next_fault = None
        engine: Engine
        if context.vllm:
            engine = RealEngine(launch, context.vllm)
            context.background.spawn(engine.run())
        else:
            engine = Engine(launch, context.model, lambda: context.real_model)
        engine.booting = context.background.spawn(engine.boot(context.background.boot_seconds))
        return engine


def _starved_kv_limit(engine: Engine) -> int:
    """Too few tokens for the context that it serves, and enough for a shorter one."""
    if isinstance(engine, RealEngine):
        context = engine.max_model_len
    else:
        context = engine.api.layout.max_model_len if engine.api else 0
    return min(_TOKENS_AFTER_KV_CRASH, context * 3 // 5) or _TOKENS_AFTER_KV_CRASH
