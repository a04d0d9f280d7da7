"""Sets runs side by side, says what differs, and says where their methods make that unfair."""

from collections.abc import Callable, Mapping, Sequence

from pydantic import Field

from bench import wording
from bench.answers.store import BackendScore, StoredScore
from bench.differences import (
    Figure,
    best_answers,
    clear_best,
    clear_of_others,
    differing_settings,
    scores_for,
)
from bench.runs import OUR_METHOD, USUAL_CONTEXT, BenchRun, Cell
from bench.search import HighestRate, Limits, Trials
from bench.summary import RunSummary
from bench.wording import load, rate, tokens
from core.errors import Problem, UsageError
from core.messages import Attachment, Bullets, Facts, Message, Note, Paragraph, Part, Table, Tone
from core.results import Result
from core.units import counted, latency, token_price

MOST_RUNS = 6
# Some tools count the chat template on top of the asked length.
SAME_CONTEXT, SAME_OWN_CONTEXT = 0.12, 0.5
MOST_ROWS = 60


class Comparison(Result):
    context: int
    warnings: list[str]
    runs: list[RunSummary]
    # These two have an entry for each run, which is None where it is unknown.
    differences: dict[str, list[str | None]]
    scores: list[BackendScore | None]
    # The load that they are judged at. None if they carried none in common.
    judged_at: str | None = None
    # Each is None when the best are within the noise of each other.
    fastest: str | None = None
    cheapest: str | None = None
    best_answers: str | None = None
    were_asked_alike: bool = False
    plot: Attachment | None = Field(None, exclude=True)

    def draw(self) -> None:
        from bench.plots import comparison_plot

        curves = [_curve(run, self.context) for run in self.runs]
        self.plot = comparison_plot(self.context, self.runs, curves)

    def to_message(self) -> Message:
        parts: list[Part] = []
        if self.warnings:
            parts.append(Bullets([f"⚠️ {warning}" for warning in self.warnings], marker="none"))
        parts += [*self._differences(), *self._overview(), self._table()]
        parts += [Note(f"{run.label}: {wording.settings(run)}") for run in self.runs]
        tone = Tone.WARNING if self.warnings else Tone.PLAIN
        return Message(self._headline(), parts, tone, [self.plot] if self.plot else [])

    @property
    def _by_rate(self) -> bool:
        return all(run.is_paced for run in self.runs)

    def _names(self) -> Sequence[str]:
        backends = [run.backend for run in self.runs]
        return backends if len(set(backends)) == len(backends) else [run.run for run in self.runs]

    def _curves(self) -> dict[str, dict[float, list[Cell]]]:
        """Each run's cells, by their load."""
        curves: dict[str, dict[float, list[Cell]]] = {name: {} for name in self._names()}
        for run, curve in zip(self.runs, curves.values(), strict=True):
            for cell in _curve(run, self.context):
                curve.setdefault(cell.level if self._by_rate else cell.concurrency, []).append(cell)
        return curves

    def _searches(self) -> dict[str, HighestRate]:
        """Of the runs that searched, if all did so for one objective."""
        limits = {Limits.of(run) for run in self.runs}
        if len(limits) > 1 or not self.runs[0].objective_ttft_ms:
            return {}
        return {
            name: Trials(_curve(run, self.context), Limits.of(run)).result(self.context)
            for name, run in zip(self._names(), self.runs, strict=True)
        }

    def judge(self) -> None:
        if searches := self._searches():
            self._judge_searches(searches)
        else:
            self._judge_shared_load()
        if self.were_asked_alike:
            named = zip(self._names(), self.scores, strict=True)
            self.best_answers = best_answers({name: score for name, score in named if score})

    def _judge_shared_load(self) -> None:
        """At the most that every run carried."""
        curves = self._curves()
        carried = [
            {level for level, cells in curve.items() if all(c.shows_throughput for c in cells)}
            for curve in curves.values()
        ]
        if not (shared := set.intersection(*carried)):
            return
        level = max(shared)

        def figures(read: Callable[[Cell], float | None]) -> dict[str, Figure]:
            return {name: Figure.of(curve[level], read) for name, curve in curves.items()}

        if self._by_rate:  # Then they all put out the same tokens, and only the wait differs.
            words = wording.pace(level)
            self.fastest = clear_best(figures(lambda c: c.mean_latency_ms), highest=False)
        else:
            words = counted(int(level), "user")
            self.fastest = clear_best(figures(lambda c: c.output_throughput), highest=True)
        self.judged_at = f"{words} × {tokens(self.context)} tokens"
        costs = figures(lambda cell: cell.usd_per_million_output_tokens)
        self.cheapest = clear_best(costs, highest=False)

    def _judge_searches(self, searches: Mapping[str, HighestRate]) -> None:
        """One is ahead only if its range is clear of the others'."""
        if not any(found.request_rate for found in searches.values()):
            return
        goal = wording.objective(Limits.of(self.runs[0]))
        self.judged_at = f"{goal} with {tokens(self.context)}-token prompts"
        self.fastest = clear_of_others(searches, dict.fromkeys(searches, 1))
        prices = [
            run.usd_per_hour and run.usd_per_hour * (run.max_instances or 1) for run in self.runs
        ]
        if all(prices):
            self.cheapest = clear_of_others(
                searches, dict(zip(searches, filter(None, prices), strict=True))
            )

    def _headline(self) -> str:
        simulated = " (simulated)" * any(run.simulated for run in self.runs)
        if self.judged_at is None:
            context = tokens(self.context)
            return f"These runs carried no load in common at {context} tokens{simulated}"
        among = " among the fastest" * (len(self.runs) > 2)
        tie = f"there is no difference in speed{among} beyond the noise"
        claims = [f"{self.fastest} is fastest" if self.fastest else tie]
        if self.cheapest:
            subject = "" if self.cheapest == self.fastest else f"{self.cheapest} is "
            claims.append(f"{subject}cheapest per token")
        return f"At {self.judged_at}, {' and '.join(claims)}{simulated}"

    def _differences(self) -> list[Part]:
        if not self.differences:
            return [Paragraph("No setting is known to differ.")]
        lines = [
            f"{setting}: "
            + ", ".join(
                f"{name} {value}"
                for name, value in zip(self._names(), values, strict=True)
                if value
            )
            for setting, values in self.differences.items()
        ]
        return [Paragraph("Settings that differ:"), Bullets(lines)]

    def _overview(self) -> list[Part]:
        searches = self._searches()
        lines = {}
        for name, score in zip(self._names(), self.scores, strict=True):
            facts = [f"carries {wording.rate_range(searches[name])}"] if searches else []
            if any(self.scores):
                facts.append(f"eval {score.in_words()}" if score else "no eval of these settings")
            lines[name] = ", ".join(facts)
        parts: list[Part] = [Facts(lines)] if all(lines.values()) else []
        if self.were_asked_alike:
            tie = "The eval scores show no difference beyond the noise."
            best = self.best_answers
            parts.append(Paragraph(f"{best} answers best." if best else tie))
        return parts

    def _table(self) -> Table:
        curves = self._curves()
        for name, found in self._searches().items():  # The rates on the way there say little.
            curves[name] = {k: v for k, v in curves[name].items() if k == found.request_rate}
        rows = [
            [
                wording.requests(level),
                name,
                rate(cell.output_throughput),
                latency(cell.p99_ttft_ms),
                token_price(cell.usd_per_million_output_tokens),
            ]
            for level in sorted(set().union(*curves.values()))
            for name, curve in curves.items()
            if level in curve and (cell := max(curve[level], key=lambda c: c.p99_ttft_ms or 0))
        ]
        header = ["Req/s" if self._by_rate else "Users", "Run", "Tok/s", "p99 TTFT", "$/M"]
        return Table(header, rows[-MOST_ROWS:])


