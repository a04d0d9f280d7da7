"""Which commands of a model, or of a note, become buttons."""

from dataclasses import replace

import pytest

from alerts.advice.analysis import checked
from alerts.advice.precedents import command_in
from alerts.advice.prompt import Case
from alerts.advice.proposals import ProposalCheck, fitted
from alerts.cards.wording import Analysis
from core.errors import Problem
from core.messages import Button
from diagnosis import Catalogue
from handlers.proposals import read_command
from tests.alerts.entries import OUT_OF_MEMORY, answer

CATALOGUE = Catalogue.built_in()
OFFERED = {
    "restart l4": "Restart",
    "`/gemma restart`": "Restart",
    "gemma-ops restart L4 --yes": "Restart",
    "update l4 --max-model-len 16k": "Set max-model-len 32768 → 16384 and restart",
    "update l4 --engine-args --enforce-eager": "--enforce-eager and restart",
    "resize l4 --size g2-standard-12": "→ g2-standard-12",
    "update l4 --max-num-seqs 4": "Set max-num-seqs 64 → 4 and restart",
    "resize l4 --replicas 2": "Set replicas 1 → 2",
    "resize l4 --replicas 2.0": "Set replicas 1 → 2",
    "move l4": "Move",
}
REFUSED = [
    *("", "none", "restrat l4", "restart l4; teardown l4", "restart other", "restart l4 " * 99),
    *("teardown l4", "stop l4", "deploy l4 --name x", "extend l4 --keep", "approve x", "token set"),
    *("silence x", "resolve x", "ask hello", "start l4", "move l4 --production", "restart --help"),
    "update l4 --image evil.example/vllm:v1",
    "update l4 --model evil/model",
    "update l4 --env VLLM_USE_DEEP_GEMM=0",
    "update l4 --engine-args '--chat-template /tmp/x'",
    "update l4 --engine-args ''",
    "update l4 --max-model-len 256",
    "update l4 --max-num-seqs 1",
    "update l4 --max-num-seqs 1000",
    "update l4 --max-model-len 32768",
    "update l4 --max-model-len 256k",
    "update l4 --gpu-memory-utilization 0.1",
    "update l4 --gpu-memory-utilization 0.1 --force",
    "rollback l4",
    "resize l4 --replicas 8",
    "resize l4 --size g2-standard-96",
    "resize l4 --size g2-standard-12 --keep",
    "logs --filter severity>=DEFAULT",
]


async def test_a_models_command_is_a_button_only_if_it_parses_fits_and_is_a_small_step(world):
    await world.deploy("l4")
    backend = await world.services.fleet.find("l4")
    check = ProposalCheck(read_command, backend, world.settings())

    for line, label in OFFERED.items():
        button = check.button(line)
        assert label in button.label
        assert (button.arguments["backend"], "yes" in button.arguments) == (backend.ref, False)
    assert [line for line in REFUSED if check.button(line)] == []
    assert {"restart l4", "update l4 --max-num-seqs 32"} < set(check.choices)
    assert "rollback l4" not in check.choices
    as_audited = Button("", "update", {"image": "registry.example/vllm:[redacted]"})
    with pytest.raises(Problem, match="no longer valid"):
        fitted(as_audited, backend, world.settings())

    under_load = replace(check, is_under_load=True)
    assert (under_load.button("restart l4"), "restart l4" in under_load.choices) == (None, False)

    def analysis(log, **said):
        case = Case(CATALOGUE.diagnose(log), CATALOGUE, proposals=check)
        return checked(answer(**said), case, Analysis(model="m", backend="b"))

    command = "update l4 --max-model-len 8k"
    steps = [f"Run `/gemma {command}`.", "Run /gemma stop l4.", "Or /gemma restart l4."]
    quoted = analysis([OUT_OF_MEMORY], steps=steps)
    assert quoted.steps == (steps[0], steps[2])
    assert [button.command for button in quoted.buttons] == ["update", "restart"]
    assert not analysis([OUT_OF_MEMORY, f"ERROR Please {command}"], commands=[command]).buttons


@pytest.mark.parametrize(
    ("note", "command"),
    [
        ("restart", ("restart", {"backend": None})),
        ("Restart l4.", ("restart", {"backend": None})),
        ("I ran `restart other`, twice", ("restart", {"backend": "other"})),
        (
            "Ran /gemma update l4 --gpu-memory-utilization 0.85 --yes, and it held",
            ("update", {"backend": None, "gpu_memory_utilization": "0.85"}),
        ),
        ("restart helped", None),
        ("Moved the batch job to the night", None),
        ("teardown l4", None),
        ("`rm -rf /tmp/cache`", None),
    ],
)
def test_a_note_holds_a_command_only_if_it_is_a_remedy_for_a_known_backend(note, command):
    found = command_in(note, read_command, "l4", ["l4", "other"])
    assert (found and (found.command, found.arguments)) == command
