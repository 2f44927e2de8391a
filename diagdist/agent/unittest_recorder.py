"""Record each test that unittest's own runner runs, under the name that pytest would give it."""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
import traceback
from typing import Any, Callable

from . import startup, suite, taps

_UNEXPECTED_SUCCESS = "the test was expected to fail, and passed"


def tap(result_class: type) -> None:
    """For TextTestResult, from which other runners derive theirs."""
    original = result_class.startTestRun  # type: ignore[attr-defined]

    def start_test_run(result: Any) -> None:
        if suite.OUTERMOST_VARIABLE not in os.environ:
            with taps.quietly():
                _Recorder().follow(result)
        original(result)

    result_class.startTestRun = start_test_run  # type: ignore[attr-defined]


class _Recorder:
    def __init__(self) -> None:
        self._folder = os.getcwd()  # a test may change it

    def follow(self, result: Any) -> None:
        os.environ[suite.OUTERMOST_VARIABLE] = str(os.getpid())
        suite.tell_of_runner()
        startup.installed().wake()
        listeners: dict[str, Callable[..., object]] = {
            "startTest": self._began,
            "stopTest": self._ended,
            "stopTestRun": lambda: os.environ.pop(suite.OUTERMOST_VARIABLE),
            "addSuccess": lambda test: suite.tell("passed", test=self._name(test)),
            "addExpectedFailure": lambda test, _: suite.tell("xfailed", test=self._name(test)),
            "addSkip": lambda test, reason: suite.tell("skipped", test=self._name(test), reason=str(reason)),
            "addError": self._failed,
            "addFailure": self._failed,
            "addSubTest": lambda test, _, error: self._failed(test, error) if error else None,
            "addUnexpectedSuccess": lambda test: self._failed(
                test, (AssertionError, AssertionError(_UNEXPECTED_SUCCESS), None)
            ),
        }
        for name, listener in listeners.items():
            setattr(result, name, _before(getattr(result, name), listener))

    def _began(self, test: Any) -> None:
        line = 1
        with contextlib.suppress(AttributeError):
            line = inspect.unwrap(getattr(type(test), test._testMethodName)).__code__.co_firstlineno
        suite.tell("began", test=self._name(test), file=_file(test), line=line)
        suite.enter(self._name(test))

    def _ended(self, test: Any) -> None:
        suite.enter("")
        suite.tell("ended", test=self._name(test))

    def _failed(self, test: Any, error: Any) -> None:
        message = "".join(traceback.format_exception_only(*error[:2])).strip()
        suite.tell(
            "failed",
            test=self._name(test),
            file=_file(test),
            when="call",
            message=suite.shortened(message),
            text=suite.shortened("".join(traceback.format_exception(*error))),
            output=suite.shortened(suite.output_of(error[1])),
            is_excused=False,
        )

    def _name(self, test: Any) -> str:
        """What is no test, such as a module that cannot be imported, keeps unittest's name for it."""
        test = getattr(test, "test_case", test)  # of a subtest
        if type(test).__module__.startswith(("unittest.", "doctest")):
            return str(test.id())
        path = os.path.relpath(_file(test), self._folder).replace("\\", "/")
        return f"{path}::{type(test).__name__}::{test._testMethodName}"


def _file(test: Any) -> str:
    return os.path.abspath(getattr(sys.modules.get(type(test).__module__), "__file__", None) or "?")


def _before(method: Callable[..., object], listener: Callable[..., object]) -> Callable[..., object]:
    def both(*arguments: object, **options: object) -> object:
        with taps.quietly():
            listener(*arguments, **options)
        return method(*arguments, **options)

    return both
