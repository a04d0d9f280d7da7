"""Whether the gateway answers its callers."""

from dataclasses import dataclass

import aiohttp

from deploy.fleet import Fleet
from deploy.spec import State
from serving.route import proxy_for


@dataclass(frozen=True)
class GatewayHealth:
    # None where this process is outside the network, and so cannot tell.
    state: State | None
    detail: str = ""
    is_late: bool = False


async def look_at_gateway(fleet: Fleet, url: str, seconds: float) -> GatewayHealth:
    """Cloud Run answers 429 or 5xx for a dead instance, and 404 to an outsider."""
    connections = fleet.connections
    try:
        async with connections.http.get(
            f"{url}/_gateway/seen",
            proxy=proxy_for(url),
            ssl=connections.tls,
            timeout=aiohttp.ClientTimeout(seconds),
        ) as reply:
            status = reply.status
    except TimeoutError:
        detail = f"It did not answer within {seconds:g} s."
        return GatewayHealth(State.UNHEALTHY, detail, is_late=True)
    except aiohttp.ClientError:
        return GatewayHealth(None, "Cloud Run cannot be reached from here.")
    if status == 200:
        return GatewayHealth(State.READY)
    if status == 429 or status >= 500:
        return GatewayHealth(State.UNHEALTHY, f"Cloud Run answered for it with HTTP {status}.")
    return GatewayHealth(None, "Only callers inside the network reach it.")
