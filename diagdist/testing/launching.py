"""Start the ranks of distributed tests, and gather what they leave. Tests with the same size and backend
share ranks that live on.
"""

import asyncio
import contextlib
import json
import os
import random
import shutil
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pytest

from diagdist.agent.startup import TEST_VARIABLE
from diagdist.processes.monitor import Deadlines
from diagdist.processes.outcome import Outcome, read_log
from diagdist.processes.plan import Plan
from diagdist.processes.runner import Runner
from diagdist.processes.supervisor import Supervisor, run_interruptibly
from diagdist.recorder import live
from diagdist.testing import needs
from diagdist.testing.needs import Group
from diagdist.testing.ranks.session import run_tests
from diagdist.testing.verdict import Ending, Run, conclude

STARTUP_SECONDS = 60
_RUNNER = pytest.StashKey[Runner]()
NAME = "diagdist-pools"
MAX_POOLS = 4  # at a time, since idle ranks hold memory
_Key = tuple[int, str, int | None]


def runner_of(config: pytest.Config) -> Runner:
    if _RUNNER not in config.stash:
        supervisor = Supervisor()
        config.add_cleanup(supervisor.close)
        config.stash[_RUNNER] = Runner(supervisor, sys.executable)
        config.stash[_RUNNER].warm_up(os.environ, "torch", "pytest")
    return config.stash[_RUNNER]


def on_new_ranks(item: pytest.Item, group: Group, timeout: float) -> Run:
    runner = runner_of(item.config)
    with tempfile.TemporaryDirectory(dir=runner.supervisor.scratch(), ignore_cleanup_errors=True) as name:
        folder = Path(name)
        test = request(folder, 1, item, None)
        plan, deadlines = (
            plan_for(item.config, group, folder, [item.path]),
            Deadlines(timeout, STARTUP_SECONDS),
        )
        outcome = run_interruptibly(runner.run([plan], group.world_size, os.environ, deadlines, fork=True))
        merge_coverage(folder)
        return gather(test, outcome)


def request(folder: Path, number: int, item: pytest.Item, then: object) -> Path:
    """Ask the ranks for a test, and return its folder. `then` is the test after it, "unknown", or None."""
    test = folder / str(number)
    (test / "shared").mkdir(parents=True)
    seed, name = random.SystemRandom().getrandbits(64), os.environ.get(TEST_VARIABLE, "")
    (test / "partial").write_text(
        json.dumps({"test": address(item), "then": then, "seed": seed, "name": name})
    )
    (test / "partial").replace(test / "request.json")
    return test


def address(item: pytest.Item) -> list[str]:
    return [str(item.path), item.nodeid.partition("::")[2].partition("@")[0]]  # xdist adds @group


def plan_for(config: pytest.Config, group: Group, folder: Path, files: Sequence[Path]) -> Plan:
    current = _coverage()
    measured = current and {
        name: current.get_option(f"run:{name}") for name in ("source", "branch", "omit", "include")
    }
    instructions = {
        "files": list(map(str, files)),
        "arguments": [word for word in config.invocation_params.args if word != "--"],
        "more": ["--no-cov"] if hasattr(config.option, "no_cov") else [],
        "invoked_in": str(config.invocation_params.dir),
        "path": sys.path,
        "modules": str(Path(__file__).with_name("ranks")),
        "bytecode": str(folder.with_name("bytecode")),
        "coverage": measured,
        "nodes": group.nodes,
        "dies": group.dies,
    }
    (folder / "instructions.json").write_text(json.dumps(instructions))
    variables = {
        "DIAGDIST_TEST": str(folder),
        "DIAGDIST_BACKEND": group.backend,
        "DIAGDIST_REUSE": "1" if group.reuse else "",
    }
    return Plan(
        run_tests,
        checks_exit=True,
        counts_calls=True,
        variables=variables,
        is_queued=False,
        dying=tuple(group.dies),
    )


def gather(test: Path, outcome: Outcome | None) -> Run:
    """`outcome` is None while the ranks live on."""
    logs = {
        path.stem: read_log(path).strip()
        for path in sorted(test.glob("*.log"), key=lambda path: int(path.stem))
    }
    output = [f"--- rank {rank}\n{text}" for rank, text in logs.items() if text]
    ranks = outcome.ranks if outcome else []
    return Run(
        outcome=outcome,
        endings=[Ending(**json.loads(path.read_text())) for path in test.glob("*.ending")],
        notes=[json.loads(path.read_text()) for path in sorted(test.glob("*.notes"))],
        histories=live.combine(live.read(each.history) for each in ranks if each.history),
        output="\n".join(filter(None, [*output, outcome.output if outcome else ""])),
    )


def _coverage() -> Any:
    return sys.modules["coverage"].Coverage.current() if "coverage" in sys.modules else None


def merge_coverage(folder: Path) -> None:
    for path in folder.glob("rank*/coverage") if _coverage() else ():
        with contextlib.suppress(Exception):  # a rank that was stopped may have left half a file
            data = sys.modules["coverage"].CoverageData(str(path))
            data.read()
            _coverage().get_data().update(data)


