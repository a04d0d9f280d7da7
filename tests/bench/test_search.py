import random
import statistics
from itertools import pairwise

import pytest

from bench import wording
from bench.answers.scoring import Miss
from bench.answers.store import BackendScore, StoredScore
from bench.comparison import compare
from bench.files.report import markdown
from bench.files.spreadsheet import read_csv, write_csv
from bench.load.pacing import arrivals
from bench.runs import Cell, priced
from bench.search import MOST_CELLS, Limits, next_rate
from bench.sizing import Demand, size
from bench.verdict import judge
from core.messages import plain, plain_part
from core.settings import load_settings
from deploy.planning.presets import PRESETS
from deploy.planning.prices import instance_price
from deploy.planning.request import DeployRequest
from tests.bench.published import cell_of, v5e

ONE_SECOND = Limits(1000, None)


def queue(capacity, noise=0.0, client=1e9, seed=0):
    """A server whose p99 TTFT reaches 1 s at `capacity`, behind a client that offers `client`."""
    draws = random.Random(seed)

    def measure(rate):
        ttft = 1000 * (rate / capacity / draws.uniform(1 - noise, 1 + noise)) ** 3
        return {
            **dict.fromkeys(("p50_ttft_ms", "p99_ttft_ms", "mean_e2el_ms"), ttft + 1e-3),
            "offered_rate": min(rate, client),
            "client_limited": rate > client,
        }

    return measure


def searched(measure, **changes):
    run = v5e(objective_ttft_ms=1000, **changes)
    run.cells = []
    while rate := next_rate(run.cells, ONE_SECOND, 4):
        repeat = 1 + sum(cell.level == rate for cell in run.cells)
        cell = Cell(context=1024, concurrency=1, request_rate=rate, completed=1000, repeat=repeat)
        cell = cell.model_copy(update={"output_throughput": rate * 128, **measure(rate)})
        run.cells.append(priced(cell, run.usd_per_hour))
    return run


def found_in(run):
    (found,) = judge(run).highest_rates
    return found


def text_of(result):
    message = result.to_message()
    return "\n".join([plain(message.title), *map(plain_part, message.parts)])


@pytest.mark.parametrize("rate", [0.5, 500])
def test_arrivals_are_poisson_at_exactly_the_asked_rate(rate):
    gaps = [b - a for a, b in pairwise(arrivals(rate, 5000, seed=1))]
    assert statistics.fmean(gaps) == pytest.approx(1 / rate)
    assert statistics.stdev(gaps) == pytest.approx(1 / rate, rel=0.05)
    assert list(arrivals(rate, 1, seed=1)) == [0]


@pytest.mark.parametrize("capacity", [0.3, 3, 4.1, 19, 77, 480])
def test_the_search_brackets_the_limit_within_a_tenth_and_repeats_both_ends(capacity):
    run = searched(queue(capacity))
    found, rates = found_in(run), [cell.level for cell in run.cells]

    assert found.request_rate <= capacity <= found.missed_at <= 1.1 * found.request_rate
    assert (rates.count(found.request_rate), rates.count(found.missed_at)) == (3, 3)
    assert len(rates) <= 15  # A grid as fine, from 0.1 to 500, has 90.


@pytest.mark.parametrize("seed", range(20))
def test_noise_widens_the_range_and_its_low_end_never_missed(seed):
    run = searched(queue(20, noise=0.15, seed=seed))
    found = found_in(run)

    assert 14 < found.request_rate < found.missed_at <= 32 and len(run.cells) <= MOST_CELLS
    assert all(c.meets(*ONE_SECOND) for c in run.cells if c.level == found.request_rate)


def test_one_hiccup_does_not_end_the_climb():
    hiccups, steady = [8], queue(40)

    def measure(rate):
        return steady(1000 if rate in hiccups and hiccups.pop() else rate)

    assert 36 < found_in(searched(measure)).request_rate <= 40


def test_a_limit_found_through_the_tunnel_is_not_laid_to_the_server_alone():
    run = searched(queue(50)).model_copy(update={"tunnelled": True})
    assert "the tunnel, which may have been the limit" in wording.headline(run, judge(run))


