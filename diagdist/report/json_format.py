"""The report as JSON and back, also from an earlier release, and its schema."""

import dataclasses
import functools
import json
import re
import types
import typing
from dataclasses import replace
from typing import Any, Literal

from diagdist.errors import UsageError
from diagdist.model import stacks
from diagdist.model.report import SCHEMA, RankRange, Report, Result, rank_ranges

MAX_BYTES = 32 * 2**20
MAX_DEPTH = 20
MAX_ITEMS = 10_000
MAX_RANKS = 1_000_000  # in a list of ranks
_STRUCTURE = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?|[\[\]{}]', re.DOTALL)
JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}


def render(report: Report) -> str:
    return json.dumps(dataclasses.asdict(report), indent=2) + "\n"


def parse(text: str, name: str) -> Report:
    """Fields that this release does not know are ignored. `name` is for error messages."""
    if not text.strip():
        raise UsageError(f"{name}: is empty")
    if not text.lstrip().startswith("{"):
        raise UsageError(f"{name}: is not a diagdist report, which is a JSON object")
    _refuse_deep_nesting(text, name)
    try:
        data = json.loads(text)
    except json.JSONDecodeError as error:
        is_cut = (
            error.pos >= len(text.rstrip()) or not text.rstrip().endswith("}") or "Unterminated" in error.msg
        )
        problem = "is cut short" if is_cut and error.msg != "Extra data" else "is not valid JSON"
        raise UsageError(f"{name}: {problem} (line {error.lineno}: {error.msg})") from None
    except ValueError:
        raise UsageError(f"{name}: holds a number that is too long") from None
    schema = data.get("schema")
    if type(schema) is not int or schema < 1:
        raise UsageError(f"{name}: is not a diagdist report: it has no schema number")
    if schema > SCHEMA:
        raise UsageError(
            f"{name}: has schema {schema}, newer than this diagdist's {SCHEMA}; upgrade diagdist"
        )
    try:
        report: Report = build(Report, data, "the report")
    except ValueError as error:
        raise UsageError(f"{name}: is not a diagdist report: {error}") from None
    return upgrade(report)


def _refuse_deep_nesting(text: str, name: str) -> None:
    depth = 0
    for token in _STRUCTURE.finditer(text):
        first = text[token.start()]
        if first in "[{":
            depth += 1
        elif first in "]}":
            depth -= 1
        if depth > MAX_DEPTH:
            raise UsageError(f"{name}: is nested deeper than the limit of {MAX_DEPTH} levels")


_hints = functools.cache(typing.get_type_hints)


def build(kind: Any, value: Any, where: str) -> Any:
    """An instance of `kind` from JSON data. Raises ValueError if they do not fit."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):  # always "something or None"
        return None if value is None else build(arguments[0], value, where)
    if origin is Literal:
        if not isinstance(value, str) or value.lower() not in arguments:
            raise ValueError(f"{where} is not one of {', '.join(arguments)}")
        return value.lower()
    if kind in JSON_TYPES:
        if type(value) is not kind and (kind, type(value)) != (float, int):
            raise ValueError(f"{where} is not of type {JSON_TYPES[kind]}")
        if kind in (int, float) and not abs(value) < 2**63:
            raise ValueError(f"{where} is out of range")
        return kind(value)
    container: Any = list if origin is tuple else dict
    if not isinstance(value, container):
        raise ValueError(f"{where} is not {'an array' if origin is tuple else 'an object'}")
    limit = MAX_RANKS if origin is tuple and arguments[0] in (int, RankRange) else MAX_ITEMS
    if len(value) > limit:
        raise ValueError(f"{where} has more than the limit of {limit} items")
    if origin is tuple:
        return tuple(build(arguments[0], item, f"{where}[{n}]") for n, item in enumerate(value))
    if origin is dict:
        return {key: build(arguments[1], item, f"{where}.{key[:40]}") for key, item in value.items()}
    if missing := [name for name in required_fields(kind) if name not in value]:
        raise ValueError(f"{where} has no {missing[0]!r}")
    inside = "" if where == "the report" else f"{where}."
    return kind(**{n: build(hint, value[n], inside + n) for n, hint in _hints(kind).items() if n in value})


def upgrade(report: Report) -> Report:
    return replace(
        report, results=tuple(map(_upgrade_result, report.results)), cells=tuple(map(upgrade, report.cells))
    )


def _upgrade_result(result: Result) -> Result:
    evidence = (replace(state, frames=state.frames or stacks.parse(state.stack)) for state in result.evidence)
    return replace(
        result,
        evidence=tuple(evidence),
        reported_by=result.reported_by or _ranges(result.details.get("reported by", "")),
        silent=result.silent or _ranges(result.details.get("not reported by", "")),
    )


def _ranges(listed: str) -> tuple[RankRange, ...]:
    return rank_ranges(map(int, re.findall(r"[0-9]{1,9}", listed)))


def report_schema() -> dict[str, Any]:
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "diagdist report"}
    body = _describe(Report)
    body["properties"]["schema"] = {"const": SCHEMA}
    return schema | body


def required_fields(model: Any) -> list[str]:
    missing = dataclasses.MISSING
    return [
        f.name for f in dataclasses.fields(model) if f.default is missing and f.default_factory is missing
    ]


def _describe(kind: Any) -> dict[str, Any]:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is Literal:
        return {"enum": list(arguments)}
    if origin in (types.UnionType, typing.Union):
        return {"anyOf": [_describe(argument) for argument in arguments]}
    if origin is tuple:
        return {
            "type": "array",
            "items": {"$ref": "#"} if arguments[0] is Report else _describe(arguments[0]),
        }
    if origin is dict:
        return {"type": "object", "additionalProperties": _describe(arguments[1])}
    if kind in JSON_TYPES:
        return {"type": JSON_TYPES[kind]}
    return {
        "type": "object",
        "description": " ".join(kind.__doc__.split()),
        "required": required_fields(kind),
        "properties": {name: _describe(hint) for name, hint in typing.get_type_hints(kind).items()},
    }
