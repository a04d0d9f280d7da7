"""What a run says in chat: its progress, its verdict, and the files for its thread."""

import asyncio
from collections.abc import Sequence
from datetime import timedelta

from pydantic import Field

from bench import wording
from bench.files.report import markdown
from bench.files.spreadsheet import write_csv
from bench.runs import OUR_METHOD, BenchRun, Cell
from bench.search import Limits
from bench.sweep import Sweep
from bench.verdict import Verdict, judge
from bench.wording import UNKNOWN, load, percent, rate, tokens
from core.messages import (
    Attachment,
    Bullets,
    Button,
    Buttons,
    Facts,
    Message,
    Note,
    Paragraph,
    Part,
    Span,
    Table,
    Tone,
    code,
    when,
)
from core.operations.ledger import cancel_button
from core.origin import Origin
from core.results import Result
from core.units import counted, dollars, latency, rough_duration, token_price

MOST_TABLE_ROWS = 24
MOST_FINDINGS = 4
BAR = 10


class RunSummary(BenchRun, Result):
    verdict: Verdict
    caveats: list[str]
    attachments: Sequence[Attachment] = Field((), exclude=True)

    @classmethod
    def of(cls, run: BenchRun) -> "RunSummary":
        return cls(**dict(run) | {"verdict": judge(run), "caveats": wording.caveats(run)})

    @classmethod
    async def with_files(cls, run: BenchRun, origin: Origin) -> "RunSummary":
        summary = cls.of(run)
        if run.measured and wants_files(origin):
            summary.attachments = await asyncio.to_thread(_files, run)
        return summary

    def to_message(self) -> Message:
        parts: list[Part] = []
        if self.state in ("running", "cancelled", "failed"):
            parts.append(
                Paragraph(f"Incomplete: {self.state} after {counted(len(self.cells), 'cell')}.")
            )
        if findings := wording.findings(self, self.verdict):
            parts.append(Bullets(findings[:MOST_FINDINGS]))
        fits = {f.workload: wording.fit(f) for f in self.verdict.workloads if f.context}
        if fits and not self.is_paced:
            parts.append(Facts(fits))
        if 0 < len(self.measured) <= MOST_TABLE_ROWS:
            parts.append(_paced_table(self) if self.is_paced else _table(self.measured))
        if self.caveats:
            parts.append(Bullets([f"⚠️ {caveat}" for caveat in self.caveats], marker="none"))
        parts.append(Note([f"{wording.settings(self)} · run ", code(self.run)]))
        is_clean = bool(self.verdict.peak) and not any(
            cell.failed or cell.was_not_offered or cell.fell_behind for cell in self.cells
        )
        if found := self.verdict.highest_rates:  # A search overloads the server on purpose.
            is_clean = all(one.request_rate and one.limited_by != "client" for one in found)
        tone = Tone.GOOD if is_clean and self.state in ("finished", "imported") else Tone.WARNING
        if any(cell.crashed for cell in self.cells):
            tone = Tone.BAD
        return Message(wording.headline(self, self.verdict), parts, tone, self.attachments)


class RunList(Result):
    runs: list[RunSummary]

    def to_message(self) -> Message:
        if not self.runs:
            return Message("No benchmark has run yet.", [Buttons([Button("Run one", "bench")])])
        buttons = [Button("Show the newest", "runs", {"run": self.runs[0].run})]
        if len(newest := [run.run for run in self.runs if run.measured][:2]) == 2:
            buttons.append(Button("Compare the newest two", "compare", {"runs": newest}))
        parts: list[Part] = []
        for run in self.runs:
            parts.append(Paragraph([code(run.run), f" {wording.headline(run, run.verdict)}"]))
            parts.append(Note(_settings(run)))
        return Message(
            f"{counted(len(self.runs), 'run')}, newest first", [*parts, Buttons(buttons)]
        )


def _settings(run: BenchRun) -> list[str | Span]:
    level = f"users {', '.join(map(str, run.concurrencies)) or UNKNOWN}"
    if run.is_paced:
        level = f"up to {wording.pace(max(cell.level for cell in run.cells))}"
    contexts = ", ".join(map(tokens, run.contexts)) or UNKNOWN
    words = [wording.settings(run), f"context {contexts}", level]
    words += [run.method] * (run.method != OUR_METHOD) + [run.state] * (run.state != "finished")
    line = " · ".join(words)
    return [f"{line} · ", when(run.started_at)] if run.started_at else [line]


