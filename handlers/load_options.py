"""The options that describe a load and its objective, for the benchmark commands."""

import re
from datetime import timedelta
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator

from bench.search import Limits
from core.units import Count, Duration
from deploy.objectives import USUAL_TTFT_MS

MOST_STREAMS = 2048


def between(least: float, most: float) -> AfterValidator:
    def check(value: float) -> float:
        if not least <= value <= most:
            raise ValueError(f"use {least:,} to {most:,}")
        return value

    return AfterValidator(check)


def _positive_and_at_most_an_hour(length: timedelta) -> timedelta:
    if not timedelta(milliseconds=1) <= length <= timedelta(hours=1):
        raise ValueError("use 1ms to 1h")
    return length


def _without_its_unit(value: object) -> object:
    return re.sub(r"(?i)\s*(rps|qps|(req)?/s)$", "", value) if isinstance(value, str) else value


Rate = Annotated[float, BeforeValidator(_without_its_unit), between(0.01, 1_000_000)]
Streams = Annotated[Count, between(1, MOST_STREAMS)]
Context = Annotated[Count, between(8, 262_144)]
Latency = Annotated[Duration, AfterValidator(_positive_and_at_most_an_hour)]


def milliseconds(length: timedelta) -> float:
    return length / timedelta(milliseconds=1)


def limits_for_a_rate(p99_ttft: timedelta | None, tpot: timedelta | None) -> Limits:
    """With no limit on TTFT, any rate at all would pass."""
    ttft_ms = milliseconds(p99_ttft) if p99_ttft else USUAL_TTFT_MS
    return Limits(ttft_ms, milliseconds(tpot) if tpot else None)
