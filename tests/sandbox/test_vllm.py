"""How the sandbox runs a `vllm` program, shown with a shell script in its place."""

import json
import signal
import subprocess
import time
from pathlib import Path

import pytest

from sandbox.server import PROJECT, Sandbox
from sandbox.vllm.container import processes_in
from sandbox.vllm.program import Vllm
from sandbox.vllm.weights import weights_folder
from tests.demo_process import SANDBOX
from tests.world.waiting import eventually

pytestmark = pytest.mark.skipif(not Path("/proc/self").exists(), reason="It needs Linux")

# It leaves a child that ignores SIGTERM and is stopped, as a frozen worker is.
STUBBORN = """#!/bin/sh
(trap '' TERM; exec sleep 600) &
kill -STOP $!
echo "ERROR token=$HF_TOKEN in $TMPDIR"
exec sleep 600
"""


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def script(folder, text):
    path = folder / "vllm"
    path.write_text(text)
    path.chmod(0o755)
    return path


def test_the_products_flags_all_reach_vllm_and_ours_come_after_them():
    flags = ["--served-model-name", "l4", "--host", "0.0.0.0", "--max-model-len", "32768"]
    flags += ["--kv_cache_dtype=fp9", "--no-such-flag"]
    for weights, context in (("tiny-gemma4", []), ("smollm2", ["--max-model-len", "8192"])):
        assert Vllm(Path("vllm"), weights).arguments(["google/gemma", *flags], 1234) == [
            *(str(weights_folder(weights)), *flags),
            *("--dtype", "float32", "--enforce-eager", "--kv-cache-memory-bytes", "536870912"),
            *("--host", "127.0.0.1", "--port", "1234", "--kv-cache-dtype", "auto", *context),
        ]


def test_a_model_keeps_the_name_that_it_would_have_had():
    words = Vllm(Path("vllm")).arguments(["--model=google/gemma"], 1234)
    assert words[1:3] == ["--model", str(weights_folder("tiny-gemma4"))]
    assert words[-2:] == ["--served-model-name", "google/gemma"]


@pytest.mark.parametrize("ending", ["power_off", "delete", "the sandbox stops"])
async def test_its_lines_reach_the_sink_and_its_processes_end_with_it(
    ending, tmp_path, monkeypatch
):
    monkeypatch.setenv("HF_TOKEN", "hf_yours")
    async with Sandbox(vllm=Vllm(script(tmp_path, STUBBORN))) as box:
        box.google.create_vm(PROJECT, "vm")
        [line] = await eventually(lambda: box.google.snapshot()["lines"])
        said, _, scratch = line["text"].partition(" in ")
        scratch = Path(scratch)
        assert (said, line["matched"]) == ("ERROR token=", True)
        group = box.google.server("vm").engine.process.container.pid
        assert len(processes_in(group)) == 3 and scratch.is_dir()
        if ending != "the sandbox stops":
            getattr(box.google, ending)("vm")
            await eventually(lambda: not processes_in(group))
    assert not processes_in(group) and not scratch.exists()


def test_nothing_outlives_a_sandbox_that_is_killed(tmp_path):
    code = f"""if True:
        import asyncio
        from sandbox.vllm.program import Vllm
        async def main():
            async with Vllm({json.dumps(str(script(tmp_path, STUBBORN)))}).running() as process:
                await process.output.readline()
                print(process.container.pid, flush=True)
                await asyncio.Future()
        asyncio.run(main())"""
    with subprocess.Popen([SANDBOX[0], "-c", code], stdout=subprocess.PIPE) as owner:
        group = int(owner.stdout.readline())
        running = processes_in(group)
        owner.send_signal(signal.SIGKILL)
    assert len(running) == 3
    deadline = time.monotonic() + 60
    while processes_in(group):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "said"),
    [(None, "is missing"), ("#!/bin/sh\necho 0.30.0\n", "is not vLLM"), ("\0", "is not vLLM")],
)
def test_a_wrong_program_stops_the_sandbox_with_one_line(text, said, tmp_path):
    program = script(tmp_path, text) if text else tmp_path / "nothing"
    done = subprocess.run([*SANDBOX, "serve", "--vllm", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith(f"'{program}' {said}") and done.stderr.count("\n") == 1
