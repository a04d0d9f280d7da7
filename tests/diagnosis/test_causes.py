import json
import re
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from core.errors import Problem
from core.redaction import redact
from diagnosis import Catalogue, without_user_text
from diagnosis.logfiles import split_log

CASES = Path(__file__).parent.parent / "cases"
OOM = "ERROR 05-04 torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 270.00 MiB."
LOADING = "Loading safetensors checkpoint shards:  25% Completed | 1/4"
PROBE = "Container server failed startup probe, will be restarted"
STARTED = "INFO:     Application startup complete."
SERVED = 'INFO:     10.8.0.9:4102 - "POST /v1/completions HTTP/1.1" 200 OK'
TOKEN = "hf_" + "aB3dE5gH1jK9mN2pQ4sT6vW8yZ0cF1xLq7"


def cases(name):
    text = (CASES / name).read_text().replace('"cause": "none"', '"cause": "unknown"')
    return [json.loads(line) for line in text.splitlines()]


@pytest.fixture(scope="module")
def catalogue():
    return Catalogue.built_in()


@pytest.mark.parametrize("name", sorted(path.name for path in CASES.glob("*.jsonl")))
def test_every_labelled_log_gets_its_cause_and_quotes_only_its_own_lines(catalogue, name):
    for case in cases(name):
        lines = split_log(case["log"])
        finding = catalogue.diagnose(lines, is_whole=True)
        assert finding.cause in (case["cause"], *case["also"]), case["id"]
        assert finding.evidence or finding.cause == "unknown", case["id"]
        assert case.get("fatal", bool(finding.fate)) == bool(finding.fate), case["id"]
        assert re.search(case.get("fix_words") or "", " ".join(finding.steps), re.I), case["id"]
        safe = redact("\n".join(map(without_user_text, lines)))
        assert all(quote in safe for quote in finding.evidence), case["id"]


@pytest.mark.parametrize(
    "speaker",
    [
        "(Worker_TP0 pid=401) 01-11 09:52:01 [gpu_worker.py:403] ",
        "Mar 05 22:14:27 vllm-gpu-spot-1 docker[801]: ",
        "[pod/gemma-tpu-5d9/model-server] ",
    ],
)
def test_the_name_of_the_host_process_or_source_file_changes_no_cause(catalogue, speaker):
    for case in cases("sample.jsonl") + cases("incidents-5.jsonl"):
        lines = [speaker + line for line in case["log"].split("\n")]
        assert catalogue.diagnose(lines).cause in (case["cause"], *case["also"]), case["id"]


def test_a_harmless_line_with_scary_words_is_no_cause_and_hides_none(catalogue):
    for line in (CASES / "harmless.txt").read_text().splitlines():
        assert catalogue.diagnose([line]).cause == "unknown", line
        assert catalogue.diagnose([line, LOADING, PROBE]).cause == "startup_timeout", line


def test_one_weightier_error_is_found_in_a_storm_of_another(catalogue):
    storm = [f"{OOM} {number}" for number in range(15_000)]
    full = "OSError: No space left on device"
    assert catalogue.diagnose([*storm, full, *storm[:2000]]).evidence == (full,)
    asked = f"Received request 1: prompt: '{full}', params: ()"
    assert catalogue.diagnose([*storm, asked, *storm[:2000]]).cause == "gpu_out_of_memory"


@pytest.mark.slow
def test_a_failure_is_found_in_the_middle_of_routine_traffic(catalogue):
    routine = ["INFO 05-04 03:10:21 [async_llm.py:270] Added request." + " 0123456789" * 300] * 400
    for case in cases("sample.jsonl")[::3]:
        finding = catalogue.diagnose([*routine, SERVED, case["log"], *routine, SERVED])
        assert finding.cause in (case["cause"], *case["also"]), case["id"]


