"""Switches that make Slack misbehave."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from aiohttp import web

FaultKind = Literal[
    "rate_limit",
    "html_500",
    "error",
    "stall",
    "act_then_drop",
    "act_then_500",
    "act_then_error",
    "act_then_stall",
]


@dataclass(eq=False)
class Fault:
    method: str
    kind: FaultKind
    times: int | None
    error: str
    seconds: float | None
    cleared: asyncio.Event = field(default_factory=asyncio.Event)

    async def apply(self, request: web.Request, act: Callable[[], web.Response]) -> web.Response:
        answer = act() if self.kind.startswith("act_then_") else None
        match self.kind.removeprefix("act_then_"):
            case "rate_limit":
                return rate_limited(1 if self.seconds is None else round(self.seconds))
            case "error":
                return web.json_response({"ok": False, "error": self.error})
            case "stall":
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self.cleared.wait(), self.seconds)
                return act() if answer is None else answer
            case "drop" if request.transport:
                request.transport.abort()
        page = "<html><body><h1>Server Error</h1></body></html>"
        return web.Response(status=500, text=page, content_type="text/html")


class SlackFaults:
    def __init__(self) -> None:
        self._faults: list[Fault] = []

    def add(
        self,
        method: str,
        kind: FaultKind,
        *,
        times: int | None = None,
        error: str = "internal_error",
        seconds: float | None = None,
    ) -> None:
        """Breaks a method for `times` calls, or until cleared.

        `method` is a Web API method, "response_url", "upload", "download", "handshake" or "*".
        `seconds` is a rate limit's Retry-After (default 1) or a stall's length (until cleared).
        """
        self._faults.append(Fault(method, kind, times, error, seconds))

    def clear(self, method: str | None = None) -> None:
        """Removes one method's faults, or all, and lets the calls that they stalled go on."""
        for fault in [each for each in self._faults if method in (None, each.method)]:
            fault.cleared.set()
            self._faults.remove(fault)

    @property
    def active(self) -> list[Fault]:
        return [fault for fault in self._faults if fault.times != 0]

    def take(self, method: str) -> Fault | None:
        fault = next((each for each in self.active if each.method in (method, "*")), None)
        if fault and fault.times:
            fault.times -= 1
        return fault


def rate_limited(retry_after: int) -> web.Response:
    body = {"ok": False, "error": "ratelimited"}
    return web.json_response(body, status=429, headers={"Retry-After": str(retry_after)})
