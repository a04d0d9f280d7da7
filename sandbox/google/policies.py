"""Who holds which role: what the Terraform module grants, less what has been revoked."""

from functools import cache
from importlib.resources import files

import yaml

from sandbox.engine.controls import Json
from sandbox.google.faults import Faults
from sandbox.google.rest import Call, serves

WEIGHTS_BUCKET_SUFFIX = "-gemma-ops-weights"
_GATEWAY_SECRET = "gemma-ops-gateway"


@cache
def _granted() -> Json:
    return dict(yaml.safe_load((files("infra") / "roles.yaml").read_text()))


class Policies:
    def __init__(self, faults: Faults) -> None:
        self._faults = faults

    def roles(self, identity: str, target: str) -> list[str]:
        granted = _granted()[identity].get(target, [])
        return [role for role in granted if f"{identity} {role}" not in self._faults.revoked]

    @serves(
        "v1", "cloudresourcemanager.projects.getIamPolicy", "resourcemanager.projects.getIamPolicy"
    )
    def of_project(self, call: Call, project: str) -> Json:
        return self._policy(project, "project")

    @serves("v1", "storage.buckets.getIamPolicy")
    def of_bucket(self, call: Call, bucket: str) -> Json:
        return self._policy(bucket.removesuffix(WEIGHTS_BUCKET_SUFFIX), "weights")

    @serves("v1", "secretmanager.projects.secrets.getIamPolicy")
    def of_secret(self, call: Call, project: str, secret: str) -> Json:
        return self._policy(project, "gateway_config" if secret == _GATEWAY_SECRET else "hf_token")

    def _policy(self, project: str, target: str) -> Json:
        members: dict[str, list[str]] = {}
        for identity in ("bot", "alerts", "server", "gateway"):
            account = f"serviceAccount:gemma-ops-{identity}@{project}.iam.gserviceaccount.com"
            for role in self.roles(identity, target):
                members.setdefault(role, []).append(account)
        bindings = [{"role": role, "members": holders} for role, holders in members.items()]
        return {"version": 1, "bindings": bindings} if bindings else {}
