"""One run: start everything, work and inject, heal, wait for quiet, check."""

import asyncio
import os
import signal
import time
from contextlib import AsyncExitStack

from sandbox.pagerduty import ROUTING_KEY
from sandbox.server import Sandbox
from sandbox.slack import ON_CALL_GROUP
from tests.faults import callers, hours
from tests.faults.checks import CHECKS, Evidence
from tests.faults.injection import Injector, comes_true
from tests.faults.instances import Instances
from tests.faults.postgres import running_postgres
from tests.faults.reading import bot_messages, is_down, is_working
from tests.faults.source import copy_product
from tests.faults.team import Team
from tests.faults.witness import Witness
from tests.faults.workload import Workload
from tests.world import World

# The product's waits, shortened so that a backend's life takes about half a minute.
CONFIG = {
    "access": {"on_call": [ON_CALL_GROUP]},
    "timing": {
        "ack": "2s",
        "glance": "1500ms",
        "poll": "400ms",
        "dns": f"{callers.DNS_SECONDS}s",
        "sweep": "4s",
        "takeover": "6s",
        "patience": f"{hours.MARGIN.seconds}s",
        "google_timeout": "5s",
    },
    "alerts": {
        "quiet": "300ms",
        "card_pause": "1s",
        "follow_every": "1500ms",
        "probe_every": "5s",
        "probe_timeout": "3s",
        "model_timeout": "4s",
    },
    "ask": {"per_minute": 1000},
}
SLACK_ACK_SECONDS = 3.0
START_SECONDS, QUIET_SECONDS = 300, 4
LISTINGS = {
    "backends": "status",
    "operations": "operations",
    "incidents": "incidents --limit 1000",
    "events": "audit --limit 1000000",
}


async def run(seed, faults, without, settle_seconds, folder):
    """Gives the injector, the evidence, and the violations of each check."""
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
    source = folder / "source"
    copy_product(source, without)
    async with AsyncExitStack() as stack:
        postgres = await stack.enter_async_context(running_postgres())
        world = World(
            await stack.enter_async_context(Sandbox(boot_seconds=1)), postgres.url, folder
        )
        stack.push_async_callback(world.close)
        stack.callback(_save_transcript, world)
        _configure(world, source)
        instances = Instances(world, source)
        team = Team(world, instances)
        workload = Workload(world, team)
        witness = Witness(world, workload.record)
        injector = Injector(world, instances, postgres, workload)
        async with asyncio.TaskGroup() as group:
            lasting = [group.create_task(w) for w in (instances.keep_running(), witness.watch())]
            is_up = await comes_true(lambda: instances.are_complete, START_SECONDS)
            assert is_up, f"The product did not start: see the logs in {folder}"
            work = group.create_task(workload.run(seed))
            await callers.add_key(world, team)
            await comes_true(workload.is_under_way, START_SECONDS)
            await injector.inject(seed, faults)
            team.is_ending = True
            await work
            outcome = await _settle(world, instances, workload, witness, settle_seconds)
            for task in lasting:
                task.cancel()
    return injector, *outcome


def _configure(world, source):
    world.configure(**CONFIG)
    world.cloud.faults.run_idle_seconds = 20
    world.slack.ack_limit, world.slack.retry_delays = SLACK_ACK_SECONDS, [0, 5, 15]
    world.cloud.faults.log_reads_per_minute = None
    world.cloud.faults.gpus_per_region = 32  # So that a rollout always finds its spare server.
    world.environment["PAGERDUTY_ROUTING_KEY"] = ROUTING_KEY
    search_path = os.pathsep.join([str(source), os.environ["PYTHONPATH"]])
    world.environment |= {"PYTHONPATH": search_path, "PYTHONSAFEPATH": "1"}


async def _settle(world, instances, workload, witness, seconds):
    """A violation counts if it is still there when the product has had its time to recover."""
    await comes_true(lambda: instances.are_complete, START_SECONDS)
    deadline = time.monotonic() + seconds

    def under_way():
        busy = [m for m in bot_messages(world.slack) if is_working(m) or is_down(m) or m.streaming]
        leased = workload.record.brief_leases.intersection(world.cloud.running())
        calls = [call for call in world.slack.calls[-1:] if time.time() - call.at <= QUIET_SECONDS]
        return [*busy, *leased, *calls]

    while True:
        while under_way() and time.monotonic() < deadline:
            await asyncio.sleep(0.5)
        if is_last_look := time.monotonic() >= deadline:
            print(f"Not settled after {seconds} s. Under way: {under_way()!r:.2000}")
        evidence = await _gather(world, instances, workload, witness)
        violations = {check.__name__: list(check(evidence)) for check in CHECKS}
        if is_last_look or not any(violations.values()):
            return evidence, violations
        await asyncio.sleep(QUIET_SECONDS)  # Looking takes CPU that the product may need.


async def _gather(world, instances, workload, witness):
    answers = await asyncio.gather(*(world.cli(f"{line} --json") for line in LISTINGS.values()))
    assert not any(answer.code for answer in answers), answers
    return Evidence(
        slack=world.slack,
        cloud=world.cloud,
        pager=world.sandbox.pagerduty,
        project=world.environment["GOOGLE_CLOUD_PROJECT"],
        record=workload.record,
        witness=witness,
        killed_at=instances.killed_at,
        prompts=workload.model.prompts,
        logs="".join(log.read_text() for log in world.folder.glob("*.log")),
        last_answers=await callers.last_answers(world, workload.team),
        gateway=answers[0].json["gateway"],
        **{key: answer.json[key] for key, answer in zip(LISTINGS, answers, strict=True)},
    )


def _save_transcript(world):
    messages = [f"{m.ts} under {m.thread_ts} {m!r}" for m in world.slack.messages()]
    calls = [
        f"{call.at:.6f} {call.method} {call.outcome} {call.arguments.get('channel')}"
        for call in world.slack.calls
    ]
    cloud = [f"{c.method} {c.status} dropped={c.dropped} {c.path}" for c in world.cloud.calls]
    (world.folder / "slack.txt").write_text("\n".join(sorted([*messages, *calls])))
    (world.folder / "pager.txt").write_text("\n".join(map(str, world.sandbox.pagerduty.events)))
    (world.folder / "google.txt").write_text("\n".join(cloud))
