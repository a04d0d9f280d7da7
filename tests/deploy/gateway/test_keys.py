"""Keys and the gateway, from Slack and the CLI to the real HAProxy."""

import asyncio
import json
import re

import aiohttp
import pytest
from sqlalchemy import MetaData, select
from yarl import URL

from deploy.gateway.cloud import LABEL, SECRET, UNCLAIMED
from deploy.gateway.tables import SERVICE, sha256
from handlers.doctor import roles
from handlers.doctor.report import ok
from sandbox.server import PROJECT
from tests.bot.agents import agent_beside_the_bot, call
from tests.deploy.gateway.load import Caller, add_key, steady_load
from tests.deploy.stories import all_free, posted, says, shows, take_turn
from tests.handlers.test_doctor import assert_says
from tests.handlers.test_endpoint import assert_snippets_run
from tests.programs import require_program
from tests.world import eventually

GATEWAY_ACCOUNT = f"gemma-ops-gateway@{PROJECT}.iam.gserviceaccount.com"
NOT_OPENAIS = """
    /l4/metrics /l4/health /l4/invocations /l4/tokenize /l4/v1/../invocations /l4/v1/%2e%2e/metrics
    /l4//v1/models /l4/v1/models/ /l4/v1/models;x /l4/v1/load_lora_adapter /v1/models /
    /_gateway/v1/models /_gateway/../l4/v1/models /nobody/v1/models /rates/v1/models
"""


@pytest.fixture(autouse=True)
def haproxy():
    require_program("haproxy")


def assert_refused(answer, status, code):
    assert (answer[0], answer[1]["error"]["code"]) == (status, code)
    assert answer[1]["error"].keys() == {"message", "type", "param", "code"}


async def all_that_is_stored(world):
    def dump(session):
        tables, connection = MetaData(), session.connection()
        tables.reflect(connection)
        if connection.dialect.name == "postgresql":
            tables.reflect(connection, schema="dbos")
        return str([session.execute(select(table)).all() for table in tables.tables.values()])

    return await world.services.core.database.read(dump)


async def test_the_first_key_creates_the_gateway_and_only_its_asker_ever_sees_it(world):
    await world.deploy()
    assert (await world.json("endpoint l4"))["gateway_url"] is None
    question = await says(world, "keys add Web", "$0.07/h", button="Yes, add")
    assert "$49.93 a month" in question.text and SERVICE not in world.cloud.running()

    reply = await world.answer(await world.operator.clicks(question, "Yes, add"), "sk-gemma-")
    key = re.search(r"sk-gemma-\w+", reply.text)[0]
    await world.slack.wait_for_message("The key of web works")
    shown = await assert_snippets_run(world, "l4", f"export GEMMA_API_KEY={key}")

    assert all(shown["gateway_url"] in snippet for snippet in shown["snippets"].values())
    assert world.cloud.server(SERVICE).settings["ingress"] == "INGRESS_TRAFFIC_INTERNAL_ONLY"
    assert reply.only_for == world.operator.id and posted(world, key) == [reply]
    assert "has a key already" in (await says(world, "keys add web", "web")).text
    assert key not in (await says(world, f"keys revoke {key}", "never a key")).text
    changes = (await world.json("digest"))["changes"]
    assert sum("a key for web" in change["what"] for change in changes) == 1
    stored, config = await all_that_is_stored(world), world.cloud.secrets.latest(PROJECT, SECRET)
    assert sha256(key) in stored and sha256(key) in config
    assert key not in stored + config + json.dumps(world.cloud.snapshot())
    async with agent_beside_the_bot(world) as agent:
        assert "no tool" in (await call(agent, "keys_add", app="bot", yes=True))["error"]["message"]
        assert [each["app"] for each in (await call(agent, "keys"))["keys"]] == ["web"]


