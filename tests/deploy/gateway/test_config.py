"""The config, as the real HAProxy reads it."""

import asyncio
import signal
import socket
from asyncio.subprocess import PIPE

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from pydantic import ValidationError

from deploy.gateway.cloud import START
from deploy.gateway.config import MOST_BACKENDS_OF_A_KEY, HaproxyConfig, KeyRule, Routing
from deploy.gateway.revisions import can_answer
from deploy.gateway.tables import sha256
from deploy.gateway.usage import RequestCount, tally
from sandbox.google.run.gateway.haproxy import running_haproxy
from sandbox.google.run.gateway.nameserver import NameServer, Records, Target
from tests.deploy.test_backend import a_ready_backend, moving
from tests.programs import require_program
from tests.world import eventually

SYNTAX = [
    "a b",
    "a\n",
    "a\nlisten x",
    "a)",
    "a}",
    "a#",
    "${HOME}",
    "a'",
    'a"',
    "-i",
    "a\\",
    "é",
    "",
]
# Valid names that are also words of the config.
KEYWORDS = ["if", "or", "unless", "unknown", "rates", "itself", "backend", "true"]


def config_of(keys, backends):
    hosts = {name: f"{name}.gemma.internal" for name in backends}
    return HaproxyConfig(routing=Routing(keys=keys, backends=backends), hosts=hosts).text()


@pytest.fixture
async def no_records():
    require_program("haproxy")
    server = await NameServer(lambda name: Records([], [])).start()
    yield server.address
    server.close()


@pytest.mark.parametrize("word", SYNTAX)
def test_no_name_reaches_the_config_as_syntax(word):
    key = {"app": "web", "sha256": sha256("k")}
    for field in ({"app": word}, {"backends": [word]}, {"sha256": word}):
        with pytest.raises(ValidationError):
            KeyRule(**key | field)
    with pytest.raises(ValidationError):
        config_of([], [word])
    with pytest.raises(ValidationError):
        HaproxyConfig(routing=Routing(keys=[], backends=["l4"]), hosts={"l4": word})


def test_a_revision_waits_for_a_backend_whose_callers_are_on_an_added_server():
    backend = a_ready_backend()
    assert can_answer(backend)
    replica, added = backend.server, moving(backend)
    backend.come_up(added)
    replica.drain()
    replica.stop(0.0)
    assert not can_answer(backend)
    added.take_traffic()
    assert can_answer(backend)


async def test_names_that_are_haproxys_own_words_stay_names(no_records):
    many = [f"b{number}" for number in range(MOST_BACKENDS_OF_A_KEY)]
    keys = [KeyRule(app=word, sha256=sha256(word), backends=[word]) for word in KEYWORDS]
    keys.append(KeyRule(app="9._-", sha256=sha256("wide"), backends=many, per_minute=10**9))
    said = []
    async with (
        running_haproxy(config_of(keys, KEYWORDS + many), no_records, said.append) as haproxy,
        aiohttp.ClientSession(haproxy.url) as http,
    ):

        async def status(key, backend):
            headers = {"Authorization": f"Bearer {key}"}
            async with http.get(f"/{backend}/v1/models", headers=headers) as reply:
                return reply.status

        for word in KEYWORDS:
            assert (await status(word, word), await status(word, "b0")) == (503, 403), word
        assert await status("wide", many[-1]) == 503
    assert [line for line in said if "ALERT" in line or "config :" in line] == []


