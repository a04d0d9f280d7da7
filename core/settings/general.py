"""The tables for Slack, the team, access, external backends and the bot's own pace."""

import re
from datetime import timedelta
from typing import Annotated, Literal
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, Field

from core.settings.table import CommaList, SettingsTable
from core.units import Duration, ObjectiveChoice
from core.weekly import TimeZoneName


def _shaped(pattern: str, advice: str) -> AfterValidator:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(f"{value!r} is not {advice}")
        return value

    return AfterValidator(check)


def _http_url(value: str) -> str:
    parts = urlsplit(value)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("give an http:// or https:// address")
    if parts.username or parts.password:
        raise ValueError("keep credentials out of the address")
    return value.rstrip("/")


HttpUrl = Annotated[str, AfterValidator(_http_url)]
ChannelId = Annotated[
    str, _shaped(r"[CG][A-Z0-9]{2,}|#[\w-]{1,80}", "a channel id like C0123456789, or a #name")
]
PersonId = Annotated[
    str, _shaped(r"[UWS][A-Z0-9]{2,}", "a user id like U0123456789 or a group id like S0123456789")
]
People = Annotated[tuple[PersonId, ...], CommaList]
ExternalName = Annotated[
    str, _shaped(r"[a-z0-9][a-z0-9._-]{0,39}", "a name in lower-case letters, digits and dashes")
]


class SlackTable(SettingsTable):
    channel: ChannelId | None = Field(
        None,
        description="Where alerts and approvals go: a #name, or an id, which survives renaming",
    )


class TeamTable(SettingsTable):
    time_zone: TimeZoneName = Field(
        "UTC", description="For schedules and the digest, such as `Europe/Oslo`"
    )

    @property
    def zone(self) -> ZoneInfo:
        return ZoneInfo(self.time_zone)


class AccessTable(SettingsTable):
    operators: People = Field((), description="Users and user groups who may change things")
    on_call: People = Field((), description="Users and user groups who approve; operators too")
    two_person: bool = Field(False, description="Forbid approving one's own request")
    approval_expiry: Duration = Field(timedelta(minutes=30), description="How long a card is open")


class ExternalBackend(SettingsTable):
    kind: Literal["external"] = Field(description="Always `external`")
    url: HttpUrl = Field(description="An OpenAI-compatible base URL, ending in /v1")
    model: str | None = Field(None, description="Default: the first model that the server lists")
    api_key_env: str | None = Field(None, description="The variable that holds its API key")
    usd_per_hour: float | None = Field(None, ge=0, description="What it costs to run")
    log_filter: str | None = Field(None, description="A Cloud Logging filter for its logs")
    production: bool = Field(
        False, description="Count it as protected, and probe it even at a public address"
    )
    objective: ObjectiveChoice = Field(
        "default",
        description="For p95 TTFT, such as `2s`, or `off`",
    )


class AskTable(SettingsTable):
    per_minute: int = Field(10, ge=1, description="Questions that one person may ask in a minute")
    at_once: int = Field(4, ge=1, description="Answers in progress on one backend, per instance")
    max_prompt_characters: int = Field(32_000, ge=1, description="The longest question")
    max_output_tokens: int = Field(2048, ge=1, description="The longest answer")


class McpTable(SettingsTable):
    share_logs: bool = Field(False, description="Let log text reach agents, which may be hosted")


# The bot's own pace. Not what it allows Slack, Google or a model, nor lengths that people choose.
INTERVALS = {
    "timing": ("poll", "sweep", "takeover", "patience"),
    "alerts": ("quiet", "card_pause", "follow_every", "probe_every", "window"),
    "money": ("review",),
}


class TimingTable(SettingsTable):
    scale: float = Field(
        1,
        ge=0.001,
        le=10,
        description="Multiplies the defaults of the bot's own intervals: "
        + ", ".join(f"`{table}.{key}`" for table, keys in INTERVALS.items() for key in keys)
        + ". One that is given stays as given",
    )
    ack: Duration = Field(
        timedelta(seconds=2),
        description="How long an ack waits for its change to commit. Slack gives up after 3 s",
    )
    glance: Duration = Field(
        timedelta(seconds=1.5),
        gt=timedelta(0),
        description="How long `status` and Home wait for a server's answer",
    )
    poll: Duration = Field(timedelta(seconds=2), description="Between looks at work in progress")
    sweep: Duration = Field(timedelta(seconds=30), description="Between background checks")
    takeover: Duration = Field(
        timedelta(seconds=30), description="Silence after which another process takes over work"
    )
    shutdown: Duration = Field(
        timedelta(seconds=10),
        gt=timedelta(0),
        description="How long a process may take to stop. Cloud Run kills it after 10 s",
    )
    patience: Duration = Field(
        timedelta(minutes=10), description="How long an operation retries a passing fault"
    )
    dns: Duration = Field(
        timedelta(seconds=8), description="How long callers take to see a change in DNS"
    )
    google_timeout: Duration = Field(
        timedelta(seconds=30), gt=timedelta(0), description="How long one call to Google may take"
    )
    boot: Duration = Field(timedelta(minutes=45), description="How long a model may take to load")
    keep_history: Duration = Field(
        timedelta(days=90), description="Age at which incidents and workflow records are pruned"
    )
