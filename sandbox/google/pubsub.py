"""The alerts topic and its push subscription, which delivers at least once and in any order."""

import asyncio
import base64
import itertools
import random
from collections import Counter

import aiohttp

from sandbox.engine.controls import Json
from sandbox.google.background import Background
from sandbox.google.errors import ApiError
from sandbox.google.faults import Faults
from sandbox.google.rest import Call, serves
from sandbox.google.values import decode_bytes, rfc3339

TOPIC = "gemma-ops-alerts"
_ACK_DEADLINE_SECONDS = 600
_ACKS = (102, 200, 201, 202, 204)
_PUSHES_AT_ONCE = 32


class PubSub:
    def __init__(self, background: Background, faults: Faults) -> None:
        self.push_url: str | None = None
        self.counts: Counter[str] = Counter(published=0, delivered=0, acked=0)
        self._background = background
        self._faults = faults
        self._ids = itertools.count(10**15)
        self._backlog: asyncio.Queue[tuple[str, Json, int]] = asyncio.Queue()
        self._push_url_changed = asyncio.Event()

    def push_to(self, url: str | None) -> None:
        """While there is no URL, messages wait."""
        self.push_url = url
        self._push_url_changed.set()

    async def run(self) -> None:
        timeout = aiohttp.ClientTimeout(total=_ACK_DEADLINE_SECONDS)
        window = asyncio.Semaphore(_PUSHES_AT_ONCE)
        async with aiohttp.ClientSession(timeout=timeout) as session:
            while True:
                delivery = await self._backlog.get()
                while (url := self.push_url) is None:
                    self._push_url_changed.clear()
                    await self._push_url_changed.wait()
                await window.acquire()
                push = self._background.spawn(self._push(session, url, *delivery))
                push.add_done_callback(lambda _: window.release())

    def send(self, project: str, data: bytes, attributes: dict[str, str]) -> str:
        message_id, published = str(next(self._ids)), rfc3339()
        message = {
            "data": base64.b64encode(data).decode(),
            "attributes": attributes,
            "messageId": message_id,
            "message_id": message_id,
            "publishTime": published,
            "publish_time": published,
        }
        self.counts["published"] += 1
        for _ in range(2 if self._faults.duplicates else 1):
            if self._faults.reordering:
                self._background.spawn(self._queue_after(random.random() / 4, project, message, 1))
            else:
                self._backlog.put_nowait((project, message, 1))
        return message_id

    @serves("v1", "pubsub.projects.topics.publish")
    def publish(self, call: Call, project: str, topic: str) -> Json:
        self.get_topic(call, project, topic)
        messages = call.body.get("messages", [])
        if not messages or not all(each.get("data") or each.get("attributes") for each in messages):
            raise ApiError(400, "One or more messages in the publish request is empty.")
        ids = []
        for message in messages:
            data = decode_bytes(message.get("data", ""))
            ids.append(self.send(project, data, message.get("attributes", {})))
        return {"messageIds": ids}

    @serves("v1", "pubsub.projects.topics.get")
    def get_topic(self, call: Call, project: str, topic: str) -> Json:
        if topic != TOPIC:
            raise ApiError(404, f"Resource not found (resource={topic}).")
        return {"name": f"projects/{project}/topics/{topic}"}

    async def _push(
        self, session: aiohttp.ClientSession, url: str, project: str, message: Json, attempt: int
    ) -> None:
        body = {
            "message": message,
            "subscription": f"projects/{project}/subscriptions/{TOPIC}",
            "deliveryAttempt": attempt,
        }
        self.counts["delivered"] += 1
        try:
            async with session.post(url, json=body) as response:
                await response.read()
                acked = response.status in _ACKS
        except (aiohttp.ClientError, TimeoutError):
            acked = False
        if acked:
            self.counts["acked"] += 1
        else:
            back_off = min(2**attempt / 8, 8)
            self._background.spawn(self._queue_after(back_off, project, message, attempt + 1))

    async def _queue_after(self, boots: float, project: str, message: Json, attempt: int) -> None:
        await self._background.pause(boots)
        self._backlog.put_nowait((project, message, attempt))
