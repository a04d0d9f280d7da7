"""For each model, the measured backend that meets an objective for the least money."""

from collections.abc import Sequence
from dataclasses import replace

from pydantic import BaseModel

from bench import wording
from bench.by_model import MOST_SHOWN, for_each_model, model_key, runs_of_model
from bench.hosting import BreakEven, Hosting, break_evens, hosting_parts, hostings
from bench.runs import BenchRun, Cell
from bench.search import Limits
from bench.verdict import NEARLY
from bench.wording import load, shortfall, tokens
from core.messages import Bullets, Button, Buttons, Message, Note, Paragraph, Part, Span, Tone, code
from core.results import Result
from core.settings import Settings
from core.units import counted, dollars, latency, per_hour, token_price


class Objective(BaseModel):
    context: int
    concurrency: int
    p99_ttft_ms: float | None
    mean_tpot_ms: float | None

    @property
    def limits(self) -> Limits:
        return Limits(self.p99_ttft_ms, self.mean_tpot_ms)


class MeasuredBackend(BaseModel):
    backend: str
    run: str
    model: str
    simulated: bool
    # Of the instances that the cell needs.
    usd_per_hour: float | None
    # The lightest measured cell that is at least as heavy as the objective.
    cell: Cell | None
    # Why it does not meet the objective. None if it does.
    shortfall: str | None


class Recommendation(BaseModel):
    model: str | None = None
    # None if no measured backend meets the objective.
    backend: str | None = None
    run: str | None = None
    simulated: bool
    candidates: list[MeasuredBackend]
    hosting: list[Hosting]
    break_even: list[BreakEven]

    def advice(self, objective: Objective, hours_per_day: float | None) -> Message:
        simulated = " (simulated)" * self.simulated
        best = next((c for c in self.candidates if c.run == self.run), None)
        others = [_other(c) for c in self.candidates[:MOST_SHOWN] if c is not best]
        parts: list[Part] = [Bullets(others)] if others else []
        if best is None or best.cell is None:
            title = f"No measured backend meets {_described(objective)}{simulated}"
            if unmeasured := [c.backend for c in self.candidates if c.cell is None]:
                parts.append(Paragraph(_how_to_measure(unmeasured[0], objective)))
            if not self.candidates:
                parts += [
                    Paragraph("Nothing has been measured yet."),
                    Buttons([Button("Run a benchmark", "bench")]),
                ]
            return Message(title, parts, Tone.WARNING)

        cell, way = best.cell, next((way for way in self.hosting if way.run), None)
        price = (
            f"{way.way}, {dollars(way.usd_per_day)} a day" if way else per_hour(best.usd_per_hour)
        )
        evidence = f"{best.model} at {load(cell)}: p99 TTFT {latency(cell.p99_ttft_ms)}"
        evidence += f", TPOT {latency(cell.mean_tpot_ms)}"
        if (cost := cell.usd_per_million_output_tokens) is not None:
            evidence += f", {token_price(cost)} per million tokens at {per_hour(best.usd_per_hour)}"
        parts.insert(0, Paragraph(f"{evidence}."))
        parts += hosting_parts(self.hosting, self.break_even, hours_per_day)
        claim = "Meets" if best.usd_per_hour is None else "The cheapest measured backend for"
        parts.append(Note(f"{claim} {_described(objective)}."))
        parts.append(Buttons([Button("Show its run", "runs", {"run": best.run})]))
        return Message(f"Use {best.backend}{simulated}: {price}", parts, Tone.GOOD)


class Recommendations(Recommendation, Result):
    """With one model, its answer is at the top too. With several, no backend stands for all."""

    objective: Objective
    hours_per_day: float | None
    models: list[Recommendation]

    def to_message(self) -> Message:
        if len(self.models) < 2:
            return self.advice(self.objective, self.hours_per_day)
        advice = [
            (one.model, one.advice(self.objective, self.hours_per_day)) for one in self.models
        ]
        return for_each_model([(model, _without_buttons(message)) for model, message in advice])


