"""Figures over a window, the history and the objective, as people ask for them."""

import pytest

from bench.objective import suggested_ttft_ms
from bench.runs import BenchRun, Cell
from core.errors import BadSettings
from tests.deploy.stories import all_free, samples_taken, says
from tests.world import eventually


@pytest.mark.slow
async def test_metrics_tell_of_the_last_minutes_and_the_history_marks_a_change(world):
    await world.deploy("l4")
    await world.json("ask why")
    await samples_taken(world, 2)
    world.clock.advance(minutes=10)
    await samples_taken(world, 3)
    assert (await world.json("metrics l4"))["window"]["requests"] == 0

    world.cloud.model.delay_seconds = 0.6
    await world.json("ask why")
    world.cloud.model.delay_seconds = 0
    window = (await world.json("metrics l4"))["window"]
    assert (window["requests"], window["errors"]) == (1, 0)
    assert window["ttft_p95_ms"] >= 500
    assert "p95" in (await says(world, "metrics l4", "without probes")).text

    await samples_taken(world, 2)
    await world.json("update l4 --max-model-len 8k")
    await all_free(world)
    await world.json("stop l4")
    history = await world.json("metrics l4 --since 6h")
    assert [mark["what"].split(":")[0] for mark in history["changes"]] == [
        "deploy",
        "update",
        "stop",
    ]
    assert sum(point["requests"] or 0 for point in history["series"]) >= 2
    message = await says(world, "metrics l4 --since 6h", "max-model-len")
    [shared] = await eventually(lambda: message.replies)
    assert shared.files[0].content.startswith(b"\x89PNG")
    assert "7d" in (await world.json("metrics l4 --since 30d"))["error"]["message"]


async def test_the_objective_is_what_was_set_else_the_benchmarks_else_five_seconds(world):
    async def objective(words=""):
        found = (await world.json(f"objective {words}"))["objective"]
        return found["ttft_ms"], found["source"]

    await world.deploy("l4 --objective 800ms")
    assert await objective() == (800, "set")
    assert await objective("default") == (5000, "default")
    await world.json("bench l4 --concurrency 1 --context 128 --output-tokens 4 --requests 2")
    assert (await objective("l4"))[1] == "benchmark"
    assert await objective("l4 OFF") == (None, "set")
    assert await objective("1.5s") == (1500, "set")
    for bad in ("0s", "fast", "5", "2h"):
        assert "such as 2s" in (await world.json(f"objective l4 {bad}"))["error"]["message"]
    await all_free(world)
    await world.json("update l4 --model e2b-qat")
    assert await objective("default") == (5000, "default")


async def test_an_external_backend_has_its_objective_in_the_config(world):
    box = {"kind": "external", "url": f"{world.sandbox.url}/hosts/10.0.0.9/8000/v1"}
    world.configure(backends={"a": box | {"objective": "2s"}, "b": box | {"objective": False}})
    await world.restart_bot()
    assert (await world.json("objective a"))["objective"]["ttft_ms"] == 2000
    assert (await world.json("objective b"))["objective"]["ttft_ms"] is None
    assert (await world.json("objective a 3s"))["objective"]["ttft_ms"] == 3000
    await says(world, "metrics a --since 1h", "no samples")
    world.configure(backends={"a": box | {"objective": 5}})
    with pytest.raises(BadSettings, match=r"backends\.a\.objective"):
        world.settings()


@pytest.mark.parametrize(
    ("times", "suggested"),
    [([40, 90], 2000), ([300, 1700, 48_000], 4000), ([9000, 30_000], 18_000), ([], None)],
)
def test_a_benchmark_suggests_twice_its_slowest_good_load(times, suggested):
    cells = [Cell(concurrency=1, context=128, completed=9, p99_ttft_ms=time) for time in times]
    cells.append(Cell(concurrency=8, context=128, completed=4, failed=5, p99_ttft_ms=4000))
    run = BenchRun(backend="l4", model="m", output_tokens=8, state="finished", cells=cells)
    assert suggested_ttft_ms(run) == suggested
