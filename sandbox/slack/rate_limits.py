"""Slack's rate limits: a budget for each method, and one for posting to each channel."""

import math
from collections import defaultdict, deque

# Slack allows about one post a second in a channel, and bursts of a size it does not publish.
_POST_BURST = 10


class RateLimits:
    def __init__(self) -> None:
        self._calls: dict[str, deque[float]] = defaultdict(deque)
        self._channel_clear_at: dict[str, float] = {}

    def spend(self, method: str, per_minute: int, channel: str, now: float) -> int:
        """Counts a call and returns 0, or returns the seconds until one would be allowed."""
        calls = self._calls[method]
        while calls and calls[0] <= now - 60:
            calls.popleft()
        if len(calls) >= per_minute:
            return math.ceil(calls[0] + 60 - now)
        if method == "chat.postMessage":
            backlog = max(0.0, self._channel_clear_at.get(channel, now) - now) + 1
            if backlog > _POST_BURST:
                return math.ceil(backlog - _POST_BURST)
            self._channel_clear_at[channel] = now + backlog
        calls.append(now)
        return 0