def test_a_rate_that_the_client_cannot_offer_is_never_the_servers_limit():
    run = searched(queue(5000, client=300))
    found = found_in(run)

    assert (found.limited_by, found.missed_at) == ("client", None)
    assert "or more: the load generator was the limit" in wording.headline(run, judge(run))


@pytest.mark.parametrize(
    ("offered", "requests", "is_short"),
    [(496, 5000, False), (490, 5000, True), (490, 100, False), (300, 10, True), (0, 10, True)],
)
def test_a_rate_counts_as_offered_within_1_percent_or_a_hiccup(offered, requests, is_short):
    cell = Cell(
        context=8, concurrency=1, request_rate=500, offered_rate=offered, completed=requests
    )
    assert (cell.was_not_offered, cell.carried) == (is_short, not is_short)


def test_a_growing_queue_is_a_miss_however_short_the_waits_still_are():
    run = searched(lambda rate: {"p99_ttft_ms": 900, "queue_growth": max(rate / 10 - 1, 0)})
    assert 9 < found_in(run).request_rate <= 10.6


@pytest.mark.parametrize(
    ("figures", "cells"),
    [
        (dict.fromkeys(("p50_ttft_ms", "p99_ttft_ms", "mean_e2el_ms"), 1500), 3),
        ({"completed": 90, "failed": 10, "errors": {"HTTP 400": 10}}, 1),
    ],
)
def test_the_search_gives_up_where_a_lower_rate_cannot_help(figures, cells):
    run = searched(lambda rate: figures)
    assert (found_in(run).request_rate, len(run.cells)) == (None, cells)


def test_a_search_comes_back_whole_from_its_csv():
    run = searched(queue(19))
    (back,) = read_csv(write_csv(run).decode("utf-8-sig"))
    assert (found_in(back), len(back.cells)) == (found_in(run), len(run.cells))
    assert "timed from when it was due" in markdown(back, judge(back))


@pytest.fixture
def settings(tmp_path):
    (config := tmp_path / "gemma-ops.toml").write_text("")
    return load_settings({"GEMMA_OPS_CONFIG": str(config)})


def demand(rate, **changes):
    return Demand(request_rate=rate, **{"p99_ttft_ms": 1000, "mean_tpot_ms": None} | changes)


TUNED = PRESETS["l4"].model_copy(
    update={
        "model": v5e().model,
        "max_num_seqs": 48,
        "engine_args": ("--enforce-eager",),
        "env": ("VLLM_USE_DEEP_GEMM=0",),
    }
)
SMALL = searched(queue(4.1), spec=TUNED, run="small", provisioning="spot")
LARGE = searched(queue(33), run="large")


@pytest.mark.parametrize(
    ("rate", "backend", "replicas"), [(4, "l4", 1), (32, "v5e", 1), (65, "v5e", 3)]
)
def test_a_rate_becomes_the_cheapest_replicas_and_a_month_of_them(
    settings, rate, backend, replicas
):
    answer = size([SMALL, LARGE], demand(rate), settings)
    each = instance_price(PRESETS[backend], settings)

    assert (answer.backend, answer.replicas) == (backend, replicas)
    assert answer.usd_per_month == pytest.approx(replicas * each * 730, abs=0.01)


def test_a_vm_that_runs_for_some_hours_pays_for_its_disk_all_day(settings):
    answer = size([SMALL], demand(10, hours_per_day=6), settings)
    each, disk = instance_price(PRESETS["l4"], settings), 150 * 0.10 / 730

    assert answer.usd_per_month == pytest.approx(3 * 730 * (each / 4 + disk * 3 / 4), abs=0.1)


@pytest.mark.parametrize("through_a_csv", [False, True])
def test_the_deploy_button_makes_what_was_measured_under_a_free_name(settings, through_a_csv):
    run = SMALL.model_copy(update={"max_num_seqs": 48})
    runs = read_csv(write_csv(run).decode("utf-8-sig")) if through_a_csv else [run]
    button = next(size(runs, demand(10), settings, taken_names={"l4"}).to_message().buttons())
    arguments = dict(button.arguments)
    base, request = PRESETS[arguments.pop("preset")], DeployRequest(**arguments)

    assert (button.label, request.name, request.replicas) == ("Deploy", "l4-2", 3)
    known = {"engine_args": base.engine_args, "env": base.env} if through_a_csv else {}
    assert request.applied_to(base) == TUNED.model_copy(update=known)


