"""Answers what is said to the bot in plain words."""

import asyncio
import re
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated

from pydantic import Field

from alerts import conversation
from alerts.advice.analysis import Analyst
from alerts.advice.analysts import may_see_logs
from alerts.advice.prompt import Case
from alerts.advice.screen import Screen, ScreenedAnswer
from alerts.cards.wording import QUOTED_LINES
from alerts.conversation import Turn
from alerts.incidents.incident import Incident
from core.errors import Problem
from core.messages import Button, Buttons, Message, Part, Prose
from core.results import MessageOnly, Result
from core.units import now
from deploy.backend import Backend
from diagnosis.logfiles import split_log
from handlers.answering import KeptAnswer, ScreenedSink, room_in, stream_answer
from handlers.call import AnswerSink, Call
from handlers.commands.note import add_note
from handlers.declaration import Args, Form, Role, command, commands
from handlers.guidance.next_steps import storable
from handlers.guidance.viewer import Viewer, form_button
from handlers.images import ABOUT_AN_IMAGE, image_part
from handlers.routing import steps
from handlers.routing.nearest import nearest_commands
from handlers.routing.picks import Picks, pick
from handlers.routing.picture import picture_of
from handlers.routing.steps import LookUp
from handlers.services import Services
from serving.chat import BAD_REQUEST
from serving.server import WAKING_SECONDS, ModelInfo, ServerError

NOT_DONE = "Nothing has been done yet."
ONLY_OWN_MODELS = " Logs and images go only to the team's own models."
# The room that is left for each, in the units of `room_in`.
CHARACTERS_PER_IMAGE = 1000
# Monitoring takes minutes to show that `ask` has woken a service, which then stays up for longer.
AWAKE_AFTER_ASK = timedelta(minutes=10)
# Without its colon, "note" may begin a question.
_NOTE = re.compile(r"note(?::|\s(?!.*\?$))(.*)", re.IGNORECASE | re.DOTALL)


class ConverseArgs(Args):
    images: Annotated[list[Path], Form.FILE] = Field([], description="For the model to look at")
    privately: bool = Field(False, description="People of another workspace could read the answer")
    text: Annotated[str, Form.REST] = Field("", description="What was said to the bot")


@command("converse", uses=lambda s: (s,), doors=["slack"], listed=False)
async def converse(args: ConverseArgs, call: Call, services: Services) -> Result:
    """Answer a mention in its thread. In an incident's thread, the model is told about it."""
    address = call.origin.address
    incident, asked = await call.read(lambda session: conversation.topic(session, address))
    if incident and (noted := _NOTE.fullmatch(args.text)):
        await services.access.require_operator(call.origin, "add a note")
        notes = services.incidents.notes
        return await add_note(replace(call, action="note"), notes, incident.id, noted[1])
    talk = _Talk(
        args, call, services, incident, await Viewer.of(call.origin.actor, services.access)
    )
    return await talk.with_backend(asked) if asked else await talk.about_the_fleet()


def _as_its_thread_shows(case: Case) -> Case:
    """For an answer that a member may read, since a model can repeat whatever it was told."""
    quoted = case.finding.evidence[:QUOTED_LINES]
    return replace(case, finding=replace(case.finding, evidence=quoted, excerpt=quoted))


