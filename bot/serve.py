"""The bot: Slack's requests, the worker and the schedules, in one process."""

import asyncio
import gc
import logging
import signal
from collections.abc import AsyncIterator, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

from aiohttp import web
from slack_bolt.adapter.aiohttp import to_aiohttp_response, to_bolt_request
from tenacity import AsyncRetrying, RetryCallState, retry_if_exception, stop_after_attempt

from bot.health import Health
from bot.slack.door import SlackDoor
from bot.slack.socket_mode import SocketLink
from core.errors import BadSettings, Problem, Transient
from core.logs import log_as_json
from core.schedules import follow
from core.settings import Settings
from core.slack.client import Slack, SlackError
from core.workflows.worker import Worker
from handlers.declaration import commands
from handlers.digest.schedule import digest_schedules
from handlers.services import Services
from handlers.startup import open_services

log = logging.getLogger(__name__)
# Of `[timing] shutdown`, in which Outbox.close must fit too.
ACKS_SHARE, FINISH_SHARE, APOLOGY_SHARE, FLUSH_SHARE = 0.25, 0.4, 0.15, 0.05
TRIES_AT_START, FIRST_LINK_SECONDS = 4, 5


@dataclass(frozen=True)
class Bot:
    url: str
    services: Services


async def serve(settings: Settings) -> None:
    log_as_json()
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with running_bot(settings) as bot, _in_background(_warm_up(bot.services)):
        log.info("Listening on %s", bot.url)
        await stop.wait()


@asynccontextmanager
async def running_bot(settings: Settings) -> AsyncIterator[Bot]:
    _require_slack_settings(settings)
    commands()
    async with AsyncExitStack() as stack:
        services = await stack.enter_async_context(open_services(settings))
        core = services.core
        assert core.slack is not None
        identity = await _first_call(core.slack, "SLACK_BOT_TOKEN", "auth_test")
        door = SlackDoor(services, core.slack, identity)
        await stack.enter_async_context(Worker(core, services.workflows, is_bot=True).working())
        due = [*services.schedules, *door.schedules, *digest_schedules(services)]
        schedules = [follow(each, core.database) for each in due]
        await stack.enter_async_context(_in_background(core.outbox.keep_flushing(), *schedules))
        stack.push_async_callback(_drain, door, services)
        link = await stack.enter_async_context(_socket_mode(door, core.slack, settings))
        health = Health(core.database, core.slack, link)
        yield Bot(await stack.enter_async_context(_listening(door, health, settings)), services)


def _require_slack_settings(settings: Settings) -> None:
    env = settings.env
    if env.slack_bot_token is None:
        raise BadSettings("Missing setting SLACK_BOT_TOKEN.")
    if env.slack_signing_secret is None and env.slack_app_token is None:
        raise BadSettings("Missing setting SLACK_SIGNING_SECRET (or SLACK_APP_TOKEN: Socket Mode).")


async def _first_call(slack: Slack, setting: str, method: str, **arguments: Any) -> Any:
    """Tells a token that Slack refuses from a Slack that is busy or down."""

    def pause(state: RetryCallState) -> float:
        error = state.outcome and state.outcome.exception()
        return getattr(error, "retry_after", None) or state.attempt_number

    retrying = AsyncRetrying(
        retry=retry_if_exception(lambda error: isinstance(error, SlackError) and error.may_pass),
        wait=pause,
        stop=stop_after_attempt(TRIES_AT_START),
        reraise=True,
    )
    try:
        response: Any = await retrying(slack.call, method, **arguments)
    except SlackError as error:
        if not error.may_pass:
            raise BadSettings(f"Slack refused {setting}: {error.code}.") from None
        place = f"{slack.web.base_url} (SLACK_API_URL)"
        raise Transient(f"Slack does not answer at {place}: {error.code}.") from None
    return response.data


async def _warm_up(services: Services) -> None:
    """Loads the slow libraries and the causes now, so that no command or incident waits."""
    # First, since compiling its patterns would stall an answer that had begun.
    await asyncio.to_thread(services.incidents.catalogue)
    await services.fleet.connections.openai()
    await services.google.warm_up()
    gc.freeze()  # Or each full collection stops the bot for 0.3 s to walk those libraries.


@asynccontextmanager
async def _in_background(
    *work: Coroutine[Any, Any, None],
) -> AsyncIterator[list[asyncio.Task[None]]]:
    tasks = [asyncio.create_task(each) for each in work]
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def _drain(door: SlackDoor, services: Services) -> None:
    seconds = services.core.settings.timing.shutdown.total_seconds()
    await door.finish(seconds * FINISH_SHARE, seconds * APOLOGY_SHARE)
    with suppress(Exception):
        await asyncio.wait_for(services.core.outbox.flush(), seconds * FLUSH_SHARE)


@asynccontextmanager
async def _socket_mode(
    door: SlackDoor, slack: Slack, settings: Settings
) -> AsyncIterator[SocketLink | None]:
    if settings.env.slack_app_token is None:
        yield None
        return
    token = settings.env.slack_app_token.get_secret_value()
    opened = await _first_call(slack, "SLACK_APP_TOKEN", "apps_connections_open", app_token=token)
    link = SocketLink(door.app, token, opened["url"], settings.timing.poll)
    try:
        async with _in_background(link.connect()) as connecting:
            # If it takes longer, the bot gets on with its other work, and /health tells.
            await asyncio.wait(connecting, timeout=FIRST_LINK_SECONDS)
            yield link
    finally:
        await link.close_after_acks(settings.timing.shutdown.total_seconds() * ACKS_SHARE)


@asynccontextmanager
async def _listening(door: SlackDoor, health: Health, settings: Settings) -> AsyncIterator[str]:
    # Bolt's own web app would add OAuth routes if SLACK_CLIENT_ID and its secret happen to be set.
    async def from_slack(request: web.Request) -> web.Response:
        response = await door.app.async_dispatch(await to_bolt_request(request))
        return await to_aiohttp_response(response)

    env, app = settings.env, web.Application()
    app.router.add_get("/health", health.answer)
    # With no signing secret nothing could be verified, so there is no route to forge requests to.
    if env.slack_signing_secret:
        app.router.add_post("/slack/events", from_slack)
    for_acks = settings.timing.shutdown.total_seconds() * ACKS_SHARE
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=for_acks)
    await runner.setup()
    host = env.host or ("0.0.0.0" if env.k_service else "127.0.0.1")
    try:
        try:
            await web.TCPSite(runner, host, env.port).start()
        except OSError as error:
            raise Problem(f"Cannot listen on {host}:{env.port} (HOST, PORT): {error}") from None
        yield f"http://{host}:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()
