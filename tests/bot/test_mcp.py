import asyncio
import json
import signal
import sys
from contextlib import asynccontextmanager

import jsonschema
import pytest
from mcp import Client, StdioServerParameters, stdio_client

from alerts.intake.parsing import parse
from alerts.intake.synthetic import synthetic_entry
from diagnosis import load_catalogue
from handlers.declaration import Form, commands
from tests.bot.agents import agent_beside_the_bot, call, ended
from tests.world import eventually
from tests.world.function import push_body


@asynccontextmanager
async def agent_process(world):
    program = StdioServerParameters(
        command=sys.executable, args=["-m", "bot", "mcp"], env=world.variables()
    )
    with (world.folder / "stderr").open("w") as errors:
        async with Client(stdio_client(program, errors)) as client:
            yield client


@pytest.mark.slow
async def test_with_no_bot_an_agent_deploys_asks_and_can_only_request_a_teardown(bare_world):
    world = bare_world
    async with agent_process(world) as agent:
        started = await call(agent, "deploy", preset="l4", name="chat", max_model_len=16384)
        assert (await ended(agent, started))["state"] == "done"
        assert world.cloud.engine("chat").arguments.max_model_len == 16384
        world.cloud.model.script = ["Because of scattering."]
        answer = await call(agent, "ask", prompt="Why is the sky blue?", on=None)
        assert answer["answer"] == "Because of scattering."

        request = await call(agent, "teardown", backend="chat", yes=True)
        assert "needs approval" in request["error"]["message"]
        card = await world.slack.wait_for_message("chat", button="Approve")
        assert "mcp:" in card.text
        for tool in ("approve", "token"):
            refusal = await call(agent, tool, request=request["approval"], name="chat")
            assert f"There is no tool {tool}" in refusal["error"]["message"]
    assert world.cloud.running() == ["chat"]
    assert (world.folder / "stderr").read_text() == ""


@pytest.mark.slow
async def test_an_agent_that_is_stopped_names_what_is_unfinished_and_carries_it_on_later(
    bare_world,
):
    world = bare_world
    world.cloud.faults.tpu_held_in = "WAITING_FOR_RESOURCES"
    process = await world.spawn("mcp")
    hello = {
        "protocolVersion": "2025-06-18",
        "capabilities": {},
        "clientInfo": {"name": "test", "version": "1"},
    }
    deploy = {"name": "deploy", "arguments": {"preset": "v5e"}}
    for message in (
        {"id": 1, "method": "initialize", "params": hello},
        {"method": "notifications/initialized"},
        {"id": 2, "method": "tools/call", "params": deploy},
    ):
        process.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
    replies = [json.loads(await process.stdout.readline()) for _ in range(2)]
    started = replies[1]["result"]["structuredContent"]
    await eventually(world.cloud.resources)

    process.terminate()
    assert await asyncio.wait_for(process.wait(), 60) == -signal.SIGTERM
    assert await process.stdout.read() == b""
    assert f"gemma-ops resume {started['operation']}" in (await process.stderr.read()).decode()

    world.cloud.faults.tpu_held_in = None
    async with agent_process(world) as agent:
        assert (await ended(agent, started))["state"] == "done"
    assert [resource.backend for resource in world.cloud.resources()] == ["v5e"]


@pytest.mark.config(mcp={"share_logs": True})
async def test_every_command_for_agents_is_a_typed_tool_with_honest_hints(world):
    async with agent_beside_the_bot(world) as agent:
        tools = {tool.name: tool for tool in (await agent.list_tools()).tools}
    assert tools.keys() >= {"status", "plan", "deploy", "bench", "teardown", "logs", "diagnose"}
    assert not tools.keys() & {"token", "approve", "deny", "tunnel", "converse"}
    for name, tool in tools.items():
        command = commands()[name.replace("_", " ")]
        jsonschema.Draft202012Validator.check_schema(tool.input_schema)
        properties = tool.input_schema["properties"]
        assert ("yes" in properties) == command.changes
        assert not (command.changes and tool.annotations.read_only_hint)
        for key in properties.keys() - {"yes"}:
            assert "type" in properties[key] and properties[key]["description"], (name, key)
            forms = command.arguments.model_fields[key].metadata
            assert not any(form in forms for form in (Form.CLI_ONLY, Form.FILE, Form.PROMPTED))
        assert "$ref" not in json.dumps(tool.input_schema)
    read_only = {name for name, tool in tools.items() if tool.annotations.read_only_hint}
    assert read_only >= {"status", "plan", "cost", "operations", "logs"}
    assert not read_only & {"ask", "check", "diagnose", "digest", "eval", "metrics", "routing"}
    assert tools["teardown"].input_schema["required"] == ["backend"]
    assert tools["teardown"].annotations.destructive_hint is True
    assert tools["deploy"].annotations.destructive_hint is False
    assert tools["bench"].input_schema["properties"]["concurrency"]["items"]["type"] == "integer"


async def test_a_wrong_argument_or_a_path_is_explained_to_the_agent(world):
    async with agent_beside_the_bot(world) as agent:
        wrong = await call(agent, "deploy", preset="l4", max_num_seqs="many")
        path = await call(agent, "compare", file=[str(world.folder / "gemma-ops.toml")])
    assert (wrong["error"]["code"], path["error"]["code"]) == ("usage", "usage")
    assert "max-num-seqs" in wrong["error"]["message"]
    assert "has no argument" in path["error"]["message"]
    assert world.cloud.resources() == []


@pytest.mark.parametrize("share_logs", [False, True])
async def test_log_text_reaches_an_agent_only_if_the_config_shares_it(bare_world, share_logs):
    world = bare_world
    world.configure(mcp={"share_logs": share_logs}, alerts={"quiet": "50ms"})
    await world.start_bot()
    world.cloud.faults.fail_boots("cuda_oom")
    async with agent_beside_the_bot(world) as agent:
        failure = await ended(agent, await call(agent, "deploy", preset="l4"))
        assert failure["state"] == "failed"
        await world.slack.wait_for_message("Tried to allocate")
        entry = synthetic_entry("any", "marker") | {"textPayload": "Error: Tried to allocate 2 GiB"}
        alert = parse(push_body(entry), load_catalogue(world.settings()))
        await world.services.incidents.handle(alert)
        assert (await call(agent, "incidents"))["incidents"]
        listed = {tool.name for tool in (await agent.list_tools()).tools}
        reads = ("operations", "incidents", "status", "check", "audit", "logs", "diagnose")
        seen = {tool: json.dumps(await call(agent, tool)) for tool in reads}
    leaking = {tool for tool, text in seen.items() if "Tried to allocate" in text}
    assert leaking == ({"logs", "diagnose"} if share_logs else set())
    assert ({"logs", "diagnose"} <= listed) == share_logs
