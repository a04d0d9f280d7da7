"""Servers that have chat, and little else of what vLLM has."""

from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from serving.metrics import read_load
from serving.server import ServerError

MODELS = {"/v1/models": {"data": [{"id": "gemma"}]}}


@asynccontextmanager
async def plain_server(routes, otherwise):
    async def handle(request):
        if request.path in routes:
            return web.json_response(routes[request.path])
        if otherwise == "hang up":
            request.transport.close()
            return web.Response()
        return web.Response(status=otherwise)

    async with RawTestServer(handle) as http:
        yield str(http.make_url("/v1"))


@pytest.mark.parametrize("otherwise", [400, 403, 404, 405, 501])
async def test_without_a_health_route_the_list_of_models_decides(reach, otherwise):
    async with plain_server(MODELS, otherwise) as url:
        await reach(url).require_healthy()
    async with plain_server({}, otherwise) as url:
        with pytest.raises(ServerError, match=str(otherwise)):
            await reach(url).require_healthy()


async def test_a_failing_health_route_outweighs_the_list_of_models(reach):
    async with plain_server(MODELS, 503) as url:
        with pytest.raises(ServerError, match="503"):
            await reach(url).require_healthy()


@pytest.mark.parametrize("otherwise", [404, 501, "hang up"])
async def test_what_only_optional_routes_tell_stays_unknown(reach, otherwise):
    async with plain_server(MODELS, otherwise) as url:
        info = await reach(url).describe()
        assert (info.model, info.version, info.max_model_len) == ("gemma", None, None)
        assert await reach(url).count_tokens("Hi") is None


@pytest.mark.parametrize("odd", [None, ["a"], {"n_ctx": "many"}, 0.5])
async def test_a_fact_of_an_odd_type_stays_unknown(reach, odd):
    routes = {
        "/v1/models": {"data": [{"id": odd}, {"id": "gemma", "root": odd, "max_model_len": odd}]},
        "/version": {"version": odd},
        "/props": {"default_generation_settings": odd, "build_info": odd},
    }
    async with plain_server(routes, 404) as url:
        info = await reach(url).describe()
        assert (info.model, info.version, info.max_model_len) == ("gemma", None, None)
    async with plain_server({"/v1/models": {"data": odd}}, 404) as url:
        with pytest.raises(ServerError, match="lists no model"):
            await reach(url).describe()


async def test_a_model_named_in_the_config_needs_no_list_of_models(reach):
    async with plain_server({}, 404) as url:
        assert (await reach(url, "named").describe()).served_name == "named"


def test_a_metric_that_is_not_a_number_is_unknown():
    load = read_load(
        "llamacpp:predicted_tokens_seconds nan\n"
        "llamacpp:requests_deferred +Inf\n"
        "llamacpp:requests_processing 2\n"
    )
    assert (load.tokens_per_second, load.waiting, load.running) == (None, None, 2)
