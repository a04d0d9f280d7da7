"""No cold start of Cloud Run depends on Hugging Face, which limits its shared addresses."""

import pytest

from tests.deploy.stories import calls, says

BUCKET, TOKEN = "team-gemma-ops-weights", "hf_" + "a" * 34
pytestmark = pytest.mark.config(cloud={"bucket": BUCKET})


async def test_the_weights_are_copied_once_with_no_token_through_refusals_and_a_broken_download(
    world, monkeypatch
):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    await world.services.google.secrets.store("hf-token", TOKEN)
    faults = world.cloud.faults
    faults.hub_limits_cloud_run = True
    faults.fail_calls("hub.describe", 429)
    faults.fail_calls("hub.model.safetensors", "drop")
    faults.fail_calls("hub.tokenizer.json", 429)

    card = await says(world, "deploy cloudrun", "cloudrun is ready")
    assert "Hugging Face" not in card.text and not faults.failing_calls
    copied = {
        name.split("/")[-1]: data for name, data in world.cloud.storage.buckets[BUCKET].items()
    }
    assert list(copied) == ["model.safetensors", "tokenizer.json", "config.json"]
    assert copied["model.safetensors"] == b"simulated weights"

    world.cloud.scale_to_zero("cloudrun")
    assert "error" not in await world.json("ask --on cloudrun hello")
    uploads = len(calls(world, "objects.insert"))
    await world.deploy("cloudrun --name second")
    assert len(calls(world, "objects.insert")) == uploads


async def test_a_bot_that_may_not_write_to_the_bucket_still_deploys_and_says_what_is_at_risk(world):
    world.cloud.faults.denied = {"storage.objects.create"}
    card = await says(world, "deploy cloudrun", "cloudrun is ready")
    assert "Hugging Face often refuses" in card.text

    world.cloud.faults.hub_limits_cloud_run = True
    assert "429" in str((await world.json("deploy cloudrun --name second"))["error"])
