"""Turn a launch that went wrong into a verdict with a cause and evidence."""

import re
from collections.abc import Sequence

from diagdist.blame import exits, results, sentences
from diagdist.blame.decide import Diagnosis, decide
from diagdist.blame.evidence import Evidence
from diagdist.causes import matching
from diagdist.probes.check import verdict
from diagdist.probes.states import states_of, tidy
from diagdist.processes.outcome import Outcome
from diagdist.report import stacks
from diagdist.report.model import RankState, Result, Status
from diagdist.report.sanitize import one_line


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
