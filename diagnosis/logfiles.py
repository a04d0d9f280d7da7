"""Reads a saved or pasted log, oldest line first: text, or Cloud Logging's JSON or CSV."""

import codecs
import csv
import gzip
import json
import re
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from io import BufferedIOBase
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path
from typing import Any

from core.errors import Problem
from core.files import encoding_of
from diagnosis.logtext import OVERLAP, entry_text, space_before, split_lines

_CHUNK = 1 << 19
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"%PDF-": "a PDF",
    b"\x89PNG": "an image",
    b"\xff\xd8\xff": "an image",
}

# When it was logged (empty if not known), and what it says.
Record = tuple[str, str]

_LARGEST_ENTRY = 1 << 21
_BATCH_CHARACTERS = 1 << 22
_LONGEST_HELD = 1 << 20
# What a copy from a terminal or a chat puts first: the command, a comment or a code fence.
_PREFACE = re.compile(r"(?:\s*+(?:```|//|[#$] )[^\r\n]*+){0,5}")
_JSON_START = re.compile(r'\s*(?:\{\s*"entries"\s*:\s*(?=\[))?(?:\[\s*)?(?=\{\s*")')
_BETWEEN_ENTRIES = re.compile(r"[\s,]*(?:\]\s*\}?\s*)?(?:\[\s*(?=\{))?")
_PAYLOADS = ("textPayload", "jsonPayload", "protoPayload", "httpRequest")
_CSV_HEADER = re.compile(
    r'(?i)(?<![^\r\n])(?:[\w.@"/ -]*+[,;\t])*?[ "]*+'
    r'(?:(?:text|json|proto)[ _-]?payload|http[ _-]?request)(?! +\w)[\w.@"/ ,;\t-]*+(?![^\r\n])'
)


def read_log(path: Path | str) -> Iterator[str]:
    """The lines of a log file. Reading raises a Problem if it is missing, empty or not text."""
    empty = True
    try:
        with Path(path).open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            for text in _log_texts(_decode(stream, path)):
                lines = split_lines(text)
                empty = empty and not lines
                yield from lines
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise Problem(f"{path} is a damaged or cut-off gzip file. Download it again.") from None
    except OSError as error:
        raise Problem(f"Cannot read {path}: {error.strerror}.") from None
    if empty:
        raise Problem(f"{path} is empty: it holds no log lines.")


def split_log(text: str) -> list[str]:
    """The lines of a pasted log, which may be in any form that a file may."""
    texts = _log_texts(iter([text.removeprefix("\ufeff")]))
    return [line for part in texts for line in split_lines(part)]


def _decode(stream: BufferedIOBase, path: Path | str) -> Iterator[str]:
    head = stream.read(_CHUNK)
    decoder = codecs.getincrementaldecoder(encoding_of(head))(errors="replace")
    text = decoder.decode(head)
    if kind := _binary_kind(head, text):
        raise Problem(f"{path} is {kind}, not a text log. Give the log as text, JSON or CSV.")
    if text.strip() == "[]":
        return
    rest = map(decoder.decode, iter(partial(stream.read, _CHUNK), b""))
    yield from chain([text], rest)


def _binary_kind(head: bytes, text: str) -> str | None:
    for signature, kind in _NOT_TEXT.items():
        if head.startswith(signature):
            return kind
    # A log truncated in place starts with a run of zero bytes, and is still a log.
    sample = text.lstrip("\0")[:8000]
    controls = sum(c < " " and c not in "\0\t\n\r\b\x1b" for c in sample)
    undecoded = sample.count("\ufffd") + sample.count("\0")
    return "binary data" if controls > len(sample) / 25 or undecoded > len(sample) / 2 else None


def _log_texts(chunks: Iterator[str]) -> Iterator[str]:
    """The text of a log, oldest first, whichever form its first chunk shows it to have."""
    head = next(chunks, "")
    preface = found[0] if (found := _PREFACE.match(head)) else ""
    if start := _JSON_START.match(head, len(preface)):
        return chain([preface], _oldest_first(_json_records(chain([head[start.end() :]], chunks))))
    top = "".join(head[:20_000].splitlines(keepends=True)[:5])
    if (header := _CSV_HEADER.search(top)) and re.search("[,;\t]", header[0]):
        delimiter = max(",;\t", key=header[0].count)
        return _oldest_first(_csv_records(chain([head[header.start() :]], chunks), delimiter))
    return _whole_lines(chain([head], chunks))


