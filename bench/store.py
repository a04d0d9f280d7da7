"""Stored runs. Every change is safe to make twice."""

from datetime import datetime
from hashlib import sha256

from sqlalchemy import delete, select
from sqlalchemy.orm import Mapped, Session, mapped_column

from bench.answers.store import PromptSet
from bench.runs import BenchRun, Cell, RunState
from core.columns import Base, Document
from core.database import insert
from core.errors import UsageError, suggestion
from core.units import now

MOST_SEARCHED = 200


class StoredRun(Base):
    """A measured run has the id of its operation. It outlives the backend."""

    __tablename__ = "runs"

    id: Mapped[str] = mapped_column(primary_key=True)
    backend_name: Mapped[str] = mapped_column(index=True)
    started_at: Mapped[datetime] = mapped_column(index=True)
    run: Mapped[BenchRun] = mapped_column(Document(BenchRun))


class RunPrompts(Base):
    """The team's prompts, kept only until the operation that sends them ends."""

    __tablename__ = "run_prompts"

    run_id: Mapped[str] = mapped_column(primary_key=True)
    prompts: Mapped[PromptSet] = mapped_column(Document(PromptSet))


def with_id(run: BenchRun) -> BenchRun:
    """An imported run is named after its contents, so importing it again adds nothing."""
    if run.run:
        return run
    digest = sha256(run.model_dump_json().encode()).hexdigest()
    return run.model_copy(update={"run": f"i{digest[:7]}"})


def add(session: Session, run: BenchRun) -> BenchRun:
    run = with_id(run)
    name = "".join(filter(str.isprintable, run.backend)).lower()[:100]
    row = {"id": run.run, "backend_name": name, "started_at": run.started_at or now(), "run": run}
    session.execute(insert(session, StoredRun).values(row).on_conflict_do_nothing())
    return session.get_one(StoredRun, run.run).run


def add_cell(session: Session, identity: str, position: int, cell: Cell) -> BenchRun:
    stored = session.get_one(StoredRun, identity, with_for_update=True)
    if len(stored.run.cells) == position and stored.run.state == "running":
        stored.run = stored.run.model_copy(update={"cells": [*stored.run.cells, cell]})
    return stored.run


def end(session: Session, identity: str, state: RunState) -> BenchRun:
    stored = session.get_one(StoredRun, identity, with_for_update=True)
    if stored.run.state == "running":
        stored.run = stored.run.model_copy(update={"state": state})
    return stored.run


def forget_prompts(session: Session, identity: str) -> None:
    session.execute(delete(RunPrompts).filter_by(run_id=identity))


def get(session: Session, identity: str) -> BenchRun | None:
    stored = session.get(StoredRun, identity)
    return stored.run if stored else None


def latest(
    session: Session, backend: str | None = None, limit: int = MOST_SEARCHED
) -> list[BenchRun]:
    query = select(StoredRun.run).order_by(StoredRun.started_at.desc()).limit(limit)
    if backend:
        query = query.where(StoredRun.backend_name == backend)
    return list(session.scalars(query))


def newest_cells(session: Session, backend: str) -> list[Cell]:
    return next((run.measured for run in latest(session, backend, 3) if run.measured), [])


def find(session: Session, word: str) -> BenchRun:
    """By id, or the newest run with figures of the backend with this name."""
    name = word.lower()
    if run := get(session, name) or next((r for r in latest(session, name) if r.measured), None):
        return run
    raise unknown(session, word)


def unknown(session: Session, word: str) -> UsageError:
    runs = [run for run in latest(session) if run.measured]
    names = dict.fromkeys([*(run.backend.lower() for run in runs), *(run.run for run in runs)])
    advice = suggestion(word, names) if runs else "Nothing has been measured yet: try bench."
    return UsageError(f"There is no run, or measured backend, named {word[:60]}. {advice}")
