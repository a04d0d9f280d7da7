"""The payloads that Slack sends to an app."""

import secrets
import time

from sandbox.slack.arguments import Json
from sandbox.slack.messages import Message
from sandbox.slack.state import Exchange, State
from sandbox.slack.workspace import APP_ID, BOT, TEAM

_APP = {"token": "deprecated-verification-token", "api_app_id": APP_ID}
_DOMAIN = "sandbox"


def slash_command(slack: State, exchange: Exchange, command: str, text: str) -> Json:
    channel = _channel(slack, exchange)
    return {
        **_APP,
        "team_id": TEAM,
        "team_domain": _DOMAIN,
        "channel_id": channel["id"],
        "channel_name": channel["name"],
        "user_id": exchange.user,
        "user_name": slack.workspace.users[exchange.user].handle,
        "command": command,
        "text": text,
        "is_enterprise_install": "false",
        "response_url": _response_url(slack, exchange),
        "trigger_id": exchange.trigger_id,
    }


def click(slack: State, exchange: Exchange, message: Message, action: Json) -> Json:
    container = {
        "type": "message",
        "message_ts": message.ts,
        "channel_id": message.channel,
        "is_ephemeral": message.ephemeral,
    }
    if message.thread_ts:
        container["thread_ts"] = message.thread_ts
    return {
        **_interaction(slack, exchange, "block_actions"),
        **({} if message.ephemeral else {"message": message.to_api()}),
        "container": container,
        "channel": _channel(slack, exchange),
        "state": {"values": {}},
        "response_url": _response_url(slack, exchange),
        "actions": [{**action, "action_ts": exchange.ts}],
    }


def action_in_view(slack: State, exchange: Exchange, view: Json, action: Json) -> Json:
    """It has no channel, and no response_url."""
    return {
        **_interaction(slack, exchange, "block_actions"),
        "container": {"type": "view", "view_id": view["id"]},
        "view": view,
        "actions": [{**action, "action_ts": exchange.ts}],
    }


def shortcut(slack: State, exchange: Exchange, message: Message, callback_id: str) -> Json:
    return {
        **_interaction(slack, exchange, "message_action"),
        "callback_id": callback_id,
        "action_ts": exchange.ts,
        "channel": _channel(slack, exchange),
        "message": message.to_api(),
        "message_ts": message.ts,
        "response_url": _response_url(slack, exchange),
    }


def home_opened(exchange: Exchange, tab: str) -> Json:
    place = {"user": exchange.user, "channel": exchange.channel, "tab": tab}
    return _envelope({"type": "app_home_opened", **place, "event_ts": exchange.ts})


def submission(slack: State, exchange: Exchange, view: Json) -> Json:
    return {**_interaction(slack, exchange, "view_submission"), "view": view, "response_urls": []}


def message_event(slack: State, message: Message, kind: str) -> Json:
    """`kind` is "app_mention" or "message"."""
    team = slack.workspace.users[message.user].team
    event = {**message.to_api(), "type": kind, "channel": message.channel, "team": team}
    event["event_ts"] = message.ts
    if team != TEAM:
        event |= {"user_team": team, "source_team": team}
    if message.files:  # Such an event does not say where its author is from.
        event = {key: value for key, value in event.items() if not key.endswith("team")}
    if kind == "message":
        channel_types = {"public": "channel", "private": "group", "im": "im"}
        event["channel_type"] = channel_types[slack.workspace.channels[message.channel].kind]
    if message.files and kind == "message":
        event["subtype"] = "file_share"
    is_shared = team != TEAM or slack.workspace.channels[message.channel].is_connect
    if message.files and is_shared:  # The rest takes a call of files.info.
        event["files"] = [{"id": f.id, "file_access": "check_file_info"} for f in message.files]
    return _envelope(event, is_shared)


def _envelope(event: Json, is_shared: bool = False) -> Json:
    installation = {"team_id": TEAM, "user_id": BOT, "is_bot": True}
    return {
        **_APP,
        "type": "event_callback",
        "team_id": TEAM,
        "context_team_id": TEAM,
        "context_enterprise_id": None,
        "event": event,
        "event_id": f"Ev{secrets.token_hex(5).upper()}",
        "event_time": int(time.time()),
        "event_context": secrets.token_hex(8),
        "authorizations": [{**installation, "enterprise_id": None, "is_enterprise_install": False}],
        "is_ext_shared_channel": is_shared,
    }


def _interaction(slack: State, exchange: Exchange, kind: str) -> Json:
    user = slack.workspace.users[exchange.user]
    return {
        **_APP,
        "type": kind,
        # Even for an outsider, `team` is the app's; only `user.team_id` tells them apart.
        "team": {"id": TEAM, "domain": _DOMAIN},
        "user": {"id": user.id, "username": user.handle, "name": user.handle, "team_id": user.team},
        "enterprise": None,
        "is_enterprise_install": False,
        "trigger_id": exchange.trigger_id,
    }


def _channel(slack: State, exchange: Exchange) -> Json:
    channel = slack.workspace.channels[exchange.channel]
    return {"id": channel.id, "name": "privategroup" if channel.kind == "private" else channel.name}


def _response_url(slack: State, exchange: Exchange) -> str:
    return f"{slack.url}/slack/response/{exchange.key}"
