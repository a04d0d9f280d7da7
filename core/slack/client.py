"""Slack's Web API with no hidden retries, since a repeated post is a second message."""

import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any

import aiohttp
from slack_sdk.errors import SlackApiError, SlackRequestError
from slack_sdk.web.async_client import AsyncWebClient
from slack_sdk.web.async_slack_response import AsyncSlackResponse
from slack_sdk.webhook.async_client import AsyncWebhookClient

TIMEOUT_SECONDS = 10
CLOCK_SKEW_SECONDS = 300
CANNOT_POST_THERE = {
    "cannot_reply_to_message",
    "channel_not_found",
    "is_archived",
    "is_inactive",
    "not_in_channel",
    "restricted_action",
    "restricted_action_non_threadable_channel",
    "restricted_action_read_only_channel",
    "restricted_action_thread_locked",
    "restricted_action_thread_only_channel",
}
BAD_TOKEN = {"account_inactive", "invalid_auth", "not_authed", "token_expired", "token_revoked"}


class SlackError(Exception):
    """`code` is Slack's own, or `unreachable`, after which the call may or may not have acted."""

    def __init__(self, code: str, retry_after: float | None = None) -> None:
        super().__init__(code)
        self.code = code
        self.retry_after = retry_after

    @property
    def may_have_acted(self) -> bool:
        return self.code in ("unreachable", "internal_error", "fatal_error", "request_timeout")

    @property
    def may_pass(self) -> bool:
        return self.may_have_acted or self.code in ("ratelimited", "service_unavailable")


class Slack:
    def __init__(self, token: str, api_url: str) -> None:
        # The SDK reads HTTPS_PROXY itself. `trust_env` would cost each request a turn in a thread.
        self.session = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=TIMEOUT_SECONDS))
        self.web = AsyncWebClient(
            token, f"{api_url}/", TIMEOUT_SECONDS, session=self.session, retry_handlers=[]
        )
        self.is_token_refused = False
        # By the scopes that Slack's latest answer listed.
        self.reads_files = True
        self._throttled_until: dict[str, float] = {}
        self._channel_ids: dict[str, str] = {}

    async def call(self, method: str, **arguments: Any) -> AsyncSlackResponse:
        """Calls the SDK's method of that name. A throttled method fails at once until it may go."""
        wait = self._throttled_until.get(method, 0) - time.monotonic()
        if wait > 0:
            raise SlackError("ratelimited", wait)
        request: Callable[..., Awaitable[AsyncSlackResponse]] = getattr(self.web, method)
        try:
            response = await request(**arguments)
        except SlackApiError as error:
            refusal = self._translate(method, error.response)
            self.is_token_refused |= refusal.code in BAD_TOKEN
            raise refusal from error
        except (aiohttp.ClientError, SlackRequestError, TimeoutError) as error:
            raise SlackError("unreachable") from error
        self.is_token_refused = False
        for name, scopes in response.headers.items():
            if name.lower() == "x-oauth-scopes":
                self.reads_files = "files:read" in scopes
        return response

    async def history(
        self, channel: str | None, thread_ts: str | None, since: datetime | None = None
    ) -> AsyncIterator[dict[str, Any]]:
        """A channel's or a thread's messages, with their metadata, from a little before then."""
        method = "conversations_replies" if thread_ts else "conversations_history"
        arguments = {
            "channel": channel,
            "oldest": f"{since.timestamp() - CLOCK_SKEW_SECONDS:.6f}" if since else None,
            "include_all_metadata": True,
            "limit": 200,
            **({"ts": thread_ts} if thread_ts else {}),
        }
        async for message in self._pages(method, "messages", arguments):
            yield message

    async def name_of(self, actor: str) -> str:
        """For a file, where a mention means nothing. The id will do if Slack cannot say."""
        if re.fullmatch(r"[UW][A-Z0-9]+", actor):
            with suppress(SlackError):
                user = (await self.call("users_info", user=actor))["user"] or {}
                return str(user.get("real_name") or user.get("name") or actor)
        return actor

    async def channel_id(self, channel: str) -> str:
        """Only a post may name its channel as `#ops`. A name that is not found is returned."""
        if channel.startswith("#") and channel not in self._channel_ids:
            joined = {"types": "public_channel,private_channel", "limit": 200}
            try:
                async for found in self._pages("users_conversations", "channels", joined):
                    self._channel_ids[f"#{found['name']}"] = found["id"]
            except SlackError as error:
                if error.may_pass:
                    raise
        return self._channel_ids.get(channel, channel)

    async def members(self, user_or_group: str) -> list[str]:
        if not user_or_group.startswith("S"):
            return [user_or_group]
        return list((await self.call("usergroups_users_list", usergroup=user_or_group))["users"])

    async def respond(self, response_url: str, payload: Mapping[str, Any]) -> None:
        """Answers one person privately, whether or not the bot is in the channel."""
        hook = AsyncWebhookClient(response_url, session=self.session, retry_handlers=[])
        try:
            reply = await hook.send_dict(
                {"response_type": "ephemeral", "replace_original": False, **payload}
            )
        except (aiohttp.ClientError, TimeoutError) as error:
            raise SlackError("unreachable") from error
        if reply.status_code == 429:
            raise SlackError("ratelimited")
        if reply.status_code >= 500:
            raise SlackError("unreachable")
        # The body is plain text or JSON, and a refusal can come with any status.
        refusal = re.search(r'"error":\s*"([^"]*)"', reply.body)
        if refusal or reply.status_code != 200:
            raise SlackError((refusal[1] if refusal else reply.body)[:100])

    async def close(self) -> None:
        await self.session.close()

    async def _pages(
        self, method: str, key: str, arguments: Mapping[str, Any]
    ) -> AsyncIterator[dict[str, Any]]:
        cursor = None
        while True:
            page = await self.call(method, cursor=cursor, **arguments)
            for item in page[key] or ():
                yield item
            if not (cursor := (page.get("response_metadata") or {}).get("next_cursor")):
                return

    def _translate(self, method: str, response: Any) -> SlackError:
        is_read = isinstance(response, AsyncSlackResponse)
        status = response.status_code if is_read else response.status
        body = response.data if is_read and isinstance(response.data, dict) else {}
        if status == 429 or body.get("error") in ("ratelimited", "rate_limited"):
            headers = {name.lower(): value for name, value in response.headers.items()}
            given = headers.get("retry-after", "")  # A proxy's may be a date.
            wait = float(given) if given.isdecimal() else 1
            self._throttled_until[method] = time.monotonic() + wait
            return SlackError("ratelimited", wait)
        did_nothing = 400 <= status < 500 or status == 501  # A proxy refuses in its own words.
        return SlackError(body.get("error") or (f"http_{status}" if did_nothing else "unreachable"))
