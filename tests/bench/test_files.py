import csv
import io
import json
import re

import pytest

from bench.files.imports import read_runs
from bench.files.report import markdown
from bench.files.spreadsheet import write_csv
from bench.runs import priced
from bench.verdict import judge
from core.errors import UsageError
from tests.bench.published import V5E, cell_of, v5e, vllm_result

FORMULA = '=HYPERLINK("http://x.invalid","Modèle")'


@pytest.fixture
def run():
    run = v5e(model=FORMULA, simulated=True)
    vars(run.cells[3]).update(failed=3, errors={"HTTP 503": 2, "timed out": 1}, first_error="-1; a")
    vars(run.cells[4]).update(client_limited=True, crashed=True, length_fixed=False)
    run.cells[5] = priced(run.cells[5].model_copy(update={"instances": 2}), 0.6)
    return run


def rows_of(run):
    return list(csv.reader(io.StringIO(write_csv(run).decode("utf-8-sig"))))


def saved(rows, delimiter=",", number=str, encoding="utf-8", above=""):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(
        [number(entry) if re.fullmatch(r"[\d.]+", entry) else entry for entry in row]
        for row in rows
    )
    return (above + text.getvalue()).encode(encoding)


def grouped(entry, thousands, decimal):
    return f"{float(entry):,}".removesuffix(".0").translate({44: thousands, 46: decimal})


def read(tmp_path, content, name="run.csv", **options):
    (tmp_path / name).write_bytes(content)
    return read_runs([tmp_path / name], **options)


SPREADSHEETS = {
    "untouched": saved,
    "German Excel": lambda rows: saved(rows, ";", lambda n: grouped(n, ".", ","), "cp1252"),
    "French Excel": lambda rows: saved(rows, ";", lambda n: grouped(n, "\u202f", ","), "utf-8-sig"),
    "thousands": lambda rows: saved(rows, number=lambda n: grouped(n, ",", ".")),
    "Unicode text": lambda rows: saved(rows, "\t", encoding="utf-16"),
    "optional decimals": lambda rows: saved(rows, number=lambda n: f"{float(n):,.4f}".rstrip("0")),
    "scientific": lambda rows: saved(rows, number=lambda n: f"{float(n):.9E}"),
    "titled": lambda rows: saved([*rows, [""] * 5, []], ";", above="sep=;\r\nOur sweep;;\r\n\r\n"),
    "sorted, columns moved": lambda rows: saved([r[::-1] for r in [rows[0], *rows[:0:-1]]]),
    "headings retyped": lambda rows: saved(
        [[h.replace("_", " ").title() for h in rows[0]], *rows[1:]]
    ),
}


@pytest.mark.parametrize("save", SPREADSHEETS.values(), ids=SPREADSHEETS)
def test_our_csv_is_read_back_after_a_spreadsheet_saved_it(tmp_path, run, save):
    (back,) = read(tmp_path, save(rows_of(run)))

    assert (back.model, back.simulated, back.usd_per_hour) == (FORMULA, True, 0.6)
    for before, after in zip(run.cells, back.cells, strict=True):
        assert after.errors == before.errors
        figures = before.model_dump(exclude={"errors"})
        assert after.model_dump(exclude={"errors"}) == pytest.approx(figures, abs=1e-4)


def test_a_csv_without_the_later_columns_opens_whole(tmp_path):
    later = {"length_fixed", "crashed", "instances", "request_rate", "max_instances", "proxied"}
    rows = rows_of(run := v5e())
    first = [[e for name, e in zip(rows[0], row, strict=True) if name not in later] for row in rows]
    (back,) = read(tmp_path, saved(first))
    assert [row[1:] for row in rows_of(back)] == [row[1:] for row in rows_of(run)]


def test_a_servers_words_become_no_formula_link_or_column(run):
    assert not [entry for row in rows_of(run) for entry in row if entry.startswith(("=", "-"))]
    run.model = "[click](http://x.invalid) | <img>\n# Hi"
    report = markdown(run, judge(run))
    assert r"| model | \[click\](http://x.invalid) \| \<img\> # Hi |" in report
    assert "simulated" in report.splitlines()[0]
    assert "| 128 | 16 | 32 | 0 | 100% | – | – | 1,077 | – | $0.155 |" in report


