import json
import re
from pathlib import Path

import pytest
from slack_sdk.web.async_client import AsyncWebClient

from bot.reference import pages
from sandbox.slack.methods import METHODS

ROOT = Path(__file__).parents[2]
PACKAGES = ("alerts", "bench", "bot", "core", "deploy", "diagnosis", "handlers", "serving")
# The scope of these depends on the kind of channel. The team's channel is never a direct message.
BY_CHANNEL = {
    "conversations.history": {"channels:history", "groups:history", "im:history"},
    "conversations.replies": {"channels:history", "groups:history", "im:history"},
    "conversations.info": {"channels:read", "groups:read"},
    "users.conversations": {"channels:read", "groups:read"},
}
# A message may have files attached, whose download is no method of the Web API.
BY_EVENT = {
    "app_home_opened": set(),
    "app_mention": {"app_mentions:read", "files:read"},
    "message.im": {"im:history", "files:read"},
}
SDK_HELPERS = {"files_upload_v2": "files.completeUploadExternal"}


def test_the_reference_pages_are_current():
    for path, text in pages().items():
        assert path.read_text() == text, "Run: python -m bot.reference"


def test_every_setting_and_argument_is_explained():
    for text in pages().values():
        assert re.findall(r"^\| (`.+?`) \|(?:.*\|)? +\|$", text, re.M) == []
        assert re.findall(r"^- (`.+?`): *(?:\(.*\))?$", text, re.M) == []


def slack_methods_in_the_code():
    source = "".join(p.read_text() for name in PACKAGES for p in (ROOT / name).rglob("*.py"))
    named = set(re.findall(r'[".]([a-z]+_\w+)["(]', source)) & set(vars(AsyncWebClient))
    return {SDK_HELPERS.get(name, name.replace("_", ".")) for name in named}


@pytest.mark.parametrize("kind", ["http", "socket"])
def test_a_manifest_asks_for_exactly_the_scopes_that_the_code_needs(kind):
    manifest = json.loads((ROOT / "infra" / "slack" / f"manifest-{kind}.json").read_text())
    events = manifest["settings"]["event_subscriptions"]["bot_events"]
    needed = {"commands"}.union(*(BY_EVENT[event] for event in events))
    for method in slack_methods_in_the_code():
        needed |= BY_CHANNEL.get(method) or {METHODS[method].scope} - {None}
    assert set(manifest["oauth_config"]["scopes"]["bot"]) == needed
