"""What every download into the cache needs: a lock, progress, and a failure in one sentence."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from textwrap import shorten
from typing import Any

from filelock import FileLock, Timeout

from sandbox import cache
from sandbox.cache import Model, ModelUnavailable


@contextmanager
def one_fetch_at_a_time() -> Iterator[None]:
    lock = FileLock(cache.cache_folder() / "fetch.lock")
    with explained(f"The cache folder {cache.cache_folder()} cannot be used"):
        cache.cache_folder().mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            print("Waiting for another download to finish", flush=True)
            lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextmanager
def explained(what_failed: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub, HTTP and conda libraries share no base class.
        raise ModelUnavailable(f"{what_failed} ({short_reason(error)}).") from error


def short_reason(error: BaseException) -> str:
    """The hub wraps a refusal in paragraphs of advice, so the first cause says more."""
    while True:
        if status := getattr(getattr(error, "response", None), "status_code", None):
            return f"HTTP {status}"
        if not error.__cause__:
            return shorten(str(error).strip() or type(error).__name__, 160, placeholder="…")
        error = error.__cause__


def download(model: Model, name: str, folder: Path) -> Path:
    # Plain HTTP stops at once on Ctrl-C and reports one count of bytes. Read on import.
    os.environ["HF_HUB_DISABLE_XET"] = "1"
    from huggingface_hub import hf_hub_download
    from tqdm import tqdm

    class Progress(tqdm):  # type: ignore[type-arg]
        def __init__(self, *, total: int | None, initial: int = 0, **_: Any) -> None:
            # tqdm only keeps the pace here: it calls display() at most once a second.
            super().__init__(total=total, initial=initial, mininterval=1, leave=False)

        def display(self, msg: str | None = None, pos: int | None = None) -> None:
            if msg is None and self.total and self.total > 10e6:
                done = f"{self.n / self.total:.0%} of {self.total / 1e9:.1f} GB"
                print(f"Downloading {model.name}: {done}", flush=True)

    return Path(hf_hub_download(model.repo, name, local_dir=folder, tqdm_class=Progress))
