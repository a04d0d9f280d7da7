"""Errors as Google words them, from a server that says exactly what it is told to."""

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from core.errors import Problem, Transient
from core.settings import load_settings
from core.units import now
from deploy.contract import (
    Misconfigured,
    NextRegion,
    NextZone,
    UnknownCloudError,
    Unsupported,
)
from deploy.google import Google
from deploy.google.refusals import NotFound
from deploy.platforms.registry import PLATFORMS
from deploy.spec import Kind
from tests.deploy.cloud import PACE, order_of


def compute_call(status, reason, message):
    errors = [{"reason": reason, "domain": "global", "message": message}]
    return status, {"error": {"code": status, "message": message, "errors": errors}}


def compute_operation(status, code, message="", **more):
    return 200, {
        "name": f"operation-{code}",
        "status": "DONE",
        "httpErrorStatusCode": status,
        "error": {"errors": [{"code": code, "message": message, **more}]},
    }


def gpu_quota(**dimensions):
    info = {"limitName": "GPUS-per-project", "limit": 0, "dimensions": dimensions}
    return compute_operation(403, "QUOTA_EXCEEDED", errorDetails=[{"quotaInfo": info}])


def call(status, name, message, reason=None):
    details = [{"@type": "type.googleapis.com/google.rpc.ErrorInfo", "reason": reason}]
    error = {"code": status, "status": name, "message": message}
    return status, {"error": error | ({"details": details} if reason else {})}


def operation(code, message):
    return 200, {"name": "operations/1", "done": True, "error": {"code": code, "message": message}}


def tpu_quota(place):
    message = f"Quota limit 'TPUV6EPerProjectPerZoneForTPUAPI' has been exceeded. Limit: 0 {place}."
    return call(429, "RESOURCE_EXHAUSTED", message)