def _json_records(chunks: Iterator[str]) -> Iterator[Record]:
    """Decode one entry at a time. What is not JSON, such as a cut-off end, is kept as text."""
    decode = json.JSONDecoder(strict=False).raw_decode
    text, position, more, when = "", 0, True, ""
    while more or position < len(text):
        if more and len(text) - position < _LARGEST_ENTRY:
            read = list(islice(chunks, 4))
            text, position, more = "".join([text[position:], *read]), 0, bool(read)
            continue
        entry = None
        if text.startswith("{", position):
            # A failure on a slice costs little; on the whole buffer it counts every line before it.
            for size in (4096, 65_536, _LARGEST_ENTRY):
                try:
                    entry, length = decode(text[position : position + size])
                    break
                except json.JSONDecodeError as error:
                    if error.pos < size - 16 and not error.msg.startswith("Unterminated"):
                        break
                except (RecursionError, ValueError):
                    break
        if entry is None:
            length = (text.find("\n", position) + 1 or len(text)) - position
            yield when, text[position : position + length]
        else:
            when = _time_of(entry) or when
            yield when, entry_text(entry)
        position += length
        if between := _BETWEEN_ENTRIES.match(text, position) if entry is not None else None:
            position = between.end()


def _csv_records(chunks: Iterator[str], delimiter: str) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), 4 * _LARGEST_ENTRY))
    lines = chain.from_iterable(
        re.findall(r"[^\r\n]*+[\r\n]++|.+", text) for text in _whole_lines(chunks)
    )
    rows = csv.reader(lines, delimiter=delimiter)
    known = {name.lower(): name for name in (*_PAYLOADS, "timestamp")}
    columns = []
    for number, name in enumerate(next(rows)):
        top, *path = name.strip().split(".")
        if field := known.get(re.sub("[ _-]", "", top.lower())):
            columns.append((number, [field, *path]))
    try:
        for row in rows:
            entry: dict[str, Any] = {"logName": ""}
            for number, path in columns:
                if number < len(row) and row[number]:
                    _put(entry, path, row[number])
            yield _time_of(entry), entry_text(entry)
    except csv.Error:
        # A quote that never closes: the rest is still worth reading as text.
        yield from (("", line) for line in lines)


def _put(entry: dict[str, Any], path: list[str], cell: str) -> None:
    """Undo the flattening of `jsonPayload.message` into a column's name."""
    value: object = cell
    if cell[0] in "{[" and path[0] != "textPayload" and path[-1] != "message":
        with suppress(ValueError, RecursionError):
            value = json.loads(cell)
    for key in path[:-1]:
        entry = entry.setdefault(key, {})
        if not isinstance(entry, dict):
            return
    entry[path[-1]] = value


def _time_of(entry: dict[str, Any]) -> str:
    """Without the Z, times in RFC 3339 sort as text, whatever their number of decimals."""
    when = entry.get("timestamp") or entry.get("time")
    return when.removesuffix("Z") if isinstance(when, str) and when[4:5] == "-" else ""


def _oldest_first(records: Iterator[Record]) -> Iterator[str]:
    batches = _batches(records)
    first = next(batches, [])
    times = [when for when, _ in first if when]
    if not times or times[0] <= times[-1]:
        yield from map(_in_order, chain([first], batches))
        return
    # Newest first: the file may not fit in memory, so it is turned round on disk.
    with tempfile.TemporaryFile() as spool:
        places = []
        for batch in chain([first], batches):
            data = _in_order(batch[::-1]).encode(errors="replace")
            places.append((spool.tell(), spool.write(data)))
        for start, size in reversed(places):
            spool.seek(start)
            yield spool.read(size).decode()


def _in_order(batch: list[Record]) -> str:
    ordered = sorted(batch, key=itemgetter(0)) if all(when for when, _ in batch) else batch
    return "\n".join(text for _, text in ordered)


def _batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    batch, size = [], 0
    for record in records:
        batch.append(record)
        size += len(record[1]) + 100
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


def _whole_lines(chunks: Iterable[str]) -> Iterator[str]:
    """Regroup a stream so that each text ends where a line does, unless the line is endless."""
    rest = ""
    for chunk in chunks:
        text = rest + chunk
        end = max(text.rfind("\n"), text.rfind("\r")) + 1
        if len(text) - end > _LONGEST_HELD:
            end = space_before(text, len(text))
            yield text[:end]
            rest = text[space_before(text, end - OVERLAP) :]
        else:
            yield text[:end]
            rest = text[end:]
    yield rest
