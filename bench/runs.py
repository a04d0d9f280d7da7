"""A run: what was measured, how, and a cell of figures for each context and load."""

import re
from datetime import datetime
from math import ceil
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, computed_field, model_validator

from deploy.spec import Kind, Provisioning, Spec

OUR_METHOD = "gemma-ops"
USUAL_CONTEXT = 1024
RELIABLE = 0.99
# Shares of the asked rate. Between the two, a cell that lost only a hiccup's time is on pace.
ON_PACE, NEAR_PACE, HICCUP_S = 0.99, 0.8, 0.1
# A queue grows if each second adds GROWING seconds to the wait, and GROWN_S over the whole cell.
GROWING, GROWN_S = 0.05, 0.5
CLOUD_RUN_CONCURRENCY = 1000  # The most requests that it gives one instance.
MOST_CELLS_IN_A_FILE = 1_000


class Cell(BaseModel):
    """Latencies cover the requests that succeeded. An unknown figure is None."""

    model_config = ConfigDict(allow_inf_nan=False)

    concurrency: int = Field(gt=0)
    context: int = Field(gt=0)
    completed: int = Field(0, ge=0)
    failed: int = Field(0, ge=0)
    skipped: str | None = None
    errors: dict[str, int] = {}
    first_error: str | None = None
    duration_s: float | None = None

    request_throughput: float | None = None
    output_throughput: float | None = None
    total_throughput: float | None = None
    request_goodput: float | None = None
    usd_per_million_output_tokens: float | None = None

    mean_ttft_ms: float | None = None
    p50_ttft_ms: float | None = None
    p90_ttft_ms: float | None = None
    p99_ttft_ms: float | None = None
    mean_tpot_ms: float | None = None
    p50_tpot_ms: float | None = None
    p90_tpot_ms: float | None = None
    p99_tpot_ms: float | None = None
    mean_itl_ms: float | None = None
    p50_itl_ms: float | None = None
    p90_itl_ms: float | None = None
    p99_itl_ms: float | None = None
    mean_e2el_ms: float | None = None
    p50_e2el_ms: float | None = None
    p90_e2el_ms: float | None = None
    p99_e2el_ms: float | None = None

    mean_prompt_tokens: float | None = None
    mean_output_tokens: float | None = None
    peak_kv_usage: float | None = None
    preemptions: float | None = None
    prefix_hit_rate: float | None = None
    client_lag_ms: float | None = None
    client_cpu: float | None = None
    client_limited: bool = False
    length_fixed: bool = True
    crashed: bool = False
    # Cloud Run's instances that so many users need.
    instances: int = Field(1, gt=0)
    # Requests began at this rate, whether or not earlier ones had ended.
    request_rate: float | None = Field(None, gt=0)
    offered_rate: float | None = None
    # How long after its time a request left, on average. It is part of the latencies.
    send_delay_ms: float | None = None
    # The seconds that TTFT rose for each second of the cell.
    queue_growth: float | None = None
    # 2 for the second measurement of the same load.
    repeat: int = Field(1, gt=0)

    @property
    def level(self) -> float:
        """What was asked for: requests a second, or users."""
        return self.request_rate or self.concurrency

    @property
    def was_not_offered(self) -> bool:
        if self.offered_rate is None or (share := self.offered_rate / self.level) >= ON_PACE:
            return False
        return share < NEAR_PACE or (1 - share) * self.requests / self.level > HICCUP_S

    @property
    def fell_behind(self) -> bool:
        """A longer cell would have had longer waits, so its latencies promise nothing."""
        growth = self.queue_growth or 0
        return growth > GROWING and growth * self.requests / self.level > GROWN_S

    @property
    def requests(self) -> int:
        return self.completed + self.failed

    @computed_field  # type: ignore[prop-decorator]
    @property
    def success_rate(self) -> float | None:
        return self.completed / self.requests if self.requests else None

    @property
    def reached_concurrency(self) -> bool:
        return self.requests >= self.concurrency

    @property
    def carried(self) -> bool:
        """Whether this cell shows that the backend serves such a load."""
        is_unproven = self.was_not_offered or self.fell_behind
        return self.reached_concurrency and not self.is_failing and not is_unproven

    @property
    def shows_throughput(self) -> bool:
        return self.carried and bool(self.output_throughput)

    def meets(self, p99_ttft_ms: float | None, mean_tpot_ms: float | None) -> bool:
        limits = ((self.p99_ttft_ms, p99_ttft_ms), (self.mean_tpot_ms, mean_tpot_ms))
        return self.carried and all(
            limit is None or (figure is not None and figure <= limit) for figure, limit in limits
        )

    @property
    def is_failing(self) -> bool:
        return self.crashed or self.completed < RELIABLE * self.requests

    @property
    def mean_latency_ms(self) -> float:
        """Not every tool saves the end-to-end time."""
        decoding_ms = (self.mean_tpot_ms or 0) * max((self.mean_output_tokens or 1) - 1, 0)
        return self.mean_e2el_ms or (self.mean_ttft_ms or 0) + decoding_ms

    def paced(self, request_rate: float) -> Self:
        """Its users are the mean number of requests in flight, by Little's law."""
        in_flight = (self.request_throughput or 0) * self.mean_latency_ms / 1000
        in_flight = min(in_flight, self.concurrency)
        update = {"concurrency": max(1, round(in_flight)), "request_rate": request_rate}
        return self.model_copy(update=update)


