"""The ways to pay for a backend that is used for some hours a day, and their break-even."""

from collections.abc import Sequence

from pydantic import BaseModel

from bench.by_model import MOST_SHOWN
from bench.runs import BenchRun, Cell, instances_for
from core.messages import Note, Paragraph, Part, Table
from core.settings import Settings
from core.units import dollars
from deploy.planning.presets import presets
from deploy.planning.prices import instance_price
from deploy.platforms.catalog import Chip
from deploy.platforms.registry import PLATFORMS
from deploy.spec import Spec

SCALE_TO_ZERO = "scale to zero"


class Hosting(BaseModel):
    """One way to pay. A VM or TPU bills all day; Cloud Run only for the hours of use."""

    backend: str
    way: str
    usd_per_hour: float
    usd_per_day: float
    # None for a Cloud Run preset that is listed for its price alone.
    run: str | None


class BreakEven(BaseModel):
    """Below so many billed hours a day, Cloud Run costs less than this always-on server."""

    backend: str
    way: str
    cloud_run: str
    hours_per_day: float


def hostings(
    measured: Sequence[tuple[BenchRun, Cell]], users: int, hours: float, settings: Settings
) -> list[Hosting]:
    """Every way to pay for these runs' backends, cheapest first."""
    found = [
        _hosting(run.backend, way, price * cell.instances, hours, run.run)
        for run, cell in measured
        for way, price in _instance_prices(run, settings).items()
    ]
    if found and not any(hosting.way == SCALE_TO_ZERO for hosting in found):
        chips = {_chip(run.spec) for run, _ in measured if run.spec}
        # For its price alone: the cheapest preset that sleeps, on a measured chip if there is one.
        offers = [
            (_chip(spec) not in chips, cost * instances_for(spec, users), spec.preset)
            for spec in presets(settings)
            if PLATFORMS[spec.kind].scales_to_zero(spec)
            and (cost := instance_price(spec, settings))
        ]
        if offers:
            _, price, name = min(offers)
            found.append(_hosting(name, SCALE_TO_ZERO, price, hours, None))
    return sorted(found, key=lambda hosting: hosting.usd_per_day)


def break_evens(ways: Sequence[Hosting]) -> list[BreakEven]:
    """The cheapest Cloud Run against each way to pay for the cheapest always-on backend."""
    cloud_run = next((way for way in ways if way.way == SCALE_TO_ZERO and way.usd_per_hour), None)
    always_on = [way for way in ways if way.way != SCALE_TO_ZERO]
    return [
        BreakEven(
            backend=way.backend,
            way=way.way,
            cloud_run=cloud_run.backend,
            hours_per_day=24 * way.usd_per_hour / cloud_run.usd_per_hour,
        )
        for way in always_on
        if cloud_run and way.run == always_on[0].run
    ]


def hosting_parts(
    hosting: Sequence[Hosting], evens: Sequence[BreakEven], hours_per_day: float | None
) -> list[Part]:
    if not hosting:
        return []
    rows = [
        [
            way.backend + "*" * (way.run is None),
            way.way,
            dollars(way.usd_per_hour),
            dollars(way.usd_per_day),
        ]
        for way in hosting[:MOST_SHOWN]
    ]
    parts: list[Part] = [Table(["Backend", "Billing", "Per hour", "Per day"], rows)]
    if evens:
        limits = ", ".join(f"{_hours(even)} ({even.way})" for even in evens)
        name, rival = evens[0].cloud_run, evens[0].backend
        parts.append(Paragraph(f"Break-even: {name} beats {rival} up to {limits}."))
    notes = [
        f"Estimates. Cloud Run bills {hours_per_day:g} h a day, which must include its"
        " start-up and idle time; the others bill 24 h."
    ]
    ways = {way.way for way in hosting}
    if "spot" in ways:
        notes.append("Spot can be taken back on 30 s notice.")
    if "flex-start" in ways:
        notes.append("Flex-start may queue, and ends within 7 days.")
    if any(way.run is None and way.way == SCALE_TO_ZERO for way in hosting):
        notes.append("* Price only: not shown to meet this objective.")
    return [*parts, Note(" ".join(notes))]


def _chip(spec: Spec) -> Chip | None:
    hardware = PLATFORMS[spec.kind].catalog.hardware_called(spec.hardware)
    return hardware.chip if hardware else None


def _instance_prices(run: BenchRun, settings: Settings) -> dict[str, float]:
    prices: dict[str, float | None] = {}
    if (spec := run.spec) and not PLATFORMS[spec.kind].meter:
        for way in PLATFORMS[spec.kind].catalog.provisioning:
            prices[way] = instance_price(spec.model_copy(update={"provisioning": way}), settings)
    elif PLATFORMS[spec.kind].scales_to_zero(spec) if spec else PLATFORMS[run.kind].meter:
        prices[SCALE_TO_ZERO] = run.usd_per_hour
    else:
        prices[run.provisioning or "always on"] = run.usd_per_hour
    return {str(way): price for way, price in prices.items() if price is not None}


def _hosting(backend: str, way: str, price: float, hours: float, run: str | None) -> Hosting:
    a_day = price * (hours if way == SCALE_TO_ZERO else 24)
    return Hosting(backend=backend, way=way, usd_per_hour=price, usd_per_day=a_day, run=run)


def _hours(even: BreakEven) -> str:
    return f"{min(even.hours_per_day, 24):.1f} h a day"
