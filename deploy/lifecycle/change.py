"""Changes to servers that stay where they are: stop, start, restart, update and resize."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Self

from core.errors import Cancelled, Problem
from core.messages import Facts, Note, Paragraph, Part
from core.units import now
from deploy import cards
from deploy.backend import Backend
from deploy.contract import NextRegion, NextZone, Order, Phase, ServerStatus
from deploy.lifecycle.boot import Booted, BootFailed, boot, describe, left_failed, reason_of
from deploy.lifecycle.job import Job
from deploy.lifecycle.routing import drain, give_traffic, try_to_publish
from deploy.lifecycle.weights import with_settled_weights
from deploy.planning.prices import stopped_price
from deploy.server import Server
from deploy.spec import State

DOWN = (Phase.STOPPED, Phase.STOPPING)


class RolledBack(Problem):
    code = "rolled_back"

    @classmethod
    def after(cls, problem: Problem, name: str, *evidence: Part) -> Self:
        title = f"Rolled back: {name} serves with its former settings. {reason_of(problem)}"
        return cls(title, *evidence)


async def stop(job: Job) -> cards.Outcome:
    replicas = job.each()
    for replica in replicas:
        await require_server(replica)
    warnings = await drain(*replicas)
    await job.run.stop_if_cancelled()
    for replica in replicas:
        await _power_off(replica, "stop")
        await replica.edit(Backend.stop_recovering)
    backend, _ = await job.read()
    why = f": {job.task.reason}" if job.task.reason else ""
    use = [Facts({"Traffic": traffic})] if (traffic := job.task.facts.get("Traffic")) else []
    parts = [*use, *cards.stopped(backend)]
    return cards.outcome(backend, f"Stopped {job.name}{why}", parts, warnings=warnings)


async def start(job: Job, *, on_new_terms: bool = True) -> cards.Outcome:
    """Starts the replicas that are stopped, side by side. It succeeds if any comes up."""
    stopped = [replica for replica in job.each() if await _is_stopped(replica)]
    if not stopped:
        raise Problem(f"{job.name} is running already. Use restart, or extend for its lease.")
    loading, booted, failures = [], [], []
    for replica in stopped:
        try:
            loading.append((replica, *await _power_on(replica, "start", on_new_terms)))
        except Problem as problem:
            failures.append(await _left_stopped(replica, problem))
    for replica, order, since in loading:
        try:
            booted.append(await boot(replica, order, since))
            await replica.edit(Backend.come_up)
            await try_to_publish(replica)
        except BootFailed as failure:
            failures.append(await left_failed(replica, failure))
        except Problem as problem:
            failures.append(await _left_stopped(replica, problem))
    cancelled = [failure for failure in failures if isinstance(failure, Cancelled)]
    if cancelled or not booted:
        raise (cancelled or failures)[-1]
    warnings = []
    if failures:
        await job.edit(_keep_trying)
        have = f"Only {len(booted)} of {len(stopped)} replicas started, and it keeps trying."
        warnings.append(f"{have} {failures[0].message}")
    return await describe(job, booted[0], f"{job.name} is ready", *warnings)


async def recover(job: Job) -> cards.Outcome:
    """One try after a preemption. Between tries the backend is free to be moved or stopped."""
    return await start(job, on_new_terms=False)


async def restart(job: Job) -> cards.Outcome:
    warnings = []
    for replica in job.each():
        if replica.task.former_state is State.STOPPED:
            continue  # That is for `start`, which asks the budget.
        status = await require_server(replica, "restart")
        warnings += await _take_out(replica)
        try:
            booted = await apply(replica, status, "restart")
        except Problem as problem:
            await _raise_if_untouched(replica, status, problem)
            raise await _left_down(replica, problem) from None
        await _put_back(replica)
    why = f": {job.task.reason}" if job.task.reason else ""
    return await describe(job, booted, f"{job.name} has restarted{why}", *warnings)


async def change(job: Job) -> cards.Outcome:
    """One replica after another. If one does not come up, all go back to the former settings."""
    former = job.task.former_spec
    changes_engine = former != job.spec.model_copy(update={"hardware": former.hardware})
    for replica in job.each():
        await require_server(replica, "update" if changes_engine else "")
    if set(job.task.servers.values()) == {State.STOPPED}:
        return await _change_while_stopped(job)
    await settle_new_weights(job)
    changes, warnings = cards.differences(former, job.spec), []
    touched: list[Job] = []
    for replica in job.each():
        if replica.task.former_state is State.STOPPED:
            continue  # It gets the settings in force when it starts.
        try:
            status = await require_server(replica)
            warnings += await _take_out(replica)
            touched.append(replica)
            booted = await apply(replica, status, "change")
        except Problem as problem:
            if not touched:
                raise
            if touched == [replica]:
                await _raise_if_untouched(replica, status, problem)
            # Settings that did not work either are nothing to go back to.
            if (
                State.READY not in job.task.servers.values()
                and job.task.former_state is State.FAILED
                and isinstance(problem, BootFailed)
            ):
                await replica.edit(_accept)
                raise await left_failed(replica, problem) from None
            raise await _roll_back(touched, problem, changes) from None
        await _put_back(replica)
    await touched[0].edit(_accept)
    job.history = [Note(f"Changed: {changes}")]
    return await describe(job, booted, f"{job.name} is ready with the new settings", *warnings)


async def settle_new_weights(job: Job) -> None:
    former = job.task.former_spec
    if (former.model, former.revision) != (job.spec.model, job.spec.revision):
        job.spec = await job.run.step(with_settled_weights, job.fleet, job.spec)


def _accept(backend: Backend, server: Server) -> None:
    backend.accept(server, now())


def _keep_trying(backend: Backend, _: Server) -> None:
    for server in backend.serving:
        if server.state is State.STOPPED and server.outage is None:
            server.begin_outage()
            server.retry_at(now())


async def _is_stopped(job: Job) -> bool:
    return (await require_server(job)).phase in DOWN or job.task.former_state is State.STOPPED


async def _take_out(job: Job) -> list[str]:
    await job.claim()
    return [] if job.platform.overlaps_engines() else await drain(job)


async def _put_back(job: Job) -> None:
    await job.edit(Backend.come_up)
    if len(job.task.servers) > 1:
        with suppress(Problem):  # The next drain, or the last message, tells of it.
            await give_traffic(job)
        await job.unclaim()


async def require_server(job: Job, command: str = "") -> ServerStatus:
    await job.run.stop_if_cancelled()
    if (status := await job.status()) is None:
        raise Problem(f"{job.name} has no server in the cloud. Tear it down, and deploy again.")
    if job.platform.state_of(status) is State.ENDED:
        server = job.platform.words.server
        raise Problem(f"The {server} of {job.name} has ended. Use move to request another.")
    if command and (refusal := job.platform.refusal(command, job.name, not status.generation)):
        raise Problem(refusal)
    await job.note_if_stopped(status)
    return status


async def _power_off(job: Job, attempt: str) -> None:
    order = await job.order(attempt)
    await job.run.step(job.provider.stop, order.resource, order.generation)
    await job.edit(
        lambda b, server: server.stop(
            stopped_price(b.spec_on(server), job.settings, order.resource.location)
        )
    )


async def _power_on(job: Job, attempt: str, on_new_terms: bool = False) -> tuple[Order, datetime]:
    await job.edit(lambda _, server: server.provision())
    await job.show("provisioning")
    since, order = await job.clock(), await job.order(attempt)
    await job.run.step(job.provider.start, order, order.generation)
    if status := await job.status():
        await job.grant(order, status)
    if on_new_terms:
        await job.edit(lambda backend, server: backend.accept(server, server.granted_at))
    return order, since


async def apply(job: Job, status: ServerStatus, attempt: str) -> Booted:
    """Puts the job's settings on its server, and waits for the new engine."""
    if job.platform.needs_reboot(status, job.task.former_spec, job.spec) or status.phase in DOWN:
        await job.edit(lambda _, server: server.provision())
        await job.show("stopping")
        await _power_off(job, attempt)
        return await boot(job, *await _power_on(job, attempt))
    since, order = await job.clock(), await job.order(attempt)
    await job.run.step(job.provider.configure, order, order.generation)
    await job.edit(partial(job.begin_loading, order))
    return await boot(job, order, since, in_place=True)


