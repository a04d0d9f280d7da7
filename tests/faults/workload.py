"""What people and servers do during a run: stories that go on side by side."""

import asyncio
import itertools
import random
import re
import time
from contextlib import suppress
from functools import partial

from sandbox.engine.controls import Defect
from sandbox.slack import OPS
from tests.alerts.entries import entry
from tests.faults import callers, hostile, hours, paging
from tests.faults.injection import comes_true
from tests.faults.reading import STORM, incident_of, is_down, outage_reports
from tests.faults.record import Preemption
from tests.faults.team import PATIENCE_SECONDS

PRESETS = {"vm": "l4", "tpu": "v5e", "run": "cloudrun"}
RESIZES = {"vm": "--size g2-standard-8", "tpu": "--size v5e-4", "run": "--max-instances 2"}
# Never preempted, so that only a rollout can be why their servers change.
ROLLED = {"l4 --on-demand --replicas 2": 2, "l4 --on-demand": 1, "cloudrun --min-instances 1": 1}
BAD_VERSIONS = {"max_num_seqs=3": Defect(answer=""), "max_num_seqs=5": Defect(breaks_tools=True)}
SMALL_SWEEP = "--concurrency 2 --context 128 --output-tokens 16 --requests 4"
BRIEF_LEASE_SECONDS = 30


