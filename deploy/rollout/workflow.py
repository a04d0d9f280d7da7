"""One rollout, from top to bottom. The only step that cannot be taken back is the last."""

from collections.abc import Sequence
from typing import Protocol

from core.errors import Cancelled, Problem
from core.messages import Button, Buttons, Note, Paragraph, Part, Tone
from core.units import counted, rough_duration
from deploy import cards
from deploy.backend import Backend
from deploy.lifecycle.boot import describe, reason_of
from deploy.lifecycle.change import RolledBack, settle_new_weights
from deploy.lifecycle.job import Job
from deploy.lifecycle.placement import LeftBehind
from deploy.lifecycle.rolling import outage_in_words
from deploy.rollout import verdict
from deploy.rollout.canary import Canary, NoSpareServer, ServerCanary
from deploy.rollout.report import RolloutReport
from deploy.rollout.revision import RevisionCanary
from deploy.rollout.verdict import Measurement
from deploy.rollout.watch import TrafficWatch
from serving.server import ModelServer, ServerError


class Proof(Protocol):
    """Measures two servers alike. It is handed in, since `bench` lies above this package."""

    async def answers(
        self, backend_id: str, old: ModelServer, new: ModelServer
    ) -> list[Measurement]: ...

    async def speed(self, old: ModelServer, new: ModelServer) -> list[Measurement]: ...


class Worse(Problem):
    """The new version works, but not as well as the old."""


class OutageNeeded(Problem):
    code = "outage_needed"
    tone = Tone.ASKING


class RolledOut(cards.Outcome):
    former_version: int
    measures: list[Measurement]


async def roll(proof: Proof, job: Job) -> RolledOut:
    await settle_new_weights(job)
    return await Rollout(job, proof).run()


