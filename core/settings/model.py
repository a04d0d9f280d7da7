from functools import cached_property
from typing import Any

from pydantic import Field, SecretStr
from pydantic_settings import BaseSettings, EnvSettingsSource

from core.settings.alerts import AlertsTable
from core.settings.cloud import CloudTable
from core.settings.digest import DigestTable
from core.settings.general import (
    AccessTable,
    AskTable,
    ExternalBackend,
    ExternalName,
    HttpUrl,
    McpTable,
    SlackTable,
    TeamTable,
    TimingTable,
)
from core.settings.money import CatalogRates, MoneyTable
from core.settings.rollout import RolloutTable
from core.settings.table import SettingsTable


class Variables(SettingsTable):
    """Settings that come from the environment alone, each under its name in capitals."""

    slack_bot_token: SecretStr | None = Field(None, description="For `serve` and the function")
    slack_signing_secret: SecretStr | None = Field(None, description="For `serve` over HTTP")
    slack_app_token: SecretStr | None = Field(None, description="Turns on Socket Mode")
    pagerduty_routing_key: SecretStr | None = Field(
        None, description="Sends pages to PagerDuty too. For `serve` and the function"
    )
    port: int = Field(8080, ge=0, le=65535, description="The bot's port")
    host: str | None = Field(None, description="Default: 127.0.0.1; all addresses on Cloud Run")
    database_url: SecretStr | None = Field(
        None, description="A SQLAlchemy URL. Default: SQLite in the user's data folder"
    )
    gemma_ops_config: str = Field("gemma-ops.toml", description="The config file")
    google_cloud_project: str | None = Field(
        None, pattern=r"^[a-z0-9][a-z0-9.:-]*$", description="Without it, Google is never called"
    )
    slack_api_url: HttpUrl = Field("https://slack.com/api", description="Slack's base URL")
    pagerduty_api_url: HttpUrl = Field(
        "https://events.pagerduty.com", description="In the EU: https://events.eu.pagerduty.com"
    )
    google_api_url: HttpUrl | None = Field(
        None, description="A stand-in for Google and Hugging Face. Calls to it are anonymous"
    )
    gemma_ops_server_url: str = Field(
        "http://{ip}:{port}",
        pattern=r"^https?://([^{}]|\{ip\}|\{port\})+$",
        description="How to reach a VM",
    )
    k_service: str | None = Field(None, description="Set by Cloud Run")


class Overrides(EnvSettingsSource):
    def decode_complex_value(self, field_name: str, field: Any, value: Any) -> Any:
        """Loading has read those that are JSON, and would not have `a,b` refused."""
        return value


class Settings(BaseSettings, frozen=True, defer_build=True):
    env: Variables = Field(default_factory=Variables)
    slack: SlackTable = Field(default_factory=SlackTable)
    team: TeamTable = Field(default_factory=TeamTable)
    access: AccessTable = Field(default_factory=AccessTable)
    backends: dict[ExternalName, ExternalBackend] = Field({}, description="External backends")
    cloud: CloudTable = Field(default_factory=CloudTable)
    presets: dict[str, dict[str, Any]] = Field({}, description="Overrides of a preset's values")
    money: MoneyTable = Field(default_factory=MoneyTable)
    rollout: RolloutTable = Field(default_factory=RolloutTable)
    alerts: AlertsTable = Field(default_factory=AlertsTable)
    ask: AskTable = Field(default_factory=AskTable)
    digest: DigestTable = Field(default_factory=DigestTable)
    mcp: McpTable = Field(default_factory=McpTable)
    timing: TimingTable = Field(default_factory=TimingTable)
    # Dotted key → the file or variable that set it.
    sources: dict[str, str] = Field({}, exclude=True)

    @cached_property
    def catalog(self) -> CatalogRates:
        """The defaults of `[money.prices]`, which Google sets, and which change while we run."""
        return CatalogRates()

    @classmethod
    def settings_customise_sources(
        cls, settings_cls: type[BaseSettings], init_settings: Any, *_: Any, **__: Any
    ) -> tuple[Any, ...]:
        """The variables given as `overrides` beat the other arguments, which are the file's."""
        overrides = Overrides(settings_cls, env_nested_delimiter="__")
        overrides.env_vars = init_settings.init_kwargs.pop("overrides", {})
        return overrides, init_settings
