"""Scoring a backend's answers, and choosing the prompts that its rollouts must answer."""

import asyncio
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, computed_field, model_validator
from sqlalchemy.orm import Session

from bench.answers import store
from bench.answers.scoring import (
    ANSWER_TOKENS,
    BUILT_IN,
    MOST_QUESTIONS,
    Exam,
    misses_in_words,
    score,
)
from bench.answers.store import BackendScore, PromptSet
from bench.files.prompts import read_prompts
from core.errors import UsageError
from core.messages import Bullets, Message, Note, Paragraph, Part, Table, Tone
from core.results import Result
from core.units import Count, counted
from deploy.backend import Backend
from deploy.fleet import Fleet
from deploy.planning.family import short_name
from handlers.call import Call
from handlers.declaration import BackendArgs, Form, Lowered, Role, command

Source = Literal["file", "stored", "built-in"]
SOURCES: dict[Source, str] = {
    "file": "Prompts from a file.",
    "stored": "The prompts stored for its rollouts.",
    "built-in": "The built-in prompts, which catch only garbage, empty answers and broken tool "
    "calls. For your own, give --prompts FILE, or in Slack attach the file.",
}


class EvalArgs(BackendArgs):
    other: Annotated[Lowered | None, Form.POSITIONAL] = Field(
        None, description="A second backend, to set beside it"
    )
    prompts: Annotated[Path | None, Form.FILE] = Field(
        None, description="JSON lines or CSV with `prompt` or `messages`, and optionally `expect`"
    )
    max_tokens: Count | None = Field(
        None, ge=1, le=8192, description=f"The longest answer. Default: {ANSWER_TOKENS}"
    )
    store: Annotated[bool, Form.CLI_ONLY] = Field(
        False, description="Keep these prompts, for the first backend's rollouts to answer"
    )
    forget: Annotated[bool, Form.CLI_ONLY] = Field(False, description="Delete its stored prompts")

    @model_validator(mode="after")
    def _one_thing(self) -> Self:
        if self.store and not self.prompts:
            raise ValueError("--store needs --prompts FILE")
        if self.forget and (self.prompts or self.other):
            raise ValueError("--forget takes one backend, and no prompts")
        return self


class Evaluated(Result):
    source: Source
    scores: list[BackendScore]
    stored: bool

    @computed_field  # type: ignore[prop-decorator]
    @property
    def backend(self) -> str:
        return self.scores[0].backend

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> int:
        return self.scores[0].passed

    @computed_field  # type: ignore[prop-decorator]
    @property
    def failed(self) -> int:
        return self.scores[0].failed

    def to_message(self) -> Message:
        noun = "prompt" if self.source == "built-in" else "line"
        is_pair = len(self.scores) > 1
        rows = [[s.backend, short_name(s.model), s.in_words()] for s in self.scores]
        parts: list[Part] = [Table(["Backend", "Model", "Passed"], rows)] if is_pair else []
        misses = [
            f"{each.backend} · {line}" if is_pair else line
            for each in self.scores
            for line in misses_in_words(each.misses, noun)
        ]
        parts += [Bullets(misses)] if misses else []
        if self.stored:
            parts.append(Paragraph(f"Stored: each rollout of {self.backend} must answer these."))
        is_simulated = any(each.simulated for each in self.scores)
        parts.append(Note(SOURCES[self.source] + " The engine is simulated." * is_simulated))
        title = ", ".join(f"{each.backend} passed {each.in_words()}" for each in self.scores)
        return Message(title, parts, Tone.WARNING if misses else Tone.GOOD)

    def what_changed(self) -> str:
        return f"stored {counted(self.passed + self.failed, 'prompt')}" if self.stored else ""


class PromptsForgotten(Result):
    backend: str

    def to_message(self) -> Message:
        built_in = Paragraph("Its rollouts answer only the built-in ones.")
        return Message(f"{self.backend} has no stored prompts now", [built_in], Tone.GOOD)

    def what_changed(self) -> str:
        return "deleted its stored prompts"


@command(
    "eval",
    uses=lambda s: (s.fleet,),
    role=Role.OPERATOR,
    needs_server=True,
    examples=["eval l4", "eval l4 v5e"],
)
async def evaluate(args: EvalArgs, call: Call, fleet: Fleet) -> Result:
    """Score a backend's answers, on your own prompts or a built-in set."""
    backend = await fleet.find(args.backend)
    backends = [backend, await fleet.find(args.other)] if args.other else [backend]
    if args.other and backends[1].id == backend.id:
        raise UsageError(f"That is {backend.name} twice. Name another backend, or only one.")

    def forget(session: Session) -> PromptsForgotten:
        store.forget_prompts(session, backend.id)
        return PromptsForgotten(backend=backend.name)

    if args.forget:
        return await call.commit(forget)
    source, prompts = await _chosen(args, call, backend)
    exam = prompts.exam() if prompts else BUILT_IN
    names = " and ".join(each.name for each in backends)
    await call.sink.working(f"Scoring {names}. This can take a few minutes…")
    scores = [await _score_of(fleet, each, exam) for each in backends]

    def keep(session: Session) -> Evaluated:
        for each in scores:
            store.add_score(session, exam, each)
        if args.store and prompts:
            store.keep_prompts(session, backend.id, prompts)
        return Evaluated(source=source, scores=scores, stored=args.store)

    return await call.commit(keep)


async def _chosen(args: EvalArgs, call: Call, backend: Backend) -> tuple[Source, PromptSet | None]:
    if args.prompts:
        prompts = await asyncio.to_thread(read_prompts, args.prompts, MOST_QUESTIONS)
        return "file", PromptSet(prompts=prompts, max_tokens=args.max_tokens or ANSWER_TOKENS)
    if stored := await call.read(lambda session: store.prompts_of(session, backend.id)):
        stored.max_tokens = args.max_tokens or stored.max_tokens
        return "stored", stored
    if args.max_tokens:
        raise UsageError(f"--max-tokens is for your own prompts, and {backend.name} has none.")
    return "built-in", None


async def _score_of(fleet: Fleet, backend: Backend, exam: Exam) -> BackendScore:
    server = await fleet.connect(backend)
    await server.require_ready(backend.seconds_to_answer)
    served = await server.describe()
    return BackendScore(
        **dict(await score(server, exam)),
        backend=backend.name,
        model=served.model,
        version=backend.version if backend.known_spec else None,
        spec=backend.known_spec,
        simulated=served.simulated,
    )
