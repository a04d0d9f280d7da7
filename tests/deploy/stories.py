"""What the stories about backends do again and again."""

from datetime import datetime, timedelta

from sqlalchemy import func, select

from core.operations import ledger
from core.units import now
from deploy.samples import Sample
from deploy.server import Rate
from tests.world import eventually


async def says(world, line, containing="", **criteria):
    """The bot's answer to the operator's command, once it matches."""
    return await world.answer(await world.operator.types(f"/gemma {line}"), containing, **criteria)


async def approved(world, line, ending):
    card = await says(world, line, button="Approve")
    await world.on_call.clicks(card, "Approve")
    return await shows(card, ending)


async def shows(message, text):
    try:
        await eventually(lambda: text in message.text)
    except AssertionError:
        raise AssertionError(f"{text!r} never appeared in {message!r}") from None
    return message


async def all_free(world):
    """An operation posts its news a moment before it lets go of its backend."""

    async def nothing_runs():
        return not await world.services.core.database.read(ledger.running)

    await eventually(nothing_runs)


async def status(world, name):
    return (await world.json(f"status {name}"))["backends"][0]


async def status_once(world, name, **wanted):
    """Waits for those fields. An incident opened in passing colours the state for a while."""

    async def is_so():
        seen = await status(world, name)
        return wanted.items() <= seen.items() and seen

    return await eventually(is_so)


async def rates(world):
    query = select(Rate.usd_per_hour).order_by(Rate.id)
    return await world.services.core.database.read(lambda session: list(session.scalars(query)))


async def take_turn(world, name):
    """One more turn of a schedule, now."""
    await next(one for one in world.services.schedules if one.name == name).work()
    await world.services.core.outbox.flush()


async def lease_ends_in(world, name, **length):
    """Moves the clock to then."""
    end = (await world.services.fleet.find(name)).lease_ends_at
    world.clock.move_to(end - timedelta(**length))


async def samples_taken(world, more):
    """Waits until the observer has stored so many more."""

    async def taken():
        query = select(func.count(Sample.id))
        return await world.services.core.database.read(lambda session: session.scalar(query))

    async def are_enough():
        return await taken() >= wanted

    wanted = await taken() + more
    await eventually(are_enough)


def posted(world, text):
    return [m for m in world.slack.messages() if any(text in t for t in [m.text, *m.history])]


async def in_the_console(world, name, verb):
    """Starts or stops a VM as a person would, behind the bot's back."""
    resource = (await world.services.fleet.find(name)).server.resource
    zone = f"/compute/v1/projects/{resource.project}/zones/{resource.location}"
    await world.services.google.rest("POST", "compute", f"{zone}/instances/{resource.name}/{verb}")


def calls(world, method):
    return [call for call in world.cloud.calls if call.method.endswith(method)]


def zones_tried(world, method="instances.insert"):
    return [call.path.split("/")[-2] for call in calls(world, method)]


def addresses(world):
    """Where each backend's own name leads."""
    return {name: data for name, data in records(world).items() if name.count(".") == 3}


def records(world):
    return world.cloud.dns.records(world.environment["GOOGLE_CLOUD_PROJECT"])


def hours_until(moment):
    return (datetime.fromisoformat(moment) - now()).total_seconds() / 3600