HEADER = "backend;model;output_tokens;context;concurrency;completed;failed;output_throughput\n"
RESULT = json.dumps(vllm_result(*V5E[0]))


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (
            HEADER + "a;m;128;128;1;8;0;1,877",
            "line 2: output_throughput is '1,877', which could be",
        ),
        (HEADER + "a;m;128;128;1;8;0;07. Jul", "line 2: output_throughput is '07. Jul'"),
        (HEADER + "a;m;128;128;1;8;0;-5", "not a number from zero up"),
        (HEADER + "a;m;128;128;0;8;0;5", "line 2, concurrency"),
        (HEADER + "a;m;128;128;1;;0;5", "line 2: completed is empty"),
        (HEADER + "a;m;128;128;1;8;0;5\n" * 2, "line 3: this context and concurrency are there"),
        (HEADER + "a;m;128;128;1;8;0;5;5", "more entries than the header"),
        (HEADER, "no rows"),
        ("context,concurrency\n1,1", "no column named backend"),
        ("", "neither"),
        ("PK\x03\x04", "save the sheet as CSV"),
        ('{"model_id": "m"', "not valid JSON"),
        ('{"model_id": "m"}', "num_prompts: Field required"),
        ("[]", "holds no result"),
        (RESULT + '\n{"model_id": "m"}', "number 2 in it is not a usable"),
        ("[" * 100_000, "nested too deeply"),
        ('{"completed": ' + "9" * 5000 + "}", "too large"),
        (RESULT * 1001, "over 1,000 results"),
        (HEADER + "a;m;128;128;1;8;0;5\n" * 1001, "over 1,000 rows"),
    ],
    ids=range(19),
)
def test_a_file_that_cannot_be_read_for_sure_is_refused_with_the_place(
    tmp_path, content, complaint
):
    with pytest.raises(UsageError, match=r"Cannot import .*run\.csv") as refusal:
        read(tmp_path, content.encode())
    assert complaint in refusal.value.message


@pytest.mark.parametrize(("megabytes", "complaint"), [(11, "10 MB at most"), (201, "over 200 MB")])
def test_a_file_that_is_too_large_is_refused_with_the_limit(tmp_path, megabytes, complaint):
    with (path := tmp_path / "run.csv").open("wb") as file:
        file.truncate(megabytes << 20)
    with pytest.raises(UsageError, match=complaint):
        read_runs([path])


def test_a_folder_of_vllm_results_becomes_one_run_with_the_published_costs(tmp_path):
    for number, row in enumerate(V5E):
        (tmp_path / f"{number}.json").write_text(json.dumps(vllm_result(*row)))
    (run,) = read_runs([tmp_path], usd_per_hour=0.60)

    assert (run.contexts, run.output_tokens) == ([128, 1024, 4096, 8192, 15000], 128)
    costs = [cell.usd_per_million_output_tokens for cell in run.at_context(128)]
    assert costs == pytest.approx([1.314, 0.385, 0.155, 0.089], abs=0.001)
    cell = cell_of(run, 4096, 16)
    assert (cell.p50_ttft_ms, cell.p99_ttft_ms, cell.p90_ttft_ms) == (365.8, 974, None)


def test_appended_vllm_results_are_split_by_model_pace_and_repeat(tmp_path):
    first, second = (vllm_result(*row) for row in V5E[:2])
    del second["failed"]
    results = [
        first,
        second | {"completed": 6, "total_input_tokens": 768, "total_output_tokens": 768},
    ]
    results += [first, first | {"model_id": "other"}, first | {"request_rate": 5}]
    runs = read(tmp_path, "\n".join(map(json.dumps, results)).encode(), "all.json")

    assert [len(run.cells) for run in runs] == [2, 1, 1, 1]
    assert runs[0].cells[1].failed == 2
    assert runs[3].method == "vllm bench serve (openai, 5 req/s)"


def test_a_vllm_result_in_which_everything_failed_is_explained(tmp_path):
    nothing = vllm_result(*V5E[0]) | {"completed": 0, "total_input_tokens": 0}
    with pytest.raises(UsageError, match="completed: Input should be greater than 0"):
        read(tmp_path, json.dumps(nothing).encode(), "failed.json")


@pytest.mark.parametrize("name", ["na", "none"])
def test_a_backend_that_is_named_like_a_blank_keeps_its_name(tmp_path, run, name):
    [imported] = read(tmp_path, write_csv(run.model_copy(update={"backend": name})))
    assert imported.backend == name
