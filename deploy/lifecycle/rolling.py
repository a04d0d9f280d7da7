"""Whether a change rolls or is made in place, and what its question says of either."""

import asyncio
from datetime import timedelta
from typing import Any

from pydantic import BaseModel
from sqlalchemy.orm import Session

from core.errors import Problem
from core.operations import ledger
from core.settings import Settings
from core.units import per_hour, rough_duration
from deploy.backend import Backend
from deploy.fleet import Fleet
from deploy.planning.prices import running_price
from deploy.planning.request import RestartRequest, RolloutOptions
from deploy.samples import latest_sample
from deploy.server import Server
from deploy.spec import Spec
from serving.server import NoAnswerInTime, ProxyFailed, ServerError, Unreachable


class RolloutPlan(BaseModel):
    watch: timedelta
    # Whether a version that is worse is taken back. One that fails always is.
    is_strict: bool
    # As it was asked, for the buttons that ask again in another way.
    command: str
    arguments: dict[str, Any]


def is_wanted(backend: Backend, request: RestartRequest) -> bool:
    is_asked_for = isinstance(request, RolloutOptions) and request.watch is not None
    return not request.in_place and (backend.protected or backend.replicas > 1 or is_asked_for)


def plan_for(
    session: Session, backend: Backend, command: str, request: RestartRequest, settings: Settings
) -> RolloutPlan | None:
    """None for a change in place."""
    options = request if isinstance(request, RolloutOptions) else RolloutOptions()
    if not is_wanted(backend, request) or not _has_callers_to_keep(session, backend):
        return None
    # A server made by hand cannot be made again, and during a move there is a second one already.
    if not all(s.generation for s in backend.serving) or ledger.running_on(session, backend.id):
        return None
    return RolloutPlan(
        watch=settings.rollout.watch if options.watch is None else options.watch,
        is_strict=not options.even_if_worse,
        command=command,
        arguments=request.model_dump(
            mode="json", exclude={"backend", "watch"}, exclude_defaults=True
        ),
    )


def _has_callers_to_keep(session: Session, backend: Backend) -> bool:
    """A backend that is down is mended soonest where it stands."""
    samples = (latest_sample(session, server) for server in backend.in_traffic)
    return any(not (s and s.trouble and s.trouble.condition.is_outage) for s in samples)


async def has_just_died(
    fleet: Fleet, backend: Backend, seconds: float, is_in_network: bool
) -> bool:
    """Sooner than its samples can tell: each server in traffic fails outright, and again.

    Slowness does not count, nor from outside the network does a connection that cannot be made.
    """

    async def refuses(server: Server) -> bool:
        try:
            async with asyncio.timeout(seconds):
                await (await fleet.connect_to(backend, server)).require_healthy()
        except (NoAnswerInTime, ProxyFailed):
            return False
        except Unreachable:
            return is_in_network
        except (Problem, TimeoutError) as error:
            return isinstance(error, ServerError) and (error.status or 0) >= 500
        return False

    async def all_refuse() -> bool:
        return all(await asyncio.gather(*map(refuses, backend.in_traffic)))

    return not backend.scales_to_zero and await all_refuse() and await all_refuse()


def spare_price(spec: Spec, settings: Settings) -> float | None:
    """Of the one server, or instance, that a rollout adds."""
    price = running_price(spec, settings)
    return price and price / spec.max_instances


def effect_in_words(
    backend: Backend, spec: Spec, plan: RolloutPlan | None, settings: Settings
) -> str:
    if plan is None:
        return in_place_in_words(backend)
    price = per_hour(spare_price(spec, settings))
    spare = f"No request is dropped: {backend.platform.words.spare} runs meanwhile, at {price}."
    if spec == backend.spec:
        return spare
    verdict = "is taken back if it is worse" if plan.is_strict else "stays even if it is worse"
    watch = rough_duration(plan.watch)
    return (
        f"{spare} The new version is compared with the old, is watched for {watch}, and {verdict}."
    )


def in_place_in_words(backend: Backend) -> str:
    if len(backend.in_traffic) > 1:
        return "One replica at a time is drained and changed, with no comparison first."
    return f"It will not answer until the model has loaded again: {outage_in_words(backend)}."


def outage_in_words(backend: Backend) -> str:
    if took := backend.server.loaded_in:
        return f"about {rough_duration(took)}, as at its last start"
    return "several minutes, as a guess"
