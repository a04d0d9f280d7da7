"""Match one line against every pattern of the catalogue in a single pass."""

import math
import re
import tomllib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import re2

from diagnosis.prompts import without_user_text
from diagnosis.schema import PATTERN_OPTIONS, Cause, Rule, compile_pattern

# Kinds of line that mean the same whatever the cause; lines.toml says what each is.
_KINDS: dict[str, list[str]] = tomllib.loads(
    Path(__file__).with_name("lines.toml").read_text(encoding="utf-8")
)
_MODEL_SERVER = compile_pattern("|".join(_KINDS.pop("model_server")))
_GAVE_UP = compile_pattern("|".join(_KINDS.pop("gave_up")))
_SURVIVED = compile_pattern("|".join(_KINDS.pop("survived")))

# These only qualify what else a line says; alone they change nothing.
_QUALIFIERS = frozenset({"unless", "ignored", "user_text", "mild", "grave", "retried", "harmless"})
_QUALIFIERS |= {"echo", "unstarted", "midservice", "setup", "server_side", "contained"}
# What a line that is never a cause can still tell.
_STRUCTURE = frozenset({"ignored", "user_text", "mild", "frame", "uncaught", "settings"})
_STRUCTURE |= {"starting", "stepping", "request", "handling", "server_side"}
_ROLES = ("match", "also", "unless", "needs", "not_with", "raised_under", "raised_in")

# Past this many patterns one automaton is slower than the filters, however warm it is.
_FEW_PATTERNS = 260
_SHORT_LOG_BLOCKS = 16
# A filter's automaton has a fixed budget of memory. On varied errors a single one for all the
# patterns outgrows it and keeps starting afresh.
_FILTERS = 2

_LONG_SOURCE_LINE = 200
_LONG_MESSAGE = 4000
_LOST_LINE_BREAK = re.compile(r"\\n|#012| (?=(?:INFO|WARNING|ERROR)(?::| \d\d-)|Traceback )")


@dataclass(frozen=True, slots=True)
class LineMeaning:
    """What one line says. Rules are named by their place in `Matcher.rules`."""

    kinds: frozenset[str] = frozenset()
    hits: tuple[int, ...] = ()
    supports: tuple[int, ...] = ()
    forbids: tuple[int, ...] = ()
    clears: tuple[int, ...] = ()
    under: tuple[int, ...] = ()
    within: tuple[int, ...] = ()


Line = tuple[int, str]
Reader = Callable[[str], LineMeaning | None]


