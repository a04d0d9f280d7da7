"""Prints the seconds that aiohttp alone takes for some GETs at once: `status`'s yardstick."""

import asyncio
import statistics
import sys
import time

import aiohttp

ROUNDS = 50


async def median_seconds(urls: list[str]) -> float:
    async with aiohttp.ClientSession(raise_for_status=True) as http:

        async def get(url: str) -> None:
            async with http.get(url) as response:
                await response.read()

        seconds = []
        for _ in range(ROUNDS):
            began = time.perf_counter()
            await asyncio.gather(*map(get, urls))
            seconds.append(time.perf_counter() - began)
    return statistics.median(seconds)


print(asyncio.run(median_seconds(sys.argv[1:])))
