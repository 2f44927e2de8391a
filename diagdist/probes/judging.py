"""Run a check, and turn a launch that went wrong into a verdict with a cause and evidence."""

import os
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from pathlib import Path

from diagdist.blame import exits, results, sentences
from diagdist.blame.decide import Diagnosis, decide
from diagdist.blame.evidence import Evidence
from diagdist.blame.waits import waiting_in
from diagdist.causes import matching
from diagdist.model import stacks
from diagdist.model.report import Frame, RankState, Result, Status
from diagdist.probes.check import Check, Context, Live, passed, skipped, verdict
from diagdist.processes.outcome import Outcome, Record
from diagdist.processes.plan import Plan
from diagdist.report.sanitize import one_line
from diagdist.repro import scenarios

Screen = Callable[[Check, Plan], Awaitable[Outcome | None]]
_SCENARIOS = str(Path(scenarios.__file__).parent)
_PACKAGE = str(Path(_SCENARIOS).parents[1]) + os.sep


async def run_check(check: Check, context: Context, screen: Screen | None = None) -> Result:
    """`screen` offers a cheap run, forked or shared. Only its good news is believed."""
    if not isinstance(live := check.how, Live):
        return await live(context)
    plan = await live.prepare(context, live.plan) if live.prepare else live.plan
    if isinstance(plan, Result):
        return plan
    if screen and (outcome := await screen(check, plan)):
        result = _judge(live, context, outcome)
        if not result.is_problem:
            return result
    result = _judge(live, context, await context.run(plan))
    # Our own choice of port has lost a race, or a forked run has passed against all signs.
    if result.cause == "port-in-use" or (context.may_fork and not result.is_problem):
        result = _judge(live, context, await replace(context, may_fork=False).run(plan))
    return await live.narrow(context, plan, result) if live.narrow and result.status == "fail" else result


def _judge(live: Live, context: Context, outcome: Outcome) -> Result:
    if not (live.plan.raises_on_purpose or live.plan.terminate_launcher):
        if not outcome.ok:
            result = broken(outcome, live.severity)
            return live.explain(context, outcome, result) if live.explain else result
        if isinstance(outcome.value, dict) and "skip" in outcome.value:
            return skipped(outcome.value["skip"])
    if isinstance(live.judge, str):
        return passed(live.judge.format(ranks=outcome.world_size))
    return live.judge(context, outcome)


def broken(outcome: Outcome, status: Status = "fail", summary: str | None = None) -> Result:
    states = states_of(outcome)
    diagnosis = decide(Evidence.of_states(states, outcome.world_size))
    has_failed = any(state.has_failed for state in states)
    result = verdict(
        status,
        summary or _what_happened(outcome, states, diagnosis),
        _cause(outcome, states, diagnosis.failure),
        world_size=outcome.world_size,
        evidence=tuple(states),
        log=tidy(outcome.output),
        hung_after=None if has_failed else outcome.hung_after,
    )
    return results.with_culprits(result, diagnosis)


def _cause(outcome: Outcome, states: Sequence[RankState], failure: RankState | None) -> str | None:
    """The doctor names only a definite cause. For the others, the advice would be to run the doctor."""
    own = failure.cause if failure and matching.is_definite(failure.cause) else None
    # Native code says why it dies only in the output, and so do warnings before a hang.
    printed = matching.definite_cause(outcome.output)
    if failure and failure.kind == "raised":
        is_another_ranks = any(state.cause == printed and state.rank is not None for state in states)
        cause = own or (None if is_another_ranks else printed)
    else:
        cause = printed or own or next(filter(None, map(_cause_of_exit, outcome.exit_codes)), None)
    if cause is None:
        return None
    text = f"{outcome.output}\n{failure.stack if failure else ''}"
    return matching.refined(cause, matching.for_doctor().conditions_in(text))


def _cause_of_exit(code: int | None) -> str | None:
    return exits.cause_of(code) if code else None


