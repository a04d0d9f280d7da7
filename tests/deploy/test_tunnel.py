import asyncio
import re
import signal
import socket
import struct

import aiohttp
import pytest
from google.oauth2.credentials import Credentials

from deploy.tunnel import authorization
from sandbox.server import PROJECT
from tests.world import eventually

pytestmark = pytest.mark.config(cloud={"tunnel": True})


@pytest.fixture
async def laptop(bare_world):
    """From here, a VM's own address leads nowhere."""
    bare_world.environment["GEMMA_OPS_SERVER_URL"] = f"{bare_world.sandbox.url}/hosts/nowhere/1"
    await bare_world.start_bot()
    return bare_world


@pytest.mark.config(alerts={"probe_every": "1h"})  # A probe would take the scripted answer.
@pytest.mark.parametrize("preset", ["l4", "v6e"])
async def test_a_deploy_is_tested_through_the_tunnel_and_long_texts_pass_both_ways(laptop, preset):
    assert (await laptop.deploy(preset))["warnings"] == []
    prompt = " ".join(f"w{number}" for number in range(4500))
    laptop.cloud.model.script = [answer := " ".join(f"é{number}" for number in range(400))]
    assert (await laptop.json(f"ask {prompt}"))["answer"] == answer
    assert laptop.cloud.model.requests[-1]["messages"][-1]["content"] == prompt


async def test_a_refusal_names_its_fix_and_the_tunnel_recovers(laptop):
    faults = laptop.cloud.faults
    faults.denied = {"iap.*"}
    [warning] = (await laptop.deploy("l4"))["warnings"]
    assert "roles/iap.tunnelResourceAccessor" in warning
    faults.denied, faults.missing_firewall = set(), True
    assert "does not admit 35.235.240.0/20" in (await laptop.json("check"))["error"]["message"]
    faults.missing_firewall = False
    assert (await laptop.json("check"))["ok"]
    assert "error" not in await laptop.json("restart l4 --yes")
    assert (await laptop.json("check"))["ok"]


@pytest.mark.slow
async def test_the_tunnel_command_serves_other_programs_until_ctrl_c(laptop):
    await laptop.deploy("l4")
    shown = await laptop.json("endpoint l4")
    assert (shown["first"], shown["url"]) == ("gemma-ops tunnel l4", "http://127.0.0.1:8000/v1")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        refusal = await laptop.json(f"tunnel l4 --port {taken.getsockname()[1]}")
    assert "Choose another --port" in refusal["error"]["message"]

    process = await laptop.spawn("tunnel", "l4", "--port", "0")
    url = re.search(r"http://\S+", (await process.stdout.readline()).decode())[0]
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as http:

        async def model():
            async with http.get(f"{url}/models") as response:
                return (await response.json())["data"][0]["id"]

        assert await asyncio.gather(*(model() for _ in range(5))) == [shown["model"]] * 5
        laptop.cloud.power_off("l4")
        with pytest.raises(aiohttp.ClientError):
            await model()
        news = await asyncio.wait_for(process.stdout.readline(), 60)
        assert b"nothing answers on port 8000" in news
        process.send_signal(signal.SIGINT)
        await eventually(lambda: process.returncode)
    assert (process.returncode, await process.stderr.read()) == (130, b"")


@pytest.mark.slow
async def test_a_tpu_is_found_by_the_name_of_its_vm_which_may_be_hidden_or_change(laptop):
    laptop.cloud.faults.no_guest_attributes = True
    [warning] = (await laptop.deploy("v5e"))["warnings"]
    assert "untested from here" in warning and "disableGuestAttributesAccess" in warning
    laptop.cloud.faults.no_guest_attributes = False
    assert (await laptop.json("check"))["ok"]
    assert (await laptop.json("endpoint"))["first"] == "gemma-ops tunnel v5e"

    laptop.cloud.repair_tpu("v5e")

    async def answers_again():
        return (await laptop.json("check")).get("ok")

    await eventually(answers_again)
    sweep = "--concurrency 2 --context 128 --output-tokens 4 --requests 2"
    run = await laptop.json(f"bench v5e {sweep}")
    assert run["tunnelled"] and run["cells"][0]["completed"] == 2


@pytest.mark.config(cloud={"bucket": "team-gemma-ops-weights"})
async def test_cloud_run_needs_no_tunnel(laptop):
    assert (await laptop.deploy("cloudrun"))["warnings"] == []
    assert "needs no tunnel" in (await laptop.json("tunnel cloudrun"))["error"]["message"]


def test_the_relay_gets_the_access_token_and_nothing_else_of_a_login():
    login = Credentials("an-access-token", quota_project_id="another-project")
    assert authorization("https://relay.invalid", login) == {
        "authorization": "Bearer an-access-token"
    }


async def test_the_stand_in_relay_refuses_a_wrong_target_and_a_broken_protocol(laptop):
    laptop.cloud.create_vm(PROJECT, "untagged")
    await laptop.deploy("l4")
    await laptop.deploy("v5e")
    untagged, vm, tpu = laptop.cloud.resources()
    await eventually(lambda: laptop.cloud.resources()[0].engine == "serving")

    def address(server):
        target = f"project={PROJECT}&zone={server.zone}&instance={server.name}"
        return f"{laptop.sandbox.url}/v4/connect?{target}&interface=nic0&port=8000"

    url = address(vm)
    proper = {"protocols": ["relay.tunnel.cloudproxy.app"], "origin": "bot:iap-tunneler"}
    closing_codes = {
        struct.pack(">HI", 4, 16385) + bytes(16385): 4013,
        struct.pack("<HI", 4, 1) + b"G": 4008,
        struct.pack(">HQ", 7, 1): 4006,
    }
    async with aiohttp.ClientSession() as http:
        for server, code in ((untagged, 4003), (tpu, 4047)):
            async with http.ws_connect(address(server), **proper) as link:
                assert (await link.receive()).data == code
        for left_out in proper:
            with pytest.raises(aiohttp.WSServerHandshakeError):
                await http.ws_connect(url, **{k: v for k, v in proper.items() if k != left_out})
        for message, code in closing_codes.items():
            async with http.ws_connect(url, **proper) as link:
                assert (await link.receive_bytes())[:2] == b"\x00\x01"
                await link.send_bytes(message)
                assert (await link.receive()).data == code
