"""Cloud Storage, as far as listing, reading and copying model weights needs it."""

import base64
import hashlib
import json
import re
import secrets

from aiohttp import web

from sandbox.engine.controls import Json
from sandbox.google.errors import ApiError
from sandbox.google.policies import WEIGHTS_BUCKET_SUFFIX, Policies
from sandbox.google.rest import Call, page, serves
from sandbox.google.values import rfc3339

# vLLM's streamer reads the bucket's metadata before its objects.
_TO_STREAM = {"roles/storage.bucketViewer", "roles/storage.objectViewer"}
_CONFIG = {"architectures": ["Gemma4ForConditionalGeneration"], "model_type": "gemma4"}
MODEL_FILES = {
    "config.json": json.dumps(_CONFIG).encode(),
    "model.safetensors": b"simulated weights",
}
UPLOAD_PATH = "/resumable-uploads/{id}"
_MAX_PAGE = 1000
_GLOB = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]", "{": "(", ",": "|", "}": ")"}


class Storage:
    def __init__(self, policies: Policies) -> None:
        self._policies = policies
        self.buckets: dict[str, dict[str, bytes]] = {}
        self._uploads: dict[str, tuple[str, str, int]] = {}
        self._created = rfc3339()

    def put(self, bucket: str, name: str, data: bytes) -> None:
        self.buckets.setdefault(bucket, {})[name] = data

    def stage_model(self, bucket: str, folder: str) -> None:
        for name, data in MODEL_FILES.items():
            self.put(bucket, f"{folder}/{name}", data)

    def holds_model(self, uri: str) -> bool:
        """Whether the model is there, and the servers have the roles to read it."""
        if not _TO_STREAM.issubset(self._policies.roles("server", "weights")):
            return False
        bucket, _, name = f"{uri.removeprefix('gs://').rstrip('/')}/config.json".partition("/")
        return uri.startswith("gs://") and name in self.buckets.get(bucket, {})

    @serves("v1", "storage.buckets.get")
    def get_bucket(self, call: Call, bucket: str) -> Json:
        self._objects(bucket)
        return {"kind": "storage#bucket", "id": bucket, "name": bucket, "location": "US"}

    @serves("v1", "storage.objects.list")
    def list_objects(self, call: Call, bucket: str) -> Json:
        prefix, delimiter = call.query.get("prefix", ""), call.query.get("delimiter")
        names, folders = [], set()
        wanted = _glob(call.query.get("matchGlob", "**"))
        for name in sorted(self._objects(bucket)):
            if not (name.startswith(prefix) and wanted.fullmatch(name)):
                continue
            rest = name.removeprefix(prefix)
            if delimiter and delimiter in rest:
                folders.add(prefix + rest.partition(delimiter)[0] + delimiter)
            else:
                names.append(name)
        call.query["maxResults"] = str(min(int(call.query.get("maxResults", _MAX_PAGE)), _MAX_PAGE))
        reply = page(call, "items", names)
        if "items" in reply:
            reply["items"] = [self._describe(bucket, name) for name in reply["items"]]
        if folders:
            reply["prefixes"] = sorted(folders)
        return {"kind": "storage#objects", **reply}

    @serves("v1", "storage.objects.get")
    @serves("v1", "storage.objects.get", route="GET /download/storage/v1/b/{bucket}/o/{name}")
    def get_object(self, call: Call, bucket: str, name: str) -> Json | web.Response:
        if name not in self._objects(bucket):
            raise ApiError(404, f"No such object: {bucket}/{name}")
        described = self._describe(bucket, name)
        if call.query.get("alt") != "media":
            return described
        headers = {"x-goog-hash": f"md5={described['md5Hash']}", "x-goog-generation": "1"}
        return web.Response(body=self.buckets[bucket][name], headers=headers)

    @serves(
        "v1",
        "storage.objects.insert",
        "storage.objects.create",
        route="POST /upload/storage/v1/b/{bucket}/o",
    )
    def begin_upload(self, call: Call, bucket: str) -> web.Response:
        name, identity = call.query.get("name"), secrets.token_hex()
        if call.query.get("uploadType") != "resumable" or not name:
            raise ApiError(400, "The sandbox takes only resumable uploads, with a name.")
        if name in self._objects(bucket):
            raise ApiError(403, "Permission 'storage.objects.delete' denied on resource.")
        self._uploads[identity] = (bucket, name, int(call.headers["X-Upload-Content-Length"]))
        location = f"http://{call.headers['Host']}{UPLOAD_PATH.format(id=identity)}"
        return web.Response(headers={"Location": location})

    async def receive(self, request: web.Request) -> web.Response:
        bucket, name, size = self._uploads.pop(request.match_info["id"])
        try:
            data = await request.read()
        except ConnectionError:
            data = b""
        if len(data) != size:
            raise web.HTTPBadRequest
        self.put(bucket, name, data)
        return web.json_response(self._describe(bucket, name))

    def _objects(self, bucket: str) -> dict[str, bytes]:
        if bucket.endswith(WEIGHTS_BUCKET_SUFFIX):
            self.buckets.setdefault(bucket, {})
        if bucket not in self.buckets:
            raise ApiError(404, "The specified bucket does not exist.")
        return self.buckets[bucket]

    def _describe(self, bucket: str, name: str) -> Json:
        data = self.buckets[bucket][name]
        return {
            "kind": "storage#object",
            "bucket": bucket,
            "name": name,
            "generation": "1",
            "size": str(len(data)),
            "md5Hash": base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode(),
            "timeCreated": self._created,
            "updated": self._created,
        }


def _glob(pattern: str) -> re.Pattern[str]:
    """Wildcards and braces. The sandbox knows no character classes."""
    tokens = re.findall(r"\*\*/?|.", pattern)
    return re.compile("".join(_GLOB.get(token) or re.escape(token) for token in tokens), re.DOTALL)
