"""The part of Block Kit that the page can draw, with Slack's limits. Other parts are refused."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator


def _up_to(limit: int) -> Any:
    return Field(min_length=1, max_length=limit)


BY_TYPE = Field(discriminator="type")
Id = Annotated[str, _up_to(255)]
Url = Annotated[str, Field(max_length=3000, pattern=r"^[a-z][a-z0-9+.-]*:\S+$")]


class Part(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, defer_build=True)


class Text(Part):
    text: Annotated[str, _up_to(3000)]

    def __len__(self) -> int:
        # Lets each place that holds a text object set its own limit.
        return len(self.text)


class Plain(Text):
    type: Literal["plain_text"]
    emoji: bool = True


class Mrkdwn(Text):
    type: Literal["mrkdwn"]
    verbatim: bool = False


AnyText = Annotated[Plain | Mrkdwn, BY_TYPE]


class Confirm(Part):
    title: Annotated[Plain, _up_to(100)]
    text: Annotated[AnyText, _up_to(300)]
    confirm: Annotated[Plain, _up_to(30)]
    deny: Annotated[Plain, _up_to(30)]
    style: Literal["primary", "danger"] | None = None


class Button(Part):
    type: Literal["button"]
    text: Annotated[Plain, _up_to(75)]
    action_id: Id | None = None
    value: Annotated[str, _up_to(2000)] | None = None
    url: Url | None = None
    style: Literal["primary", "danger"] | None = None
    confirm: Confirm | None = None
    accessibility_label: Annotated[str, _up_to(75)] | None = None


class Option(Part):
    text: Annotated[Plain, _up_to(75)]
    value: Annotated[str, _up_to(150)]
    description: Annotated[Plain, _up_to(75)] | None = None


class Control(Part):
    action_id: Id | None = None
    placeholder: Annotated[Plain, _up_to(150)] | None = None
    focus_on_load: bool = False


class Select(Control):
    type: Literal["static_select"]
    options: Annotated[list[Option], _up_to(100)]
    initial_option: Option | None = None

    @model_validator(mode="after")
    def _is_consistent(self) -> "Select":
        _check_options(self.options, [self.initial_option] if self.initial_option else [])
        return self


class Checkboxes(Part):
    type: Literal["checkboxes"]
    action_id: Id | None = None
    options: Annotated[list[Option], _up_to(10)]
    initial_options: Annotated[list[Option], _up_to(10)] = []

    @model_validator(mode="after")
    def _is_consistent(self) -> "Checkboxes":
        _check_options(self.options, self.initial_options)
        return self


def _check_options(options: list[Option], initial: list[Option]) -> None:
    if len({option.value for option in options}) < len(options):
        raise ValueError("options must have different values")
    if any(option not in options for option in initial):
        raise ValueError("must be one of the provided options")


class FileInput(Part):
    type: Literal["file_input"]
    action_id: Id | None = None
    filetypes: list[str] = []
    max_files: Annotated[int, Field(ge=1, le=10)] = 10


class TextInput(Control):
    type: Literal["plain_text_input"]
    initial_value: Annotated[str, Field(max_length=3000)] = ""
    multiline: bool = False
    min_length: Annotated[int, Field(ge=0, le=3000)] = 0
    max_length: Annotated[int, Field(ge=1, le=3000)] = 3000


class Image(Part):
    type: Literal["image"]
    alt_text: Annotated[str, _up_to(2000)]
    image_url: Url | None = None
    slack_file: dict[Literal["id"], str] | None = None

    @model_validator(mode="after")
    def _one_source(self) -> "Image":
        if (self.image_url is None) == (self.slack_file is None):
            raise ValueError("must define either `image_url` or `slack_file`")
        return self


class Block(Part):
    block_id: Id | None = None


class Section(Block):
    type: Literal["section"]
    text: AnyText | None = None
    fields: Annotated[list[Annotated[AnyText, _up_to(2000)]], _up_to(10)] | None = None
    accessory: Annotated[Button | Image | Select, BY_TYPE] | None = None
    expand: bool = False

    @model_validator(mode="after")
    def _has_content(self) -> "Section":
        if self.text is None and self.fields is None:
            raise ValueError("must define either `text` or `fields`")
        return self


class Header(Block):
    type: Literal["header"]
    text: Annotated[Plain, _up_to(150)]


class Divider(Block):
    type: Literal["divider"]


class ContextBlock(Block):
    type: Literal["context"]
    elements: Annotated[list[Annotated[Plain | Mrkdwn | Image, BY_TYPE]], _up_to(10)]


class Actions(Block):
    type: Literal["actions"]
    elements: Annotated[list[Annotated[Button | Select, BY_TYPE]], _up_to(25)]


class ImageBlock(Block, Image):
    title: Annotated[Plain, _up_to(2000)] | None = None


class Markdown(Block):
    type: Literal["markdown"]
    text: Annotated[str, _up_to(12_000)]


class Input(Block):
    type: Literal["input"]
    label: Annotated[Plain, _up_to(2000)]
    element: Annotated[TextInput | Select | Checkboxes | FileInput, BY_TYPE]
    hint: Annotated[Plain, _up_to(2000)] | None = None
    optional: bool = False
    dispatch_action: bool = False

    @model_validator(mode="after")
    def _can_dispatch(self) -> "Input":
        if self.dispatch_action and self.element.type == "file_input":
            raise ValueError("a file input cannot dispatch an action")
        return self


_SPAN_NEEDS = {
    "text": {"text"},
    "link": {"url"},
    "emoji": {"name"},
    "user": {"user_id"},
    "usergroup": {"usergroup_id"},
    "channel": {"channel_id"},
    "broadcast": {"range"},
    "date": {"timestamp", "format"},
}


class Span(Part):
    type: str
    url: Url | None = None
    name: str = ""
    user_id: str = ""
    usergroup_id: str = ""
    channel_id: str = ""
    range: Literal["here", "channel", "everyone"] | None = None
    timestamp: int = 0
    format: str = ""
    fallback: str = ""
    text: Annotated[str, Field(min_length=1)] | None = None
    style: dict[Literal["bold", "italic", "strike", "code", "underline"], bool] = {}

    @model_validator(mode="after")
    def _is_complete(self) -> "Span":
        if self.type not in _SPAN_NEEDS:
            raise ValueError(f"unsupported type: {self.type}")
        if missing := _SPAN_NEEDS[self.type] - self.model_fields_set:
            raise ValueError(f"missing required field: {min(missing)}")
        return self


class Paragraph(Part):
    type: Literal["rich_text_section", "rich_text_preformatted", "rich_text_quote"]
    elements: list[Span]
    border: int = 0
    language: str = ""


class RichList(Part):
    type: Literal["rich_text_list"]
    style: Literal["bullet", "ordered"]
    elements: list[Paragraph]
    indent: int = 0
    offset: int = 0
    border: int = 0


class RichText(Block):
    type: Literal["rich_text"]
    elements: list[Annotated[Paragraph | RichList, BY_TYPE]]


class RawCell(Part):
    type: Literal["raw_text", "raw_number"]
    text: Annotated[str, Field(min_length=1)]
    value: float | None = None


class Column(Part):
    align: Literal["left", "center", "right"] = "left"
    is_wrapped: bool = False


Row = Annotated[list[Annotated[RawCell | RichText, BY_TYPE]], _up_to(20)]


class Table(Block):
    type: Literal["table"]
    rows: Annotated[list[Row], _up_to(100)]
    column_settings: Annotated[list[Column | None], Field(max_length=20)] = []


Common = Section | Header | Divider | ContextBlock | Actions | ImageBlock | RichText | Input


class MessageBlocks(Part):
    blocks: Annotated[list[Annotated[Common | Markdown | Table, BY_TYPE]], Field(max_length=50)]


class View(Part):
    type: Literal["modal", "home"]
    blocks: Annotated[list[Annotated[Common, BY_TYPE]], Field(max_length=100)]
    title: Annotated[Plain, _up_to(24)] | None = None
    submit: Annotated[Plain, _up_to(24)] | None = None
    close: Annotated[Plain, _up_to(24)] | None = None
    private_metadata: Annotated[str, Field(max_length=3000)] = ""
    callback_id: Annotated[str, Field(max_length=255)] = ""
    external_id: str = ""
    clear_on_close: bool = False
    notify_on_close: bool = False

    @model_validator(mode="after")
    def _modal_is_usable(self) -> "View":
        if self.type == "modal" and self.title is None:
            raise ValueError("missing required field: title")
        has_inputs = any(block.type == "input" for block in self.blocks)
        if self.type == "modal" and has_inputs and self.submit is None:
            raise ValueError("must define `submit` to use an input block in modals")
        return self
