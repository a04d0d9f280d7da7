from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from core.settings import Settings
from core.units import now
from handlers.digest.schedule import times_due
from sandbox.slack import OPS
from tests.alerts.entries import entry, push, turns_of
from tests.deploy.stories import samples_taken


@pytest.mark.parametrize(
    ("at", "days", "moment", "latest"),
    [
        ("09:00", "daily", "2026-03-29T07:00", ["03-29 07:00", "03-28 08:00"]),
        ("9am,21:00", "mon-fri", "2026-12-13T12:00", ["12-11 20:00", "12-11 08:00"]),
        ("02:30", "daily", "2026-10-25T03:00", ["10-25 00:30", "10-24 00:30"]),
        ("02:30", "daily", "2026-03-29T03:00", ["03-29 01:30", "03-28 01:30"]),
        ("09:00", "mon", "2026-12-14T07:59", ["12-07 08:00", "11-30 08:00"]),
    ],
)
def test_it_is_due_by_the_teams_clock(at, days, moment, latest):
    settings = Settings(team={"time_zone": "Europe/Oslo"}, digest={"at": at, "days": days})
    due = times_due(settings, datetime.fromisoformat(moment).replace(tzinfo=UTC))
    assert [f"{each:%m-%d %H:%M}" for each in due[:2]] == latest


@pytest.mark.slow
async def test_a_digest_hands_over_on_request_and_once_at_its_time(world):
    soon = now().astimezone(ZoneInfo("Asia/Tokyo")) + timedelta(hours=2)
    world.configure(team={"time_zone": "Asia/Tokyo"}, digest={"at": [f"{soon:%H:%M}"]})
    await world.restart_bot()
    await world.answer(await world.operator.types("/gemma deploy l4"), "l4 is ready")
    await world.json("extend l4 1h")
    for service in ("web", "api"):
        await push(world, entry("OSError: [Errno 28] No space left on device", service))
    first = (await world.json("incidents"))["incidents"][0]
    await world.json(f"resolve {first['id']}")

    asked = await world.answer(await world.member.mentions("digest"), "Digest of the last 24 h")
    owner = await world.services.core.slack.name_of(world.operator.id)
    for words in (owner, "1 open, 1 resolved", "recovered in", "extend", "deploy", "month's end"):
        assert words in asked.text
    assert "will be stopped in" in asked.text and "Errno" not in asked.text

    world.clock.advance(hours=2, minutes=1)
    posted = await world.slack.wait_for_message("Digest of", where=lambda m: not m.ephemeral)
    await turns_of(world, "digest", 2)
    assert (posted.channel, posted.pings) == (OPS, set())
    assert [m for m in world.slack.messages() if "Digest" in m.text and not m.ephemeral] == [posted]
    shared = await world.member.clicks(asked, "Post for the next shift")
    assert not (await world.answer(shared, "Digest of")).ephemeral
    await samples_taken(world, 2)  # Only one from after the jump shows it idle.
    digest = await world.json("digest --since 3h")
    assert digest["backends"][0]["idle_since"] and 0.8 < digest["period_usd"] < 1
