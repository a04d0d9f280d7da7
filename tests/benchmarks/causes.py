"""Score the rules on failures sampled by symptom: `python -m tests.benchmarks.causes [FILE ...]`.

Of the logs that have a cause, `unknown` counts as a miss. Only a set's first score estimates
anything. No rule has been fitted to the default set; once one is, collect a new set.
"""

import argparse
import asyncio
import sys
from pathlib import Path

from alerts.advice.cases import read_cases
from alerts.advice.evaluation import evaluate
from diagnosis import UNKNOWN, Catalogue
from diagnosis.logfiles import split_log

UNSEEN = sorted(Path(__file__).parent.parent.glob("cases/held-out/*.jsonl"))
LEAST_RIGHT, MOST_WRONG, LEAST_FIXED = 0.85, 0.05, 0.65


def meets_the_targets(path: Path) -> bool:
    catalogue = Catalogue.built_in()
    cases = read_cases(path, catalogue)
    caused = [case for case in cases if case.cause != UNKNOWN]
    harmless = [case for case in cases if case.cause == UNKNOWN and not case.fatal]
    scores = asyncio.run(evaluate(cases, catalogue, None))
    right = asyncio.run(evaluate(caused, catalogue, None)).rules.right
    alarms = sum(catalogue.diagnose(split_log(c.log), is_whole=True).severe for c in harmless)
    wrong, fixed = scores.rules.wrong, scores.steps["rules"]
    deaths, mistakes = scores.deaths_severe, scores.callers_mistakes_not_severe
    figures = [
        (f"right: {share(right, len(caused))}", right >= LEAST_RIGHT * len(caused)),
        (f"wrong: {share(wrong, len(cases))}", wrong <= MOST_WRONG * len(cases)),
        (f"fix in the steps: {fixed}", fixed.passed >= LEAST_FIXED * fixed.of),
        (f"deaths severe: {deaths}", not deaths.failed_cases),
        (f"callers' mistakes not severe: {mistakes}", not mistakes.failed_cases),
        (f"harmless logs not severe: {share(len(harmless) - alarms, len(harmless))}", not alarms),
    ]
    print(f"{path.name}: {len(cases)} cases")
    for figure, is_met in figures:
        print(f"  {figure}{'' if is_met else '  MISSED'}")
    return all(is_met for _, is_met in figures)


def share(part: int, whole: int) -> str:
    return f"{part} of {whole} ({part / whole:.0%})" if whole else "-"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", type=Path, default=UNSEEN)
    outcomes = [meets_the_targets(path) for path in parser.parse_args().cases]
    return 0 if outcomes and all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
