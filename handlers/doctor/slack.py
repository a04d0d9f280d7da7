"""Whether Slack lets the bot do what its manifest and its config expect."""

import json
from pathlib import Path

from core.settings import Settings
from core.slack.client import Slack, SlackError
from core.units import counted
from handlers.doctor.report import CheckResult, failed, ok, skipped, warning

MANIFEST = Path(__file__).parents[2] / "infra" / "slack" / "manifest-http.json"
NAMES = ("Slack token", "Slack scopes", "Channel", "Access")
REINSTALL = "Add them under the Slack app's OAuth & Permissions, and reinstall the app."
UPDATE_THE_APP = (
    "Under the Slack app's App Manifest, put in the new one from infra/slack/ with your own URLs, "
    "and reinstall the app. That adds Home, attached files and the shortcut Diagnose this."
)
CHANNEL_ID = "its id is at the foot of the channel's details"


async def check_slack(slack: Slack | None, settings: Settings) -> dict[str, CheckResult]:
    if slack is None:
        return dict.fromkeys(NAMES, skipped("SLACK_BOT_TOKEN is not set"))
    try:
        identity = await slack.call("auth_test")
    except SlackError as error:
        refused = failed(
            f"Slack refused it: {error.code}.",
            "Set SLACK_BOT_TOKEN to the Bot User OAuth Token, under the app's OAuth & Permissions.",
        )
        rest = dict.fromkeys(NAMES, skipped("the token does not work"))
        return rest | {NAMES[0]: passing_fault(error) or refused}
    headers = {name.lower(): value for name, value in identity.headers.items()}
    findings = (
        _token(identity["user"], identity["team"], identity.get("bot_id")),
        _scopes({scope.strip() for scope in headers.get("x-oauth-scopes", "").split(",")}),
        await _channel(slack, settings.slack.channel, identity["user"]),
        await _access(slack, settings),
    )
    return dict(zip(NAMES, findings, strict=True))


def _token(user: str, team: str, bot_id: str | None) -> CheckResult:
    if bot_id is None:
        return failed(
            "It is a person's token.", "Set SLACK_BOT_TOKEN to the one that starts xoxb-."
        )
    return ok(f"{user} in {team}")


def _scopes(granted: set[str]) -> CheckResult:
    needed = set(json.loads(MANIFEST.read_text())["oauth_config"]["scopes"]["bot"])
    missing = sorted(needed - granted)
    if missing == ["files:read"]:
        return warning("Missing: files:read, so attached files cannot be read.", UPDATE_THE_APP)
    if missing:
        return failed(f"Missing: {', '.join(missing)}.", REINSTALL)
    return ok(f"all {len(needed)}")


async def _channel(slack: Slack, identity: str | None, bot: str) -> CheckResult:
    if identity is None:
        return failed(
            "Alerts and approvals have nowhere to go.", f"Set [slack] channel: {CHANNEL_ID}."
        )
    invite = f"type /invite @{bot}"
    try:
        identity = await slack.channel_id(identity)
        channel = (await slack.call("conversations_info", channel=identity))["channel"]
    except SlackError as error:
        if error.code == "missing_scope":
            return skipped("a scope is missing")
        return passing_fault(error) or failed(
            f"The bot cannot see {identity}: {error.code}.",
            f"If it exists, {invite} there. If not, correct [slack] channel: {CHANNEL_ID}.",
        )
    name = f"#{channel['name']}"
    if channel.get("is_archived"):
        return failed(f"{name} is archived.", "Unarchive it, or change [slack] channel.")
    if not channel.get("is_member"):
        return failed(f"The bot is not in {name}.", f"In {name}, {invite}.")
    shared = ", which people of another workspace can read" if channel.get("is_ext_shared") else ""
    return ok(f"{name}{shared}")


async def _access(slack: Slack, settings: Settings) -> CheckResult:
    access = settings.access
    people: dict[str, list[str]] = {}
    for entry in dict.fromkeys([*access.on_call, *access.operators]):
        try:
            people[entry] = await slack.members(entry)
        except SlackError as error:
            return passing_fault(error) or _unreadable_group(entry, error.code)
    on_call = {person for entry in access.on_call for person in people[entry]}
    operators = {person for members in people.values() for person in members}
    if not operators:
        return failed("Nobody may change anything.", "Add member ids to [access] on_call.")
    if not on_call and access.on_call:
        return failed("Nobody can approve.", f"Add people to {', '.join(access.on_call)} in Slack.")
    if not on_call:
        return warning("Approvals need a terminal.", "Add member ids to [access] on_call.")
    if access.two_person and len(on_call) == 1:
        return warning(
            "With two_person, nobody can approve what the one person on call asks for.",
            "Add a second person to [access] on_call.",
        )
    return ok(f"{counted(len(operators), 'operator')}, {len(on_call)} of them on call")


def _unreadable_group(group: str, code: str) -> CheckResult:
    if code == "missing_scope":
        return skipped("a scope is missing")
    if code in ("plan_upgrade_required", "paid_teams_only"):
        return failed(
            "User groups need a paid Slack plan.", f"In [access], replace {group} by member ids."
        )
    return failed(
        f"Slack cannot list the group {group}: {code}.",
        "Correct its id in [access]. It is under Copy group ID, in the group's profile.",
    )


def passing_fault(error: SlackError) -> CheckResult | None:
    if not error.may_pass:
        return None
    fix = "Run doctor again in a minute. If it stays, check the network and SLACK_API_URL."
    return failed(f"Slack did not answer: {error.code}.", fix)