async def _raise_if_untouched(job: Job, before: ServerStatus, problem: Problem) -> None:
    """Where Google refused the change outright, there is nothing to undo."""
    if isinstance(problem, BootFailed | Cancelled) or before.phase is not Phase.RUNNING:
        return
    if await job.status() == before:
        await job.edit(lambda _, server: server.return_to(job.task.former_state))
        raise problem.reworded(f"{job.name} was not changed. {problem.message}")


async def _roll_back(touched: Sequence[Job], problem: Problem, changes: str) -> Problem:
    """The one that failed first, so that the others have somewhere to send their callers."""
    tried = Note(f"Tried: {changes}")
    for job in reversed(touched):
        job.cancellable, job.doing, job.spec = False, "Rolling back", job.task.former_spec
        try:
            if (status := await job.status()) is None:
                raise Problem(f"{job.name} has no server in the cloud.")
            await _take_out(job)
            job.cancellable = not isinstance(problem, Cancelled)
            booted = await apply(job, status, "back")
        except Problem as second:
            await job.edit(lambda backend, server: backend.assign(server, backend.spec))
            down = await _left_down(job, second)
            message = f"{problem.message} Rolling back failed too. {down.message}"
            return Problem(message, *problem.parts, tried, *down.parts)
        await _put_back(job)
    await describe(job, booted, "")
    if isinstance(problem, Cancelled):
        return Cancelled(problem.message, Paragraph("It serves with its former settings again."))
    return RolledBack.after(problem, job.name, *problem.parts, tried)


async def _left_down(job: Job, problem: Problem) -> Problem:
    if isinstance(problem, NextZone | NextRegion):
        status = await job.status()
        if status and status.phase in DOWN:
            return await _left_stopped(job, problem)
    return await left_failed(job, problem)


async def _left_stopped(job: Job, problem: Problem) -> Problem:
    """After a start that failed or was cancelled. Makes sure that it is in fact stopped."""
    try:
        await _power_off(job, "undo")
    except Problem as second:
        unsure = Problem(f"{problem.message} It may be running: {second.message}")
        return await left_failed(job, unsure)
    await job.edit(
        lambda backend, server: None if server.outage else backend.stop_recovering(server)
    )
    backend, _ = await job.read()
    offers = cards.stopped(backend)
    if isinstance(problem, NextZone | NextRegion):
        offers = cards.ways_out_of_an_empty_zone(backend, job.settings)
    lead = "" if isinstance(problem, Cancelled) else f"{job.name} could not start. "
    return problem.reworded(lead + problem.message, *offers)


async def _change_while_stopped(job: Job) -> cards.Outcome:
    def accept(backend: Backend, server: Server) -> None:
        backend.assign(server, job.spec)
        backend.accept(server, lease_from=None)

    for replica in job.each():
        order = await replica.order("change")
        await job.run.step(job.provider.configure, order, order.generation)
        await replica.edit(accept)
    backend, _ = await job.read()
    title = f"{job.name} will start as {job.platform.hardware_in_words(job.spec)}"
    return cards.outcome(backend, title, cards.stopped(backend))
