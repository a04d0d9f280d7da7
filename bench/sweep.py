"""What to measure: the presets, the limits, which cells to leave out, and how long it may take."""

from collections.abc import Sequence
from math import ceil

from pydantic import BaseModel

from bench import search
from bench.runs import Cell
from bench.search import Limits
from bench.wording import load, pace
from core.units import counted

FAILING = 0.5
MOST_REQUESTS = 1_000_000
# A paced cell must be several answers long, or the server never fills up.
PACED_S, ANSWERS_IN_A_CELL, FEWEST_PACED = 20, 5, 30
# So many of the team's prompts are in every cell, if it has them.
FAIR_SAMPLE = 32

# For a backend that was never measured: between the published L4 and v5e figures.
GUESSED_TPOT_S, GUESSED_TPOT_PER_USER_S = 0.014, 0.0004
GUESSED_PREFILL_TOKENS_PER_S = 10_000
CELL_START_S = 1.5


class Sweep(BaseModel):
    contexts: list[int]
    concurrencies: list[int]
    requests_per_user: int
    fewest_requests: int
    requests: int | None = None
    output_tokens: int = 128
    timeout_s: float = 300
    goodput_ttft_ms: float = 1000
    goodput_tpot_ms: float = 100
    # In place of `concurrencies`. With an objective, the one that the search begins at.
    rates: list[float] = []
    objective: Limits | None = None
    paced_s: float | None = None
    # With the team's own prompts, the one context is a guess until the server has counted them.
    prompts_id: str | None = None
    prompt_count: int | None = None

    def cells(self, done: Sequence[Cell] = ()) -> list[Cell]:
        """Those still to measure, lightest first. Of a search's, only the first is certain."""
        contexts = [done[0].context] if self.prompts_id and done else sorted(set(self.contexts))
        if self.objective:
            return [cell for context in contexts for cell in self._searched(context, done)]
        loads: list[tuple[int, float | None]] = [(1, rate) for rate in sorted(set(self.rates))]
        loads = loads or [(users, None) for users in sorted(set(self.concurrencies))]
        grid = [
            Cell(context=context, concurrency=users, request_rate=rate)
            for context in contexts
            for users, rate in loads
        ]
        return grid[len(done) :]

    def _searched(self, context: int, done: Sequence[Cell]) -> list[Cell]:
        assert self.objective
        tried = [cell for cell in done if cell.context == context]
        rate = search.next_rate(tried, self.objective, self.rates[0])
        if rate is None:
            return []
        repeat = 1 + sum(cell.request_rate == rate for cell in tried)
        cell = Cell(context=context, concurrency=1, request_rate=rate, repeat=repeat)
        return [cell] * max(1, search.USUAL_CELLS - len(tried))

    def heaviest_in_words(self) -> str:
        if self.objective:
            return "requests until it misses the objective"
        most = pace(max(self.rates)) if self.rates else counted(max(self.concurrencies), "user")
        return f"up to {most}"

    def requests_for(self, cell: Cell, done: Sequence[Cell] = ()) -> int:
        if self.requests:
            return self.requests
        if rate := cell.request_rate:
            answers_ms = [c.mean_e2el_ms for c in done if c.context == cell.context]
            answer_s = min(filter(None, answers_ms), default=0) / 1000
            usual_s = max(PACED_S, ANSWERS_IN_A_CELL * answer_s, FEWEST_PACED / rate)
            return min(ceil(rate * (self.paced_s or usual_s)), MOST_REQUESTS)
        sample = min(self.prompt_count or 0, FAIR_SAMPLE)
        return max(self.fewest_requests, self.requests_per_user * cell.concurrency, sample)

    def reason_to_skip(self, cell: Cell, window: int | None, done: Sequence[Cell]) -> str | None:
        # vLLM would not refuse such a request: it would cut the output short, in silence.
        if window and not self.prompts_id and cell.context + self.output_tokens > window:
            return f"beyond the context window of {window:,} tokens"
        for other in done:
            if other.crashed:
                return f"the server went down at {load(other)}"
            lighter = other.context <= cell.context and other.level <= cell.level
            is_failing = other.failed and other.failed >= FAILING * other.requests
            if lighter and is_failing and not self.objective:
                return f"already failing at {load(other)}"
        return None

    def likely_seconds(
        self, window: int | None, done: Sequence[Cell], known: Sequence[Cell]
    ) -> float:
        """The time left after `done`."""
        return sum(self.seconds_for(cell, window, done, known) for cell in self.cells(done))

    def seconds_for(
        self, cell: Cell, window: int | None, done: Sequence[Cell], known: Sequence[Cell]
    ) -> float:
        """A guess, corrected by the `known` cells of this backend."""
        if self.reason_to_skip(cell, window, done):
            return 0
        requests = self.requests_for(cell, done)
        if cell.request_rate:
            return CELL_START_S + requests / cell.level + _guess(cell, 1, self.output_tokens)
        timed = [c for c in known if c.completed and c.duration_s and not c.request_rate]
        guessed = sum(
            _guess(c, c.requests, c.mean_output_tokens or self.output_tokens) for c in timed
        )
        correction = sum(c.duration_s or 0 for c in timed) / guessed if timed else 1.0
        return CELL_START_S + correction * _guess(cell, requests, self.output_tokens)


def _guess(cell: Cell, requests: int, output_tokens: float) -> float:
    users = min(cell.concurrency, requests)
    decode = requests / users * output_tokens * (GUESSED_TPOT_S + GUESSED_TPOT_PER_USER_S * users)
    return decode + requests * cell.context / GUESSED_PREFILL_TOKENS_PER_S


PRESETS = {
    "quick": Sweep(
        contexts=[1024, 4096], concurrencies=[1, 4, 16], requests_per_user=2, fewest_requests=3
    ),
    "reference": Sweep(
        contexts=[128, 1024, 4096, 8192, 15_000],
        concurrencies=[1, 4, 16, 64],
        requests_per_user=4,
        fewest_requests=8,
    ),
    "full": Sweep(
        contexts=[128, 1024, 4096, 8192, 15_000, 32_000],
        concurrencies=[2**power for power in range(12)],
        requests_per_user=2,
        fewest_requests=8,
    ),
}