class Matcher:
    def __init__(self, causes: Iterable[Cause]) -> None:
        self.rules: list[tuple[Cause, Rule]] = [(c, rule) for c in causes for rule in c.rules]
        uses: dict[str, list[tuple[str, int]]] = defaultdict(list)
        for kind, patterns in _KINDS.items():
            for pattern in patterns:
                uses[pattern].append((kind, -1))
        for number, (cause, rule) in enumerate(self.rules):
            for role in _ROLES:
                for pattern in getattr(rule, role):
                    uses[pattern].append((role, number))
            for pattern in cause.cleared_by + rule.cleared_by:
                uses[pattern].append(("cleared_by", number))
        self._paired = {number for number, (_, rule) in enumerate(self.rules) if rule.also}
        self._errors_only = {n for n in self._paired if not self.rules[n][1].on_warnings}
        self._uses = list(uses.values())
        self._patterns = [f"(?m){pattern}".encode() for pattern in uses]
        size = math.ceil(len(self._patterns) / _FILTERS)
        self._filters = {
            first: _filter_of(self._patterns[first : first + size])
            for first in range(0, len(self._patterns), size)
        }
        self._interpret = lru_cache(maxsize=4096)(self._meaning_of)

    def read(self, blocks: Iterable[list[str]]) -> Iterator[tuple[Line, LineMeaning]]:
        """The lines that say something. One that is several run together may come more than once.

        A long log repeats itself. Once its blocks bring no new candidates, they are read by an
        automaton of just those patterns, which is slow at first and then far beats the filters.
        """
        seen: set[int] = set()
        narrowed: Reader | None = None
        read = 0
        for number, block in enumerate(blocks):
            text = "\n".join(block)
            if number >= _SHORT_LOG_BLOCKS:
                candidates = set(self._filtered(text, potential=True))
                if not candidates <= seen:
                    together = seen | candidates
                    seen = together if len(together) <= _FEW_PATTERNS else candidates
                    narrowed = None
                elif not narrowed and 0 < len(seen) <= _FEW_PATTERNS:
                    narrowed = self._narrow(list(seen))
            if not narrowed or narrowed(text):
                for line in enumerate(block, read):
                    for meaning in _meanings(line[1], narrowed or self._match):
                        yield line, meaning
            read += len(block)

    def _match(self, text: str) -> LineMeaning | None:
        return self._interpret(tuple(self._filtered(text, potential=False)))

    def _filtered(self, text: str, potential: bool) -> list[int]:
        """The patterns that match, or with `potential` those whose literal parts are there."""
        data = text.encode(errors="replace")
        return [
            first + index
            for first, part in self._filters.items()
            for index in part.Match(data, potential) or ()
        ]

    def _narrow(self, numbers: list[int]) -> Reader:
        automaton = re2.Set.SearchSet(PATTERN_OPTIONS)
        for number in numbers:
            automaton.Add(self._patterns[number])
        try:
            automaton.Compile()
        except re2.error:  # A team's patterns can be too large to combine.
            return self._match
        return lambda text: self._interpret(
            tuple([numbers[n] for n in automaton.Match(text.encode(errors="replace")) or ()])
        )

    def _meaning_of(self, matched: tuple[int, ...]) -> LineMeaning | None:
        roles: dict[str, set[int]] = defaultdict(set)
        for pattern in matched:
            for role, rule in self._uses[pattern]:
                roles[role].add(rule)
        roles["match"] -= self._paired - roles.pop("also", set())
        if not any(rules for role, rules in roles.items() if role not in _QUALIFIERS):
            return None
        kinds = frozenset(roles.keys() & _KINDS.keys())
        if "grave" in kinds:
            kinds -= {"mild"}
        if "setup" in kinds:
            kinds -= {"handling"}
        if "contained" in kinds:
            kinds -= {"died", "quit"}
        if "retried" in kinds:
            kinds |= {"mild"}
        if "mild" in kinds:
            roles["match"] -= self._errors_only
        if "ignored" in kinds or {"mild", "harmless"} <= kinds:
            return LineMeaning(
                kinds & _STRUCTURE | {"ignored"},
                supports=tuple(roles["needs"]),
                under=tuple(roles["raised_under"]),
                within=tuple(roles["raised_in"]),
            )
        return LineMeaning(
            kinds,
            hits=tuple(roles["match"] - roles["unless"]),
            supports=tuple(roles["needs"]),
            forbids=tuple(roles["not_with"]),
            clears=tuple(roles["cleared_by"]),
        )


def speaks_of_a_model_server(lines: Sequence[str]) -> bool:
    return bool(_MODEL_SERVER.search("\n".join(lines).encode(errors="replace")))


def has_given_up(lines: Sequence[str]) -> bool:
    """Whether a server that is starting says that it never will."""
    encoded = (line.encode(errors="replace") for line in lines)
    return any(_GAVE_UP.search(line) and not _SURVIVED.search(line) for line in encoded)


def _meanings(line: str, match: Reader) -> Sequence[LineMeaning]:
    meaning = match(line)
    if meaning and "user_text" in meaning.kinds:
        line = without_user_text(line)
        meaning = match(line)
    if not meaning:
        return ()
    # One part of such a line must not excuse another, so each is read alone.
    if len(line) > (_LONG_SOURCE_LINE if "ignored" in meaning.kinds else _LONG_MESSAGE):
        return [*filter(None, map(match, _LOST_LINE_BREAK.split(line)))]
    return (meaning,)


def _filter_of(patterns: list[bytes]) -> re2.Filter:
    """RE2's filter looks for the patterns' literal parts first, and runs only those it found."""
    combined = re2.Filter()
    for pattern in patterns:
        combined.Add(pattern, PATTERN_OPTIONS)
    combined.Compile()
    return combined
