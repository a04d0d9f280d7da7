"""Forms, which come from the declarations, and the buttons that lead on from an error."""

import asyncio
import re
import shlex
from datetime import datetime, timedelta

from sqlalchemy import select

from core.outbox.tables import StoredButton
from handlers.declaration import commands
from handlers.guidance.form import Draft
from handlers.parsing import parse, validate
from tests.bot.screens import modal_with, opened_form, options
from tests.deploy.stories import all_free, approved, says, status
from tests.world import eventually

IN_SLACK = [each for each in commands().values() if each.listed and "slack" in each.doors]
LINES = [line for each in IN_SLACK for line in each.examples]


def test_every_example_means_the_same_when_it_is_put_through_a_form():
    for line in LINES:
        command, typed = parse(
            shlex.split(line), "cli" if "cli" in commands()[line.split()[0]].doors else "slack"
        )
        typed = {name: value for name, value in typed.items() if name != "yes"}
        if typed.keys() <= command.fields("slack").keys():
            draft = Draft.of(command.name, typed)
            assert draft.faults() == {}, line
            assert validate(command, draft.arguments(), "slack") == validate(
                command, typed, "slack"
            )


async def test_every_command_has_a_form_with_every_one_of_its_arguments(world):
    await world.deploy("l4")
    person = world.on_call

    for command in IN_SLACK:
        form = await opened_form(person, command.name)
        assert len(form.inputs) <= 9, f"{command.name} shows too much at first"
        if more := [label for label in form.buttons if label.startswith("More options")]:
            await person.taps(form, more[0])
        for name in command.fields("slack"):
            await modal_with(person, field=name)
        assert len(form.inputs) == len(command.fields("slack"))
        for name in {"backend", "on", "preset", "model", "size"} & command.fields("slack").keys():
            assert form.input(name)["element"]["type"] == "static_select", (command.name, name)

    refusal = await world.answer(await world.member.types("/gemma form deploy"), "Only operators")
    assert (refusal.buttons, world.member.modal) == (["What I can do"], None)
    listing = await opened_form(world.member, "")
    assert "status" in options(listing, "of") and "deploy" not in options(listing, "of")
    await world.member.submits({"of": "plan"})
    assert world.member.modal.title == "Plan"


async def test_the_deploy_form_shows_fit_and_price_and_deploys_only_what_it_showed(world):
    await world.deploy("l4")
    person = world.operator
    form = await opened_form(person, "deploy")
    spot = (await world.json("plan l4"))["usd_per_hour"]
    assert f"${spot:.2f}/h" in form.text and "l4-2" in form.text

    # Neither suits every preset.
    await person.chooses("lease", "2h")
    await person.chooses("replicas", "2")
    await modal_with(person, "2 h from its start")
    await eventually(lambda: f"${2 * spot:.2f}/h" in form.view["submit"]["text"])
    form.fill({"lease": "", "replicas": ""})
    await person.chooses("production", ["true"])
    full = (await world.json("plan l4 --production"))["usd_per_hour"]
    await modal_with(person, f"${full:.2f}/h")
    await person.chooses("preset", "l4")
    await person.chooses("model", "google/gemma-4-31B-it")
    await modal_with(person, "gemma-4-31B-it fits l4")
    assert all(size.startswith("g2-") for size in options(form, "size"))
    await person.chooses("size", "g2-standard-4")
    await modal_with(person, "does not fit l4")
    await person.submits()
    assert list(form.errors) in (["model"], ["size"])

    await person.chooses("model", "Other…")
    await eventually(lambda: form.input("model")["element"]["type"] == "plain_text_input")
    await modal_with(person, "gemma-4-E")
    await person.submits({"model": "no such!", "max_model_len": "lots", "name": "Bad Name"})
    assert form.errors.keys() == {"model", "max_model_len", "name"}
    await person.submits({"model": "e2b", "max_model_len": "", "name": "l4"})
    assert "exists already" in form.errors["name"]
    await person.submits({"name": "chat", "lease": "2h"})
    assert "“Production” has no lease" in form.errors["production"]

    # Typed without Enter, so the form has not shown the larger machine that it takes.
    await person.submits({"lease": "", "size": "", "model": "12b"})
    assert "had not been shown" in form.text and "g2-standard-24" in form.text
    world.clock.advance(minutes=61)
    await person.submits()
    assert "open for over 1 h" in form.text
    assert len((await world.json("status"))["backends"]) == 1

    await world.answer(await person.submits(), "chat is ready")
    chat = await status(world, "chat")
    assert (chat["model"], chat["protected"]) == ("google/gemma-4-12B-it", True)
    assert (chat["hardware"], person.modal) == ("g2-standard-24", None)


