"""Each server's log is diagnosed alone, or one's health would hide another's death."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from datetime import datetime
from typing import TypeVar

from deploy.backend import Backend
from deploy.server import Server
from deploy.spec import State
from diagnosis import UNKNOWN, Finding

Log = TypeVar("Log")


async def worst_log(
    backend: Backend | None,
    since: datetime,
    read: Callable[[str], Awaitable[Log]],
    diagnose: Callable[[Log, Server], Finding],
    wins_a_tie: Callable[[Log], bool],
) -> tuple[Log, Finding] | None:
    """That of the server in the worst state, or None unless there are several.

    `read` is given each server's log filter.
    """

    async def examine(server: Server, log_filter: str) -> tuple[Log, Finding]:
        log = await read(log_filter)
        return log, await asyncio.to_thread(diagnose, log, server)

    examined = await asyncio.gather(*(examine(*each) for each in _log_filters(backend, since)))
    return max(examined, key=lambda each: (*_gravity(each[1]), wins_a_tie(each[0])), default=None)


def of_server(finding: Finding, server: Server) -> Finding:
    """It names the server. One that is gone has been replaced, and needs no restart."""
    if not any(_gravity(finding)):
        return finding
    is_replaced = bool(finding.fate) and server.state is State.GONE
    return replace(
        finding,
        explanation=f"{finding.explanation} This is from the log of {server.resource.name}.",
        came_back=finding.came_back or is_replaced,
    )


def _log_filters(backend: Backend | None, since: datetime) -> list[tuple[Server, str]]:
    if backend is None or len(backend.made) < 2:
        return []
    recent = (s for s in backend.made if s.state is not State.GONE or s.state_since >= since)
    by_filter = {backend.platform.log_filter(s.resource): s for s in recent if s.resource.location}
    return [(server, each) for each, server in by_filter.items()] if len(by_filter) > 1 else []


def _gravity(finding: Finding) -> tuple[bool, ...]:
    is_down = bool(finding.fate) and not finding.came_back
    return is_down, finding.severe, finding.cause != UNKNOWN, bool(finding.exception)
