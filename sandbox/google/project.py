"""What a project says about itself: permissions and enabled APIs."""

import re

from sandbox.engine.controls import Json
from sandbox.google.errors import ApiError
from sandbox.google.faults import Faults
from sandbox.google.rest import Call, serves
from sandbox.google.values import PROJECT_NUMBER

_MOST_PERMISSIONS, _MOST_SERVICES = 100, 30


class Access:
    def __init__(self, faults: Faults) -> None:
        self._faults = faults

    @serves("v1", "cloudresourcemanager.projects.testIamPermissions", "")
    @serves("v3", "cloudresourcemanager.projects.testIamPermissions", "")
    def test_permissions(self, call: Call, project: str) -> Json:
        asked = call.body.get("permissions", [])
        if len(asked) > _MOST_PERMISSIONS:
            raise ApiError(400, f"At most {_MOST_PERMISSIONS} permissions can be tested at once.")
        for permission in asked:
            if not re.fullmatch(r"\w+\.\w+\.\w+", permission):
                raise ApiError(400, f"Permission {permission} is not valid for this resource.")
        held = [permission for permission in asked if not self._faults.denies(permission)]
        return {"permissions": held} if held else {}

    @serves("v1", "iam.projects.serviceAccounts.testIamPermissions", "")
    def test_account_permissions(self, call: Call, project: str, account: str) -> Json:
        if not account.endswith(".gserviceaccount.com"):
            raise ApiError(404, "Unknown service account")
        return self.test_permissions(call, project)

    @serves("v1", "serviceusage.services.get")
    def get_service(self, call: Call, _: str, project: str, service: str) -> Json:
        if not service.endswith(".googleapis.com"):
            raise ApiError(403, f"Not found or permission denied for service(s): {service}.")
        return {
            "name": f"projects/{PROJECT_NUMBER}/services/{service}",
            "parent": f"projects/{PROJECT_NUMBER}",
            "config": {"name": service},
            "state": "DISABLED" if service in self._faults.disabled_apis else "ENABLED",
        }

    @serves("v1", "serviceusage.services.batchGet", "serviceusage.services.get")
    def get_services(self, call: Call, parents: str, project: str) -> Json:
        names, prefix = call.query.getall("names", []), f"{parents}/{project}/services/"
        if not 0 < len(names) <= _MOST_SERVICES or not all(n.startswith(prefix) for n in names):
            raise ApiError(400, f"names must hold 1 to {_MOST_SERVICES} services under {prefix}")
        services = (name.removeprefix(prefix) for name in names)
        return {"services": [self.get_service(call, parents, project, each) for each in services]}
