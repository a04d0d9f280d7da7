"""What a rollout's one message says under its facts: the steps so far, and old beside new."""

from collections.abc import Sequence

from core.messages import Bullets, Note, Part, Table
from core.units import counted
from deploy.lifecycle.job import Job
from deploy.rollout.verdict import Measurement


class RolloutReport:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._steps: list[str] = []
        self._replicas_done = 0
        # The numbers of the old version and the new.
        self.versions = (0, 0)
        self.is_simulated = False
        self.measures: list[Measurement] = []
        self.warnings: list[str] = []

    def note(self, step: str) -> None:
        self._steps.append(step)
        self._job.history[:] = self.parts()

    def note_replicas_done(self, count: int) -> None:
        self._replicas_done = count
        self._job.history[:] = self.parts()

    def add(self, measures: Sequence[Measurement]) -> None:
        self.measures += measures
        self._job.history[:] = self.parts()

    def parts(self, so_far: Sequence[Measurement] = ()) -> list[Part]:
        rows = [
            [
                f"{'✗ ' * measure.is_worse}{measure.name}{', ms' * (measure.unit == 'ms')}",
                *map(measure.shown, (measure.old, measure.new, measure.limit)),
            ]
            for measure in (*self.measures, *so_far)
        ]
        old, new = self.versions
        header = ["Check", f"Old v{old}", f"New v{new}", "Limit"]
        done = [f"{counted(self._replicas_done, 'replica')} done"] if self._replicas_done else []
        lines = [f"✓ {step}" for step in (*self._steps, *done)]
        steps = [Bullets(lines, "none")] if lines else []
        label = [Note("The engines are simulated.")] if self.is_simulated else []
        return [*steps, Table(header, rows), *label] if rows else [*steps]
