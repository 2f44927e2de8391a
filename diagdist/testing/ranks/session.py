"""One rank of distributed tests: a pytest session of its own, which runs the tests that it is asked for."""

import contextlib
import gc
import importlib.util
import io
import json
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

TEARDOWN_SECONDS = 3  # after a failure, a fixture may wait for ever on a peer
# What only the main process should do: report, debug, distribute, retry and choose tests.
_OFF = """
    xmlpath htmlpath report_log log_file json_report allure_report_dir pastebin usepdb trace numprocesses reruns
    lf failedfirst stepwise stepwise_skip cacheclear keyword markexpr splits
"""
_MAX_WARNINGS = 200
_NO_TEST = "-"

agent: Any = None  # the process that runs this scenario puts its own here


def announce(stage: str) -> None:
    """The process that runs this scenario puts its own here, which restarts the clock of the timeout."""


def run_tests(rank: int, world_size: int) -> None:
    folder = Path(os.environ["DIAGDIST_TEST"])
    orders = json.loads((folder / "instructions.json").read_text())
    own = folder / f"rank{rank}"
    own.mkdir()
    os.environ.update(LOCAL_RANK=str(rank), DIAGDIST_RANK=str(rank), DIAGDIST_WORLD_SIZE=str(world_size))
    if orders["nodes"]:
        _place_on_node(rank, world_size, orders["nodes"])
    _enter_test(_NO_TEST)
    os.chdir(orders["invoked_in"])
    sys.path[:] = orders["path"]
    session = _Session(orders, folder, rank, world_size)
    # Output goes straight to this rank's log, where a crash cannot lose it.
    own_options = ["--capture=no", f"--basetemp={own / 'tmp'}", "-o", f"cache_dir={own / 'cache'}"]
    with _measuring_coverage(orders["coverage"], own):
        code = pytest.main([*orders["arguments"], *own_options, *orders["more"]], plugins=[session])
    if not session.has_served:
        session.tell("fail", f"pytest ended with code {int(code)} before the test had.")
    if session.ending:
        sys.stdout.flush()
        os._exit(1)  # leaving a broken group can hang


def _place_on_node(rank: int, world_size: int, nodes: int) -> None:
    """Set what torchrun's agents would, with as many ranks on each node."""
    size = world_size // nodes
    node, local_rank = divmod(rank, size)
    numbers = {
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": size,
        "GROUP_RANK": node,
        "GROUP_WORLD_SIZE": nodes,
    }
    numbers |= {
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": world_size,
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
    }
    os.environ.update({name: str(number) for name, number in numbers.items()})
    os.environ.update(ROLE_NAME="default", TORCHELASTIC_RUN_ID="none", TORCHELASTIC_USE_AGENT_STORE="False")
    if os.environ["DIAGDIST_BACKEND"] == "nccl":  # so that cuda:LOCAL_RANK is this rank's own
        gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(world_size)))).split(",")
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[node * size : (node + 1) * size])


def _enter_test(name: str) -> None:
    """Tell a cell's recorder, if there is one, so that it does not take our own calls for a test's."""
    if recorder := sys.modules.get("diagdist_agent.suite"):
        recorder.enter(name)


