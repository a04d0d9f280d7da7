"""Vertex AI's model registry."""

from sandbox.engine.controls import Json
from sandbox.google.rest import Call, page, serves
from sandbox.google.values import PROJECT_NUMBER, numeric_id, rfc3339


class Vertex:
    def __init__(self) -> None:
        self._models: dict[tuple[str, str], list[Json]] = {}

    def register(self, project: str, region: str, name: str, uri: str) -> None:
        model = {
            "name": f"projects/{PROJECT_NUMBER}/locations/{region}/models/{numeric_id()}",
            "displayName": name,
            "versionId": "1",
            "artifactUri": uri,
            "createTime": rfc3339(),
        }
        self._models.setdefault((project, region), []).append(model)

    @serves("v1", "aiplatform.projects.locations.models.list")
    def list_models(self, call: Call, project: str, region: str) -> Json:
        return page(call, "models", self._models.get((project, region), []), 100)
