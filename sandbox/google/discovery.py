"""Google's own API definitions, which give the stand-in its routes and its strictness."""

import json
import re
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sandbox.engine.controls import Json
from sandbox.google.errors import ApiError
from sandbox.google.partial import invalid_selection
from sandbox.google.values import camel_case, parse_time

# Elsewhere an enum's numbers follow the order of its names.
_LAUNCH_STAGES = ["LAUNCH_STAGE_UNSPECIFIED", "EARLY_ACCESS", "ALPHA", "BETA", "GA", "DEPRECATED"]
_FORMATS = {
    "google-duration": r"-?\d+(\.\d{1,9})?s",
    "byte": r"[\w+/-]*={0,2}",
    "int64": r"-?\d+",
    "uint64": r"\d+",
}


class Document:
    def __init__(self, definition: Json) -> None:
        self.prefix = "/" + definition["servicePath"]
        self.methods = {method["id"]: method for method in _methods(definition)}
        self._schemas: Json = definition["schemas"]
        self._common_parameters = {*definition["parameters"], "$alt"}

    def check_query(self, method: str, query: list[tuple[str, str]]) -> None:
        known = self.methods[method].get("parameters", {})
        for name, value in query:
            parameter = known.get(camel_case(name))
            if parameter is None and name not in self._common_parameters:
                raise ApiError(
                    400,
                    f'Invalid JSON payload received. Unknown name "{name}": Cannot bind query '
                    f"parameter. Field '{name}' could not be found in request message.",
                )
            if parameter and parameter["type"] == "boolean":
                self._read(
                    {"true": True, "false": False}.get(value.lower(), value), parameter, name
                )
            elif parameter:
                self._read(value, parameter, name)

    def read_body(self, method: str, body: Any) -> Json:
        """The body with enums as names, fields in camel case and output-only fields left out."""
        schema = self.methods[method].get("request")
        return dict(self._read(body, schema, "resource")) if schema else {}

    def check_selection(self, method: str, paths: list[list[str]]) -> None:
        for path in paths:
            if not self._leads_somewhere(self.methods[method].get("response", {}), path):
                raise invalid_selection(path[-1])

    def _leads_somewhere(self, schema: Json, path: list[str]) -> bool:
        if not path:
            return True
        schema = self._resolved(schema.get("items", schema))
        properties = schema.get("properties", {})
        fields = [field for name, field in properties.items() if path[0] in (name, "*")]
        if each := schema.get("additionalProperties"):
            fields.append(each)
        return any(self._leads_somewhere(field, path[1:]) for field in fields)

    def has_field(self, schema: str, path: list[str]) -> bool:
        for name in path:
            field = self._schemas.get(schema, {}).get("properties", {}).get(name)
            if field is None:
                return False
            schema = field.get("$ref", "")
        return True

    def _resolved(self, schema: Json) -> Json:
        resolved: Json = self._schemas[schema["$ref"]] if "$ref" in schema else schema
        return resolved

    def _read(self, value: Any, schema: Json, where: str) -> Any:
        schema = self._resolved(schema)
        match schema["type"], value:
            case "any", _:
                return value
            case "object", dict():
                return self._read_object(value, schema, where)
            case "array", list():
                items = enumerate(value)
                return [self._read(item, schema["items"], f"{where}[{i}]") for i, item in items]
            case "boolean", bool():
                return value
            case _, bool():
                pass
            case "integer", int() | str() if re.fullmatch(r"-?\d+", str(value)):
                return int(value)
            case "number", int() | float():
                return value
            case "string", int() | str() if (text := _read_text(value, schema)) is not None:
                return text
        expected = "TYPE_ENUM" if "enum" in schema else schema.get("format", schema["type"])
        raise ApiError(400, f"Invalid value at '{where}' ({expected}), {json.dumps(value)}")

    def _read_object(self, value: Json, schema: Json, where: str) -> Json:
        if each := schema.get("additionalProperties"):
            return {key: self._read(item, each, f"{where}.{key}") for key, item in value.items()}
        read = {}
        for key, item in value.items():
            properties = schema.get("properties", {})
            name = key if key in properties else camel_case(key)
            if name not in properties:
                raise ApiError(
                    400,
                    f"Invalid JSON payload received. Unknown name \"{key}\" at '{where}': "
                    "Cannot find field.",
                )
            if item is not None and not properties[name].get("readOnly"):
                read[name] = self._read(item, properties[name], f"{where}.{name}")
        return read


def _read_text(value: int | str, schema: Json) -> str | None:
    if names := schema.get("enum"):
        if not str(value).isdigit():
            return str(value) if value in names else None
        numbered = _LAUNCH_STAGES if names[0] == _LAUNCH_STAGES[0] else names
        return numbered[int(value)] if int(value) < len(numbered) else None
    form = schema.get("format", "")
    if isinstance(value, int) and not form.endswith("int64"):
        return None
    text = str(value)
    if form == "google-datetime":
        return text if parse_time(text) else None
    pattern = _FORMATS.get(form) or schema.get("pattern")
    return text if not pattern or re.fullmatch(pattern, text) else None


def _methods(resource: Json) -> Iterator[Json]:
    yield from resource.get("methods", {}).values()
    for child in resource.get("resources", {}).values():
        yield from _methods(child)


@cache
def document(name: str) -> Document:
    # Found without importing the package, which is slow and not needed.
    package = find_spec("googleapiclient")
    if package is None or package.origin is None:
        raise ModuleNotFoundError("The sandbox needs the demo extra: install gemma-ops[demo]")
    path = Path(package.origin).parent / "discovery_cache" / "documents" / f"{name}.json"
    return Document(json.loads(path.read_bytes()))
