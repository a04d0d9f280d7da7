"""The Web API's methods, each with its budget and the scope it needs."""

from collections.abc import Callable
from typing import NamedTuple

from sandbox.slack.arguments import Arguments, Json
from sandbox.slack.methods import chat, conversations, directory, files, streams, views
from sandbox.slack.state import State


class SlackMethod(NamedTuple):
    run: Callable[[State, Arguments], Json]
    per_minute: int
    scope: str | None = None


METHODS = {
    "apps.connections.open": SlackMethod(directory.open_connection, 20),
    "auth.test": SlackMethod(directory.auth_test, 300),
    "chat.appendStream": SlackMethod(streams.append, 100, "chat:write"),
    "chat.delete": SlackMethod(chat.delete, 50, "chat:write"),
    "chat.getPermalink": SlackMethod(chat.get_permalink, 300),
    "chat.postEphemeral": SlackMethod(chat.post_ephemeral, 100, "chat:write"),
    "chat.postMessage": SlackMethod(chat.post_message, 300, "chat:write"),
    "chat.startStream": SlackMethod(streams.start, 20, "chat:write"),
    "chat.stopStream": SlackMethod(streams.stop, 20, "chat:write"),
    "chat.update": SlackMethod(chat.update, 50, "chat:write"),
    # These four check their scope themselves, because it depends on the kind of channel.
    "conversations.history": SlackMethod(conversations.history, 50),
    "conversations.info": SlackMethod(conversations.info, 50),
    "conversations.replies": SlackMethod(conversations.replies, 50),
    "users.conversations": SlackMethod(conversations.joined, 50),
    "conversations.open": SlackMethod(conversations.open_dm, 50, "im:write"),
    "files.completeUploadExternal": SlackMethod(files.complete_upload, 100, "files:write"),
    "files.delete": SlackMethod(files.delete, 50, "files:write"),
    "files.getUploadURLExternal": SlackMethod(files.get_upload_url, 100, "files:write"),
    "files.info": SlackMethod(files.info, 100, "files:read"),
    "usergroups.list": SlackMethod(directory.list_groups, 20, "usergroups:read"),
    "usergroups.users.list": SlackMethod(directory.list_group_members, 20, "usergroups:read"),
    "users.info": SlackMethod(directory.user_info, 100, "users:read"),
    "views.open": SlackMethod(views.open_modal, 100),
    "views.publish": SlackMethod(views.publish, 100),
    "views.update": SlackMethod(views.update, 100),
}