@pytest.mark.slow
@pytest.mark.config(timing={"sweep": "1h"})
async def test_a_key_opens_only_its_backends_at_its_rate_and_its_use_is_on_the_bill(world):
    world.clock.move_to_next(3, 10)  # So that its hour lies in one month.
    await world.deploy()
    web = await add_key(world)
    await world.deploy("l4 --name later")
    later = Caller(web.url.replace("/l4/", "/later/"), "later", web.key)
    await all_free(world)
    await later.gets(200)
    batch = await add_key(world, "later", "batch", "--backends later --rate 3")

    assert [(await batch.ask())[0] for _ in range(3)] == [200, 200, 200]
    assert_refused(await batch.ask(), 429, "rate_limit_exceeded")
    assert_refused(await Caller(web.url, "l4", batch.key).ask(), 403, "backend_not_allowed")
    for wrong in ("", "wrong", sha256(web.key), web.key.upper()):
        assert_refused(await Caller(web.url, "l4", wrong).ask(), 401, "invalid_api_key")
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {web.key}"}) as http:
        for path in NOT_OPENAIS.split():
            async with http.get(URL(web.url.removesuffix("/l4/v1") + path, encoded=True)) as reply:
                assert_refused((reply.status, await reply.json()), 404, "not_found")

    async def use():
        listed = await world.json("keys")
        counts = {each["app"]: (each["requests"], each["errors"]) for each in listed["keys"]}
        return counts, listed["refused_without_key"]

    async def is_all_counted():
        counts, refused = await use()
        web_requests, web_errors = counts["web"]
        return (counts["batch"], web_requests - web_errors, refused) == ((5, 2), 1, 4)

    await eventually(is_all_counted)
    world.clock.advance(hours=1)
    await take_turn(world, "gateway")
    assert await is_all_counted()
    cost = await world.json("cost")
    bill = {each["name"]: each["usd"] for each in cost["backends"]}
    assert bill["the gateway"] == pytest.approx(0.0684, abs=0.002)
    # Nobody called l4, so it is on no application's bill.
    shared = sum(each["usd"] for each in cost["applications"])
    assert shared == pytest.approx(bill["later"] + bill["the gateway"], abs=0.001)
    assert "batch  5 requests, 2 errors, $0." in (await says(world, "cost", "By application")).text
    assert "later, at 3 a minute" in (await says(world, "keys", "2 keys")).text

    await world.json("stop later --yes")
    await later.gets(503)
    assert_refused(await later.ask(), 503, "no_server")


@pytest.mark.slow
async def test_keys_come_and_go_at_once_under_load_and_no_request_is_dropped(world):
    await world.deploy()
    web, old = await add_key(world), await add_key(world, app="old")

    async with steady_load(web) as seen:
        *added, _ = await asyncio.gather(
            add_key(world, app="a"), add_key(world, app="b"), world.json("keys revoke old")
        )
        assert [(await each.ask())[0] for each in (*added, old)] == [200, 200, 401]
        await all_free(world)
        await world.stop_bot()

    assert (seen.failed, seen.cut) == ([], [])
    kept = [n for n in range(1, 9) if world.cloud.secrets.value(PROJECT, SECRET, str(n))]
    assert len(kept) == 1


@pytest.mark.slow
async def test_a_config_that_haproxy_refuses_replaces_nothing_and_on_call_hears(world):
    await world.deploy()
    web, old = await add_key(world), await add_key(world, app="old")
    world.cloud.secrets.cuts_short = True

    refused = (await world.json("keys add new"))["error"]
    await world.json("keys revoke old")

    assert "was not changed" in refused["message"] and "[ALERT]" in refused["evidence"][0]
    assert [each["app"] for each in (await world.json("keys"))["keys"]] == ["web"]
    assert (await web.ask())[0] == 200
    news = await world.slack.wait_for_message("a revoked key still works")
    assert f"<@{world.on_call.id}>" in news.text

    world.cloud.secrets.cuts_short = False
    world.clock.advance(minutes=3)
    await old.gets(401)


