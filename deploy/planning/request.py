"""What the commands can ask for: where a server may go, how long it may run, and what ends it."""

from datetime import datetime, timedelta
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from core.errors import BadArgument, UsageError
from core.messages import Span, when
from core.settings import Settings
from core.units import Duration, rough_duration
from deploy.contract import region_of
from deploy.planning.options import (
    EngineOptions,
    Given,
    Options,
    SizeOptions,
    changed,
    require_offered,
)
from deploy.planning.validation import Location, Name, Reason
from deploy.platforms.catalog import LONGEST_FLEX_START
from deploy.platforms.registry import PLATFORMS
from deploy.spec import Provisioning, Spec

MOST_REPLICAS, MOST_IN_AN_EXPORT = 8, 1000
LONGEST_WATCH = timedelta(hours=1)


class LeaseOptions(Given):
    lease: Duration | None = Field(None, description="How long it may run, such as 2h")
    keep: bool = Field(False, description="No lease: it runs until someone ends it")

    @model_validator(mode="after")
    def _one_lease(self) -> Self:
        if self.lease is not None and self.keep:
            raise ValueError("Give --lease or --keep, not both")
        if self.lease is not None and not self.lease:
            raise ValueError("A lease must be longer than nothing. For none, give --keep")
        return self


class Terms(LeaseOptions):
    spot: bool = Field(False, description="Cheaper, and can be taken back at any time")
    on_demand: bool = Field(False, description="Full price, and never taken back")
    production: bool = Field(False, description="On-demand, no lease, and changes ask first")

    @model_validator(mode="after")
    def _one_way_to_pay(self) -> Self:
        if self.production and self.lease:
            raise ValueError("--production has no lease. Leave out --lease")
        if len(self._ways() | {getattr(self, "provisioning", None)} - {None}) > 1:
            raise ValueError("Choose one of spot, flex-start and on-demand (which production is)")
        return self

    def _ways(self) -> set[Provisioning]:
        asked = {
            Provisioning.SPOT: self.spot,
            Provisioning.ON_DEMAND: self.on_demand or self.production,
        }
        return {way for way, is_asked in asked.items() if is_asked}

    def applied_to(self, spec: Spec) -> Spec:
        """With any spec options that a subclass adds."""
        way = next(iter(self._ways()), spec.provisioning)
        return changed(spec.model_copy(update={"provisioning": way}), self)


class PlaceOptions(Given):
    zone: Location | None = Field(None, description="Only this zone or region. Default: search")
    wait: Duration = Field(
        timedelta(hours=4), description="The longest wait in a queue: TPUs and flex-start"
    )

    @field_validator("wait")
    @classmethod
    def _some_time(cls, wait: timedelta) -> timedelta:
        if not wait:
            raise ValueError("a queue takes time, so give it some, such as 10m")
        return wait


class Forcing(Given):
    force: bool = Field(False, description="Go on although the estimate says it will not fit")


class DeployRequest(Forcing, PlaceOptions, Options, Terms):
    name: Name | None = Field(None, description="Default: the preset's")
    team: Name | None = Field(None, description="Whose bill it is on, in cost and Google's labels")
    replicas: int = Field(
        1, ge=1, le=MOST_IN_AN_EXPORT, description="How many VMs or TPUs serve it, 1 to 8"
    )
    fallback: Literal["on-demand"] | None = Field(
        None, description="Replaces a spot server whose zone stays empty, until spot is back"
    )


class RestartRequest(Given):
    in_place: bool = Field(
        False, description="No rollout: quicker, but a lone server is down while it loads"
    )


class RolloutOptions(RestartRequest):
    watch: Duration | None = Field(
        None, description="How long the new version is watched under traffic. Default: 5m"
    )
    even_if_worse: bool = Field(
        False, description="Keep a version that is slower or answers worse, as long as it serves"
    )

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if self.watch is not None and self.in_place:
            raise ValueError("A change in place is not watched. Give --watch or --in-place")
        if self.watch and self.watch > LONGEST_WATCH:
            raise ValueError(f"--watch can be {rough_duration(LONGEST_WATCH)} at most")
        return self


class UpdateRequest(Forcing, RolloutOptions, EngineOptions):
    team: Name | None = Field(None, description="Whose bill it is on from today. Restarts nothing")


class RollbackRequest(Forcing, RolloutOptions):
    pass


