"""Every command against every role, typed and as a button, generated from the declarations."""

from sqlalchemy import delete

from core.messages import Button, Buttons, Message
from core.outbox.tables import StoredButton
from handlers.declaration import Role, commands
from tests.world import eventually

RANKS = [Role.MEMBER, Role.OPERATOR, Role.ON_CALL]
REFUSALS = ("Only operators can", "Only on-call can", "own workspace")
# The roles that the design promises. A new command must be placed here on purpose.
FOR_MEMBERS = {
    *("menu", "form"),
    *("help", "config", "status", "operations", "check", "ask", "metrics", "endpoint", "plan"),
    *("quota", "models", "models copy", "cost", "runs", "compare", "recommend", "incidents"),
    *("converse", "digest"),
    "runbook",
    *("keys", "keys list"),
}


def test_members_can_only_look_and_only_on_call_decides():
    def having(role):
        return {name for name, command in commands().items() if command.role is role}

    assert having(Role.MEMBER) == FOR_MEMBERS
    assert having(Role.ON_CALL) == {"approve", "deny"}
    assert not any(commands()[name].changes for name in FOR_MEMBERS)


async def test_every_command_and_button_against_every_role(world):
    in_slack = [command for command in commands().values() if "slack" in command.doors]
    core = world.services.core
    # An unknown argument stops an allowed command right after the check of its role.
    buttons = [Button(command.name, command.name, {"probe": 1}) for command in in_slack]
    await core.outbox.send("all", Message("All", [Buttons(buttons)]), core.team_channel)
    card = await world.slack.wait_for_message("All")
    people = {world.outsider: -1, world.member: 0, world.operator: 1, world.on_call: 2}
    refusals = 0

    for command in in_slack:
        for person, rank in people.items():
            is_allowed = rank >= RANKS.index(command.role)
            attempts = [await person.clicks(card, command.name)]
            if not is_allowed and person is not world.outsider:
                attempts.append(await person.types(f"/gemma {command.name}"))
            for attempt in attempts:
                [reply] = await eventually(lambda attempt=attempt: attempt.responses)
                expected = ["no argument “probe”"] if is_allowed else REFUSALS
                assert any(words in reply.text for words in expected), (command.name, person.id)
                assert reply.only_for == person.id
                refusals += not is_allowed

    assert len(card.history) == 1
    events = (await world.json("audit --limit 10000"))["events"]
    assert sum(event["outcome"] == "refused" for event in events) == refusals
    assert (await world.json("operations"))["operations"] == []
    # Or the world would refuse these buttons at its end, for their unknown argument.
    await core.database.write(lambda session: session.execute(delete(StoredButton)))