# fmt: off
ROWS = [
    ("l4", compute_operation(503, "ZONE_RESOURCE_POOL_EXHAUSTED"), NextZone, "no such GPU free"),
    ("l4", compute_operation(503, "ZONE_RESOURCE_POOL_EXHAUSTED_WITH_DETAILS"), NextZone, "free"),
    ("l4", compute_operation(400, "UNSUPPORTED_OPERATION"), NextZone, "took the VM back"),
    ("l4", compute_operation(403, "RESOURCE_OPERATION_RATE_EXCEEDED"), NextZone, "no more"),
    ("l4", gpu_quota(region="us-central1"), NextRegion, "GPUS-per-project"),
    ("l4", gpu_quota(**{"global": "global"}), Misconfigured, "project-wide"),
    ("l4", compute_call(403, "quotaExceeded", "Quota 'SSD_TOTAL_GB' exceeded. Limit: 500.0 in "
                        "region us-central1."), NextRegion, "SSD_TOTAL_GB"),
    ("l4", compute_call(403, "quotaExceeded", "Quota 'CPUS_ALL_REGIONS' exceeded. Limit: 12.0 "
                        "globally."), Misconfigured, "CPUS_ALL_REGIONS"),
    ("l4", compute_call(400, "invalid", "Machine type with name 'g2-standard-4' does not exist in "
                        "zone 'us-central1-a'."), Unsupported, "machine type"),
    ("l4", compute_call(400, "invalid", "The referenced subnetwork resource cannot be found."),
     NextRegion, "subnet"),
    ("l4", compute_call(400, "invalid", "The referenced network resource cannot be found."),
     Misconfigured, "[cloud] network"),
    ("l4", compute_call(403, "forbidden", "Required 'compute.disks.create' permission for 'x'"),
     Misconfigured, "roles/compute.instanceAdmin.v1"),
    ("l4", compute_call(403, "accessNotConfigured", "Enable it by visiting https://console/apis/"
                        "api/compute.googleapis.com/"), Misconfigured, "enable compute.googleapis"),
    ("l4", compute_call(404, "notFound", "The resource 'projects/p/global/images/family/x' was "
                        "not found"), Misconfigured, "vm_image"),
    ("l4", compute_operation(400, "SERVICE_ACCOUNT_ACCESS_DENIED"), Misconfigured, "AccountUser"),
    ("l4", compute_call(403, "rateLimitExceeded", "Quota exceeded for quota metric 'Queries'"),
     Transient, "Too many"),
    ("l4", compute_call(400, "resourceNotReady", "The resource is not ready"), Transient, "busy"),
    ("l4", compute_call(412, "conditionNotMet", "Constraint constraints/compute.requireShieldedVm "
                        "violated for project p."), Misconfigured, "organization policy"),
    ("l4", compute_operation(500, "INTERNAL_ERROR", "Code: 1234"), UnknownCloudError, "Code: 1234"),
    ("l4", compute_call(412, "conditionNotMet", "Location ZONE:us-central1-a violates constraint "
                        "constraints/gcp.resourceLocations"), NextRegion, "rules out us-central1"),
    ("l4", compute_call(403, "forbidden", "Required 'compute.instances.create' permission for "
                        "'projects/billing-prod/instances/stockout-1'"), Misconfigured, "Grant"),
    ("l4", compute_call(404, "notFound", "The resource 'projects/network-1/instances/subnet-1' "
                        "was not found"), NotFound, "does not exist"),
    ("l4", (502, "<html>Bad gateway</html>"), Transient, "passing fault"),
    ("v5e", operation(8, 'There is no more capacity in the zone "us-west4-a"'), NextZone, "free"),
    ("v5e", operation(8, "Insufficient capacity. Try again later."), NextZone, "free"),
    ("v5e", operation(13, "an internal error has occurred"), NextZone, "could not provide"),
    ("v5e", call(500, "INTERNAL", "Internal error"), Transient, "passing fault"),
    ("v5e", tpu_quota("in zone us-west4-a"), NextZone, "TPUV6EPerProjectPerZoneForTPUAPI"),
    ("v5e", tpu_quota("in region us-west4"), NextRegion, "us-west4 has no"),
    ("v5e", call(429, "RESOURCE_EXHAUSTED", "Quota exceeded for 'Requests per minute'"),
     Transient, "Too many"),
    ("v5e", call(400, "INVALID_ARGUMENT", "FLEX_START provisioning model is not supported for "
                 'accelerator type "v5litepod-1"'), Unsupported, "in this way"),
    ("v5e", call(403, "PERMISSION_DENIED", "Location us-west4-a is not found or access is "
                 "unauthorized."), NextZone, "may not use"),
    ("v5e", call(403, "PERMISSION_DENIED", "Denied", "LOCATION_POLICY_VIOLATED"), NextZone, "may"),
    ("v5e", call(403, "PERMISSION_DENIED", "User does not have permission to submit requests for "
                 "accelerator type"), NextZone, "may not use"),
    ("v5e", call(403, "PERMISSION_DENIED", "Off", "BILLING_DISABLED"), Misconfigured, "billing"),
    ("l4", compute_call(403, "quotaExceeded", "Quota exceeded for quota metric 'Queries' and "
                        "limit 'Queries per minute'"), Transient, "Too many calls"),
    ("v5e", compute_call(403, "dailyLimitExceeded", "Daily limit"), Misconfigured, "quota is used"),
    ("v5e", call(403, "PERMISSION_DENIED", "Request is prohibited by organization's policy."),
     Misconfigured, "Ask its administrator"),
    ("v5e", call(403, "PERMISSION_DENIED", "Request had insufficient authentication scopes.",
                 "ACCESS_TOKEN_SCOPE_INSUFFICIENT"), Misconfigured, "cloud-platform scope"),
    ("v5e", call(401, "UNAUTHENTICATED", "Invalid credentials"), Misconfigured, "login"),
    ("cloudrun", call(400, "INVALID_ARGUMENT", "Max instances must be set to 1 or fewer to set the "
                      "requested total GPU.\nQuota violated:"), NextRegion, "allows 1 at most"),
    ("cloudrun", call(403, "PERMISSION_DENIED", "Permission 'iam.serviceaccounts.actAs' denied"),
     Misconfigured, "roles/iam.serviceAccountUser"),
    ("cloudrun", call(403, "PERMISSION_DENIED", "Permission 'artifactregistry.repositories."
                      "downloadArtifacts' denied"), Misconfigured, "roles/artifactregistry.reader"),
    ("cloudrun", call(403, "SERVICE_DISABLED", "The run.googleapis.com API requires a quota "
                      "project, which is not set by default."), Misconfigured, "set-quota-project"),
]
# fmt: on


@pytest.fixture
async def scripted():
    """A client, the answers that its calls will get in order, and the queries that they had."""
    answers, queries = [], []

    async def answer(request):
        if "/secrets/" in request.path:
            return web.json_response(call(404, "NOT_FOUND", "No such secret")[1], status=404)
        queries.append(request.query)
        status, body = answers.pop(0)
        if isinstance(body, str):
            return web.Response(text=body, status=status)
        return web.json_response(body, status=status)

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", answer)
    async with TestServer(app) as server:
        variables = {"GOOGLE_API_URL": str(server.make_url("")), "GOOGLE_CLOUD_PROJECT": "p"}
        yield Google(load_settings(variables | PACE), "team"), answers, queries


