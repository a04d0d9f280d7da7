"""SQLite or PostgreSQL, used from async code through short synchronous transactions."""

import asyncio
import time
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

from platformdirs import user_data_path
from sqlalchemy import URL, Connection, Engine, create_engine, event, func, make_url, select, text
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import ArgumentError, DisconnectionError, InterfaceError, OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeout
from sqlalchemy.orm import Session

from core.columns import Base
from core.errors import BadSettings
from core.settings import Settings
from core.units import now

T = TypeVar("T")

# Connections per process. The bot holds both pools; the function and the CLI only the first.
POOL_SIZE = 5
WORKFLOW_POOL_SIZE = 5
TRUSTED_IDLE_SECONDS = 0.25
OUTAGES = (OperationalError, InterfaceError, PoolTimeout)
_LOCK = text("SELECT pg_advisory_xact_lock(CAST(:key AS bigint))")


def database_url(settings: Settings) -> URL:
    given = settings.env.database_url
    default = f"sqlite:///{user_data_path('gemma-ops') / 'state.db'}"
    try:
        url = make_url(given.get_secret_value() if given else default)
    except (ArgumentError, ValueError):
        raise BadSettings("Bad setting DATABASE_URL: it is not a SQLAlchemy URL.") from None
    if url.get_backend_name() in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() != "sqlite" or url.database in (None, "", ":memory:"):
        raise BadSettings("Bad setting DATABASE_URL: use PostgreSQL or a SQLite file.")
    if settings.env.k_service:
        raise BadSettings("Set DATABASE_URL to PostgreSQL: Cloud Run's disk does not last.")
    return url.set(drivername="sqlite", database=str(Path(url.database).expanduser().absolute()))


class Database:
    """Rows returned from `read` and `write` are detached copies."""

    def __init__(self, url: URL) -> None:
        self.url = url
        is_sqlite = url.get_backend_name() == "sqlite"
        self.engine = _sqlite_engine(url) if is_sqlite else _postgres_engine(url)
        self._readers = ThreadPoolExecutor(POOL_SIZE, "database")
        # SQLite has one writer at a time, and a queue is fairer than its sleep-and-retry.
        self._writers = ThreadPoolExecutor(1, "database") if is_sqlite else self._readers
        self._writing = self.engine.execution_options(writing=True)
        # In PostgreSQL each statement sees its own snapshot anyway, so BEGIN only costs time.
        alone = {} if is_sqlite else {"isolation_level": "AUTOCOMMIT"}
        self._reading = self.engine.execution_options(**alone)

    async def read(self, work: Callable[[Session], T]) -> T:
        def run() -> T:
            with Session(self._reading, autoflush=False) as session:
                return work(session)

        return await asyncio.get_running_loop().run_in_executor(self._readers, run)

    async def write(self, work: Callable[[Session], T]) -> T:
        """Runs `work` as one transaction."""
        loop = asyncio.get_running_loop()

        def run() -> T:
            with Session(self._writing, expire_on_commit=False) as session:
                with session.begin():
                    result = work(session)
                for callback in session.info.get("after_commit", ()):
                    loop.call_soon_threadsafe(callback)
                return result

        return await loop.run_in_executor(self._writers, run)

    def close(self) -> None:
        self._writers.shutdown(cancel_futures=True)
        self._readers.shutdown(cancel_futures=True)
        self.engine.dispose()


def after_commit(session: Session, callback: Callable[[], object]) -> None:
    """Calls back on the event loop, if the transaction commits."""
    session.info.setdefault("after_commit", []).append(callback)


def lock(session: Session | Connection, name: str) -> None:
    """Makes transactions that lock the same name take turns. SQLite's writers always do."""
    if _is_postgres(session):
        session.execute(_LOCK, {"key": zlib.crc32(name.encode())})


def insert(session: Session, table: type[Base]) -> postgresql.Insert | sqlite.Insert:
    """An INSERT that has `on_conflict_do_nothing` and `on_conflict_do_update`."""
    return postgresql.insert(table) if _is_postgres(session) else sqlite.insert(table)


def database_time(session: Session) -> datetime:
    """One clock for processes on different machines."""
    if not _is_postgres(session):
        return now()
    moment: datetime = session.scalars(select(func.clock_timestamp())).one()
    return moment


def _is_postgres(session: Session | Connection) -> bool:
    bound = session.get_bind() if isinstance(session, Session) else session
    return bound.dialect.name == "postgresql"


def _postgres_engine(url: URL) -> Engine:
    engine = create_engine(
        url,
        pool_size=POOL_SIZE,
        max_overflow=0,
        pool_use_lifo=True,
        hide_parameters=True,
        connect_args={"connect_timeout": 5},
    )

    @event.listens_for(engine, "checkin")
    def note_use(_connection: Any, record: Any) -> None:
        record.info["used_at"] = time.monotonic()

    # As `pool_pre_ping`, but without its round trip on a connection that worked a moment ago.
    @event.listens_for(engine, "checkout")
    def ping_if_idle(connection: Any, record: Any, _proxy: Any) -> None:
        if time.monotonic() - record.info.get("used_at", time.monotonic()) > TRUSTED_IDLE_SECONDS:
            try:
                engine.dialect.do_ping(connection)
            except engine.dialect.loaded_dbapi.Error as error:
                raise DisconnectionError from error

    return engine


def _sqlite_engine(url: URL) -> Engine:
    engine = create_engine(url, hide_parameters=True, connect_args={"timeout": 30})

    @event.listens_for(engine, "connect")
    def configure(connection: Any, _record: Any) -> None:
        connection.isolation_level = None
        connection.execute("PRAGMA foreign_keys=ON")

    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        # A reader that becomes a writer fails at once if another wrote meanwhile.
        writing = connection.get_execution_options().get("writing")
        connection.exec_driver_sql("BEGIN IMMEDIATE" if writing else "BEGIN")

    return engine
