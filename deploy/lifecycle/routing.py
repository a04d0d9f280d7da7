"""Steps that give a server traffic and take it away, without dropping a request."""

import asyncio
from contextlib import suppress

from sqlalchemy.orm import Session

from core.errors import Cancelled, Problem
from core.units import counted, now
from core.workflows.run import patiently
from deploy import names
from deploy.backend import Backend
from deploy.fleet import locked
from deploy.google.refusals import NotFound
from deploy.lifecycle.job import Job
from deploy.samples import latest_sample
from deploy.spec import State
from deploy.traffic import IN_USE
from serving.metrics import Load, read_load
from serving.server import (
    QUICK_SECONDS,
    ModelServer,
    NoAnswerInTime,
    ProxyFailed,
    ServerError,
    Unreachable,
)

# Of `[timing] patience`: how long a server that keeps getting new requests is given to drain.
DRAINING_SHARE = 0.2
READINGS_TRIED = 3


async def publish(job: Job) -> None:
    await job.run.step(names.publish, job.fleet, job.run.backend_id)


async def try_to_publish(job: Job) -> None:
    """The observer mends what this could not, and an operation's last message tells of it."""
    with suppress(Problem):
        await publish(job)


async def give_traffic(*jobs: Job) -> None:
    """Returns once callers have seen these servers, so that another can then be drained."""
    for job in jobs:
        await job.edit(lambda _, server: server.take_traffic())
    await _tell_callers(*jobs)


async def drain(*jobs: Job) -> list[str]:
    """Takes the servers out of traffic, and lets their requests finish. Returns warnings.

    Raises if other servers could have taken their callers, but DNS could not be changed.
    """
    for job in jobs:
        await job.edit(lambda _, server: server.drain())
    await _tell_callers(*jobs)
    left = [await job.run.step(_let_requests_finish, job) for job in jobs]
    warnings = []
    if None in left:
        warnings.append("Its metrics could not be read, so requests may have been cut off.")
    if cut_off := sum(filter(None, left)):
        warnings.append(f"{counted(cut_off, 'request')} did not end in time.")
    return warnings


async def restore_traffic(job: Job) -> None:
    """After an operation has failed or been cancelled: to the replicas that it drained in vain."""

    def restore(session: Session) -> bool:
        ours = [
            s for s in locked(session, job.run.backend_id).serving if s.operation_id == job.run.id
        ]
        for server in ours:
            server.take_traffic()
        return any(server.in_traffic for server in ours)

    if await job.run.write(restore):
        await try_to_publish(job)


async def _tell_callers(*jobs: Job) -> None:
    job, ours = jobs[0], {each.task.server for each in jobs}

    async def publish_and_wait() -> None:
        backend, _ = await job.read()
        servers = [
            server for server in backend.servers if server.ip and server.state is State.READY
        ]
        others = [server for server in servers if server.in_traffic and server.id not in ours]
        if not any(server.id in ours for server in servers):
            return
        try:
            await names.publish(job.fleet, backend.id)
        except NotFound:
            return  # The project has no DNS zone, so nobody calls it by name.
        except Problem:
            if others:
                raise
            return  # They have nowhere else to go, and trouble with DNS must not keep a bill going.
        if others or await _is_in_use(job, backend):
            await job.show("waiting for callers to follow")
            await asyncio.sleep(job.settings.timing.dns.total_seconds())

    await job.run.step(publish_and_wait)


async def _is_in_use(job: Job, backend: Backend) -> bool:
    await job.observer.look_at_traffic(backend, QUICK_SECONDS)
    return (await job.read())[0].traffic.fingerprint == IN_USE


async def _let_requests_finish(job: Job) -> int | None:
    """Returns how many still run, if it can tell. It waits for no engine that is dead or hung."""
    backend, server = await job.read()
    sample = await job.run.read(lambda session: latest_sample(session, server))
    is_out = sample and sample.trouble and sample.trouble.condition.is_outage
    if server.state is not State.READY or backend.scales_to_zero or is_out:
        return 0
    began, patience, goal = now(), job.settings.timing.patience, None
    worked_at, tokens = began, None
    try:
        endpoint = await patiently(job.fleet.core, lambda: job.fleet.connect_to(backend, server))
        while True:
            load = await _load_of(endpoint)
            running, ended = (load.running or 0) + (load.waiting or 0), load.requests or 0
            goal = goal or ended + running
            if (latest := (load.prompt_tokens, load.output_tokens)) != tokens:
                worked_at, tokens = now(), latest
            is_hung = now() - worked_at > job.settings.alerts.probe_timeout
            limit = patience * DRAINING_SHARE if ended >= goal else patience
            if not running or is_hung or now() - began > limit:
                # Its counters go with it, and hold tokens that are not on record yet.
                await job.observer.look_at_traffic(backend, QUICK_SECONDS)
                return running
            await job.show(f"letting {counted(running, 'request')} finish")
            await job.pause()
    except Cancelled:
        raise
    except (NoAnswerInTime, ProxyFailed):
        return None
    except Unreachable:
        return 0  # Nothing listens there, so no request runs.
    except Problem:
        return None


async def _load_of(endpoint: ModelServer) -> Load:
    """A busy server may answer late, with an error or by dropping the connection."""
    for _ in range(READINGS_TRIED - 1):
        with suppress(ServerError):
            return read_load(await endpoint.metrics_text())
    return read_load(await endpoint.metrics_text())