class RunSetup(BaseModel):
    """The server and the method, as they were when the run began."""

    model_config = ConfigDict(allow_inf_nan=False)

    backend: str
    model: str
    kind: Kind = Kind.EXTERNAL
    hardware: str | None = None
    provisioning: Provisioning | None = None
    # Of one instance.
    usd_per_hour: float | None = Field(None, ge=0)
    max_instances: int | None = None
    server_version: str | None = None
    simulated: bool = False
    tunnelled: bool = False
    proxied: bool = False
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    kv_cache_tokens: int | None = None
    method: str = OUR_METHOD
    output_tokens: int
    goodput_ttft_ms: float | None = None
    goodput_tpot_ms: float | None = None
    # The objective, if it searched for the highest rate that meets one.
    objective_ttft_ms: float | None = None
    objective_tpot_ms: float | None = None
    # The team's own prompts, by their digest. A cell's context is then their mean length.
    prompts_id: str | None = None
    prompt_count: int | None = None


RunState = Literal["running", "finished", "cancelled", "failed", "imported"]


class BenchRun(RunSetup):
    run: str = ""
    state: RunState
    started_at: datetime | None = None
    spec: Spec | None = None
    cells: list[Cell] = []

    @model_validator(mode="after")
    def _correct_the_first_release(self) -> Self:
        """Mends the runs that it stored.

        It priced every Cloud Run instance as awake, and took a paced run's requests for users.
        """
        if self.spec and self.spec.max_instances > 1 and self.max_instances is None:
            self.max_instances = self.spec.max_instances
            self.usd_per_hour = self.usd_per_hour and self.usd_per_hour / self.max_instances
            for cell in self.cells:
                cell.instances = instances_for(self.spec, cell.concurrency)
            self.cells = [priced(cell, self.usd_per_hour) for cell in self.cells]
        if pace := re.search(r", (\d+(\.\d+)?(e[-+]\d\d)?) req/s\)$", self.method):
            self.cells = [c if c.request_rate else c.paced(float(pace[1])) for c in self.cells]
        return self

    @property
    def name(self) -> str:
        return f"{self.backend} (simulated)" if self.simulated else self.backend

    @property
    def label(self) -> str:
        return f"{self.backend} ({self.run}{', simulated' if self.simulated else ''})"

    @property
    def measured(self) -> list[Cell]:
        return [cell for cell in self.cells if cell.requests]

    @property
    def is_paced(self) -> bool:
        return any(cell.request_rate for cell in self.cells)

    @property
    def contexts(self) -> list[int]:
        return sorted({cell.context for cell in self.cells})

    @property
    def concurrencies(self) -> list[int]:
        return sorted({cell.concurrency for cell in self.cells})

    def at_context(self, context: int) -> list[Cell]:
        """The measured cells, from the lightest up."""
        cells = (cell for cell in self.measured if cell.context == context)
        return sorted(cells, key=lambda cell: cell.level)


def instances_for(spec: Spec | None, users: int) -> int:
    if spec is None:
        return 1
    needed = ceil(users / min(spec.max_num_seqs, CLOUD_RUN_CONCURRENCY))
    return min(max(needed, spec.min_instances), spec.max_instances)


def priced(cell: Cell, usd_per_hour: float | None) -> Cell:
    cost = None
    if usd_per_hour is not None and cell.output_throughput:
        cost = usd_per_hour * cell.instances * 1_000_000 / (3600 * cell.output_throughput)
    return cell.model_copy(update={"usd_per_million_output_tokens": cost})