async def test_a_stale_form_changes_nothing_and_says_why(world):
    await world.deploy("l4")
    await opened_form(world.operator, "extend")
    await world.json("extend l4 1h")
    end = (await status(world, "l4"))["lease_ends_at"]

    await world.operator.submits({"by": "2h"})
    stale = await modal_with(world.operator, "l4 has changed since you saw this")
    assert (await status(world, "l4"))["lease_ends_at"] == end
    await world.operator.taps(stale, "Open the form")
    await modal_with(world.operator, field="by")
    sent = await world.operator.submits()
    await world.answer(sent, where=lambda m: re.search(r"l4 has (7 h|6 h 5\d min) left", m.text))
    later = (await status(world, "l4"))["lease_ends_at"]
    assert datetime.fromisoformat(later) - datetime.fromisoformat(end) == timedelta(hours=2)

    # Left blank, it would cancel whatever is running by the time that it is sent.
    assert not (await opened_form(world.operator, "cancel")).input("operation")["optional"]

    await opened_form(world.operator, "stop")
    await approved(world, "teardown l4", "Deleted l4")
    await all_free(world)
    await world.deploy("l4")
    await world.operator.submits()
    await modal_with(world.operator, "an earlier l4")
    assert (await status(world, "l4"))["state"] == "ready"


async def test_the_menu_the_choices_and_the_next_steps(world):
    await asyncio.gather(world.deploy("l4 --name chat"), world.deploy("l4 --name staging"))
    await world.json("stop chat")
    menu = await says(world, "", "What do you want")
    assert {"Status", "Deploy…", "chat", "staging"} <= set(menu.buttons)
    assert len(menu.text) < 200
    for_member = await world.answer(await world.member.types("/gemma"), "What do you want")
    assert "Deploy…" not in for_member.buttons

    which = await says(world, "endpoint", "Name the backend")
    assert which.buttons[:2] == ["chat", "staging"]
    await world.answer(await world.operator.clicks(which, "staging"), "staging.gemma")
    assert (await says(world, "endpoint stagin", "no backend")).buttons[0] == "staging"
    misspelt = await says(world, "endpoitn staging", "Did you mean")
    await world.answer(await world.operator.clicks(misspelt, "Endpoint"), "staging.gemma")

    secret = "hf_" + "a1B2" * 9
    mistakes = [
        *("zzzz", "deploy l5 --yes", "deploy l4 --leese 2h", "deploy l4 --lease soon", "ask"),
        *(
            "adopt",
            "cancel",
            "approve",
            "approve nothing",
            "update staging",
            "help nothing",
            'plan "l4',
        ),
        *(
            "check chat",
            "metrics chat",
            "runs",
            "eval chat --nothing",
            "compare",
            "recommend",
            "incidents",
        ),
        *(f"ask --on chat is {secret} right?", f"token {secret}", f"tokn {secret}", "tunnel"),
    ]
    dead_ends = [line for line in mistakes if not (await says(world, line)).buttons]
    assert dead_ends == []
    stored = select(StoredButton.arguments)
    kept = await world.services.core.database.read(lambda s: list(s.scalars(stored)))
    assert secret not in str(kept) and not any("yes" in arguments for arguments in kept)


async def test_an_app_that_has_not_been_reinstalled_keeps_working_and_doctor_says_so(world):
    world.slack.workspace.install_first_release()

    await world.operator.clicks(await says(world, "", "What do you want"), "Deploy…")
    await modal_with(world.operator, "fits l4")
    await world.answer(await world.operator.submits(), "l4 is ready")

    checks = {check["name"]: check for check in (await world.json("doctor"))["checks"]}
    for name, missing in (("Slack scopes", "files:read"), ("Slack Home", "no Home tab")):
        assert checks[name]["outcome"] == "warning"
        assert missing in checks[name]["detail"] and "reinstall" in checks[name]["fix"]
