"""Hugging Face, as far as pinning a model and copying its files need it."""

import hashlib
import re

from aiohttp import web

from sandbox.engine.process import drop
from sandbox.google.faults import Faults
from sandbox.google.storage import MODEL_FILES

_FILES = {**MODEL_FILES, "tokenizer.json": b"{}", "README.md": b"", "onnx/model.json": b"{}"}


class HuggingFace:
    def __init__(self, faults: Faults) -> None:
        self._faults = faults

    def add_routes(self, app: web.Application) -> None:
        app.router.add_get("/api/models/{owner}/{name}/revision/{revision}", self._describe)
        app.router.add_get("/{owner}/{name}/resolve/{commit}/{file}", self._download)

    async def _describe(self, request: web.Request) -> web.Response:
        _refuse_a_token(request)
        if self._faults.take_fault("hub.describe"):
            raise web.HTTPTooManyRequests
        model = "{owner}/{name}".format_map(request.match_info)
        commit = request.match_info["revision"]
        if not re.fullmatch(r"[0-9a-f]{40}", commit):
            commit = hashlib.sha1(f"{model}@{commit}".encode(), usedforsecurity=False).hexdigest()
        files = [
            {"rfilename": name} | ({"size": len(data)} if "blobs" in request.query else {})
            for name, data in _FILES.items()
        ]
        return web.json_response({"id": model, "sha": commit, "siblings": files})

    async def _download(self, request: web.Request) -> web.Response:
        _refuse_a_token(request)
        name = request.match_info["file"]
        if name not in _FILES:
            raise web.HTTPNotFound
        fault = self._faults.take_fault(f"hub.{name}")
        if fault == "drop":
            half = web.StreamResponse(headers={"Content-Length": str(len(_FILES[name]))})
            await half.prepare(request)
            await half.write(_FILES[name][:1])
            return drop(request)
        if fault:
            raise web.HTTPTooManyRequests
        return web.Response(body=_FILES[name])


def _refuse_a_token(request: web.Request) -> None:
    """It has issued none, so one that arrives was meant for the real hub."""
    if "Authorization" in request.headers:
        raise web.HTTPUnauthorized
