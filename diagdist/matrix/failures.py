"""A result for each of a project's tests that failed, hung or took its process down."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from diagdist.blame import results, sentences
from diagdist.blame.decide import decide
from diagdist.blame.evidence import Evidence
from diagdist.blame.waits import live_state, waiting_in
from diagdist.causes.matching import definite_cause
from diagdist.matrix.recording import Failure, Started
from diagdist.matrix.snapshots import ProcessStack
from diagdist.recorder import live
from diagdist.report import stacks
from diagdist.report.model import PROJECT_TESTS, RankState, Result, fingerprint
from diagdist.report.sanitize import one_line

_STAGES = {"collect": "could not be collected: ", "setup": "in its set-up: ", "teardown": "in its teardown: "}
_PYTEST_TIMEOUT = re.compile(r"Failed: Timeout\b")
# With these, the error that matters is in the child's output.
_CHILD_FAILED = re.compile(r"returncode|non-zero exit status|ChildFailedError|exit code")


def failed(failure: Failure) -> Result:
    if failure.started and failure.started.stacks and _PYTEST_TIMEOUT.match(failure.message):
        return replace(hung(failure.started), log=failure.text)
    file, line = _place(failure)
    evidence = failure.message or failure.text
    output = failure.output if _CHILD_FAILED.search(evidence) else ""
    return Result(
        id=_result_id(failure.name),
        status="fail",
        summary=_STAGES.get(failure.when, "") + _error_line(failure),
        cause=definite_cause(evidence) or definite_cause(output),
        test=failure.name,
        file=_in_repository(file),
        line=line,
        log=f"{failure.text}\n{failure.output}".strip(),
    )


def hung(test: Started) -> Result:
    result = _about(test, f"still running after {test.stacks_after:.0f} s")
    return with_stacks(replace(result, hung_after=round(test.stacks_after, 1)), test.stacks or (), ": ")


def died(test: Started, ending: str, output: str) -> Result:
    return replace(
        _about(test, f"pytest ended in the middle of this test, and the command {ending}"), log=output
    )


def with_stacks(result: Result, found: Sequence[ProcessStack], separator: str) -> Result:
    """The result with each process's state, and with the rank that the others wait for."""
    states = [_state(each) for each in sorted(found, key=lambda each: (each.rank is None, each.rank))]
    ranks = [state for state in states if state.rank is not None]
    histories = live.combine(each.history for each in found if each.history and each.rank is not None)
    evidence = Evidence.of_states(ranks, histories=histories)
    diagnosis = decide(evidence)
    story = sentences.story(ranks or states)
    if diagnosis.cause:
        hang = results.of_hang(diagnosis, evidence, "job")
        story = hang.summary
        result = replace(
            results.with_culprits(result, diagnosis),
            details={
                "diagnosis": diagnosis.cause
            },  # by `cause`, the grid would fold different tests into one
            timelines=hang.timelines,
            first_difference=hang.first_difference,
        )
    summary = separator.join(filter(None, [result.summary, story]))
    return replace(result, summary=summary, evidence=results.as_evidence(states))


def _state(process: ProcessStack) -> RankState:
    if process.rank is not None:
        name = f"rank {process.rank}"
    else:
        name = "pytest" if process.is_pytest else f"process {process.pid}"
    stack = process.stack
    return live_state(
        RankState(process=name, rank=process.rank), stack, waiting_in(stack), process.is_computing
    )


def _about(test: Started, summary: str) -> Result:
    return Result(
        id=_result_id(test.name),
        status="fail",
        summary=summary,
        test=test.name,
        file=_in_repository(test.file),
        line=test.line,
    )


def _result_id(name: str) -> str:
    return f"{PROJECT_TESTS}.{fingerprint(name)}"


def _error_line(failure: Failure) -> str:
    """The one line that says most. An error from another process holds that process's whole traceback."""
    marked = re.findall(r"(?m)^E {3,}(\S.*)", failure.text)
    if failure.message:
        text = failure.message
    elif marked and failure.when != "call":
        text = marked[-1]
    else:
        text = failure.text
    if "Traceback (most recent call last)" in text:
        innermost = stacks.text_after_frames(text)
        process = re.search(r"Process (\d+) (terminated|exited) with", text)
        text = f"in process {process[1]}: {innermost}" if process and innermost else innermost or text
    lines = [line for line in text.splitlines() if line.strip()] or ["it failed"]
    return one_line(lines[0], 300)


def _place(failure: Failure) -> tuple[str, int]:
    """The last line of the test's own file that the traceback passes through, or else its first line."""
    file, first_line = (failure.started.file, failure.started.line) if failure.started else (failure.file, 1)
    name = re.escape(Path(file).name)
    lines = re.findall(rf'(?m)(?:^|[\\/"]){name}(?::|", line )(\d{{1,7}})\b', failure.text)
    return file, int(lines[-1]) if lines else first_line


def _in_repository(file: str) -> str | None:
    """The path as GitHub's annotations need it."""
    root = Path(os.environ.get("GITHUB_WORKSPACE") or ".").resolve()
    path = Path(file).resolve()
    return path.relative_to(root).as_posix() if path.is_relative_to(root) else None
