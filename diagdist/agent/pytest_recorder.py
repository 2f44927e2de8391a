"""The pytest plugin that records each test of a cell. For Python 3.8+ and pytest 6+. PYTEST_DONT_REWRITE

It writes one line of JSON for each event, at once, so that a hang or a crash loses nothing before it.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
from typing import Any, Sequence

import pytest

from . import startup

OUTERMOST_VARIABLE = "DIAGDIST_OUTERMOST_PYTEST"
EXPECTED_FILE = "expected.json"
MAX_TEXT = 20_000
_REASON = "expected in diagdist's matrix"

_agent = startup.installed()
startup.set_pytest_plugins(
    startup.other_pytest_plugins()
)  # a child process may be unable to import this file


def pytest_configure(config: Any) -> None:
    # A session inside another is xdist's worker, a rank, or a test of a plugin. The outer one reports for it.
    is_outermost = OUTERMOST_VARIABLE not in os.environ
    with contextlib.suppress(OSError):
        events = _Events()
        config.add_cleanup(events.close)
        config.pluginmanager.register(_TimeLimits(config, events))
        if is_outermost:
            os.environ[OUTERMOST_VARIABLE] = str(os.getpid())
            config.pluginmanager.register(_Recorder(config, events))
    _agent.wake()


class _Events:
    def __init__(self) -> None:
        self._file = open(os.path.join(_agent.folder, f"{os.getpid()}.tests"), "ab", buffering=0)  # noqa: SIM115
        self._encode = json.JSONEncoder().encode  # bound now, since a test may patch json

    def write(self, kind: str, **facts: object) -> None:
        with contextlib.suppress(OSError, ValueError):
            self._file.write(self._encode({"kind": kind, **facts}).encode() + b"\n")

    def close(self) -> None:
        self._file.close()


def _name(config: Any, node_id: str) -> str:
    """The test's id as pytest prints it, from the folder that it was started in, and the same on every system."""
    path, colons, rest = str(node_id).partition("::")
    root = str(getattr(config, "rootpath", None) or config.rootdir)
    with contextlib.suppress(ValueError):  # on Windows, another drive
        if path:
            path = os.path.relpath(os.path.join(root, path), str(config.invocation_params.dir))
    return path.replace("\\", "/") + colons + rest


class _TimeLimits:
    """Tells of pytest-timeout's limits, so that the stacks can be taken before it ends a test."""

    def __init__(self, config: Any, events: _Events) -> None:
        self._config, self._events = config, events

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: Any, settings: Any) -> None:
        self._events.write("limit", test=_name(self._config, item.nodeid), seconds=settings.timeout)


class _Recorder:
    def __init__(self, config: Any, events: _Events) -> None:
        self._config, self._events = config, events
        self._root = str(getattr(config, "rootpath", None) or config.rootdir)
        with open(os.path.join(_agent.folder, EXPECTED_FILE), encoding="ascii") as file:
            self._expected = [re.compile(pattern) for pattern in json.load(file)]

    def pytest_collection_finish(self, session: Any) -> None:
        self._events.write("collected", count=len(session.items))

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self._events.write("collected", count=len(ids))

    @pytest.hookimpl(tryfirst=True)
    def pytest_collectreport(self, report: Any) -> None:
        if report.failed and self._record_failure(report):
            report.outcome, report.longrepr = "skipped", (self._file(report.nodeid), 1, _REASON)

    def pytest_runtest_logstart(self, nodeid: str, location: tuple[str, int | None, str]) -> None:
        # `location` is where the function is written, which for an inherited test is another file.
        file, line = os.path.join(self._root, location[0]), (location[1] or 0) + 1
        self._events.write("began", test=_name(self._config, nodeid), file=file, line=line)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: Any) -> None:
        name = _name(self._config, report.nodeid)
        if report.failed and self._record_failure(report):
            # As an xfail it stops neither `pytest -x` nor the script, so the other tests still run.
            report.outcome, report.wasxfail = "skipped", _REASON
        elif report.passed and report.when == "call" and not hasattr(report, "context"):  # not a subtest
            self._events.write("passed", test=name)
        if report.when not in ("setup", "call"):  # the teardown, or xdist's report of a crashed worker
            self._events.write("ended", test=name)

    def _record_failure(self, report: Any) -> bool:
        """Record it, and say whether it was expected."""
        name, text = _name(self._config, report.nodeid), report.longreprtext
        is_expected = any(pattern.match(name) for pattern in self._expected)
        crash = getattr(report.longrepr, "reprcrash", None)
        self._events.write(
            "failed",
            test=name,
            file=self._file(report.nodeid),
            when=report.when,
            message=_shortened(crash.message if crash else ""),
            text=_shortened(text),
            output=_shortened("\n".join(f"--- {title}\n{body}" for title, body in report.sections)),
            is_excused=is_expected,
        )
        return is_expected

    def _file(self, node_id: str) -> str:
        return os.path.join(self._root, node_id.partition("::")[0])


def _shortened(text: str) -> str:
    """The start and the end, in whole lines: half a token would escape redaction."""
    if len(text) <= MAX_TEXT:
        return text
    start, end = text[: MAX_TEXT // 4], text[-MAX_TEXT * 3 // 4 :]
    first_lines = start.rpartition("\n")[0] or start.rpartition(" ")[0]
    return first_lines + "\n[... left out ...]\n" + end.partition("\n")[2]
