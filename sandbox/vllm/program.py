"""A `vllm` program, and all that the sandbox changes so that it serves on a CPU."""

import argparse
import asyncio
import os
import shutil
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from sandbox.cache import ModelUnavailable, cache_folder
from sandbox.guard import guarded_environment
from sandbox.vllm import container
from sandbox.vllm.weights import WEIGHTS, Weights, weights_folder

_KV_CACHE_MIB = 512
_HELP_SECONDS = 300  # It imports torch first.
_ENVIRONMENT = {
    # Without these it looks, or listens, beyond loopback.
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    # It shares the cores with the product.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    # Else the first request waits for a C++ compiler to build the sampler.
    "TORCH_COMPILE_DISABLE": "1",
    "PYTHONUNBUFFERED": "1",
}
# Tokens and the user's own settings for vLLM stay out.
_INHERITED = ("PATH", "HOME", "LANG", "TMPDIR", "LD_LIBRARY_PATH", "LOOPBACK_GUARD_LOG")


@dataclass(frozen=True)
class Process:
    """The container, whose id is also its group's, and the two ends of its socket."""

    container: asyncio.subprocess.Process
    output: asyncio.StreamReader
    lifeline: asyncio.StreamWriter

    def kill(self) -> None:
        with suppress(OSError):
            self.lifeline.write_eof()


@dataclass(frozen=True)
class Vllm:
    program: Path
    weights: Weights = "tiny-gemma4"

    @property
    def changes(self) -> list[str]:
        """What `arguments` does, as the page and the terminal say it."""
        facts = WEIGHTS[self.weights]
        return [
            f"The model is {facts.description}, read from a local folder.",
            f"The context is at most {facts.longest_context:,} tokens, that model's limit.",
            "It computes in float32, uncompiled, in one worker.",
            f"The KV cache is {_KV_CACHE_MIB} MiB, in float32.",
            "It listens on a free port of 127.0.0.1.",
        ]

    def arguments(
        self, words: list[str], port: int, folder: Path | None = None, kv_limit: int | None = None
    ) -> list[str]:
        """`words` with another model, and more flags after them.

        vLLM checks every value and keeps the last, so it still refuses a bad one in `words`.
        `kv_limit` is a number of tokens to which the KV cache is starved.
        """
        asked, facts = read_arguments(words), WEIGHTS[self.weights]
        model = str(folder or weights_folder(self.weights))
        room = kv_limit * facts.kv_bytes_per_token if kv_limit else _KV_CACHE_MIB * 2**20
        added = ["--dtype", "float32", "--enforce-eager", "--kv-cache-memory-bytes", str(room)]
        added += ["--host", "127.0.0.1", "--port", str(port)]
        if asked.kv_cache_dtype:
            added += ["--kv-cache-dtype", "auto"]
        if asked.load_format:
            added += ["--load-format", "auto"]
        if asked.tensor_parallel_size not in (None, "1"):
            added += ["--tensor-parallel-size", "1"]
        if asked.max_model_len.isdecimal() and int(asked.max_model_len) > facts.longest_context:
            added += ["--max-model-len", str(facts.longest_context)]
        if asked.model and not asked.served_model_name:
            added += ["--served-model-name", asked.model]
        if asked.model in words[:1]:
            return [model, *words[1:], *added]
        return [*words, "--model", model, *added]

    @asynccontextmanager
    async def running(self, *arguments: str) -> AsyncIterator[Process]:
        """No process of it outlives this block, or this process."""
        environment = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        environment |= guarded_environment(inherit_path=False) | _ENVIRONMENT
        environment["VLLM_CACHE_ROOT"] = str(cache_folder() / "vllm-cache")
        ours, theirs = socket.socketpair()
        with theirs:
            output, lifeline = await asyncio.open_connection(sock=ours, limit=2**24)
            try:
                started = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-I", container.__file__, str(self.program), *arguments),
                    env=environment,
                    stdin=theirs.fileno(),
                    stdout=theirs.fileno(),
                    stderr=theirs.fileno(),
                    start_new_session=True,
                )
            except BaseException:
                lifeline.close()
                raise
        try:
            yield Process(started, output, lifeline)
        finally:
            lifeline.close()
            await started.wait()


async def find_vllm(name: str, weights: Weights = "tiny-gemma4") -> Vllm:
    if sys.platform != "linux":
        raise ModelUnavailable("Real vLLM runs in the sandbox only on Linux.")
    advice = "`python -m sandbox fetch-vllm` installs one and prints its path."
    if not (found := shutil.which(name)):
        raise ModelUnavailable(f"{name!r} is missing, or is not a program. {advice}")
    vllm, said = Vllm(Path.cwd() / found, weights), b""
    with suppress(TimeoutError, asyncio.LimitOverrunError, asyncio.IncompleteReadError):
        async with vllm.running("--help") as process, asyncio.timeout(_HELP_SECONDS):
            said = await process.output.readuntil(b"vLLM CLI")
    if not said:
        raise ModelUnavailable(f"{name!r} is not vLLM, or fails at `--help`. {advice}")
    return vllm


def read_arguments(words: list[str]) -> argparse.Namespace:
    """The few that the sandbox needs, as text. Judging them is vLLM's job."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in ("model", "host", "served-model-name", "kv-cache-dtype", "load-format", "api-key"):
        parser.add_argument(f"--{name}", f"--{name.replace('-', '_')}", nargs="?")
    parser.add_argument("--tensor-parallel-size", "--tensor_parallel_size", "-tp", nargs="?")
    parser.add_argument("--port", nargs="?", default="8000")
    for name, default in (("max-model-len", ""), ("max-num-seqs", "256")):
        flags = (f"--{name}", f"--{name.replace('-', '_')}")
        parser.add_argument(*flags, nargs="?", const=default, default=default)
    if words and not words[0].startswith("-"):
        parser.set_defaults(model=words[0])
    return parser.parse_known_args(words)[0]
