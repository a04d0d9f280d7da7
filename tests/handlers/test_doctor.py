import re
from pathlib import Path

import pytest

from core.slack.client import SlackError
from deploy.platforms.gce.series import SERIES
from deploy.tunnel import IAP_RANGE
from handlers.doctor import project, roles
from handlers.doctor.report import found_by
from handlers.doctor.slack import passing_fault
from sandbox.server import PROJECT
from sandbox.slack import (
    BOT,
    ON_CALL,
    ON_CALL_GROUP,
    OPS,
    SRE_GROUP,
    UNJOINED_PRIVATE,
    UNJOINED_PUBLIC,
)
from tests.iam import GRANTED
from tests.world.function import running_function

pytestmark = pytest.mark.config(access={"operators": [SRE_GROUP], "on_call": [ON_CALL_GROUP]})
VMS = ", ".join(each.preset["preset"] for each in SERIES if each.preset)
NEWER_VMS = ", ".join(e.preset["preset"] for e in SERIES if e.preset and e.is_in_cloud_quotas)
SERVERS = f"gemma-ops-server@{PROJECT}.iam.gserviceaccount.com"
INFRA = Path(__file__).parents[2] / "infra"


def by_name(report):
    return {check["name"]: check for check in report["checks"]}


def said(check):
    return " ".join(filter(None, (check["detail"], check["fix"], check["command"])))


async def assert_finds(world, *expected, line="doctor"):
    return assert_says(await world.json(line), *expected)


def assert_says(report, name, outcome, *words):
    check = by_name(report)[name]
    assert check["outcome"] == outcome, check
    assert all(word in said(check) for word in words), check
    assert all(each["fix"] for each in report["checks"] if each["outcome"] in ("failed", "warning"))
    assert outcome != "failed" or name in report["error"]["message"]
    return report


async def test_a_sound_installation_passes_in_slack_and_no_gpu_is_woken(world):
    await world.deploy("l4")
    await world.deploy("cloudrun")
    world.cloud.scale_to_zero("cloudrun")
    await assert_finds(world, "Hugging Face token", "warning", "cold start of gemma-cloudrun")
    await world.services.google.secrets.store("hf-token", "hf_" + "a" * 34)
    reply = await world.answer(await world.operator.types("/gemma doctor"), "checks passed")
    assert "3 operators, 2 of them on call" in reply.text
    assert re.search(r"Backend l4\W+ready", reply.text)
    assert "default-allow-internal" in reply.text and "from-tunnel" not in reply.text
    assert re.search(r"Weights bucket\W+skipped", reply.text)
    assert world.cloud.wakes("cloudrun") == 0


@pytest.mark.config(cloud={"tunnel": True, "service_account": SERVERS})
async def test_each_fault_of_the_project_is_found_with_its_fix(world):
    faults = world.cloud.faults
    assert {each["outcome"] for each in (await world.json("doctor"))["checks"]} == {"ok", "skipped"}

    faults.disabled_apis = {"tpu.googleapis.com"}
    faults.denied = {"tpu.nodes.create", "iap.*", "iam.*", "dns.*", "secretmanager.*"}
    faults.missing_subnets, faults.missing_nat = {"us-west4"}, {"us-east4"}
    faults.missing_firewall, faults.no_quota, faults.sink = True, {"global"}, "disabled"
    report = await world.json("doctor")
    assert_says(report, "APIs", "failed", f"enable tpu.googleapis.com --project {PROJECT}")
    assert_says(
        report, "Permissions", "failed", "--role roles/tpu.admin", "--role roles/iap.tunnel"
    )
    assert_says(report, "Server identity", "failed", f"add-iam-policy-binding {SERVERS}")
    assert_says(report, "DNS zone", "failed", "roles/dns.admin")
    assert_says(report, "Hugging Face token", "failed", "roles/secretmanager")
    assert_says(report, "Network", "failed", "no subnet named default in us-west4.")
    assert_says(report, "NAT", "failed", "None in us-east4,", "gemma-ops-nat --region us-east4")
    assert_says(report, "Firewall", "failed", f"--source-ranges {IAP_RANGE}")
    assert_says(report, "Quota", "warning", f"None for {VMS} ", "GPUS_ALL_REGIONS")
    assert_says(report, "Log sink", "failed", "--no-disabled")
    reply = await world.answer(await world.operator.types("/gemma doctor"), "9 checks failed")
    assert all(each["command"] in reply.text for each in report["checks"] if each["command"])

    faults.disabled_apis, faults.denied = {"serviceusage.googleapis.com"}, set()
    faults.missing_network, faults.no_quota, faults.sink = True, {"*"}, "missing"
    report = await world.json("doctor")
    assert_says(report, "APIs", "failed", "enable serviceusage")
    assert_says(report, "Network", "failed", "no network named default")
    assert_says(report, "NAT", "skipped", "the network check failed")
    assert_says(report, "Quota", "failed", f"None for {VMS}, v5e, v6e")
    assert_says(report, "Log sink", "warning", "no log alert arrives")

    faults.sink = "edited"
    faults.fail_calls("cloudresourcemanager.*", 429)
    report = await assert_finds(world, "Log sink", "warning", "Its filter")
    assert_says(report, "Permissions", "failed", "again in a minute")


