"""Pictures drawn four inches wide, so that their text can be read on a phone without zooming."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize, to_hex
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from bench.runs import RELIABLE, BenchRun, Cell
from bench.wording import percent, rate, requests, tokens
from core.messages import Attachment
from core.plotting import COLOURS, FAINT, INK, PALE, WIDTH_IN, drawing, png
from core.units import latency, token_price

ROW_IN = 0.36
COLUMNS_ACROSS = 6
MARKERS = "osD^vP"


@dataclass(frozen=True)
class Measure:
    name: str
    title: str
    value: Callable[[Cell], float | None]
    text: Callable[[float | None], str]


THROUGHPUT = Measure("throughput", "Output tokens per second", lambda c: c.output_throughput, rate)
TTFT = Measure("ttft", "p99 time to first token", lambda c: c.p99_ttft_ms, latency)
SUCCESS = Measure("success", "Requests that succeeded", lambda c: c.success_rate, percent)
COST = Measure(
    "cost", "USD per million tokens", lambda c: c.usd_per_million_output_tokens, token_price
)
TPOT = Measure("tpot", "Time per output token", lambda c: c.mean_tpot_ms, latency)


def heatmaps(run: BenchRun) -> list[Attachment]:
    highest = max((cell.output_throughput or 0 for cell in run.cells), default=0)
    shadings: dict[Measure, tuple[str, Callable[[float], Any]]] = {
        THROUGHPUT: ("Blues", Normalize(0, highest or 1)),
        # Fixed scales, so that a colour means the same in every run.
        TTFT: ("YlOrRd", LogNorm(100, 30_000, clip=True)),
        SUCCESS: ("RdYlGn", _success_shade),
    }
    with drawing:
        return [
            Attachment(
                f"{run.run}-{measure.name}.png",
                f"{measure.title}: {run.label}",
                _heatmap(run, measure, *shading),
            )
            for measure, shading in shadings.items()
        ]


def rate_plot(run: BenchRun) -> Attachment:
    contexts = [context for context in run.contexts if run.at_context(context)]
    labels = [f"{tokens(context)} tokens" for context in contexts]
    curves = [run.at_context(context) for context in contexts]
    limits = {TTFT: run.objective_ttft_ms, TPOT: run.objective_tpot_ms}
    picture = _curves(_shortened(run.label, 32), labels, curves, (TTFT, TPOT, COST), True, limits)
    return Attachment(f"{run.run}-rates.png", f"Latency and cost by rate: {run.label}", picture)


def comparison_plot(
    context: int, runs: Sequence[BenchRun], curves: Sequence[Sequence[Cell]]
) -> Attachment:
    title = f"Prompts of {tokens(context)} tokens"
    labels = [_shortened(run.label, 44) for run in runs]
    by_rate = all(run.is_paced for run in runs)
    measures = (TTFT, TPOT, COST) if by_rate else (THROUGHPUT, TTFT, COST)
    picture = _curves(title, labels, curves, measures, by_rate, {})
    return Attachment("comparison.png", title, picture)


def _curves(
    title: str,
    labels: Sequence[str],
    curves: Sequence[Sequence[Cell]],
    wanted: Sequence[Measure],
    by_rate: bool,
    limits: Mapping[Measure, float | None],
) -> bytes:
    measures = [m for m in wanted if any(m.value(c) for curve in curves for c in curve)]
    measures = measures or [SUCCESS]
    with drawing:
        height = 0.7 + 0.22 * len(labels) + 1.6 * len(measures)
        figure = Figure(figsize=(WIDTH_IN, height), layout="constrained")
        panels = figure.subplots(len(measures), sharex=True, squeeze=False)[:, 0]
        for axes, measure in zip(panels, measures, strict=True):
            _lines(axes, measure, curves, by_rate, limits.get(measure))
        panels[-1].set_xlabel("Requests a second" if by_rate else "Concurrent users", color=FAINT)
        names = [*labels, "Objective"][: len(panels[0].lines)]
        legend = figure.legend(panels[0].lines, names, loc="outside lower left", frameon=False)
        for text in legend.texts:
            text.set_parse_math(False)
        figure.suptitle(title, fontsize=13, weight="bold", color=INK, parse_math=False)
        return png(figure)


def _success_shade(share: float) -> float:
    return 0.85 if share >= RELIABLE else 0.45 * share


def _heatmap(
    run: BenchRun, measure: Measure, colours: str, shade: Callable[[float], float]
) -> bytes:
    contexts, users = run.contexts, run.concurrencies
    across = min(len(contexts), COLUMNS_ACROSS)
    bands = [contexts[start : start + across] for start in range(0, len(contexts), across)]
    cells = {(cell.context, cell.concurrency): cell for cell in run.cells}
    doubted = any(_is_doubted(cell) for cell in run.measured)
    height = 0.6 + 0.25 * doubted + len(bands) * (0.55 + ROW_IN * max(len(users), 2))
    figure = Figure(figsize=(WIDTH_IN, height), layout="constrained")
    panels = figure.subplots(len(bands), squeeze=False)[:, 0]
    size = 12 if across <= 4 else 10 if across == 5 else 9
    for axes, band in zip(panels, bands, strict=True):
        for x, context in enumerate(band):
            for y, concurrency in enumerate(users):
                cell = cells.get((context, concurrency))
                value = measure.value(cell) if cell else None
                fill, ink = PALE, FAINT
                text = "skipped" if cell and cell.skipped else measure.text(value)
                if cell and value is not None:
                    fill, ink = _fill_and_ink(colours, float(shade(value)))
                    text += "*" * _is_doubted(cell)
                axes.add_patch(Rectangle((x - 0.5, y - 0.5), 1, 1, fc=fill, ec="white", lw=2))
                fontsize = size - 1.5 * (value is None)
                axes.text(x, y, text, ha="center", va="center", color=ink, fontsize=fontsize)
        axes.set(xlim=(-0.5, across - 0.5), ylim=(len(users) - 0.5, -0.5))
        axes.set_xticks(range(len(band)), map(tokens, band))
        axes.set_yticks(range(len(users)), (f"{count:,}" for count in users))
        axes.set_xlabel("Prompt tokens", color=FAINT)
        axes.set_ylabel("Users", color=FAINT)
        axes.tick_params(length=0, labelsize=min(size, 11))
        axes.spines[:].set_visible(False)
    figure.suptitle(measure.title, fontsize=13, weight="bold", color=INK)
    panels[0].set_title(_shortened(run.label, 40), fontsize=10, color=FAINT, parse_math=False)
    if doubted:
        figure.supxlabel("* client-limited, or fewer requests than users", size=9, color=FAINT)
    return png(figure)


def _is_doubted(cell: Cell) -> bool:
    return cell.client_limited or not cell.reached_concurrency


def _fill_and_ink(colours: str, shade: float) -> tuple[str, str]:
    red, green, blue, _ = colormaps[colours](shade)
    is_dark = 0.299 * red + 0.587 * green + 0.114 * blue < 0.55
    return to_hex((red, green, blue)), "white" if is_dark else INK


def _lines(
    axes: Axes,
    measure: Measure,
    curves: Sequence[Sequence[Cell]],
    by_rate: bool,
    limit: float | None,
) -> None:
    def across(cell: Cell) -> float:
        return cell.level if by_rate else cell.concurrency

    for curve, colour, marker in zip(curves, cycle(COLOURS), cycle(MARKERS)):
        shown = sorted((cell for cell in curve if measure.value(cell)), key=across)
        values = [measure.value(cell) or 0 for cell in shown]
        axes.plot(list(map(across, shown)), values, color=colour, marker=marker, ms=5, lw=2)
    if limit:
        axes.axhline(limit, color=FAINT, linestyle="--", linewidth=1)
    levels = sorted({across(cell) for curve in curves for cell in curve})
    ticks = levels[:1]
    for level in levels:  # A search crowds its rates together.
        if level > ticks[-1] * (levels[-1] / levels[0]) ** (1 / 7):
            ticks.append(level)
    axes.set_xscale("log")
    axes.set_xticks(ticks, map(requests, ticks))
    low, high = axes.dataLim.intervaly
    if measure is not THROUGHPUT and high > 10 * low > 0:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1,) if high > 100 * low else (1, 3)))
    else:
        axes.set_ylim(bottom=0)
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(FuncFormatter(lambda y, _: measure.text(y) if y else "0"))
    axes.set_title(measure.title, loc="left", fontsize=11, color=INK)
    axes.grid(color=PALE)
    axes.spines[["top", "right"]].set_visible(False)


def _shortened(label: str, width: int) -> str:
    """Shortens from the middle, since the end says which run it is and whether it is simulated."""
    return label if len(label) <= width else f"{label[: width - 22]}…{label[-21:]}"
