"""The bot: Slack's requests, the worker and the schedules, in one process."""

import asyncio
import gc
import logging
import os
import signal
import sys
from collections.abc import AsyncIterator, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from bot.slack.door import SlackDoor
from core.errors import BadSettings, Problem, Transient
from core.housekeeping import prune
from core.logs import log_as_json
from core.operations.worker import Worker
from core.schedules import Schedule, follow
from core.settings import Settings
from core.slack.client import Slack, SlackError
from handlers.declaration import commands
from handlers.services import Services, open_services

log = logging.getLogger(__name__)
# Cloud Run kills the process 10 s after SIGTERM. These waits and Outbox.close must fit in it.
ACKS_SECONDS, FINISH_SECONDS, APOLOGY_SECONDS, FLUSH_SECONDS = 2.5, 4, 1.5, 0.5
SWEEPS_PER_PRUNE = 100


@dataclass(frozen=True)
class Bot:
    url: str
    services: Services


async def serve(settings: Settings) -> None:
    log_as_json()
    # Bolt takes this pair as an order to become an OAuth app.
    os.environ.pop("SLACK_CLIENT_ID", None)
    # While a thread imports a large library, the event loop waits this long after each system call.
    sys.setswitchinterval(0.0005)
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
        door = SlackDoor(services, core.slack, await _identify(core.slack))
        await stack.enter_async_context(Worker(core, services.workflows, is_bot=True).working())
        pruning = Schedule("prune", settings.timing.sweep * SWEEPS_PER_PRUNE, lambda: prune(core))
        due = [*services.schedules, *door.schedules, pruning]
        schedules = [follow(each, core.database) for each in due]
        await stack.enter_async_context(_in_background(core.outbox.keep_flushing(), *schedules))
        stack.push_async_callback(_drain, door, services)
        if token := settings.env.slack_app_token:
            await stack.enter_async_context(_socket_mode(door, token.get_secret_value()))
        yield Bot(await stack.enter_async_context(_listening(door, settings)), services)


def _require_slack_settings(settings: Settings) -> None:
    env = settings.env
    if env.slack_bot_token is None:
        raise BadSettings("Missing setting SLACK_BOT_TOKEN.")
    if env.slack_signing_secret is None and env.slack_app_token is None:
        raise BadSettings("Missing setting SLACK_SIGNING_SECRET (or SLACK_APP_TOKEN: Socket Mode).")


async def _identify(slack: Slack) -> Any:
    for wait in (0, 1, 2, 4):
        await asyncio.sleep(wait)
        try:
            return (await slack.call("auth_test")).data
        except SlackError as error:
            if not error.may_pass:
                raise BadSettings(f"Slack refused SLACK_BOT_TOKEN: {error.code}.") from None
    raise Transient(f"Slack does not answer at {slack.web.base_url} (SLACK_API_URL).")


async def _warm_up(services: Services) -> None:
    """Loads the slow libraries and the causes now, so that no command or incident waits."""
    await services.fleet.connections.openai()
    await services.google.warm_up()
    await asyncio.to_thread(services.incidents.catalogue)
    # What is loaded stays for good. From here on, many short collections suit acks better.
    gc.freeze()
    gc.set_threshold(3000)


@asynccontextmanager
async def _in_background(*work: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    tasks = [asyncio.create_task(each) for each in work]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def _drain(door: SlackDoor, services: Services) -> None:
    await door.finish(FINISH_SECONDS, APOLOGY_SECONDS)
    with suppress(Exception):
        await asyncio.wait_for(services.core.outbox.flush(), FLUSH_SECONDS)


@asynccontextmanager
async def _socket_mode(door: SlackDoor, token: str) -> AsyncIterator[None]:
    from slack_bolt.adapter.socket_mode.aiohttp import AsyncSocketModeHandler
    from slack_sdk.errors import SlackApiError

    # The handler itself would try a refused token for ever.
    try:
        link = await door.app.client.apps_connections_open(app_token=token)
    except SlackApiError as error:
        raise BadSettings(f"Slack refused SLACK_APP_TOKEN: {error.response['error']}.") from None
    handler: Any = AsyncSocketModeHandler(door.app, token)
    handler.client.wss_uri = link["url"]
    try:
        await handler.connect_async()
        yield
    finally:
        await handler.close_async()


@asynccontextmanager
async def _listening(door: SlackDoor, settings: Settings) -> AsyncIterator[str]:
    async def health(request: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    env = settings.env
    # With no signing secret nothing could be verified, so there is no route to forge requests to.
    app = door.app.web_app("/slack/events") if env.slack_signing_secret else web.Application()
    app.router.add_get("/health", health)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=ACKS_SECONDS)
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