class _Talk:
    def __init__(
        self,
        args: ConverseArgs,
        call: Call,
        services: Services,
        incident: Incident | None,
        viewer: Viewer,
    ) -> None:
        self._call, self._services, self._fleet = call, services, services.fleet
        self._incident, self._viewer = incident, viewer
        self._may_wake = Role.OPERATOR in viewer.roles
        self._question = args.text or ABOUT_AN_IMAGE
        self._images = list(map(image_part, args.images))
        self._is_private = args.privately
        self._earlier: list[Turn] = []

    async def with_backend(self, name: str) -> MessageOnly:
        """Under `ask`, the talk is with that backend's model, and about anything."""
        backend, info = await self._fleet.find(name), None
        if not (self._may_wake or await self._is_awake_under_ask(backend)):
            raise await self._left_asleep(name)
        server = await self._fleet.connect(backend)
        with self._services.allowance.turn(self._viewer.user, name, len(self._question)):
            with suppress(TimeoutError):  # It may be asleep, and take minutes to wake.
                patience = self._services.settings.timing.ack.total_seconds()
                info = await asyncio.wait_for(server.describe(), patience)
            await self._read_the_thread()
            opening = [{"role": "system", "content": conversation.ROLE}]
            return await self._answer(backend, info, opening, self._question)

    async def about_the_fleet(self) -> MessageOnly:
        call, analysts, incident = self._call, self._services.incidents.analysts, self._incident
        if incident:
            analyst = await analysts.choose(incident.backend_id)
            advice = " The rules' diagnosis above needs none."
        else:
            # From a phone, a log often comes as a screenshot.
            may_be_log = bool(self._images) or await self._quotes_a_log(self._question)
            analyst = await analysts.choose_for_chat(only_own=may_be_log)
            advice = ONLY_OWN_MODELS if may_be_log else ""
        if analyst is None:
            lack = ", so nothing has looked at the image" if self._images else ""
            raise await self._with_nearest(f"No model can answer now{lack}.{advice}")
        name = analyst.backend.name
        if analyst.is_asleep and not self._may_wake:
            raise await self._left_asleep(name)
        async with AsyncExitStack() as stack:
            stack.enter_context(
                self._services.allowance.turn(self._viewer.user, name, len(self._question))
            )
            if analyst.is_asleep:
                await call.sink.working(f"Waking {name}, which takes a few minutes…")
                if incident:
                    await stack.enter_async_context(analysts.calling(analyst))
            await self._read_the_thread()
            try:
                if analyst.is_asleep:
                    await analyst.server.require_ready(WAKING_SECONDS)
                info = await analyst.server.describe(analyst.timeout)
                return await self._route(analyst, info)
            except ServerError as failure:
                if call.sink.shown:
                    raise
                raise await self._with_nearest(failure.message) from None

    async def _route(self, analyst: Analyst, info: ModelInfo) -> MessageOnly:
        """The commands are picked before any result is read, so that no log can choose them."""
        call, services, fleet = self._call, self._services, self._fleet
        room = room_in(info)[1] - len(self._question)
        topic = f"\nThis thread is about {self._incident.name}." if self._incident else ""
        picture = await call.read(lambda s: picture_of(s, fleet, self._question + topic))
        picture = picture[: max(0, room // 3)] + topic
        is_trusted = await may_see_logs(analyst.backend, services.settings)
        earlier = "\n".join(turn["content"] for turn in self._earlier)
        if not is_trusted and await self._quotes_a_log(earlier):
            self._earlier = []  # The answers may quote it too.
        picks = await self._pick(analyst, info, picture)
        offers = await call.read(lambda s: steps.offered(s, fleet, self._viewer, picks.offers))
        is_a_change = any(commands()[offer.command].changes for offer in picks.offers)
        if is_a_change and not (picks.reads or self._incident):
            return await self._offer(offers)
        if picks.reads:
            await call.sink.working(f"Running {', '.join(read.label for read in picks.reads)}…")
        looks = await asyncio.gather(
            *(steps.look_up(services, call.origin, read, is_trusted) for read in picks.reads)
        )
        self._is_private |= any(look.is_private for look in looks)
        results = steps.results_text(looks, room // (3 if self._incident else 2))
        question = conversation.with_results(self._question, results, is_offering=is_a_change)
        case = await self._case(looks)
        opening = conversation.about_the_fleet(picture)
        if self._incident and case:
            may_quote_log = self._is_private and self._viewer.may("logs")
            told = case if may_quote_log else _as_its_thread_shows(case)
            opening = conversation.briefing(self._incident, told, max(0, room - len(results)))
        below = [*steps.what_ran(looks), *offers]
        return await self._answer(analyst.backend, info, opening, question, case, below)

    async def _quotes_a_log(self, text: str) -> bool:
        rules = await asyncio.to_thread(self._fleet.catalogue)
        return await asyncio.to_thread(conversation.quotes_a_log, text, rules)

    async def _pick(self, analyst: Analyst, info: ModelInfo, picture: str) -> Picks:
        if self._images:
            return Picks([], [])
        room, timeout = room_in(info)[1], analyst.timeout
        try:
            return await pick(analyst.server, picture, self._earlier, self._question, room, timeout)
        except ServerError as refusal:
            if refusal.status not in BAD_REQUEST:
                raise
            return Picks([], [])  # It knows no JSON schema, or its context is tiny. It can talk.

    async def _case(self, looks: list[LookUp]) -> Case | None:
        """Whatever log the model reads, which may steer it."""
        incident, logs = self._incident, "\n".join(look.text for look in looks if look.shows_logs)
        if not (incident or logs):
            return None
        rules = await asyncio.to_thread(self._fleet.catalogue)
        if incident:
            investigator = self._services.incidents.investigator
            return await self._call.read(lambda s: investigator.case_of(s, incident, rules))
        return Case(await asyncio.to_thread(rules.diagnose, split_log(logs)), rules)

    async def _answer(
        self,
        backend: Backend,
        info: ModelInfo | None,
        opening: list[Turn],
        question: str,
        case: Case | None = None,
        below: list[Part] | None = None,
    ) -> MessageOnly:
        tokens, room = room_in(info)
        room -= CHARACTERS_PER_IMAGE * len(self._images)
        turns = conversation.as_chat(opening, self._earlier, question, room)
        kept = KeptAnswer()
        sink: AnswerSink = kept if self._is_private else self._call.sink
        await stream_answer(
            ScreenedSink(sink, ScreenedAnswer(Screen(case))) if case else sink,
            self._fleet,
            backend,
            conversation.with_images(turns, self._images),
            None,
            max_tokens=min(tokens, self._services.settings.ask.max_output_tokens),
            below=below or [],
        )
        return MessageOnly(card=kept.to_message())

    async def _offer(self, offers: list[Part]) -> MessageOnly:
        """In our own words, since a model might say that it is done."""
        if not self._is_private:
            await self._call.sink.begin(None)
            await self._call.sink.write(NOT_DONE)
            await self._call.sink.end(offers)
        return MessageOnly(card=Message("", [Prose(NOT_DONE), *offers]))

    async def _read_the_thread(self) -> None:
        slack, address = self._fleet.core.slack, self._call.origin.address
        if slack and address.thread_ts:
            self._earlier = await conversation.earlier_turns(slack, address)

    async def _is_awake_under_ask(self, backend: Backend) -> bool:
        asked_at = datetime.fromtimestamp(float(self._call.origin.address.thread_ts or 0), UTC)
        if not backend.scales_to_zero or now() - asked_at < AWAKE_AFTER_ASK:
            return True
        return await self._services.observer.is_awake(backend)

    async def _left_asleep(self, name: str) -> Problem:
        """A passing word must not start a bill. `ask` does, for whoever means to."""
        kept = storable(commands()["ask"], {"on": name, "prompt": self._question})
        return await self._with_nearest(
            f"{name} is asleep and bills once it is woken, so only an operator's mention wakes it.",
            form_button(f"Wake {name} and ask…", "ask", **kept),
        )

    async def _with_nearest(self, reason: str, *more: Button) -> Problem:
        names = [backend.name for backend in await self._call.read(self._fleet.all)]
        about = f" {self._incident.name}" if self._incident else ""
        nearest = nearest_commands(self._question + about, names, self._viewer)
        return Problem(f"{reason} These commands may help.", Buttons([*nearest, *more]))