def test_a_failure_is_found_though_routine_traffic_holds_all_of_its_words(catalogue):
    routine = ["INFO cache checked: KV cache, too small, is" + " 0123456789" * 300] * 800
    fault = "KV cache is too small"
    assert catalogue.diagnose(routine).cause == "unknown"
    assert catalogue.diagnose([*routine, fault, *routine]).evidence == (fault,)


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([LOADING, PROBE], "startup_timeout"),
        ([LOADING, OOM, PROBE], "gpu_out_of_memory"),
        ([LOADING, "TypeError: bad operand", PROBE], "unknown"),
        ([LOADING, PROBE, "RuntimeError: interrupted"], "startup_timeout"),
        ([LOADING, STARTED, "Container server failed liveness probe"], "unknown"),
        ([OOM, "Container called exit(1).", STARTED], "gpu_out_of_memory"),
        ([OOM, "Container called exit(1).", STARTED, "No space left on device"], "disk_full"),
        (["Temporary failure in name resolution, retrying"], "network_config"),
        (["Temporary failure in name resolution, retrying", STARTED], "unknown"),
        (['    raise ValueError("No available memory for the cache blocks")'], "unknown"),
        (["INFO non-default args: {'served_model_name': 'CUDA out of memory'}"], "unknown"),
        (["Received request 1: prompt: 'CUDA out of memory, why?', params: ()"], "unknown"),
        (["prompt: 'hello' " + OOM], "gpu_out_of_memory"),
        ([f"INFO non-default args: {{}} {'INFO step ' * 20}{OOM}"], "gpu_out_of_memory"),
        ([rf"Traceback:\n{'  frame' * 30}\n    raise Error(x)\n{OOM}"], "gpu_out_of_memory"),
        (
            [
                "RuntimeError: The NVIDIA driver on your system is too old",
                "NVIDIA-SMI 535.1 Driver Version",
            ],
            "gpu_driver",
        ),
        (
            ["WARNING Network is unreachable", "Invalid repository ID or local directory"],
            "network_config",
        ),
        (
            ["could not find default credentials", "does not appear to have a file named config"],
            "permission_denied",
        ),
        (["httpx.ConnectTimeout: timed out", "state: REPAIRING"], "hardware_fault"),
        (["compute.instances.preempted", "ZONE_RESOURCE_POOL_EXHAUSTED"], "capacity_stockout"),
        (["WARNING Network is unreachable", LOADING, PROBE], "startup_timeout"),
        ([], "unknown"),
    ],
)
def test_the_root_cause_wins_and_noise_counts_for_nothing(catalogue, lines, cause):
    assert catalogue.diagnose(lines).cause == cause


@pytest.mark.parametrize(
    ("case", "values"),
    [
        ("kv_cache_too_small-1", {"estimated_max_model_len": "5632", "max_model_len": "131072"}),
        ("bad_engine_flag-1", {"flag": "--disable-log-requests"}),
        ("bad_engine_flag-3", {"derived_max_model_len": "2048"}),
        ("host_out_of_memory-3", {"limit_mib": "16384"}),
        ("quota_exceeded-5", {"quota": "SSD_TOTAL_GB", "region": "us-central1"}),
        ("permission_denied-3", {"permission": "iam.serviceaccounts.actAs"}),
        ("context_too_long-1", {"max_model_len": "16384", "requested_tokens": "122946"}),
        (
            "capacity_stockout-1",
            {"zone": "us-central1-b", "zones_available": "us-central1-a,us-central1-f"},
        ),
    ],
)
def test_the_facts_for_a_fix_are_captured(catalogue, case, values):
    log = next(found["log"] for found in cases("sample.jsonl") if found["id"] == case)
    assert catalogue.diagnose([log]).values.items() >= values.items()


def test_after_two_crashes_the_latest_figure_is_offered(catalogue):
    crash = "ValueError: KV cache is needed, which is larger. estimated maximum model length is {}"
    finding = catalogue.diagnose([crash.format(9000), crash.format(4000)])
    assert finding.values["estimated_max_model_len"] == "4000"
    assert finding.evidence == (crash.format(4000),)


def test_a_finding_holds_no_secret_and_its_excerpt_no_prompt(catalogue):
    finding = catalogue.diagnose(
        [
            "Received request 1: prompt: 'my diary', params: ()",
            f"vllm: error: unrecognized arguments: --{TOKEN} by someone@example.com",
        ]
    )
    assert finding.cause == "bad_engine_flag"
    assert not any(text in repr(finding) for text in (TOKEN, "someone@", "my diary"))


@pytest.mark.parametrize(
    "field",
    [
        "prompt=my biopsy result, id=7 biopsy",
        "Prompt: my biopsy says CUDA out of memory",
        "user input: my biopsy",
        "content=my biopsy",
        "request 7 text: my biopsy",
        "prompt 'my biopsy'",
        "prompt=b'it\\'s my biopsy'",
        "prompts=['first', 'my ] biopsy']",
        "messages=[{'role': 'user', 'parts': ['a', 'my biopsy']}]",
        'body: "{\\"prompt\\": \\"say \\\\\\"biopsy\\\\\\" twice\\"}"',
        "[type=string_type, input_value=my biopsy, input_type=str]",
        'prompt="cut off in my biopsy',
    ],
)
def test_callers_text_stays_out_quoted_or_not(catalogue, field):
    found = catalogue.diagnose([f"ERROR No space left on device {field}"])
    assert found.cause == "disk_full"
    assert found.evidence == found.excerpt
    assert "biopsy" not in repr(found)