def recommend(
    runs: Sequence[BenchRun],
    objective: Objective,
    hours_per_day: float | None,
    settings: Settings,
    model: str | None = None,
) -> Recommendations:
    """Takes runs newest first."""
    candidates = _weigh(runs_of_model(runs, model) if model else runs, objective)
    by_model: dict[str, list[MeasuredBackend]] = {}
    for candidate in candidates:
        by_model.setdefault(model_key(candidate.model), []).append(candidate)
    by_id, users, answers = {run.run: run for run in runs}, objective.concurrency, []
    for group in by_model.values():
        good = {one.run: one for one in group if not one.shortfall}
        measured = [(by_id[one.run], one.cell) for one in good.values() if one.cell]
        ways = hostings(measured, users, hours_per_day, settings) if hours_per_day else []
        best = good[next((way.run for way in ways if way.run), next(iter(good)))] if good else None
        answers.append(
            Recommendation(
                model=group[0].model,
                backend=best.backend if best else None,
                run=best.run if best else None,
                simulated=best.simulated if best else any(one.simulated for one in group),
                candidates=group,
                hosting=ways,
                break_even=break_evens(ways),
            )
        )
    whole = Recommendation(
        simulated=any(answer.simulated for answer in answers),
        candidates=candidates,
        hosting=[way for answer in answers for way in answer.hosting],
        break_even=[even for answer in answers for even in answer.break_even],
    )
    return Recommendations(
        **dict(answers[0] if len(answers) == 1 else whole),
        objective=objective,
        hours_per_day=hours_per_day,
        models=answers,
    )


def _weigh(runs: Sequence[BenchRun], objective: Objective) -> list[MeasuredBackend]:
    """Judges each set-up by its newest run that reaches the load.

    Those that meet the objective come first, cheapest first.
    """
    by_setup: dict[tuple[object, ...], MeasuredBackend] = {}
    for run in runs:
        setup = (run.backend, run.model, run.hardware, run.simulated)
        candidate, known = _candidate(run, objective), by_setup.get(setup)
        if run.measured and (known is None or (candidate.cell and not known.cell)):
            by_setup[setup] = candidate
    candidates = list(by_setup.values())
    # A simulation must never win over hardware.
    if any(candidate.cell and not candidate.simulated for candidate in candidates):
        candidates = [candidate for candidate in candidates if not candidate.simulated]
    return sorted(candidates, key=_rank)


def _candidate(run: BenchRun, objective: Objective) -> MeasuredBackend:
    heavy_enough = [
        cell
        for cell in run.measured
        if cell.context >= NEARLY * objective.context
        and cell.concurrency >= objective.concurrency
        and cell.reached_concurrency
    ]
    cell = min(heavy_enough, key=lambda c: c.context * c.concurrency, default=None)
    return MeasuredBackend(
        **run.model_dump(include={"backend", "run", "model", "simulated"}),
        usd_per_hour=run.usd_per_hour and run.usd_per_hour * (cell.instances if cell else 1),
        cell=cell,
        shortfall=_shortfall(cell, objective),
    )


def _shortfall(cell: Cell | None, objective: Objective) -> str | None:
    if cell is None:
        return "not measured at this load"
    if cell.meets(*objective.limits):
        return None
    return shortfall(cell, objective.limits)


def _rank(candidate: MeasuredBackend) -> tuple[bool, bool, float, float]:
    price = float("inf") if candidate.usd_per_hour is None else candidate.usd_per_hour
    throughput = (candidate.cell and candidate.cell.output_throughput) or 0
    return candidate.shortfall is not None, candidate.cell is None, price, -throughput


def _without_buttons(message: Message) -> Message:
    return replace(message, parts=[part for part in message.parts if not isinstance(part, Buttons)])


def _described(objective: Objective) -> str:
    words = f"{counted(objective.concurrency, 'user')} × {tokens(objective.context)} tokens"
    limits = wording.objective(objective.limits)
    return f"{words}, {limits}" if limits else words


def _other(candidate: MeasuredBackend) -> str:
    name = f"{candidate.backend} ({candidate.run})"
    return f"{name}: {candidate.shortfall or f'also meets it, {per_hour(candidate.usd_per_hour)}'}"


def _how_to_measure(backend: str, objective: Objective) -> list[str | Span]:
    options = f"--context {objective.context} --concurrency {objective.concurrency}"
    return ["To measure that load: ", code(f"bench {backend} {options}")]
