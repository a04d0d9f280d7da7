"""An OpenAI-compatible server: vLLM, llama.cpp or any other."""

import asyncio
import json
import ssl
from collections.abc import Awaitable, Callable
from functools import cached_property
from importlib import import_module
from time import perf_counter
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import parse_qsl, urlencode, urlsplit

import aiohttp
from pydantic import BaseModel

from core.errors import BadSettings, Problem
from core.messages import Part
from core.redaction import redact
from serving.route import PROXY_STATUSES, basic_login, host_of, proxy_for, trust

if TYPE_CHECKING:
    from httpx2 import Request
    from openai import AsyncOpenAI

T = TypeVar("T")
TokenSource = Callable[[], Awaitable[str | None]]
QUICK_SECONDS = 10.0
# A Cloud Run GPU that has scaled to zero holds the request while it loads the model.
WAKING_SECONDS = 900.0
NO_SUCH_ROUTE = (404, 405, 501)
# A gateway has more ways to refuse a path that it does not know.
NO_HEALTH_ROUTE = (*NO_SUCH_ROUTE, 400, 401, 403)


class ServerError(Problem):
    code = "backend_error"

    def __init__(self, message: str, *parts: Part, status: int | None = None) -> None:
        super().__init__(message, *parts)
        self.status = status


class CredentialsRefused(ServerError):
    pass


class ModelNotServed(ServerError):
    pass


class Unreachable(ServerError):
    code = "backend_unreachable"


class NoAnswerInTime(Unreachable):
    pass


class ProxyFailed(Unreachable):
    """The server itself may be well."""


class ModelInfo(BaseModel):
    served_name: str
    # The weights behind that name.
    model: str
    max_model_len: int | None = None
    version: str | None = None
    simulated: bool = False


class Connections:
    """The connection pools that all servers share."""

    def __init__(self) -> None:
        self.http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), cookie_jar=aiohttp.DummyCookieJar()
        )
        # The backends for which vLLM has answered, which guards its list of models as it does chat.
        self.vllm_names: set[str] = set()
        self._openai: dict[str | None, AsyncOpenAI] = {}
        self._loading = asyncio.Lock()

    @cached_property
    def tls(self) -> ssl.SSLContext:
        return trust()

    async def openai(self, proxy: str | None = None) -> "AsyncOpenAI":
        async with self._loading:
            if proxy not in self._openai:
                self._openai[proxy] = await asyncio.to_thread(_load_openai, proxy)
        return self._openai[proxy]

    async def close(self) -> None:
        await self.http.close()
        for client in self._openai.values():
            await client.close()


def _load_openai(proxy: str | None) -> "AsyncOpenAI":
    from openai import AsyncOpenAI, DefaultAsyncHttpxClient
    from openai.types import Completion
    from openai.types.chat import ChatCompletionChunk

    import_module("openai.resources.chat")
    # The first chunk would build these, which takes 15 ms of an answer's time to first token.
    ChatCompletionChunk.model_rebuild()
    Completion.model_rebuild()
    http = DefaultAsyncHttpxClient(
        proxy=proxy,
        verify=trust(),
        trust_env=False,
        follow_redirects=False,
        event_hooks={"request": [_note_when_sent]},
    )
    # Given explicitly, so that the user's own OPENAI_* credentials go nowhere.
    return AsyncOpenAI(api_key="none", organization="", project="", max_retries=0, http_client=http)


async def _note_when_sent(request: "Request") -> None:
    """Loading libraries and connecting come before this moment, and are not the server's time."""

    async def trace(event: str, details: object) -> None:
        if event.endswith("send_request_headers.started"):
            request.extensions["sent"] = perf_counter()

    request.extensions["trace"] = trace


