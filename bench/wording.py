"""A run in sentences and short figures, for the message, the report and the plots."""

from collections import Counter
from math import floor

from bench.runs import OUR_METHOD, BenchRun, Cell
from bench.search import HighestRate, Limits
from bench.verdict import Inversion, Verdict, WorkloadFit
from core.units import counted, latency, per_hour, token_price

UNKNOWN = "–"
LENGTH_TOLERANCE = 0.02
FLATTERING_HIT_RATE = 0.2
KV_POOL = {
    "full": "The KV pool was full, which explains it.",
    "not full": "The KV pool was not seen full, so it does not explain it.",
    "too small by estimate": "By estimate those requests overflow the KV pool.",
    "enough by estimate": "By estimate they fit the KV pool, so it does not explain it.",
    "unknown": "No KV figures, so the cause is unknown.",
}


def tokens(count: int) -> str:
    return f"{count // 1024}K" if count % 1024 == 0 else f"{count:,}"


def rate(per_second: float | None) -> str:
    if per_second is None:
        return UNKNOWN
    return f"{per_second:.1f}" if 0 < per_second < 10 else f"{per_second:,.0f}"


def percent(share: float | None) -> str:
    """Rounds down, so that 100% means every one."""
    return UNKNOWN if share is None else f"{floor(share * 1000 + 1e-9) / 10:g}%"


def requests(per_second: float) -> str:
    return f"{per_second:,.0f}" if per_second >= 100 else f"{per_second:.3g}"


def pace(per_second: float) -> str:
    return f"{requests(per_second)} request{'s' * (per_second != 1)}/s"


def load(cell: Cell) -> str:
    level = pace(cell.request_rate) if cell.request_rate else counted(cell.concurrency, "user")
    return f"{level} × {tokens(cell.context)} tokens"


def objective(limits: Limits) -> str:
    named = zip(("p99 TTFT", "TPOT"), limits, strict=True)
    return ", ".join(f"{name} ≤ {latency(ms)}" for name, ms in named if ms)


def rate_range(found: HighestRate) -> str:
    if found.request_rate is None:
        return "no rate"
    if found.missed_at is None:
        return f"{pace(found.request_rate)} or more"
    return f"{requests(found.request_rate)} to {pace(found.missed_at)}"


def shortfall(cell: Cell, limits: Limits) -> str:
    """Why a cell does not meet an objective."""
    if cell.crashed:
        fault = "crashed"
    elif cell.is_failing:
        fault = f"{percent(cell.success_rate)} succeeded"
    elif cell.was_not_offered:
        return f"the load generator could not offer {load(cell)}"
    elif cell.fell_behind:
        fault = "a growing queue"
    elif not cell.meets(limits.p99_ttft_ms, None):
        fault = f"p99 TTFT {latency(cell.p99_ttft_ms)}"
    else:
        fault = f"TPOT {latency(cell.mean_tpot_ms)}"
    return f"{fault} at {load(cell)}" + ", client-limited" * cell.client_limited


def headline(run: BenchRun, verdict: Verdict) -> str:
    """What went wrong comes before how fast it was."""
    if not run.measured:
        return f"{run.name}: no cell was measured"
    failed = f"{sum(c.failed for c in run.cells):,} of {sum(c.requests for c in run.cells):,}"
    if crash := next((cell for cell in run.cells if cell.crashed), None):
        return f"{run.name} crashed or went down at {load(crash)}: {failed} requests failed"
    if verdict.highest_rates:
        return _searched(run, verdict.highest_rates[0])
    speed = ""
    if run.is_paced:
        speed = _carried(run)
    elif peak := verdict.peak:
        verb = "reaches" if peak.may_be_higher else "peaks at"
        cost = peak.usd_per_million_output_tokens
        price = "" if cost is None else f", {token_price(cost)} per million tokens"
        speed = f"{verb} {rate(peak.output_throughput)} tok/s{price}"
    if failing := next((cell for cell in run.cells if cell.is_failing), None):
        rest = speed and f". Short of that it {speed}"
        return f"{run.name}: {failed} requests failed, first at {load(failing)}{rest}"
    return f"{run.name} {speed}" if speed else f"{run.name}: measured, but no cell shows a peak"


