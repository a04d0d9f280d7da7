"""The presets side by side, the cheapest first, each with whether the model fits."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel, Field

from core.errors import UsageError
from core.messages import Bullets, Button, Buttons, Message, Note, Text, bold
from core.results import Result
from core.settings import Settings
from core.units import counted
from deploy.planning.alternatives import SHORTEST_USEFUL_CONTEXT, as_typed
from deploy.planning.family import short_name
from deploy.planning.fit import Layout, estimate
from deploy.planning.options import Options, changed
from deploy.planning.presets import presets
from deploy.planning.prices import Source, price_in_words, price_of, price_of_all, source_in_words
from deploy.planning.request import DeployRequest, require_replicable
from deploy.platforms.registry import PLATFORMS
from deploy.spec import Kind, Provisioning, Spec

_SOURCE_MARKS = {"table": " (table)", "config": " (configured)"}


class PresetOffer(BaseModel):
    preset: str
    kind: Kind
    hardware: str
    provisioning: Provisioning
    model: str
    max_model_len: int
    usd_per_hour: float | None
    price_source: Source | None
    # None for a model that we have no figures for.
    fits: bool | None
    layout: Layout | None
    label: str = Field(exclude=True)
    price: str = Field(exclude=True)
    verdict: str = Field(exclude=True)
    # What to add to the preset, where the model does not fit it as it stands.
    options: dict[str, str | int] = {}
    # Where this one shortens the context: the larger size that would not.
    full_context: "PresetOffer | None" = None

    @property
    def words(self) -> str:
        return as_typed(self.preset, self.options)

    def rank(self) -> tuple[bool, float]:
        return self.fits is False, math.inf if self.usd_per_hour is None else self.usd_per_hour


class Menu(Result):
    presets: list[PresetOffer]
    model: str | None = Field(exclude=True)
    prices_from: str = Field(exclude=True)
    # What was typed, which each button repeats with its preset.
    typed: dict[str, Any] = Field(exclude=True)

    def failure(self) -> str | None:
        fits_nowhere = all(choice.fits is False for choice in self.presets)
        return "That fits on no preset as it stands." if fits_nowhere else None

    def to_message(self) -> Message:
        larger = [offer.full_context for offer in self.presets if offer.full_context]
        offers = sorted([*self.presets, *larger], key=PresetOffer.rank)
        is_mixed = len({offer.price_source for offer in offers}) > 1
        marks = _SOURCE_MARKS if is_mixed else {}
        lines: list[Text] = [
            (
                bold(c.words),
                f" {c.price}{marks.get(c.price_source or '', '')} · {c.label}, {c.provisioning}"
                f"\n{c.verdict}",
            )
            for c in offers
        ]
        buttons = [
            Button(
                f"Deploy {c.preset}{f' on {c.label}' if c in larger else ''} · {c.price}",
                "deploy",
                {**self.typed, "preset": c.preset, **c.options},
            )
            for c in offers
            if c.fits is not False
        ]
        return Message(
            f"Where {short_name(self.model)} fits" if self.model else "Presets",
            [
                Bullets(lines, "none"),
                *([Buttons(buttons)] if buttons else []),
                Note(f"Estimates, with prices from {self.prices_from}."),
            ],
        )


def preset_menu(settings: Settings, request: DeployRequest, typed: Mapping[str, Any]) -> Menu:
    """Leaves out presets that the options rule out, as `--size v5e-4` does a VM."""
    offers, repeats, refusals = list[PresetOffer](), list[PresetOffer](), []
    for preset in presets(settings):
        try:
            spec = request.applied_to(preset)
            require_replicable(spec, request.replicas, request.fallback)
        except UsageError as refusal:
            refusals.append(refusal)
            continue
        own, asked = map(PLATFORMS[spec.kind].catalog.require, (preset, spec))
        # With --size, the other presets of its platform would only repeat that size's own.
        group = offers if own.chip.is_like(asked.chip) else repeats
        group.append(_cheapest(spec, request, settings))
    if not offers and not repeats:
        raise refusals[0]
    return Menu(
        presets=sorted(offers or repeats, key=PresetOffer.rank),
        model=request.model,
        prices_from=source_in_words(settings),
        typed=dict(typed),
    )


def _cheapest(spec: Spec, request: DeployRequest, settings: Settings) -> PresetOffer:
    """Changes only what was not asked for: the context first, and then the size."""
    shorter = None
    for options in _ways_to_fit(spec, request):
        offer = _offer(spec, options, request, settings)
        if offer.fits is False:
            continue
        if "max_model_len" in options:
            shorter = shorter or offer
        elif shorter:
            return shorter.model_copy(update={"full_context": offer})
        else:
            return offer
    return shorter or _offer(spec, {}, request, settings)


def _ways_to_fit(spec: Spec, request: DeployRequest) -> Iterator[dict[str, Any]]:
    larger = [] if request.size else PLATFORMS[spec.kind].catalog.larger_sizes(spec)
    for size in ({}, *({"size": hardware.size} for hardware in larger)):
        yield size
        layout = estimate(changed(spec, Options.model_validate(size))).layout
        longest = layout.longest_context if layout and not request.max_model_len else 0
        if SHORTEST_USEFUL_CONTEXT <= longest < spec.max_model_len:
            # A power of two, which leaves the estimate some room to be wrong.
            yield {**size, "max_model_len": 2 ** int(math.log2(longest))}


def _offer(
    asked: Spec, options: dict[str, Any], request: DeployRequest, settings: Settings
) -> PresetOffer:
    spec = changed(asked, Options.model_validate(options))
    fit, price = estimate(spec), price_of(spec, settings, request.zone)
    if not fit.fits:
        verdict = f"✗ {fit.obstacle}"
    elif fit.layout is None:
        verdict = "No estimate for this model"
    else:
        users = counted(int(fit.layout.full_context_users), "user")
        lead = "✓ Fits" if request.model else short_name(spec.model)
        if "max_model_len" in options:
            lead += " with a shorter context"
        verdict = f"{lead} · {users} at {spec.max_model_len:,} tokens"
    return PresetOffer(
        preset=spec.preset,
        kind=spec.kind,
        hardware=spec.hardware,
        provisioning=spec.provisioning,
        model=spec.model,
        max_model_len=spec.max_model_len,
        usd_per_hour=price_of_all([spec] * request.replicas, settings, request.zone),
        price_source=price.source if price else None,
        fits=fit.verdict,
        layout=fit.layout,
        label=PLATFORMS[spec.kind].size_in_words(spec),
        price=price_in_words(spec, settings, request.replicas, request.zone),
        verdict=verdict,
        options=options,
    )
