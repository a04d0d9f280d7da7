"""Ways in for someone who remembers no command."""

from typing import Annotated, Any

from pydantic import Field
from sqlalchemy.orm import Session

from core.errors import BadArgument, suggestion
from core.messages import Bullets, Button, Buttons, Message, Note, Part, Text, code
from core.results import MessageOnly
from handlers.call import Call
from handlers.declaration import Args, Form, Lowered, command, commands
from handlers.dispatch import authorize
from handlers.guidance.backends import glances
from handlers.guidance.form import CommandForm, Draft, make_form
from handlers.guidance.home import shortcuts
from handlers.guidance.viewer import FORM, Viewer, form_button
from handlers.services import Services

MOST_BACKENDS = 6


class MenuArgs(Args):
    backend: Annotated[Lowered | None, Form.POSITIONAL] = Field(
        None, description="Offer what can be done with this one"
    )


class FormArgs(Args):
    of: Annotated[Lowered | None, Form.REST] = Field(None, description="A command's name")
    values: Annotated[dict[str, Any], Form.PROMPTED] = {}


@command("menu", uses=lambda s: (s,), doors=("slack",), examples=["menu", "menu l4"])
async def menu(args: MenuArgs, call: Call, services: Services) -> MessageOnly:
    """Offer what you can do, as buttons. /gemma alone does the same."""
    fleet, viewer = services.fleet, await Viewer.of(call.origin.actor, services.access)

    def for_one(session: Session) -> Message:
        (seen,) = glances(session, [fleet.get(session, args.backend)], {})
        likely = seen.likely_steps(viewer, services.settings)
        labels = {step.label for step in likely}
        others = [step for step in seen.all_steps(viewer) if step.label not in labels]
        rows = [Buttons(row) for row in (likely, others) if row]
        return Message("", [Bullets(seen.lines(), "none"), *rows])

    def for_all(session: Session) -> Message:
        backends = sorted(fleet.all(session), key=lambda backend: not backend.protected)
        each = [Button(b.name, "menu", {"backend": b.ref}) for b in backends[:MOST_BACKENDS]]
        each += [form_button("Another…", "menu")] if backends[MOST_BACKENDS:] else []
        looks = [Button(name.capitalize(), name) for name in ("status", "incidents", "cost")]
        parts: list[Part] = [Buttons([*looks, *shortcuts(viewer)])]
        parts += [Note("Or with one backend:"), Buttons(each)] if each else []
        hint: Text = [
            "The app's Home tab shows everything. ",
            code("/gemma help"),
            " lists the commands.",
        ]
        return Message("What do you want to do?", [*parts, Note(hint)])

    return MessageOnly(card=await call.read(for_one if args.backend else for_all))


@command(FORM, uses=lambda s: (s,), doors=("slack",), examples=["form", "form deploy"])
async def form(args: FormArgs, call: Call, services: Services) -> CommandForm:
    """Open a command's form."""
    offered = [name for name, one in commands().items() if one.listed and "slack" in one.doors]
    if (name := args.of or FORM) not in offered:
        raise BadArgument(f"There is no such form. {suggestion(name, offered)}", argument="of")
    await authorize(services, commands()[name], call.origin)
    viewer = await Viewer.of(call.origin.actor, services.access)
    return await make_form(services, viewer, Draft.of(name, args.values), is_new=True)
