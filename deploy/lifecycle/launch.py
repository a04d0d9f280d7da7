"""Operations that make servers or exchange them: deploy, move, scale and replace."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

from core.errors import Cancelled, Problem
from core.messages import Message, Paragraph, Tone, mention
from core.operations.tables import Operation
from core.origin import BOT
from core.units import counted, per_hour
from deploy import cards
from deploy.backend import Backend
from deploy.lifecycle.boot import Booted, BootFailed, describe, left_failed
from deploy.lifecycle.installation import require_project_for
from deploy.lifecycle.job import Job
from deploy.lifecycle.placement import LeftBehind, Placement, abandon, add_servers
from deploy.lifecycle.removal import remove
from deploy.lifecycle.routing import drain, give_traffic, try_to_publish
from deploy.lifecycle.weights import with_settled_weights
from deploy.server import Server
from deploy.spec import State


async def deploy(job: Job) -> cards.Outcome:
    """The first server proves the settings before the others are paid for."""
    async with _telling_the_requester(job):
        try:
            await job.run.step(require_project_for, "deploy", job.fleet)
            job.spec = await job.run.step(with_settled_weights, job.fleet, job.spec)
            await job.edit(lambda backend, _: backend.pin_model(job.spec.revision))
            booted = await Placement(job).boot()
            await job.edit(Backend.come_up)
            outcome = await describe(job, booted, f"{job.name} is ready")
            if others := job.each()[1:]:
                warnings = await _add_the_others(job, others)
                outcome = await describe(job, booted, f"{job.name} is ready", *warnings)
        except (BootFailed, LeftBehind) as failure:
            raise await left_failed(job, failure) from None
        except Problem as problem:
            await job.edit(lambda backend, _: backend.retire())
            raise _with_note(problem, "Nothing was left behind.") from None
        return outcome


async def move(job: Job) -> cards.Outcome:
    async with _telling_the_requester(job):
        booted = await _add_and_hand_over(job, f"{job.name} has not moved.")
        await job.edit(lambda backend, _: backend.confine_to(job.task.zone))
        title = f"{job.name} has moved to {_places(booted)}"
        return await describe(job, booted[0], title, *await _drain_and_remove_old(job, title))


async def replace(job: Job) -> cards.Outcome:
    """Unasked: for a replica that is lost, sick or missing, or on-demand while spot can be had."""
    booted = await _add_and_hand_over(job, "It will be tried again.")
    title = f"{job.name} has a new server in {_places(booted)}: {job.task.reason}"
    warnings = await (
        _warnings_of_kept(job) if job.task.keeps_leaving else _drain_and_remove_old(job, title)
    )
    return await describe(job, booted[0], title, *warnings)


async def scale(job: Job) -> cards.Outcome:
    assert job.task.replicas
    title = f"{job.name} has {counted(job.task.replicas, 'replica')}"
    if job.task.servers:
        await job.run.step(require_project_for, "resize", job.fleet)
        async with _telling_the_requester(job):
            booted = await _add_and_hand_over(job, f"{job.name} has the replicas that it had.")
            return await describe(job, booted[0], title)
    old = _leaving(job)
    for each in old:
        await each.claim()
    # While they are still replicas, so that a cancel can give them their traffic back.
    warnings = await drain(*old) if old else []
    await job.run.stop_if_cancelled()
    await _hand_over(job)
    await _remove_all(old, title)
    backend, _ = await job.read()
    is_stopped = backend.state is State.STOPPED
    parts = cards.stopped(backend) if is_stopped else cards.serving(backend, None, job.settings)
    return cards.outcome(backend, title, parts, warnings=warnings)


async def _add_the_others(first: Job, others: Sequence[Job]) -> list[str]:
    """A replica that cannot be had now is left to the upkeep.

    A person's cancel undoes the whole deploy. The end of its lease spares the replicas that serve.
    """
    await first.unclaim()
    placements, failures = [Placement(job) for job in others], {}
    try:
        for stage in (Placement.get_hardware, _put_in_service):
            for placement in [each for each in placements if each not in failures]:
                try:
                    await stage(placement)
                except Problem as problem:
                    if not isinstance(problem, Cancelled):
                        failures[placement] = f", and keeps trying. {problem.message}"
                    elif await first.run.step(_has_outlasted_its_lease, first):
                        failures[placement] = ". Its lease ended before the rest were up."
                    else:
                        raise
                    with suppress(LeftBehind):  # It is reported as an orphan.
                        await abandon(placement.job)
    except Cancelled:
        first.cancellable = False
        for job in (first, *others):
            await job.claim()
        await abandon(first, *others)
        await try_to_publish(first)
        raise
    have = f"It has {len(others) + 1 - len(failures)} of {len(others) + 1} replicas"
    return [have + why for why in list(failures.values())[:1]]


async def _has_outlasted_its_lease(job: Job) -> bool:
    """For nothing else does the bot cancel a deploy."""
    return await job.run.read(lambda s: s.get_one(Operation, job.run.id).cancelled_by) == BOT


async def _put_in_service(placement: Placement) -> None:
    job = placement.job
    await placement.boot()
    await job.edit(Backend.come_up)
    await job.edit(lambda backend, server: backend.hand_over([], [server]))
    await try_to_publish(job)
    await job.unclaim()


async def _add_and_hand_over(job: Job, if_not: str) -> list[Booted]:
    """Until the hand-over the old servers are not this operation's: they are watched and mended."""
    new, old = job.each(), _leaving(job)
    for each in old:
        status = await each.status()
        if status and job.platform.state_of(status) is State.ENDED:
            # It serves nobody, and holds the quota that the new one needs.
            await each.claim()
            await remove(each)
    try:
        booted = await add_servers(*new)
        try:
            for each in old:
                await each.claim()
            # Nobody has watched them since they came up.
            if not all([await each.is_up() for each in new]):
                raise Problem("Google took a new server back before it had any traffic.")
            job.cancellable = False
            await _give_traffic_to(new)
        except Problem:
            await abandon(*new)
            raise
    except LeftBehind:
        raise
    except Problem as problem:
        raise _with_note(problem, if_not) from None
    await _hand_over(job)
    for each in new:
        await each.unclaim()  # They are watched while the old ones go.
    return booted


