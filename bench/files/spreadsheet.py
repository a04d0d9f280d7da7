"""Our CSV: one row per cell, each with its run's settings, so that sorting loses nothing."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from itertools import islice
from math import inf
from typing import Any, get_args

from pydantic import ValidationError

from bench.runs import MOST_CELLS_IN_A_FILE, BenchRun, Cell, RunSetup, priced
from core.errors import UsageError
from core.files import to_csv

CELL_COLUMNS = [*Cell.model_fields, "success_rate"]
COLUMNS = ["run", *CELL_COLUMNS, *RunSetup.model_fields, "started_at"]
REQUIRED = ("backend", "model", "output_tokens", "context", "concurrency", "completed", "failed")
FIELDS = Cell.model_fields | RunSetup.model_fields
LARGEST_CSV_MB = 10
MOST_ROWS_ABOVE_HEADER = 100
WORKBOOK_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
YES = {"yes", "y", "true", "1", "wahr", "vrai", "verdadero"}
NO = {"no", "n", "false", "0", "falsch", "faux", "falso"}
TOTALS = re.compile(r"(grand )?(total|sum|average|mean)s?:?", re.IGNORECASE)
BLANKS = {"", "-", "–", "—", "n/a", "#n/a", "na", "null", "none", "nan"}
DECORATION = re.compile(r"^=|[\s'’\"$%]|USD|US(?=\$)")
# By decimal mark. India groups its digits in twos.
LOCALES = {"en_US": ".", "en_IN": ".", "de_DE": ","}


def _columns_of(kind: type) -> set[str]:
    return {name for name, f in FIELDS.items() if kind in (f.annotation, *get_args(f.annotation))}


WHOLE, DECIMAL, FLAGS = _columns_of(int) - {"errors"}, _columns_of(float), _columns_of(bool)


class Numbers:
    """Reads 1,024.5 or 1.024,5. The file's numbers that can be read only one way say which."""

    def __init__(self, samples: Iterable[tuple[str, bool]]) -> None:
        self._marks: set[str] = set()
        for text, whole in samples:
            if len(readings := _readings(text, whole)) == 1:
                self._marks.update(readings)

    def read(self, column: str, text: str, *, whole: bool) -> float:
        readings = _readings(text, whole)
        values = set(readings.values())
        if not values:
            kind = "a whole number" if whole else "a number"
            raise ValueError(f"{column} is {text[:40]!r}, which is not {kind} from zero up")
        if len(values) == 1:
            return values.pop()
        if len(self._marks) == 1:
            return readings[next(iter(self._marks))]
        raise ValueError(
            f"{column} is {text!r}, which could be {min(values):g} or {max(values):g};"
            " save the file without thousands separators and with one kind of decimal mark"
        )


def write_csv(run: BenchRun) -> bytes:
    settings = run.model_dump(mode="json", exclude={"cells"})
    rows = (settings | cell.model_dump() for cell in run.cells)
    return to_csv(COLUMNS, ([_entry(row[column]) for column in COLUMNS] for row in rows))


def read_csv(text: str) -> list[BenchRun]:
    if len(text) > LARGEST_CSV_MB << 20:
        raise UsageError(f"it is not JSON, and a CSV may have {LARGEST_CSV_MB} MB at most")
    rows = dict(islice(_rows(text), MOST_CELLS_IN_A_FILE + 1))
    if len(rows) > MOST_CELLS_IN_A_FILE:
        raise UsageError(f"it has over {MOST_CELLS_IN_A_FILE:,} rows; split it")
    numbers = Numbers(
        (row[column], column in WHOLE)
        for row in rows.values()
        for column in row.keys() & (WHOLE | DECIMAL)
    )
    runs: dict[tuple[str, str], BenchRun] = {}
    for line, row in rows.items():
        try:
            values = {name: _value(name, row[name], numbers) for name in row if name in FIELDS}
            if missing := [name for name in REQUIRED if name not in values]:
                raise ValueError(f"{missing[0]} is empty")
            cell, setup = Cell(**values), RunSetup(**values)
        except ValidationError as error:
            first = error.errors()[0]
            raise UsageError(f"line {line}, {first['loc'][0]}: {first['msg']}") from None
        except ValueError as error:
            raise UsageError(f"line {line}: {error}") from None
        started_at = _time(row.get("started_at", ""))
        run = runs.setdefault(
            (row.get("run", ""), setup.model_dump_json()),
            BenchRun(**setup.model_dump(), state="imported", started_at=started_at),
        )
        if _place(cell) in map(_place, run.cells):
            raise UsageError(f"line {line}: this context and concurrency are there twice")
        run.cells.append(priced(cell, run.usd_per_hour))
    if not runs:
        raise UsageError("it has a header but no rows")
    for run in runs.values():
        run.cells.sort(key=_place)
    return [BenchRun(**dict(run)) for run in runs.values()]  # Validated with its cells.


