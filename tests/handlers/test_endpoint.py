import asyncio
import json
import os
import sys
from asyncio.subprocess import PIPE

import pytest

from sandbox.google.compute.handmade import ARGUMENTS
from tests.world import eventually
from tests.world.processes import finish

ANSWER = "Hello from the model."


async def assert_snippets_run(world, backend, first=""):
    shown = await world.json(f"endpoint {backend}")
    posted = await world.answer(
        await world.member.types(f"/gemma endpoint {backend}"), "How to call"
    )
    assert all(snippet in posted.text for snippet in shown["snippets"].values())
    compile(shown["snippets"]["adk"], "agent.py", "exec")

    def resolved(snippet):
        """This machine is not in the network that knows the stable name."""
        return snippet.replace(shown["stable_url"] or shown["url"], shown["url"])

    async def run(line):
        environment = os.environ | {"CODE": resolved(shown["snippets"]["openai"]), "no_proxy": "*"}
        script = f"{first}\n{shown['first'] or ''}\n{resolved(line)}"
        process = await asyncio.create_subprocess_exec(
            "bash", "-ec", script, env=environment, stdin=PIPE, stdout=PIPE, stderr=PIPE
        )
        done = await finish(process)
        assert done.code == 0, done.err
        return done.out

    world.cloud.model.answer = ANSWER
    curl, python = await asyncio.gather(
        run(shown["snippets"]["curl"]), run(f'{sys.executable} -c "$CODE"')
    )
    assert json.loads(curl)["choices"][0]["message"]["content"] == python.strip() == ANSWER
    return shown


async def test_the_snippets_for_a_vm_run_as_printed(world):
    await world.deploy("l4 --name chat")
    shown = await assert_snippets_run(world, "chat")
    assert shown["stable_url"] == "http://chat.gemma.internal:8000/v1"
    for snippet in shown["snippets"].values():
        assert shown["stable_url"] in snippet
        assert shown["url"] not in snippet


@pytest.mark.slow
async def test_the_snippets_for_cloud_run_carry_a_token_and_showing_them_wakes_nothing(world):
    await world.deploy("cloudrun")
    world.cloud.scale_to_zero("cloudrun")
    url = (await world.json("endpoint"))["url"]
    assert world.cloud.wakes("cloudrun") == 0
    token = await world.services.google.id_token(url.removesuffix("/v1"))
    stub = f'gcloud() {{ [ "$*" = "auth print-identity-token" ] && echo {token}; }}'
    await assert_snippets_run(world, "cloudrun", stub)


async def test_the_snippets_for_an_external_server_name_its_key_and_never_show_it(
    bare_world, monkeypatch
):
    world, key = bare_world, "a-key-of-our-own"
    arguments = f"""{ARGUMENTS} --served-model-name "it's-ours" --api-key {key}"""
    world.cloud.create_vm("elsewhere", "box", arguments=arguments)
    await eventually(lambda: world.cloud.resources()[0].engine == "serving")
    address = world.cloud._find("box").address
    box = {
        "kind": "external",
        "url": f"{world.sandbox.url}/hosts/{address}/8000/v1",
        "api_key_env": "BOX_KEY",
    }
    world.configure(backends={"box": box})
    monkeypatch.setenv("BOX_KEY", key)
    await world.start_bot()
    shown = await assert_snippets_run(world, "box")
    assert shown["model"] == "it's-ours"
    assert key not in json.dumps(shown)


async def test_a_key_in_an_external_url_is_hidden(bare_world):
    world, url = (
        bare_world,
        f"{bare_world.sandbox.url}/hosts/10.0.0.9/1/v1?api-version=2&code=s3cr3t&api-key=s3cr3t",
    )
    world.configure(backends={"box": {"kind": "external", "url": url, "model": "gemma"}})
    await world.start_bot()
    shown = await world.json("endpoint box")
    query = "api-version=2&code=[redacted]&api-key=[redacted]"
    assert f"/v1/chat/completions?{query}" in shown["snippets"]["curl"]
    assert "s3cr3t" not in json.dumps([shown, await world.json("config")])