@pytest.mark.config(money={"max_usd_per_hour": 0.05})
async def test_a_gateway_over_the_limit_needs_approval_and_so_does_deleting_it(world):
    card = await says(world, "keys add web --yes", "spending limit", button="Approve")
    await world.on_call.clicks(card, "Approve")
    await shows(card, "run keys add web again")
    assert not posted(world, "sk-gemma-")
    await says(world, "keys add web", "sk-gemma-")
    await all_free(world)
    assert (await world.json("cost"))["usd_per_hour"] == 0.0684
    assert "$0.07/h of $0.05/h" in (await says(world, "digest", "Digest of")).text

    card = await says(world, "teardown gateway", "web", button="Approve")
    assert "run infra/deploy" in card.text
    await world.on_call.clicks(card, "Approve")
    await eventually(lambda: world.on_call.modal)
    await world.on_call.submits("gateway")
    await shows(card, "Deleted the gateway")

    assert "run infra/deploy" in card.text
    assert world.cloud.resources() == [] and not posted(world, "Orphan")
    assert (await world.json("keys"))["keys"] == []
    assert (await world.json("cost"))["usd_per_hour"] == 0


@pytest.mark.config(alerts={"probe_every": "200ms"})
async def test_a_gateway_that_dies_or_is_lost_pages_and_its_keys_outlast_it(world):
    async def shown():
        return (await world.json("status"))["gateway"]["state"]

    await world.json("keys add web --yes")
    await all_free(world)
    world.cloud.server(SERVICE).stop_instances()
    card = await world.slack.wait_for_message("The gateway: Not answering")
    assert world.on_call.id in card.pings and await shown() == "unhealthy"
    assert "HTTP 503" in (await says(world, "status", "The gateway is down")).text
    await world.json("keys add batch")
    await shows(card, "The gateway answers again")

    await all_free(world)
    world.cloud.delete(SERVICE)
    card = await world.slack.wait_for_message("deleted outside gemma-ops")
    assert world.on_call.id in card.pings
    assert (await world.json("keys add other"))["error"]["code"] == "confirmation_needed"

    world.cloud.faults.missing_network = True
    refused = await world.json("keys add other --yes")
    assert "was not created" in refused["error"]["message"] and "key" not in refused
    assert world.cloud.resources() == []
    assert [each["app"] for each in (await world.json("keys"))["keys"]] == ["batch", "web"]
    assert (await world.json("keys revoke web"))["news"] == "The key of web is revoked"
    assert [each["app"] for each in (await world.json("keys"))["keys"]] == ["batch"]


async def test_the_service_that_terraform_made_is_used_with_no_right_to_open_a_service(world):
    world.cloud.faults.denied.add("run.services.setIamPolicy")
    refusal = (await world.json("keys add web --yes"))["error"]["message"]
    assert "as after a teardown" in refusal and "Run infra/deploy" in refusal

    world.cloud.faults.denied.clear()
    waiting = {
        "labels": {LABEL: UNCLAIMED},
        "invokerIamDisabled": True,
        "template": {"containers": [{"image": "haproxy"}]},
    }
    path = f"/v2/projects/{PROJECT}/locations/us-central1/services"
    await world.services.google.rest(
        "POST", "run", path, params={"serviceId": SERVICE}, body=waiting
    )
    world.cloud.faults.denied.add("run.services.setIamPolicy")
    await world.deploy()

    await (await add_key(world)).gets(200)
    settings = world.cloud.server(SERVICE).settings
    assert settings["scaling"]["minInstanceCount"] == 1 and settings["labels"][LABEL] != UNCLAIMED


@pytest.mark.slow
async def test_doctor_tries_srv_answers_the_authorization_header_and_disconnects(world):
    await world.deploy()
    web = await add_key(world)
    trials = {
        "Gateway's SRV answers": "failed",
        "Gateway's Authorization header": "failed",
        "Gateway's disconnects": "warning",
    }
    report = await world.json("doctor")
    for name in trials:
        assert_says(report, name, "ok")

    world.cloud.network.lost = {"srv"}
    await web.gets(503)
    world.cloud.network.lost = {"srv", "authorization", "disconnects"}
    report = await world.json("doctor")
    for name, outcome in trials.items():
        assert_says(report, name, outcome)


@pytest.mark.config(cloud={"gateway_account": GATEWAY_ACCOUNT})
async def test_doctor_finds_a_gateway_that_could_not_read_its_config(world):
    assert await roles.of_gateway(world.services.google) == ok("all 1")
    world.cloud.faults.revoked.add("gateway roles/secretmanager.secretAccessor")
    found = await roles.of_gateway(world.services.google)
    assert found.outcome == "failed" and f"secrets/{SECRET} --member" in found.command
