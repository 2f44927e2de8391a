"""Run a command or a trial in the sandbox, and watch its ranks until they have come to rest."""

import contextlib
import json
import os
import select
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import psutil

from diagdist.agent import record
from diagdist.agent.record import Standing
from diagdist.agent.startup import Part
from diagdist.blame import exits, verdicts
from diagdist.blame.evidence import Evidence
from diagdist.blame.waits import live_state, waiting_in
from diagdist.causes import matching
from diagdist.errors import UsageError
from diagdist.model import stacks
from diagdist.model.report import Frame, NodeView, RankState
from diagdist.processes import records
from diagdist.processes.records import Records
from diagdist.recorder import live
from diagdist.reduce.launch import Launch
from diagdist.reduce.sandbox import Flags, Sandbox

_PARTS = (Part.CRASHES, Part.FAILURES, Part.CALLS)
_POLL_SECONDS = 0.02
# For how long nothing must work in a trial, in a whole run that has failed, and in one that may only be slow.
_TRIAL_REST, _FAILED_REST, _IDLE_REST = 0.14, 1.0, 15.0
_SERVER = "import diagdist_agent.trial.server as server; server.serve()"
_OUTPUT_BYTES = 100_000


class Unfit(Exception):
    """The reason why the job cannot be reduced."""

    def __init__(self, reason: str, output: str = "") -> None:
        super().__init__(reason)
        self.output = output


class OutOfTime(Exception):
    pass


@dataclass(frozen=True, kw_only=True)
class Ending:
    """How the ranks of one run came to rest."""

    states: tuple[RankState, ...] = ()  # by rank
    standings: tuple[Standing, ...] = ()
    histories: tuple[record.History, ...] = ()
    size: int = 0
    seconds: float = 0.0
    launch: Launch = field(default_factory=Launch)
    trace: Sequence[Any] = ()  # see agent/trial/tracer.py
    output: str = ""

    @cached_property
    def evidence(self) -> Evidence:
        node = NodeView(
            host="", states=self.states, world_size=self.size, quiet=self.quiet if self.has_free_rank else 0
        )
        return Evidence(nodes=(node,), histories=live.combine(map(live.read, self.histories)))

    @property
    def quiet(self) -> float:
        alive = [each for each, state in zip(self.standings, self.states, strict=True) if not state.exit_code]
        return min((each.quiet for each in alive), default=_IDLE_REST)

    @property
    def work(self) -> float:
        """The ranks' processor time, in seconds."""
        return sum(each.work for each in self.standings)

    @property
    def is_whole(self) -> bool:
        return len(self.states) == self.size > 0

    @property
    def has_free_rank(self) -> bool:
        return any(state.kind == "idle" for state in self.states)