async def test_what_a_replica_refuses_during_its_spot_notice_is_answered_by_another():
    require_program("haproxy")
    refused = []

    async def replica(request):
        if request.method == "POST" and request.transport.get_extra_info("sockname")[1] == leaving:
            refused.append(request)
            return web.Response(status=500)
        return web.Response()

    def records(name):
        return Records(["127.0.0.1"], [Target(0, 256, port, f"s{port}.l4.") for port in ports])

    config = config_of([KeyRule(app="web", sha256=sha256("k"))], ["l4"])
    async with RawTestServer(replica) as one, RawTestServer(replica) as other:
        leaving, ports = one.port, (one.port, other.port)
        dns = await NameServer(records).start()
        async with (
            running_haproxy(config, dns.address, lambda line: None) as haproxy,
            aiohttp.ClientSession(haproxy.url, headers={"Authorization": "Bearer k"}) as http,
        ):

            async def is_refused_and_answered():
                refused.clear()
                async with http.post("/l4/v1/completions", json={}) as reply:
                    return refused and reply.status == 200

            await eventually(is_refused_and_answered)
        dns.close()


async def test_it_answers_in_the_http2_that_cloud_run_speaks(no_records):
    config = config_of([KeyRule(app="web", sha256=sha256("k"))], ["l4"])
    async with running_haproxy(config, no_records, lambda line: None) as haproxy:
        for key, code in (("k", b"no_server"), ("wrong", b"invalid_api_key")):
            curl = await asyncio.create_subprocess_exec(
                *(require_program("curl"), "-si", "--noproxy", "*", "--http2-prior-knowledge"),
                *("-H", f"Authorization: Bearer {key}", f"{haproxy.url}/l4/v1/models"),
                stdout=PIPE,
            )
            reply, _ = await curl.communicate()
            assert reply.startswith(b"HTTP/2") and code in reply


async def test_the_container_lets_an_open_request_finish_when_cloud_run_stops_it(
    no_records, tmp_path
):
    (tmp_path / "haproxy.cfg").write_text(config_of([], []))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
        shell = await asyncio.create_subprocess_exec(
            *("/bin/sh", "-c", START.replace("/config", str(tmp_path))),
            env={
                "PATH": require_program("haproxy").rpartition("/")[0],
                "LISTEN": f"fd@{listener.fileno()}",
                "NAMESERVER": no_records,
            },
            pass_fds=[listener.fileno()],
            stdout=PIPE,
            stderr=PIPE,
        )
    reader, writer = await asyncio.open_connection(*address)
    try:
        writer.write(b"POST /l4/v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n")
        writer.write(b"Expect: 100-continue\r\n\r\n")
        assert b" 100 " in await reader.readuntil(b"\r\n\r\n")
        shell.send_signal(signal.SIGTERM)
        await shell.stderr.readuntil(b"stopped")
        writer.write(b"{}")
        assert b" 401 " in await reader.readline()
    finally:
        writer.close()
    await eventually(lambda: shell.returncode is not None)


@pytest.mark.parametrize(
    ("line", "counted"),
    [
        (("web", "be_l4", "10.0.0.2", 200, "--"), ("web", "l4", RequestCount(1, 0, 1.5))),
        (("web", "be_l4", "10.0.0.2", 200, "SD"), ("web", "l4", RequestCount(1, 1, 1.5))),
        (("web", "be_l4", "10.0.0.2", 400, "--"), ("web", "l4", RequestCount(1, 1, 1.5))),
        (("web", "be_l4", "10.0.0.2", 400, "CH"), ("web", "l4", RequestCount(1, 0, 1.5))),
        (("web", "be_l4", "-", 503, "SC"), ("web", "l4", RequestCount(1, 1, 0))),
        (("web", "applications", "-", 429, "PR"), ("web", "", RequestCount(1, 1, 0))),
        (("-", "applications", "-", 401, "PR"), ("", "", RequestCount(1, 1, 0))),
    ],
)
def test_a_cut_stream_is_an_error_and_a_caller_that_leaves_is_not(line, counted):
    payload = dict(zip(("app", "backend", "server", "status", "end"), line, strict=True), ms=1500)
    [(key, count)] = tally([{"timestamp": "2026-11-30T23:59:59Z", "jsonPayload": payload}]).items()
    assert (str(key[0]), *key[1:], count) == ("2026-11-30", *counted)
