"""How long the outbox waits between tries, and when it stops."""

from datetime import timedelta

from core.settings.general import TimingTable

# Between looks for retries, and for what another process has written.
LOOK_SECONDS = 1
LONGEST_WAIT = timedelta(minutes=1)
GIVE_UP_AFTER, GIVE_UP_AFTER_ATTEMPTS = timedelta(days=1), 1500


def seconds_to_send(timing: TimingTable) -> float:
    """A call has to end before its claim does, or it could arrive after a later one."""
    return timing.takeover.total_seconds() * 0.8


def backoff(timing: TimingTable, attempts: int) -> timedelta:
    wait: timedelta = timing.poll * 2 ** min(attempts - 1, 12)
    return min(wait, LONGEST_WAIT)