@pytest.mark.config(cloud={"service_account": SERVERS, "bucket": f"{PROJECT}-gemma-ops-weights"})
async def test_a_role_that_the_servers_or_the_function_lack_and_small_quotas_are_found(world):
    faults = world.cloud.faults
    assert_says(
        await assert_finds(world, "Servers' roles", "ok", "all 7"), "Function's roles", "ok"
    )

    faults.revoked = {"server roles/storage.bucketViewer", "alerts roles/logging.viewer"}
    faults.run_gib_per_region, faults.disk_gb_per_region = 40, 100
    on_bucket = f"gs://{PROJECT}-gemma-ops-weights --member serviceAccount:{SERVERS}"
    report = await assert_finds(world, "Servers' roles", "failed", "bucketViewer", on_bucket)
    assert_says(report, "Function's roles", "failed", "--role roles/logging.viewer")
    assert_says(report, "Quota", "warning", f"{VMS}, cloudrun in", "SSD_TOTAL_GB", "MemAllocPer")

    faults.denied, faults.no_quota = {"*.getIamPolicy", "cloudquotas.*"}, {"global"}
    report = await assert_finds(world, "Servers' roles", "warning", "cannot be read")
    assert_says(report, "Function's roles", "warning", "roles/iam.securityReviewer")
    assert_says(report, "Quota", "failed", "GPUS_ALL_REGIONS", f"Not read for {NEWER_VMS}, v5e")


@pytest.mark.slow
async def test_with_no_config_it_fails_and_points_to_init(bare_world):
    bare_world.config = {}
    del bare_world.environment["GOOGLE_CLOUD_PROJECT"], bare_world.environment["SLACK_BOT_TOKEN"]
    done = await bare_world.cli("doctor")
    assert done.code == 1
    assert "gemma-ops init" in done.out and "passed" not in done.out


@pytest.mark.config(
    cloud={"dns_zone": "elsewhere", "bucket": "no-such-bucket", "service_account": "a@b"}
)
async def test_a_zone_an_account_and_a_bucket_that_do_not_exist_are_named(world):
    report = await assert_finds(world, "Server identity", "failed", "no account a@b")
    assert_says(report, "DNS zone", "warning", "none named elsewhere")
    assert_says(report, "Weights bucket", "failed", "no bucket named no-such-bucket")
    world.cloud.storage.stage_model("no-such-bucket", "e4b")
    await assert_finds(world, "Weights bucket", "ok", "1 model")


async def test_each_fault_in_slack_is_found_with_its_fix(bare_world):
    world, workspace = bare_world, bare_world.slack.workspace
    del world.environment["GOOGLE_CLOUD_PROJECT"]
    await world.start_bot()
    await assert_finds(world, "Quota", "skipped", "GOOGLE_CLOUD_PROJECT is not set")
    await assert_finds(world, "Test alert", "failed", "GOOGLE_CLOUD_PROJECT", line="doctor --alert")
    workspace.channels[OPS].members.remove(BOT)
    await assert_finds(world, "Channel", "failed", "In #ops, type /invite @gemma")
    workspace.channels[OPS].archived = True
    await assert_finds(world, "Channel", "failed", "archived")
    workspace.groups[ON_CALL_GROUP].members.clear()
    await assert_finds(world, "Access", "failed", f"Add people to {ON_CALL_GROUP}")
    del workspace.groups[SRE_GROUP]
    await assert_finds(world, "Access", "failed", SRE_GROUP, "Correct its id")
    workspace.paid_plan = False
    await assert_finds(world, "Access", "failed", "paid Slack plan")
    workspace.scopes -= {"files:write", "usergroups:read"}
    await assert_finds(world, "Slack scopes", "failed", "files:write, usergroups:read", "reinstall")
    world.slack.faults.add("auth.test", "html_500", times=1)
    await assert_finds(world, "Slack token", "failed", "did not answer")
    world.slack.faults.add("auth.test", "error", error="token_revoked")
    report = await assert_finds(world, "Slack token", "failed", "token_revoked", "SLACK_BOT_TOKEN")
    assert by_name(report)["Channel"]["outcome"] == "skipped"
    assert world.cloud.calls == []
    world.slack.calls.clear()  # The missing scope was on purpose.


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ({"slack": {}}, ("Channel", "failed", "Set [slack] channel")),
        ({"slack": {"channel": UNJOINED_PUBLIC}}, ("Channel", "failed", "not in #random")),
        ({"slack": {"channel": UNJOINED_PRIVATE}}, ("Channel", "failed", "If it exists")),
        ({"cloud": {"service_account": SERVERS}}, ("Google Cloud", "failed", "Set GOOGLE_CLOUD")),
        ({"access": {}}, ("Access", "failed", "Nobody may change anything")),
        ({"access": {"operators": [ON_CALL]}}, ("Access", "warning", "need a terminal")),
        (
            {"access": {"on_call": [ON_CALL], "two_person": True}},
            ("Access", "warning", "second person"),
        ),
    ],
)
async def test_a_config_that_cannot_work_in_this_workspace_is_found(bare_world, table, expected):
    del bare_world.environment["GOOGLE_CLOUD_PROJECT"]
    bare_world.config |= table
    await bare_world.start_bot()
    await assert_finds(bare_world, *expected)


