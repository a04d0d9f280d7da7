import asyncio
import json
import re

import pytest

from bench.files.spreadsheet import write_csv
from bench.store import RunPrompts
from core.errors import UsageError
from deploy.planning.presets import PRESETS as DEPLOYMENTS
from deploy.planning.prices import instance_price
from handlers.parsing import parse, validate
from tests.bench.published import V5E, v5e, vllm_result
from tests.world import eventually

SMALL = "--output-tokens 16 --requests 4"


@pytest.fixture
def configured(bare_world, server, monkeypatch):
    monkeypatch.setenv("LOCAL_KEY", "sesame")
    local = {"kind": "external", "url": server.url, "usd_per_hour": 0.6, "api_key_env": "LOCAL_KEY"}
    bare_world.configure(backends={"local": local})
    return bare_world


@pytest.fixture
async def local(configured):
    await configured.start_bot()
    return configured


def files_under(message):
    return {file.name.rpartition("-")[2]: file for reply in message.replies for file in reply.files}


@pytest.mark.slow
@pytest.mark.config(slack={"channel": "#ops"})
async def test_a_sweep_in_slack_ends_in_a_verdict_with_files_that_say_simulated(world):
    await world.deploy("l4")
    world.slack.share_delay = 2
    typed = await world.operator.types(f"/gemma bench l4 --context 128,1k --concurrency 4 {SMALL}")
    message = await world.answer(typed, "per million tokens")
    files = await eventually(lambda: files_under(message))

    # A late outbox skips the opening message for the first one with progress.
    assert re.search(r"Benchmarking l4( \(simulated\))?: about .*\$", message.history[0])
    assert "l4 (simulated) reaches" in message.text
    (run,) = (await world.json("runs l4"))["runs"]
    pictures = {name for name, file in files.items() if file.is_png}
    assert pictures == {"throughput.png", "ttft.png", "success.png"}
    assert all("simulated" in file.title for file in files.values())
    assert b"simulated" in files[f"{run['run']}.md"].content
    assert (run["simulated"], run["hardware"]) == (True, "g2-standard-4")
    for cell in run["cells"]:
        assert cell["mean_prompt_tokens"] == pytest.approx(cell["context"], rel=0.02)
        assert (cell["completed"], cell["prefix_hit_rate"], cell["preemptions"]) == (4, 0, 0)

    advice = await world.json("recommend --concurrency 4 --hours-per-day 2")
    assert (advice["backend"], advice["simulated"]) == ("l4", True)


async def test_protected_cloud_run_asks_first_and_is_priced_by_the_instances_needed(world):
    await world.deploy("cloudrun --production --max-instances 3")
    line = f"bench --context 128 --concurrency 2 {SMALL}"
    assert (await world.json(line))["error"]["code"] == "confirmation_needed"
    asked = await world.answer(await world.operator.types(f"/gemma {line}"), "is protected")
    assert (await world.json("runs"))["runs"] == []
    await world.answer(await world.operator.clicks(asked, "Yes, bench"), "per million tokens")

    (run,) = (await world.json("runs"))["runs"]
    (cell,) = run["cells"]
    assert (cell["completed"], cell["failed"], cell["instances"]) == (4, 0, 1)
    one = instance_price(DEPLOYMENTS["cloudrun"], world.services.settings)
    cost = one * 1e6 / 3600 / cell["output_throughput"]
    assert cell["usd_per_million_output_tokens"] == pytest.approx(cost, rel=1e-3)


async def test_a_crash_leads_the_verdict_of_a_sweep_through_a_strict_gateway(local, server):
    def die_in_the_second_cell(number):
        server.is_dead |= number > 7  # A probe is number 0, and must not revive it.
        return "error" if server.is_dead else None

    server.fault, server.refuses_extensions = die_in_the_second_cell, 400
    typed = await local.operator.types(f"/gemma bench --concurrency 1,2,4 --context 128 {SMALL}")
    message = await local.answer(typed, "requests failed")

    headline = "local crashed or went down at 2 users × 128 tokens: 1 of 8 requests failed"
    assert headline in message.text.splitlines()[0]
    assert "length was not fixed" in message.text and "may give more" not in message.text
    assert "1 cell skipped: the server went down" in message.text


@pytest.mark.slow
async def test_the_cli_alone_prints_the_promised_fields_and_exits_0_despite_failures(
    configured, server
):
    server.fault = {2: "error"}.get
    done = await configured.cli(f"bench local --concurrency 2 --context 128,32k {SMALL} --json")
    cell, beyond = done.json["cells"]

    assert done.code == 0 and done.json["run"]
    assert (cell["concurrency"], cell["context"]) == (2, 128)
    assert (cell["completed"], cell["failed"], cell["success_rate"]) == (3, 1, 0.75)
    assert 0 < cell["mean_ttft_ms"] <= cell["p99_ttft_ms"] and cell["mean_tpot_ms"] >= 0
    assert cell["output_throughput"] == pytest.approx(16 * cell["request_throughput"])
    cost = 0.6e6 / 3600 / cell["output_throughput"]
    assert cell["usd_per_million_output_tokens"] == pytest.approx(cost)
    assert beyond["skipped"] == "beyond the context window of 32,768 tokens"
    assert (beyond["completed"], beyond["mean_ttft_ms"]) == (0, None)
    assert set(server.keys) == {"Bearer sesame"}