async def _give_traffic_to(new: Sequence[Job]) -> None:
    try:
        await give_traffic(*new)
    except Problem as problem:
        raise Problem(f"Its DNS name could not be moved. {problem.message}") from None


async def _hand_over(job: Job) -> None:
    def hand_over(backend: Backend, _: Server) -> None:
        old, new = job.task.leaving, job.task.servers
        backend.hand_over([*map(backend.server_called, old)], [*map(backend.server_called, new)])
        backend.scale_to(job.task.replicas or backend.replicas)

    job.cancellable = False
    await job.edit(hand_over)


async def _drain_and_remove_old(job: Job, title: str) -> list[str]:
    if not (old := _leaving(job)):
        return []
    try:
        warnings = await drain(*old)
    except Problem as problem:
        raise LeftBehind(f"{title}, but callers still reach the old. {problem.message}") from None
    await _remove_all(old, title)
    return warnings


async def _warnings_of_kept(job: Job) -> list[str]:
    """When the operation ends they are orphans, and each gets a notice with its button."""
    backend, _ = await job.read()
    return [
        f"The old {old.platform.words.server} in {old.resource.location} stays, at "
        f"{per_hour(old.usd_per_hour)}, until on-call approves its deletion."
        for old in map(backend.server_called, job.task.leaving)
        if old.exists
    ]


async def _remove_all(old: Sequence[Job], title: str) -> None:
    left = []
    for job in old:
        try:
            await remove(job)
        except Problem as problem:
            left.append(f"{(await job.read())[1].resource.name} is still there. {problem.message}")
    if left:
        raise LeftBehind(f"{title}, but {' '.join(left)}")
    if old:
        await try_to_publish(old[0])


def _leaving(job: Job) -> list[Job]:
    return [job.on(server_id) for server_id in job.task.leaving]


def _places(booted: Sequence[Booted]) -> str:
    return ", ".join(dict.fromkeys(each.status.resource.location for each in booted))


def _with_note(problem: Problem, note: str) -> Problem:
    return problem.reworded(problem.message, *problem.parts, Paragraph(note))


@asynccontextmanager
async def _telling_the_requester(job: Job) -> AsyncIterator[None]:
    """An edit notifies nobody, and nobody watches a message through hours in a queue."""

    async def tell(news: str, tone: Tone) -> None:
        if job.shared.has_queued:
            title = (mention(job.run.origin.actor), f" {news}")
            await job.run.reply("ended", Message(title, tone=tone))

    try:
        yield
    except Cancelled:
        raise
    except Problem as problem:
        await tell(problem.message, Tone.BAD)
        raise
    await tell(f"{job.name} is ready.", Tone.GOOD)