async def test_without_google_cloud_a_lone_model_is_not_told_to_deploy_a_second(bare_world):
    world = bare_world
    url = f"{world.sandbox.url}/hosts/10.0.0.1/1/v1"
    world.configure(backends={"own": {"kind": "external", "url": url}})
    del world.environment["GOOGLE_CLOUD_PROJECT"]
    await world.start_bot()
    await assert_finds(world, "Advice", "warning", "another machine under [backends]")


async def test_a_dead_backend_fails_and_a_stopped_one_is_skipped(bare_world):
    world = bare_world
    world.configure(
        backends={"old": {"kind": "external", "url": f"{world.sandbox.url}/hosts/10.0.0.1/1/v1"}}
    )
    await world.start_bot()
    await world.deploy("l4")
    await assert_finds(world, "Backend old", "failed", "correct [backends.old]")
    world.cloud.faults.missing_firewall = True
    await assert_finds(world, "Backend l4", "failed", "tunnel = true", "gemma-ops diagnose l4")
    world.cloud.power_off("l4")
    await assert_finds(world, "Backend l4", "skipped", "stopped")


async def test_a_project_that_another_installation_has_is_found(world):
    labels = {"gemma-ops-installation": "theirs", "gemma-ops-backend": "chat"}
    world.cloud.create_vm(PROJECT, "their-vm", labels=labels)
    await assert_finds(world, "Installation", "failed", "their-vm", "DATABASE_URL")


@pytest.mark.slow
async def test_a_test_alert_travels_through_the_function_to_a_thread(bare_world):
    world = bare_world
    world.configure(timing={"sweep": "30s"}, alerts={"quiet": "50ms"})
    await world.start_bot()
    async with running_function(world):
        await assert_finds(world, "Test alert", "ok", "thread", line="doctor --alert")
    [card] = [message for message in world.slack.messages(OPS) if not message.thread_ts]
    assert card.replies and not card.pings


async def test_a_test_alert_that_is_refused_or_never_arrives_says_where_it_stopped(world):
    expected = ("Test alert", "failed")
    await assert_finds(world, *expected, "had not stored it", "logging read", line="doctor --alert")
    world.cloud.faults.denied = {"pubsub.*"}
    await assert_finds(world, *expected, "roles/pubsub.publisher", line="doctor --alert")


@pytest.mark.slow
async def test_a_database_that_cannot_be_opened_is_reported_and_the_rest_is_checked(bare_world):
    (bare_world.folder / "notes.db").write_text("These are notes, and not a database." * 9)
    bare_world.environment["DATABASE_URL"] = f"sqlite:///{bare_world.folder}/notes.db"
    done = await bare_world.cli("doctor --json")
    outcomes = {name: check["outcome"] for name, check in by_name(done.json).items()}
    assert done.code == 1
    assert "not a database" in by_name(done.json)["Database"]["detail"]
    assert [outcomes[name] for name in ("Channel", "NAT", "Backends")] == ["ok", "ok", "skipped"]


@pytest.mark.slow
@pytest.mark.config(slack={"chanel": OPS})
async def test_a_bad_setting_is_reported_with_its_nearest_form(bare_world):
    done = await bare_world.cli("doctor")
    assert done.code == 1
    assert "1 check failed" in done.out and "Did you mean channel?" in done.out


async def test_a_check_that_meets_an_answer_of_an_unknown_shape_fails_alone():
    async def check():
        return {}["services"]

    finding = await found_by(check())
    assert finding.outcome == "failed" and "KeyError: 'services'" in finding.detail


def test_doctor_asks_only_for_what_the_module_enables_and_grants():
    assert roles.ROLES.keys() <= set(GRANTED["bot"]["project"])
    assert roles.TUNNEL_ROLE.keys() <= set(GRANTED["operator"]["project"])
    for identity, checked in (("server", roles.SERVER_ROLES), ("alerts", roles.FUNCTION_ROLES)):
        listed = {on: [f"roles/{role}" for role in words.split()] for on, words in checked.items()}
        assert listed == GRANTED[identity]
    enabled = re.findall(
        r'"(\w+)",', (INFRA / "project.tf").read_text().partition("apis =")[2].partition("var.")[0]
    )
    assert {*project.APIS, "iap"} <= set(enabled)
    assert (INFRA / "alerts.tf").read_text().count(f'= "{project.SINK}"') == 3


@pytest.mark.parametrize("code", ["unreachable", "ratelimited", "service_unavailable"])
def test_an_outage_of_slack_is_not_blamed_on_the_setup(code):
    assert "again in a minute" in passing_fault(SlackError(code)).fix
