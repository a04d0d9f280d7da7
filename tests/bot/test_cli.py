import asyncio
import signal
import subprocess
import sys

import pytest

from tests.world import eventually
from tests.world.processes import finish

HEAVY = {"sqlalchemy", "aiohttp", "dbos", "openai", "grpc", "numpy", "matplotlib", "slack_sdk"}


def test_help_loads_nothing_heavy():
    code = "import sys; from bot.__main__ import main; main(); print(*sys.modules)"
    program = [sys.executable, "-c", code, "--help"]
    shown = subprocess.run(program, capture_output=True, text=True, check=True)
    assert "teardown" in shown.stdout
    assert not HEAVY & set(shown.stdout.splitlines()[-1].split())


@pytest.mark.slow
async def test_exit_codes_tell_results_from_failures_and_wrong_usage(bare_world):
    bare_world.configure(
        backends={
            "dead": {"kind": "external", "url": f"{bare_world.sandbox.url}/hosts/10.0.0.9/1/v1"}
        }
    )
    lines = ("status --json", "check dead --json", "--json check dad", "stats")
    status, check, unknown, misspelt = await asyncio.gather(*map(bare_world.cli, lines))

    assert (status.code, status.json["backends"][0]["state"]) == (0, "unhealthy")
    assert (check.code, check.json["error"]["code"]) == (1, "failed")
    assert (unknown.code, unknown.json["error"]["code"]) == (2, "usage")
    assert (misspelt.code, misspelt.out) == (2, "")
    assert misspelt.err == "There is no command “stats”. Did you mean status?\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variables", "says"),
    [
        ({"SLACK_BOT_TOKEN": ""}, "Missing setting SLACK_BOT_TOKEN."),
        ({"SLACK_BOT_TOKEN": "xoxb-wrong"}, "Slack refused SLACK_BOT_TOKEN: invalid_auth."),
        ({"GEMMA_OPS_SLACK__CHANEL": "C123"}, "Unknown setting slack.chanel"),
    ],
)
async def test_a_bad_setting_stops_the_bot_with_one_line(bare_world, variables, says):
    bare_world.environment |= variables
    run = await bare_world.cli("serve")
    assert run.code == 1
    [line] = (run.out + run.err).splitlines()
    assert line.startswith(says)


async def test_a_terminal_that_knows_only_ascii_still_gets_the_result(bare_world):
    bare_world.environment |= {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    run = await bare_world.cli("deploy")
    assert run.code == 0 and "cloudrun" in run.out


@pytest.mark.slow
async def test_control_codes_in_an_answer_do_not_reach_the_terminal(world):
    await world.deploy("l4")
    world.cloud.model.answer = "[bold]safe\x1b]0;title\x07"
    run = await world.cli("ask why")
    assert run.out == "[bold]safe]0;title\n"
    assert "TTFT" in run.err


@pytest.mark.slow
async def test_a_lone_cli_says_what_it_leaves_unfinished_and_can_resume_it(bare_world):
    world = bare_world
    world.cloud.faults.tpu_held_in = "WAITING_FOR_RESOURCES"
    deploying = await world.spawn("deploy", "v5e")
    await eventually(world.cloud.resources)
    deploying.send_signal(signal.SIGINT)
    stopped = await finish(deploying)
    assert stopped.code == 130
    assert "Unfinished: deploy of v5e" in stopped.err

    world.cloud.faults.tpu_held_in = None
    assert (await world.cli("resume --json")).code == 0
    assert world.cloud.running() == ["v5e"]