def _searched(run: BenchRun, found: HighestRate) -> str:
    goal = f"{objective(Limits.of(run))} with {tokens(found.context)}-token prompts"
    if found.limited_by == "client":
        met = f"meets {goal} at {rate_range(found)}" if found.request_rate else "was not judged"
        return f"{run.name} {met}: the load generator was the limit, not the server"
    relay = "the tunnel" if run.tunnelled else "a proxy" if run.proxied else None
    doubt = f", through {relay}, which may have been the limit" if relay else ""
    if found.request_rate is None:
        return f"{run.name} met {goal} at no rate that was tried{doubt}"
    return f"{run.name} carries {rate_range(found)} at {goal}{doubt}"


def _carried(run: BenchRun) -> str:
    """The rest of a sentence about the backend, for a run at chosen rates."""
    top = max(run.measured, key=lambda cell: cell.level)
    best = max((c for c in run.measured if c.carried), key=lambda c: c.level, default=None)
    facts = [f"served {load(best)} at p99 TTFT {latency(best.p99_ttft_ms)}"] if best else []
    if top.was_not_offered:
        facts.append(f"was not tried at {pace(top.level)}, which the load generator cannot offer")
    elif top.fell_behind and top.client_limited:
        facts.append(f"was not judged at {pace(top.level)}, where the load generator was the limit")
    elif top.fell_behind:
        facts.append(f"fell behind at {load(top)}")
    return ", and ".join(facts)


def _evidence(run: BenchRun, found: HighestRate) -> str:
    limits, cells = Limits.of(run), run.at_context(found.context)
    lines = [f"At {tokens(found.context)} tokens: {rate_range(found)}"] * (len(run.contexts) > 1)
    if good := [cell for cell in cells if cell.level == found.request_rate]:
        times = sorted(cell.p99_ttft_ms or 0 for cell in good)
        spread = " to ".join(dict.fromkeys(map(latency, (times[0], times[-1]))))
        line = f"{pace(good[0].level)} met it {len(good)} of {len(good)} times"
        line += f", with p99 TTFT {spread}"
        if (cost := good[0].usd_per_million_output_tokens) is not None:
            line += f", at {token_price(cost)} per million tokens"
        lines.append(line)
    above = found.missed_at or found.request_rate or 0
    if miss := next((c for c in cells if c.level >= above and not c.meets(*limits)), None):
        lines.append(f"Missed: {shortfall(miss, limits)}")
    return " ".join(f"{line}." for line in lines)


def prefix_cache(run: BenchRun) -> str:
    cells = [cell for cell in run.measured if cell.prefix_hit_rate is not None and cell.completed]
    if not cells:
        return "The server does not say how much its prefix cache helped."
    served = sum((cell.prefix_hit_rate or 0) * cell.completed for cell in cells)
    share = served / sum(cell.completed for cell in cells)
    return f"The prefix cache served {share:.0%} of the prompt tokens, which needed no prefill."


def findings(run: BenchRun, verdict: Verdict) -> list[str]:
    lines = [prefix_cache(run)] if run.prompts_id and run.measured else []
    if run.is_paced:
        return lines + [_evidence(run, found) for found in verdict.highest_rates]
    if peak := verdict.peak:
        where = load(Cell(context=peak.context, concurrency=peak.concurrency))
        lines.append(f"Best at {where}." + " More users may give more." * peak.may_be_higher)
    if verdict.knees:
        knees = (f"{counted(k.concurrency, 'user')} at {tokens(k.context)}" for k in verdict.knees)
        lines.append(f"Knee, past which users mostly wait: {', '.join(knees)}.")
    return lines + [_inversion(inversion) for inversion in verdict.inversions]


def fit(found: WorkloadFit) -> str:
    if found.context is None:
        return "not measured"
    if found.concurrency is None:
        return f"objective missed at {tokens(found.context)}"
    users = counted(found.concurrency, "user") + " or more" * found.most_tried
    return f"{users} at {tokens(found.context)}, p99 TTFT {latency(found.p99_ttft_ms)}"


