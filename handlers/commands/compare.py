import asyncio
from pathlib import Path
from typing import Annotated

from pydantic import Field

from bench import comparison, store
from bench.answers.store import scores_of
from bench.files.imports import read_runs
from bench.summary import wants_files
from core.results import Result
from handlers.access import Access
from handlers.call import Call
from handlers.commands.runs import ImportArgs, import_runs
from handlers.declaration import Form, command
from handlers.load_options import Context


class CompareArgs(ImportArgs):
    runs: Annotated[list[str], Form.POSITIONAL] = Field(
        [], max_length=500, description="Runs, or backends for their newest; in the CLI, files too"
    )
    context: Context | None = Field(None, description="The prompt length to compare them at")


@command(
    "compare",
    uses=lambda s: (s.access,),
    runs_unasked=True,
    examples=["compare l4 v5e", "compare k3m9x2ab p7qq2zzc --context 4k"],
)
async def compare(args: CompareArgs, call: Call, access: Access) -> Result:
    """Set benchmark runs side by side: what differs, speed, cost and eval scores."""
    paths = [word for word in args.runs if call.origin.door == "cli" and _looks_like_path(word)]
    attached = [path.name for path in args.file]
    names = [word for word in args.runs if word not in (*paths, *attached)]
    files = [*map(Path, paths), *args.file]
    chosen = await call.read(lambda session: [store.find(session, name) for name in names])
    if (
        files
        and call.origin.door == "slack"
        and not await access.has_role(call.origin.actor, on_call=False)
    ):
        # Stored runs decide what `recommend` says, so a member's are only compared.
        chosen += map(store.with_id, await asyncio.to_thread(read_runs, files, args.usd_per_hour))
    elif files:
        chosen += await import_runs(call, files, args.usd_per_hour)
    scores = await call.read(lambda s: {run.run: scores_of(s, run.backend) for run in chosen})
    result = comparison.compare(list({r.run: r for r in chosen}.values()), args.context, scores)
    if wants_files(call.origin):
        await asyncio.to_thread(result.draw)
    return result


def _looks_like_path(word: str) -> bool:
    return "/" in word or word.lower().endswith((".json", ".jsonl", ".csv", ".txt", ".xlsx"))
