import json
import uuid

import pytest
import requests
from google.api_core import exceptions

from tests.sandbox.google.support import (
    L4_ARGUMENTS,
    PROJECT,
    ZONE,
    engine_state,
    instance,
    items,
    log_text,
    metadata,
    pointed_at,
    until,
)

HERE = {"project": PROJECT, "zone": ZONE}
CHAT = {**HERE, "instance": "chat-1"}


class Compute:
    def __init__(self, url):
        from google.cloud import compute_v1

        self.types = compute_v1
        self.instances = compute_v1.InstancesClient(**pointed_at(url))
        self.operations = compute_v1.ZoneOperationsClient(**pointed_at(url))
        self.regions = compute_v1.RegionsClient(**pointed_at(url))

    def insert(self, body=None, **request):
        resource = self.types.Instance.from_json(json.dumps(body or instance()))
        return self.do("insert", **HERE | request, instance_resource=resource)

    def do(self, verb, **request):
        started = getattr(self.instances, f"{verb}_unary")(request)
        place = {"project": PROJECT, "zone": request["zone"], "operation": started.name}
        until(lambda: self.operations.get(**place).status.name == "DONE")
        return self.operations.get(**place)

    def get(self):
        return self.instances.get(**CHAT)


@pytest.fixture
def compute(url):
    return Compute(url)


def test_a_vm_boots_serves_stops_and_goes(cloud, url, compute):
    assert not compute.insert().error.errors
    host = f"{url}/hosts/{compute.get().network_interfaces[0].network_i_p}"
    until(lambda: engine_state(cloud) == "serving")
    assert requests.get(f"{host}/8000/version").json() == {"version": "0.33.0", "simulated": True}
    with pytest.raises(requests.ConnectionError):
        requests.get(f"{host}/8080/health")
    quotas = compute.regions.get(project=PROJECT, region="us-central1").quotas
    assert {quota.metric: quota.usage for quota in quotas}["PREEMPTIBLE_NVIDIA_L4_GPUS"] == 1

    compute.do("stop", **CHAT)
    assert (compute.get().status, cloud.running()) == ("TERMINATED", [])
    with pytest.raises(requests.ConnectionError):
        requests.get(f"{host}/8000/health")

    compute.do("delete", **CHAT)
    assert cloud.resources() == []
    with pytest.raises(exceptions.NotFound):
        compute.get()


def test_a_call_whose_answer_was_lost_can_be_repeated_without_a_second_vm(cloud, compute):
    once = str(uuid.uuid4())
    cloud.faults.fail_calls("compute.instances.insert", "drop")
    with pytest.raises(requests.ConnectionError):
        compute.insert(request_id=once)

    assert compute.insert(request_id=once).client_operation_id == once
    assert cloud.running() == ["chat"]
    with pytest.raises(exceptions.Conflict):
        compute.insert(request_id=str(uuid.uuid4()))
    inserts = [call for call in cloud.calls if call.method == "compute.instances.insert"]
    assert [(call.status, call.dropped) for call in inserts] == [
        (200, True),
        (200, False),
        (409, False),
    ]


@pytest.mark.parametrize(
    ("fault", "value", "status", "words"),
    [
        ("stockouts", {ZONE}, 503, "STOCKOUT"),
        ("no_quota", {"us-central1"}, 403, "Limit: 0.0 in region us-central1."),
        ("no_quota", {"global"}, 403, "Limit: 0.0 globally."),
    ],
)
def test_lack_of_capacity_fails_the_operation_and_leaves_nothing(
    cloud, compute, fault, value, status, words
):
    setattr(cloud.faults, fault, value)
    operation = compute.insert()
    assert operation.http_error_status_code == status
    assert words in operation.error.errors[0].message
    assert cloud.resources() == []


def test_quota_runs_out_through_use(compute):
    eight_gpus = f"zones/{ZONE}/machineTypes/g2-standard-96"
    assert not compute.insert(instance(machineType=eight_gpus)).error.errors
    [error] = compute.insert(instance(name="one-more")).error.errors
    assert dict(error.error_details[0].quota_info.dimensions) == {"region": "us-central1"}


@pytest.mark.parametrize(
    ("fault", "value", "status", "reason"),
    [
        ("disabled_apis", {"compute.googleapis.com"}, 403, "accessNotConfigured"),
        ("denied", {"compute.instances.create"}, 403, "forbidden"),
        ("missing_network", True, 400, "invalid"),
        ("missing_subnets", {"us-central1"}, 400, "invalid"),
        ("rate_limited", True, 429, "rateLimitExceeded"),
    ],
)
def test_a_project_that_is_not_set_up_refuses_the_call(
    cloud, compute, fault, value, status, reason
):
    setattr(cloud.faults, fault, value)
    with pytest.raises(exceptions.GoogleAPICallError) as refused:
        compute.insert()
    assert (refused.value.code, refused.value.errors[0]["reason"]) == (status, reason)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"machineTypo": "x"}, 'Unknown name "machineTypo"'),
        ({"scheduling": {"provisioningModel": "CHEAP"}}, "TYPE_ENUM"),
        ({"labels": {"owner": 7}}, "resource.labels.owner"),
        ({"labels": {"owner": "U0OPER"}}, "violates format constraints"),
        ({"name": "Chat_1"}, "resource.name"),
        ({"scheduling": {}}, "do not support live migration"),
        ({"scheduling": {"provisioningModel": "SPOT", "maxRunDuration": "60s"}}, "maxRunDuration"),
        ({"scheduling": {"preemptible": True, "maxRunDuration": {"seconds": 5}}}, "30 seconds"),
        ({"machineType": f"zones/{ZONE}/machineTypes/g2-standard-5"}, "does not exist in zone"),
        (
            {
                "disks": [
                    {"boot": True, "initializeParams": {"diskType": "z/diskTypes/pd-standard"}}
                ]
            },
            "pd-standard disk type cannot",
        ),
    ],
)
def test_a_bad_body_is_refused_by_name(cloud, url, changes, words):
    path = f"{url}/compute/v1/projects/{PROJECT}/zones/{ZONE}/instances"
    answer = requests.post(path, json=instance(**changes))
    assert answer.status_code == 400
    assert words in answer.json()["error"]["message"]
    assert cloud.resources() == []


