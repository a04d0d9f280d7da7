"""What is no incident, what a silent hang is, and how fixes end."""

import pytest

from alerts.advice.fixes import fixes_for
from alerts.incidents.store import HeldAlert
from core.origin import Address
from core.settings import load_settings
from deploy.backend import Backend
from deploy.contract import Resource
from deploy.planning.presets import preset
from diagnosis import Catalogue
from sandbox.demo.processes import free_ports
from sandbox.slack import OPERATOR
from tests.alerts.entries import (
    EVERYONE_ON_CALL,
    OUT_OF_MEMORY,
    OVERLOADED,
    QUICK,
    analyses_asked,
    cards,
    entry,
    entry_of,
    incidents,
    notification,
    push,
    thread_text,
    turns_of,
)
from tests.deploy.stories import take_turn
from tests.world import eventually

pytestmark = QUICK
CATALOGUE = Catalogue.built_in()


@pytest.mark.slow
async def test_errors_from_an_operation_a_stop_or_another_installation_open_nothing(world):
    await world.deploy("l4")
    world.cloud.faults.fail_boots("stall")
    restart = await world.answer(await world.operator.types("/gemma restart l4"), button="Cancel")
    late = entry_of(world, "l4", OUT_OF_MEMORY)
    await push(world, entry_of(world, "l4", OUT_OF_MEMORY))
    assert await incidents(world) == []
    await eventually(lambda: not world.cloud.faults.failing_boots)  # Until then, no harm is done.
    await world.operator.clicks(restart, "Cancel")
    await eventually(lambda: "Cancel" not in restart.buttons and "⏳" not in restart.text)
    await world.slack.wait_for_message("l4: Failed, and is down")  # As the cancelling left it.
    await world.json("stop l4")
    await world.slack.wait_for_message("Resolved · l4")

    await push(world, entry_of(world, "l4", OUT_OF_MEMORY))
    await push(world, entry(OUT_OF_MEMORY, labels={"gemma-ops-installation": "staging"}), late)
    assert [incident["state"] for incident in await incidents(world)] == ["resolved"]


@pytest.mark.slow
async def test_a_monitoring_alert_outlasts_an_operation_unless_it_closes_meanwhile(world):
    await world.deploy("l4")
    about_l4 = {"metadata": {"user_labels": entry_of(world, "l4", "")["labels"]}}
    world.cloud.faults.fail_boots("stall")
    update = await world.operator.types("/gemma update l4 --max-num-seqs 4")
    restart = await world.answer(update, button="Cancel")
    lasting = notification("open", "lasting", policy_name="Still slow", **about_l4)
    await push(world, lasting, lasting, notification("open", "brief", **about_l4))
    await push(world, notification("closed", "brief", **about_l4))
    await turns_of(world, "held-alerts", 1)
    assert await incidents(world) == []

    await eventually(lambda: not world.cloud.faults.failing_boots)  # Or the way back would stall.
    await world.operator.clicks(restart, "Cancel")
    card = await world.slack.wait_for_message("l4: Still slow")
    await world.slack.wait_for_message("From the rules")
    assert [(i["state"], i["count"]) for i in await incidents(world)] == [("open", 1)]

    await push(world, notification("closed", "lasting"))  # Which no longer names the backend.
    await eventually(lambda: "Cloud Monitoring closed its alert" in card.text)
    assert await world.services.core.database.read(lambda s: s.query(HeldAlert).all()) == []


@pytest.mark.config(alerts={"probe_every": "250ms", "probe_timeout": "1s"})
async def test_a_dead_external_backend_pages_until_it_leaves_the_config(bare_world):
    world = bare_world
    dead = {"kind": "external", "url": f"http://127.0.0.1:{free_ports(1)[0]}/v1"}
    world.configure(backends={"own": dead})
    await world.start_bot()
    card = await world.slack.wait_for_message("own: Not answering")

    await eventually(lambda: "Its log could not be read" in thread_text(card))
    assert "does not say why" not in thread_text(card)
    (incident,) = await incidents(world)
    unread = await world.json(f"logs --incident {incident['id']}")
    assert "could not be read" in unread["error"]["message"]

    del world.config["backends"]
    await world.restart_bot()
    await eventually(lambda: "own is no longer in the config" in card.text)


async def test_an_incidents_log_is_read_in_the_project_of_its_server(world):
    await world.deploy("l4")
    own = world.environment["GOOGLE_CLOUD_PROJECT"]
    world.environment["GOOGLE_CLOUD_PROJECT"] = "another-project"
    await world.restart_bot()
    await push(world, entry_of(world, "l4", OUT_OF_MEMORY))
    (incident,) = await incidents(world)
    await world.slack.wait_for_message(where=lambda m: f"?project={own}|" in str(m.blocks))
    logs = await world.json(f"logs --incident {incident['id']}")
    assert logs["url"].endswith(f"={own}")
    assert len(logs["lines"]) > 1, "Its boot is there, beside the line that raised the alert"