def _table(cells: Sequence[Cell]) -> Table:
    columns = {
        "Tokens": [tokens(cell.context) for cell in cells],
        "Users": [f"{cell.concurrency:,}" + "*" * cell.client_limited for cell in cells],
        "Tok/s": [rate(cell.output_throughput) for cell in cells],
        "p99 TTFT": [latency(cell.p99_ttft_ms) for cell in cells],
    }
    return _of_columns(columns | _last_column(cells))


def _paced_table(run: BenchRun) -> Table:
    cells = [cell for context in run.contexts for cell in run.at_context(context)]
    columns = {"Tokens": [tokens(c.context) for c in cells]} if len(run.contexts) > 1 else {}
    columns |= {
        "Req/s": [wording.requests(c.level) + "*" * c.client_limited for c in cells],
        "p99 TTFT": [latency(cell.p99_ttft_ms) for cell in cells],
        "TPOT": [latency(cell.mean_tpot_ms) for cell in cells],
    }
    if run.objective_ttft_ms:
        columns["Met"] = ["yes" if cell.meets(*Limits.of(run)) else "no" for cell in cells]
    else:
        columns |= _last_column(cells)
    return _of_columns(columns)


def _last_column(cells: Sequence[Cell]) -> dict[str, list[str]]:
    """A phone has room for one more."""
    if any(cell.failed for cell in cells):
        return {"OK": [percent(cell.success_rate) for cell in cells]}
    costs = [token_price(cell.usd_per_million_output_tokens) for cell in cells]
    return {} if set(costs) == {UNKNOWN} else {"$/M": costs}


def _of_columns(columns: dict[str, list[str]]) -> Table:
    return Table(list(columns), [list(row) for row in zip(*columns.values(), strict=True)])


def estimate(seconds: float, usd_per_hour: float | None) -> str:
    time = f"about {rough_duration(timedelta(seconds=seconds))}"
    if usd_per_hour is None:
        return time
    cost = usd_per_hour * seconds / 3600
    return f"{time} and {'under $0.01' if cost < 0.01 else dollars(cost)}"


def opening(backend: str, sweep: Sweep, likely: str, warnings: Sequence[Part]) -> Message:
    cells = "About " * bool(sweep.objective) + counted(len(sweep.cells()), "cell")
    parts = [Paragraph(f"{cells}. Reaching the server…"), *warnings]
    return Message(f"Benchmarking {backend}: {likely}", parts, Tone.WORKING)


def progress(run: BenchRun, sweep: Sweep, seconds: float, doing: tuple[Cell, int, int]) -> Message:
    """`doing` is the cell in hand, with its requests finished and in all."""
    cell, finished, requests = doing
    done, cells = len(run.cells), len(run.cells) + len(sweep.cells(run.cells))
    filled = BAR * done // cells
    about = "about " * bool(sweep.objective)
    lines = [
        f"{'▰' * filled}{'▱' * (BAR - filled)} {done} of {about}{counted(cells, 'cell')}",
        f"Now {load(cell)}: {finished:,} of {counted(requests, 'request')}",
    ]
    parts: list[Part] = [Bullets(lines, marker="none"), Buttons([cancel_button(run.run)])]
    price = run.usd_per_hour and run.usd_per_hour * cell.instances
    title = f"Benchmarking {run.name}: {estimate(seconds, price)} to go"
    return Message(title, parts, Tone.WORKING)


def wants_files(origin: Origin) -> bool:
    """Drawing takes seconds and 60 MB, so it is done only for someone who will see it."""
    return origin.wants_files or bool(origin.address.channel)


def _files(run: BenchRun) -> list[Attachment]:
    from bench.plots import heatmaps, rate_plot

    report = markdown(run, judge(run)).encode()
    return [
        *([rate_plot(run)] if run.is_paced else heatmaps(run)),
        Attachment(f"{run.run}.csv", f"Every figure: {run.label}", write_csv(run)),
        Attachment(f"{run.run}.md", f"Report: {run.label}", report),
    ]