def compare(
    runs: Sequence[BenchRun],
    context: int | None = None,
    scores: Mapping[str, Sequence[StoredScore]] = {},
) -> Comparison:
    """`scores` are those of each run's backend, newest first."""
    if not 2 <= len(runs) <= MOST_RUNS:
        raise UsageError(f"Name 2 to {MOST_RUNS} different runs or backends, not {len(runs)}.")
    for run in runs:
        if not run.measured:
            raise Problem(f"{run.label} has no measured cell.")
    measured = sorted({cell.context for run in runs for cell in run.measured})
    if context is None:
        context = max(measured, key=lambda one: _preference(runs, one))
    elif not any(_curve(run, context) for run in runs):
        choices = ", ".join(map(tokens, measured))
        raise UsageError(f"None of them measured {tokens(context)} tokens. They have {choices}.")
    chosen, warnings = scores_for(runs, scores), _warnings(runs, context)
    exams = [stored.exam for stored in chosen if stored]
    if len(set(exams)) > 1:
        warnings.append("The eval scores are on different prompts.")
    result = Comparison(
        context=context,
        warnings=warnings,
        runs=[RunSummary.of(run) for run in runs],
        differences=differing_settings(runs),
        scores=[stored.score if stored else None for stored in chosen],
        were_asked_alike=len(exams) > 1 and len(set(exams)) == 1,
    )
    result.judge()
    return result


