"""One rollout on real vLLM: three boots, two of them beside another engine."""

import json

import pytest

from tests.demo_process import SANDBOX, started
from tests.vllm.stage import PATIENCE, Stage

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(3 * PATIENCE)]
PROMPTS = """prompt,expect
What is the capital of France?,Paris
What is the capital of Italy?,Rome
"""
# Both engines share the cores with this test, so their speeds say little. Judged on speed, the
# benchmark would be run up to three times, and a probe that waits would count as a hang.
CONFIG = """
rollout = { latency_margin = 1000, traffic_latency_margin = 1000, errors_margin = 1 }
alerts = { probe_timeout = "5m" }
timing = { dns = "1s", glance = "30s" }
"""


def test_a_new_version_is_proved_watched_and_kept(vllm, tmp_path):
    (tmp_path / "gemma-ops.toml").write_text(CONFIG)
    (tmp_path / "ours.csv").write_text(PROMPTS)
    with started(*SANDBOX, "serve", "--vllm", vllm.program, "--weights", "smollm2") as sandbox:
        stage = Stage(sandbox, tmp_path)
        stage.does("deploy l4 --production --max-num-seqs 4")
        [server] = stage.does("status l4")["backends"][0]["servers"]
        scored = stage.does(f"eval l4 --prompts {tmp_path / 'ours.csv'} --max-tokens 24 --store")
        assert scored["passed"] == 2 and not scored["scores"][0]["simulated"]

        rolled = stage.does("update l4 --max-model-len 4096 --watch 1s --yes")

        print(json.dumps(rolled["measures"], indent=1))
        measured = {each["name"]: (each["old"], each["new"]) for each in rolled["measures"]}
        assert measured["Prompts (2)"] == (2, 2)
        # It writes English, and knows nothing of Gemma's tool calls.
        assert measured["Built-in (6)"] == (4, 4)
        assert all(measured["Bench TTFT"]) and all(measured["Bench token"])
        assert stage.does("status l4")["backends"][0]["servers"] == [server]
        assert stage.does("check l4")["model"]["max_model_len"] == 4096
