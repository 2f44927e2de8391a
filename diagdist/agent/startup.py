"""Wait in every Python process for torch or pytest to be imported, and only then start the agent.

This imports nothing that Python has not loaded already. The job's own folder may hide a standard module, and
most processes never need the agent.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any, Callable

    from .process import Agent
    from .trial.observer import Observer

VARIABLE = "DIAGDIST_AGENT"  # the watcher's process id, the parts, and the folder, with spaces between them
PYTEST_RECORDER = "diagdist_agent.pytest_recorder"
TEST_VARIABLE = "DIAGDIST_TEST_NAME"
STEPS_VARIABLE = "DIAGDIST_AUDIT_STEPS"
_STARTS_CHILDREN = ("subprocess", "multiprocessing.popen_fork")


class Part:
    """What can be switched on. Not an enum, which would have to be imported."""

    CRASHES = "crashes"  # the stack at a fatal signal
    FAILURES = "failures"  # exceptions, children's exit codes, and what the other ranks need after a failure
    CALLS = "calls"  # a rank's counts and, on request, its history and stacks
    STACKS = "stacks"  # stacks on request from any process, not only from a rank
    SIGNAL = "signal"  # stacks at a signal, for a process that diagdist is about to end
    TESTS = "tests"  # each test's outcome, the torch that it imports, and the ranks that it crosses
    AUDIT = "audit"  # fingerprints of parameters and inputs, and a stop after some steps
    ON_CPU = "on-cpu"  # the CPU and gloo in the place of CUDA and NCCL
    TRIAL = "trial"  # for `reduce`: where each rank stands, at which it is then held


class ImportWatcher:
    def __init__(self, watcher: int, parts: list[str], folder: str) -> None:
        self._watcher, self._parts, self.folder = watcher, parts, folder
        self._agent: Agent | None = None
        self._is_awake = False
        self._offers_recorder = Part.TESTS in parts
        self._notes_exits = Part.FAILURES in parts and sys.platform != "win32"

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name in _STARTS_CHILDREN and self._notes_exits:
            return self._spec_with_epilogue(name, path, self._note_exits)
        if name == "unittest.runner" and Part.TESTS in self._parts:
            return self._spec_with_epilogue(name, path, _record_unittest)
        if name == "_pytest" and self._offers_recorder:
            # Set only here, since a pytest that could not import the plugin would refuse to start.
            self._offers_recorder = False
            set_pytest_plugins([*other_pytest_plugins(), PYTEST_RECORDER])
        if name == "torch":
            self.wake()
        if self._agent:
            self._agent.before_import(name)
            if name == "torch" and Part.AUDIT in self._parts:
                return self._spec_with_epilogue(name, path, self._agent.start_audit)
        return None

    def wake(self) -> None:
        if self._is_awake:
            return
        self._is_awake = True
        try:
            from .process import Agent
        except Exception:  # Python is too old or lacks ctypes, or the job's own folder hides a module
            return
        self._agent = Agent(self.folder, self._parts, self._watcher)
        self._agent.start()
        if self._notes_exits:
            for name in _STARTS_CHILDREN:
                self._note_exits(sys.modules.get(name))

    def observe_trial(self) -> Observer:
        """In a rank that has been forked after torch's import."""
        assert self._agent
        return self._agent.observe(wants_facts=False)

    def _spec_with_epilogue(
        self, name: str, path: Any, epilogue: Callable[[ModuleType], None]
    ) -> ModuleSpec | None:
        """The module's own spec, with `epilogue` run once it has been imported."""
        spec: Any = None
        for finder in sys.meta_path:
            if spec is None and finder is not self and hasattr(finder, "find_spec"):
                spec = finder.find_spec(name, path)
        if spec is None or type(spec.loader).__name__ != "SourceFileLoader":  # any other may be shared
            return None

        def exec_module(module: ModuleType) -> None:
            del spec.loader.exec_module
            spec.loader.exec_module(module)
            epilogue(module)

        spec.loader.exec_module = exec_module
        return spec  # type: ignore[no-any-return]

    def _note_exits(self, module: ModuleType | None) -> None:
        """A launcher that never imports torch is still the only one to learn how its ranks ended."""
        popen: Any = getattr(module, "Popen", None)
        if isinstance(popen, type) and "returncode" not in vars(popen):
            popen.returncode = _ExitCode(self.folder)  # type: ignore[attr-defined]


class _ExitCode:
    """Sees a child's `returncode` being set. With no __get__, reading it is not touched."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def __set__(self, popen: object, code: object) -> None:
        vars(popen)["returncode"] = code
        if type(code) is not int:
            return
        record = f"{self._folder}{os.sep}{vars(popen).get('pid')}"
        try:
            os.stat(f"{record}.identity")
            os.close(os.open(f"{record}.exit{code}", os.O_WRONLY | os.O_CREAT, 0o600))  # it takes no space
        except OSError as error:
            if error.errno is None:  # not the system's, but that of the job's signal handler
                raise


def _record_unittest(runner: ModuleType) -> None:
    try:
        from . import unittest_recorder
    except Exception:  # as in wake()
        return
    unittest_recorder.tap(runner.TextTestResult)


def install() -> None:
    if VARIABLE in os.environ:
        watcher, parts, folder = os.environ[VARIABLE].split(" ", 2)
        sys.meta_path.insert(0, ImportWatcher(int(watcher), parts.split(","), folder))


def installed() -> ImportWatcher:
    return next(finder for finder in sys.meta_path if isinstance(finder, ImportWatcher))


def other_pytest_plugins() -> list[str]:
    names = os.environ.get("PYTEST_PLUGINS", "").split(",")
    return [name for name in names if name and name != PYTEST_RECORDER]


def set_pytest_plugins(names: list[str]) -> None:
    if names:
        os.environ["PYTEST_PLUGINS"] = ",".join(names)
    else:
        os.environ.pop("PYTEST_PLUGINS", None)
