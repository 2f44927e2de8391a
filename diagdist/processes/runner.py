"""Run scenarios on real ranks in the diagnosed interpreter, under a deadline."""

import asyncio
import contextlib
import errno
import inspect
import json
import os
import random
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from diagdist.processes.clock import Clock
from diagdist.processes.monitor import POLL_SECONDS, Child, Deadlines, Monitor
from diagdist.processes.outcome import Outcome, read_log
from diagdist.processes.plan import Plan, for_local_job
from diagdist.processes.supervisor import Job, Supervisor

# Below the ephemeral range, so that no outgoing connection takes the port before a rank binds it.
OWN_RANGE = range(20000, 29000)
ENTRY = str(Path(__file__).with_name("target") / "main.py")


def bind_error(port: int) -> OSError | None:
    """Why a store could not listen on this port, on either IPv4 or IPv6."""
    for family in (socket.AF_INET, socket.AF_INET6):
        try:
            with socket.socket(family) as probe:
                if sys.platform != "win32":
                    probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # as torch does
                probe.bind(("", port))
        except OSError as error:
            if error.errno in (errno.EADDRINUSE, errno.EACCES) or isinstance(error, PermissionError):
                return error
    return None


class Ports:
    """Hands out free ports, none of them twice."""

    def __init__(self) -> None:
        self._unused = random.SystemRandom().sample(OWN_RANGE, 2000)

    def take(self) -> int:
        with contextlib.suppress(IndexError):
            while bind_error(port := self._unused.pop()):
                pass
            return port
        raise OSError(f"no free port from {OWN_RANGE.start} to {OWN_RANGE.stop - 1}")


@dataclass
class Forked:
    """A child of the fork server, which writes its exit code to a file."""

    exit_file: Path
    server: "subprocess.Popen[bytes]"

    def poll(self) -> int | None:
        try:
            return int(self.exit_file.read_text())
        except (OSError, ValueError):
            return self.server.poll()


class ForkServer:
    def __init__(self, job: Job, entry: Sequence[str], variables: Mapping[str, str]) -> None:
        self._ready = job.folder / "ready"
        self._process = job.start("server", entry, variables, stdin=subprocess.PIPE)
        self._variables = dict(variables)
        self._clock = Clock(job.members)

    async def is_ready(self, seconds: float) -> bool:
        """Wait for the import, for `seconds` in all: whatever keeps it, fresh processes will show."""
        while not self._ready.exists() and self._process.poll() is None and self._clock.elapsed() < seconds:
            await asyncio.sleep(0.02)
        return self._ready.exists() and self._process.poll() is None

    def start(self, job: Job, name: str, arguments: Sequence[str], variables: Mapping[str, str]) -> Forked:
        request = job.folder / f"{name}.request"
        # Only the differences: the interpreter's wrapper or start-up code may have set variables of its own.
        changed = {n: v for n, v in job.environment(variables).items() if self._variables.get(n) != v}
        unset = list(self._variables.keys() - job.environment(variables).keys())
        body = {"arguments": arguments, "set": changed, "unset": unset, "log": str(job.log(name))}
        request.write_text(json.dumps(body))
        assert self._process.stdin
        try:
            # Only the path goes down the pipe, which therefore never fills.
            self._process.stdin.write(json.dumps(str(request)).encode() + b"\n")
            self._process.stdin.flush()
        except BrokenPipeError:
            self._process.kill()
        return Forked(request.with_suffix(".exit"), self._process)


@dataclass(frozen=True)
class Finished:
    exit_code: int | None  # None: it ran past its deadline
    output: str


