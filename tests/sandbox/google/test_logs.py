import base64
import json

import pytest
import requests
from aiohttp import web

from sandbox.google.errors import ApiError
from sandbox.google.query import LOG_FIELDS, compile_filter
from tests.sandbox.google.support import PROJECT, boot_vm, pointed_at, serving, until

ENTRY = {
    "logName": "projects/acme/logs/run.googleapis.com%2Fstderr",
    "timestamp": "2026-12-01T10:00:00.123456789Z",
    "resource": {"type": "gce_instance", "labels": {"zone": "us-east4-a"}},
    "labels": {"a.b/c": "d"},
    "httpRequest": {"status": 503},
    "jsonPayload": {"message": 'CUDA "out" of memory -- 12', "tags": ["x", "y"]},
}


@pytest.mark.parametrize(
    ("text", "matches"),
    [
        ("", True),
        ("resource.type=gce_instance AND resource.labels.zone:east4", True),
        ('resource.type="other" AND severity=DEFAULT OR httpRequest.status=503', False),
        ('resource.type=("other" OR "GCE_instance")', True),
        ("jsonPayload.message:(cuda AND NOT memory)", False),
        ('labels."a.b/c"=d -- a comment\n -textPayload:*', True),
        ('jsonPayload.message:"memory -- 12"', True),
        (r'jsonPayload.message=~"\"out\".*\d+$"', True),
        ('jsonPayload.message=~"cuda"', False),
        ('jsonPayload.message!~"cuda"', True),
        ("jsonPayload.missing!=x", False),
        ("NOT jsonPayload.missing=x", True),
        ("jsonPayload.tags=y", True),
        ("httpRequest.status>=500 httpRequest.status<1000", True),
        ("severity>=DEBUG", False),
        ("severity<warning", True),
        ('timestamp>"2026-12-01T11:00:00+0200" timestamp<="2026-12-02"', True),
        ('log_id("run.googleapis.com/stderr") "of memory"', True),
        ("cuda or memory", True),
        ("cuda and memory", False),
    ],
)
def test_filters_mean_what_they_mean_to_google(text, matches):
    assert compile_filter(text, LOG_FIELDS)(ENTRY) is matches


@pytest.mark.parametrize(
    "text",
    [
        "(severity=ERROR",
        "severity=ERROR)",
        "severity=LOUD",
        "severity>=",
        "severity=ERROR AND",
        'textPayload:"open',
        'textPayload=~"a(?=b)"',
        'textPayload=~"("',
        "timestamp>yesterday",
        "message:x",
        "(" * 5000,
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_filter_is_refused(text):
    with pytest.raises(ApiError) as refused:
        compile_filter(text, LOG_FIELDS)
    assert refused.value.code == 400


def test_the_logging_client_pages_through_a_containers_lines(cloud, url):
    from google.api_core.exceptions import BadRequest, TooManyRequests
    from google.cloud import logging_v2

    class Client(logging_v2.Client):
        def logger(self, name, **_):
            # Without a resource, the library would ask the metadata server for one.
            return super().logger(name, resource=logging_v2.Resource("global", {}))

    def read(text, project=PROJECT, **options):
        client = Client(project=project, _use_grpc=False, **pointed_at(url))
        return [entry.payload["message"] for entry in client.list_entries(filter_=text, **options)]

    boot_vm(cloud, url)
    ours = 'jsonPayload.container.metadata.gemma-ops-backend="chat"'
    lines = read(ours, page_size=4)
    assert len(lines) > 8
    assert lines[-1].endswith("Application startup complete.")
    assert read(ours, order_by="timestamp desc", page_size=5) == lines[::-1]
    assert read(ours, project="other") == []
    with pytest.raises(BadRequest, match="Unparseable filter"):
        read("(")
    cloud.faults.log_reads_per_minute = 3
    with pytest.raises(TooManyRequests):
        read(ours)


@pytest.fixture
def function(cloud):
    """Keeps what it acknowledges, and fails the first delivery of each message."""
    acknowledged = []

    async def receive(request):
        body = await request.json()
        if body["deliveryAttempt"] == 1:
            return web.Response(status=500)
        acknowledged.append(base64.b64decode(body["message"]["data"]).decode())
        return web.Response(status=204)

    app = web.Application()
    app.router.add_post("/", receive)
    with serving(app) as cloud.push_url:
        yield acknowledged


def test_a_crash_travels_through_the_sink_and_is_delivered_until_acknowledged(cloud, url, function):
    host = boot_vm(cloud, url)
    assert cloud.snapshot()["pipeline"]["matched"] == 0

    cloud.crash("chat", stays_down=True)
    with pytest.raises(requests.ConnectionError):
        requests.get(f"{host}/health")
    matched = cloud.snapshot()["pipeline"]["matched"]
    until(lambda: cloud.snapshot()["pipeline"]["acked"] == matched)
    assert cloud.snapshot()["pipeline"]["delivered"] == 2 * matched
    [cause] = [json.loads(entry) for entry in function if "CUDA out of memory" in entry]
    assert "severity" not in cause
    assert cause["jsonPayload"]["container"]["metadata"]["gemma-ops-backend"] == "chat"


def test_messages_wait_until_there_is_somewhere_to_push_them(cloud, function):
    push_url, cloud.push_url = cloud.push_url, None
    cloud.write_log({"textPayload": "Traceback (most recent", "labels": {"gemma-ops-backend": "x"}})
    assert cloud.snapshot()["pipeline"]["delivered"] == 0

    cloud.push_url = push_url
    [entry] = until(lambda: function)
    assert "Traceback" in entry


@pytest.mark.parametrize("fault", ["missing", "disabled", "edited"])
def test_a_broken_sink_exports_nothing_of_a_traceback(cloud, url, fault):
    sink = f"{url}/v2/projects/{PROJECT}/sinks/gemma-ops-alerts"
    line = {"textPayload": "Traceback (most recent", "labels": {"gemma-ops-backend": "chat"}}
    whole = requests.get(sink).json()
    cloud.write_log(line)
    cloud.faults.sink = fault
    cloud.write_log(line)
    assert cloud.snapshot()["pipeline"]["published"] == 1
    assert requests.get(sink).json() != whole


def test_the_bots_own_errors_are_not_exported(cloud):
    own = {"type": "cloud_run_revision", "labels": {"service_name": "gemma-ops-bot"}}
    cloud.write_log({"severity": "ERROR", "labels": {"gemma-ops-backend": "x"}, "resource": own})
    assert cloud.snapshot()["pipeline"]["published"] == 0


def test_published_messages_can_arrive_twice_and_out_of_order(cloud, url, function):
    from google.api_core.exceptions import NotFound
    from google.pubsub_v1 import PublisherClient

    cloud.faults.duplicates = cloud.faults.reordering = True
    client = PublisherClient(transport="rest", **pointed_at(url))
    sent = [f"{number:02}" for number in range(20)]
    messages = [{"data": text.encode()} for text in sent]
    client.publish(topic=f"projects/{PROJECT}/topics/gemma-ops-alerts", messages=messages)
    until(lambda: len(function) == 40)
    assert function != sorted(function) == sorted(sent * 2)
    with pytest.raises(NotFound):
        client.publish(topic=f"projects/{PROJECT}/topics/other", messages=messages)
