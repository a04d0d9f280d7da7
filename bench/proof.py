"""What a new version must pass before it gets traffic. A rollout is handed this."""

from bench.answers import store
from bench.answers.scoring import BUILT_IN, Exam, misses_in_words, score, together
from bench.load.process import generate_load
from bench.load.protocol import LoadPlan, Skipped
from core.errors import Problem
from core.runtime import Core
from core.schedules import Schedule
from deploy.rollout import verdict
from deploy.rollout.verdict import Measurement, Pace
from serving.server import ModelServer

# Light, since the old server has callers, and short enough for the least context.
USERS, REQUESTS, CONTEXT, OUTPUT_TOKENS = 2, 8, 192, 32
TIMEOUT_SECONDS = 120
# A version is slower only if it is so every time.
BENCHMARK_TRIES = 3


class RolloutProof:
    def __init__(self, core: Core) -> None:
        self._database, self._margins = core.database, core.settings.rollout
        self.schedules = [Schedule("prompts", core.settings.money.review, self._forget_deleted)]

    async def answers(
        self, backend_id: str, old: ModelServer, new: ModelServer
    ) -> list[Measurement]:
        stored = await self._database.read(lambda s: store.prompts_of(s, backend_id))
        measures = [await self._score_both("Built-in", "prompt", BUILT_IN, old, new)]
        if stored:
            measures.append(await self._score_both("Prompts", "line", stored.exam(), old, new))
        return measures

    async def speed(self, old: ModelServer, new: ModelServer) -> list[Measurement]:
        for _ in range(BENCHMARK_TRIES):
            # At once, so that whatever slows this process slows both.
            before, after = await together(_pace(old), _pace(new))
            measures = verdict.of_benchmark(before, after, self._margins)
            if not verdict.worse(measures):
                break
        return measures

    async def _score_both(
        self, name: str, noun: str, exam: Exam, old: ModelServer, new: ModelServer
    ) -> Measurement:
        before, after = await together(score(old, exam), score(new, exam))
        total = len(exam.questions)
        measure = verdict.of_answers(name, before.passed, after.passed, total, self._margins)
        known = {miss.line for miss in before.misses}
        fresh = misses_in_words([miss for miss in after.misses if miss.line not in known], noun)
        return measure.model_copy(update={"detail": " ".join(f"{line}." for line in fresh)})

    async def _forget_deleted(self) -> None:
        await self._database.write(store.forget_prompts_of_the_deleted)


async def _pace(server: ModelServer) -> Pace:
    plan = LoadPlan(
        url=server.chat_url,
        proxy=server.proxy,
        model=await server.served_name(),
        headers=await server.headers(),
        concurrency=USERS,
        context=CONTEXT,
        requests=REQUESTS,
        output_tokens=OUTPUT_TOKENS,
        timeout_s=TIMEOUT_SECONDS,
        goodput_ttft_ms=0,
        goodput_tpot_ms=0,
    )
    outcome = await generate_load(plan, server.headers, lambda finished: None)
    if isinstance(outcome, Skipped):
        raise Problem(f"The short benchmark could not run on {server.name}: {outcome.reason}.")
    figures = outcome.figures
    return Pace(
        figures["failed"] / REQUESTS, figures.get("p50_ttft_ms"), figures.get("p50_tpot_ms")
    )