def _load(path: str) -> Any:
    spec: Any = importlib.util.spec_from_file_location(f"diagdist_{Path(path).stem}", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _wait_for(condition: Callable[[], bool], seconds: float = float("inf")) -> bool:
    began = time.monotonic()
    while not condition():
        if (waited := time.monotonic() - began) > seconds:
            return False
        time.sleep(min(0.0002 + waited / 20, 0.02))
    return True


@contextlib.contextmanager
def _measuring_coverage(options: dict[str, Any] | None, own: Path) -> Iterator[None]:
    if options is None:
        yield
        return
    import coverage

    measurement = coverage.Coverage(data_file=str(own / "coverage"), data_suffix=False, **options)
    measurement.set_option(
        "run:disable_warnings", ["no-data-collected", "module-not-imported", "module-not-measured"]
    )
    measurement.start()
    yield
    measurement.stop()
    measurement.save()


class _Session:
    __name__ = "diagdist-rank"

    def __init__(self, orders: dict[str, Any], folder: Path, rank: int, world_size: int) -> None:
        self._orders, self._folder, self._rank, self._world_size = orders, folder, rank, world_size
        self.has_served = False
        self.ending = ""  # the kind of the present test's, unless it passes
        self._test = folder / "1"  # its folder
        self._seed = 0
        self._warnings: list[list[object]] = []
        self._timer: threading.Timer | None = None
        self._bytecode = sys.dont_write_bytecode, sys.pycache_prefix
        if sys.dont_write_bytecode:  # or every rank would rewrite the assertions of every plugin again
            sys.dont_write_bytecode, sys.pycache_prefix = False, orders["bytecode"]

    def tell(self, kind: str, text: str, error: str = "", place: object = None) -> None:
        if self.ending:
            return
        ending = {
            "kind": kind,
            "text": text,
            "error": error,
            "place": place,
            "time": time.time(),
            "rank": self._rank,
        }
        self._write("ending", ending)
        if kind != "unexpected success":  # that depends on the other ranks
            self.ending, self._timer = kind, threading.Timer(TEARDOWN_SECONDS, os._exit, [1])
            self._timer.daemon = True
            self._timer.start()

    def _write(self, name: str, value: object) -> None:
        partial = self._test / f"{self._rank}.partial"
        partial.write_text(json.dumps(value, default=str))
        partial.replace(self._test / f"{self._rank}.{name}")

    def _meet(self, name: str, value: object = None, seconds: float = float("inf")) -> list[Any] | None:
        """Every rank's value, or None if one has not come in time."""
        self._write(name, value)
        paths = [self._test / f"{rank}.{name}" for rank in range(self._world_size)]
        has_met = _wait_for(lambda: all(map(os.path.exists, paths)), seconds)
        return [json.loads(path.read_text()) for path in paths] if has_met else None

    @pytest.hookimpl(tryfirst=True)
    def pytest_load_initial_conftests(self) -> None:
        sys.dont_write_bytecode, sys.pycache_prefix = self._bytecode

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        config.args = self._orders["files"]
        for name in _OFF.split():
            value = getattr(config.option, name, None)
            if value is True:
                setattr(config.option, name, False)
            elif value:
                setattr(config.option, name, "" if name in ("keyword", "markexpr") else None)
        vars(config.option).update(dist="no", tx=[], pyargs=False, maxfail=0)
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self) -> None:
        """The terminal reporter keeps the stream that it finds while it is configured."""
        self._stdout, sys.stdout = sys.stdout, io.StringIO()

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        sys.stdout = self._stdout
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.tell("fail", report.longreprtext)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        items = {
            (str(item.path), item.nodeid.partition("::")[2].partition("@")[0]): item for item in session.items
        }
        if not self.ending:
            self._join_group()
        while not self.ending and (request := self._next_request()):
            if not (item := items.get(tuple(request["test"]))):
                self._begin(request)
                self.tell("fail", "This rank has no such test. Its id must be the same in every process.")
                break
            self._tear_down(session, but_for=item)
            if self.ending:
                break
            self._begin(request)
            # Its parent as the next item keeps all fixtures but the test's own.
            then = request["then"] and items.get(tuple(request["then"]), item.parent)
            _enter_test(request["name"])
            item.ihook.pytest_runtest_protocol(item=item, nextitem=then)
            _enter_test(_NO_TEST)
            self._write(
                "notes", {"rank": self._rank, "properties": item.user_properties, "warnings": self._warnings}
            )
            if os.environ["DIAGDIST_REUSE"]:
                self._check_group()
            if request["then"] is None or self.ending:
                break
            self._write("done", None)
            self._test = self._folder / str(int(self._test.name) + 1)
        if not self.ending:
            self._tear_down(session, but_for=None)
        self.has_served = True
        return True

    def _join_group(self) -> None:
        import torch
        import torch.distributed as dist

        if (backend := os.environ["DIAGDIST_BACKEND"]) == "nccl":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        # A file needs no port and no libuv.
        store = dist.FileStore(os.environ["STORE_FILE"], self._world_size)
        dist.init_process_group(backend, store=store, rank=self._rank, world_size=self._world_size)
        if os.environ["DIAGDIST_REUSE"]:
            self._group = _load(os.path.join(self._orders["modules"], "group.py")).Guard(agent.calls)
        self._meet("ready")  # a rank that leaves while its peers still connect would break them

    def _next_request(self) -> Any:
        request, stop = self._test / "request.json", self._test / "stop"
        _wait_for(lambda: os.path.exists(request) or os.path.exists(stop))
        return None if stop.exists() else json.loads(request.read_text())

    def _begin(self, request: dict[str, Any]) -> None:
        announce("running the test")
        self._seed, self._warnings = request["seed"], []
        os.environ["DIAGDIST_SHARED"] = str(self._test / "shared")
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        with open(self._test / f"{self._rank}.log", "ab") as log:
            for descriptor in (1, 2):
                os.dup2(log.fileno(), descriptor)

    def _tear_down(self, session: pytest.Session, but_for: pytest.Item | None) -> None:
        """The wider fixtures that were kept for a test which did not come. pytest has no public way to do that."""
        try:
            session._setupstate.teardown_exact(but_for)
        except (Exception, pytest.fail.Exception) as error:
            self.tell("fail", "", f"the teardown of a wider fixture raised {error!r}")

    def _check_group(self) -> None:
        """The next test must find the group as this one did. After a skip, that needs every rank to have skipped."""
        if self.ending == "fail":
            return
        own = {"ending": self.ending, **self._group.describe()}
        everyone = self._meet("group", own, 1 if self.ending else float("inf"))
        if everyone is None or any(other["ending"] != self.ending for other in everyone):
            _wait_for(lambda: bool(self.ending))  # the rank that has left takes the others with it
        elif fault := self._group.fault(everyone):
            self.tell("fail", "Ranks that are reused must leave their group as they found it.", fault)
        else:
            if self._timer:
                self._timer.cancel()
            self.ending = ""
            self._group.flush()

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        if not hasattr(test := getattr(item, "obj", None), "hypothesis"):
            return (yield)
        with _load(os.path.join(self._orders["modules"], "examples.py")).in_step(test, self._seed):
            return (yield)

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest" and len(self._warnings) < _MAX_WARNINGS:
            each = warning_message
            self._warnings.append([str(each.message), each.category.__name__, each.filename, each.lineno])

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if call.excinfo and call.excinfo.errisinstance(SystemExit) and self._rank in self._orders["dies"]:
            os._exit(1)  # pytest has caught it, and the rank would have died
        error = call.excinfo.exconly() if call.excinfo else ""
        if report.skipped and hasattr(report, "wasxfail"):
            self.tell("xfail", report.wasxfail)
        elif report.skipped and isinstance(report.longrepr, tuple):
            self.tell("skip", report.longrepr[2].removeprefix("Skipped: "))
        elif report.failed and error.startswith(
            "Failed: Unexpected success"
        ):  # under unittest.expectedFailure
            self.tell("unexpected success", error)
        elif (
            report.failed and call.excinfo
        ):  # without one it is a strict xpass, which the main process judges
            crash = getattr(report.longrepr, "reprcrash", None)
            self._write("notes", {"properties": item.user_properties, "warnings": []})
            self.tell("fail", report.longreprtext, error, crash and (crash.path, crash.lineno))
        for title, text in report.sections if call.when == "teardown" else ():
            # torch's own record of a failed collective, which it keeps off the screen too.
            if lines := [line for line in text.splitlines() if " c10d-NullHandler" not in line]:
                print(f"[{title}]", *lines, sep="\n")
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed and hasattr(report, "context"):  # a subtest
            self.tell("fail", report.longreprtext)

    def pytest_sessionfinish(self) -> None:
        import torch.distributed as dist

        if self.has_served and not self.ending and dist.is_initialized():
            self._meet("last", seconds=2)  # a rank that leaves while its peers still receive would break them
            gc.collect()  # a DDP model that kept the group alive could make torch abort at exit
            dist.destroy_process_group()
