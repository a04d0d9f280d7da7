"""What a deploy would create, and whether it would fit."""

import shlex
from datetime import timedelta
from itertools import cycle
from typing import Any

from pydantic import Field

from core.messages import (
    Attachment,
    Button,
    Buttons,
    Facts,
    Message,
    Note,
    Paragraph,
    Part,
    Preformatted,
    Text,
    Tone,
)
from core.results import Result
from core.settings import Settings
from core.units import Duration, dollars
from deploy.contract import Order, Resource
from deploy.planning.alternatives import Alternative, advice_parts, alternatives
from deploy.planning.family import short_name
from deploy.planning.fit import FitEstimate, Layout, estimate
from deploy.planning.presets import preset
from deploy.planning.prices import (
    HOURS_IN_A_MONTH,
    Source,
    price_in_words,
    price_of,
    price_of_all,
    source_in_words,
)
from deploy.planning.request import (
    DeployRequest,
    candidates,
    lease_for,
    lease_in_advance,
    require_replicable,
    run_limit,
)
from deploy.platforms.engine import flags_of
from deploy.platforms.quotas import Room
from deploy.platforms.registry import PLATFORMS
from deploy.spec import Spec

DOWNLOADS_AT_EACH_START = (
    "Each cold start downloads the weights, and Hugging Face often refuses Cloud Run's shared "
    "addresses without a token. A deploy avoids that if it may copy them to [cloud] bucket."
)
PLACES_SHOWN = 3


class Plan(Result):
    name: str
    spec: Spec
    # None for a model that we have no figures for.
    fits: bool | None
    obstacle: str | None
    layout: Layout | None
    alternatives: list[Alternative]
    replicas: int
    # Of all replicas together.
    usd_per_hour: float | None
    # The price's region is the dearest that it may land in.
    price_source: Source | None
    price_region: str | None
    lease: Duration | None
    locations: list[str]
    engine_args: list[str]
    quota: list[Room] = []
    quota_unknown_because: str | None = None
    cautions: list[str] = []
    export: str | None = None
    # What one instance that stays awake would cost, where production would have none.
    awake_price: str | None = Field(None, exclude=True)
    export_file: str = Field("", exclude=True)
    fit: FitEstimate = Field(exclude=True)
    price: str = Field(exclude=True)
    price_from: str = Field(exclude=True)
    promises: dict[str, str] = Field(exclude=True)
    # What was typed, which the Deploy button repeats.
    typed: dict[str, Any] = Field({}, exclude=True)

    def orders(self, owner: str, wait: timedelta, settings: Settings) -> list[Order]:
        """For an export. What someone creates from it is theirs, so it has no deployment's id."""
        names = [f"{self.name}-{number + 1}" for number in range(self.replicas)]
        return [
            Order(
                resource=Resource(kind=self.spec.kind, name=name, location=location),
                spec=self.spec,
                backend=self.name,
                deployment="exported",
                owner=owner,
                generation="1",
                run_limit=run_limit(self.spec, self.lease, settings),
                wait_limit=wait,
            )
            for name, location in zip(
                names if self.replicas > 1 else [self.name], cycle(self.locations)
            )
        ]

    def failure(self) -> str | None:
        advice = f" This would fit: {self.alternatives[0].words}" if self.alternatives else ""
        return self.obstacle and self.obstacle + advice

    def to_message(self) -> Message:
        what = short_name(self.spec.model)
        if self.obstacle:
            advice = advice_parts(self.fit, self.alternatives, "These would fit:")
            title = f"{what} does not fit {self.spec.preset}"
            return Message(title, [Paragraph(self.obstacle), *advice], Tone.BAD)
        if self.export:
            file = Attachment(self.export_file, self.export_file, self.export.encode())
            return Message(f"{self.name} as {self.export_file}", self._export_parts(), files=[file])
        buttons = [Button(f"Deploy {self.name}", "deploy", self.typed, "primary")]
        if self.awake_price:
            label = f"Deploy with one instance awake · {self.awake_price}"
            buttons.append(Button(label, "deploy", {**self.typed, "min_instances": 1}))
        parts: list[Part] = [
            Facts(self._facts()),
            *(Paragraph(f"{Tone.WARNING} {caution}") for caution in self.cautions),
            Preformatted(self._command()),
            Buttons(buttons),
            Note(f"Memory is an estimate. The price is from {self.price_from}."),
        ]
        if self.fits:
            return Message(f"{what} fits {self.spec.preset}", parts, Tone.GOOD)
        if self.fit.obstacle:  # It was forced.
            title = f"By estimate, {what} does not fit {self.spec.preset}"
            return Message(title, [Paragraph(self.fit.obstacle), *parts], Tone.WARNING)
        return Message(f"No memory estimate for {what}", parts, Tone.WARNING)

    def _export_parts(self) -> list[Part]:
        note = Note("What you create from this has no lease and is not managed until adopted.")
        return [Preformatted(self.export or ""), note]

    def _facts(self) -> dict[str, Text]:
        monthly = self.usd_per_hour and f" · {dollars(self.usd_per_hour * HOURS_IN_A_MONTH)}/month"
        shown, more = self.locations[:PLACES_SHOWN], self.locations[PLACES_SHOWN:]
        facts: dict[str, Text] = {
            "Hardware": PLATFORMS[self.spec.kind].hardware_in_words(self.spec),
            "Price": f"{self.price}{monthly or ''}",
            "Lease": lease_in_advance(self.spec, self.lease),
            "Tries": ", ".join(shown) + (f" and {len(more)} more" if more else ""),
            "Quota": self._quota(),
            **self.promises,
        }
        if layout := self.layout:
            facts["Memory"] = (
                f"{layout.weights_gib:.1f} GiB weights + {layout.kv_gib:.1f} GiB KV cache, "
                f"of {layout.usable_gib:.1f}"
            )
            facts["Holds"] = (
                f"{layout.kv_tokens:,} tokens: {layout.full_context_users:g} users "
                f"at {self.spec.max_model_len:,}"
            )
            if self.replicas > 1:
                users = layout.full_context_users * self.replicas
                facts["Holds"] = f"{facts['Holds']} on each replica, {users:g} in all"
        return facts

    def _quota(self) -> str:
        if enough := [room for room in self.quota if room.enough]:
            regions = ", ".join(room.region for room in enough)
            doubt = "" if all(room.counts_use for room in enough) else ", unless it is in use"
            return f"Enough in {regions}{doubt}. Quota is not capacity"
        if self.quota and all(room.enough is False for room in self.quota):
            where = "in every region" if self.replicas == 1 else "for all in any one region"
            return f"Too little {where}. {_shortfall(self.quota[0])}"
        doubtful = (room for room in self.quota if room.enough is None and room.free is not None)
        if short := next((room for room in doubtful if (room.free or 0) < room.needed), None):
            return f"Unknown. {_shortfall(short)}, but Google may allow that"
        return f"Unknown. {self.quota_unknown_because or 'Google gives no figure.'}"

    def _command(self) -> str:
        flags = (shlex.join([flag, *values]) for flag, values in flags_of(self.engine_args).items())
        return " \\\n  ".join([f"# {self.spec.image}\nvllm serve {self.spec.model}", *flags])