def test_a_size_whose_gpu_has_more_memory_than_its_presets_can_be_deployed_too(settings):
    spec = PRESETS["a100"].model_copy(update={"hardware": "a2-ultragpu-1g"})
    answer = size([searched(queue(4.1), spec=spec)], demand(4), settings)
    assert answer.deploy == {"preset": "a100", "size": "a2-ultragpu-1g"}


def test_an_answer_for_several_models_says_that_one_is_simulated(settings):
    other = LARGE.model_copy(update={"model": "google/gemma-4-31B-it", "simulated": True})
    assert size([SMALL, other], demand(4), settings).simulated


def test_sizing_promises_nothing_that_was_not_measured(settings):
    assert size([SMALL], demand(100), settings).deploy is None  # 25 replicas.
    assert size([SMALL], demand(4, p99_ttft_ms=10), settings).backend is None
    assert size([LARGE], demand(32, p99_ttft_ms=200), settings).replicas == 2
    for runs, asked in ([v5e()], demand(4)), ([LARGE], demand(4, context=4096)):
        assert "bench v5e --p99-ttft 1000ms" in text_of(size(runs, asked, settings))


def test_a_newer_miss_overrules_an_older_search_and_a_light_run_does_not(settings):
    light, slower = searched(queue(33), run="light"), searched(queue(8.1), run="slower")
    light.cells = light.cells[:1]
    assert size([light, LARGE], demand(32), settings).replicas == 1
    assert size([slower, LARGE], demand(32), settings).replicas == 4


@pytest.mark.parametrize(("capacity", "fastest"), [(35, None), (45, "other")])
def test_searches_differ_only_when_their_ranges_do(capacity, fastest):
    result = compare([LARGE, searched(queue(capacity), run="b", backend="other")])
    assert (result.fastest, result.cheapest) == (fastest, fastest)
    assert "v5e: carries 32 to 34.9 requests/s" in text_of(result)


@pytest.mark.parametrize(
    ("speed", "p90_ms", "fastest"), [(1.04, 1000, None), (1.1, 1000, "b"), (1.1, 2000, None)]
)
def test_a_difference_within_the_noise_is_no_difference(speed, p90_ms, fastest):
    runs = [v5e(), v5e(speed, run="b")]
    for run in runs:
        vars(cell_of(run, 1024, 64)).update(mean_e2el_ms=1000, p50_e2el_ms=1000, p90_e2el_ms=p90_ms)
    result = compare(runs)
    assert (result.fastest, "no difference" in text_of(result)) == (fastest, not fastest)


def scored(number, misses, exam="ours", spec=PRESETS["v5e"]):
    score = BackendScore(
        passed=50 - len(misses),
        failed=len(misses),
        misses=[Miss(line=line, flaw="empty") for line in misses],
        backend="v5e",
        model=v5e().model,
        version=1,
        spec=spec,
        simulated=False,
    )
    return StoredScore(id=number, exam=exam, score=score)


def test_compare_shows_variables_as_they_are_typed():
    tuned = PRESETS["v5e"].model_copy(update={"env": ("VLLM_A=1", "VLLM_B=2")})
    plain = tuned.model_copy(update={"env": ()})
    result = compare([v5e(run="a", spec=plain), v5e(run="b", spec=tuned)])

    assert result.differences == {"env": ["none", "VLLM_A=1 VLLM_B=2"]}


@pytest.mark.parametrize(("misses", "verdict"), [(3, "show no difference"), (12, "a answers best")])
def test_compare_names_the_settings_and_the_scores_of_each(misses, verdict):
    fp8 = PRESETS["v5e"].model_copy(update={"kv_cache_dtype": "fp8"})
    runs = [v5e(run="a"), v5e(run="b", spec=fp8)]
    stored = [scored(3, [], "other", fp8), scored(2, range(misses), spec=fp8), scored(1, [0])]
    result = compare(runs, scores={"a": stored, "b": stored})

    assert result.differences == {"kv-cache-dtype": ["auto", "fp8"]}
    assert [score.failed for score in result.scores] == [1, misses]
    assert "a: eval 49 of 50" in text_of(result) and verdict in text_of(result)