class Runner:
    def __init__(self, supervisor: Supervisor, python: str, serial: bool = False) -> None:
        """A `serial` runner starts one job at a time, for a machine that is short of something."""
        self.supervisor = supervisor
        self.python = python
        self.can_fork = sys.platform == "linux" and not serial
        self.tell: Callable[[str], None] = lambda _: None  # of a wait that is long, and may be healthy
        self._ports = Ports()
        self._server: ForkServer | None = None
        self._importing = asyncio.Semaphore(1 if serial else min(4, max(2, (os.cpu_count() or 2) // 2)))
        self._light = self._importing if serial else asyncio.Semaphore(8)

    def warm_up(self, variables: Mapping[str, str], *modules: str) -> None:
        """Begin importing the modules in the process that later ones are forked from."""
        if self.can_fork and self._server is None:
            job = self.supervisor.enter_context(self.supervisor.job())
            self._server = ForkServer(job, [self.python, ENTRY, "serve", *modules], for_local_job(variables))

    async def run(
        self,
        plans: Sequence[Plan],
        world_size: int,
        variables: Mapping[str, str],
        deadlines: Deadlines,
        fork: bool = False,
    ) -> Outcome:
        """Run the plans' scenarios one after another on the same ranks, launched as the last plan says."""
        plan = plans[-1]
        server = (
            self._server if fork and self._server and await self._server.is_ready(deadlines.startup) else None
        )
        forks_ranks = server is not None and (plan.launch.is_direct or plan.launch.fork_workers)
        turn = self._importing if plan.imports_torch and not forks_ranks else self._light
        async with turn if plan.is_queued else contextlib.nullcontext():
            with self.supervisor.job() as job:
                port = self._ports.take()
                self._write_instructions(job, plans, world_size)
                base = {**for_local_job(variables), **plan.variables}
                children: dict[str, Child] = {}
                for name, arguments in _processes(plan, world_size, port, forks_ranks).items():
                    if server:
                        children[name] = server.start(job, name, arguments, base)
                    else:
                        children[name] = job.start(name, [self.python, ENTRY, *arguments], base)
                return await Monitor(job, children, plan, world_size, deadlines, self.tell).outcome()

    async def command(
        self,
        command: Sequence[str],
        variables: Mapping[str, str],
        seconds: float,
        imports_torch: bool = False,
    ) -> Finished:
        """Run any program to its end. Raises OSError if it cannot be started."""
        async with self._importing if imports_torch else self._light:
            with self.supervisor.job() as job:
                child, clock = job.start("command", command, variables), Clock(job.members)
                while child.poll() is None and clock.elapsed() < seconds:
                    await asyncio.sleep(POLL_SECONDS)
                return Finished(child.poll(), read_log(job.log("command")))

    def _write_instructions(self, job: Job, plans: Sequence[Plan], world_size: int) -> None:
        launch, steps = plans[-1].launch, []
        for number, plan in enumerate(plans):
            own = {
                "STORE_FILE": (job.folder / f"store{number}").as_posix(),
                "OTHER_PORT": str(self._ports.take()),
            }
            if not launch.agents:
                own |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(self._ports.take())}
            steps.append({"scenario": _address(plan.scenario), "variables": own})
        instructions = {
            "steps": steps,
            "world_size": world_size,
            "imports_torch": plans[-1].imports_torch,
            "counts_calls": plans[-1].counts_calls,
            "checks_exit": plans[-1].checks_exit,
            "driver": launch.driver and _address(launch.driver),
        }
        (job.folder / "instructions.json").write_text(json.dumps(instructions))


def _address(function: Callable[..., object]) -> tuple[str, str]:
    return inspect.getfile(function), function.__name__


def _processes(plan: Plan, world_size: int, port: int, forks_ranks: bool) -> dict[str, list[str]]:
    """The name and arguments of each process to start."""
    launch = plan.launch
    if launch.driver:
        return {"launcher": ["spawn-and-fork" if forks_ranks else "driver"]}
    if launch.is_direct and forks_ranks and plan.also_imports:
        return {"launcher": ["fork-ranks", plan.also_imports]}
    if launch.is_direct:
        return {f"rank {rank}": ["rank", str(rank)] for rank in range(world_size)}
    processes = {}
    for number, template in enumerate(launch.agents):
        flags = [flag.format(port=port, ranks=world_size) for flag in template]
        if forks_ranks:
            flags += ["--start_method=fork", "--run_path"]
        name = f"launcher {number}" if number else "launcher"
        processes[name] = ["module", launch.module, *flags, ENTRY, "rank"]
    return processes
