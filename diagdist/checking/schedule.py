"""Run checks at the same time, each as soon as those that it waits for are done."""

import asyncio
import contextlib
import time
import traceback
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from diagdist.model.report import Result
from diagdist.probes import CHECKS
from diagdist.probes.check import Check, Context, Live, verdict
from diagdist.probes.host import resources
from diagdist.probes.judging import Screen, run_check
from diagdist.processes.outcome import Outcome
from diagdist.processes.plan import Plan
from diagdist.report.sanitize import one_line

# A cheap run that stalls is repeated in fresh processes anyway, so it is given up on early.
SCREENING_SHARE = 1 / 3


class Progress(Protocol):
    def started(self, label: str) -> None: ...
    def finished(self, label: str) -> None: ...
    def waiting(self, why: str) -> None: ...
    def found(self, problem: Result) -> None: ...


class NoProgress:
    def started(self, label: str) -> None: ...
    def finished(self, label: str) -> None: ...
    def waiting(self, why: str) -> None: ...
    def found(self, problem: Result) -> None: ...


class Schedule:
    def __init__(
        self, context: Context, checks: Sequence[Check], excluded: set[str], progress: Progress
    ) -> None:
        self._context, self._excluded, self._progress = context, excluded, progress
        self._planned = _with_prerequisites({check.id for check in checks}, excluded)
        self._has_too_few_files = resources.has_too_few_files(resources.judge_limits(resources.read_limits()))
        self._tasks: dict[str, asyncio.Task[Result]] = {}
        self._shared: dict[str, tuple[list[str], asyncio.Task[Outcome]]] = {}

    async def run(self) -> dict[str, Result]:
        if not self._context.options.full and "install.torch" in self._planned:
            with contextlib.suppress(OSError):  # host.tempdir reports it
                self._context.runner.warm_up(self._context.variables, "torch.distributed.run")
        results = await asyncio.gather(*map(self.result, self._planned))
        return {result.id: result for result in results}

    def allows(self, check_id: str) -> bool:
        return check_id not in self._excluded

    async def result(self, check_id: str) -> Result:
        """A check's result, running it only the first time."""
        if check_id not in self._tasks:
            self._tasks[check_id] = asyncio.create_task(self._run(CHECKS[check_id]))
        return await self._tasks[check_id]

    async def _run(self, check: Check) -> Result:
        earlier = {i: await self.result(i) for i in check.waits_for if i not in self._excluded}
        for required in (earlier[i] for i in check.requires if i in earlier):
            if required.status in ("fail", "error") or (required.status == "skip" and required.due_to):
                blocker = required.due_to or required.id
                return Result(id=check.id, status="skip", summary=f"blocked by {blocker}", due_to=blocker)
        # A forked run vouches for a real one only while nothing that it resembles has gone wrong.
        doubtful = any(earlier[i].is_problem for i in check.suspects if i in earlier)
        screen = None if doubtful or self._context.options.full else self._screen
        is_foreseen = any(earlier[i].status == "fail" for i in check.suspects if i in earlier)
        is_foreseen |= self._has_too_few_files
        self._progress.started(check.id)
        result = await timed(
            check, replace(self._context, is_hurried=is_foreseen, may_fork=is_foreseen), screen
        )
        self._progress.finished(check.id)
        if result.is_problem:
            self._progress.found(result)
        return result

    async def _screen(self, check: Check, plan: Plan) -> Outcome | None:
        live, context = check.how, self._context
        assert isinstance(live, Live)
        if live.fresh or (plan.launch.is_direct and not plan.imports_torch):
            return None
        if live.shares and self._shares(check.id) and plan == live.plan and check.id in self._planned:
            if live.shares not in self._shared:
                group = [i for i in self._planned if self._shares(i) == live.shares]
                self._shared[live.shares] = (
                    group,
                    asyncio.create_task(self._launch([_plan(i) for i in group])),
                )
            group, launch = self._shared[live.shares]
            return (await launch).at_step(group.index(check.id))
        return await self._launch([plan]) if context.runner.can_fork else None

    def _shares(self, check_id: str) -> str | None:
        live = CHECKS[check_id].how
        if not isinstance(live, Live) or (live.plan.also_imports and self._context.runner.can_fork):
            return None  # it would hold up the others
        return live.shares

    async def _launch(self, plans: list[Plan]) -> Outcome:
        context = self._context
        # Only the last of a shared launch's checks needs its extra time, and it can have it on the repeat.
        deadlines = context.deadlines(replace(plans[-1], extra_seconds=0), SCREENING_SHARE)
        world_size = context.world_size(plans[-1])
        return await context.runner.run(plans, world_size, context.variables, deadlines, fork=True)


async def timed(check: Check, context: Context, screen: Screen | None = None) -> Result:
    began = time.monotonic()
    try:
        result = await run_check(check, context, screen)
    except Exception as error:
        summary = one_line(f"diagdist broke in this check: {type(error).__name__}: {error}")
        result = verdict("error", summary, log=traceback.format_exc())
    return replace(result, id=check.id, seconds=round(time.monotonic() - began, 2))


def _plan(check_id: str) -> Plan:
    live = CHECKS[check_id].how
    assert isinstance(live, Live)
    return live.plan


def _with_prerequisites(wanted: set[str], excluded: set[str]) -> list[str]:
    while more := {i for check_id in wanted for i in CHECKS[check_id].waits_for} - wanted - excluded:
        wanted = wanted | more
    return [check_id for check_id in CHECKS if check_id in wanted]
