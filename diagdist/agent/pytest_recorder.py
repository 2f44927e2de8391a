"""The pytest plugin that records each test of a cell. For Python 3.8+ and pytest 6+. PYTEST_DONT_REWRITE"""

from __future__ import annotations

import contextlib
import json
import os
import re
from typing import Any, Sequence

import pytest

from . import startup, suite, taps
from .suite import OUTERMOST_VARIABLE, shortened, tell

_REASON = "expected in diagdist's matrix"
_NO_TESTS = 5  # pytest's exit code

# A child process may be unable to import this file.
startup.set_pytest_plugins(startup.other_pytest_plugins())
if OUTERMOST_VARIABLE not in os.environ:
    suite.tell_of_runner()  # now, since a bad conftest.py stops pytest before any hook


def pytest_configure(config: Any) -> None:
    # A session inside another is xdist's worker, a rank, or a test of a plugin. The outer one reports for it.
    is_outermost = OUTERMOST_VARIABLE not in os.environ
    is_its_worker = hasattr(config, "workerinput") and not os.environ.get(startup.TEST_VARIABLE)
    with contextlib.suppress(OSError), open(
        os.path.join(suite.folder(), suite.ORDERS_FILE), encoding="ascii"
    ) as file:
        orders = json.load(file)
        if is_outermost or is_its_worker:
            config.pluginmanager.register(_Runner(config, orders["only"]))
        if is_outermost:
            os.environ[OUTERMOST_VARIABLE] = str(os.getpid())
            config.add_cleanup(lambda: os.environ.pop(OUTERMOST_VARIABLE, None))
            config.pluginmanager.register(_Recorder(config, orders["expected"]))
    startup.installed().wake()


def _root(config: Any) -> str:
    return str(getattr(config, "rootpath", None) or config.rootdir)


def _name(config: Any, node_id: str) -> str:
    """The test's id as pytest prints it, from the folder that it was started in, and the same on every system."""
    path, colons, rest = str(node_id).partition("::")
    with contextlib.suppress(ValueError):  # on Windows, another drive
        if path:
            path = os.path.relpath(os.path.join(_root(config), path), str(config.invocation_params.dir))
    return path.replace("\\", "/") + colons + rest


class _Runner:
    """The part that must be in the process which runs the tests."""

    def __init__(self, config: Any, only: str | None) -> None:
        self._config, self._only = config, only

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        if self._only:
            names = {item: _name(self._config, item.nodeid) for item in items}
            items[:] = [item for item, name in names.items() if self._only in (name, name.partition("::")[0])]

    def pytest_sessionfinish(self, session: Any) -> None:
        if self._only and session.exitstatus == _NO_TESTS:  # the script's next pytest may have that test
            session.exitstatus = 0

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self, item: Any) -> Any:
        suite.enter(_name(self._config, item.nodeid))
        yield
        suite.enter("")

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, item: Any, call: Any) -> Any:
        report = (yield).get_result()
        with taps.quietly():
            suite.exchanges.count()  # before the test is said to have ended
        if report.failed and hasattr(item, "stands_in_for"):
            report.diagdist_has_marker = True
        output = suite.output_of(call.excinfo.value if call.excinfo else None)
        if output:
            report.diagdist_output = shortened(output)

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: Any, settings: Any) -> None:
        """So that the stacks can be taken before pytest-timeout ends a test."""
        tell("limit", test=_name(self._config, item.nodeid), seconds=settings.timeout)


class _Recorder:
    def __init__(self, config: Any, expected: Sequence[str]) -> None:
        self._config, self._expected = config, [re.compile(pattern) for pattern in expected]

    def pytest_collection_finish(self, session: Any) -> None:
        tell("collected", count=len(session.items))

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        tell("collected", count=len(ids))

    @pytest.hookimpl(tryfirst=True)
    def pytest_collectreport(self, report: Any) -> None:
        if report.skipped:
            self._record_skip(report)
        elif report.failed and self._record_failure(report):
            report.outcome, report.longrepr = "skipped", (self._file(report.nodeid), 1, _REASON)

    def pytest_runtest_logstart(self, nodeid: str, location: tuple[str, int | None, str]) -> None:
        # `location` is where the function is written, which for an inherited test is another file.
        file, line = os.path.join(_root(self._config), location[0]), (location[1] or 0) + 1
        tell("began", test=_name(self._config, nodeid), file=file, line=line)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: Any) -> None:
        name, is_subtest = _name(self._config, report.nodeid), hasattr(report, "context")
        if report.failed and self._record_failure(report):
            # As an xfail it stops neither `pytest -x` nor the script, so the other tests still run.
            report.outcome, report.wasxfail = "skipped", _REASON
        elif report.skipped and not is_subtest:
            self._record_skip(report)
        elif report.passed and report.when == "call" and not is_subtest:
            tell("passed", test=name)
        if report.when not in ("setup", "call"):  # the teardown, or xdist's report of a crashed worker
            tell("ended", test=name)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: Any) -> None:
        tell("finished", code=int(session.exitstatus))

    def _record_skip(self, report: Any) -> None:
        name, xfail = _name(self._config, report.nodeid), getattr(report, "wasxfail", None)
        if xfail is not None and report.when == "call":
            tell("xfailed", test=name)
        else:
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else f"xfail: {xfail}"
            tell("skipped", test=name, reason=re.sub("^Skipped:? ?", "", str(reason))[:1000])

    def _record_failure(self, report: Any) -> bool:
        """Record it, and say whether it was expected."""
        name = _name(self._config, report.nodeid)
        is_expected = any(pattern.match(name) for pattern in self._expected)
        crash = getattr(report.longrepr, "reprcrash", None)
        sections = [f"--- {title}\n{body}" for title, body in report.sections]
        tell(
            "failed",
            test=name,
            file=self._file(report.nodeid),
            when=report.when,
            message=shortened(crash.message if crash else ""),
            text=shortened(report.longreprtext),
            output=shortened("\n".join([*sections, getattr(report, "diagdist_output", "")])),
            is_excused=is_expected,
            has_marker=hasattr(report, "diagdist_has_marker"),
        )
        return is_expected

    def _file(self, node_id: str) -> str:
        return os.path.join(_root(self._config), node_id.partition("::")[0])
