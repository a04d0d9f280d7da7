"""A completion request, checked as vLLM checks it."""

import re
from argparse import Namespace
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from sandbox.engine.controls import Json
from sandbox.engine.layout import Layout
from sandbox.engine.text import chat_tokens, example, tokenize

_ERROR_TYPES = {400: "BadRequestError", 404: "NotFoundError", 500: "InternalServerError"}
_PICTURE = re.compile(r"https?://|data:[^,]*,(iVBOR|/9j/|R0lG|UklG)")  # PNG, JPEG, GIF or WebP.


@dataclass
class RefusalError(Exception):
    code: int
    message: str
    param: str | None = None
    kind: str | None = None
    # The level and the line, for the few refusals that leave more than an access line.
    logged: tuple[str, str] | None = None

    def body(self) -> Json:
        kind = self.kind or _ERROR_TYPES[self.code]
        return {
            "error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        }


class _Message(BaseModel):
    role: str
    content: str | list[Json] | None = None


class _Function(BaseModel):
    name: str
    parameters: Json = {}


class _Tool(BaseModel):
    function: _Function


class _Format(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Json | None = None


class Options(BaseModel):
    """The fields that matter here. Like vLLM, it ignores the others."""

    model: str | None = None
    messages: list[_Message] | None = None
    prompt: str | list[int] | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    min_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    seed: int | None = None
    stream: bool | None = False
    stream_options: Json | None = None
    ignore_eos: bool = False
    cache_salt: str | None = None
    chat_template_kwargs: Json | None = None
    reasoning_effort: str | None = None
    include_reasoning: bool = True
    response_format: _Format | None = None
    tools: list[_Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | _Tool | None = None


def malformed(place: str, problem: str) -> RefusalError:
    """A body that FastAPI refuses before vLLM sees it."""
    said = {"loc": place, "msg": problem}
    return RefusalError(400, f"1 validation error:\n  {said}", place, kind="Bad Request")


def _invalid(param: str, message: str, value: object = None) -> RefusalError:
    shown = "" if value is None else f", value={value}"
    return RefusalError(400, f"{message} (parameter={param}{shown})", param)


def read_options(body: Any) -> Options:
    try:
        return Options.model_validate(body)
    except ValidationError as error:
        first = error.errors()[0]
        raise malformed(".".join(map(str, ("body", *first["loc"]))), first["msg"]) from None


def no_such_model(name: str, *, logged: bool) -> RefusalError:
    message = f"The model `{name}` does not exist."
    info = f"ErrorInfo(message={message!r}, type='NotFoundError', param='model', code=404)"
    line = ("ERROR", f"Error with model error={info}") if logged else None
    return RefusalError(404, message, "model", logged=line)


def prompt_tokens(options: Options, body: Json) -> list[str]:
    if options.messages:
        return chat_tokens(body["messages"], body.get("tools"))
    if isinstance(options.prompt, list):
        return [str(token) for token in options.prompt]
    return ["<bos>", *tokenize(options.prompt or "")]


class Completion:
    def __init__(self, body: Json, is_chat: bool, arguments: Namespace, layout: Layout) -> None:
        self.body = body
        self.is_chat = is_chat
        self.options = options = read_options(body)
        names = arguments.served_model_name or [arguments.model]
        if options.model and options.model not in names:
            raise no_such_model(options.model, logged=is_chat)
        self.model: str = names[0]
        self._check_prompt()
        self._check_options()
        self.prompt = prompt_tokens(options, body)
        self.limit = self._output_limit(layout.max_model_len)
        if options.seed is not None and options.temperature > 0 and layout.chip.is_tpu:
            raise RefusalError(400, "JAX does not support per-request seed.")
        self._check_tools(arguments)

    @property
    def thinks(self) -> bool:
        by_effort = self.options.reasoning_effort not in (None, "none")
        return bool((self.options.chat_template_kwargs or {}).get("enable_thinking", by_effort))

    @property
    def forces_tool(self) -> bool:
        return self.options.tool_choice not in (None, "none", "auto")

    @property
    def tool(self) -> _Function | None:
        """The function that a simulated answer calls: the named one, else the first."""
        tools, choice = self.options.tools, self.options.tool_choice
        answered = self.options.messages and self.options.messages[-1].role == "tool"
        if not tools or choice == "none" or (answered and not self.forces_tool):
            return None
        if isinstance(choice, _Tool):
            named = (tool.function for tool in tools if tool.function.name == choice.function.name)
            return next(named, None)
        return tools[0].function

    @property
    def schema(self) -> Json | None:
        wanted = self.options.response_format
        if wanted is None or wanted.type == "text":
            return None
        return dict((wanted.json_schema or {}).get("schema", {}))

    def _check_prompt(self) -> None:
        messages = self.options.messages
        if not self.is_chat and not self.options.prompt:
            message = "Either prompt or prompt_embeds must be provided and non-empty."
            raise _invalid("prompt", message)
        if self.is_chat and messages is None:
            raise malformed("body.messages", "Field required")
        if self.is_chat and not messages:
            message = (
                "Cannot apply chat template to an empty conversation. Provide at least one message."
            )
            line = f"Chat template rejected the request: {message}"
            raise RefusalError(400, message, logged=("WARNING", line))
        for each in messages or []:
            for part in each.content if isinstance(each.content, list) else []:
                if "image_url" in part and not _PICTURE.search(str(part["image_url"])):
                    raise RefusalError(400, "Failed to load image: cannot identify image file")

    def _check_options(self) -> None:
        options, wanted = self.options, self.options.response_format
        if (temperature := options.temperature) < 0:
            message = f"temperature must be non-negative, got {temperature}."
            raise _invalid("temperature", message, temperature)
        if not 0 < (top_p := options.top_p) <= 1:
            raise _invalid("top_p", f"top_p must be in (0, 1], got {top_p}.", top_p)
        for limit in (options.max_completion_tokens, options.max_tokens):
            if limit is not None and limit < 1:
                raise _invalid("max_tokens", f"max_tokens must be at least 1, got {limit}.", limit)
        if options.stream_options and not options.stream:
            message = "Stream options can only be defined when `stream=True`."
            raise _invalid("stream_options", message)
        if options.cache_salt == "":
            message = "Parameter 'cache_salt' must be a non-empty string if provided."
            raise _invalid("cache_salt", message)
        if wanted and wanted.type == "json_schema" and wanted.json_schema is None:
            raise _invalid(
                "response_format",
                "When response_format type is 'json_schema', the 'json_schema' field must be "
                "provided.",
            )
        try:
            example(self.schema or {})
        except (LookupError, TypeError, ValueError) as error:
            raise RefusalError(400, f"Grammar error: {error}") from None

    def _output_limit(self, context: int) -> int:
        options = self.options
        asked = options.max_completion_tokens or options.max_tokens or (0 if self.is_chat else 16)
        if asked > context:
            name = "max_completion_tokens" if options.max_completion_tokens else "max_tokens"
            raise _invalid(
                name,
                f"{name}={asked} cannot be greater than max_model_len=max_total_tokens={context}. "
                "Please request fewer output tokens.",
                asked,
            )
        if asked and options.min_tokens > asked:
            raise RefusalError(
                400,
                f"min_tokens must be less than or equal to max_tokens={asked}, "
                f"got {options.min_tokens}.",
            )
        if len(self.prompt) + max(asked, 1) > context:
            raise prompt_too_long(context, asked)
        return asked or context - len(self.prompt)

    def _check_tools(self, arguments: Namespace) -> None:
        if self.forces_tool and not self.options.tools:
            raise _invalid("tool_choice", "When using `tool_choice`, `tools` must be set.")
        if self.forces_tool and self.tool is None:
            raise _invalid(
                "tool_choice",
                "The tool specified in `tool_choice` does not match any of the specified `tools`",
            )
        if self.forces_tool and not arguments.tool_call_parser:
            raise RefusalError(400, "tool_choice requires --tool-call-parser to be set")
        offered = self.options.tools and self.options.tool_choice in (None, "auto")
        if offered and not arguments.enable_auto_tool_choice:
            raise RefusalError(
                400,
                '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser '
                "to be set",
            )


def prompt_too_long(context: int, output_tokens: int = 0) -> RefusalError:
    at_least = context - output_tokens + 1
    return _invalid(
        "input_tokens",
        f"This model's maximum context length is {context} tokens. However, you requested "
        f"{output_tokens} output tokens and your prompt contains at least {at_least} input tokens, "
        f"for a total of at least {context + 1} tokens. Please reduce the length of the input "
        "prompt or the number of requested output tokens.",
        at_least,
    )
