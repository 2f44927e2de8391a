"""Read what a project says about itself, and write its first matrix.yaml. None of its code is run."""

import ast
import configparser
import contextlib
import json
import os
import re
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from string import Template
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from diagdist import files
from diagdist.errors import UsageError
from diagdist.matrix import wheels
from diagdist.matrix.values import release_of

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_BYTES = 4 * 2**20  # of a file
_MAX_COMMAND = 6000  # characters. cmd takes 8,191.
_TEST_SETS = ("test", "tests", "testing", "dev")  # the names of extras and groups, the best first
_OLDEST_PYTHON = (3, 10)  # for which the tests get the plugin
_DEFAULT_OLDEST_TORCH = "2.7"
_TEST_FILE = re.compile(r"test_.*\.py|.*_test\.py")
_NOT_TESTS = re.compile(r"\..*|__pycache__|build|dist|node_modules|site-packages|third_party")
_DISTRIBUTED = re.compile(
    r"torch\.distributed|from torch import [^\n]*\bdistributed\b|common_(distributed|fsdp|dtensor)|torchrun"
    r"|DistributedDataParallel|[\"']ddp\w*[\"']|mark\.distributed|(debug|notebook)_launcher|accelerate.{1,4}launch"
)


@dataclass
class Project:
    python: str = ""  # its ranges, as it declares them
    torch: str = ""
    install: list[str] = field(default_factory=list)


@dataclass
class _Declared:
    """What the project's files say, from whichever has it."""

    python: str = ""
    requirements: list[str] = field(default_factory=list)
    extras: list[str] = field(default_factory=list)
    groups: dict[str, list[str]] = field(default_factory=dict)
    is_package: bool = False


def read() -> Project:
    """Of the project in the current folder. A file that cannot be read is passed over."""
    declared = _Declared()
    for name, reader in (
        ("pyproject.toml", _from_pyproject),
        ("setup.cfg", _from_setup_cfg),
        ("setup.py", _from_setup_py),
    ):
        with contextlib.suppress(
            UsageError, ValueError, TypeError, AttributeError, SyntaxError, RecursionError, configparser.Error
        ):
            reader(files.read_text(Path(name), MAX_BYTES), declared)
    with contextlib.suppress(UsageError):
        declared.requirements += files.read_text(Path("requirements.txt"), MAX_BYTES).splitlines()
    return Project(declared.python, _range_of_torch(declared.requirements), _to_install(declared))


def first_matrix(template: str) -> tuple[str, list[str]]:
    """The text of matrix.yaml, and a line on each choice."""
    project, table = read(), wheels.load(Path())
    pythons, torches = _versions(project, table)
    all_tests = list(_test_files())
    distributed = [path for path in all_tests if _is_distributed(path)]
    if distributed:
        paths, why = (
            _in_few_words(distributed, all_tests),
            f"{len(distributed)} of {len(all_tests)} test files use",
        )
    else:
        paths, why = [], f"none of {len(all_tests)} test files seems to use"
    names = [Path(path).name for path in distributed or all_tests]
    if len(set(names)) < len(names):  # pytest would refuse the second of two files with one name
        paths.insert(0, "--import-mode=importlib")
    command = " ".join(["python -m pytest", *paths])
    test = "test: >-\n" + "\n".join(f"  {word}" for word in ["python -m pytest", *paths])
    if not all_tests:
        test, command = "# test: python -m pytest", "nothing yet, so only the doctor runs"
    values = {"python": pythons, "torch": torches, "install": project.install}
    text = Template(template).substitute({key: json.dumps(value) for key, value in values.items()}, test=test)
    return text, [
        f"python   {', '.join(pythons)} ({_source(project.python)})",
        f"torch    {', '.join(torches)} ({_source(project.torch)})",
        f"install  {' '.join(project.install)}",
        f"test     {command} ({why} torch.distributed)",
    ]


def _source(declared: str) -> str:
    return f"the ends of {declared}" if declared else "the project names no range"


def _from_pyproject(text: str, declared: _Declared) -> None:
    data = tomllib.loads(text)
    project, poetry = data.get("project", {}), data.get("tool", {}).get("poetry", {})
    declared.is_package = bool(project or poetry)
    declared.python = str(project.get("requires-python", ""))
    declared.requirements += map(str, project.get("dependencies", []))
    declared.extras += [*project.get("optional-dependencies", {}), *poetry.get("extras", {})]
    groups = data.get("dependency-groups", {})
    declared.groups |= {name: list(_in_group(groups, name)) for name in _TEST_SETS if name in groups}
    for name, group in poetry.get("group", {}).items():
        declared.groups[name] = list(_from_poetry(group.get("dependencies", {})))
    for requirement in _from_poetry(poetry.get("dependencies", {})):
        if re.match(r"python\b(?!-)", requirement):
            declared.python = declared.python or requirement.removeprefix("python")
        declared.requirements.append(requirement)


def _in_group(groups: Mapping[str, Any], name: str) -> Iterator[str]:
    for item in groups.get(name, []):
        if isinstance(item, str):
            yield item
        else:
            yield from _in_group(groups, item.get("include-group"))


def _from_poetry(dependencies: Mapping[str, Any]) -> Iterator[str]:
    for name, wanted in dependencies.items():
        version = str(wanted.get("version", "") if isinstance(wanted, dict) else wanted)
        if caret := re.fullmatch(r"\^((\d+)[\d.]*)", version):
            version = f">={caret[1]},<{int(caret[2]) + 1}"
        elif re.fullmatch(r"~?\d[\d.]*", version):
            version = f"~={version[1:]}.0" if version[0] == "~" else f"=={version}"
        yield name + (version if version[:1] in "<>=!~" else "")