class Pool:
    """Its ranks are watched only while a test runs, on an event loop of its own."""

    def __init__(self, config: pytest.Config, group: Group, files: Sequence[Path]) -> None:
        runner = runner_of(config)
        self.last_test = ""
        self._folder = Path(tempfile.mkdtemp(dir=runner.supervisor.scratch()))
        self._size, self._count = group.world_size, 0
        self._deadlines = Deadlines(STARTUP_SECONDS, STARTUP_SECONDS)
        plan = plan_for(config, group, self._folder, files)
        self._loop = asyncio.new_event_loop()
        self._ranks = self._loop.create_task(
            runner.run([plan], self._size, os.environ, self._deadlines, fork=True)
        )

    @property
    def is_open(self) -> bool:
        return not self._loop.is_closed()

    def run(self, item: pytest.Item, then: object, timeout: float) -> tuple[Run, bool]:
        """Also says whether the ranks got as far as this test."""
        self._count += 1
        self._deadlines.scenario = max(STARTUP_SECONDS, timeout)
        test = request(self._folder, self._count, item, then)
        outcome = self._wait(lambda: os.path.exists(test / "0.log"))  # which has restarted the clock
        self._deadlines.scenario = timeout
        marks = [test / f"{rank}.done" for rank in range(self._size)]
        outcome = outcome or self._wait(lambda: then is not None and all(map(os.path.exists, marks)))
        run, has_begun = gather(test, outcome), any(test.glob("*.log"))
        shutil.rmtree(test, ignore_errors=True)
        if outcome:
            self.close()
        return run, has_begun

    def finish(self) -> Run:
        """Let the ranks tear down their fixtures and exit."""
        self._deadlines.scenario = STARTUP_SECONDS
        (last := self._folder / str(self._count + 1)).mkdir()
        (last / "stop").touch()
        run = gather(last, self._wait(lambda: False))
        self.close()
        return run

    def close(self) -> None:
        if self.is_open:
            self._ranks.cancel()
            self._loop.run_until_complete(asyncio.gather(self._ranks, return_exceptions=True))
            self._loop.close()
            merge_coverage(self._folder)
            shutil.rmtree(self._folder, ignore_errors=True)

    def _wait(self, is_done: Callable[[], bool]) -> Outcome | None:
        async def watch() -> Outcome | None:
            began = time.monotonic()
            while not is_done():
                if self._ranks.done():
                    return self._ranks.result()
                await asyncio.sleep(min(0.0005 + (time.monotonic() - began) / 20, 0.02))
            return None

        watching = self._loop.create_task(watch())
        try:
            return self._loop.run_until_complete(watching)
        finally:
            watching.cancel()  # after Ctrl-C


class Pools:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._pools: dict[_Key, Pool] = {}  # the one that was used last comes last
        self._tests: dict[_Key, list[pytest.Item]] = {}
        self._next: dict[pytest.Item, pytest.Item] = {}  # on the same ranks

    def run(self, item: pytest.Item, next_item: pytest.Item | None, group: Group, timeout: float) -> Run:
        self._look_ahead(item.session)
        key = group.world_size, group.backend, group.nodes
        while True:
            pool = self._pools.pop(key, None)
            if pool is None:
                if len(self._pools) >= MAX_POOLS:
                    self._finish(next(iter(self._pools)))
                files = dict.fromkeys(test.path for test in (*self._tests.get(key, ()), item))
                pool = Pool(self._config, group, list(files))
            self._pools[key] = pool
            run, has_begun = pool.run(item, self._then(item, next_item, key), timeout)
            earlier, pool.last_test = pool.last_test, item.nodeid
            if not pool.is_open:
                del self._pools[key]
            if has_begun or not earlier:
                return run
            try:  # that was none of this test's doing, so it gets new ranks
                conclude(run, timeout)
            except pytest.fail.Exception as failure:
                warnings.warn(
                    f"the shared ranks failed after {earlier}: {failure}", RuntimeWarning, stacklevel=1
                )

    def finish(self) -> None:
        while self._pools:
            self._finish(next(iter(self._pools)))

    def close(self) -> None:
        for pool in self._pools.values():
            pool.close()

    def _finish(self, key: _Key) -> None:
        pool = self._pools.pop(key)
        try:
            conclude(pool.finish(), STARTUP_SECONDS)
        except pytest.fail.Exception as failure:
            message = f"the ranks that last ran {pool.last_test} failed as they ended: {failure}"
            raise pytest.fail.Exception(message, pytrace=False) from None

    def _then(self, item: pytest.Item, next_item: pytest.Item | None, key: _Key) -> object:
        """The ranks tear down the fixtures that their next test does not need. Under xdist it may be unknown."""
        if not hasattr(self._config, "workerinput"):
            return address(self._next[item]) if item in self._next else None
        if next_item is None:
            return None
        return address(next_item) if _key_of(next_item) == key else "unknown"

    def _look_ahead(self, session: pytest.Session) -> None:
        if self._tests:
            return
        for item in session.items:
            if key := _key_of(item):
                if earlier := self._tests.setdefault(key, []):
                    self._next[earlier[-1]] = item
                earlier.append(item)


def _key_of(item: pytest.Item) -> _Key | None:
    with contextlib.suppress(pytest.fail.Exception):  # it says so when its turn comes
        if hasattr(item, "stands_in_for") and (group := needs.group_of(item)).reuse:
            return group.world_size, group.backend, group.nodes
    return None


def of(config: pytest.Config) -> Pools:
    if not config.pluginmanager.has_plugin(NAME):
        runner_of(config)  # first, so that it is cleaned up last
        config.pluginmanager.register(new := Pools(config), NAME)
        config.add_cleanup(new.close)
    pools = config.pluginmanager.get_plugin(NAME)
    assert isinstance(pools, Pools)
    return pools
