"""For each problem, find the variable behind it and list what to do."""

import asyncio
import time
from dataclasses import replace

from diagdist import causes
from diagdist.doctor import attribution
from diagdist.doctor.attribution import Results
from diagdist.doctor.schedule import Progress, Schedule, timed
from diagdist.fixes import culprits
from diagdist.probes import CHECKS
from diagdist.probes.check import Context
from diagdist.report.model import Fix, Result

# These are facts about the torch release, so no variable is looked for.
_TORCH_DEFECTS = (
    "tcp-init-agent-port",
    "tcp-init-other-port",
    "restart-stale-store",
    "pool-swallows-exception",
)


class OutOfTime(Exception):
    pass


class Remedies:
    def __init__(self, context: Context, schedule: Schedule, progress: Progress) -> None:
        self._context, self._schedule, self._progress = context, schedule, progress
        self._deadline = 0.0

    async def apply(self, results: Results) -> Results:
        self._deadline = time.monotonic() + 4 * self._context.options.timeout
        roots = [r for r in results.values() if r.is_problem and r.evidence and not r.due_to]
        for root in await asyncio.gather(*map(self._find_culprits, roots)):
            members = [r for r in results.values() if r.is_problem and r.due_to == root.id]
            results |= {r.id: replace(r, cause=root.cause, variables=root.variables) for r in members}
            results[root.id] = root
        results = attribution.group(results)
        return {check_id: self._advise(result) for check_id, result in results.items()}

    async def _find_culprits(self, result: Result) -> Result:
        if result.cause in _TORCH_DEFECTS:
            return result
        variables = self._context.variables

        async def passes_without(names: list[str]) -> bool:
            if time.monotonic() > self._deadline:
                raise OutOfTime
            label = f"{result.id} without {', '.join(names)}"
            self._progress.started(label)
            context = replace(
                self._context,
                variables={n: v for n, v in variables.items() if n not in names},
                facts=dict(self._context.facts),
            )
            retried = await timed(CHECKS[result.id], context)
            self._progress.finished(label)
            return retried.status == "pass"

        for kind in (culprits.SETTINGS, culprits.LOADERS):
            names = culprits.suspects(variables, kind, self._context.options.try_nccl_transports)
            try:
                found = await culprits.find(names, passes_without, result.summary + result.log)
            except OutOfTime:
                break
            if found:
                fix = Fix(f"Unset {', '.join(found)}.", True, dict.fromkeys(found))
                if kind is culprits.LOADERS:
                    return replace(result, fixes=(fix,))
                known = causes.catalogue()[result.cause].variables if result.cause else ()
                cause = result.cause if set(found) <= set(known) else "bad-variable"
                return replace(result, cause=cause, variables={n: variables[n] for n in found}, fixes=(fix,))
        return result

    def _advise(self, result: Result) -> Result:
        if not result.cause:
            return result
        candidates = [c.fix for c in causes.catalogue()[result.cause].candidates if c.suits(result.id)]
        return replace(result, fixes=(*result.fixes, *candidates))
