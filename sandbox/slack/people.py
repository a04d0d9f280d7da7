"""What a person can do in Slack. Each action returns once the bot has acked, or failed to."""

from collections.abc import Mapping, Sequence

from sandbox.slack import payloads
from sandbox.slack.arguments import Arguments, Json, Refusal
from sandbox.slack.delivery import Delivery
from sandbox.slack.messages import Content, File, Message
from sandbox.slack.methods.views import read_view
from sandbox.slack.modals import Entry, Modal, Screen
from sandbox.slack.responses import respond
from sandbox.slack.state import Exchange, SlackCall, State
from sandbox.slack.text import encode_typed, escape
from sandbox.slack.workspace import BOT, OPS, SLACKBOT, TEAM


class NotPossible(Exception):
    """Slack's own client would not let this person do that."""


class Person:
    """`via`, wherever it appears, picks one of several request URLs."""

    def __init__(self, slack: State, delivery: Delivery, user: str) -> None:
        if user not in slack.workspace.users:
            raise NotPossible(f"There is no user {user}.")
        self.id = user
        self._slack = slack
        self._delivery = delivery

    @property
    def messages(self) -> list[Message]:
        return self._slack.messages(visible_to=self.id)

    @property
    def modal(self) -> Modal | None:
        return next((each for each in reversed(self._slack.modals) if each.user == self.id), None)

    @property
    def home(self) -> Screen | None:
        return self._slack.homes.get(self.id)

    async def types(
        self, line: str, channel: str = OPS, *, escaped: bool = True, via: str | None = None
    ) -> Exchange:
        """Runs a slash command. With `escaped` false, its text reaches the bot untouched."""
        workspace = self._slack.workspace
        command, text = [*line.split(maxsplit=1), "", ""][:2]
        if command not in workspace.commands:
            raise NotPossible(f"{command} is not a valid command.")
        if workspace.users[self.id].team != TEAM:
            raise NotPossible(f"People from another organisation cannot run {command}.")
        exchange = self._begin(channel)
        encoded = encode_typed(text, workspace, labels=True) if escaped else text
        exchange.payload = payloads.slash_command(self._slack, exchange, command, encoded)
        await self._delivery.send("slash_commands", exchange, via)
        if exchange.ack.get("response_type") == "in_channel":
            echo = Content(encode_typed(line, workspace, labels=False))
            self._slack.post(channel, echo, user=self.id)
        if exchange.ack.get("text") or exchange.ack.get("blocks"):
            try:
                respond(self._slack, exchange, Arguments(exchange.ack))
            except Refusal as refusal:
                self._refuse_ack(exchange, refusal)
        self._report_failure(exchange, command)
        return exchange

    async def clicks(
        self, message: Message, label: str, *, value: str | None = None, via: str | None = None
    ) -> Exchange:
        """Clicks the first button with this label. `value` forges the one it carries."""
        if label not in message.buttons:
            raise NotPossible(f"No button {label!r} on {message!r}.")
        block_id, button = message.button_elements()[message.buttons.index(label)]
        forged = {} if value is None else {"value": value}
        return await self.clicks_element(message, block_id, button | forged, via=via)

    async def clicks_element(
        self, message: Message, block_id: str, button: Json, *, via: str | None = None
    ) -> Exchange:
        """Clicks one of `message.button_elements()`, even if an edit has since removed it."""
        if not self._slack.can_see(self.id, message):
            raise NotPossible(f"{self.id} cannot see {message!r}.")
        exchange = self._begin(message.channel, message)
        action = {key: part for key, part in button.items() if key != "confirm"}
        action["block_id"] = block_id
        exchange.payload = payloads.click(self._slack, exchange, message, action)
        await self._delivery.send("interactive", exchange, via)
        self._report_failure(exchange, "The button")
        return exchange

    async def opens_home(self, tab: str = "home") -> Exchange:
        workspace = self._slack.workspace
        if tab == "home" and not workspace.has_home_tab:
            raise NotPossible("The app has no Home tab.")
        exchange = self._begin(workspace.bot_dm(self.id).id)
        if "app_home_opened" in workspace.events:
            exchange.payload = payloads.home_opened(exchange, tab)
            await self._delivery.send_event(exchange)
        return exchange

    async def taps(self, screen: Screen | None, label: str, value: str | None = None) -> Exchange:
        """Taps a button of their Home or modal: the first with this label, or with this value."""
        if screen is None or screen.user != self.id:
            raise NotPossible(f"That is not on the screen of {self.id}.")
        for shown, (block_id, button) in zip(screen.buttons, screen.button_elements(), strict=True):
            if shown == label and value in (None, button.get("value")):
                return await self._act_in(screen, button | {"block_id": block_id})
        raise NotPossible(f"No button {label!r} among {screen.buttons}.")

    async def chooses(self, block_id: str, entry: Entry) -> Exchange | None:
        """Picks, ticks, or types and presses Enter. The bot hears of it only if it asked to."""
        if (modal := self.modal) is None or (block := modal.input(block_id)) is None:
            raise NotPossible(f"{self.id} sees no field {block_id!r}.")
        modal.fill({block_id: entry})
        if not block.get("dispatch_action"):
            return None
        ((action_id, state),) = modal.state()[block_id].items()
        return await self._act_in(modal, state | {"block_id": block_id, "action_id": action_id})

    async def uses_shortcut(self, message: Message, name: str) -> Exchange:
        shortcuts = self._slack.workspace.shortcuts
        if name not in shortcuts or not self._slack.can_see(self.id, message):
            raise NotPossible(f"{self.id} has no shortcut {name!r} on that message.")
        exchange = self._begin(message.channel)
        exchange.payload = payloads.shortcut(self._slack, exchange, message, shortcuts[name])
        await self._delivery.send("interactive", exchange)
        self._report_failure(exchange, name)
        return exchange

    async def submits(self, values: str | Mapping[str, Entry] | None = None) -> Exchange:
        """Submits the open modal: values by block id, or a string for its first input.

        A modal that is refused stays open, with `errors` set.
        """
        modal = self.modal
        if modal is None or "submit" not in modal.view:
            raise NotPossible(f"{self.id} has no modal to submit.")
        if isinstance(values, str):
            values = {modal.inputs[0]["block_id"]: values}
        modal.fill(values or {})
        modal.check()
        exchange = self._begin(self._slack.workspace.bot_dm(self.id).id)
        if modal.errors:
            return exchange
        exchange.payload = payloads.submission(self._slack, exchange, modal.to_api())
        await self._delivery.send("interactive", exchange)
        try:
            if not exchange.error:
                self._follow_modal_ack(modal, Arguments(exchange.ack))
        except Refusal as refusal:
            self._refuse_ack(exchange, refusal)
        if exchange.error:
            modal.errors = {"": "We had some trouble connecting. Try again?"}
        return exchange

    def closes_modal(self) -> None:
        if modal := self.modal:
            self._slack.modals.remove(modal)

    async def says(
        self,
        text: str,
        channel: str = OPS,
        *,
        thread: Message | None = None,
        files: Sequence[File] = (),
        via: str | None = None,
    ) -> Exchange:
        """Posts a message. The bot hears of it only in its DM, or if it holds `@gemma`."""
        if text.partition(" ")[0] in self._slack.workspace.commands:
            raise NotPossible("Slash commands are not supported in threads or messages.")
        exchange = self._begin(thread.channel if thread else channel)
        content = Content(encode_typed(text, self._slack.workspace, labels=False))
        message = exchange.message = self._slack.post(
            exchange.channel, content, user=self.id, thread_ts=thread.ts if thread else None
        )
        message.files = list(files)
        if kind := self._event_kind(message):
            exchange.payload = payloads.message_event(self._slack, message, kind)
            await self._delivery.send_event(exchange, via)
        return exchange

    async def mentions(
        self,
        text: str,
        channel: str = OPS,
        *,
        thread: Message | None = None,
        files: Sequence[File] = (),
    ) -> Exchange:
        handle = self._slack.workspace.users[BOT].handle
        return await self.says(f"@{handle} {text}", channel, thread=thread, files=files)

    async def sends_dm(self, text: str, files: Sequence[File] = ()) -> Exchange:
        return await self.says(text, self._slack.workspace.bot_dm(self.id).id, files=files)

    def stops_stream(self, message: Message) -> None:
        if message.stream is None or not message.streaming:
            raise NotPossible(f"{message!r} is not streaming.")
        message.stream.state = "stopped_by_user"

    def _begin(self, channel: str, message: Message | None = None) -> Exchange:
        slack = self._slack
        found = slack.workspace.channels.get(channel)
        if found is None or self.id not in found.members:
            raise NotPossible(f"{self.id} is not in the channel {channel}.")
        exchange = Exchange(self.id, channel, slack.next_ts(), slack.now(), message)
        slack.exchanges[exchange.key] = exchange
        return exchange

    async def _act_in(self, screen: Screen, action: Json) -> Exchange:
        exchange = self._begin(self._slack.workspace.bot_dm(self.id).id)
        exchange.payload = payloads.action_in_view(self._slack, exchange, screen.to_api(), action)
        await self._delivery.send("interactive", exchange)
        self._report_failure(exchange, "The action")
        return exchange

    def _event_kind(self, message: Message) -> str | None:
        channel = self._slack.workspace.channels[message.channel]
        if BOT not in channel.members:
            return None
        if channel.kind == "im":
            return "message"
        return "app_mention" if f"<@{BOT}>" in message.fallback else None

    def _follow_modal_ack(self, modal: Modal, ack: Arguments) -> None:
        slack = self._slack
        match ack.get("response_action"):
            case "errors":
                errors = ack.structure("errors", dict, "invalid_arguments")
                if not errors or set(errors) - {block["block_id"] for block in modal.inputs}:
                    raise Refusal("invalid_arguments", "errors must name input blocks")
                modal.errors = errors
            case "update":
                modal.show(read_view(slack, ack, "modal"))
            case "push":
                slack.modals.append(Modal(self.id, read_view(slack, ack, "modal")))
            case "clear":
                slack.modals = [each for each in slack.modals if each.user != self.id]
            case _:
                slack.modals = [each for each in slack.modals if each is not modal]

    def _refuse_ack(self, exchange: Exchange, refusal: Refusal) -> None:
        exchange.error = refusal.body["error"]
        details = refusal.body.get("response_metadata", {}).get("messages", [])
        self._slack.calls.append(SlackCall("ack", exchange.ack, refusal.body["error"], details))

    def _report_failure(self, exchange: Exchange, what: str) -> None:
        if exchange.error:
            unreached = exchange.error in ("http_error", "connection_failed")
            error = "dispatch_failed" if unreached else exchange.error
            notice = Content(escape(f'{what} failed with the error "{error}"'))
            self._slack.post(exchange.channel, notice, user=SLACKBOT, only_for=self.id)
