import asyncio
from pathlib import Path
from typing import Annotated

from pydantic import Field

from deploy.fleet import Fleet
from handlers.answering import room_in
from handlers.call import Call
from handlers.declaration import BackendArgs, Form, Role, command
from handlers.routing import evaluation
from handlers.routing.evaluation import EXAMPLE_FLEET, QUESTIONS, RoutingScore
from handlers.routing.picks import Picks, pick
from handlers.routing.picture import picture_of


class RoutingArgs(BackendArgs):
    questions: Annotated[Path | None, Form.FILE] = Field(
        None, description='JSON lines about your own fleet, with "question" and a list "expect"'
    )


@command("routing", uses=lambda s: (s.fleet,), role=Role.OPERATOR, examples=["routing l4"])
async def routing(args: RoutingArgs, call: Call, fleet: Fleet) -> RoutingScore:
    """Score how well a backend's model turns plain words into commands."""
    cases = await asyncio.to_thread(evaluation.read_questions, args.questions or QUESTIONS)
    backend = await fleet.find(args.backend)
    server = await fleet.connect(backend)
    await call.sink.working(f"Scoring {backend.name}. This can take a few minutes…")
    await server.require_ready(backend.seconds_to_answer)
    info = await server.describe()
    timeout = fleet.core.settings.alerts.model_timeout.total_seconds()

    async def picks_for(question: str) -> Picks:
        picture = EXAMPLE_FLEET
        if args.questions:
            picture = await call.read(lambda session: picture_of(session, fleet, question))
        return await pick(server, picture, [], question, room_in(info)[1], timeout)

    return evaluation.scored(
        await evaluation.attempt_all(cases, picks_for),
        backend=backend.name,
        model=info.model,
        simulated=info.simulated,
        is_built_in=not args.questions,
    )
