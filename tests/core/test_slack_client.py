import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from core.slack.client import Slack, SlackError


@pytest.mark.parametrize(
    ("header", "seconds"), [("30", 30), ("Fri, 01 Jan 2027 00:00:00 GMT", 1), ("", 1), ("inf", 1)]
)
async def test_a_proxys_429_is_a_rate_limit_whatever_its_retry_after_says(header, seconds):
    async def throttle(request):
        return web.json_response({"ok": False}, status=429, headers={"Retry-After": header})

    proxy = web.Application()
    proxy.router.add_route("*", "/api/auth.test", throttle)
    async with TestServer(proxy) as server:
        slack = Slack("xoxb-test", str(server.make_url("/api")))
        try:
            with pytest.raises(SlackError) as refusal:
                await slack.call("auth_test")
        finally:
            await slack.close()
    assert (refusal.value.code, refusal.value.retry_after) == ("ratelimited", seconds)
