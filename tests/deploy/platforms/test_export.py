import re
import subprocess

import pytest
import yaml

from core.settings import load_settings
from deploy.planning.export import as_gcloud, as_gke
from deploy.planning.presets import PRESETS
from deploy.platforms.bodies import startup_script
from deploy.platforms.engine import flags_of
from tests.deploy.cloud import engine_args, order_of
from tests.programs import require_program

SETTINGS = load_settings({"GOOGLE_CLOUD_PROJECT": "project"})
AWKWARD = ("--override-generation-config", '{"a":"it\'s $(mkdir ran)","b":"||"}', "--seed", "1|")


def run_export(order, folder):
    """The flags that a stub in gcloud's place is given."""
    stubs = f"""
        gcloud() {{ printf '%s\\0' "$@"; }}
        mktemp() {{ echo "{folder}"; }}
        cat() {{ "{require_program("cat")}"; }}
    """
    done = subprocess.run(
        [require_program("bash"), "-c", stubs + as_gcloud([order], SETTINGS)],
        env={"PATH": str(folder)},
        cwd=folder,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    words = done.stdout.split("\0")[:-1]
    return {word.partition("=")[0]: word.partition("=")[2] for word in words}


@pytest.mark.parametrize(
    ("preset", "expected"),
    [
        ("l4", {"--no-address": "", "--provisioning-model": "SPOT", "--zone": "us-central1-a"}),
        ("v5e", {"--internal-ips": "", "--provisioning-model": "flex-start"}),
    ],
)
def test_a_server_is_exported_with_the_script_and_arguments_that_deploy_sends(
    tmp_path, preset, expected
):
    order = order_of(preset, engine_args=AWKWARD)
    flags = run_export(order, tmp_path)

    assert flags.items() >= {**expected, "--max-run-duration": "18000s"}.items()
    assert flags["--metadata-from-file"] == "startup-script=startup.sh,vllm-args=vllm-args"
    assert (tmp_path / "startup.sh").read_text() == startup_script()
    assert (tmp_path / "vllm-args").read_text().split("\n") == engine_args(order.spec)
    assert f"vllm-image={order.spec.image}" in flags["--metadata"].split(",")
    assert "installation" not in flags["--labels"]


def test_cloud_run_arguments_survive_gclouds_splitting(tmp_path):
    order = order_of("cloudrun", model="gs://weights/gemma-4-31B-it", engine_args=AWKWARD)
    flags = run_export(order, tmp_path)

    separator, joined = re.fullmatch(r"\^(.+?)\^(.*)", flags["--args"]).groups()
    words = joined.split(separator)
    assert words[:2] == ["serve", order.spec.model]
    assert flags_of(words) == flags_of(engine_args(order.spec))
    assert len(set(words)) == len(words)
    assert "--no-allow-unauthenticated" in flags
    assert (flags["--min-instances"], flags["--vpc-egress"]) == ("0", "all-traffic")


@pytest.mark.parametrize("preset", PRESETS)
def test_on_gke_the_engine_its_probes_and_the_service_agree_on_the_port(preset):
    order = order_of(preset)
    deployment, service = yaml.safe_load_all(as_gke([order], load_settings({})))
    pod = deployment["spec"]["template"]
    [container] = pod["spec"]["containers"]

    assert container["args"] == engine_args(order.spec)
    ports = {
        int(container["args"][container["args"].index("--port") + 1]),
        container["startupProbe"]["httpGet"]["port"],
        container["readinessProbe"]["httpGet"]["port"],
        service["spec"]["ports"][0]["targetPort"],
    }
    assert len(ports) == 1
    assert service["spec"]["selector"] == pod["metadata"]["labels"]
    chip = "google.com/tpu" if preset.startswith("v") else "nvidia.com/gpu"
    chips = int(container["args"][container["args"].index("--tensor-parallel-size") + 1])
    assert container["resources"]["limits"] == {chip: chips}
