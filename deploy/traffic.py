"""Use of a server by anyone but our own probes, summed up from samples of its engine's counter."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Self

from pydantic import BaseModel

from core.units import counted, now, rough_duration
from serving.metrics import Load

FRESH = timedelta(minutes=1)
RECENT = timedelta(minutes=5)
IN_USE = "in use"
# Behind Cloud Run's address several engines answer, each with a counter of its own.
MOST_ENGINES = 100
# An engine that died took its count of our probes along, and callers must not be taken for them.
MOST_CARRIED = 20


@dataclass(frozen=True)
class Tokens:
    prompt: int = 0
    output: int = 0

    def __add__(self, other: "Tokens") -> "Tokens":
        return Tokens(self.prompt + other.prompt, self.output + other.output)

    def without(self, other: "Tokens") -> "Tokens":
        return Tokens(max(0, self.prompt - other.prompt), max(0, self.output - other.output))


class Traffic(BaseModel):
    requests: int = 0
    # Callers' requests, the waiting ones included.
    running: int = 0
    last_used_at: datetime | None = None
    sampled_at: datetime | None = None
    # How much of each engine's counter has been accounted for, by the time when it started.
    counters: dict[str, int] = {}
    token_counters: dict[str, Tokens] = {}
    # Callers' tokens that the last sample added. None if the engine does not count them.
    new_tokens: Tokens | None = None
    # The length of our probe's prompt, once it has been seen alone.
    probe_tokens: int = 0
    # Our own completions that no counter has shown yet.
    own: int = 0
    # In place of all that, for a service that a sample would wake: Monitoring's count.
    last_hour: int | None = None

    @classmethod
    def total(cls, each: Sequence[Self]) -> Self:
        """As fresh as the latest sample: a replica that has none is down, and so unused."""
        if len(each) == 1:
            return each[0]
        return cls(
            requests=sum(one.requests for one in each),
            running=sum(one.running for one in each),
            last_used_at=max(filter(None, (one.last_used_at for one in each)), default=None),
            sampled_at=max(filter(None, (one.sampled_at for one in each)), default=None),
        )

    @property
    def fingerprint(self) -> str:
        """Stays the same while a server stays in use, or stays unused."""
        used = self.last_used_at
        is_in_use = self.running or self.last_hour or (used and now() - used < RECENT)
        return IN_USE if is_in_use else str(self.requests)

    def advanced(self, load: Load, ours_since: datetime | None = None) -> Self:
        """The tokens of an engine from before `ours_since` count only from its first sample."""
        if load.requests is None:
            # As on a server made by hand with --disable-log-stats, which must not pass for idle.
            return self._changed(new_tokens=None)
        engine = str(load.started_at or "")
        before = self.counters.get(engine, 0)
        has_restarted = load.requests < before
        new = load.requests if has_restarted else load.requests - before
        own = min(new, self.own)
        unseen = 0 if has_restarted else min(self.own - own, MOST_CARRIED)
        others = [item for item in self.counters.items() if item[0] != engine]
        is_ours = ours_since is not None and (load.started_at or 0) >= ours_since.timestamp()
        # One that was sampled without its tokens, as before an upgrade, served them who knows when.
        was_counted = self.sampled_at is None or bool(self.token_counters)
        is_new_engine = is_ours and was_counted and engine not in self.counters
        tallied = self._with_tokens(load, is_new_engine, new, own)
        running = (load.running or 0) + (load.waiting or 0)
        # A probe writes one token. While more flow, an unseen one may be a dead engine's.
        if (tallied.new_tokens or Tokens()).output <= unseen:
            running = max(0, running - unseen)
        return tallied._changed(
            requests=self.requests + new - own,
            running=running,
            # A lone one may be a probe that we gave up on. If it is not, the counter will show it.
            last_used_at=now() if new > own or running > 1 else self.last_used_at,
            sampled_at=now(),
            counters=dict([*others, (engine, load.requests)][-MOST_ENGINES:]),
            own=unseen,
            last_hour=None,
        )

    def _with_tokens(self, load: Load, is_new_engine: bool, requests: int, own: int) -> Self:
        if load.prompt_tokens is None or load.output_tokens is None:
            return self._changed(new_tokens=None)
        engine, total = str(load.started_at or ""), Tokens(load.prompt_tokens, load.output_tokens)
        before = self.token_counters.get(engine, Tokens() if is_new_engine else total)
        rise = total if total.output < before.output else total.without(before)
        # A probe is answered with one token.
        is_only_probes = own > 0 and own == requests == rise.output
        probe = rise.prompt // own if is_only_probes else self.probe_tokens
        others = [item for item in self.token_counters.items() if item[0] != engine]
        return self._changed(
            token_counters=dict([*others, (engine, total)][-MOST_ENGINES:]),
            new_tokens=Tokens() if is_only_probes else rise.without(Tokens(own * probe, own)),
            probe_tokens=probe,
        )

    def _changed(self, **fields: object) -> Self:
        return self.model_copy(update=fields)

    def with_own_request(self, change: int = 1) -> Self:
        """-1 takes back one that failed."""
        return self._changed(own=max(0, self.own + change))

    def restarted(self) -> Self:
        """A new engine counts from nothing."""
        return self._changed(counters={}, own=0, running=0)

    def in_words(self) -> str:
        if self.sampled_at is None:
            return "Unknown"
        age = now() - self.sampled_at
        as_of = f", as of {rough_duration(age)} ago" if age > FRESH else ""
        total = counted(self.requests, "request")
        if self.last_hour is not None:
            return f"{counted(self.last_hour, 'request')} in the last hour, ours included{as_of}"
        if self.running:
            return f"In use: {self.running} running, {total} so far{as_of}"
        if self.last_used_at is None:
            return f"No requests so far{as_of}"
        last = rough_duration(now() - self.last_used_at)
        return f"{total} so far, the last about {last} ago{as_of}"
