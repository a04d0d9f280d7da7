"""`--env`, from what is typed to what the server runs with."""

import pytest

from deploy.planning.validation import check_env

SET = "VLLM_USE_DEEP_GEMM=0"


@pytest.mark.parametrize(
    "typed",
    [
        *("HF_TOKEN=abc", "VLLM_API_KEY=abc", "LD_PRELOAD=x", "VLLM_SERVER_DEV_MODE=1"),
        *("VLLM_ALLOW_INSECURE_SERIALIZATION=1", "VLLM_USE_DEEP_GEMM", "MAX_JOBS=$(id)"),
        *("MAX_JOBS=/tmp/x", "MAX_JOBS=a=b", f"MAX_JOBS=hf_{'a1B2' * 9}", f"{SET} PATH=x"),
    ],
)
def test_only_a_switch_or_a_limit_can_be_set(typed):
    with pytest.raises(ValueError, match="give"):
        check_env(typed)


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["l4", "cloudrun-l4"])
async def test_a_variable_reaches_the_server_and_a_rollback_takes_it_away(world, preset):
    async def variables():
        """As Google has them."""
        backend = await world.services.fleet.find("a")
        (seen,) = await world.services.observer.look([backend])
        return seen.status.spec.env

    await world.deploy(f"{preset} --name a --env {SET}")
    await world.json("update a --env MAX_JOBS=2 --in-place")
    assert await variables() == (SET, "MAX_JOBS=2")
    await world.json("rollback a --in-place")
    assert await variables() == (SET,)
