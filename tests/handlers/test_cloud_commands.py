"""`quota`, `models`, `models copy` and `token`."""

import subprocess

import pytest

from sandbox.server import PROJECT
from tests.programs import require_program

TOKEN = "hf_" + "AbCdEfGhIjKlMnOpQ" * 2


def everything_recorded(world):
    files = [path.read_bytes() for path in world.folder.rglob("*") if path.is_file()]
    assert len(files) > 1 or "sqlite" not in world.environment["DATABASE_URL"]
    return repr((files, [vars(call) for call in world.slack.calls]))


async def test_quota_shows_spot_and_on_demand_apart_and_what_could_not_be_read(world):
    await world.deploy("l4")
    quotas = (await world.json("quota"))["quotas"]
    used = [(q["location"], q["spot"]) for q in quotas if q["usage"] and q["chip"] == "L4"]
    assert used == [("us-central1", True)]
    assert {quota["kind"] for quota in quotas} == {"gce", "tpu", "cloudrun"}

    world.cloud.faults.disabled_apis = {"cloudquotas.googleapis.com"}
    world.cloud.faults.no_quota = {"global"}
    answer = await world.answer(await world.member.types("/gemma quota"), "not capacity")
    assert "No GPU VM can start" in answer.text
    assert "us-east4" in answer.text
    assert "enable cloudquotas.googleapis.com" in answer.text

    world.cloud.faults.denied = {"compute.*"}
    assert "Grant roles/compute" in (await world.json("quota"))["error"]["message"]


@pytest.mark.config(cloud={"bucket": "weights"})
async def test_models_lists_the_family_the_bucket_and_the_registry(world):
    world.cloud.storage.stage_model("weights", "gemma/gemma-4-E2B-it")
    world.cloud.storage.put("weights", "notes/readme.txt", b"not a model")
    world.cloud.vertex.register(PROJECT, "us-east4", "tuned <!channel>", "gs://weights/tuned")

    listed = await world.json("models")
    fits = {member["model"]: member["fits"] for member in listed["family"]}
    assert {"l4", "v5e", "cloudrun"} <= set(fits["google/gemma-4-E2B-it"])
    assert {"cloudrun", "v6e --size v6e-4"} <= set(fits["google/gemma-4-31B-it"])
    assert "l4" not in fits["google/gemma-4-31B-it"]
    assert [model["uri"] for model in listed["bucket"]] == ["gs://weights/gemma/gemma-4-E2B-it"]

    answer = await world.answer(await world.member.types("/gemma models --bucket absent"), "31B")
    assert "There is no bucket named absent" in answer.text
    assert "gs://weights/tuned" in answer.text
    assert not answer.pings


async def test_without_a_project_the_family_is_listed_and_the_rest_says_what_it_needs(bare_world):
    del bare_world.environment["GOOGLE_CLOUD_PROJECT"]
    await bare_world.start_bot()
    listed = await bare_world.json("models")
    assert listed["family"]
    assert (listed["bucket"], listed["registry"], listed["unread"]) == (None, None, [])
    for command in ("quota", "token"):
        assert "GOOGLE_CLOUD_PROJECT" in (await bare_world.json(command))["error"]["message"]
    assert bare_world.cloud.calls == []


@pytest.mark.config(cloud={"bucket": "weights"})
async def test_the_copy_commands_stage_weights_where_the_deploy_that_follows_finds_them(world):
    copy = await world.json("models copy e2b")
    stubs = 'pip() { :; }; hf() { echo "/my cache/$2"; }; gcloud() { printf "%s\\n" "$@"; }\n'
    script = [require_program("bash"), "-c", stubs + "\n".join(copy["commands"])]
    done = subprocess.run(script, env={"PATH": "/absent"}, capture_output=True, text=True)  # noqa: ASYNC221
    source, destination = done.stdout.splitlines()[-2:]
    assert (source, destination) == ("/my cache/google/gemma-4-E2B-it", copy["destination"])

    world.cloud.storage.stage_model("weights", destination.removeprefix("gs://weights/"))
    await world.deploy(copy["deploy"].removeprefix("deploy "))
    assert (await world.json("ask hello"))["answer"]

    asked = await world.member.types("/gemma models copy 31B --source garden")
    answer = await world.answer(asked, "gs://vertex-model-garden-public-us/gemma4/gemma-4-31B-it")
    assert "--model gs://weights/gemma-4-31B-it" in answer.text


async def test_a_copy_that_cannot_work_is_refused(world):
    for line, words in {
        "e2b": "--bucket",
        "'a/b; ls' --bucket weights": "cannot be",
        "e2b --bucket 'w$(ls)'": "bucket's name",
        "gs://weights/x --bucket weights": "in a bucket already",
        "someone/tuned --bucket weights --source garden": "only Google's",
    }.items():
        assert words in (await world.json(f"models copy {line}"))["error"]["message"]


async def test_the_token_goes_from_the_form_to_secret_manager_and_nowhere_else(world, caplog):
    await world.operator.types("/gemma token")
    await world.operator.submits("my password")
    assert "not a Hugging Face token" in str(world.operator.modal.errors)
    assert not world.cloud.secrets.latest(PROJECT, "hf-token")

    await world.answer(await world.operator.submits(f" {TOKEN} "), "token stored")
    assert world.cloud.secrets.latest(PROJECT, "hf-token") == TOKEN
    audit = await world.json("audit")
    assert {event["outcome"] for event in audit["events"]} == {"failed", "done"}
    recorded = everything_recorded(world) + caplog.text + str(audit)
    assert TOKEN not in recorded
    assert "my password" not in recorded


async def test_a_token_typed_with_the_command_is_refused_and_not_recorded(world, caplog):
    for words in (TOKEN, f"--token {TOKEN}", f"--token={TOKEN}"):
        await world.answer(await world.operator.types(f"/gemma token {words}"), "Do not type")
    await world.answer(await world.member.types("/gemma token"), "operator")
    assert world.member.modal is None
    assert world.cloud.calls == []
    assert TOKEN not in everything_recorded(world) + caplog.text + str(await world.json("audit"))


@pytest.mark.slow
async def test_the_cli_reads_the_token_from_its_input(world):
    done = await world.cli("token --json", stdin=f"{TOKEN}\n")
    assert (done.code, done.json["secret"]) == (0, "hf-token")
    assert world.cloud.secrets.latest(PROJECT, "hf-token") == TOKEN
    assert TOKEN not in done.out + done.err


@pytest.mark.config(cloud={"regions": ["us-east1"]})
async def test_a_zone_that_we_may_not_look_into_does_not_stop_a_search(world):
    # There is no us-east1-a, which Google words as a refusal, to the order and to a look alike.
    error = (await world.json("deploy v5e --spot"))["error"]
    assert error["code"] == "no_capacity" and "us-east1-c" in str(error)
    assert (await world.json("status"))["backends"] == []


async def test_a_stock_out_on_cloud_run_is_called_one_and_leaves_nothing(world):
    world.cloud.faults.switch("stockout", True)
    assert (await world.json("deploy cloudrun"))["error"]["code"] == "no_capacity"
    assert world.cloud.resources() == []
