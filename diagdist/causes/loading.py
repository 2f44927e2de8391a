"""Read the catalogue's files and a project's own, and refuse an entry that would not do what its author meant."""

import difflib
import functools
import importlib.util
import re
import sys
import typing
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from diagdist import files
from diagdist.causes.entries import Alternative, Candidate, Entry, Patterns, Role
from diagdist.causes.literals import literals
from diagdist.errors import UsageError
from diagdist.model.report import Action, Cause, Fix
from diagdist.report.sanitize import one_line

# In the order of matching, from the specific to the general.
_FILES = ("machine", "gpu", "jobs", "audit", "frameworks", "storage", "network", "deaths", "noise", "cluster")
_MIN_LITERAL = 4  # characters. With fewer, most lines of a log would have to be parsed.
_ID = re.compile(r"[a-z0-9]+(-[a-z0-9]+)*")
_HOOKS = ("no-libuv",)

_ENTRY_KEYS = {
    "id": str,
    "title": str,
    "explanation": str,
    "link": str,
    "action": str,
    "role": str,
    "reported_by": str,
    "catch_all": bool,
    "signatures": list,
    "examples": list,
    "fixes": list,
    "variables": list,
    "maybe": list,
    "check": str,
    "refines": str,
    "when": list,
    "in_warnings": bool,
    "doctor_only": bool,
    "generic": bool,
    "survivable": bool,
    "wraps": bool,
    "frames": str,
}
_FIX_KEYS = {"text": str, "variables": dict, "flags": list, "hook": str, "instead": str, "checks": list}
_ALTERNATIVE_KEYS = {"cause": str, "when": list, "says": str}
_TYPE_NAMES = {str: "text", bool: "true or false", list: "a list", dict: "a mapping"}
ENTRY_POINT_GROUP = "diagdist.causes"
MAX_BYTES = 2**20

_named: dict[str, str] = {}  # the text of each file that the user has named


class CatalogueError(UsageError):
    pass


@functools.cache
def catalogue() -> dict[str, Entry]:
    """Every cause by its id, in the order of matching. A project's own come first."""
    entries = _built_in()
    for path in _installed_files():
        try:
            entries = load({str(path): _read_installed(path)}, entries)
        except UsageError as error:  # somebody else's package must not stop a diagnosis
            print(f"diagdist: left out a package's causes: {one_line(str(error))}", file=sys.stderr)
    return load(named(), entries)


@functools.cache
def _built_in() -> dict[str, Entry]:
    paths = [Path(__file__).parent / f"catalogue/{name}.yaml" for name in _FILES]
    return load({path.name: path.read_text(encoding="utf-8") for path in paths})


def load(files: Mapping[str, str], known: Mapping[str, Entry] | None = None) -> dict[str, Entry]:
    """The entries in these texts, which are keyed by file name, and then the `known` ones. Raises CatalogueError."""
    entries: dict[str, Entry] = {}
    for name, text in files.items():
        for number, item in enumerate(_parse(text, name, is_trusted=not known), 1):
            label = item.get("id", f"entry {number}") if isinstance(item, dict) else f"entry {number}"
            entry = _entry(_Fields(item, _ENTRY_KEYS, f"{name}: {label}"), needs_examples=not known)
            if entry.id in entries or entry.id in (known or ()):
                raise CatalogueError(f"{name}: the id {entry.id} is taken by another entry")
            entries[entry.id] = entry
    entries |= known or {}
    for entry in entries.values():
        for other in (entry.refines, *(alternative.cause for alternative in entry.maybe)):
            if other is not None and other not in entries:
                raise CatalogueError(f"{entry.id}: there is no cause {other!r}{_suggest(other, [*entries])}")
    return entries


def _parse(text: str, name: str, is_trusted: bool) -> list[object]:
    import yaml  # a healthy run never needs it

    from diagdist import yaml_limits

    try:
        if not is_trusted:
            yaml_limits.refuse_excess(text, name)
        loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)(text)
        document = loader.get_single_node()
        if not isinstance(document, yaml.SequenceNode):
            raise CatalogueError(f"{name}: is not a list of causes")
        for node in document.value:  # YAML would let the later of two equal keys win
            keys = [key.value for key, _ in node.value] if isinstance(node, yaml.MappingNode) else []
            if repeated := [key for key in keys if keys.count(key) > 1]:
                raise CatalogueError(f"{name}, line {node.start_mark.line + 1}: {repeated[0]} is repeated")
        return list(loader.construct_document(document))
    except (yaml.YAMLError, ValueError) as error:
        problem = " ".join(str(error).split()).replace('in "<unicode string>",', "at")
        raise CatalogueError(f"{name}: is not valid YAML: {problem}") from None