def _place(cell: Cell) -> tuple[int, float, int, int]:
    return cell.context, cell.level, cell.repeat, cell.concurrency


def _entry(value: object) -> str:
    match value:
        case None:
            return ""
        case bool():
            return "yes" if value else "no"  # Spreadsheets translate TRUE and FALSE.
        case float():
            return f"{value:.4f}"  # Never three decimals, which can be read as thousands.
        case dict():
            return "; ".join(f"{kind}: {count}" for kind, count in value.items())
    return str(value)


def _rows(text: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Rows by line number, without their blank entries. Titles and empty rows are passed over."""
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
        try:
            top = map(_names, islice(reader, MOST_ROWS_ABOVE_HEADER))
            header = next((h for h in top if {"context", "concurrency"} <= set(h)), [])
            if not header:
                continue
            if missing := [name for name in REQUIRED if name not in header]:
                raise UsageError(f"it has no column named {missing[0]}")
            if twice := [name for name in FIELDS if header.count(name) > 1]:
                raise UsageError(f"it has two columns named {twice[0]}")
            for entries in reader:
                row = {
                    name: entry.strip()
                    for name, entry in zip(header, entries, strict=False)
                    if not _is_blank(name, entry.strip())
                }
                if _names(entries) == header or not any(name in row for name in REQUIRED[:5]):
                    continue
                if TOTALS.fullmatch(entries[0].strip()) and "model" not in row:
                    continue
                if any(entry.strip() for entry in entries[len(header) :]):
                    raise UsageError(f"line {reader.line_num} has more entries than the header")
                yield reader.line_num, row
        except csv.Error as error:
            raise UsageError(f"line {reader.line_num}: {error}") from None
        return
    raise UsageError("it is neither a vllm bench serve result nor a CSV from gemma-ops")


def _is_blank(column: str, text: str) -> bool:
    """A backend may be named na or none."""
    return text.lower() in BLANKS and not (column == "backend" and text.isalpha())


def _names(entries: list[str]) -> list[str]:
    return [re.sub(r"[^a-z0-9]+", "_", entry.lower()).strip("_") for entry in entries]


def _value(column: str, text: str, numbers: Numbers) -> Any:
    if column in WHOLE or column in DECIMAL:
        return numbers.read(column, text, whole=column in WHOLE)
    if column in FLAGS:
        if text.lower() not in YES | NO:
            raise ValueError(f"{column} is {text[:40]!r}; write yes or no")
        return text.lower() in YES
    if column == "errors":
        counts = re.findall(r"(?<![^;:])([^;:]++): (\d+)", text)
        return {kind.strip(): int(count) for kind, count in counts}
    return re.sub(r"^'(?=\s*[-=+@])", "", text)


def _readings(text: str, whole: bool) -> dict[str, float]:
    """The value under each decimal mark that makes sense of the text."""
    from babel.numbers import parse_decimal

    bare, readings = DECORATION.sub("", text).removeprefix("+"), {}
    for locale, mark in LOCALES.items():
        with suppress(ValueError, ArithmeticError):
            number = parse_decimal(bare.removesuffix(mark), locale, strict=True)
            value = float(number) / (100 if "%" in text else 1)
            if 0 <= value < inf and (not whole or value.is_integer()):
                readings[mark] = value
    return readings


def _time(text: str) -> datetime | None:
    """A date that a spreadsheet has rewritten, such as 01/02/26, stays unknown: it is ambiguous."""
    with suppress(ValueError):
        moment = datetime.fromisoformat(text)
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    return None
