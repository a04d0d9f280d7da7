"""Diagnose a 100 MB log in each form that we read: `python -m tests.benchmarks.big_log [FORM ...]`.

Each form is read by a process of its own, so time and memory include start-up.
"""

import argparse
import csv
import gzip
import io
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path

MOST_SECONDS, MOST_MEGABYTES = 30, 300
CAUSE = "gpu_out_of_memory"
FAULT = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 270.00 MiB."
DIAGNOSE = """
import sys
from diagnosis import Catalogue
from diagnosis.logfiles import read_log
print(Catalogue.load().diagnose(read_log(sys.argv[1])).cause)
"""
CRASH = (
    "INFO {time} [gpu_model_runner.py:2602] Starting to load model google/gemma-4-31B-it...",
    "WARNING {time} [topk_topp_sampler.py:66] FlashInfer is not available. Falling back.",
    "ERROR {time} [core.py:708] EngineCore failed to start.",
    "ERROR {time} [core.py:708] Traceback (most recent call last):",
    'ERROR {time} [core.py:708]   File "/opt/vllm/model_executor/layers/linear.py", line 74, in f',
    "ERROR {time} [core.py:708]     weight = torch.empty(size, dtype=params_dtype)",
    "ERROR {time} [core.py:708] " + FAULT,
    "RuntimeError: Engine core initialization failed. See root cause above.",
    "systemd[1]: vllm.service: Main process exited, code=exited, status=1/FAILURE",
)
START = datetime(2026, 5, 4, tzinfo=UTC)


def traffic(number: int) -> str:
    """A busy server's line. No two are alike, so nothing is gained by remembering them."""
    head = f"(APIServer pid=1) INFO {START + timedelta(seconds=number):%m-%d %H:%M:%S}"
    request = f"chatcmpl-{random.getrandbits(128):032x}"
    return (
        f'{head[:22]}:     10.8.0.9:{number % 60000} - "POST /v1/completions HTTP/1.1" 200 OK',
        f"{head} [async_llm.py:270] Added request {request}.",
        f"{head} [loggers.py:127] Engine 000: Avg prompt throughput: {number % 9973}.5 tokens/s, "
        f"Running: {number % 31} reqs, Waiting: 0 reqs, GPU KV cache usage: {number % 89}.1%",
        f"{head} [logger.py:39] Received request {request}: prompt: 'Plan my week', params: ()",
    )[number % 4]


def crash_loop(number: int, _: str) -> str:
    when = f"{START + timedelta(seconds=number):%m-%d %H:%M:%S}"
    line = CRASH[number % len(CRASH)].format(time=when)
    return f"(EngineCore pid={number // len(CRASH)}) {line}\n"


def entry(number: int, text: str) -> dict[str, object]:
    return {
        "insertId": f"{number:x}",
        "textPayload": text,
        "timestamp": f"{START - timedelta(seconds=number):%FT%TZ}",
        "resource": {"type": "cloud_run_revision"},
    }


def csv_row(number: int, text: str) -> str:
    row = io.StringIO()
    csv.writer(row).writerow([number, text, entry(number, text)["timestamp"]])
    return row.getvalue()


# Each form: its start, one line of it, and its end. The downloads are newest first.
Form = tuple[str, Callable[[int, str], str], str]
PLAIN: Form = ("", lambda _, text: text + "\n", "")
FORMS: dict[str, Form] = {
    "plain": PLAIN,
    "gzip": PLAIN,
    "utf-16": ("", lambda _, text: text + "\r\n", ""),
    "colour": ("", lambda _, text: f"\x1b[1;36m{text[:17]}\x1b[0;0m{text[17:]}\r\n", ""),
    "one-line": ("", lambda _, text: text + " ", ""),
    "short-lines": ("", lambda n, text: f"{text if text == FAULT else n}\n", ""),
    "prompts": ("", lambda _, text: text.replace("Plan my week", "Fix: disk full") + "\n", ""),
    "all-errors": ("", lambda n, _: f"ERROR [core.py:{n}] {FAULT}\n", ""),
    "crash-loop": ("", crash_loop, ""),
    "json": ("[\n", lambda n, text: json.dumps(entry(n, text), indent=2) + ",\n", "{}]"),
    "json-lines": ("", lambda n, text: json.dumps(entry(n, text)) + "\n", ""),
    "csv": ("insertId,textPayload,timestamp\r\n", csv_row, ""),
}


def content(form: Form, characters: int) -> Iterator[str]:
    """The fault is in the middle, where reading only the ends would miss it."""
    start, line, end = form
    yield start
    number = 0
    for half in (FAULT, None):
        written = 0
        while written < characters / 2:
            block = "".join(line(n, traffic(n)) for n in range(number, number + 1000))
            number, written = number + 1000, written + len(block)
            yield block
        if half:
            yield line(number, half)
    yield end


def write(name: str, path: Path, size: int) -> None:
    wide = name == "utf-16"
    raw = gzip.GzipFile(path, "wb", compresslevel=1) if name == "gzip" else path.open("wb")
    with io.TextIOWrapper(raw, "utf-16" if wide else "utf-8", newline="") as file:
        file.writelines(content(FORMS[name], size // 2 if wide else size))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("forms", nargs="*", metavar="FORM", help=", ".join(FORMS))
    parser.add_argument("--megabytes", type=int, default=100)
    options = parser.parse_args()
    if unknown := set(options.forms) - FORMS.keys():
        parser.error(f"no such form: {', '.join(unknown)}")
    print(f"load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
    print(f"{'form':12} {'wall s':>7} {'CPU s':>6} {'MB':>5}  cause")
    passed = True
    for name in options.forms or FORMS:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "log")
            write(name, path, options.megabytes * 10**6)
            started = time.perf_counter()
            command = [sys.executable, "-c", DIAGNOSE, str(path)]
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as reader:
                usage = os.wait4(reader.pid, 0)[2]
                cause = reader.communicate()[0].strip()
        wall, megabytes = time.perf_counter() - started, usage.ru_maxrss / 1024
        cpu = usage.ru_utime + usage.ru_stime
        print(f"{name:12} {wall:7.1f} {cpu:6.1f} {megabytes:5.0f}  {cause}", flush=True)
        passed &= cause == CAUSE and cpu < MOST_SECONDS and megabytes < MOST_MEGABYTES
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