@pytest.mark.parametrize(("preset", "answer", "kind", "words"), ROWS)
async def test_a_refusal_says_what_to_do_next(scripted, preset, answer, kind, words):
    google, answers, _ = scripted
    answers.append(answer)
    order = order_of(preset)
    with pytest.raises(kind) as refusal:
        await PLATFORMS[order.spec.kind].provider(google).create(order, "create")
    assert words in refusal.value.message


@pytest.mark.parametrize(
    ("reason", "words"),
    [
        ({"reason": "CONTAINER_MISSING"}, "image was not found"),
        ({"reason": "SECRETS_ACCESS_CHECK_FAILED"}, "roles/secretmanager.secretAccessor"),
        ({"reason": "VPC_NETWORK_NOT_FOUND"}, "network was not found"),
        ({"reason": "PROGRESS_DEADLINE_EXCEEDED"}, "did not come up"),
        ({"revisionReason": "HEALTH_CHECK_CONTAINER_ERROR"}, "did not come up"),
    ],
)
async def test_a_failed_service_names_its_fix(scripted, reason, words):
    google, answers, _ = scripted
    answers.append((200, {"terminalCondition": {"state": "CONDITION_FAILED", **reason}}))
    order = order_of("cloudrun")
    with pytest.raises(Misconfigured, match=words):
        await PLATFORMS[order.spec.kind].provider(google).raise_if_failed(order.resource)


@pytest.mark.parametrize(
    "where", [operation, lambda _, text: call(400, "FAILED_PRECONDITION", text)]
)
async def test_a_tpu_that_began_provisioning_just_now_is_deleted_later(scripted, where):
    google, answers, _ = scripted
    refusal = where(9, "DeleteQueuedResource is not supported when state is PROVISIONING")
    answers += [(200, {"state": {"state": "WAITING_FOR_RESOURCES"}}), refusal]
    order = order_of("v5e")
    with pytest.raises(Transient, match="cannot be deleted yet"):
        await PLATFORMS[order.spec.kind].provider(google).delete(order.resource, "delete")


async def test_an_operation_that_found_the_vm_busy_is_sent_again_as_a_new_request(scripted):
    google, answers, queries = scripted
    answers += [
        compute_operation(400, "RESOURCE_NOT_READY"),
        (200, {"name": "o", "status": "DONE"}),
    ]
    order = order_of("l4")
    await PLATFORMS[order.spec.kind].provider(google).delete(order.resource, "delete")
    assert len({query["requestId"] for query in queries}) == 2


async def test_a_log_search_that_never_ends_is_given_up(scripted):
    google, answers, queries = scripted
    answers += [(200, {"nextPageToken": "more"})] * 50
    with pytest.raises(Problem, match="still searching"):
        await google.logs.read("severity>=ERROR", now())
    assert len(queries) == 3


async def test_a_quota_that_google_does_not_know_hides_no_other(scripted):
    google, answers, _ = scripted
    known = {"dimensionsInfos": [{"details": {"value": "8"}}]}
    answers += [call(404, "NOT_FOUND", "No such quota"), (200, known)]
    quotas = await PLATFORMS[Kind.TPU].quotas(google.clients).read(["us-east5"])
    assert {quota.limit for quota in quotas} == {None, 8}


async def test_a_tpu_of_a_type_that_we_do_not_list_is_not_requested(scripted):
    google, _, queries = scripted
    with pytest.raises(Misconfigured, match="cannot request a v4-8"):
        await (
            PLATFORMS[Kind.TPU].provider(google).create(order_of("v5e", hardware="v4-8"), "create")
        )
    assert queries == []


@pytest.mark.parametrize("preset", ["l4", "v5e", "cloudrun"])
@pytest.mark.parametrize(
    "answer",
    [
        call(403, "PERMISSION_DENIED", "Location x is not found or access is unauthorized."),
        compute_call(403, "forbidden", "Permission denied on 'locations/x' (or it may not exist)."),
        compute_call(404, "notFound", "The resource 'projects/p' was not found"),
        call(404, "NOT_FOUND", "Project 'p' not found or deleted."),
        (404, "<html>No route</html>"),
    ],
)
async def test_only_a_server_that_google_does_not_find_is_gone(scripted, preset, answer):
    google, answers, _ = scripted
    answers += [answer, answer]
    resource = order_of(preset).resource
    provider = PLATFORMS[resource.kind].provider(google)
    with pytest.raises((Misconfigured, UnknownCloudError)):
        await provider.find(resource)
    with pytest.raises((Misconfigured, UnknownCloudError)):
        await provider.delete(resource, "delete")
