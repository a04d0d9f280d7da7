"""From a Pub/Sub message to an alert. Redaction comes first, so no later stage holds a secret."""

import base64
import hashlib
import json
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from alerts.incidents.alert import Alert, Subject
from alerts.text import safe_text, storable
from core.redaction import redact
from core.units import now
from deploy.google.labels import BACKEND
from deploy.google.logs import quoted
from diagnosis import Catalogue, Source
from diagnosis.logtext import entry_lines

# What Kubernetes appends to a workload's name: a Deployment's two hashes, one, or an ordinal.
_HASH = "[bcdfghjklmnpqrstvwxz2456789]"
_POD_SUFFIX = re.compile(rf"(-{_HASH}{{6,10}})?-{_HASH}{{5}}$|-\d+$")
_CHANGING_LABELS = {"project_id", "revision_name", "version_id", "instance_id", "task_id", "method"}
_NAMING_LABELS = ("service_name", "function_name", "job_name", "module_id", "node_name", "name")
_AUDITED = re.compile(r"/(?:zones|locations)/([^/]+)/(instances|nodes|services)/([^/]+)$")
TEST_LABEL = "gemma-ops-test"
OWN_SERVICES = ("gemma-ops-bot", "gemma-ops-alerts")
_GRAVE = ("CRITICAL", "ALERT", "EMERGENCY")
_ENTRY_KEYS = {"textPayload", "jsonPayload", "protoPayload", "httpRequest"}
_NANOSECONDS = re.compile(r"\.\d{6}(\d{1,3})")
_CONSOLE = re.compile(r"https://console\.cloud\.google\.com/[\w/.?=&%:;-]*")
_EARLIEST = datetime(2000, 1, 1, tzinfo=UTC)


class Malformed(ValueError):
    """No redelivery could make sense of the message."""


def parse(event: object, catalogue: Catalogue) -> Alert | None:
    """None for a line of our own, which must not feed itself whatever the sink lets through."""
    message = _object_at(event, "message")
    try:
        body = json.loads(base64.b64decode(message["data"]).decode(errors="replace"))
    except (KeyError, TypeError, ValueError, RecursionError):
        raise Malformed("its data is not base64-encoded JSON") from None
    if _object_at(body, "incident"):
        return _notification(body["incident"], catalogue)
    if _ENTRY_KEYS.isdisjoint(_object_at(body)):
        raise Malformed("it is neither a log entry nor a Monitoring notification")
    if _object_at(body, "resource", "labels").get("service_name") in OWN_SERVICES:
        return None
    return _entry(body, _one_line(message.get("messageId")), catalogue)


def entry_key(entry: Mapping[str, Any], message_id: str = "") -> str:
    known = [entry.get(name) for name in ("logName", "timestamp", "insertId")]
    resource = sorted(_object_at(entry, "resource", "labels").items())
    if entry.get("insertId"):
        return _digest(known, resource)
    return _digest(entry, "" if entry.get("timestamp") else message_id)


def entry_order(entry: Mapping[str, Any]) -> tuple[datetime, str]:
    stamp = _one_line(entry.get("timestamp") or entry.get("receiveTimestamp"))
    nanoseconds = _NANOSECONDS.search(stamp)
    tiebreak = (nanoseconds[1] if nanoseconds else "").ljust(3, "0")
    return _moment(stamp), tiebreak + _one_line(entry.get("insertId"), 60)


def entry_text(entry: Mapping[str, Any]) -> str:
    return safe_text("\n".join(entry_lines(entry)))


def _entry(entry: Mapping[str, Any], message_id: str, catalogue: Catalogue) -> Alert:
    text, subject = entry_text(entry), subject_of_entry(entry)
    marker = subject.labels.get(TEST_LABEL)
    at, tiebreak = entry_order(entry)
    return Alert(
        key=entry_key(entry, message_id),
        source="test" if marker else "log",
        subject=Subject(f"test/{marker}", "Test alert") if marker else subject,
        at=at,
        text=text,
        hint=catalogue.diagnose([text], Source() if BACKEND in subject.labels else None),
        title="Errors in the log",
        is_grave=entry.get("severity") in _GRAVE,
        tiebreak=tiebreak,
    )


