import asyncio
import os
import signal
import subprocess
import sys
from asyncio.subprocess import PIPE

import msgspec
import pytest

from bench.load.client import IDLE_S, LoadClient
from bench.load.process import generate_load
from bench.load.prompts import Requests
from bench.load.protocol import LoadPlan
from bench.load.wire import Target
from core.errors import Problem
from tests.bench.servers import ChatServer, tls_for_loopback, until

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc or kernel timestamps")


def plan(server, **changes):
    usual = LoadPlan(
        f"{server.url}/chat/completions", "tiny", {}, 2, 128, 16, 8, 60, 60_000, 60_000
    )
    return msgspec.structs.replace(usual, **changes)


async def no_headers():
    return {}


async def measure(server, **changes):
    return await generate_load(plan(server, **changes), no_headers, lambda count: None)


def generator_pid():
    listing = ["ps", "-ww", "-o", "pid=,args=", "--ppid", str(os.getpid())]
    lines = subprocess.check_output(listing, text=True).splitlines()
    (line,) = (line for line in lines if "bench.load" in line)
    return int(line.split()[0]), line


async def test_every_user_is_open_at_once_on_a_connection_that_is_reused(server):
    server.fault = lambda number: "hold"
    measuring = asyncio.create_task(measure(server, concurrency=300, requests=600))
    await until(lambda: server.open == 300)
    server.release.set()
    figures = (await measuring).figures

    assert (figures["completed"], figures["failed"], server.most_open) == (600, 0, 300)
    assert len(set(server.ports)) == 300
    assert len({prompt[:30] for prompt in server.prompts}) == 600
    assert all(body["ignore_eos"] and body["max_tokens"] == 16 for body in server.bodies)
    # Two frames each, but the server counted 16 tokens. Warm-up is in none of it.
    assert figures["output_throughput"] * figures["duration_s"] == pytest.approx(600 * 16)
    assert figures["total_throughput"] * figures["duration_s"] == pytest.approx(600 * (128 + 16))


async def test_paced_requests_never_wait_for_the_server(server):
    server.fault = lambda number: "hold"
    measuring = asyncio.create_task(measure(server, request_rate=400, requests=200))
    await until(lambda: server.open == 200)
    server.release.set()
    assert (await measuring).figures["completed"] == 200


@linux_only
async def test_a_paced_request_is_timed_from_when_it_was_due(server):
    server.fault = {1: "hold"}.get
    measuring = asyncio.create_task(measure(server, request_rate=50, requests=50))
    await until(lambda: server.prompts)
    pid, _ = generator_pid()
    os.kill(pid, signal.SIGSTOP)
    server.release.set()
    await asyncio.sleep(1.5)  # By now each of the rest is over half a second late.
    unsent = 50 - len(server.prompts)
    os.kill(pid, signal.SIGCONT)
    figures = (await measuring).figures

    assert figures["mean_ttft_ms"] >= figures["send_delay_ms"] >= 500 * (unsent - 1) / 50