async def test_a_teardown_opens_nothing_however_late_its_errors_come(world):
    await world.deploy("l4")
    last_words = entry_of(world, "l4", OUT_OF_MEMORY)
    await world.operator.types("/gemma teardown l4")
    await world.on_call.clicks(await world.slack.wait_for_message(button="Approve"), "Approve")

    async def is_gone():
        return not (await world.json("status"))["backends"]

    await eventually(is_gone)
    await push(world, last_words)
    assert await incidents(world) == []


async def test_a_fix_that_fails_is_rolled_back_and_the_thread_says_so(world):
    await world.deploy("l4")
    before = world.cloud.engine("l4").arguments
    world.cloud.crash("l4", stays_down=True)
    await push(world, entry_of(world, "l4", OUT_OF_MEMORY))
    card = await world.slack.wait_for_message("Open", where=lambda m: "Set" in str(m.buttons))

    world.cloud.faults.fail_boots("cuda_oom")
    await world.operator.clicks(card, card.buttons[0])
    failure = await world.slack.wait_for_message("The update did not fix it")
    assert failure.thread_ts == card.ts
    assert "Rolled back: l4 serves with its former settings" in failure.text
    await eventually(lambda: "l4 answers again" in card.text)
    assert world.cloud.engine("l4").arguments == before


@pytest.mark.slow
@pytest.mark.config(alerts={"probe_timeout": "2s"})
async def test_a_click_on_resize_gives_the_vm_more_memory_and_resolves_the_incident(world):
    await world.deploy("l4")
    world.cloud.crash("l4", "freeze")
    await push(world, entry_of(world, "l4", "Out of memory: Killed process 4242 (vllm)"))
    card = await world.slack.wait_for_message("Open", button="Resize to g2-standard-8")

    await world.operator.clicks(card, "Resize to g2-standard-8")
    await eventually(lambda: "Fixed with resize" in card.text)
    assert (await world.services.fleet.find("l4")).spec.hardware == "g2-standard-8"
    assert any("setMachineType" in str(call) for call in world.cloud.calls)


@pytest.mark.slow
async def test_a_failed_roll_back_leaves_the_incident_open_until_a_stop(world):
    await world.deploy("l4")
    world.cloud.crash("l4", stays_down=True)
    await push(world, entry_of(world, "l4", OUT_OF_MEMORY))
    card = await world.slack.wait_for_message("Open", where=lambda m: "Set" in str(m.buttons))

    world.cloud.faults.fail_boots("cuda_oom", times=100)
    await world.operator.clicks(card, card.buttons[0])
    failure = await world.slack.wait_for_message("The update did not fix it")
    assert failure.thread_ts == card.ts
    assert "Rolling back failed too" in failure.text
    assert [incident["state"] for incident in await incidents(world)] == ["open"]

    await world.operator.types("/gemma stop l4")
    await world.slack.wait_for_message(f"Stopped by <@{OPERATOR}>, after")


@pytest.mark.slow
async def test_moving_after_a_hardware_fault_waits_for_on_call(world):
    await world.deploy("l4")
    world.cloud.crash("l4", stays_down=True)
    await push(world, entry_of(world, "l4", "NVRM: Xid 79, GPU has fallen off the bus."))
    card = await world.slack.wait_for_message("Open", button="Move to another zone")

    await world.operator.clicks(card, "Move to another zone")
    await world.on_call.clicks(await world.slack.wait_for_message(button="Approve"), "Approve")
    await world.slack.wait_for_message("Fixed with move")


@pytest.mark.slow
@pytest.mark.config(alerts={"probe_every": "250ms", "probe_timeout": "1s"})
async def test_a_hung_engine_opens_an_incident_and_a_sleeping_gpu_is_never_probed(world):
    await world.deploy("cloudrun-l4 --name sleeper")
    await world.deploy("l4")
    world.configure(alerts={"wakes_per_day": 0})
    await world.restart_bot()
    world.cloud.scale_to_zero("sleeper")
    wakes = world.cloud.wakes("sleeper")

    world.cloud.crash("l4", "freeze")
    card = await world.slack.wait_for_message("l4: Not answering")
    assert "so it is hung, not busy" in card.text
    assert card.pings == EVERYONE_ON_CALL
    await eventually(lambda: "a hung engine does not recover" in thread_text(card))

    await world.operator.clicks(card, "Restart")
    await world.slack.wait_for_message("Fixed with restart")
    assert world.cloud.wakes("sleeper") == wakes


async def probe_once_more(world):
    """At a pace of a day, only a move of the clock makes a probe due.

    The look after an answered probe sees its token, and sends none.
    """
    world.clock.advance(days=1)
    for schedule in ("observer", "troubles"):
        await take_turn(world, schedule)