class Workload:
    def __init__(self, world, team):
        self._world, self._slack, self.team = world, world.slack, team
        self.record = team.record
        self.model = hostile.HostileModel()
        world.cloud.model.spares = paging.is_spared
        world.cloud.model.answer, world.cloud.model.defects = self.model.answer, BAD_VERSIONS

    async def run(self, seed):
        """Until the team `is_ending`. Backends that are alive then are left for the checks."""
        stories = {
            **{kind: partial(self._life, kind) for kind in PRESETS},
            "second vm": partial(self._life, "vm"),
            "replicas": self._replicated_life,
            "rollouts": self._rolled_life,
            "schedules": partial(hours.scheduled_life, self._world, self.team),
            "gateway": partial(callers.protected_life, self._world, self.team),
            "outages": partial(paging.life_with_an_outage, self._world, self.team),
            "alerts": self._failure,
            "questions": self._question,
        }

        async def repeat(story, dice):
            while not self.team.is_ending:
                await story(random.Random(dice.random()))

        async with asyncio.TaskGroup() as group:
            for name, story in stories.items():
                group.create_task(repeat(story, random.Random(f"{seed} {name}")))

    def is_under_way(self):
        """A short run's faults would otherwise all be spent on the first deploys."""
        updated = (deed.subject for deed in self.record.commands if deed.action == "update")
        return any(name.startswith(paging.PROTECTED) for name in updated)

    def mentions(self):
        return [deed for deed in self.record.questions if deed.action == "mention"]

    def preempt(self, name):
        """Says whether it was a spot server that had its hardware."""
        before = self._world.cloud.resources()
        try:
            self._world.cloud.preempt(name)
        except LookupError:
            return False
        taken = next(resource for resource in before if resource.name == name)
        self.record.preemptions.append(Preemption(taken.backend, name, time.time()))
        return True

    async def _life(self, kind, dice):
        name = self.team.new_name(kind)
        deploy = f"deploy {PRESETS[kind]} --name {name}"
        if kind != "run" and dice.random() < 0.15:
            self.record.brief_leases.add(name)
            await self.team.command(f"{deploy} --lease {BRIEF_LEASE_SECONDS}s", name, dice)
            return
        # The preset for a VM is spot already.
        is_spot = kind == "vm" or (kind == "tpu" and dice.random() < 0.5)
        await self.team.command(deploy + " --spot" * is_spot, name, dice, cancels=0.2)
        steps = [
            [f"update {name} --max-model-len {dice.randrange(4, 16)}k"],
            [f"bench {name} {SMALL_SWEEP}"],
            [f"restart {name}"] if kind == "tpu" else [f"stop {name}", f"start {name}"],
            [f"resize {name} {RESIZES[kind]}"],
            ["crash"],
            *[[f"move {name}"]] * 2 * (kind != "run"),
            *[["preempt", f"move {name}"] if kind == "tpu" else ["preempt"]] * is_spot,
        ]
        for line in itertools.chain(*dice.sample(steps, dice.randint(2, 4))):
            if self.team.is_ending or not self.team.resources(name):
                return
            if line == "crash":
                await self._crash(name)
            elif line == "preempt":
                await self._outage(name)
            elif line.startswith(("move", "resize tpu")):
                await self.team.move(line, name, dice)
            else:
                await self.team.command(line, name, dice, cancels=0.15)
        await self.team.tear_down(name, dice)

    async def _replicated_life(self, dice):
        name = self.team.new_name("many")
        asked = self.record.replicas[name] = {2}
        deploy = f"deploy l4 --name {name} --replicas 2 --fallback on-demand"
        await self.team.command(deploy, name, dice, cancels=0.15)
        steps = [
            [f"update {name} --max-model-len {dice.randrange(4, 16)}k"],
            [f"restart {name}"],
            [f"stop {name}", f"start {name}"],
            ["grow", "shrink"],
            *([step] for step in ("move", "crash", "preempt", "delete")),
        ]
        for line in itertools.chain(*dice.sample(steps, dice.randint(3, 5))):
            if self.team.is_ending or not (servers := sorted(self.team.resources(name))):
                return
            if line == "grow":
                asked.add(3)
                await self.team.command(f"resize {name} --replicas 3", name, dice, cancels=0.25)
            elif line == "shrink":
                asked.add(1)
                question = f" from {name}?"
                await self.team.ask_on_call(
                    f"resize {name} --replicas 1", question, name, dice, 0.25
                )
            elif line == "move":
                await self.team.move(f"move {name}", name, dice)
            elif line == "crash":
                await self._crash(dice.choice(servers))
            elif line == "preempt":
                await self._outage(name)
            elif line == "delete":
                await self._delete_a_replica(name, dice)
            else:
                await self.team.command(line, name, dice, cancels=0.15)
        await self.team.tear_down(name, dice)

    async def _rolled_life(self, dice):
        name, words = self.team.new_name("roll"), dice.choice(list(ROLLED))
        if "l4" in words:
            self.record.replicas[name] = {ROLLED[words]}
        await self.team.command(f"deploy {words} --name {name}", name, dice)
        changes = [f"update {name} --max-num-seqs {seqs}" for seqs in (2, 3, 4, 5)]
        for line in [*dice.sample(changes, 3), f"rollback {name}"]:
            if self.team.is_ending or not self.team.resources(name):
                return
            await self.team.command(f"{line} --watch 3s", name, dice, cancels=0.2, within=20)
            await self._expect_one_version(line, name, ROLLED[words])
        await self.team.tear_down(name, dice)

    async def _expect_one_version(self, line, name, servers):
        """Looked at after each rollout, since the next would hide what this one left."""

        def running():
            engines = (self._world.cloud.server(each).engine for each in self.team.resources(name))
            return [engine and " ".join(engine.words) for engine in engines]

        def is_settled():
            return len(found := running()) == servers and len(set(found)) == 1

        # It may begin late, and one that never ends is another check's to report.
        while await comes_true(lambda: not self.team.is_busy_with(name), 5 * PATIENCE_SECONDS):
            if await comes_true(is_settled, PATIENCE_SECONDS):
                return
            if not self.team.is_busy_with(name):
                self.record.unsettled.append(f"After {line}, its servers ran {running()}")
                return

    async def _delete_a_replica(self, name, dice):
        """In the console, and only while another serves."""
        cloud = self._world.cloud
        up = sorted(r.name for r in cloud.resources() if (r.backend, r.engine) == (name, "serving"))
        if len(up) > 1:
            cloud.delete(dice.choice(up))
            await comes_true(
                lambda: len(self.team.resources(name)) >= len(up), PATIENCE_SECONDS / 3
            )

    async def _outage(self, name):
        """Nobody steps in, so that the bot must notice by itself, and bring a VM back."""
        since = time.time()

        def is_over():
            reports = outage_reports(self._slack, name, since)
            return reports and not any(map(is_down, reports))

        if any(self.preempt(resource) for resource in sorted(self.team.resources(name))):
            await comes_true(is_over, PATIENCE_SECONDS / 3)

    async def _crash(self, name):
        with suppress(LookupError):
            self._world.cloud.crash(name)
            await asyncio.sleep(3)

    async def _failure(self, dice):
        service = self.team.new_name("service")
        decisive, cause = dice.choice(list(hostile.FAILURES.items()))
        lines = hostile.failure_log(decisive)
        self.record.failures[service] = cause, len(lines)
        for line in lines:
            self._world.cloud.write_log(entry(line, service, labels={"gemma-ops-watch": "yes"}))
        await asyncio.sleep(dice.uniform(3, 6))
        cards = [m for m in self._slack.messages(OPS) if incident_of(m) and "Resolve" in m.buttons]
        for card in cards[:-2]:
            name = re.search(rf"{STORM}|\w+: ", card.text)[0].removesuffix(": ")
            if name.startswith(paging.DOOMED):
                continue  # It is the bot's to resolve.
            person = dice.choice((self._world.member, *[self._world.operator] * 3))
            label = dice.choice(("Acknowledge", "Resolve", "Resolve"))
            await self.team.click(person, card, label, name, dice)

    async def _question(self, dice):
        await asyncio.sleep(dice.uniform(1, 3))
        serving = [r.backend for r in self._world.cloud.resources() if r.engine == "serving"]
        if not serving:
            return
        mark = self.team.new_name(hostile.QUESTION)
        question = f"{mark} {hostile.PINGS}"
        if dice.random() < 0.7:
            line = f"ask --on {dice.choice(serving)} {question}"
            deed = await self.team.type(self._world.member, line, mark, dice)
        else:
            deed = await self.team.mention(mark, mark, dice)
        self.record.questions.append(deed)
