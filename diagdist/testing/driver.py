"""For `diagdist reduce`: write one distributed test, with its fixtures, as a script for torchrun."""

import ast
import inspect
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pytest

from diagdist.testing import needs

_START = """\
import os
import pathlib
import torch
import torch.distributed as dist
"""
_FIXTURES = {
    "rank": "dist.get_rank()",
    "world_size": "dist.get_world_size()",
    "backend": "str(dist.get_backend())",
    "tmp_path": "pathlib.Path(tempfile.mkdtemp())",
    "shared_tmp_path": "pathlib.Path(tempfile.gettempdir())",
}


class _Unfit(Exception):
    pass


class Describer:
    """A plugin, which saves its answer as JSON."""

    def __init__(self, file: str) -> None:
        self._file, self._answer = Path(file), dict[str, Any]()

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        try:
            self._answer = _describe(session.items)
        except _Unfit as problem:
            self._file.write_text(json.dumps({"problem": str(problem)}))
            pytest.exit(str(problem))
        self._file.write_text(json.dumps({"problem": "the test did not fail"}))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self._file.write_text(json.dumps({**self._answer, "report": report.longreprtext}))


def _describe(items: Sequence[pytest.Item]) -> dict[str, Any]:
    if len(items) != 1 or not hasattr(items[0], "stands_in_for"):
        raise _Unfit(
            f"it takes one test with diagdist's marker, and the command has chosen {len(items)} of any kind"
        )
    test: Any = items[0].stands_in_for
    group = needs.group_of(test)
    if group.nodes or group.dies:
        raise _Unfit("it takes no test with `nodes` or `dies`")
    lines = [f"dist.init_process_group({group.backend!r})"]
    if group.backend == "nccl":
        lines.append("torch.cuda.set_device(dist.get_rank())")
    owner = test.module.__name__
    if test.cls:
        lines.append(f"instance = {owner}.{test.cls.__name__}()")
    modules, done = {owner}, set[str]()
    for name in test.fixturenames:
        _set_up(name, test, lines, modules, done)
    given = ", ".join(f"{name}={name}" for name in test._fixtureinfo.argnames)
    lines.append(f"{'instance' if test.cls else owner}.{test.originalname}({given})")
    imports = "".join(f"import {name}\n" for name in ("tempfile", *sorted(modules)))
    source = _START + imports + "\n".join(lines) + "\n"
    return {"source": source, "size": group.world_size, "python": sys.executable, "path": sys.path}


def _set_up(name: str, test: Any, lines: list[str], modules: set[str], done: set[str]) -> None:
    """pytest has no public way to find a test's fixtures."""
    if name in done:
        return
    done.add(name)
    parameters = getattr(getattr(test, "callspec", None), "params", {})
    definitions = test._fixtureinfo.name2fixturedefs.get(name)
    function = definitions[-1].func if definitions else None
    is_own = (
        function is not None
        and "-packages" not in inspect.getfile(function)
        and "diagdist" not in function.__module__
    )
    if name in _FIXTURES and not is_own:
        lines.append(f"{name} = {_FIXTURES[name]}")
    elif name in parameters and not is_own:
        lines.append(f"{name} = {_source_of(parameters[name], name)}")
    elif function and is_own:
        arguments = []
        for each in definitions[-1].argnames:
            if each == "request":
                arguments.append(
                    f"request=type('Request', (), {{'param': {_source_of(parameters.get(name), name)}}})"
                )
            else:
                _set_up(each, test, lines, modules, done)
                arguments.append(f"{each}={each}")
        modules.add(function.__module__)
        is_method = "." in function.__qualname__
        call = f"{'instance' if is_method else function.__module__}.{function.__name__}.__wrapped__({', '.join(arguments)})"
        lines.append(
            f"{name} = next(({name}_fixture := {call}))"
            if inspect.isgeneratorfunction(function)
            else f"{name} = {call}"
        )
    elif name in test._fixtureinfo.argnames:
        raise _Unfit(f"the test needs the fixture `{name}`, which is not the project's own")


def _source_of(value: object, name: str) -> str:
    text = repr(value)
    try:
        if not text.startswith("torch.") or not text.removeprefix("torch.").isalnum():
            ast.literal_eval(text)
    except (ValueError, SyntaxError):
        raise _Unfit(f"the test's parameter `{name}` is no plain value") from None
    return text