@pytest.mark.slow
@pytest.mark.config(timing={"sweep": "2d"}, alerts={"probe_every": "1d", "probe_timeout": "3s"})
async def test_only_two_unanswered_probes_in_a_row_open_an_incident(world):
    await world.deploy("l4 --keep")
    for fault in (None, None, "hang", "hang", None, "hang", "hang"):
        world.cloud.model.fault = fault
        await probe_once_more(world)
    assert await incidents(world) == []

    await probe_once_more(world)
    assert [incident["title"] for incident in await incidents(world)] == ["Not answering (hung)"]


@pytest.mark.config(alerts={"probe_every": "250ms", "probe_timeout": "1h"})
async def test_probes_do_not_wait_for_the_model_that_analyses_their_alert(world):
    await world.deploy("l4")
    world.cloud.model.fault = "hang"  # The model gets two minutes.
    dead = {"kind": "external", "url": f"http://127.0.0.1:{free_ports(1)[0]}/v1"}
    world.configure(backends={"own": dead})
    await world.restart_bot()
    await eventually(lambda: analyses_asked(world))
    [before] = await incidents(world)

    async def has_more_failures():
        return (await incidents(world))[0]["last_seen"] > before["last_seen"]

    await eventually(has_more_failures)
    world.cloud.model.fault = None


@pytest.mark.parametrize(
    ("options", "mentioned"), [("", set()), ("--production", EVERYONE_ON_CALL)]
)
async def test_overload_in_a_benchmark_is_noted_in_its_thread(world, options, mentioned):
    await world.deploy(f"l4 {options}")
    world.cloud.model.fault = "hang"
    bench = await world.answer(await world.operator.types("/gemma bench l4 --yes"), button="Cancel")

    await push(world, entry_of(world, "l4", OVERLOADED), entry_of(world, "l4", OVERLOADED))
    note = await world.slack.wait_for_message("overloaded by this benchmark")
    assert bench.replies == [note]
    assert note.pings == mentioned
    assert not cards(world)
    world.cloud.model.fault = None
    await world.operator.clicks(bench, "Cancel")


@pytest.mark.slow
async def test_a_server_that_keeps_failing_and_returning_stops_getting_new_cards(world):
    await world.deploy("l4")

    async def all_resolved():
        return {incident["state"] for incident in await incidents(world)} == {"resolved"}

    for _ in range(3):
        await push(world, entry_of(world, "l4", OUT_OF_MEMORY))
        await eventually(all_resolved)
    for _ in range(2):
        await push(world, entry_of(world, "l4", OUT_OF_MEMORY))
        await turns_of(world, "incident-recovery")
    assert [incident["count"] for incident in await incidents(world)] == [2, 1, 1, 1]
    await eventually(lambda: "Keeps failing and coming back" in cards(world)[-1].text)
    await eventually(lambda: EVERYONE_ON_CALL in [each.pings for each in cards(world)[-1].replies])


KV_CACHE = "ValueError: To serve at least one request with the model's max seq len (32768), "


@pytest.mark.parametrize(
    ("line", "labels"),
    [
        (
            f"{KV_CACHE}the estimated maximum model length is 9008.",
            ["Set max-model-len 32768 → 9008 and restart"],
        ),
        (f"{KV_CACHE}the estimated maximum model length is 99999.", []),
        (f"{KV_CACHE}the estimated maximum model length is 16.", []),
        (f"{KV_CACHE}the estimated maximum model length is {'9' * 400}.", []),
        (
            "ValueError: Free memory on device (19.2/22.03 GiB) on startup is less than desired "
            "GPU memory utilization (0.92, 20.27 GiB).",
            ["Set gpu-memory-utilization 0.92 → 0.86 and restart"],
        ),
        (
            "ValueError: total_hbm_used_gb=29.1GiB exceeds total_hbm_limit_cap_gb=28.1GiB by 1GiB.",
            [],
        ),
        ("Out of memory: Killed process 4242 (vllm)", ["Resize to g2-standard-8"]),
        ("OSError: [Errno 28] No space left on device", []),
    ],
)
def test_a_fix_is_offered_only_where_the_log_gives_a_sound_one(line, labels):
    spec = preset("l4", load_settings({})).model_copy(update={"gpu_memory_utilization": 0.92})
    backend = Backend.new(
        "x", "l4", spec, Resource(kind=spec.kind, name="x", location=""), "", Address()
    )
    backend.server.load("first", 0.44)
    finding = CATALOGUE.diagnose([line])
    assert [fix.label for fix in fixes_for(finding, backend)] == labels

    backend.server.load("", 0.44)  # Adopted, so its engine's settings are not ours to change.
    assert "update" not in [fix.command for fix in fixes_for(finding, backend)]