@pytest.mark.parametrize(
    "line",
    [
        "Avg prompt throughput: 5.0 tokens/s, prompt_tokens=7, num_prompts=3, prompt=None, n=1",
        "exit status 1, output: write /var/lib/x: no space left on device",
        "status_text: Forbidden, context: loading, message: denied",
        "argument --limit-mm-per-prompt: Value cannot be converted",
    ],
)
def test_a_programs_own_words_are_not_taken_for_a_callers(line):
    assert without_user_text(line) == line


def test_an_unknown_fault_deep_in_a_long_log_reaches_the_excerpt(catalogue):
    lines = [*[SERVED] * 5000, "frobnicator: fatal: no sprockets", *[SERVED] * 40_000]
    finding = catalogue.diagnose(lines)
    assert (finding.cause, finding.severe) == ("unknown", False)
    assert finding.excerpt == ("frobnicator: fatal: no sprockets", SERVED)


def test_evidence_from_an_endless_line_is_the_part_that_matched(catalogue):
    finding = catalogue.diagnose(["é word " * 100_000 + OOM + " word" * 100_000])
    assert OOM in finding.evidence[0]
    assert len(finding.evidence[0]) <= 800
    assert sum(map(len, finding.excerpt)) <= 6000


def test_memory_does_not_grow_with_the_log(catalogue):
    tracemalloc.start()
    finding = catalogue.diagnose(f"{OOM} {number} {'x' * 2000}" for number in range(4000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert finding.cause == "gpu_out_of_memory"
    assert peak < 3_000_000


@given(st.lists(st.text(st.characters(), max_size=60), max_size=5))
@settings(deadline=None, max_examples=50)
def test_any_text_around_a_crash_leaves_its_cause(catalogue, noise):
    assert catalogue.diagnose([*noise, "\ud800", OOM]).cause == "gpu_out_of_memory"


OWN_CAUSE = """
label = "licence_server"
title = "The licence server is down"
severity = "severe"
explanation = "Nothing starts without a seat."
steps = ["Restart it."]
values = { seat = 'seat (\\d+)' }
rules = [{ match = ['no seat \\d+'] }]
"""


def load(tmp_path, text):
    (tmp_path / "ours.toml").write_text(text)
    return Catalogue.load([tmp_path])


def test_a_team_adds_a_cause(tmp_path):
    finding = load(tmp_path, OWN_CAUSE).diagnose(["ERROR no seat 7"])
    assert (finding.cause, finding.severe, finding.values) == (
        "licence_server",
        True,
        {"seat": "7"},
    )


@pytest.mark.parametrize(("key", "cause"), [("false", "unknown"), ("true", "licence_server")])
def test_a_rule_of_two_parts_counts_on_a_warning_only_if_it_asks_to(tmp_path, key, cause):
    ours = load(tmp_path, OWN_CAUSE.replace("] }]", f"], also = ['left'], on_warnings = {key} }}]"))
    assert ours.diagnose(["WARNING no seat 7 left"]).cause == cause
    assert ours.diagnose(["WARNING no seat 7"]).cause == "unknown"


def test_a_team_amends_a_cause_and_keeps_its_rules(tmp_path):
    ours = load(tmp_path, 'label = "disk_full"\nsteps = ["Prune."]\nrules = [{match = ["brim"]}]')
    for line in ("full to the brim", "No space left on device"):
        assert ours.diagnose([line]).steps == ("Prune.",)


def test_a_team_replaces_a_cause(tmp_path):
    ours = load(tmp_path, "replace = true" + OWN_CAUSE.replace("licence_server", "disk_full"))
    assert ours.diagnose(["No space left on device"]).cause == "unknown"


@pytest.mark.parametrize(
    ("right", "wrong", "named"),
    [
        ('"severe"', '"bad"', "severity: "),
        ("title", "titel", "title: "),
        ("'no seat \\d+'", "'(?<=no) seat'", r"rules\[1\].match\[1\]: not an RE2 pattern"),
        ("'no seat \\d+'", "'x*'", "matches an empty line"),
        ("seat (\\d+)", "seat", "values.seat: put the value"),
        ("rules =", "yields_to = ['disk_ful']\nrules =", "yields_to: no cause disk_ful"),
        ("rules =", "rules", "not valid TOML.*line 8"),
        ("rules", "a . " * 20 + "rules", "over 16 levels"),
    ],
)
def test_a_bad_cause_file_is_named_with_its_key(tmp_path, right, wrong, named):
    with pytest.raises(Problem, match=f"ours.toml.*{named}"):
        load(tmp_path, OWN_CAUSE.replace(right, wrong))


def test_a_missing_cause_file_is_named(tmp_path):
    with pytest.raises(Problem, match=r"absent\.toml: No such file"):
        Catalogue.load([tmp_path / "absent.toml"])
