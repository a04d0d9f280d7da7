"""Files that people wrote or will open: text in any encoding, TOML, CSV and Markdown."""

import csv
import io
import re
import tomllib
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from core.errors import BadSettings, UsageError

# What editors, shells and spreadsheets save. Among all code pages, a short file is often misjudged.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")

LARGEST_TOML_MB = 1
DEEPEST_KEY = 16
_KEY_PART = r"""[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+'"""
_DEEP_KEY = re.compile(rf"(?:\.[ \t]*+(?:{_KEY_PART})[ \t]*+){{{DEEPEST_KEY}}}")


def encoding_of(data: bytes) -> str:
    """For a stream, give its start. What looks binary, as colour codes do, counts as UTF-8."""
    import chardet

    # A crash or a rotation leaves runs of zero bytes in a log, which are no sign of UTF-16.
    sample = data.replace(bytes(8), b"")
    found = chardet.detect(sample, include_encodings=_ENCODINGS, max_bytes=len(sample) + 1)
    return found["encoding"] or "utf-8-sig"


def decode(data: bytes) -> str:
    return data.decode(encoding_of(data), errors="replace")


def read_limited(path: Path, most_mb: int, name: str | None = None) -> bytes:
    """A user's file, of which no more than the limit is read. Errors call it `name`."""
    try:
        with path.open("rb") as stream:
            data = stream.read((most_mb << 20) + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {name or path}: {error.strerror}.") from None
    if len(data) > most_mb << 20:
        raise UsageError(f"Cannot read {name or path}: it is over {most_mb} MB.")
    return data


def read_toml(path: Path, kind: str) -> dict[str, Any]:
    """Refuses quickly what would stall the parser. Errors call it "the `kind` file"."""
    file = f"{kind} file {path}"
    try:
        data = read_limited(path, LARGEST_TOML_MB, f"the {file}")
    except UsageError as problem:
        raise BadSettings(problem.message) from None
    # Web pages and chat put no-break spaces into what is copied from them.
    text = decode(data).replace("\xa0", " ")
    # Before parsing, which takes the square of a key's depth.
    if _DEEP_KEY.search(text):
        raise BadSettings(f"The {file} has a key of over {DEEPEST_KEY} levels.")
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise BadSettings(f"The {file} is nested too deeply.") from None
    except ValueError as error:
        advice = _lookalike(text, str(error))
        raise BadSettings(f"The {file} is not valid TOML: {error}.{advice}") from None


def _lookalike(text: str, complaint: str) -> str:
    """Names a curly quote or the like at the place of a fault, where it is hard to see."""
    place = re.search(r"line (\d+), column (\d+)", complaint)
    found = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1] if place else ""
    if found.isascii():
        return ""
    return f" Retype the {unicodedata.name(found, 'character').lower()} there in plain ASCII."


def to_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    """CSV in which no text can be taken for a formula."""
    out = io.StringIO()
    writer = csv.writer(out)
    writer.writerow(header)
    writer.writerows([_inert(cell) for cell in row] for row in rows)
    return out.getvalue().encode()


def _inert(cell: object) -> object:
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [
        header,
        ["---"] * len(header),
        *([markdown_text(entry) for entry in row] for row in rows),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def markdown_text(words: str) -> str:
    """Others' words must not become links, HTML or table columns."""
    return re.sub(r"[\\`*_\[\]<>|&~]", r"\\\g<0>", " ".join(words.split()))