async def test_a_sweep_stops_climbing_once_the_backend_is_failing(local, server):
    server.fault = lambda number: "refuse" if number > 4 else None
    result = await local.json(f"bench --concurrency 1,2,4 --context 128 {SMALL}")

    assert [cell["failed"] for cell in result["cells"]] == [0, 4, 0]
    assert result["cells"][2]["skipped"] == "already failing at 2 users × 128 tokens"
    assert "First error: The queue is full" in result["caveats"][0]
    assert len(server.prompts) == 8


async def test_a_sweep_shows_progress_keeps_others_off_and_can_be_cancelled(local, server):
    server.fault = lambda number: "hold" if number > 6 else None
    typed = await local.operator.types(f"/gemma bench --concurrency 1,2 --context 128 {SMALL}")
    message = await local.answer(typed, "Now 2 users × 128 tokens: 2 of 4 requests")
    assert "busy with bench" in (await local.json("bench local"))["error"]["message"]

    await local.operator.clicks(message, "Cancel")
    await eventually(lambda: "keeps its 1 finished cell" in message.text)
    await eventually(lambda: server.open == 0)
    shown = await local.answer(await local.member.clicks(message, "Show them"), "Incomplete")
    assert "cancelled after 1 cell" in shown.text


@pytest.mark.slow
async def test_after_the_bot_is_killed_only_the_cut_off_cell_is_run_again(configured, server):
    configured.configure(timing={"takeover": "2s"})
    bot = await configured.spawn_bot()
    server.fault = lambda number: "hold" if number in (7, 8) else None
    typed = await configured.operator.types(f"/gemma bench --concurrency 1,2 --context 128 {SMALL}")
    await eventually(lambda: len(server.prompts) == 8 and server.open == 2)
    await bot.kill()
    await eventually(lambda: server.open == 0)

    await configured.start_bot()
    await configured.answer(typed, "per million tokens")
    (run,) = (await configured.json("runs"))["runs"]
    assert [(cell["completed"], cell["failed"]) for cell in run["cells"]] == [(4, 0), (4, 0)]
    assert len(server.prompts) == len({prompt[:30] for prompt in server.prompts}) == 4 + 4 + 4


@pytest.mark.config(timing={"sweep": "1h"}, alerts={"probe_every": "1h"})  # Only bench scrapes.
async def test_the_servers_metrics_say_how_full_the_kv_pool_was(local, server):
    scrapes = []

    def metrics():
        scrapes.append(server.open)
        return (
            f"vllm:num_requests_running {server.open}\n"
            f"vllm:kv_cache_usage_perc {0.49 * server.open}\n"
            f"vllm:num_preemptions_total {100 + len(server.prompts)}\n"
        )

    server.metrics, server.fault = metrics, lambda number: "hold"
    running = asyncio.create_task(local.json(f"bench --concurrency 2 --context 128 {SMALL}"))
    await eventually(lambda: 2 in scrapes)
    server.release.set()
    (cell,) = (await running)["cells"]
    assert (cell["peak_kv_usage"], cell["preemptions"], cell["prefix_hit_rate"]) == (0.98, 4, None)


async def test_a_backend_that_is_down_is_refused_and_a_long_sweep_asks_first(local, server):
    asked = await local.answer(await local.operator.types("/gemma bench --preset full"))
    assert "may take about" in asked.text and "$" in asked.text
    assert asked.buttons == ["Yes, bench"]
    assert asked.text.startswith("✋")

    await server.stop()
    assert "Nothing answers" in (await local.json("bench local"))["error"]["message"]
    assert (await local.json("runs"))["runs"] == []


@pytest.mark.slow
async def test_a_search_leads_to_replicas_and_a_button_that_deploys_them(world):
    await world.deploy("l4 --max-num-seqs 48")
    line = "bench l4 --p99-ttft 30s --request-rate 4096 --context 64 --output-tokens 2 --requests 1"
    message = await world.answer(await world.operator.types(f"/gemma {line}"), "met it 3 of 3")
    assert "carries 4,096 requests/s or more at p99 TTFT ≤ 30.0 s" in message.text
    assert (await eventually(lambda: files_under(message)))["rates.png"].is_png

    typed = await world.operator.types("/gemma recommend --request-rate 5000 --p99-ttft 30s")
    advice = await world.answer(typed, "a month")
    assert "2 × g2-standard-4 spot" in advice.text and "(simulated)" in advice.text
    await world.operator.clicks(advice, "Deploy")

    async def servers():
        backends = (await world.json("status"))["backends"]
        return [len(each["servers"]) for each in backends if each["name"] == "l4-2"] == [2]

    await eventually(servers)