def _from_setup_cfg(text: str, declared: _Declared) -> None:
    settings = configparser.ConfigParser(interpolation=None)
    settings.read_string(text)
    declared.is_package |= settings.has_option("metadata", "name")
    declared.python = declared.python or settings.get("options", "python_requires", fallback="")
    declared.requirements += settings.get("options", "install_requires", fallback="").splitlines()
    if settings.has_section("options.extras_require"):
        declared.extras += settings.options("options.extras_require")


def _from_setup_py(text: str, declared: _Declared) -> None:
    """Only its literals: its code may do anything."""
    declared.is_package = True
    for node in ast.walk(ast.parse(text)):
        if (
            isinstance(node, ast.keyword)
            and node.arg == "python_requires"
            and isinstance(node.value, ast.Constant)
        ):
            declared.python = declared.python or str(node.value.value)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            declared.requirements.append(node.value)
        keys = (
            node.keys
            if isinstance(node, ast.Dict)
            else [node.slice]
            if isinstance(node, ast.Subscript)
            else []
        )
        declared.extras += [str(key.value) for key in keys if isinstance(key, ast.Constant)]


def _range_of_torch(requirements: Sequence[str]) -> str:
    for text in requirements:
        if text.strip().startswith("torch"):
            with contextlib.suppress(InvalidRequirement):
                requirement = Requirement(text.partition(" #")[0])
                if requirement.name == "torch" and requirement.specifier:
                    return re.sub(r"\+\w+", "", str(requirement.specifier))
    return ""


def _to_install(declared: _Declared) -> list[str]:
    own = ["."] if declared.is_package else ["-r requirements.txt"] * os.path.isfile("requirements.txt")
    for name in _TEST_SETS:
        lists = (f"requirements-{name}.txt", f"requirements_{name}.txt", f"{name}-requirements.txt")
        file = next(
            filter(os.path.isfile, (*lists, f"requirements/{name}.txt", f"{name}/requirements.txt")), None
        )
        if name in declared.extras and declared.is_package:
            own = [f".[{name}]"]
        elif name in declared.groups:
            own += [item for item in declared.groups[name] if not re.match(r"torch\b(?![-_])", item)]
        elif file:
            own.append(f"-r {file}")
        else:
            continue
        break
    return own if any(re.match(r"pytest\b(?![-_])", item) for item in own) else [*own, "pytest"]


def _versions(project: Project, table: wheels.Table) -> tuple[list[str], list[str]]:
    """The oldest and the newest of each that the project allows, and that have wheels together."""
    allowed = [
        release for release in table if _allows(project.torch or f">={_DEFAULT_OLDEST_TORCH}", release)
    ]
    pythons = {python for release in allowed for python in table[release].get("linux-x86_64", ())}
    pythons = {
        python for python in pythons if not python.endswith("t") and _allows(project.python, f"{python}.99")
    }
    ordered = sorted(pythons, key=release_of)
    ordered = [python for python in ordered if release_of(python) >= _OLDEST_PYTHON] or ordered
    if not ordered:
        raise UsageError(
            f"no torch that the project allows ({project.torch}) has a wheel for its Python ({project.python})"
        )
    own = "{}.{}".format(*sys.version_info)
    # The very newest Python often lacks the wheels of a project's other dependencies.
    newest = [python for python in ordered if python in table[list(table)[-5]]["linux-x86_64"]] or ordered
    chosen = [ordered[0], newest[-1]] if project.python else [own if own in ordered else newest[-1]]
    usable = [release for release in allowed if set(chosen) & set(table[release].get("linux-x86_64", ()))]
    series = release_of(usable[0])[:2]
    oldest = [release for release in usable if release_of(release)[:2] == series][-1]
    last = (
        "latest"
        if usable[-1] == list(table)[-1] and _allows(project.torch, f"{series[0]}.99")
        else usable[-1]
    )
    return list(dict.fromkeys(chosen)), list(dict.fromkeys([oldest, last]))


def _allows(declared: str, version: str) -> bool:
    try:
        versions = SpecifierSet(declared)
    except InvalidSpecifier:
        return True
    return versions.contains(version) or versions.contains(version.removesuffix(".99"))


def _test_files() -> Iterator[str]:
    """Under the project's folder of tests, if it has one. A package may hold scripts that only look like tests."""
    for top in [name for name in ("tests", "test") if os.path.isdir(name)] or ["."]:
        for folder, inner, names in os.walk(top):
            inner[:] = (
                []
                if "pyvenv.cfg" in names
                else sorted(name for name in inner if not _NOT_TESTS.fullmatch(name))
            )
            yield from (Path(folder, name).as_posix() for name in sorted(names) if _TEST_FILE.fullmatch(name))


def _is_distributed(path: str) -> bool:
    if shlex.quote(path) != path:  # no quoting serves every shell
        return False
    try:
        return bool(_DISTRIBUTED.search(files.read_text(Path(path), MAX_BYTES)))
    except UsageError:
        return False


def _in_few_words(chosen: Sequence[str], all_tests: Sequence[str]) -> list[str]:
    """A folder stands for its files if all are chosen, so that new ones run too, or if they are too many."""
    others = set(all_tests) - set(chosen)
    is_long = sum(len(path) + 1 for path in chosen) > _MAX_COMMAND
    words = []
    for path in chosen:
        folders = [folder.as_posix() for folder in reversed(Path(path).parents[:-1])]
        whole = [folder for folder in folders if not any(other.startswith(f"{folder}/") for other in others)]
        words.append(next(iter(whole or (folders[-1:] if is_long else [])), path))
    return [word for word in dict.fromkeys(words) if not any(word.startswith(f"{other}/") for other in words)]