def caveats(run: BenchRun) -> list[str]:
    """Everything that should make a reader trust a figure less."""
    lines = _failures(run)
    for reason, count in Counter(cell.skipped for cell in run.cells if cell.skipped).items():
        lines.append(f"{counted(count, 'cell')} skipped: {reason}.")
    if run.tunnelled:
        lines.append("Measured through the tunnel, which adds latency and may limit throughput.")
    if run.proxied:
        lines.append("Measured through a proxy, which adds latency and may limit throughput.")
    if (run.max_instances or 1) > 1:
        most = max((cell.instances for cell in run.measured), default=1)
        lines.append(f"Costs count the instances that each load needs: up to {most:,}.")
    cells = run.measured
    if run.is_paced and run.method != OUR_METHOD:
        lines.append("Another tool paced it, so the rate that was really offered is unknown.")
    if short := [cell for cell in cells if cell.was_not_offered]:
        lines.append(
            f"The load generator could not offer {pace(short[0].level)}: it reached"
            f" {requests(short[0].offered_rate or 0)}. That is its own limit, not the server's."
        )
    made_up = [] if run.prompts_id else cells
    doubts = {
        "The load generator was the limit, so the server may do better": [
            cell for cell in cells if cell.client_limited and not cell.was_not_offered
        ],
        "The queue kept growing, so a longer cell would be slower still": [
            c for c in cells if c.fell_behind and not (c.client_limited or run.objective_ttft_ms)
        ],
        "Fewer requests than users, so left out of the verdict": [
            cell for cell in cells if not cell.reached_concurrency
        ],
        "The server gave no token counts": [
            cell for cell in cells if cell.completed and cell.output_throughput is None
        ],
        "Prompts were over 2% off the asked length": [
            cell for cell in made_up if _is_off(cell.mean_prompt_tokens, cell.context)
        ],
        "The output length was not fixed, since the server refuses ignore_eos": [
            cell for cell in cells if not cell.length_fixed
        ],
        "Answers were not of the asked length": [
            cell for cell in cells if _is_off(cell.mean_output_tokens, run.output_tokens)
        ],
        "The prefix cache served over a fifth of the prompt tokens": [
            cell for cell in made_up if (cell.prefix_hit_rate or 0) > FLATTERING_HIT_RATE
        ],
        "It refuses cache_salt too, so prompts that were sent before may flatter it": [
            cell for cell in cells if run.prompts_id and not cell.length_fixed
        ],
    }
    return lines + [f"{doubt}: {_where(found)}." for doubt, found in doubts.items() if found]


def settings(run: BenchRun) -> str:
    price = per_hour(run.usd_per_hour) + " an instance" * ((run.max_instances or 1) > 1)
    words = [run.model, run.hardware, run.provisioning, price, f"{output_length(run)} out"]
    own = run.prompt_count and counted(run.prompt_count, "own prompt")
    return " · ".join(filter(None, [*words, own or None]))


def output_length(run: BenchRun) -> str:
    is_fixed = all(cell.length_fixed for cell in run.cells)
    return "up to " * (not is_fixed) + f"{run.output_tokens:,} tokens"


def _inversion(found: Inversion) -> str:
    return (
        f"At {tokens(found.context)}, throughput falls {found.fall:.0%} from"
        f" {found.best_concurrency:,} to {found.concurrency:,} users. {KV_POOL[found.kv_pool]}"
    )


def _failures(run: BenchRun) -> list[str]:
    failing = [cell for cell in run.cells if cell.failed]
    if not failing:
        return []
    worst = min(failing, key=lambda cell: cell.success_rate or 0)
    errors = sum((Counter(cell.errors) for cell in failing), Counter[str]())
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in errors.most_common())
    line = f"{counted(sum(cell.failed for cell in failing), 'request')} failed"
    line += f" ({kinds})." if kinds else "."
    line += f" Worst: {percent(worst.success_rate)} succeeded at {load(worst)}."
    return [f"{line} First error: {worst.first_error}" if worst.first_error else line]


def _is_off(measured: float | None, asked: int) -> bool:
    return measured is not None and abs(measured - asked) > LENGTH_TOLERANCE * asked


def _where(cells: list[Cell]) -> str:
    more = f" and {counted(len(cells) - 1, 'more cell')}" if len(cells) > 1 else ""
    return load(cells[0]) + more