@pytest.mark.parametrize(
    ("context", "count_tokens"),
    [
        (64, lambda prompt: len(prompt.split()) + 30),
        (1024, lambda prompt: len(prompt) // 3 + 9),
        (30_000, lambda prompt: len(prompt) // 7),
    ],
)
async def test_prompts_have_the_asked_length_whatever_the_tokenizer(server, context, count_tokens):
    server.count_tokens = count_tokens
    await measure(server, context=context)
    assert [count_tokens(p) for p in server.prompts] == [pytest.approx(context, rel=0.02)] * 8


@pytest.mark.parametrize("most_counted", [10, 512])
async def test_prompts_do_not_swell_for_a_server_that_cuts_them_short(server, most_counted):
    server.count_tokens = lambda prompt: min(len(prompt.split()), most_counted)
    await measure(server, context=2048)
    assert [len(prompt.split()) for prompt in server.prompts] == [2048] * 8


async def test_a_context_shorter_than_the_chat_template_is_skipped(server):
    assert "shortest unique prompt takes 15 tokens" in (await measure(server, context=8)).reason


async def test_a_window_that_only_a_refusal_reveals_skips_the_cell(server):
    server.window = 2048
    assert "window of 2,048 tokens" in (await measure(server, context=4096)).reason


async def test_each_kind_of_failure_is_counted_and_none_is_tried_again(server):
    faults = {1: "error", 2: "refuse", 3: "drop", 4: "drop at once", 5: "close"}
    server.fault = faults.get
    figures = (await measure(server, concurrency=1)).figures

    assert figures["errors"] == {
        "error in mid-stream": 1,
        "HTTP 503": 1,
        "stream cut off": 1,
        "connection lost": 1,
    }
    assert figures["first_error"] == "The engine died"
    assert (figures["completed"], figures["failed"], len(server.prompts)) == (4, 4, 8)


async def test_a_request_that_times_out_is_not_tried_again_and_the_next_is_answered(server):
    target = Target(f"{server.url}/chat/completions")
    requests = Requests(target.request_start, "tiny", {})
    requests.shape(16, 16)
    server.fault = {1: "hold"}.get
    client, loop = LoadClient(target, timeout_s=3600), asyncio.get_running_loop()
    asking = asyncio.create_task(client.ask(requests.next()))
    await until(lambda: server.open)
    loop.time = lambda usual=loop.time: usual() + 3600  # Time-outs follow the loop's own clock.
    held, following = await asking, await client.ask(requests.next())
    client.close()
    assert (held.failure, following.failure, len(server.prompts)) == ("timed out", None, 2)


async def test_a_server_that_hangs_up_after_each_stream_like_llama_cpp_fails_nothing(server):
    server.hangs_up = True
    figures = (await measure(server)).figures
    assert (figures["completed"], figures["mean_prompt_tokens"]) == (8, 128)
    assert len(set(server.ports)) == 8


async def test_a_server_that_went_away_fails_every_request(server):
    await server.stop()
    figures = (await measure(server)).figures
    assert figures["errors"] == {"could not connect": 8}
    assert "mean_ttft_ms" not in figures


async def test_without_the_servers_counts_token_figures_stay_unknown(server):
    server.fault = lambda number: "no usage"
    figures = (await measure(server)).figures
    assert figures["completed"] == 8
    assert not {"output_throughput", "mean_tpot_ms"} & set(figures)


async def test_long_prompts_travel_over_tls_only_to_a_trusted_server(tmp_path, monkeypatch):
    context, certificate = tls_for_loopback(tmp_path)
    server = ChatServer()
    await server.start(context)
    untrusted = (await measure(server)).figures
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    trusted = (await measure(server, context=20_000, concurrency=4)).figures
    await server.stop()

    assert "CERTIFICATE_VERIFY_FAILED" in untrusted["first_error"]
    assert trusted["completed"] == 8
    assert trusted["mean_prompt_tokens"] == pytest.approx(20_000, rel=0.02)


@linux_only
async def test_a_refreshed_token_is_used_in_mid_cell_and_is_on_no_command_line(server):
    handed = []

    async def headers():
        handed.append("new" if server.keys else "old")
        if len(handed) == 2:
            raise OSError("The token service hiccups")
        return {"Authorization": f"Bearer {handed[-1]}-token"}

    server.fault = lambda number: "hold"
    first = plan(server, concurrency=1, headers={"Authorization": "Bearer old-token"})
    measuring = asyncio.create_task(generate_load(first, headers, lambda count: None, 0.02))
    await until(lambda: handed.count("new") > 3)
    assert "token" not in generator_pid()[1]
    server.release.set()
    await measuring
    assert (server.keys[0], server.keys[-1]) == ("Bearer old-token", "Bearer new-token")


async def test_a_connection_closed_as_idle_costs_no_request():
    server = ChatServer()
    await server.start()
    target = Target(f"{server.url}/chat/completions")
    requests = Requests(target.request_start, "tiny", {})
    requests.shape(16, 16)
    client = LoadClient(target, timeout_s=60)
    await client.prepare()
    await asyncio.sleep(IDLE_S + 0.05)
    server.fault = {1: "drop at once"}.get  # As when the close and the request cross.
    answer = await client.ask(requests.next())
    client.close()
    await server.stop()
    assert (answer.failure, len(set(server.ports))) == (None, 2)


async def test_the_generator_and_its_streams_end_when_its_parent_is_killed(server):
    server.fault = lambda number: "hold"
    script = (
        "import asyncio, sys, msgspec\n"
        "from bench.load.process import LoadPlan, generate_load\n"
        "asyncio.run(generate_load(msgspec.json.decode(sys.argv[1], type=LoadPlan), None, int))"
    )
    document = msgspec.json.encode(plan(server, timeout_s=600))
    parent = await asyncio.create_subprocess_exec(
        sys.executable, "-c", script, document, stderr=PIPE
    )
    await until(lambda: server.open == 2)
    parent.kill()
    await until(lambda: server.open == 0)
    # The generator shares this pipe, so its end means that both processes are gone.
    assert await parent.stderr.read() == b""
    await parent.wait()


@linux_only
async def test_a_generator_that_dies_is_reported(server):
    server.fault = lambda number: "hold"
    measuring = asyncio.create_task(measure(server))
    await until(lambda: server.open == 2)
    os.kill(generator_pid()[0], signal.SIGKILL)
    with pytest.raises(Problem, match="status -9"):
        await measuring


@linux_only
async def test_a_stalled_generator_marks_its_cell_but_keeps_the_true_arrival_time(server):
    server.fault = lambda number: "hold"
    measuring = asyncio.create_task(measure(server, concurrency=1, requests=1))
    await until(lambda: server.prompts)
    pid, _ = generator_pid()
    os.kill(pid, signal.SIGSTOP)
    server.release.set()
    await until(lambda: server.open == 0)
    await asyncio.sleep(1)
    os.kill(pid, signal.SIGCONT)
    figures = (await measuring).figures

    assert figures["client_limited"]
    assert figures["duration_s"] * 1000 - figures["mean_e2el_ms"] >= 1000


@pytest.mark.parametrize(("hard_limit", "outcome"), [(400, '"completed":200'), (100, "allows 100")])
async def test_a_low_open_file_limit_is_raised_or_named(server, hard_limit, outcome):
    script = f'ulimit -Sn 64; ulimit -Hn {hard_limit}; exec "$0" -m bench.load'
    process = await asyncio.create_subprocess_exec(
        "sh", "-c", script, sys.executable, stdin=PIPE, stdout=PIPE
    )
    process.stdin.write(msgspec.json.encode(plan(server, concurrency=200, requests=200)) + b"\n")
    assert outcome in (await process.stdout.read()).decode()
    await process.wait()
