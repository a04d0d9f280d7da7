"""Who hears of a typo, an overload, a hang and a crash on real vLLM, in the demo's one boot."""

import json
from pathlib import Path
from urllib.error import HTTPError

import pytest

from sandbox.server import PROJECT
from sandbox.slack import ON_CALL, ON_CALL_GROUP
from tests.demo_process import DEMO, started
from tests.vllm.stage import PATIENCE, Stage, now, until

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(3 * PATIENCE)]


def pages(stage):
    return [each for each in stage.messages if {ON_CALL, ON_CALL_GROUP} & set(each["pings"])]


def shows(stage, words, timeout=300):
    def saying():
        return [each for each in stage.messages if words in json.dumps(each)]

    return until(saying, words, timeout)[-1]


def asks_for_another_model(stage):
    [vm] = stage.cloud["resources"]
    path = f"/compute/v1/projects/{PROJECT}/zones/{vm['zone']}/instances/{vm['name']}"
    address = json.loads(stage.program.get(path))["networkInterfaces"][0]["networkIP"]
    question = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hi"}]}
    with pytest.raises(HTTPError, match="404"):
        stage.program.post(f"/hosts/{address}/8000/v1/chat/completions", **question)


def test_only_the_hang_and_the_crash_page(vllm):
    with started(*DEMO, "--vllm", vllm.program) as demo:
        stage = Stage(demo, Path(demo.prints(r"logs are in (\S+)\n")[1]))
        stage.does("deploy l4 --max-num-seqs 4")

        since = now()
        for _ in range(4):
            asks_for_another_model(stage)
        stage.logged("gpt-4o", since)
        shows(stage, "From the rules")
        assert not pages(stage)

        stage.crash("overload")
        card = shows(stage, "l4: Overloaded")
        assert "Restart" not in json.dumps(card)
        # On a CPU this busy, one glance at its health may come too late.
        until(lambda: stage.does("status l4")["backends"][0]["state"] == "degraded", "degraded", 60)
        assert not pages(stage)

        stage.crash("freeze")
        shows(stage, "so it is hung, not busy")
        assert len(until(lambda: pages(stage), "a page for the hang", 60)) == 1
        stage.crash("recover")
        shows(stage, "Resolved after")

        before = {each["ts"] for each in pages(stage)}
        stage.crash("cuda_oom", stays_down=True)
        until(lambda: {each["ts"] for each in pages(stage)} - before, "a page for the crash", 120)
        assert stage.does("incidents l4")["incidents"][0]["condition"] == "down"
