import asyncio
import json
import os
import shlex
from asyncio.subprocess import PIPE, STDOUT
from contextlib import AsyncExitStack

from bot.cli.output import Output
from bot.cli.session import Terminal
from bot.serve import running_bot
from bot.standalone import LocalWorker
from core.errors import Problem
from core.settings import load_settings
from handlers.parsing import parse
from sandbox.slack import MEMBER, ON_CALL, OPERATOR, OPS, OUTSIDER, SECOND_ON_CALL
from tests.world.clock import Clock
from tests.world.processes import GEMMA_OPS, BotProcess, finish
from tests.world.waiting import PATIENCE

CONFIG = {
    "slack": {"channel": OPS},
    "access": {"operators": [OPERATOR], "on_call": [ON_CALL, SECOND_ON_CALL]},
    # A busy machine slows either version at random, so only the stories about speed judge it.
    "rollout": {"watch": "0s", "latency_margin": 1000, "traffic_latency_margin": 1000},
    # Shorter beats save waiting, which other workers fill, and cost CPU, which they cannot.
    # Acks and glances wait long, so that a busy machine changes no answer.
    "timing": {
        "ack": "30s",
        "glance": "10s",
        "poll": "100ms",
        "sweep": "1s",
        "takeover": "6s",
        "patience": "20s",
        "dns": "100ms",
    },
}
PRODUCT_VARIABLES = (
    "SLACK_",
    "PAGERDUTY_",
    "GOOGLE_",
    "GEMMA_OPS_",
    "DATABASE_URL",
    "K_SERVICE",
    "HOST",
)


class World:
    """`config` and `environment` may be changed before a bot, a process or the CLI starts."""

    def __init__(self, sandbox, database_url, folder):
        self.sandbox, self.slack, self.cloud = sandbox, sandbox.slack, sandbox.google
        self.folder, self.clock = folder, Clock()
        self.slack.rate_limits, self.slack.ack_limit, self.slack.share_delay = False, PATIENCE, 0
        self.member, self.operator, self.on_call, self.second_on_call, self.outsider = (
            self.slack.person(user)
            for user in (MEMBER, OPERATOR, ON_CALL, SECOND_ON_CALL, OUTSIDER)
        )
        self.config = {table: dict(values) for table, values in CONFIG.items()}
        self.environment = {**sandbox.environment(), "DATABASE_URL": database_url, "PORT": "0"}
        self.bot = None
        self._bot_stack = AsyncExitStack()
        self._children = []

    @property
    def services(self):
        """Those of the bot in this process, for looking at its database."""
        return self.bot.services

    def configure(self, **tables):
        for table, values in tables.items():
            self.config.setdefault(table, {}).update(values)

    def variables(self):
        """The whole environment of a product process."""
        path = self.folder / "gemma-ops.toml"
        path.write_text("".join(f"{k} = {_toml(v)}\n" for k, v in self.config.items()))
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(PRODUCT_VARIABLES)}
        return {**inherited, **self.environment, "GEMMA_OPS_CONFIG": str(path)}

    def settings(self):
        return load_settings(self.variables())

    async def start_bot(self):
        self.bot = await self._bot_stack.enter_async_context(running_bot(self.settings()))
        self.slack.request_urls = [f"{self.bot.url}/slack/events"]

    async def stop_bot(self):
        self.bot, self.slack.request_urls = None, []
        await self._bot_stack.aclose()

    async def restart_bot(self):
        await self.stop_bot()
        await self.start_bot()

    async def spawn_bot(self):
        """A bot in a process of its own, which Slack then talks to."""
        log = self.folder / f"bot-{len(self._children)}.log"
        with log.open("w") as out:
            bot = BotProcess(await self.spawn("serve", stdout=out, stderr=STDOUT), log)
        await bot.wait_until_listening()
        self.slack.request_urls = [bot.events_url]
        return bot

    async def spawn(self, *words, **streams):
        streams = {"stdin": PIPE, "stdout": PIPE, "stderr": PIPE} | streams
        child = await asyncio.create_subprocess_exec(
            *GEMMA_OPS, *words, env=self.variables(), **streams
        )
        self._children.append(child)
        return child

    async def cli(self, line, stdin=""):
        """`gemma-ops LINE` as a process, which takes seconds. See `json`."""
        return await finish(await self.spawn(*shlex.split(line)), stdin)

    async def json(self, line):
        """What `gemma-ops LINE --json` prints, from the same code inside the running bot."""
        output = _Captured()
        async with AsyncExitStack() as stack:
            worker = _Idle(self.services, stack)
            terminal = Terminal(self.services, worker, output)
            try:
                await terminal.run(*parse(shlex.split(line), "cli"))
            except Problem as problem:
                return problem.to_json()
        return output.data

    async def answer(self, exchange, containing="", **criteria):
        """The bot's first message after something a person did, once it matches."""
        return await self.slack.wait_for_message(
            containing, after=exchange, visible_to=exchange.user, timeout=PATIENCE, **criteria
        )

    async def deploy(self, words="l4"):
        result = await self.json(f"deploy {words}")
        assert "error" not in result, result
        return result

    async def close(self):
        for child in self._children:
            if child.returncode is None:
                child.kill()
            await child.wait()
        try:
            await self.stop_bot()
        finally:
            self.clock.close()


class _Idle(LocalWorker):
    """This process has the bot's worker, and DBOS allows no second one."""

    async def ensure_worker(self):
        pass


class _Captured(Output):
    def __init__(self):
        super().__init__(as_json=True)

    def outcome(self, data, message):
        self.data = data


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(k)} = {_toml(v)}" for k, v in value.items()) + "}"
    return json.dumps(value)
