import csv
import gzip
import io
import json
import random
from pathlib import Path

import pytest

from core.errors import Problem
from diagnosis.logfiles import read_log, split_log
from diagnosis.logtext import entry_lines

LINES = ['INFO first, "quoted" é', "  indented; line", "ERROR last"]
TEXT = "\n".join(LINES)
SAMPLE = Path(__file__).parent.parent / "cases" / "sample.jsonl"


def entries(lines):
    return [
        {"insertId": str(n), "textPayload": line, "timestamp": f"2026-05-04T03:00:00.{n:09}Z"}
        for n, line in enumerate(lines)
    ]


def table(rows, delimiter=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0].keys(), delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def from_docker(entry):
    return {
        "jsonPayload.container.name": "/vllm",
        "jsonPayload.message": entry["textPayload"],
        "textPayload": "",
        "timestamp": entry["timestamp"],
    }


DOWNLOADS = {
    "array": lambda found: json.dumps(found, indent=2),
    "compact array": json.dumps,
    "api response": lambda found: json.dumps({"entries": found}),
    "json lines": lambda found: "\r\n".join(map(json.dumps, found)),
    "csv": table,
    "csv from docker": lambda found: table([from_docker(entry) for entry in found]),
    "csv from a spreadsheet": lambda found: "Last night\r\n\r\n" + table(found, ";"),
    "csv from a Mac": lambda found: table(found).replace("\r\n", "\r"),
    "csv with retyped headings": lambda found: table(found).replace("textPayload", "Text Payload"),
}


@pytest.fixture
def read(tmp_path):
    def read(data):
        path = tmp_path / "server.log"
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        return list(read_log(path))

    return read


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\n\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_however_a_log_was_saved_it_reads_the_same(read, newline, encoding, pack):
    assert read(pack(newline.join(LINES).encode(encoding))) == LINES


@pytest.mark.parametrize("escape", ["\x1b", "#033", r"\u001b", "^["])
def test_colour_codes_are_removed(escape):
    assert split_log(f"{escape}[1;36mCUDA{escape}[0;0m out") == ["CUDA out"]


@pytest.mark.parametrize("form", DOWNLOADS)
@pytest.mark.parametrize("order", [1, -1], ids=["oldest first", "newest first"])
def test_a_cloud_logging_download_gives_the_lines_of_the_plain_log(read, form, order):
    lines = [
        line
        for row in SAMPLE.read_text().splitlines()
        for line in split_log(json.loads(row)["log"])
    ]
    download = DOWNLOADS[form](entries(lines)[::order])
    assert read(download) == split_log(download) == lines
    assert read(download.encode("utf-16")) == lines


@pytest.mark.parametrize("form", ["array", "csv"])
def test_a_download_too_large_to_hold_is_still_turned_round(read, form):
    lines = [f"{number} {'x' * 5000}" for number in range(2000)]
    assert read(DOWNLOADS[form](entries(lines)[::-1])) == lines


@pytest.mark.parametrize("form", DOWNLOADS)
def test_a_traceback_in_one_entry_keeps_its_order(read, form):
    assert read(DOWNLOADS[form](entries([TEXT, "after"])[::-1])) == [*LINES, "after"]


def test_a_download_that_was_cut_off_loses_nothing_that_it_holds(read):
    lines = read(json.dumps(entries(LINES), indent=2)[:-30])
    assert lines[:2] == LINES[:2]
    assert "ERROR last" in "".join(lines)


def test_plain_lines_between_json_lines_are_kept(read):
    assert read('{"log": "one\\n", "stream": "stderr"}\nKilled\n{"msg": "two"}') == [
        "one",
        "Killed",
        "two",
    ]


@pytest.mark.parametrize("preface", ["```json", "// Last night", "$ gcloud logging read"])
@pytest.mark.parametrize("form", ["array", "json lines"])
def test_a_download_copied_with_a_line_above_it_is_still_a_download(read, preface, form):
    assert read(f"{preface}\n{DOWNLOADS[form](entries(LINES)[::-1])}") == [preface, *LINES]


def test_a_sentence_about_a_request_is_no_heading(read):
    lines = ["HTTP request failed, retrying", "CUDA out of memory"]
    assert read("\n".join(lines)) == lines


def test_text_that_only_starts_like_json_is_text(read):
    assert read('[rank0]: boom\n{"a": 1}') == ["[rank0]: boom", '{"a": 1}']


def test_every_phrase_of_an_endless_line_is_whole_in_some_piece(read):
    phrases = [f"<phrase number {number}>" for number in range(120_000)]
    pieces = read(" ".join(phrases))
    assert max(map(len, pieces)) <= 32_768
    assert {f"<{part.strip()}" for piece in pieces for part in piece.split("<")} >= set(phrases)


@pytest.mark.parametrize(
    ("entry", "lines"),
    [
        ({"textPayload": "a\r\n\x1b[31mb"}, ["a", "b"]),
        ({"jsonPayload": {"message": "a", "container": {"name": "/vllm"}}}, ["a"]),
        (
            {"jsonPayload": {"msg": "a", "stack_trace": "b\nc", "prompt": "d"}},
            ["a", "stack_trace: b", "c"],
        ),
        ({"jsonPayload": {"reason": "Evicted", "message": "low"}}, ["Evicted: low"]),
        ({"jsonPayload": {"auth": {"password": "x"}, "code": 7}}, ["password: x code: 7"]),
        (
            {"httpRequest": {"requestMethod": "POST", "status": 429}, "textPayload": "a"},
            ["POST 429", "a"],
        ),
        (
            {
                "protoPayload": {
                    "methodName": "compute.instances.preempted",
                    "resourceName": "zones/z/instances/chat",
                    "status": {"message": "Instance was preempted."},
                    "request": {"startup-script": "secret"},
                }
            },
            ["compute.instances.preempted zones/z/instances/chat Instance was preempted."],
        ),
        (
            {"protoPayload": {"methodName": "m", "metadata": {"terminateReason": "PREEMPTED"}}},
            ["m terminateReason: PREEMPTED"],
        ),
        ({"logName": "l", "textPayload": None, "protoPayload": 3, "httpRequest": []}, []),
    ],
)
def test_an_entry_becomes_the_lines_that_say_what_happened(entry, lines):
    assert entry_lines(entry) == lines


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "is empty"),
        (b" \r\n\n", "is empty"),
        (b"[]\n", "is empty"),
        (random.Random(1).randbytes(5000), "binary data"),
        (bytes(5000), "is empty"),
        (b"PK\x03\x04sheet", "zip archive"),
        (gzip.compress(TEXT.encode())[:-12], "cut-off gzip"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_log_is_refused_with_the_reason(read, data, reason):
    with pytest.raises(Problem, match=f"server.log .*{reason}"):
        read(data)


def test_a_missing_file_and_a_folder_are_refused_with_the_reason(tmp_path):
    with pytest.raises(Problem, match="No such file"):
        list(read_log(tmp_path / "absent.log"))
    with pytest.raises(Problem, match="Is a directory"):
        list(read_log(tmp_path))
