"""For each problem, find the variable behind it, and try the candidate fixes in child processes."""

import asyncio
import time
from collections.abc import Awaitable, Hashable, Iterable
from dataclasses import replace

from diagdist import causes
from diagdist.causes import Candidate
from diagdist.checking import attribution
from diagdist.checking.attribution import Results
from diagdist.checking.schedule import Progress, Schedule, timed
from diagdist.fixes import applying, culprits
from diagdist.model.report import Fix, Result
from diagdist.probes import CHECKS
from diagdist.probes.check import Context

# These are facts about the torch release, so no variable is looked for.
_TORCH_DEFECTS = (
    "tcp-init-agent-port",
    "tcp-init-other-port",
    "restart-stale-store",
    "pool-swallows-exception",
    "windows-signal-missing",
    "windows-launcher-cannot-kill",
)
# Of the checks that a problem blocked, this one shows best that a fix lets a job run.
_REAL_JOB = "launch.static"


class Remedies:
    def __init__(self, context: Context, schedule: Schedule, progress: Progress) -> None:
        self._context, self._schedule, self._progress = context, schedule, progress
        # Each trial imports torch a few times, so a slow machine gets longer.
        self._budget = max(4 * context.options.timeout, 40 * context.facts.import_seconds)
        self._deadline = time.monotonic() + self._budget
        self._results: Results = {}

    async def apply(self, results: Results) -> Results:
        self._results = dict(results)
        roots = [r for r in results.values() if r.is_problem and (r.evidence or r.log) and not r.due_to]
        await self._within_budget(self._find_culprits(root) for root in roots if root.status != "error")
        self._results = attribution.group(self._results)
        trials = []
        for result in list(self._results.values()):
            candidates = self._candidates(result)
            self._results[result.id] = replace(result, fixes=tuple(c.fix for c in candidates))
            trials += [(place, result.id, c) for place, c in enumerate(candidates) if self._may_try(c)]
        trials.sort(key=lambda trial: trial[0])  # the likeliest fixes first, in case time runs out
        await self._within_budget(self._try(check_id, candidate) for _, check_id, candidate in trials)
        return self._results

    async def _within_budget(self, work: Iterable[Awaitable[None]]) -> None:
        """Whatever is cut short stays untried."""
        tasks = [asyncio.ensure_future(item) for item in work]
        try:
            if tasks:
                done, _ = await asyncio.wait(tasks, timeout=max(0, self._deadline - time.monotonic()))
                await asyncio.gather(*done)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _rerun(self, check_id: str, fix: Fix) -> Result:
        label = f"{check_id} with a fix"
        context = replace(
            self._context,
            variables=applying.with_fix(self._context.variables, fix),
            launcher_flags=fix.flags,
            facts=replace(self._context.facts),
            # A fix that works lets the job make progress at once.
            is_hurried=self._results[check_id].hung_after is not None,
        )
        self._progress.started(label)
        try:
            return await timed(CHECKS[check_id], context)
        finally:
            self._progress.finished(label)

    async def _find_culprits(self, root: Result) -> None:
        if root.cause in _TORCH_DEFECTS or (root.family == "gpu" and root.seconds > self._budget):
            return
        if root.id == "host.hostname" and self._context.facts.lookups_stall:
            return  # each repeat would stall too, and leave no time to try the fixes
        variables = self._context.variables
        if self._was_seen_once(root) and (await self._rerun(root.id, Fix("nothing"))).status == "pass":
            # Without this control, the first variable or fix to be tried would get the credit.
            summary = f"failed once, and passed when it was run again: {root.summary}"
            self._results[root.id] = replace(
                root, status="warn", summary=summary, cause="intermittent-failure", fixes=()
            )
            return

        async def passes_without(names: list[str]) -> bool:
            return (await self._rerun(root.id, applying.unset(names))).status == "pass"

        for kind in (culprits.SETTINGS, culprits.LOADERS):
            names = culprits.suspects(variables, kind, self._context.options.try_nccl_transports)
            if found := await culprits.find(names, passes_without, root.summary + root.log):
                # Without PYTHONPATH other code runs, which says nothing against the variable.
                if kind is culprits.SETTINGS or not (root.cause or "PYTHONPATH" in found):
                    self._blame(root, {name: variables[name] for name in found})
                fix = replace(applying.unset(found), verified=True)
                self._results[root.id] = replace(self._results[root.id], fixes=(fix,))
                return

    def _was_seen_once(self, root: Result) -> bool:
        """A hang takes long to repeat, and on Linux a forked run has already shown it too."""
        has_company = any(r.due_to == root.id and r.is_problem for r in self._results.values())
        return root.status == "fail" and not has_company and root.hung_after is None

    def _blame(self, root: Result, found: dict[str, str]) -> None:
        known = causes.catalogue()[root.cause].variables if root.cause else ()
        cause = root.cause if set(found) <= set(known) else "bad-variable"
        for result in list(self._results.values()):
            if result.is_problem and root.id in (result.id, result.due_to):
                self._results[result.id] = replace(result, cause=cause, variables=found)

    def _candidates(self, result: Result) -> list[Candidate]:
        """The check's own fixes, its root cause's, and the catalogue's."""
        if not result.is_problem and not (result.id == _REAL_JOB and result.due_to):
            return []
        root = result
        while root.due_to in self._results:
            root = self._results[root.due_to]
        found = [Candidate(fix) for fix in result.fixes]
        found += [Candidate(replace(fix, verified=None)) for fix in root.fixes if fix.is_setting]
        if root.cause:
            found += [c for c in causes.catalogue()[root.cause].candidates if c.suits(result.id)]
        distinct: dict[Hashable, Candidate] = {}
        for candidate in found:
            if result.is_problem or candidate.fix.is_setting:
                distinct.setdefault(candidate.fix.key, candidate)
        return list(distinct.values())

    def _may_try(self, candidate: Candidate) -> bool:
        fix, options = candidate.fix, self._context.options
        if fix.verified is not None or not options.try_fixes:
            return False
        if any(map(culprits.NCCL_TRANSPORT.fullmatch, fix.variables)) and not options.try_nccl_transports:
            return False
        if candidate.instead:
            return self._schedule.allows(candidate.instead)
        return fix.is_setting or bool(fix.flags)

    async def _try(self, check_id: str, candidate: Candidate) -> None:
        if candidate.instead:
            tried = await self._schedule.result(candidate.instead)
        else:
            tried = await self._rerun(check_id, candidate.fix)
        verified = None if tried.status in ("skip", "error") else tried.status == "pass"
        result = self._results[check_id]
        fixes = (replace(fix, verified=verified) if fix == candidate.fix else fix for fix in result.fixes)
        self._results[check_id] = replace(result, fixes=tuple(fixes))
