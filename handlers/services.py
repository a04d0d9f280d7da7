"""The parts that handlers use."""

from functools import partial

from sqlalchemy.orm import Session

from alerts.advice.proposals import CommandReader
from alerts.incidents.store import all_open
from alerts.pipeline import Incidents
from bench.proof import RolloutProof
from bench.service import Benchmarks
from core.housekeeping import prune
from core.runtime import Core
from core.schedules import Schedule
from core.workflows.run import AnyWorkflow
from deploy.fleet import Fleet
from deploy.gateway.service import Gateways
from deploy.lifecycle.adoption import Adoption
from deploy.lifecycle.orphans import Discarding
from deploy.lifecycle.service import Lifecycle
from deploy.notices import open_keys
from deploy.observer import Observer
from deploy.rollout.workflow import roll
from deploy.upkeep.service import Upkeep
from handlers.access import Access
from handlers.answering import Allowance
from handlers.approvals import Approvals

SWEEPS_PER_PRUNE = 100


class Services:
    def __init__(self, core: Core, fleet: Fleet, read_command: CommandReader) -> None:
        self.core = core
        self.settings = core.settings
        self.fleet = fleet
        self.google = self.fleet.google
        self.access = Access(core)
        self.approvals = Approvals(core)
        self.allowance = Allowance(core.settings.ask)
        self.observer = Observer(fleet)
        self.proof = RolloutProof(core)
        self.lifecycle = Lifecycle(fleet, self.observer, partial(roll, self.proof))
        self.adoption, self.discarding = Adoption(fleet), Discarding(fleet)
        self.upkeep = Upkeep(fleet, self.observer, self.lifecycle)
        self.gateways = Gateways(fleet)
        self.benchmarks = Benchmarks(core, self.fleet, self.observer)
        self.incidents = Incidents(core, self.fleet, self.observer, read_command)

    @property
    def workflows(self) -> list[AnyWorkflow]:
        strays = (self.adoption.workflow, self.discarding.workflow)
        return [
            *self.lifecycle.workflows,
            *strays,
            *self.gateways.workflows,
            *self.benchmarks.workflows,
        ]

    @property
    def schedules(self) -> list[Schedule]:
        parts = (self.approvals, self.proof, self.upkeep, self.gateways, self.incidents)
        every = self.settings.timing.sweep * SWEEPS_PER_PRUNE
        return [
            *(schedule for part in (*parts, self.fleet.prices) for schedule in part.schedules),
            Schedule("prune", every, partial(prune, self.core, _open_matters)),
        ]


def _open_matters(session: Session) -> list[str]:
    return [*open_keys(session), *(incident.key for incident in all_open(session))]
