"""What a log shows of the server's life: whether it started, served, was stopped or died."""

from dataclasses import dataclass
from typing import Literal

from diagnosis.matching import Line

Fate = Literal["died", "hung", "did_not_start"]
Phase = Literal["starting", "serving", "stopping"]
_SIGNS_OF_LIFE = frozenset({"started", "served", "running", "progress", "request"})
_SIGNS_OF_WORK = frozenset({"started", "progress", "generating"})


@dataclass
class FailureSign:
    """What a sign of failure would mean, if the log ended before the server worked again."""

    outlived_by: frozenset[str]
    fate: Fate | None = None

    def clear_if_outlived(self, kinds: frozenset[str]) -> None:
        # An API server goes on answering its health checks over an engine that hangs.
        if kinds & _SIGNS_OF_WORK or (kinds & self.outlived_by and self.fate != "hung"):
            self.fate = None


class Life:
    """Follows the kinds of line that lines.toml defines."""

    def __init__(self) -> None:
        self.phase: Phase | None = None
        # The latest death, which stays on record though the server comes back.
        self.death: Fate | None = None
        self.death_line: Line | None = None
        self.is_dead = False
        # The lines are about one request, whose failure the server outlives.
        self.in_request = False
        # The innermost exception of the latest failure, and of the latest death.
        self.exception: Line | None = None
        self.killer: Line | None = None
        self._exception_is_open = False
        self._ends_process = False
        self._uncaught = False
        # Any error, and giving up or being stuck. A new start takes back only the second, which
        # may have been a helper's: after an error it is a crash loop.
        self._weak = FailureSign(outlived_by=_SIGNS_OF_LIFE)
        self._strong = FailureSign(outlived_by=frozenset({"served", "running", "starting"}))
        self._broke_at: int | None = None

    @property
    def is_up(self) -> bool:
        return self.phase in ("serving", "stopping")

    def presumed_death(self, is_the_end: bool, is_model_server: bool) -> Fate | None:
        """A death that no line announces.

        While more may follow, only an exception that nothing would catch shows one. At the end of
        a model server's log any sign of failure does, unless it worked after that. Another service
        outlives most errors, so it must be seen to give up or to be stuck.
        """
        if self.is_dead:
            return None
        if self._uncaught:
            return self._fate()
        if not is_the_end:
            return None
        return self._strong.fate or (self._weak.fate if is_model_server else None)

    def take(self, kinds: frozenset[str], line: Line) -> None:
        kinds = self._infer_phase(kinds)
        if "started" in kinds:
            self.is_dead = False
        elif "starting" in kinds:
            self.phase, self.in_request = "starting", False
        elif "stopping" in kinds and self.phase != "starting" and not self.is_dead:
            self.phase = "stopping"
        if "stuck" in kinds and "mild" not in kinds:
            self._strong.fate = "hung"
        if self.phase == "stopping" and "started" not in kinds:
            return
        if not self.is_dead:
            self._live(kinds)
            self._note_failure_signs(kinds)
        if "broke" in kinds:
            self._broke_at = line[0]
        elif "closing" in kinds and line[0] - 1 == self._broke_at:
            kinds |= {"ended"}
        if "mild" in kinds and "ended" not in kinds:
            return
        self._ends_process |= "uncaught" in kinds
        if "died" in kinds or "ended" in kinds:
            self._die(kinds, line)
        if "exception" in kinds and "echo" not in kinds:
            self._raise(line)

    def _infer_phase(self, kinds: frozenset[str]) -> frozenset[str]:
        """An excerpt has no start-up lines, so the code that failed must tell the phase."""
        if "stepping" in kinds and self.phase is None:
            self.phase = "serving"
        if "handling" in kinds and self.phase != "starting" and not self._ends_process:
            return kinds | {"request"}
        return kinds

    def _live(self, kinds: frozenset[str]) -> None:
        if kinds & _SIGNS_OF_LIFE:
            self._uncaught = self._ends_process = False
            self._exception_is_open &= "request" in kinds and self.in_request
            self.in_request = "request" in kinds
            if "progress" not in kinds:
                self.phase = "serving"
        if "started" in kinds:
            self.exception = None

    def _note_failure_signs(self, kinds: frozenset[str]) -> None:
        weak, strong = self._weak, self._strong
        weak.clear_if_outlived(kinds)
        strong.clear_if_outlived(kinds)
        is_grave = "mild" not in kinds and not self.in_request
        is_error = kinds & {"exception", "traceback", "frame"} or (
            "error" in kinds and self.phase == "starting"
        )
        if "quit" in kinds and is_grave:
            strong.fate = strong.fate or self._fate()
        if "answered" in kinds:
            weak.fate = None
        elif "exit" in kinds or (is_error and is_grave):
            weak.fate = self._fate()
        elif "stalled" in kinds:
            weak.fate = weak.fate or "hung"

    def forget_death(self) -> None:
        """The process that ended was not the server."""
        self.death = self.death_line = self.killer = None
        self.is_dead = False

    def _die(self, kinds: frozenset[str], line: Line) -> None:
        is_anew = not self.is_dead
        if is_anew:
            # An echo of the death ends the same chain of exceptions; any other line begins anew.
            self._exception_is_open &= not self.in_request or "echo" in kinds
            self.killer = self.exception if self._exception_is_open else None
            self.death, self.death_line = self._fate(), line
        if "unstarted" in kinds and (is_anew or not self.is_up):
            self.death, self.phase = "did_not_start", "starting"
        elif "midservice" in kinds and is_anew:
            self.death, self.phase = "died", "serving"
        self.is_dead, self.in_request = True, False

    def _raise(self, line: Line) -> None:
        """Python prints a chain of exceptions innermost first."""
        if not self._exception_is_open:
            self.exception, self._exception_is_open = line, True
        if self.is_dead:
            self.killer = self.killer or line
        elif not self.in_request:
            self._uncaught |= self._ends_process or self.phase == "starting"

    def _fate(self) -> Fate:
        return "did_not_start" if self.phase == "starting" else "died"
