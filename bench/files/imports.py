"""Reads runs from files, whatever saved them last."""

from collections.abc import Sequence
from pathlib import Path

from bench.files import vllm
from bench.files.spreadsheet import WORKBOOK_STARTS, read_csv
from bench.runs import BenchRun, Cell, priced
from core.errors import UsageError
from core.files import decode, read_limited

LARGEST_MB = 200


def read_runs(paths: Sequence[Path], usd_per_hour: float | None = None) -> list[BenchRun]:
    """The price is for runs whose files hold none. A folder stands for the results in it."""
    runs: list[BenchRun] = []
    results: list[tuple[vllm.VllmResult, Cell]] = []
    for path in paths:
        if path.is_dir():
            files = sorted(p for p in path.iterdir() if p.suffix.lower() in (".json", ".csv"))
            if not files:
                raise UsageError(f"{path} holds no .json or .csv file.")
        else:
            files = [path]
        found: list[tuple[vllm.VllmResult, Cell]] = []
        for file in files:
            data = read_limited(file, LARGEST_MB)
            try:
                if data.startswith(WORKBOOK_STARTS):
                    raise UsageError("it is a workbook; save the sheet as CSV")
                text = decode(data)
                if text.lstrip().startswith(("{", "[")):
                    found += vllm.read_results(text)
                else:
                    runs += read_csv(text)
            except UsageError as problem:
                raise UsageError(f"Cannot import {file}: {problem.message}.") from None
        if path.is_dir():
            runs += vllm.gather(found)
        else:
            results += found
    runs += vllm.gather(results)
    for run in runs:
        if run.usd_per_hour is None:
            run.usd_per_hour = usd_per_hour
            run.cells = [priced(cell, usd_per_hour) for cell in run.cells]
    return runs