def test_only_a_stopped_vm_is_resized_and_its_start_can_meet_a_stock_out(cloud, compute):
    compute.insert()
    bigger = {"machine_type": f"zones/{ZONE}/machineTypes/g2-standard-24"}
    resize = {**CHAT, "instances_set_machine_type_request_resource": bigger}
    with pytest.raises(exceptions.BadRequest, match="is not ready"):
        compute.do("set_machine_type", **resize)

    compute.do("stop", **CHAT)
    compute.do("set_machine_type", **resize)
    cloud.faults.switch("stockout", True)
    assert compute.do("start", **CHAT).http_error_status_code == 503
    assert compute.get().status == "TERMINATED"

    cloud.faults.switch("stockout", False)
    compute.do("start", **CHAT)
    assert (compute.get().status, compute.get().guest_accelerators[0].accelerator_count) == (
        "RUNNING",
        2,
    )


def test_a_kv_cache_crash_lasts_until_the_context_is_short_enough(cloud, compute):
    def configure(length, generation):
        arguments = L4_ARGUMENTS.replace("32768", str(length))
        current = compute.get().metadata.fingerprint
        resource = {"items": items(metadata(arguments, generation)), "fingerprint": current}
        compute.do("set_metadata", **CHAT, metadata_resource=resource)

    compute.insert()
    until(lambda: engine_state(cloud) == "serving")
    cloud.crash("chat", kind="kv_cache")
    until(lambda: "the estimated maximum model length is 19200." in log_text(cloud))

    configure(19201, "2")
    until(lambda: "max seq len (19201)" in log_text(cloud))
    configure(19200, "3")
    until(lambda: engine_state(cloud) == "serving")

    with pytest.raises(exceptions.PreconditionFailed):
        compute.do("set_metadata", **CHAT, metadata_resource={"fingerprint": "c3RhbGU="})


@pytest.mark.parametrize(
    ("event", "logged"), [("preempt", "preempted"), ("expire", "deferredStop")]
)
def test_the_platform_stops_a_vm_and_says_why(cloud, compute, event, logged):
    limited = {"provisioningModel": "SPOT", "maxRunDuration": {"seconds": "3600"}}
    compute.insert(instance(scheduling=limited))
    assert compute.get().resource_status.scheduling.termination_timestamp

    getattr(cloud, event)("chat")
    assert compute.get().status == "TERMINATED"
    assert f"compute.instances.{logged}" in log_text(cloud)


def test_tags_change_only_with_their_current_fingerprint(compute):
    compute.insert()
    tags = {"items": ["server"], "fingerprint": compute.get().tags.fingerprint}
    compute.do("set_tags", **CHAT, tags_resource=tags)
    assert compute.get().tags.items == ["server"]
    with pytest.raises(exceptions.PreconditionFailed):
        compute.do("set_tags", **CHAT, tags_resource=tags)


def test_a_disk_without_auto_delete_is_left_behind(cloud, compute):
    body = instance()
    body["disks"][0]["autoDelete"] = False
    compute.insert(body)
    cloud.delete("chat-1")
    assert [(each.kind, each.name) for each in cloud.resources()] == [("disk", "chat-1")]


def test_the_fleet_is_found_by_label_among_hand_made_vms_and_other_projects(cloud, compute):
    compute.insert()
    cloud.create_vm(PROJECT, "by-hand", zone="us-east4-a")
    cloud.create_vm("other", "theirs", labels={"gemma-ops-backend": "theirs"})

    def found(text):
        pages = compute.instances.aggregated_list(
            {"project": PROJECT, "filter": text, "max_results": 1}
        )
        return sorted(vm.name for _, scope in pages for vm in scope.instances)

    assert found("") == ["by-hand", "chat-1"]
    assert found("labels.gemma-ops-backend:*") == found("name eq 'chat-.*'") == ["chat-1"]
    until(lambda: all(each.engine == "serving" for each in cloud.resources()))


def listed_with(url, fields):
    path = f"{url}/compute/v1/projects/{PROJECT}/aggregated/instances"
    return requests.get(path, params={"fields": fields})


def test_a_partial_response_holds_only_the_fields_asked_for(url, compute):
    compute.insert()
    address = compute.get().network_interfaces[0].network_i_p

    reply = listed_with(url, "kind,items/*/instances(name,networkInterfaces(networkIP))").json()

    assert set(reply) == {"kind", "items"}
    assert [zone for zone in reply["items"].values() if zone] == [
        {"instances": [{"name": "chat-1", "networkInterfaces": [{"networkIP": address}]}]}
    ]


@pytest.mark.parametrize(
    "fields", ["itemz", "items/*/instances(nom)", "kind/more", "items(*", "kind),items"]
)
def test_a_selection_of_fields_that_do_not_exist_is_refused(url, fields):
    reply = listed_with(url, fields)

    assert reply.status_code == 400
    assert reply.json()["error"]["message"].startswith("Invalid field selection")
