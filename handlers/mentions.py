"""What a mention or a direct message asks for: a command, a diagnosis of its files, or a talk."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from core.errors import Problem, UsageError
from core.messages import Button, Buttons
from core.redaction import redact
from core.slack.files import Upload
from handlers import parsing
from handlers.attachments import MOST_FILES
from handlers.buttons import button_for
from handlers.declaration import Command, commands
from handlers.guidance.next_steps import storable
from handlers.images import ABOUT_AN_IMAGE

Request = tuple[Command, dict[str, Any]]
# What is left of "@gemma, status" and "@gemma /gemma status".
_LEAD = re.compile(r"[\s:,]*((/gemma|gemma-ops)(\s+|$))?", re.IGNORECASE)
# Taken for talk, the log after it could go to a model that may see none.
_DIAGNOSE_RUN_ON = re.compile(r"^diagnose(:|(?=```))", re.IGNORECASE)
_FLAG = re.compile(r"(^|\s)(--|[—–])[a-z]", re.IGNORECASE)
# Any words at all would parse as these.
_NEVER_MEANT = ("converse", "note")
# "resolve the issue" parses, with "the" as the incident. These arguments take any word as a name.
_NAMING = (
    "backend",
    "other",
    "preset",
    "server",
    "incident",
    "operation",
    "request",
    "run",
    "runs",
)
_SMALL_WORD = re.compile(
    r"an|the|this|that|these|those|my|our|your|its?|me|us|them|every(thing)?|both"
    r"|and|or|vs\.?|versus|against|with|to|of|for|on|in|about|is|are"
    r"|what|why|how|which|if|whether|please|now|again",
    re.IGNORECASE,
)


def understand(text: str, uploads: Sequence[Upload], backends: Collection[str]) -> list[Request]:
    """Raises the mistake in words that were plainly meant as a command."""
    text = _DIAGNOSE_RUN_ON.sub("diagnose ", _LEAD.sub("", text, count=1)).strip()
    if len(uploads) > MOST_FILES:
        raise UsageError(f"Attach {MOST_FILES} files at most.")
    if not uploads:
        request = _command_in(text or "menu")
        if request and not _is_sentence(text, request[1], backends):
            return [request]
        return [(commands()["converse"], {"text": text})]
    request = _command_in(text) if text else None
    if request and not request[0].files and _is_sentence(text, request[1], backends):
        request = None
    ask_options: dict[str, Any] = {}
    if request and request[0].name == "ask":
        text, ask_options, request = request[1].pop("prompt", ""), request[1], None
    # In "diagnose this" with a file, the words are neither a backend nor the log.
    if request and request[0].name == "diagnose" and "text" in request[1]:
        words = request[1].pop("text")
        request[1].update(_backend_in(words, backends) | request[1])
    if request and request[0].name != "diagnose":
        return [_with_files(*request, uploads)]
    named = _backend_in(ask_options.get("on") or text, backends)
    command, options = request or (commands()["diagnose"], named)
    logs = [_with_files(command, options, [each]) for each in uploads if not each.is_image]
    images = [each for each in uploads if each.is_image]
    return [*logs, _with_files(*_question(text, ask_options), images)] if images else logs


def _question(text: str, ask_options: dict[str, Any]) -> Request:
    """About an image. With no option of `ask`, any model that can answer will do."""
    if ask_options:
        return commands()["ask"], {**ask_options, "prompt": text or ABOUT_AN_IMAGE}
    return commands()["converse"], {"text": text}


def _command_in(text: str) -> Request | None:
    """None for a sentence, which may well begin with a command's name."""
    named = commands().get(text.split()[0].lower())
    is_secret = named and named.prompted and redact(text) != text
    is_plainly_one = named and (_FLAG.search(text) or is_secret)
    try:
        is_verbatim = named and named.name in ("ask", "diagnose")
        line = text if is_verbatim else text.rstrip("?!.") or text
        command, arguments = parsing.parse(line, "slack")
        # With nothing typed, the command itself offers the choices.
        typed = {n: v for n, v in arguments.items() if n not in (parsing.CONFIRM, *command.files)}
        if typed and not is_plainly_one:
            parsing.validate(command, typed, "slack")
    except Problem:
        if is_plainly_one:
            raise
        return None
    # "status?" is the command, but "stop prod?" is a question.
    if command.name in _NEVER_MEANT or (command.changes and text.endswith("?")):
        return None
    if command.name in ("help", "form") and typed:
        return (command, arguments) if str(*typed.values()).lower() in commands() else None
    return command, arguments


def _is_sentence(text: str, arguments: dict[str, Any], backends: Collection[str]) -> bool:
    given = (arguments[name] for name in _NAMING if name in arguments)
    names = {name for each in given for name in (each if isinstance(each, list) else [each])}
    unknown = (name for name in names if name.lower() not in backends)
    return not _FLAG.search(text) and any(map(_SMALL_WORD.fullmatch, unknown))


def _with_files(command: Command, arguments: dict[str, Any], uploads: Sequence[Upload]) -> Request:
    if not command.files:
        kept, label = storable(command, arguments), f"{command.name.capitalize()} without it"
        # A button must not run the command without something that was typed.
        is_whole = kept.keys() == arguments.keys() - {parsing.CONFIRM}
        without = [button_for(command, label, kept)] if is_whole else []
        log = Button("Diagnose the file", "diagnose", {"file": uploads[0].model_dump()})
        raise UsageError(
            f"Nothing was done: {command.name} takes no file.", Buttons([*without, log])
        )
    name = next((each for each in command.files if each in arguments), command.files[0])
    field = command.arguments.model_fields[name]
    if len(uploads) > 1 and not parsing.is_list(field):
        raise UsageError(f"{command.name} takes one file, and {len(uploads)} are attached.")
    return command, {**arguments, name: parsing.as_argument(field, uploads)}


def _backend_in(text: str, backends: Collection[str]) -> dict[str, Any]:
    named = {word.strip(".") for word in re.findall(r"[\w.-]+", text.lower())} & set(backends)
    return {"backend": named.pop()} if len(named) == 1 else {}
