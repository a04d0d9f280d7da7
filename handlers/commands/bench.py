import asyncio
import re
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from bench import search
from bench.answers.store import PromptSet
from bench.files.prompts import read_prompts
from bench.service import Benchmarks
from bench.sweep import MOST_REQUESTS, PRESETS, Sweep
from core.results import Result
from core.units import Count
from deploy.lifecycle.service import Lifecycle
from handlers.call import Call
from handlers.declaration import BackendArgs, Form, Role, command
from handlers.load_options import (
    MOST_STREAMS,
    Context,
    Latency,
    Rate,
    Streams,
    between,
    limits_for_a_rate,
    milliseconds,
)

MOST_STEPS = 16
CHARACTERS_IN_A_TOKEN = 4


def _not_the_tail_of_a_number(value: object) -> object:
    """In a list, 2,048 would be read as 2 and 48."""
    if isinstance(value, str) and re.fullmatch(r"0\d\d", value):
        raise ValueError(
            f"commas separate values, so write {MOST_STREAMS} and not {MOST_STREAMS:,}"
        )
    return value


InList = BeforeValidator(_not_the_tail_of_a_number)


class BenchArgs(BackendArgs):
    preset: Literal["quick", "reference", "full"] = Field(
        "quick", description="About a minute; the 20-cell reference grid; or up to 2,048 users"
    )
    concurrency: list[Annotated[Streams, InList]] | None = Field(
        None, min_length=1, max_length=MOST_STEPS, description="Users at once, from 1 to 2048"
    )
    request_rate: list[Annotated[Rate, InList]] | None = Field(
        None,
        min_length=1,
        max_length=MOST_STEPS,
        description="Requests a second at Poisson times, in place of --concurrency",
    )
    p99_ttft: Latency | None = Field(
        None, description="Search for the highest rate with at most this p99 time to first token"
    )
    tpot: Latency | None = Field(
        None, description="Search for the highest rate with at most this mean time per token"
    )
    prompts: Annotated[Path | None, Form.FILE] = Field(
        None, description="Your own, in place of --context: JSON lines or CSV with `prompt`"
    )
    context: list[Annotated[Context, InList]] | None = Field(
        None, min_length=1, max_length=MOST_STEPS, description="Prompt tokens, such as 128,4k"
    )
    output_tokens: Annotated[Count, between(1, 8192)] = Field(
        128, description="Tokens in every answer"
    )
    requests: Annotated[Count, between(1, MOST_REQUESTS)] | None = Field(
        None, description="Requests per cell, in place of a few for each user"
    )
    duration: Latency | None = Field(
        None,
        description="How long each rate is offered, in place of --requests. Default: 20s or more",
    )
    timeout: Latency = Field(timedelta(minutes=5), description="When a request counts as failed")
    goodput_ttft: Latency = Field(timedelta(seconds=1), description="The TTFT of a good request")
    goodput_tpot: Latency = Field(
        timedelta(milliseconds=100), description="The time per token of a good request"
    )

    @model_validator(mode="after")
    def _one_kind_of_load(self) -> Self:
        searches = bool(self.p99_ttft or self.tpot)
        if self.concurrency and self.request_rate:
            raise ValueError("Give --concurrency or --request-rate, not both")
        if self.concurrency and searches:
            raise ValueError("An objective searches for a rate, so leave out --concurrency")
        if searches and len(self.request_rate or ()) > 1:
            raise ValueError("A search takes one --request-rate, to begin at")
        if self.prompts and self.context:
            raise ValueError("Your prompts have their own lengths, so leave out --context")
        if self.duration and self.requests:
            raise ValueError("Give --duration or --requests, not both")
        if self.duration and not (searches or self.request_rate):
            raise ValueError("--duration is for --request-rate, or a search with --p99-ttft")
        return self

    def sweep(self, own: PromptSet | None) -> Sweep:
        sweep = PRESETS[self.preset].model_copy(
            update={
                "rates": self.request_rate or [],
                "requests": self.requests,
                "paced_s": self.duration.total_seconds() if self.duration else None,
                "output_tokens": self.output_tokens,
                "timeout_s": self.timeout.total_seconds(),
                "goodput_ttft_ms": milliseconds(self.goodput_ttft),
                "goodput_tpot_ms": milliseconds(self.goodput_tpot),
            }
        )
        if self.p99_ttft or self.tpot:
            sweep.objective = limits_for_a_rate(self.p99_ttft, self.tpot)
            sweep.rates = sweep.rates or [search.FIRST_RATE]
        # A paced cell is long, so a quick run has time for one length.
        usual = sweep.contexts[:1] if sweep.rates and self.preset == "quick" else sweep.contexts
        sweep.contexts = self.context or usual
        sweep.concurrencies = self.concurrency or sweep.concurrencies
        if own:
            turns = (turn for prompt in own.prompts for turn in prompt.messages)
            tokens = sum(len(turn["content"]) for turn in turns) // CHARACTERS_IN_A_TOKEN
            sweep.contexts = [max(1, tokens // len(own.prompts))]
            sweep.prompts_id, sweep.prompt_count = own.digest(), len(own.prompts)
        return sweep


@command(
    "bench",
    role=Role.OPERATOR,
    changes=True,
    uses=lambda s: (s.benchmarks, s.lifecycle),
    needs_server=True,
    examples=[
        "bench l4",
        "bench l4 --preset reference",
        "bench l4 --concurrency 1,16 --context 4k",
        "bench l4 --request-rate 5",
        "bench l4 --p99-ttft 1s",
    ],
)
async def bench(
    args: BenchArgs, call: Call, benchmarks: Benchmarks, lifecycle: Lifecycle
) -> Result:
    """Measure what a backend can carry, and what a token costs."""
    own = None
    if args.prompts:
        prompts = await asyncio.to_thread(read_prompts, args.prompts)
        own = PromptSet(prompts=prompts, max_tokens=args.output_tokens)
    sweep = args.sweep(own)
    await lifecycle.look_before_asking(args.backend, call.origin)
    return await call.commit(lambda s: benchmarks.begin(s, args.backend, sweep, own, call.origin))
