"""One person with a Google project and a laptop: no Slack, and no bot."""

import asyncio
import os
import pty
import tomllib

import pytest

from bot.setup.program import initialize
from sandbox.server import PROJECT
from tests.world import eventually


async def at_a_terminal(world, words, prompt, typed):
    keyboard, device = pty.openpty()
    screen = bytearray()
    loop = asyncio.get_running_loop()
    loop.add_reader(keyboard, lambda: screen.extend(os.read(keyboard, 65536)))
    try:
        process = await world.spawn(*words.split(), stdin=device, stdout=device, stderr=device)
        await eventually(lambda: prompt.encode() in screen or process.returncode is not None)
        os.write(keyboard, f"{typed}\n".encode())
        code = await process.wait()
        os.write(device, b"[end]")
        await eventually(lambda: screen.endswith(b"[end]"))
        return code, screen.decode()
    finally:
        loop.remove_reader(keyboard)
        os.close(keyboard)
        os.close(device)


@pytest.mark.slow
@pytest.mark.timeout(600)
async def test_a_person_alone_deploys_asks_benchmarks_and_tears_down(bare_world):
    world = bare_world
    world.environment = {k: v for k, v in world.environment.items() if not k.startswith("SLACK_")}
    world.environment["GEMMA_OPS_SERVER_URL"] = f"{world.sandbox.url}/hosts/nowhere/1"
    initialize(
        [
            "--mode=cli",
            f"--project={PROJECT}",
            "--regions=",
            "--monthly-budget=",
            f"--dir={world.folder}",
        ]
    )
    written = tomllib.loads((world.folder / "gemma-ops.toml").read_text())
    world.config = written | {"timing": world.config["timing"]}

    examined = await world.cli("doctor")
    assert examined.code == 0, examined
    deployed = await world.cli("deploy l4 --name chat")
    assert deployed.code == 0, deployed
    assert "untested" not in deployed.out

    world.cloud.model.answer = "Because of scattering."
    asked = await world.cli("ask why is the sky blue?")
    assert (asked.code, asked.out) == (0, "Because of scattering.\n")

    world.cloud.model.answer = None
    sweep = "--concurrency 4 --context 128 --output-tokens 8 --requests 8"
    [cell] = (await world.cli(f"bench chat {sweep} --json")).json["cells"]
    assert (cell["completed"], cell["failed"]) == (8, 0)

    piped = await world.cli("teardown chat --yes", stdin="chat\n")
    assert (piped.code, world.cloud.running()) == (1, ["chat"])
    assert "gemma-ops approve" in piped.out

    code, screen = await at_a_terminal(world, "teardown chat", "Type chat to approve", "chat")
    assert (code, world.cloud.resources()) == (0, []), screen
    assert "deleted" in screen.lower()
    assert world.slack.calls == []