class Rollout:
    def __init__(self, job: Job, proof: Proof) -> None:
        assert job.task.rollout
        self._job, self._proof, self._plan = job, proof, job.task.rollout
        self._report = RolloutReport(job)
        self._canary = _canary_for(job, self._report)
        # Empty for a restart, which has no new version to judge.
        self._changes = cards.differences(job.task.former_spec, job.spec)

    async def run(self) -> RolledOut:
        job, canary = self._job, self._canary
        if self._changes:
            await job.run.step(self._require_old_version)
        try:
            booted = await canary.start()
            self._report.versions = await job.run.step(self._versions)
            if self._changes:
                await self._prove()
                await self._watch()
            else:
                await canary.open()
            await canary.spread()
        except NoSpareServer as problem:
            raise await self._asking_for_an_outage("There is no spare server", problem) from None
        except Problem as problem:
            raise await self._taken_back(problem) from None
        job.cancellable = False
        await job.edit(lambda backend, _: backend.put_in_force(job.spec))
        news = "is ready with the new settings" if self._changes else "has restarted"
        if self._plan.command == "rollback":
            news = f"is ready, and back on version {self._report.versions[1]}"
        title = f"{job.name} {news}"
        try:
            await canary.close()
        except LeftBehind as problem:
            raise LeftBehind(f"{title}. {problem.message}", *self._report.parts()) from None
        job.history = [*self._report.parts(), *self._changed("Changed")]
        outcome = await describe(job, booted, title, *self._report.warnings)
        former = self._report.versions[0]
        return RolledOut(**dict(outcome), former_version=former, measures=self._report.measures)

    async def _require_old_version(self) -> None:
        """Before a server is paid for, since there would be nothing to compare it with."""
        backend, _ = await self._job.read()
        try:
            server = await self._job.fleet.connect(backend)
            await server.require_healthy(backend.seconds_to_answer)
        except ServerError as error:
            why = "It does not answer us, so a new version could not be compared with it"
            raise await self._asking_for_an_outage(why, error) from None

    async def _prove(self) -> None:
        job, proof = self._job, self._proof

        async def compare_answers() -> list[Measurement]:
            work = proof.answers(job.run.backend_id, *await self._pair())
            return await job.run.unless_cancelled(work)

        async def compare_speed() -> list[Measurement]:
            return await job.run.unless_cancelled(proof.speed(*await self._pair()))

        async def is_simulated() -> bool:
            return (await (await self._canary.new()).describe()).simulated

        self._report.is_simulated = await job.run.step(is_simulated)
        await job.show("comparing its answers with the old version's")
        self._judge(await job.run.step(compare_answers), "The new version answers worse.")
        await job.show("comparing its speed with the old version's")
        self._judge(await job.run.step(compare_speed), "The new version did worse in a benchmark.")

    async def _watch(self) -> None:
        job, length = self._job, self._plan.watch
        watch = TrafficWatch(job, self._canary, self._report, self._plan.is_strict)
        baseline = await job.run.step(watch.baseline)
        await job.run.stop_if_cancelled()
        await self._canary.open()
        watched = await job.run.step(watch.until, await job.clock() + length, baseline)
        if watched.breakdown:
            self._report.add(watched.measures)
            raise Problem(f"The new version failed under traffic. {watched.breakdown}")
        self._judge(watched.measures, "The new version did worse under traffic.")
        seen = counted(watched.requests or 0, "request")
        if (watched.requests or 0) < verdict.LEAST_FOR_MEDIAN:
            seen += ", too few to judge its speed by"
        seen = "it publishes no metrics, so only probed" if watched.requests is None else seen
        self._report.note(f"Watched for {rough_duration(length)}: {seen}")

    def _judge(self, measures: Sequence[Measurement], finding: str) -> None:
        self._report.add(measures)
        if complaints := [measure.complaint() for measure in verdict.worse(measures)]:
            if self._plan.is_strict:
                raise Worse(finding, *map(Paragraph, complaints))
            self._report.warnings.append(f"{finding} It went ahead, as asked.")

    async def _versions(self) -> tuple[int, int]:
        backend, _ = await self._job.read()
        return backend.version, backend.number(self._job.spec)

    async def _pair(self) -> tuple[ModelServer, ModelServer]:
        """Named so that an error says which of the two it is about."""
        if not (serving := list((await self._canary.old()).values())):
            raise Problem("The old version has gone down, so there is nothing to compare with.")
        old, new = serving[0], await self._canary.new()
        old.name, new.name = "The old version", "The new version"
        return old, new

    async def _taken_back(self, problem: Problem) -> Problem:
        job = self._job
        evidence = [*problem.parts, *self._report.parts(), *self._changed("Tried")]
        job.cancellable, job.doing, job.history[:] = False, "Rolling back", evidence
        reason = reason_of(problem)
        failures = []
        for step in (self._canary.take_back, self._canary.close):
            try:
                await step()
            except Problem as failure:
                failures.append(failure)
        if failures:
            also = " ".join(failure.message for failure in failures)
            message = f"{problem.message} Rolling back failed too. {also}"
            return failures[0].reworded(message, *evidence, *failures[0].parts)
        if isinstance(problem, Cancelled):
            return Cancelled(problem.message, Paragraph("It serves with its former settings."))
        if isinstance(problem, LeftBehind):
            return problem.reworded(f"{job.name} was not changed. {problem.message}")
        if not self._changes:
            return problem.reworded(f"{job.name} serves as before. {reason}", *evidence)
        if isinstance(problem, Worse):
            evidence.append(Buttons([await self._again("Roll it out anyway", even_if_worse=True)]))
        if self._plan.command == "rollback":
            return RolledBack(f"{job.name} keeps the settings that it has. {reason}", *evidence)
        return RolledBack.after(problem, job.name, *evidence)

    async def _asking_for_an_outage(self, why: str, problem: Problem) -> Problem:
        backend, _ = await self._job.read()
        return OutageNeeded(
            f"{backend.name} was not changed. {why}. With --in-place it would be down for "
            f"{outage_in_words(backend)}. Go ahead?",
            Paragraph(problem.message),
            *problem.parts,
            Buttons([await self._again("Do it in place", in_place=True)]),
        )

    async def _again(self, label: str, **more: object) -> Button:
        backend: Backend = (await self._job.read())[0]
        return cards.button(label, self._plan.command, backend, **self._plan.arguments | more)

    def _changed(self, verb: str) -> list[Part]:
        return [Note(f"{verb}: {self._changes}")] if self._changes else []


def _canary_for(job: Job, report: RolloutReport) -> Canary:
    if revisions := job.platform.revisions:
        return RevisionCanary(job, report, revisions(job.fleet.google))
    return ServerCanary(job, report)