def _what_happened(outcome: Outcome, states: Sequence[RankState], diagnosis: Diagnosis) -> str:
    failure = diagnosis.failure or next((state for state in states if state.has_failed), None)
    if failure and failure.kind == "raised" and not failure.error.startswith("SystemExit"):
        if "ChildFailedError" in failure.error:
            return _launchers_summary(outcome.output)
        return sentences.describe_error(failure.error.removeprefix("AssertionError: "))
    if outcome.hung_after is not None and not failure:
        return f"hung: no progress for {outcome.hung_after:.0f} s {_where_it_hung(outcome, states)}"
    who = "the process" if len(states) == 1 or not failure else failure.process
    if failure and failure.kind == "crashed":
        return f"{who} {sentences.describe_death(failure)} {failure.stage}"
    if code := (failure and failure.exit_code) or next(filter(None, outcome.exit_codes), None):
        ending = sentences.describe_exit(code)
        story = f"{who} {ending} {failure.stage}" if failure else f"Python {ending}"
        last_words = _last_words(outcome.output)
        return f"{story}: {last_words}" if last_words and code > 0 else story
    done = sum(len(record.values) > outcome.step for record in outcome.ranks)
    return f"the job ended without an error, but {done} of {outcome.world_size} ranks finished the check"


def _where_it_hung(outcome: Outcome, states: Sequence[RankState]) -> str:
    unfinished = {record.rank for record in outcome.ranks if not record.finished}
    stuck = [state for state in states if state.rank in unfinished] or states
    return " and ".join(sorted({state.stage for state in stuck})) or "while starting Python"


def _last_words(output: str) -> str:
    fatal = stacks.CRASH_HEADING.search(output)
    return one_line(fatal[0] if fatal else output.rpartition("\n")[2], 200)


def _launchers_summary(output: str) -> str:
    found = re.search(r"failed \(exitcode: -?\d+\) local_rank: \d+", output)
    return f"a worker {found[0]}" if found else "the launcher reports that a worker failed"


def states_of(outcome: Outcome) -> list[RankState]:
    """The ranks in order, then the launchers."""
    states = [_state(record) for record in outcome.records]
    if any(state.has_failed and state.rank is not None for state in states):
        # A launcher fails whenever one of its workers does.
        return [replace(state, is_doubtful=True) if state.rank is None else state for state in states]
    return states


def tidy(text: str) -> str:
    """Leave out the frames that only say how diagdist got there, and the folder that it is installed in."""
    return stacks.text_without_harness(text).replace(_PACKAGE, "diagdist" + os.sep).strip()


def _state(record: Record) -> RankState:
    frames = stacks.without_harness(stacks.parse(record.traceback or record.stack))
    wait = waiting_in(frames)
    state = RankState(
        process=record.name,
        rank=record.rank,
        exit_code=record.exit_code,
        frames=tuple(map(_without_package_folder, frames)),
        # A call that only may wait proves nothing here, where nobody has measured whether it computes.
        collective=wait.call if wait and wait.kind == "collective" else None,
        stage=_stage(record, frames),
        stack=tidy(record.traceback or record.stack),
    )
    if state.collective and state.collective.site:
        call = replace(state.collective, site=_without_package_folder(state.collective.site))
        state = replace(state, collective=call)
    if record.error:
        entry = matching.for_doctor().in_text(record.error, record.traceback)
        cause = entry.id if entry else None
        return replace(state, kind="raised", at=record.failed_at, cause=cause, error=record.error)
    if crash := stacks.CRASH_HEADING.match(record.stack):
        return replace(state, kind="crashed", cause="worker-crashed", error=crash[0])
    if record.exit_code:
        return replace(state, kind=exits.kind_of(record.exit_code), cause=exits.cause_of(record.exit_code))
    if record.rank is None or record.finished or not frames or (wait and not state.collective):
        return state
    return replace(state, kind="waiting" if state.collective else "idle")


def _without_package_folder(frame: Frame) -> Frame:
    return replace(frame, file=frame.file.replace(_PACKAGE, "diagdist" + os.sep))


def _stage(record: Record, frames: stacks.Stack) -> str:
    """The scenario's own line says more than any label could."""
    for frame in frames:
        if os.path.dirname(frame.file) == _SCENARIOS:
            return f"in `{stacks.source_line(frame.file, frame.line)}`"
    return f"while {record.stage}"