def _curve(run: BenchRun, context: int) -> list[Cell]:
    nearest = min((cell.context for cell in run.measured), key=lambda one: abs(one - context))
    # The mean length of the team's prompts varies with how many were sent.
    if abs(nearest - context) > (SAME_OWN_CONTEXT if run.prompts_id else SAME_CONTEXT) * context:
        return []
    return [cell for cell in run.at_context(nearest) if cell.reached_concurrency]


def _preference(runs: Sequence[BenchRun], context: int) -> tuple[int, int]:
    return sum(bool(_curve(run, context)) for run in runs), -abs(context - USUAL_CONTEXT)


def _route(run: BenchRun) -> str:
    return "through the tunnel" if run.tunnelled else "through a proxy" if run.proxied else "direct"


def _warnings(runs: Sequence[BenchRun], context: int) -> list[str]:
    aspects: dict[str, Callable[[BenchRun], object]] = {
        "Only some are real": lambda run: "simulated" if run.simulated else "measured",
        "The tools differ": lambda run: run.method,
        "The routes differ": _route,
        "Output lengths differ": wording.output_length,
        "The loads differ": lambda run: "paced" if run.is_paced else "fixed users",
        "The objectives differ": lambda run: wording.objective(Limits.of(run)) or "none",
        "The prompts differ": lambda run: run.prompts_id or "made up",
    }
    warnings = [
        f"{aspect}: {', '.join(f'{run.run} {of(run)}' for run in runs)}."
        for aspect, of in aspects.items()
        if len({of(run) for run in runs}) > 1
    ]
    if foreign := [run.run for run in runs if run.method != OUR_METHOD]:
        warnings.append(
            f"{', '.join(foreign)} may repeat prompts, which the prefix cache rewards,"
            " and may count a stream that broke as a success."
        )
    curves = {run.run: _curve(run, context) for run in runs}
    if len({curve[0].context for curve in curves.values() if curve}) > 1:
        lengths = (f"{name} {curve[0].context:,}" for name, curve in curves.items() if curve)
        warnings.append(f"Prompt lengths differ a little: {', '.join(lengths)} tokens.")
    requests: dict[float, set[int]] = {}
    for name, curve in curves.items():
        if not curve:
            warnings.append(f"{name} has no cell at {tokens(context)} tokens.")
        if limited := [cell for cell in curve if cell.client_limited]:
            warnings.append(f"In {name} the load generator was the limit at {load(limited[0])}.")
        if failing := [cell for cell in curve if cell.is_failing]:
            warnings.append(f"In {name} requests failed at {load(failing[0])}.")
        for cell in curve:
            requests.setdefault(cell.level, set()).add(cell.requests)
    if any(len(counts) > 1 for counts in requests.values()):
        warnings.append("They sent different numbers of requests per cell, which moves p99.")
    return warnings