class _Fields:
    """One mapping of the file, whose keys and types have been checked."""

    def __init__(self, item: object, keys: Mapping[str, type], place: str) -> None:
        self.place = place
        if not isinstance(item, dict):
            self.refuse("is not a mapping")
        for key, value in item.items():
            if key not in keys:
                self.refuse(f"unknown key {key!r}{_suggest(str(key), [*keys])}")
            if not isinstance(value, keys[key]):
                self.refuse(f"{key} must be {_TYPE_NAMES[keys[key]]}")
        self._item: dict[str, Any] = item

    def refuse(self, problem: str) -> NoReturn:
        raise CatalogueError(f"{self.place}: {problem}")

    def get(self, key: str, default: Any = None) -> Any:
        return self._item.get(key, default)

    def required(self, key: str) -> str:
        return str(self._item.get(key) or self.refuse(f"{key} is missing"))

    def choice(self, key: str, choices: Sequence[str], default: str | None = None) -> Any:
        value = self._item.get(key, default)
        if value is not None and value not in choices:
            self.refuse(f"{key} is {value!r}; use one of {', '.join(choices)}")
        return value

    def texts(self, key: str) -> tuple[str, ...]:
        values = tuple(self._item.get(key, ()))
        if not all(isinstance(value, str) for value in values):
            self.refuse(f"each item under {key} must be text; put quotes around one that has `: ` in it")
        return values

    def compiled(self, text: str) -> re.Pattern[str]:
        try:
            return re.compile(text)
        except (re.error, RecursionError, OverflowError) as error:
            self.refuse(f"{text!r} is not a regular expression: {error}")

    def patterns(self, key: str) -> Patterns:
        """Patterns that logs are searched for, by way of their literal text."""
        patterns = tuple(map(self.compiled, self.texts(key)))
        for pattern in patterns:
            if re.search(r"\(\?[a-z]*[ix][a-z]*[:)]", pattern.pattern):
                self.refuse(
                    f"{pattern.pattern!r} ignores case or spaces, which is not supported; write [Aa] instead"
                )
            if min(map(len, literals(pattern))) < _MIN_LITERAL:
                self.refuse(f"{pattern.pattern!r} needs {_MIN_LITERAL} literal characters in a row")
        return patterns

    def inner(self, key: str, keys: Mapping[str, type]) -> "list[_Fields]":
        return [_Fields(item, keys, f"{self.place}: {key}") for item in self._item.get(key, ())]


def _entry(fields: _Fields, needs_examples: bool) -> Entry:
    cause_id = fields.required("id")
    if not _ID.fullmatch(cause_id):
        fields.refuse("an id is made of lower-case words and hyphens")
    fixes = fields.inner("fixes", _FIX_KEYS)
    entry = Entry(
        cause=Cause(cause_id, fields.required("title"), fields.required("explanation"), fields.get("link")),
        action=fields.choice("action", typing.get_args(Action)),
        role=fields.choice("role", typing.get_args(Role), default="cause"),
        signatures=fields.patterns("signatures"),
        examples=fields.texts("examples"),
        candidates=tuple(_candidate(fix, f"{cause_id}.{number}") for number, fix in enumerate(fixes, 1)),
        variables=fields.texts("variables"),
        maybe=tuple(map(_alternative, fields.inner("maybe", _ALTERNATIVE_KEYS))),
        refines=fields.get("refines"),
        when=fields.patterns("when"),
        check=fields.get("check", ""),
        is_reported_by_victims=fields.choice("reported_by", ("victim",)) is not None,
        is_catch_all=fields.get("catch_all", False),
        in_warnings=fields.get("in_warnings", False),
        doctor_only=fields.get("doctor_only", False),
        generic=fields.get("generic", False),
        is_survivable=fields.get("survivable", False),
        is_wrapper=fields.get("wraps", False),
        frames=fields.compiled(fields.get("frames")) if fields.get("frames") else None,
    )
    if bool(entry.refines) != bool(entry.when):
        fields.refuse("refines and when go together")
    if entry.role != "noise" and not entry.candidates:
        fields.refuse("fixes is missing; every cause needs a next step")
    if needs_examples and entry.refines and not entry.examples:
        fields.refuse("examples is missing")
    for signature in entry.signatures if needs_examples or entry.examples else ():
        if not any(map(signature.search, entry.examples)):
            fields.refuse(f"no line under examples matches {signature.pattern!r}")
    return entry


def _candidate(fields: _Fields, fix_id: str) -> Candidate:
    variables = fields.get("variables", {})
    if not all(value is None or isinstance(value, str) for value in variables.values()):
        fields.refuse("put quotes around each variable's value, or write null to unset it")
    fix = Fix(
        fields.required("text"),
        variables=variables,
        flags=fields.texts("flags"),
        hook=fields.choice("hook", _HOOKS),
        id=fix_id,
    )
    return Candidate(fix, fields.texts("checks") or ("*",), fields.get("instead"))


def _alternative(fields: _Fields) -> Alternative:
    return Alternative(
        cause=fields.required("cause"), when=fields.patterns("when"), says=fields.get("says", "")
    )


def _suggest(word: str, known: Sequence[str]) -> str:
    close = difflib.get_close_matches(word, known, n=1)
    return f"; did you mean {close[0]}?" if close else ""


def add_files(paths: Sequence[Path]) -> None:
    _named.update({str(path.resolve()): files.read_text(path, MAX_BYTES) for path in paths})


def named() -> dict[str, str]:
    return dict(_named)


def _installed_files() -> Iterator[Path]:
    """The files that packages announce as `package:file.yaml`. None is imported, since it might import torch."""
    from importlib.metadata import entry_points

    for value in sorted({point.value for point in entry_points(group=ENTRY_POINT_GROUP)}):
        package, _, name = value.partition(":")
        top, *inner = package.strip().split(".")
        spec = importlib.util.find_spec(top)
        folders = spec.submodule_search_locations if spec else None
        yield Path(next(iter(folders or ()), top), *inner, name.strip())


def _read_installed(path: Path) -> str:
    if not path.is_file():
        raise UsageError(
            f"{path}: no such file; an entry point in {ENTRY_POINT_GROUP} reads `package:file.yaml`"
        )
    return files.read_text(path, MAX_BYTES)
