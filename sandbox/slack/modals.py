"""The views in front of one user: their Home, and a modal with what they have filled in."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field

from sandbox.slack.arguments import Json
from sandbox.slack.blocks import buttons_in
from sandbox.slack.messages import File
from sandbox.slack.text import flatten, unescape
from sandbox.slack.workspace import APP_ID, BOT_ID, TEAM

# Text, an option's value or label, the values of ticked boxes, or files.
Entry = str | list[str] | list[File]
_LARGEST_MB = 10


@dataclass(eq=False)
class Screen:
    user: str
    view: Json
    id: str = field(default_factory=lambda: f"V{secrets.token_hex(5).upper()}")
    hash: str = field(default_factory=lambda: secrets.token_hex(8))

    @property
    def text(self) -> str:
        return "\n".join(filter(None, map(flatten, self.view["blocks"])))

    @property
    def buttons(self) -> list[str]:
        return [unescape(button["text"]["text"]) for _, button in self.button_elements()]

    def button_elements(self) -> list[tuple[str, Json]]:
        return buttons_in(self.view["blocks"])

    def show(self, view: Json) -> None:
        self.view, self.hash = view, secrets.token_hex(8)

    def state(self) -> Json:
        return {}

    def to_api(self) -> Json:
        return {
            "private_metadata": "",
            "callback_id": "",
            **self.view,
            "id": self.id,
            "root_view_id": self.id,
            "hash": self.hash,
            "team_id": TEAM,
            "app_installed_team_id": TEAM,
            "app_id": APP_ID,
            "bot_id": BOT_ID,
            "state": {"values": self.state()},
        }


@dataclass(eq=False)
class Modal(Screen):
    errors: dict[str, str] = field(default_factory=dict)
    """What the last submission was told, by block id."""
    _states: dict[tuple[str, str], Json] = field(default_factory=dict)

    @property
    def title(self) -> str:
        return flatten(self.view["title"])

    @property
    def inputs(self) -> list[Json]:
        return [block for block in self.view["blocks"] if block["type"] == "input"]

    def input(self, block_id: str) -> Json | None:
        return next((block for block in self.inputs if block["block_id"] == block_id), None)

    def show(self, view: Json) -> None:
        """A field whose ids stay the same keeps its state, whatever its new initial value is."""
        before = {_ids(block): self._state_of(block) for block in self.inputs}
        super().show(view)
        self.errors = {}
        self._states = {ids: before[ids] for ids in map(_ids, self.inputs) if ids in before}

    def fill(self, entries: Mapping[str, Entry]) -> None:
        for block in self.inputs:
            if block["block_id"] in entries:
                self._states[_ids(block)] = _entered(block["element"], entries[block["block_id"]])

    def check(self) -> None:
        """Sets `errors` where the client would not send the form."""
        self.errors = {}
        for block in self.inputs:
            element, state = block["element"], self._state_of(block)
            shortest, longest = element.get("min_length", 0), element.get("max_length", 3000)
            if not any(state.values()) and not block.get("optional"):
                self.errors[block["block_id"]] = "Please complete this required field."
            elif state.get("value") and not shortest <= len(state["value"]) <= longest:
                self.errors[block["block_id"]] = f"Enter {shortest} to {longest} characters."
            elif fault := _file_fault(element, state.get("files", [])):
                self.errors[block["block_id"]] = fault

    def state(self) -> Json:
        return {
            block["block_id"]: {
                block["element"]["action_id"]: {"type": block["element"]["type"]}
                | self._state_of(block)
            }
            for block in self.inputs
        }

    def _state_of(self, block: Json) -> Json:
        element = block["element"]
        initial = {
            "static_select": {"selected_option": element.get("initial_option")},
            "checkboxes": {"selected_options": element.get("initial_options", [])},
            "plain_text_input": {"value": element.get("initial_value") or None},
            "file_input": {"files": []},
        }
        return self._states.get(_ids(block), initial[element["type"]])


def _ids(block: Json) -> tuple[str, str]:
    return block["block_id"], block["element"]["action_id"]


def _entered(element: Json, entry: Entry) -> Json:
    items = entry if isinstance(entry, list) else [entry]
    chosen = [
        o for o in element.get("options", ()) if o["value"] in items or o["text"]["text"] in items
    ]
    match element["type"]:
        case "static_select":
            return {"selected_option": chosen[0] if chosen else None}
        case "checkboxes":
            return {"selected_options": chosen}
        case "file_input":
            return {"files": [item.to_api() for item in items if isinstance(item, File)]}
    return {"value": entry or None}


def _file_fault(element: Json, files: list[Json]) -> str | None:
    if len(files) > (most := element.get("max_files", 10)):
        return f"Upload {most} at most."
    if any(file["size"] > _LARGEST_MB << 20 for file in files):
        return f"A file can be {_LARGEST_MB} MB at most."
    allowed = element.get("filetypes")
    if allowed and any(file["filetype"] not in allowed for file in files):
        return f"Upload only {', '.join(allowed)}."
    return None