class Runner:
    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox, self._folder = sandbox, sandbox.records / "records"
        self._records, self._log = Records(self._folder), sandbox.records / "output"
        self._server: subprocess.Popen[bytes] | None = None
        self._saved = 0
        self._folder.mkdir()

    def save(self, source: str) -> str:
        """Returns its path. Each has a name of its own, since what is read of a source file is cached."""
        self._saved += 1
        path = self.sandbox.records / f"job{self._saved}.py"
        path.write_text(source, encoding="utf-8")
        return str(path)

    def run(
        self, flags: Flags, command: Sequence[str], variables: Mapping[str, str], deadline: float
    ) -> Ending:
        """In fresh processes. Raises OutOfTime."""
        self._clear()
        began, variables = (
            time.monotonic(),
            records.with_agent(variables, self._folder, [*_PARTS, Part.TRIAL]),
        )
        with self._started(flags, command, variables) as process:
            used, idle_since = 0.0, began
            while time.monotonic() < deadline:
                time.sleep(5 * _POLL_SECONDS)
                has_exited, ending = process.poll() is not None, self._look()
                if (now := _processor_seconds(process.pid)) > used + 0.25 * (
                    time.monotonic() - idle_since
                ) + 0.2:
                    used, idle_since = now, time.monotonic()  # a loader or a compiler works for the ranks
                is_idle = min(ending.quiet, time.monotonic() - idle_since) >= _IDLE_REST
                if ending.is_whole and all(state.kind == "finished" for state in ending.states):
                    (self._folder / record.RELEASE).touch()  # they may yet fail as they exit
                if has_exited or (ending.states and is_idle) or _has_surely_ended(ending):
                    return self._completed(ending, began)
        raise OutOfTime

    def output_of(
        self, flags: Flags, command: Sequence[str], variables: Mapping[str, str], deadline: float
    ) -> str:
        """Of a command that is not watched. Raises OutOfTime."""
        with self._started(flags, command, variables) as process:
            try:
                process.wait(max(deadline - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                raise OutOfTime from None
        return self._output()

    @contextlib.contextmanager
    def serving(self, flags: Flags, python: str, variables: Mapping[str, str]) -> Iterator[None]:
        """Meanwhile, `trial` can be called."""
        variables = records.with_agent(variables, self._folder, _PARTS)
        with self._started([*flags, "--as-pid-1"], [python, "-c", _SERVER], variables, pipes=True) as process:
            self._server = process
            yield

    def preload(self, modules: Sequence[str], deadline: float) -> None:
        self._ask({"modules": ["torch", *modules]}, deadline)

    def trial(
        self, script: str, size: int, seconds: float, is_wanted: Callable[[Ending], bool]
    ) -> Ending | None:
        """On forked ranks. None if it took too long, or wrote outside its folder."""
        self._clear()
        began = time.monotonic()
        self._ask({"script": script, "ranks": size})
        found = None
        while found is None and time.monotonic() < began + seconds:
            time.sleep(_POLL_SECONDS)
            ending = replace(self._look(), size=size)
            is_at_rest = ending.is_whole and ending.quiet >= _TRIAL_REST
            if is_at_rest and (not ending.has_free_rank or is_wanted(ending)):
                found = self._completed(ending, began)
        return found if self._ask({"end": True}) else None

    @contextlib.contextmanager
    def _started(
        self, flags: Flags, command: Sequence[str], variables: Mapping[str, str], pipes: bool = False
    ) -> Iterator["subprocess.Popen[bytes]"]:
        self._log.unlink(missing_ok=True)
        with (
            self._log.open("ab") as log,
            self.sandbox.start(flags, command, variables, log, pipes) as process,
        ):
            try:
                yield process
            finally:
                inside = _family(process.pid)
                process.kill()
                process.wait()
                psutil.wait_procs(inside, timeout=5)  # or one might yet write into the next run's records

    def _ask(self, order: Mapping[str, object], deadline: float | None = None) -> Any:
        assert self._server and self._server.stdin and self._server.stdout
        with contextlib.suppress(BrokenPipeError):
            os.write(self._server.stdin.fileno(), json.dumps(order).encode() + b"\n")
        patience = 120 if deadline is None else max(deadline - time.monotonic(), 0)
        if not select.select([self._server.stdout], [], [], patience)[0]:
            raise OutOfTime
        if not (answer := self._server.stdout.readline()):
            raise Unfit("its Python does not run without the project", self._output())
        return json.loads(answer)

    def _clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        try:
            self._folder.mkdir()
            os.truncate(self._log, 0)
        except FileNotFoundError:
            pass
        except OSError as error:
            raise UsageError(f"{self._folder}: cannot be written: {error.strerror}") from None

    def _look(self) -> Ending:
        """Of each rank, its first process. Later ones are its loader's workers."""
        found: dict[int, tuple[RankState, Standing]] = {}
        histories, size = [], 0
        for pid, end in sorted(self._records.list().items()):
            identity, standing = self._records.identity(pid), self._records.standing(pid)
            if identity and not standing and end and identity.claimed_rank is not None:  # it died at once
                standing = Standing(state="still", rank=identity.claimed_rank)
            if not (identity and standing) or standing.rank in found:
                continue
            size = max(size, identity.world_size or identity.claimed_size or 0)
            found[standing.rank] = (
                _state(standing, end.code if end else None, self._records.text(pid, record.CRASH)),
                standing,
            )
            history = self._records.history(pid) if standing.quiet and standing.state != "raised" else None
            if history and history.issued == standing.issued:
                histories.append(history)
        states, standings = zip(*(found[rank] for rank in sorted(found)), strict=True) if found else ((), ())
        return Ending(states=states, standings=standings, histories=tuple(histories), size=size)

    def _completed(self, ending: Ending, began: float) -> Ending:
        facts: dict[str, Any] = {}
        for path in sorted(self._folder.glob(f"*.{record.FACTS}"), key=lambda path: int(path.stem)):
            each = json.loads(path.read_bytes())
            facts = {**each, **facts, "modules": {**each["modules"], **facts.get("modules", {})}}
        lines = (
            line
            for path in self._folder.glob(f"*.{record.TRACE}")
            for line in path.read_bytes().split(b"\n")[:-1]
        )
        trace = list(map(json.loads, lines))
        return replace(
            ending,
            seconds=time.monotonic() - began,
            launch=Launch(**facts),
            trace=trace,
            output=self._output(),
        )

    def _output(self) -> str:
        with self._log.open("rb") as file:
            file.seek(max(self._log.stat().st_size - _OUTPUT_BYTES, 0))
            return file.read().decode(errors="replace")


def _has_surely_ended(ending: Ending) -> bool:
    if not ending.is_whole or ending.quiet < _FAILED_REST or ending.has_free_rank:
        return False
    return any(state.has_failed for state in ending.states) or verdicts.is_deadlock(ending.evidence)


def _state(standing: Standing, code: int | None, crash: str) -> RankState:
    process = RankState(process=f"rank {standing.rank}", rank=standing.rank)
    stack = tuple(Frame(*frame) for frame in standing.stack)
    if standing.state == "raised":
        frames = stacks.without_harness(stack)
        entry = matching.for_jobs().in_text(standing.error, stacks.as_text(frames))
        cause, text = entry.id if entry else None, stacks.as_text(frames)
        return replace(process, kind="raised", error=standing.error, cause=cause, frames=frames, stack=text)
    if code and code != -15:  # with which torchrun stops the others
        frames = stacks.without_harness(stacks.parse(crash))
        cause = exits.cause_of(code) or "worker-exited"
        return replace(process, kind=exits.kind_of(code), exit_code=code, cause=cause, frames=frames)
    if standing.state == "finished" or code == 0:
        return replace(process, kind="finished")
    return replace(live_state(process, stack, waiting_in(stack)), exit_code=code)


def _family(pid: int) -> list[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).children(recursive=True)
    return []


def _processor_seconds(pid: int) -> float:
    total = 0.0
    for process in _family(pid):
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total
