from typing import Annotated, Self

from pydantic import Field, model_validator

from bench import recommendation, sizing, store
from bench.runs import USUAL_CONTEXT
from core.results import Result
from core.settings import Settings
from core.units import Count
from deploy.fleet import Fleet
from handlers.call import Call
from handlers.declaration import Args, command
from handlers.load_options import (
    Context,
    Latency,
    Rate,
    Streams,
    between,
    limits_for_a_rate,
    milliseconds,
)


class RecommendArgs(Args):
    model: str | None = Field(None, description="Only this model, such as 31b. Default: each one")
    request_rate: Rate | None = Field(
        None, description="Requests a second, to size hardware and replicas for"
    )
    context: Context | None = Field(
        None, description="Prompt tokens, such as 4k. Default: 1k, or for a rate, as last measured"
    )
    output_tokens: Annotated[Count, between(1, 8192)] | None = Field(
        None, description="For a rate: tokens in an answer. Default: as last measured"
    )
    concurrency: Streams | None = Field(None, description="Users at once. Default: 1")
    p99_ttft: Latency | None = Field(None, description="The longest p99 time to first token")
    tpot: Latency | None = Field(None, description="The longest mean time per output token")
    hours_per_day: float | None = Field(
        None, gt=0, le=24, description="Hours of use, to weigh always-on against scale to zero"
    )

    @model_validator(mode="after")
    def _one_kind_of_load(self) -> Self:
        if self.concurrency and self.request_rate:
            raise ValueError("Give --concurrency or --request-rate, not both")
        if self.output_tokens and not self.request_rate:
            raise ValueError("--output-tokens is for --request-rate")
        return self


@command(
    "recommend",
    uses=lambda s: (s.settings, s.fleet),
    runs_unasked=True,
    examples=[
        "recommend --request-rate 20 --p99-ttft 1s",
        "recommend --context 4k --concurrency 16 --p99-ttft 1s",
        "recommend --model 31b --concurrency 4 --hours-per-day 3",
    ],
)
async def recommend(args: RecommendArgs, call: Call, settings: Settings, fleet: Fleet) -> Result:
    """Name the cheapest measured hardware for a load and an objective, for each model."""
    stored = await call.read(store.latest)
    if args.request_rate:
        demand = sizing.Demand(
            **args.model_dump(
                include={"request_rate", "context", "output_tokens", "hours_per_day"}
            ),
            **limits_for_a_rate(args.p99_ttft, args.tpot)._asdict(),
        )
        taken = await call.read(lambda session: {each.name for each in fleet.all(session)})
        return sizing.size(stored, demand, settings, args.model, taken)
    objective = recommendation.Objective(
        context=args.context or USUAL_CONTEXT,
        concurrency=args.concurrency or 1,
        p99_ttft_ms=milliseconds(args.p99_ttft) if args.p99_ttft else None,
        mean_tpot_ms=milliseconds(args.tpot) if args.tpot else None,
    )
    return recommendation.recommend(stored, objective, args.hours_per_day, settings, args.model)
