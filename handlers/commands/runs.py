import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from pydantic import Field
from sqlalchemy.orm import Session

from bench import store
from bench.files.imports import read_runs
from bench.runs import BenchRun
from bench.summary import RunList, RunSummary
from core.results import Result
from handlers.access import Access
from handlers.call import Call
from handlers.declaration import Args, Form, Lowered, command
from handlers.load_options import between


class ImportArgs(Args):
    file: Annotated[list[Path], Form.FILE] = Field(
        [], description="Import our CSV, a `vllm bench serve` result, or a folder of them"
    )
    usd_per_hour: float | None = Field(
        None, ge=0, description="The price of imported runs that have none"
    )


class RunsArgs(ImportArgs):
    run: Annotated[Lowered | None, Form.POSITIONAL] = Field(
        None, description="A run to show in full, or a backend whose runs to list"
    )
    limit: Annotated[int, between(1, 200)] = Field(10, description="How many to list")


@command(
    "runs",
    uses=lambda s: (s.access,),
    runs_unasked=True,
    examples=["runs", "runs l4", "runs k3m9x2ab"],
)
async def runs(args: RunsArgs, call: Call, access: Access) -> Result:
    """List stored benchmark runs, or show one with its heatmaps, CSV and report."""

    def look(session: Session) -> BenchRun | list[BenchRun]:
        word = args.run
        found = (word and store.get(session, word)) or store.latest(session, word, args.limit)
        if word and not found:
            raise store.unknown(session, word)
        return found

    if args.file:
        await access.require_operator(call.origin, "import runs")
        imported = await import_runs(call, args.file, args.usd_per_hour)
        return RunList(runs=[RunSummary.of(run) for run in imported])
    found = await call.read(look)
    if isinstance(found, BenchRun):
        return await RunSummary.with_files(found, call.origin)
    return RunList(runs=[RunSummary.of(run) for run in found])


async def import_runs(
    call: Call, paths: Sequence[Path], usd_per_hour: float | None
) -> list[BenchRun]:
    found = await asyncio.to_thread(read_runs, paths, usd_per_hour)
    return await call.database.write(lambda session: [store.add(session, run) for run in found])
