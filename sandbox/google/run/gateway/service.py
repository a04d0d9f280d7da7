"""The service's revisions, and Cloud Run's front end before them."""

import asyncio
import json
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial

import aiohttp
from aiohttp import web
from yarl import URL

from sandbox.engine.controls import Json
from sandbox.engine.process import drop
from sandbox.google.background import cancel
from sandbox.google.context import Context
from sandbox.google.run.checks import probe_seconds
from sandbox.google.run.gateway import haproxy
from sandbox.google.run.gateway.network import PrivateNetwork
from sandbox.google.run.record import ServiceRecord
from sandbox.google.run.service import host_skus
from sandbox.google.run.traffic import Revision
from sandbox.google.servers import Resource

_POLL_SECONDS = 0.05
_HOP_BY_HOP = {"connection", "transfer-encoding", "keep-alive", "expect"}


@dataclass
class _Instance:
    revision: Revision
    # Its URL once it has passed its probe, or None if it never will.
    started: asyncio.Future[str | None] = field(default_factory=asyncio.Future)
    is_retired: bool = False
    in_flight: int = 0
    client: aiohttp.ClientSession | None = None


class GatewayRecord(ServiceRecord):
    """A new revision starts beside the old, which ends once its last request has."""

    def __init__(
        self,
        context: Context,
        project: str,
        region: str,
        name: str,
        on_gone: Callable[[], None],
        network: PrivateNetwork,
    ) -> None:
        super().__init__(context, project, region, name, on_gone)
        cancel(self._watching)
        self._network = network
        self._instance: _Instance | None = None

    def describe(self) -> Resource:
        return replace(super().describe(), engine="proxying" if self._instance else "down")

    def stop_instances(self) -> None:
        if self._instance:
            self._instance.is_retired = True
        self._instance = None

    def start_container(self) -> None:
        raise LookupError("The gateway runs no engine")

    async def serve(self, request: web.Request, path: str, tag: str = "") -> web.StreamResponse:
        if (instance := self._instance) is None:
            return web.Response(status=503, text="Service is disabled or has no ready revision.")
        instance.in_flight += 1
        relay = asyncio.create_task(self._relay(instance, request))
        try:
            while not relay.done():
                await asyncio.wait([relay], timeout=_POLL_SECONDS)
                if request.transport is None and self._passes_disconnects(instance.revision):
                    return drop(request)
            return relay.result()
        except (aiohttp.ClientError, ConnectionError):
            return drop(request)
        finally:
            relay.cancel()
            instance.in_flight -= 1

    async def _deploy(self, revision: Revision) -> dict[str, str] | None:
        if failure := self._missing_network(revision):
            return failure
        if (config := self._config_of(revision)) is None:
            return {"reason": "SECRETS_ACCESS_CHECK_FAILED", "message": "The secret was not found"}
        if haproxy.program() is None:
            return {"message": haproxy.MISSING}
        instance = _Instance(revision)
        self.context.background.spawn(self._run(instance, config))
        try:
            if await asyncio.shield(instance.started) is None:
                message = "The user-provided container failed the configured startup probe checks."
                return {"revisionReason": "HEALTH_CHECK_CONTAINER_ERROR", "message": message}
        except asyncio.CancelledError:
            instance.is_retired = True
            raise
        self.stop_instances()
        self._instance = instance
        return None

    def _config_of(self, revision: Revision) -> str | None:
        secret = (revision.template.get("volumes") or [{}])[0].get("secret", {})
        version = (secret.get("items") or [{}])[0].get("version", "latest")
        return self.context.secrets.value(self.project, secret.get("secret", ""), version)

    async def _run(self, instance: _Instance, config: str) -> None:
        async with AsyncExitStack() as stack:
            names = await self._network.name_server(self.project).start()
            stack.callback(names.close)
            stack.callback(self._begin_billing(host_skus(instance.revision)).end)
            write = partial(self._log_line, instance.revision)
            running = await stack.enter_async_context(
                haproxy.running_haproxy(config, names.address, write)
            )
            instance.client = await stack.enter_async_context(
                aiohttp.ClientSession(
                    connector=aiohttp.TCPConnector(limit=0, force_close=True),
                    timeout=aiohttp.ClientTimeout(),
                    auto_decompress=False,
                    cookie_jar=aiohttp.DummyCookieJar(),
                )
            )
            is_up = await _probe(instance, running)
            instance.started.set_result(running.url if is_up else None)
            while is_up and (instance.in_flight or not instance.is_retired):
                await asyncio.sleep(_POLL_SECONDS)
            await asyncio.sleep(_POLL_SECONDS)  # For its last line of log.

    async def _relay(self, instance: _Instance, request: web.Request) -> web.StreamResponse:
        assert instance.client
        target = request.raw_path.removeprefix(f"/cloudrun/{self.host}") or "/"
        lost = _HOP_BY_HOP | self._network.lost
        async with instance.client.request(
            request.method,
            URL(f"{instance.started.result()}{target}", encoded=True),
            headers=[(k, v) for k, v in request.headers.items() if k.lower() not in lost],
            data=await request.read() or None,
            allow_redirects=False,
        ) as answer:
            headers = [(k, v) for k, v in answer.headers.items() if k.lower() not in _HOP_BY_HOP]
            response = web.StreamResponse(status=answer.status, headers=headers)
            await response.prepare(request)
            async for chunk in answer.content.iter_any():
                await response.write(chunk)
            return response

    def _passes_disconnects(self, revision: Revision) -> bool:
        is_http2 = revision.container.get("ports", [{}])[0].get("name") == "h2c"
        return is_http2 and "disconnects" not in self._network.lost

    def _log_line(self, revision: Revision, line: str) -> None:
        payload: Json = {"textPayload": line}
        with suppress(ValueError):
            payload = {"jsonPayload": dict(json.loads(line))}
        self._log(revision, "stdout", **payload)


async def _probe(instance: _Instance, running: haproxy.Haproxy) -> bool:
    assert instance.client
    probe = instance.revision.container.get("startupProbe", {})
    url = running.url + probe.get("httpGet", {}).get("path", "/")
    deadline = asyncio.get_running_loop().time() + probe_seconds(probe)
    while asyncio.get_running_loop().time() < deadline:
        if running.output.done() or instance.is_retired:
            return False
        with suppress(aiohttp.ClientError, TimeoutError):
            async with asyncio.timeout(1), instance.client.get(url) as answer:
                if answer.ok:
                    return True
        await asyncio.sleep(_POLL_SECONDS)
    return False
