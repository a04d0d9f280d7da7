"""Cloud DNS, with the one private zone that every project starts with."""

import ipaddress
import itertools
import re

from sandbox.engine.controls import Json
from sandbox.google.errors import ApiError
from sandbox.google.rest import Call, page, serves
from sandbox.google.values import rfc3339

ZONE, DOMAIN = "gemma-ops", "gemma.internal."
RecordSets = dict[tuple[str, str], Json]


class Dns:
    def __init__(self) -> None:
        self._projects: dict[str, RecordSets] = {}
        self._change_ids = itertools.count(1)

    def records(self, project: str) -> dict[str, list[str]]:
        return {each["name"]: each["rrdatas"] for each in self._sets(project, ZONE).values()}

    @serves("v1", "dns.managedZones.get")
    def get_zone(self, call: Call, project: str, zone: str) -> Json:
        self._sets(project, zone)
        return {"kind": "dns#managedZone", "name": ZONE, "dnsName": DOMAIN, "visibility": "private"}

    @serves("v1", "dns.resourceRecordSets.list")
    def list_sets(self, call: Call, project: str, zone: str) -> Json:
        wanted = {key: call.query[key] for key in ("name", "type") if key in call.query}
        sets = self._sets(project, zone).values()
        found = [each for each in sets if wanted.items() <= each.items()]
        return {"rrsets": [], **page(call, "rrsets", found)}

    @serves("v1", "dns.resourceRecordSets.get")
    def get(self, call: Call, project: str, zone: str, name: str, kind: str) -> Json:
        return _existing(self._sets(project, zone), name, kind)

    @serves("v1", "dns.resourceRecordSets.create")
    def create(self, call: Call, project: str, zone: str) -> Json:
        return _add(self._sets(project, zone), call.body)

    @serves("v1", "dns.resourceRecordSets.patch", "dns.resourceRecordSets.update")
    def patch(self, call: Call, project: str, zone: str, name: str, kind: str) -> Json:
        sets = self._sets(project, zone)
        sets[name, kind] = _checked(_existing(sets, name, kind) | call.body)
        return sets[name, kind]

    @serves("v1", "dns.resourceRecordSets.delete")
    def delete(self, call: Call, project: str, zone: str, name: str, kind: str) -> Json:
        sets = self._sets(project, zone)
        _existing(sets, name, kind)
        del sets[name, kind]
        return {}

    @serves("v1", "dns.changes.create")
    def change(self, call: Call, project: str, zone: str) -> Json:
        """All of it happens or none, and a deletion must match what is there exactly."""
        sets = dict(self._sets(project, zone))
        deletions, additions = call.body.get("deletions", []), call.body.get("additions", [])
        if not deletions and not additions:
            raise ApiError(400, "The 'entity.change' parameter is required.", reason="required")
        for record in map(_checked, deletions):
            if _existing(sets, record["name"], record["type"]) != record:
                raise ApiError(412, "Precondition not met for 'entity.change.deletions'")
            del sets[record["name"], record["type"]]
        for record in additions:
            _add(sets, record)
        self._projects[project] = sets
        done = {"id": str(next(self._change_ids)), "status": "done", "startTime": rfc3339()}
        return {"kind": "dns#change", **call.body, **done}

    def _sets(self, project: str, zone: str) -> RecordSets:
        if zone != ZONE:
            raise ApiError(
                404, f"The 'parameters.managedZone' resource named '{zone}' does not exist."
            )
        return self._projects.setdefault(project, {})


def _existing(sets: RecordSets, name: str, kind: str) -> Json:
    if (name, kind) not in sets:
        raise ApiError(404, f"The 'parameters.name' resource named '{name}' does not exist.")
    return sets[name, kind]


def _add(sets: RecordSets, record: Json) -> Json:
    record = _checked(record)
    name, kind = record["name"], record["type"]
    if (name, kind) in sets:
        raise ApiError(409, f"The resource 'entity.rrset' named '{name} ({kind})' already exists")
    if any(other == name and "CNAME" in (kind, other_kind) for other, other_kind in sets):
        message = f"The DNS name '{name}' may have either one CNAME or records of other types."
        raise ApiError(400, message, reason="cnameResourceRecordSetConflict")
    sets[name, kind] = record
    return record


def _checked(record: Json) -> Json:
    name, kind, data = record.get("name", ""), record.get("type"), record.get("rrdatas", [])
    if not re.fullmatch(rf"([\w-]{{1,63}}\.)*{re.escape(DOMAIN)}", name):
        raise ApiError(400, f"Invalid value for 'entity.rrset.name': '{name}'")
    has_distinct_data = bool(data) and len(set(data)) == len(data)
    if not (kind and has_distinct_data and all(_is_valid(kind, each) for each in data)):
        raise ApiError(400, f"Invalid value for 'entity.rrset.rrdata': '{data}'")
    ttl = record.get("ttl", 0)
    return {
        "kind": "dns#resourceRecordSet",
        "name": name,
        "type": kind,
        "ttl": ttl,
        "rrdatas": data,
    }


def _is_valid(kind: str, data: str) -> bool:
    if kind == "A":
        try:
            ipaddress.IPv4Address(data)
        except ValueError:
            return False
    if kind == "SRV":  # Priority, weight, port, and a full name: never an address.
        found = re.fullmatch(r"(\d+) (\d+) (\d+) (?:[\w-]{1,63}\.)*[a-z][\w-]*\.", data)
        return found is not None and all(int(number) < 2**16 for number in found.groups())
    return kind != "CNAME" or re.fullmatch(r"([\w-]+\.)+", data) is not None
