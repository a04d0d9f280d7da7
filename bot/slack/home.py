"""Draws Home inside Slack's 100 blocks, and publishes it."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress

from bot.slack.forms import blocks_of, plain_text
from bot.slack.redraws import Redraws
from bot.slack.runner import Runner, Work
from core.database import OUTAGES
from core.errors import Problem, Refused, Transient, unexpected
from core.messages import Bullets, Button, Buttons, Message, Note, Paragraph, Part, when
from core.migrations import NewerSchema
from core.operations import ledger
from core.operations.started import Started
from core.outbox.buttons import store_buttons
from core.slack.blocks import Block
from core.units import now
from deploy.observer import Observation
from handlers.guidance.home import Home, Tile, read_home
from handlers.guidance.viewer import Viewer, form_button
from handlers.services import Services

REFRESH = "refresh"
MOST_BLOCKS = 100
# The others take one block each, with a button that leads to their actions.
MOST_WITH_BUTTONS = 12
MOST_DETAILS = 4


class HomeTab:
    def __init__(self, services: Services, runner: Runner, redraws: Redraws) -> None:
        self._services = services
        self._runner = runner
        self._redraws = redraws
        self._followers: set[asyncio.Task[None]] = set()

    def refresh(self, user: str, team: str | None) -> None:
        self._redraws.start(user, self._refresh(user, team))

    def follow(self, work: Work, user: str, team: str | None) -> None:
        """Redraws once a tap's command has run, and again when the operation that it began ends."""
        follower = asyncio.create_task(self._follow(work, user, team))
        self._followers.add(follower)
        follower.add_done_callback(self._followers.discard)

    def close(self) -> None:
        for task in self._followers:
            task.cancel()

    async def _follow(self, work: Work, user: str, team: str | None) -> None:
        await asyncio.wait([work])
        self.refresh(user, team)
        if work.cancelled() or work.exception() or not isinstance(begun := work.result(), Started):
            return
        core = self._services.core
        with suppress(NewerSchema, *OUTAGES):
            while begun.operation in {one.id for one in await core.database.read(ledger.running)}:
                await asyncio.sleep(core.settings.timing.poll.total_seconds())
        self.refresh(user, team)

    async def _refresh(self, user: str, team: str | None) -> None:
        try:
            await self._show(user, team)
        except Exception as error:
            # Or the last Home would stay, and pass for current.
            await self._publish(user, blocks_of(_as_problem(error).to_message()))

    async def _show(self, user: str, team: str | None) -> None:
        """First from the observer's samples, which takes no time, and then from a fresh look."""
        services, database = self._services, self._services.core.database
        if await self._runner.is_outsider(user, team):
            raise Refused("gemma-ops answers only people of its own workspace.")
        viewer = await Viewer.of(user, services.access)

        async def show(looks: Mapping[str, Observation], shown: Home | None = None) -> Home:
            home = await database.read(lambda s: read_home(s, services.fleet, viewer, looks))
            if home != shown:
                blocks, buttons = draw(home)
                await database.write(lambda s: store_buttons(s, Message("", [Buttons(buttons)])))
                await self._publish(user, blocks)
            return home

        shown = await show({})
        backends = await database.read(services.fleet.all)
        await show(await services.observer.look_at_replicas(backends), shown)

    async def _publish(self, user: str, blocks: Sequence[Block]) -> None:
        (as_of,) = blocks_of(Message("", [Paragraph(["As of ", when(now())])]))
        refresh = {"type": "button", "text": plain_text("Refresh"), "action_id": REFRESH}
        view = {"type": "home", "blocks": [as_of | {"accessory": refresh}, *blocks]}
        await self._redraws.send(user, "views_publish", user_id=user, view=view)


def draw(home: Home) -> tuple[list[Block], list[Button]]:
    """The blocks, with room for one more, and the buttons in them."""
    offered: list[Button] = []

    def drawn(*parts: Part) -> list[Block]:
        message = Message("", parts)
        offered.extend(message.buttons())
        return blocks_of(message)

    def in_full(tile: Tile) -> list[Block]:
        details = drawn(*tile.details)[:MOST_DETAILS]
        return [*drawn(Bullets(tile.lines, "none")), *details, *drawn(Buttons(tile.buttons))]

    def in_one_block(tile: Tile) -> Block:
        words, *_, row = drawn(Bullets(tile.lines, "none"), Buttons(tile.buttons[-1:]))
        return words | {"accessory": row["elements"][0]}

    needs = [block for tile in home.needs for block in in_full(tile)]
    top = [
        _header("Needs you"),
        *(needs or drawn(Note("Nothing right now."))),
        _header("Backends"),
        *drawn(Buttons(home.shortcuts)),
        *([] if home.backends else drawn(Note("No backends yet."))),
    ]
    bottom = [_header("Spend"), *drawn(*home.spend)]
    room = MOST_BLOCKS - len(top) - len(bottom) - 2
    shown, left_out = home.backends[:room], len(home.backends[room:])
    with_buttons = min(MOST_WITH_BUTTONS, room - len(shown))
    middle = [block for tile in shown[:with_buttons] for block in in_full(tile)]
    middle += map(in_one_block, shown[with_buttons:])
    if left_out:
        middle.append(in_one_block(Tile([f"And {left_out} more"], [form_button("Find…", "menu")])))
    return [*top, *middle, *bottom], offered


def _header(text: str) -> Block:
    return {"type": "header", "text": plain_text(text)}


def _as_problem(error: Exception) -> Problem:
    if isinstance(error, OUTAGES):
        return Transient("Home cannot be shown: the database is not answering. Try again.")
    return error if isinstance(error, Problem) else unexpected(error, "drawing of Home")