class ModelServer:
    def __init__(
        self, connections: Connections, name: str, url: str, model: str | None, token: TokenSource
    ) -> None:
        parts = urlsplit(url)
        origin, path = f"{parts.scheme}://{host_of(parts)}", parts.path.rstrip("/")
        self.name = name
        # These two can be shown: a password or a key in the URL is kept apart.
        self.root = origin + path.removesuffix("/v1")
        self.url = origin + (path or "/v1")
        self.query = dict(parse_qsl(parts.query))
        self._login = basic_login(parts)
        self._connections = connections
        self._model = model
        self._token = token

    @property
    def chat_url(self) -> str:
        """Never to be shown, since its query may hold a key."""
        return f"{self.url}/chat/completions?{urlencode(self.query)}".removesuffix("?")

    @cached_property
    def proxy(self) -> str | None:
        try:
            return proxy_for(self.url)
        except ValueError as error:
            raise BadSettings(str(error)) from None

    async def headers(self) -> dict[str, str]:
        """Ask again during long work, since an ID token expires."""
        token = await self._token()
        value = f"Bearer {token}" if token else self._login
        return {"Authorization": value} if value else {}

    async def client(self) -> "AsyncOpenAI":
        shared = await self._connections.openai(self.proxy)
        return shared.with_options(base_url=self.url, default_query=self.query)

    async def require_healthy(self, timeout: float = QUICK_SECONDS) -> None:
        """Generates nothing, so a hung engine passes. It does wake a sleeping Cloud Run service."""
        status, body = await self._request(f"{self.root}/health", timeout)
        if status in NO_HEALTH_ROUTE:
            status, body = await self._request(f"{self.url}/models", timeout)
        if status != 200:
            raise self.refusal(status, body)

    async def require_ready(self, timeout: float = QUICK_SECONDS) -> None:
        """Healthy, takes our credentials and serves our model: in one round trip, with no tokens.

        Afterwards `served_name` needs no request. A hung engine still passes.
        """
        headers, known = await self.headers(), self._connections.vllm_names
        urls = [f"{self.url}/models", f"{self.root}/health"]
        if self.name not in known:
            # llama.cpp lists its models to anyone. A GET of chat meets its check of the key.
            urls.append(f"{self.url}/chat/completions")
        listing, *others = await asyncio.gather(
            *(self._request(url, timeout, headers=headers) for url in urls), return_exceptions=True
        )
        if isinstance(listing, BaseException):
            raise listing
        if isinstance(others[0], NoAnswerInTime):
            raise others[0]
        # Some servers hang up on a path that they do not know.
        health, *chat = [(404, "") if isinstance(one, BaseException) else one for one in others]
        if health[0] not in (200, *NO_HEALTH_ROUTE):
            raise self.refusal(*health)
        listed = self._chosen_model(*listing)
        if chat and chat[0][0] == 401:
            raise self.refusal(*chat[0])
        if listing[0] != 200 and health[0] != 200 and not (chat and chat[0][0] == 405):
            raise self.refusal(*listing)
        self._model = str(listed["id"])
        if listed.get("owned_by") == "vllm":
            known.add(self.name)

    async def served_name(self, timeout: float = QUICK_SECONDS) -> str:
        self._model = self._model or str((await self._listed_model(timeout))["id"])
        return self._model

    async def describe(self, timeout: float = QUICK_SECONDS) -> ModelInfo:
        listed = await self._listed_model(timeout)
        version = await self._optional("/version")
        # llama.cpp tells these two in /props alone.
        context = _field(listed, "max_model_len", int)
        properties = {} if context else await self._optional("/props")
        defaults = _field(properties, "default_generation_settings", dict) or {}
        return ModelInfo(
            served_name=listed["id"],
            model=_field(listed, "root", str) or listed["id"],
            max_model_len=context or _field(defaults, "n_ctx", int),
            version=_field(version, "version", str) or _field(properties, "build_info", str),
            simulated=bool(version.get("simulated")),
        )

    async def count_tokens(self, text: str) -> int | None:
        """Without the chat template. None if the server cannot count."""
        body = {"model": await self.served_name(), "prompt": text, "content": text}
        tokens = (await self._optional("/tokenize", body)).get("tokens")
        return len(tokens) if isinstance(tokens, list) else None

    async def metrics_text(self, timeout: float = QUICK_SECONDS) -> str:
        status, body = await self._request(f"{self.root}/metrics", timeout)
        if status in NO_SUCH_ROUTE:
            raise ServerError(f"{self.name} publishes no metrics.", status=status)
        if status != 200:
            raise self.refusal(status, body)
        return body

    def refusal(self, status: int, body: str) -> ServerError:
        document = _object(body)
        # A model server explains itself in JSON, and a proxy does not.
        if (
            self.proxy
            and self.url.startswith("http:")
            and status in PROXY_STATUSES
            and not document
        ):
            return self.proxy_failure(f"answered HTTP {status}", status)
        if status in (401, 403):
            message = f"{self.name} refused our credentials (HTTP {status})."
            return CredentialsRefused(message, status=status)
        error = document.get("error", body)
        reason = error.get("message", "") if isinstance(error, dict) else str(error)
        said = " ".join(redact(str(reason)[:2000]).split())[:400]
        message = f"{self.name} answered HTTP {status}{': ' if said else '.'}{said}"
        return ServerError(message, status=status)

    def proxy_failure(self, what: str, status: int | None = None) -> ProxyFailed:
        return ProxyFailed(
            f"The proxy at {host_of(urlsplit(self.proxy or ''))} {what}, so {self.name} was not"
            " reached. If it needs no proxy, add its host to NO_PROXY.",
            status=status,
        )

    def no_connection(self, error: BaseException) -> Unreachable:
        """The same words for a connection that could not be made, whichever library tried."""
        cause: BaseException | None = error
        while cause and not isinstance(cause, ssl.SSLError):
            cause = cause.__cause__ or cause.__context__
        if cause:
            return Unreachable(f"{self.name} failed the TLS check: {cause}")
        if self.proxy:
            return self.proxy_failure("takes no connection")
        return Unreachable(f"Nothing answers at {self.root}.")

    def dropped(self) -> Unreachable:
        via = f" through the proxy at {host_of(urlsplit(self.proxy))}" if self.proxy else ""
        return Unreachable(f"The connection to {self.name}{via} was dropped.")

    async def _listed_model(self, timeout: float) -> dict[str, Any]:
        return self._chosen_model(*await self._request(f"{self.url}/models", timeout))

    def _chosen_model(self, status: int, body: str) -> dict[str, Any]:
        if self._model and status in NO_SUCH_ROUTE:
            return {"id": self._model}
        if status != 200:
            raise self.refusal(status, body)
        listed = _field(_object(body), "data", list) or []
        entries = (each for each in listed if isinstance(each, dict))
        models = {each["id"]: each for each in entries if isinstance(each.get("id"), str)}
        if not models:
            raise ModelNotServed(f"{self.name} lists no model at {self.url}/models.")
        if self._model and self._model not in models:
            raise ModelNotServed(f"{self.name} serves {', '.join(models)}, not {self._model}.")
        return models[self._model or next(iter(models))]

    async def _optional(self, path: str, body: object = None) -> dict[str, Any]:
        try:
            status, text = await self._request(f"{self.root}{path}", QUICK_SECONDS, body)
        except Unreachable:  # Some servers hang up on a path that they do not know.
            return {}
        return _object(text) if status == 200 else {}

    async def _request(
        self, url: str, timeout: float, body: object = None, headers: dict[str, str] | None = None
    ) -> tuple[int, str]:
        try:
            async with self._connections.http.request(
                "GET" if body is None else "POST",
                url,
                json=body,
                params=self.query,
                headers=await self.headers() if headers is None else headers,
                proxy=self.proxy,
                ssl=self._connections.tls if url.startswith("https:") else True,
                timeout=aiohttp.ClientTimeout(total=timeout),
                allow_redirects=False,
            ) as response:
                return response.status, await response.text(errors="replace")
        except TimeoutError:
            raise NoAnswerInTime(f"{self.name} did not answer within {timeout:g} s.") from None
        except aiohttp.ClientHttpProxyError as error:
            raise self.proxy_failure(f"answered HTTP {error.status}", error.status) from None
        except aiohttp.ClientConnectorError as error:
            raise self.no_connection(error) from None
        except aiohttp.ClientError:
            raise self.dropped() from None


def _object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def _field(document: dict[str, Any], key: str, kind: type[T]) -> T | None:
    """A server may say anything, and what is of another type stays unknown."""
    value = document.get(key)
    return value if isinstance(value, kind) else None
