import json
from typing import Any

from pydantic import BaseModel, ConfigDict

from core.messages import Message


class Result(BaseModel):
    """What a command or an operation returns: its JSON, and its message."""

    model_config = ConfigDict(defer_build=True)

    def to_message(self) -> Message:
        raise NotImplementedError

    def what_changed(self) -> str:
        """For the audit log, such as "max-model-len 8,192 → 16,384"."""
        return ""

    def failure(self) -> str | None:
        """Why the CLI should exit 1 although there is a result, as for a failed check."""
        return None

    def to_json(self) -> dict[str, Any]:
        data: dict[str, Any] = json.loads(self.model_dump_json())  # This way NaN becomes null.
        failure = self.failure()
        return data | {"error": {"code": "failed", "message": failure}} if failure else data


class MessageOnly(Result):
    """For a command that works only in Slack, and so has no JSON to give."""

    card: Message

    def to_message(self) -> Message:
        return self.card
