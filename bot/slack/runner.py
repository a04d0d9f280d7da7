"""Runs a command for someone in Slack, and gets the outcome to them, however they asked."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from bot.slack import forms
from bot.slack.progress import ProgressNote
from bot.slack.replies import Replies
from bot.slack.streaming import StreamedAnswer, Streams
from bot.slack.visit import View, Visit
from core.database import OUTAGES
from core.errors import Problem, UsageError, unexpected
from core.events import is_new
from core.messages import Button, Buttons, Message, Note, Tone
from core.migrations import NewerSchema
from core.operations.started import Started
from core.origin import Address, Origin
from core.outbox.tables import StoredButton
from core.slack.client import Slack, SlackError
from handlers.approvals import AwaitingApproval
from handlers.buttons import button_for
from handlers.call import InputNeeded
from handlers.declaration import Command, Role, commands
from handlers.dispatch import dispatch, not_confirmed
from handlers.guidance.form import CommandForm
from handlers.guidance.next_steps import MENU, after_problem, is_dead_end, with_steps
from handlers.guidance.viewer import FORM, Viewer
from handlers.services import Services

log = logging.getLogger(__name__)

# None when the person has already seen it, or it is on its way to the conversation.
Outcome = Message | Started | AwaitingApproval | Problem | View | None
Work = asyncio.Task[Outcome]
T = TypeVar("T")
REPLY_SECONDS = 0.5
SENT_DIRECTLY = Message("Not everyone here may read this, so it is in our direct messages.")
FORM_CLOSED = Problem(
    "Nothing was done: the form needed another look, but had closed. Open it again.",
    Buttons([MENU]),
)


class Runner:
    def __init__(self, services: Services, slack: Slack, identity: Mapping[str, str]) -> None:
        self._services = services
        self._slack = slack
        self._team, self._is_on_grid = identity["team_id"], bool(identity.get("enterprise_id"))
        self._commands: set[Work] = set()
        self._answers: set[asyncio.Task[Any]] = set()
        self.ack_seconds = services.settings.timing.ack.total_seconds()
        self.replies = Replies(services.core, slack)
        self.streams = Streams(services.core, slack, self._team)

    def start(self, work: Coroutine[Any, Any, Outcome]) -> Work:
        return _spawn(self._commands, work)

    def in_background(self, answering: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        return _spawn(self._answers, answering)

    async def finish(self, work_seconds: float, apology_seconds: float) -> None:
        """Waits for commands and their replies, then stops the rest and lets their askers know."""
        if under_way := self._commands | self._answers:
            await asyncio.wait(under_way, timeout=work_seconds)
        for work in self._commands:
            work.cancel()
        self.replies.stop_waiting_for_buttons()
        if self._answers:
            await asyncio.wait(self._answers, timeout=apology_seconds)
        for task in self._commands | self._answers:
            task.cancel()
        for sender in self.streams.senders:
            sender.cancel()  # Another instance ends what it leaves open.

    def press(self, action: Mapping[str, Any], visit: Visit) -> tuple[Work, asyncio.Event]:
        """Runs a button's command. The event is set once there is no change left to record."""
        settled = asyncio.Event()

        async def run_stored() -> Outcome:
            value = str(action.get("value"))[:64].replace("\0", "")
            button = await self._services.core.database.read(lambda s: s.get(StoredButton, value))
            if button is None or button.command not in commands():
                return UsageError(
                    "That button no longer works. Type the command instead.", Buttons([MENU])
                )
            command = commands()[button.command]
            if not command.changes:
                settled.set()
            return await self.attempt(command, button.arguments, visit)

        work = self.start(run_stored())
        work.add_done_callback(lambda _: settled.set())
        return work, settled

    async def question(self, command: Command, arguments: Mapping[str, Any], visit: Visit) -> None:
        await self.once(
            lambda: self.answer(self.start(self.attempt(command, arguments, visit)), visit), visit
        )

    async def once(
        self, answer: Callable[[], Awaitable[None]], visit: Visit, event: str | None = None
    ) -> None:
        """Slack can deliver an event twice. Only the first gets an answer."""
        try:
            if event and not await self._services.core.database.write(lambda s: is_new(s, event)):
                return
            async with self.streams.answers.owing(visit.address):
                await answer()
        except OUTAGES:
            await self.replies.privately(visit.private_address, not_confirmed().to_message())
        except NewerSchema as refusal:
            await self.replies.privately(visit.private_address, refusal.to_message())

    async def attempt(
        self,
        command: Command,
        arguments: Mapping[str, Any],
        visit: Visit,
        note: ProgressNote | None = None,
    ) -> Outcome:
        if visit.dialog and command.name == FORM:
            visit.dialog.is_expected = True
        address = self._address_for(command, visit)
        privately = partial(self.replies.privately, visit.private_address)
        sink = StreamedAnswer(self.streams, address, privately, note, visit.is_from_home)
        origin = Origin(visit.user, "slack", address)
        is_outsider = await self.is_outsider(visit.user, visit.team)
        try:
            result = await dispatch(self._services, command, arguments, origin, sink, is_outsider)
        except InputNeeded as needed:
            if visit.dialog:
                return forms.prompt_view(needed, command.name, arguments, visit)
            go_on = button_for(command, f"{needed.submit}…", arguments)
            return with_steps(needed.to_message(), [go_on])
        except Problem as problem:
            if sink.shown or is_outsider:
                return None if sink.shown else problem
            steps = await self._next_steps(problem, command, arguments, visit)
            return problem.reworded(problem.message, *with_steps(problem.to_message(), steps).parts)
        if sink.shown:
            return None
        if isinstance(result, Started | AwaitingApproval):
            return result
        if isinstance(result, CommandForm) and visit.dialog:
            return forms.form_view(result, visit, self._slack.reads_files)
        message = result.to_message()
        if failure := result.failure():
            steps = await self._next_steps(Problem(failure), command, arguments, visit)
            message = with_steps(message, steps)
        elif not command.changes and is_dead_end(message):
            message = with_steps(message, [MENU])
        return self._share_files(message, command, address) if message.files else message

    async def is_outsider(self, user: str, team: str | None) -> bool:
        """A shared channel's payload may name no workspace, or on a Grid any of the person's."""
        if team == self._team or (team and not self._is_on_grid):
            return team != self._team
        try:
            profile = (await self._slack.call("users_info", user=user))["user"] or {}
        except SlackError as error:
            log.warning("Could not look up %s, who counts as an outsider: %s", user, error.code)
            return True
        on_grid = profile.get("enterprise_user", {}).get("teams", ())
        return self._team not in (profile.get("team_id"), *on_grid)

    async def answer(self, work: Work, visit: Visit, is_late: bool = False) -> None:
        if message := await self.reply_to(work, visit, is_late):
            if visit.is_from_home:
                await self.replies.directly(visit.address, message)
            else:
                await self.replies.privately(visit.private_address, message)

    async def reply_to(self, work: Work, visit: Visit, is_late: bool = False) -> Message | None:
        """Shows what belongs in a modal, and returns what is left to say in private."""
        dialog = visit.dialog
        if dialog and (dialog.is_expected or visit.answers_in_dialog):
            await asyncio.wait([work], timeout=self.ack_seconds / 4)
            if not work.done():
                with suppress(SlackError):
                    await dialog.show(forms.answer_view(forms.WORKING, visit))
        await asyncio.wait([work])
        outcome = outcome_of(work)
        if dialog and (isinstance(outcome, dict) or visit.answers_in_dialog):
            try:
                await dialog.show(await self.as_view(outcome, visit))
                return None
            except SlackError as error:
                if isinstance(outcome, dict) and error.code != "not_found":
                    refusal = f"Slack did not open the form ({error.code}). Try again."
                    return Problem(refusal, Buttons([MENU])).to_message()
        if isinstance(outcome, dict) and dialog is None:
            return FORM_CLOSED.to_message()
        if outcome is None or isinstance(outcome, dict):
            return None
        if self._has_own_message(outcome, visit) and not is_late:
            return None
        return outcome if isinstance(outcome, Message) else outcome.to_message()

    async def as_view(self, outcome: Outcome, visit: Visit) -> View:
        if isinstance(outcome, dict):
            return outcome
        if outcome is None:
            place = "our direct messages" if visit.is_from_home else "the conversation"
            return forms.answer_view(Message(f"The answer is in {place}."), visit)
        message = outcome if isinstance(outcome, Message) else outcome.to_message()
        if isinstance(outcome, Started):
            place = "the conversation"
            if visit.is_from_home:
                has_channel = self._services.core.team_channel.channel
                place = "the alerts channel" if has_channel else "our direct messages"
            progress = Button("Progress", "operations", {"operation": outcome.operation})
            note = Note(f"Its message in {place} will say how it ends.")
            message = Message(message.title, [note, Buttons([progress])], Tone.WORKING)
        return forms.answer_view(await self.replies.with_live_buttons(message), visit)

    async def _next_steps(
        self, problem: Problem, command: Command, arguments: Mapping[str, Any], visit: Visit
    ) -> list[Button]:
        services = self._services
        if any(problem.to_message().buttons()) or isinstance(problem.__cause__, OUTAGES):
            return []
        viewer = await Viewer.of(visit.user, services.access)
        try:
            return await services.core.database.read(
                lambda s: after_problem(s, services.fleet, viewer, command, arguments, problem)
            )
        except (NewerSchema, *OUTAGES):
            return []

    def _address_for(self, command: Command, visit: Visit) -> Address:
        """A change made from Home is the team's news, as one that is typed in a channel is."""
        team = self._services.core.team_channel
        is_news = visit.is_from_home and command.changes and team.channel
        return replace(team, user=visit.user) if is_news else visit.address

    def _share_files(self, message: Message, command: Command, address: Address) -> Message | None:
        """Slack has no private file in a channel, so one that needs a role goes to the asker."""
        if command.role is Role.MEMBER:
            self.in_background(self.replies.openly(address, message))
            return None
        self.in_background(self.replies.directly(address, message))
        return SENT_DIRECTLY

    def _has_own_message(self, outcome: Outcome, visit: Visit) -> bool:
        if isinstance(outcome, AwaitingApproval):
            is_here = self._services.settings.slack.channel in (None, visit.address.channel)
            return is_here and not outcome.is_repeat and not visit.address.thread_ts
        return isinstance(outcome, Started)


def outcome_of(work: Work) -> Outcome:
    if work.cancelled():
        return Problem("The bot restarted before it could finish. Try again.")
    try:
        return work.result()
    except Problem as problem:
        return problem
    except OUTAGES:
        return not_confirmed()
    except Exception as error:
        return unexpected(error, "command")


def _spawn(tasks: set[asyncio.Task[T]], work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    task = asyncio.create_task(work)
    tasks.add(task)
    task.add_done_callback(tasks.discard)
    return task
