import pytest

from alerts.advice.proposals import ProposalCheck, fitted
from handlers.proposals import read_command
from tests.alerts.entries import OUT_OF_MEMORY, QUICK, entry_of, push

pytestmark = QUICK
GO_BACK = "Go back to the previous settings"
NO_WORKSPACE = "RuntimeError: Buffer overflow when allocating memory for the workspace"
NO_ROOM = "KV cache is needed, which is larger. The estimated maximum model length is 9008."


@pytest.mark.slow
async def test_a_failure_just_after_an_update_offers_the_way_back(world):
    async def fixes(log):
        found = await world.json(f"diagnose --rules-only --backend l4 {log}")
        return [fix["label"] for fix in found["fixes"]], " ".join(found["steps"])

    async def proposed(line):
        backend = await world.services.fleet.find("l4")
        return ProposalCheck(read_command, backend, world.settings()).button(line)

    await world.deploy("l4")
    before = world.cloud.engine("l4").arguments
    labels, steps = await fixes(NO_ROOM)
    assert GO_BACK not in labels
    assert "longer than 9,008 tokens" in steps

    assert "update l4 --env NAME=VALUE" in (await fixes(NO_WORKSPACE))[1]

    await world.json("update l4 --max-num-seqs 4 --in-place")
    # A model may offer the way back. Of a note's command, the button keeps what its label says.
    assert (await proposed("rollback l4")).label == "Go back: max-num-seqs 4 → 64"
    backend = await world.services.fleet.find("l4")
    noted = read_command("rollback l4 --force --in-place")
    assert fitted(noted, backend, world.settings()).arguments == {"backend": backend.ref}
    assert GO_BACK not in (await fixes("compute.instances.preempted"))[0]
    world.cloud.crash("l4", stays_down=True)
    await push(world, entry_of(world, "l4", OUT_OF_MEMORY))
    reply = await world.slack.wait_for_message("From the rules", button=GO_BACK)
    assert reply.buttons[0] == GO_BACK

    await world.operator.clicks(reply, GO_BACK)
    await world.slack.wait_for_message("Fixed with rollback")
    assert world.cloud.engine("l4").arguments == before
    assert GO_BACK not in (await fixes(NO_ROOM))[0]
    assert await proposed("rollback l4") is None