def make_plan(
    preset_name: str, request: DeployRequest, settings: Settings, is_for_gke: bool = False
) -> Plan:
    spec = request.applied_to(preset(preset_name, settings))
    if not is_for_gke:
        require_replicable(spec, request.replicas, request.fallback)
    name, fit = request.name or spec.preset, estimate(spec)
    is_forced = request.force and not fit.certain
    sleeps = request.production and PLATFORMS[spec.kind].scales_to_zero(spec)
    awake = spec.model_copy(update={"min_instances": 1})
    price = price_of(spec, settings, request.zone)
    return Plan(
        name=name,
        spec=spec,
        fits=fit.verdict,
        obstacle=None if is_forced else fit.obstacle,
        layout=fit.layout,
        alternatives=[] if fit.fits else alternatives(spec, settings),
        replicas=request.replicas,
        usd_per_hour=price_of_all([spec] * request.replicas, settings, request.zone),
        price_source=price.source if price else None,
        price_region=price.region if price else None,
        price_from=source_in_words(settings, price),
        lease=lease_for(spec, request, settings.money.lease),
        locations=candidates(spec, request.zone, settings),
        engine_args=PLATFORMS[spec.kind].catalog.engine_args(spec, name),
        fit=fit,
        price=price_in_words(spec, settings, request.replicas, request.zone),
        promises=unasked(spec, request.replicas, request.fallback is not None, settings),
        cautions=[*cautions(spec, request.production), *_weights_caution(spec, settings)],
        awake_price=price_in_words(awake, settings, location=request.zone) if sleeps else None,
    )


def unasked(spec: Spec, replicas: int, falls_back: bool, settings: Settings) -> dict[str, str]:
    """What the bot will buy and delete with no click, which a deploy must announce."""
    said = {}
    if replicas > 1:
        said["Replicas"] = (
            f"{replicas}. One that is sick is restarted. One that is lost or stays sick is "
            "replaced, and then deleted"
        )
    if falls_back:
        said["Fallback"] = (
            f"If its zone stays empty, a spot server is replaced by an on-demand one at "
            f"{price_in_words(spec.on_demand, settings)}, within the spending limits, until spot "
            "is back. The replaced server is deleted"
        )
    return said


def cautions(spec: Spec, production: bool) -> list[str]:
    """What whoever deploys this may not expect."""
    if not (production and PLATFORMS[spec.kind].scales_to_zero(spec)):
        return []
    return [
        "It scales to zero even as production, so the first request after a pause waits "
        "minutes for a cold start. --min-instances 1 keeps one instance awake."
    ]


def _weights_caution(spec: Spec, settings: Settings) -> list[str]:
    if not PLATFORMS[spec.kind].downloads_at_each_start(spec):
        return []
    if bucket := settings.cloud.bucket:
        return [f"The first deploy copies the weights to {bucket}, at about $0.02 a GiB a month."]
    return [DOWNLOADS_AT_EACH_START]


def _shortfall(room: Room) -> str:
    need = f"{room.needed} ({room.counts})"
    return f"{room.name} leaves {room.free} in {room.region}, and it needs {need}"
