"""What a test or the demo can decide about how every simulated engine answers."""

import json
from argparse import Namespace
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

Json = dict[str, Any]
ModelFault = Literal["hang", "cut", "nonsense"]

# A sweep sends thousands of long prompts, so only the latest are kept.
_REQUESTS_KEPT = 1000


@dataclass(frozen=True)
class Defect:
    """What is wrong with one version, although it boots and passes its health check."""

    # Given in place of the model's own text.
    answer: str | None = None
    # Tool calls come out as text, as with the wrong parser.
    breaks_tools: bool = False
    delay_seconds: float = 0.0
    fails: bool = False
    # Only requests whose body has this text are affected, as when only real traffic shows it.
    only_for: str = ""


@dataclass
class ModelControls:
    speed: float = 1.0
    fault: ModelFault | None = None
    # Which requests the fault leaves alone.
    spares: Callable[[Json], bool] | None = None
    delay_seconds: float = 0.0
    queue_seconds: float = 45.0  # How long a request waits on an overloaded engine.
    script: list[str] = field(default_factory=list)
    answer: str | Callable[[Json], str | None] | None = None
    requests: deque[Json] = field(default_factory=lambda: deque(maxlen=_REQUESTS_KEPT))
    # By a setting of the engines that have it, such as "max_model_len=8192".
    defects: dict[str, Defect] = field(default_factory=dict)

    def fault_for(self, body: Json) -> ModelFault | None:
        return None if self.spares and self.spares(body) else self.fault

    def defect(self, arguments: Namespace, body: Json) -> Defect:
        for setting, defect in self.defects.items():
            name, _, value = setting.partition("=")
            if str(getattr(arguments, name)) == value and defect.only_for in json.dumps(body):
                return defect
        return Defect()

    def dictated(self, body: Json) -> str | None:
        """The text that must be given in place of the model's own, if any."""
        if self.fault_for(body) == "nonsense":
            return 'the the {"<unused42> ]] 的的的 of of of of'
        if self.script:
            return self.script.pop(0)
        return self.answer(body) if callable(self.answer) else self.answer
