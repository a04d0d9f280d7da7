"""Partial responses: the `fields` parameter, as in `items/*/instances(name,zone),nextPageToken`."""

import re
from typing import Any

from sandbox.google.errors import ApiError

# What to keep of each field. An empty selection keeps all of it.
Selection = dict[str, "Selection"]


def paths_in(fields: str) -> list[list[str]]:
    paths: list[list[str]] = []
    parents: list[list[str]] = [[]]
    for path, mark in re.findall(r"([^,()]*)([,()])", f"{fields},"):
        if not parents:
            break
        whole = [*parents[-1], *path.strip().split("/")]
        if mark == "(":
            parents.append(whole)
        elif path:
            paths.append(whole)
        if mark == ")":
            parents.pop()
    if len(parents) != 1:
        raise invalid_selection(fields)
    return paths


def invalid_selection(what: str) -> ApiError:
    return ApiError(400, f"Invalid field selection {what}", reason="invalidParameter")


def only(paths: list[list[str]], reply: Any) -> Any:
    selection: Selection = {}
    # Longest first, so that `a` then overrides `a/b`.
    for *parents, last in sorted(paths, key=len, reverse=True):
        node = selection
        for name in parents:
            node = node.setdefault(name, {})
        node[last] = {}
    return _select(selection, reply)


def _select(selection: Selection, value: Any) -> Any:
    if isinstance(value, list):
        return [_select(selection, item) for item in value]
    kept = {}
    for name, item in value.items():
        inner = selection.get(name, selection.get("*"))
        if inner is not None:
            kept[name] = _select(inner, item) if inner else item
    return kept
