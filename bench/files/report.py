"""A run as a Markdown report."""

from bench import wording
from bench.runs import OUR_METHOD, BenchRun, Cell
from bench.verdict import WORKLOADS, Verdict
from bench.wording import UNKNOWN, percent, rate, tokens
from core.files import markdown_table, markdown_text
from core.units import latency, token_price

LATENCIES = {"ttft": "TTFT", "tpot": "TPOT", "itl": "Inter-token", "e2el": "End to end"}
STATISTICS = ("mean", "p50", "p90", "p99")
USERS = "Each user sends its next request as the last one ends."
PACED = "Requests begin at Poisson times, and each is timed from when it was due."
MADE_UP = "Prompts never repeat."
OWN = "The prompts are the team's own, and Context is their mean length."
METHOD = (
    "Warm-up is not counted. Definitions follow `vllm bench serve`. Latencies cover the requests"
    " that succeeded, and tokens are the server's own counts. A cell is one sample."
)


def markdown(run: BenchRun, verdict: Verdict) -> str:
    points = [*wording.findings(run, verdict), *wording.caveats(run)]
    level = "Asked req/s" if run.is_paced else "Users"
    method = f"{PACED if run.is_paced else USERS} {OWN if run.prompts_id else MADE_UP} {METHOD}"
    sections = [
        f"# {markdown_text(wording.headline(run, verdict))}",
        "These figures come from a simulated engine, not from hardware." * run.simulated,
        "\n".join(f"- {markdown_text(point)}" for point in points),
        "## Workloads",
        markdown_table(
            ["Workload", "Objective", "Carries"],
            (
                [
                    f"{work.name}, {tokens(work.context)} tokens",
                    f"p99 TTFT {latency(work.p99_ttft_ms)}, TPOT {latency(work.mean_tpot_ms)}",
                    wording.fit(fit),
                ]
                for work, fit in zip(WORKLOADS, verdict.workloads, strict=True)
            ),
        ),
        "## Throughput and cost",
        markdown_table(
            [
                *("Context", level, "Completed", "Failed", "Success", "Req/s", "Goodput req/s"),
                *("Output tok/s", "Total tok/s", "USD per million", "Note"),
            ],
            map(_throughput_row, run.cells),
        ),
        "## Latency",
        "Each entry is mean / p50 / p90 / p99, in milliseconds.",
        markdown_table(["Context", level, *LATENCIES.values()], map(_latency_row, run.measured)),
        "## Settings",
        markdown_table(
            ["Setting", "Value"],
            (
                [name.replace("_", " "), str(value)]
                for name, value in run.model_dump(mode="json", exclude={"cells", "spec"}).items()
                if value is not None
            ),
        ),
        method * (run.method == OUR_METHOD),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def _throughput_row(cell: Cell) -> list[str]:
    notes = [f"{count:,} {kind}" for kind, count in cell.errors.items()]
    notes += [f"skipped: {cell.skipped}"] * bool(cell.skipped)
    notes += ["client-limited"] * cell.client_limited + ["crashed"] * cell.crashed
    notes += ["the queue kept growing"] * cell.fell_behind
    if cell.offered_rate is not None:
        notes.append(f"offered {cell.offered_rate:,.2f} req/s")
    rates = (cell.request_throughput, cell.request_goodput)
    return [
        *(f"{count:,}" for count in (cell.context, cell.level, cell.completed, cell.failed)),
        percent(cell.success_rate),
        *(_decimal(value, 2) for value in rates),
        rate(cell.output_throughput),
        rate(cell.total_throughput),
        token_price(cell.usd_per_million_output_tokens),
        ", ".join(notes),
    ]


def _latency_row(cell: Cell) -> list[str]:
    figures = cell.model_dump()
    spreads = (
        " / ".join(_decimal(figures[f"{statistic}_{name}_ms"], 1) for statistic in STATISTICS)
        for name in LATENCIES
    )
    return [f"{cell.context:,}", f"{cell.level:,}", *spreads]


def _decimal(value: float | None, places: int) -> str:
    return UNKNOWN if value is None else f"{value:,.{places}f}"
