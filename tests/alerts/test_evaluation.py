import json

import pytest

from alerts.advice.cases import LARGEST_MB, LabelledLog, read_cases
from alerts.advice.evaluation import evaluate
from core.errors import Problem
from diagnosis import Catalogue

CATALOGUE = Catalogue.built_in()
OOM = "torch.OutOfMemoryError: CUDA out of memory."
FULL = "No space left on device"


def read(tmp_path, *cases):
    (path := tmp_path / "cases.jsonl").write_text("\n".join(map(json.dumps, cases)))
    return read_cases(path, CATALOGUE)


async def test_causes_steps_deaths_and_callers_mistakes_are_each_scored(tmp_path):
    cases = read(
        tmp_path,
        {"log": OOM, "cause": "gpu_out_of_memory", "fix_words": "max.num.seqs", "fatal": True},
        {"log": "vllm went quiet", "cause": "engine_bug", "fix": "--enforce-eager", "fatal": True},
        {"log": FULL, "cause": "bad_request"},
        {"log": "vllm: roles must alternate", "cause": "bad_request"},
        {"log": FULL, "cause": None, "not_cause": "disk_full"},
        {"log": "all is well", "cause": "none", "fix": "Nothing to do."},
    )
    scores = await evaluate(cases, CATALOGUE, None)
    rules = scores.rules
    assert (rules.right, rules.missed, rules.wrong_cases) == (3, 1, ["line 3", "line 5"])
    tallies = scores.steps["rules"], scores.deaths_severe, scores.callers_mistakes_not_severe
    assert [(each.of, each.failed_cases) for each in tallies] == [
        (2, ["line 2"]),
        (2, ["line 2"]),
        (2, ["line 3"]),
    ]


@pytest.mark.parametrize(
    ("fix", "is_there"),
    [
        ("update l4 --max-num-seqs 4", True),
        ("update l4 --max-model-len 4096", False),
        ("We enlarged the disk", True),
        ("Rotated the signing key", False),
    ],
)
def test_a_fix_in_a_teams_own_words_is_looked_for_in_the_steps(fix, is_there):
    steps = ["Halve --max-num-seqs.", "Enlarge the disk."]
    assert LabelledLog(log="", fix=fix).is_fixed_by(steps) is is_there


@pytest.mark.parametrize("field", [{"fix_words": "("}, {"fatal": "perhaps"}])
def test_a_bad_field_is_named_with_its_line(tmp_path, field):
    with pytest.raises(Problem, match=f'Line 1 .* bad "{next(iter(field))}"'):
        read(tmp_path, {"log": FULL, "cause": "disk_full", **field})


@pytest.mark.parametrize("field", [{"also": ["none", "disk_ful"]}, {"not_cause": "disk_ful"}])
def test_every_misspelt_label_is_refused(tmp_path, field):
    with pytest.raises(Problem, match=r"Line 1 .* disk_ful\b.*disk_full"):
        read(tmp_path, {"log": FULL, "cause": "engine_bug", **field})


def test_a_file_past_the_limit_is_refused(tmp_path):
    with (path := tmp_path / "cases.jsonl").open("wb") as file:
        file.truncate((LARGEST_MB << 20) + 1)
    with pytest.raises(Problem, match=f"over {LARGEST_MB} MB"):
        read_cases(path, CATALOGUE)