class ResizeRequest(Forcing, LeaseOptions, SizeOptions):
    replicas: int | None = Field(None, ge=1, description="How many VMs or TPUs serve it, 1 to 8")
    max_num_seqs: int | None = Field(
        None, ge=1, le=1000, description="Requests served at once: Cloud Run's concurrency"
    )


class MoveRequest(Forcing, Terms, PlaceOptions):
    size: str | None = Field(None, description="Default: the size that it has")
    reason: Reason | None = Field(None, description="Shown to whoever approves")


def require_replicable(spec: Spec, replicas: int, fallback: str | None = None) -> None:
    if replicas > 1 and (refusal := PLATFORMS[spec.kind].refusal("--replicas")):
        raise UsageError(refusal)
    if replicas > MOST_REPLICAS:
        raise BadArgument(
            f"A backend has {MOST_REPLICAS} replicas at most. For more, use Cloud Run (deploy "
            f"cloudrun --max-instances {replicas}) or the GKE export (plan {spec.preset} "
            f"--replicas {replicas} --export gke).",
            argument="replicas",
        )
    if fallback and spec.provisioning is not Provisioning.SPOT:
        raise UsageError(f"--fallback is for spot servers, and this would be {spec.provisioning}.")
    if fallback:
        require_offered(spec.on_demand)


def candidates(spec: Spec, zone: str | None, settings: Settings) -> list[str]:
    """Every place that may be tried, all inside the allowed regions."""
    regions = settings.cloud.regions
    if zone is None:
        return PLATFORMS[spec.kind].catalog.locations(spec, regions)
    region = region_of(zone)
    if region not in regions:
        raise UsageError(f"{zone} is outside [cloud] regions: {', '.join(regions)}.")
    return (
        PLATFORMS[spec.kind].catalog.locations(spec, [region])
        if zone == region
        else [PLATFORMS[spec.kind].place_for(zone)]
    )


def lease_for(spec: Spec, options: LeaseOptions, usual: timedelta | None) -> timedelta | None:
    sleeps = PLATFORMS[spec.kind].scales_to_zero(spec)
    if sleeps and options.lease:
        raise UsageError("A service that scales to zero has no lease. Leave out --lease.")
    if sleeps or options.keep or (isinstance(options, Terms) and options.production):
        return None
    lease = options.lease or usual
    if lease and spec.provisioning is Provisioning.FLEX_START and lease > LONGEST_FLEX_START:
        raise UsageError("Flex-start runs for 7 days at most. Shorten --lease, or go --on-demand.")
    return lease


def run_limit(spec: Spec, lease: timedelta | None, settings: Settings) -> timedelta | None:
    """The platform's own limit, which holds while the bot is down. None where there is none."""
    if spec.provisioning is Provisioning.FLEX_START:
        return lease or LONGEST_FLEX_START
    longest = PLATFORMS[spec.kind].longest_run
    if longest is None or lease is None:
        return None
    limit = lease + settings.money.backstop
    return limit if limit <= longest else None


def lease_in_advance(spec: Spec, lease: timedelta | None) -> str:
    if PLATFORMS[spec.kind].scales_to_zero(spec):
        return "None: it scales to zero"
    if lease is None:
        flex_start = spec.provisioning is Provisioning.FLEX_START
        return "7 days, the most for flex-start" if flex_start else "None: it bills until ended"
    return f"{rough_duration(lease)} from its start, then {PLATFORMS[spec.kind].lease_ending}"


def lease_in_force(
    spec: Spec, lease_ends_at: datetime | None, run_ends_at: datetime | None
) -> list[str | Span]:
    """When it ends, whether that can be put off, and what happens if the bot is down."""
    if spec.provisioning is Provisioning.FLEX_START and (end := lease_ends_at or run_ends_at):
        ending = PLATFORMS[spec.kind].lease_ending
        return [f"It will be {ending} ", when(end), ". Flex-start cannot be extended."]
    if PLATFORMS[spec.kind].scales_to_zero(spec):
        return ["No lease: it scales to zero, and costs nothing while asleep."]
    if lease_ends_at is None and run_ends_at:
        return ["No lease, but Google ends this run ", when(run_ends_at), "."]
    if lease_ends_at is None:
        return ["No lease: it bills until someone ends it."]
    ending = PLATFORMS[spec.kind].lease_ending
    lease: list[str | Span] = [f"It will be {ending} ", when(lease_ends_at), " unless extended. "]
    if run_ends_at is None:
        return [*lease, "There is no backstop: while the bot is down, it keeps billing."]
    return [*lease, "If no bot is running then, Google stops it ", when(run_ends_at), "."]
