"""Run scenarios on real ranks in the diagnosed interpreter, under a deadline."""

import asyncio
import contextlib
import inspect
import json
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from diagdist.processes import inherited
from diagdist.processes.clock import Clock
from diagdist.processes.forkserver import ForkServer
from diagdist.processes.journal import read_log
from diagdist.processes.monitor import POLL_SECONDS, Child, Deadlines, Monitor
from diagdist.processes.outcome import Outcome
from diagdist.processes.plan import Plan
from diagdist.processes.ports import Ports
from diagdist.processes.supervisor import Job, Supervisor

ENTRY = str(Path(__file__).with_name("target") / "main.py")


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
            self._server = ForkServer(
                job, [self.python, ENTRY, "serve", *modules], inherited.for_local_job(variables)
            )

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
                base = {**inherited.for_local_job(variables), **plan.variables}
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
        return {"launcher": ["driver"]}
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