async def test_a_rate_beyond_the_client_is_reported_as_the_clients_limit(local):
    line = "bench --request-rate 1000000 --context 64 --output-tokens 8 --requests 60"
    result = await local.json(line)
    (cell,) = result["cells"]

    assert cell["client_limited"] and cell["offered_rate"] < cell["request_rate"] / 2
    assert result["verdict"]["peak"] is None
    assert "its own limit, not the server's" in " ".join(result["caveats"])


@pytest.mark.slow
async def test_the_teams_prompts_share_their_opening_and_are_shown_and_kept_nowhere(
    world, tmp_path
):
    await world.deploy("l4 --max-model-len 2k")
    rules = {"role": "system", "content": "Obey the Zanzibar handbook. " * 60}
    talks = [[rules, {"role": "user", "content": f"Zanzibar order {n}?"}] for n in range(3)]
    rows = [*({"messages": talk} for talk in talks), {"prompt": "Zanzibar " * 3000}]
    (path := tmp_path / "ours.jsonl").write_text("\n".join(map(json.dumps, rows)))
    result = await world.json(
        f"bench --prompts {path} --concurrency 1 --output-tokens 2 --requests 8"
    )
    (cell,) = result["cells"]

    # In each pass the first conversation fills the cache for the other two.
    assert cell["prefix_hit_rate"] == pytest.approx(2 / 3, abs=0.1)
    assert (cell["completed"], cell["context"]) == (6, round(cell["mean_prompt_tokens"]))
    assert cell["first_error"].endswith("line 4, which is beyond the context window")

    shown = await world.answer(await world.member.types(f"/gemma runs {result['run']}"), "cache")
    files = await eventually(lambda: files_under(shown))
    assert "The prefix cache served 6" in shown.text
    assert "Zanzibar" not in repr([result, shown.text, [file.content for file in files.values()]])
    assert await world.services.core.database.read(lambda s: s.query(RunPrompts).count()) == 0


@pytest.mark.parametrize(
    ("line", "limit"),
    [
        ("bench --concurrency 0", "use 1 to 2,048"),
        ("bench --concurrency 4,1000000", "use 1 to 2,048"),
        ("bench --concurrency 2,048", "write 2048"),
        ("bench --request-rate 0", "use 0.01 to 1,000,000"),
        ("bench --request-rate 5 --concurrency 2", "not both"),
        ("bench --p99-ttft 1s --request-rate 5,9", "takes one --request-rate"),
        ("bench --duration 5s", "is for --request-rate"),
        ("bench --context 0", "use 8 to 262,144"),
        ("bench --requests 0", "use 1 to 1,000,000"),
        ("bench --output-tokens 99999", "use 1 to 8,192"),
        ("bench --timeout 0s", "use 1ms to 1h"),
        ("bench --preset ful", "Did you mean full?"),
        ("recommend --hours-per-day 25", "24"),
        ("recommend --p99-ttft 1", "with its unit"),
        ("compare --file results.csv", "attach it"),
    ],
)
def test_bad_input_is_refused_with_the_limit(line, limit):
    with pytest.raises(UsageError) as refusal:
        validate(*parse(line, "slack"), "slack")
    assert limit in refusal.value.message


def test_a_rate_may_be_below_one_a_second():
    assert validate(*parse("bench --request-rate 0.5,2", "slack"), "slack").request_rate == [0.5, 2]


async def test_imported_runs_are_compared_with_a_plot_and_a_warning(world, tmp_path):
    ours, theirs = tmp_path / "l4.csv", tmp_path / "v5e.json"
    ours.write_bytes(write_csv(v5e(0.5, backend="l4", usd_per_hour=0.22)))
    theirs.write_text(json.dumps([vllm_result(*row) | {"label": "v5e"} for row in V5E]))
    for _ in range(2):
        result = await world.json(f"compare {ours} {theirs} --usd-per-hour 0.6")
    assert result["warnings"][0].startswith("The tools differ")
    listing = await world.answer(await world.member.types("/gemma runs"), "2 runs")
    assert "vllm bench serve" in listing.text

    message = await world.answer(await world.member.types("/gemma compare l4 v5e"), "fastest")
    assert "At 64 users × 1K tokens, v5e is fastest and l4 is cheapest per token" in message.text
    assert (await eventually(lambda: files_under(message)))["comparison.png"].is_png
    # In Slack a path is only a name.
    await world.answer(await world.member.types(f"/gemma compare l4 {theirs}"), "There is no run")
    assert "2 to 6 different runs" in (await world.json("compare l4 l4"))["error"]["message"]


async def test_llama_server_is_measured_at_the_asked_lengths(real_model, bare_world):
    bare_world.configure(backends={"llama": {"kind": "external", "url": real_model}})
    await bare_world.start_bot()
    line = "bench --context 50,200k --concurrency 1 --output-tokens 4 --requests 2"
    result = await bare_world.json(line)
    cell, beyond = result["cells"]

    assert (cell["completed"], cell["mean_output_tokens"], result["simulated"]) == (2, 4, False)
    assert cell["mean_prompt_tokens"] == pytest.approx(50, rel=0.02)
    assert "beyond the context window" in beyond["skipped"]