def _notification(incident: Mapping[str, Any], catalogue: Catalogue) -> Alert:
    if not (identity := _one_line(incident.get("incident_id"))):
        raise Malformed("the Monitoring notification has no incident_id")
    policy = _safe_line(incident.get("policy_name"), 100) or "Monitoring alert"
    subject = _subject_of(
        _object_at(incident, "resource"),
        _one_line(incident.get("resource_display_name")),
        _object_at(incident, "metadata", "user_labels"),
        fallback=policy,
    )
    text = _safe_line(incident.get("summary"), 2000) or policy
    url = _one_line(incident.get("url"), 1000)
    return Alert(
        key=_digest("monitoring", identity),
        source="monitoring",
        subject=subject,
        at=_moment(incident.get("started_at")),
        text=text,
        hint=catalogue.diagnose([text]),
        title=policy,
        is_grave=_one_line(incident.get("severity")).upper() in ("ERROR", *_GRAVE),
        monitoring_url=url if _CONSOLE.fullmatch(url) else None,
        closes=_one_line(incident.get("state")).lower() == "closed",
    )


def _safe_line(value: object, longest: int) -> str:
    """Cut last, since half of a secret is no longer recognised."""
    return _one_line(safe_text(value if isinstance(value, str) else ""), longest)


def _moment(value: object) -> datetime:
    """The present stands in for a time that is missing, absurd or still to come."""
    try:
        if isinstance(value, int | float):
            moment = datetime.fromtimestamp(value, UTC)
        else:
            moment = datetime.fromisoformat(str(value))
        moment = moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC)
    except (ValueError, OverflowError, OSError):
        return now()
    return moment if _EARLIEST < moment < now() else now()


def _digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def _object_at(value: object, *path: str) -> Mapping[str, Any]:
    """The object at a path, or an empty one: no shape can be relied on."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


def _one_line(value: object, longest: int = 200) -> str:
    """A field as one short line that a database can store."""
    text = str(value) if isinstance(value, str | int | float) else ""
    return " ".join(storable(text[: 4 * longest]).split())[:longest]


def subject_of_entry(entry: Mapping[str, Any]) -> Subject:
    labels = {
        **_object_at(entry, "labels"),
        **_object_at(entry, "jsonPayload", "container", "metadata"),
    }
    instance = _object_at(entry, "jsonPayload", "instance").get("name")
    name = _one_line(instance or labels.get("compute.googleapis.com/resource_name"))
    audited = _AUDITED.search(_one_line(_object_at(entry, "protoPayload").get("resourceName"), 500))
    if audited and audited[2] != "instances":
        kind, label = (
            ("tpu_worker", "node_id")
            if audited[2] == "nodes"
            else ("cloud_run_revision", "service_name")
        )
        return _subject_of({"type": kind, "labels": {label: audited[3], "location": audited[1]}})
    log = _one_line(entry.get("logName")).rpartition("/")[2]
    return _subject_of(_object_at(entry, "resource"), audited[3] if audited else name, labels, log)


def _subject_of(
    resource: Mapping[str, Any],
    name: str = "",
    labels: Mapping[str, Any] | None = None,
    fallback: str = "",
) -> Subject:
    """`fallback` tells apart the sources whose resource says nothing, such as `global`."""
    kind = _one_line(resource.get("type"))
    given = {
        _one_line(key): _one_line(value) for key, value in _object_at(resource, "labels").items()
    }
    location = given.get("zone") or given.get("location") or given.get("region") or ""
    terms = [f"resource.type={quoted(kind)}"]
    if kind == "gce_instance" and given.get("instance_id"):
        identity = {"instance_id": given["instance_id"]}
        name = name or f"VM {given['instance_id']}"
    elif kind in ("k8s_container", "k8s_pod") and given.get("pod_name"):
        identity = {key: given.get(key, "") for key in ("cluster_name", "namespace_name")}
        name = _POD_SUFFIX.sub("", given["pod_name"])
        terms.append(f"resource.labels.pod_name:{quoted(name)}")
        kind = f"k8s:{name}"
    elif named := next((key for key in ("node_id", *_NAMING_LABELS) if given.get(key)), None):
        identity, name = {named: given[named]}, given[named]
    else:
        identity = {key: value for key, value in given.items() if key not in _CHANGING_LABELS}
        name = name or next(iter(identity.values()), "") or fallback or kind or "A service"
        kind = kind if identity else f"{kind}:{name}"
    if kind == "cloud_run_revision" and location:
        identity["location"] = location
    pairs = sorted(identity.items())
    terms += [f"resource.labels.{quoted(key)}={quoted(value)}" for key, value in pairs if value]
    key = "/".join([kind, *(value for _, value in pairs)])
    query = " AND ".join(terms) if any(identity.values()) else ""
    key, name, log_filter = _redacted(key, name, query)
    ours = {k: _one_line(v) for k, v in (labels or {}).items() if k.startswith("gemma-ops-")}
    return Subject(key, name, location, log_filter, ours)


@lru_cache(maxsize=512)
def _redacted(key: str, name: str, query: str) -> tuple[str, str, str | None]:
    """Every line of a storm names the same few resources."""
    return (
        redact(key)[:500],
        safe_text(name)[:80],
        query if query and redact(query) == query else None,
    )
