from typing import Annotated, Literal

from pydantic import Field
from sqlalchemy.orm import Session

from alerts.incidents.experience import Advice
from core.errors import UsageError, suggestion
from core.messages import Button, Buttons, Message, Note, code
from core.results import Result
from deploy.fleet import Fleet
from handlers.call import Call, InputNeeded
from handlers.declaration import Args, Form, Lowered, Role, command


class AdviceArgs(Args):
    advice: Annotated[Lowered, Form.POSITIONAL] = Field(description="The id that its buttons carry")


class VerdictArgs(AdviceArgs):
    verdict: Annotated[Literal["right", "wrong", "other"], Form.POSITIONAL] = Field(
        description="`other` is wrong, and asks for the real cause"
    )
    cause: Lowered | None = Field(None, description="The label of the real cause")


class Judged(Result):
    advice: str
    is_right: bool
    real_cause: str | None

    def to_message(self) -> Message:
        title = f"Marked as {'right' if self.is_right else 'wrong'}"
        export = Note([code("verdicts"), " exports these as cases, to score a model on."])
        if self.is_right or self.real_cause:
            return Message(
                f"{title}: it was {self.real_cause}" if self.real_cause else title, [export]
            )
        ask = Button("Name the real cause", "verdict", {"advice": self.advice, "verdict": "other"})
        return Message(title, [Buttons([ask]), export])


@command("verdict", role=Role.OPERATOR, changes=True, listed=False, uses=lambda s: (s.fleet,))
async def verdict(args: VerdictArgs, call: Call, fleet: Fleet) -> Judged:
    """Say whether a piece of advice was right."""
    is_right, cause = args.verdict == "right", None
    if args.verdict == "other" and args.cause is None:
        raise InputNeeded(
            "Which cause was it?",
            Note(", ".join(fleet.catalogue().causes)),
            argument="cause",
            label="The real cause",
            submit="Save",
        )
    if args.cause is not None:
        cause, labels = "_".join(args.cause.split()), fleet.catalogue().causes
        if is_right:
            raise UsageError("--cause goes only with the verdict wrong.")
        if cause not in labels:
            raise UsageError(f"There is no cause {cause}. {suggestion(cause, labels)}")

    def judge(session: Session) -> Judged:
        advice = find_advice(session, args.advice)
        advice.is_right, advice.real_cause = is_right, cause
        return Judged(advice=advice.id, is_right=is_right, real_cause=cause)

    return await call.commit(judge)


def find_advice(session: Session, advice_id: str) -> Advice:
    if advice := session.get(Advice, advice_id):
        return advice
    raise UsageError("That advice is no longer stored.")
