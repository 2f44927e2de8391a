"""Run a cell's `test` commands, and give a result for them and for each test that failed."""

import os
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from diagdist.blame import results, sentences
from diagdist.blame.decide import decide
from diagdist.blame.evidence import Evidence
from diagdist.blame.sentences import describe_exit
from diagdist.blame.waits import live_state, waiting_in
from diagdist.causes.matching import definite_cause
from diagdist.fixes import applying
from diagdist.logs.explain import judge
from diagdist.logs.reader import Reader
from diagdist.matrix import commands
from diagdist.matrix.expectations import Expectations
from diagdist.matrix.hangs import ProcessStack
from diagdist.matrix.log import Log
from diagdist.matrix.plan import Matrix
from diagdist.matrix.recording import Failure, Interpreter, Recording, Started
from diagdist.model import stacks
from diagdist.model.report import PROJECT_TESTS, RankState, Report, Result, fingerprint
from diagdist.processes.runner import Finished
from diagdist.processes.supervisor import Supervisor
from diagdist.recorder import live
from diagdist.report.findings import best_fixes, findings
from diagdist.report.sanitize import one_line, plain
from diagdist.report.wording import counted

MAX_FAILURES = 500  # that get a result of their own
MAX_LOGS = 50
# When time runs out, a test that has run for less than both of these was merely the one in progress.
HANG_SECONDS, HANG_SHARE = 60, 0.2
_STAGES = {"collect": "could not be collected: ", "setup": "in its set-up: ", "teardown": "in its teardown: "}
_PYTEST_TIMEOUT = re.compile(r"Failed: Timeout\b")
# With these, the error that matters is in the child's output.
_CHILD_FAILED = re.compile(r"returncode|non-zero exit status|ChildFailedError|exit code")
_RUNNERS_SUMMARY = re.compile(r"(?m)^(?:=* ?\d+ (?:passed|failed|skipped)\b.*|Ran \d+ tests?) in [\d.]+s\b")
_BREAKDOWNS = (2, 3, 4)  # of pytest's exit codes


@dataclass
class SuiteOutcome:
    """What all commands together were seen to do. Tests go by their names."""

    results: list[Result] = field(default_factory=list)
    exit_code: int | None = 0  # of the last command; None if it ran out of time
    has_runner: bool = False
    unseen: list[str] = field(default_factory=list)  # the commands whose runner had no agent
    interpreters: set[Interpreter] = field(default_factory=set)
    passed: set[str] = field(default_factory=set)
    failed: set[str] = field(default_factory=set)
    xfailed: set[str] = field(default_factory=set)
    skipped: dict[str, str] = field(default_factory=dict)  # with the reason
    formed: dict[str, int] = field(default_factory=dict)  # the size of the largest group
    exchanged: dict[str, int] = field(default_factory=dict)  # and of the largest that was used

    @property
    def ran(self) -> set[str]:
        return self.passed | self.failed | self.xfailed

    def add(self, run: "_CommandRun") -> None:
        recording = run.recording
        self.exit_code = run.done.exit_code
        self.has_runner |= recording.has_runner
        if not recording.has_runner and _RUNNERS_SUMMARY.search(plain(run.done.output)):
            self.unseen.append(run.command)
        self.interpreters |= recording.interpreters
        self.passed |= recording.passed.keys()
        self.xfailed |= recording.xfailed
        self.skipped |= recording.skipped
        for sizes, new in zip((self.formed, self.exchanged), recording.group_sizes(), strict=True):
            sizes |= {name: max(size, sizes.get(name, 0)) for name, size in new.items()}


async def run(
    plan: Matrix,
    doctor: Report,
    variables: Mapping[str, str],
    expectations: Expectations,
    log: Log,
    only: str | None = None,
) -> SuiteOutcome:
    """Run the commands in turn, until one fails in a way that is not expected. pytest runs `only` that test."""
    began, outcome = time.monotonic(), SuiteOutcome()
    fixes = best_fixes(doctor) if plan.apply_fixes else []
    for fix in fixes:
        variables = applying.with_fix(variables, fix)
    how = " with the verified fixes" if fixes else ""
    tests: dict[str | None, Result] = {}
    forgiven: set[str | None] = set()  # the failed tests of commands that succeeded
    failed_command: Result | None = None
    for command in plan.test:
        with Supervisor() as supervisor, log.stage(f"Running {command}{how}"):
            recording = Recording(supervisor.scratch(), expectations.test_patterns, only)
            script = commands.Script(command, plan.shell)
            done = await commands.run(
                script, recording.variables(variables), plan.test_timeout, log.say, recording.observe
            )
            recording.read_events()
        run = _CommandRun(command, done, recording, plan.test_timeout, doctor)
        outcome.add(run)
        found = run.failed_tests()
        for name in forgiven.intersection(recording.passed):
            tests[name] = _recovered(tests[name])
        tests |= {result.test: result for result in found if not _is_failure(tests.get(result.test))}
        forgiven = forgiven - recording.passed.keys() | {each.test for each in found if done.exit_code == 0}
        if run.has_failed:
            verdict = run.failed_command(found, expectations.covers)
            failed_command = replace(verdict, summary=verdict.summary + how)
            if not expectations.accepts([verdict, *found]):
                break
    outcome.failed = {name for name, result in tests.items() if name and _is_failure(result)}
    outcome.passed -= outcome.failed
    ran = outcome.ran
    outcome.skipped = {name: reason for name, reason in outcome.skipped.items() if name not in ran}
    overall = failed_command or Result(id=PROJECT_TESTS, status="pass", summary=_counts(outcome) + how)
    overall = replace(overall, seconds=round(time.monotonic() - began, 2))
    outcome.results = [overall, *_bounded(list(tests.values()), expectations.covers)]
    return outcome


def _is_failure(result: Result | None) -> bool:
    return result is not None and result.status == "fail"


def _recovered(result: Result) -> Result:
    if result.status != "fail":
        return result
    return replace(result, status="warn", summary=f"{result.summary} (it passed when it was run again)")


def _counts(outcome: SuiteOutcome) -> str:
    if not outcome.has_runner:
        return "exit code 0"
    others = {"failed": outcome.failed, "skipped": outcome.skipped, "xfailed": outcome.xfailed}
    counts = [f"{len(names)} {word}" for word, names in others.items() if names]
    return ", ".join([f"{counted(len(outcome.passed), 'test')} passed", *counts])


def _bounded(tests: Sequence[Result], is_expected: Callable[[Result], bool]) -> list[Result]:
    """Keep a report small enough to open. The unexpected failures come first, and of those the hangs."""
    ordered = sorted(tests, key=lambda result: (is_expected(result), result.hung_after is None))
    return [*ordered[:MAX_LOGS], *(replace(result, log="") for result in ordered[MAX_LOGS:MAX_FAILURES])]


@dataclass(frozen=True)
class _CommandRun:
    command: str
    done: Finished
    recording: Recording
    timeout: int
    doctor: Report

    @property
    def has_failed(self) -> bool:
        return self.done.exit_code != 0 or "" in self.recording.deadlocked or self._hidden_code is not None

    @property
    def _hidden_code(self) -> int | None:
        """That of a pytest which was interrupted or broke down, in a command that succeeded."""
        return next((code for code in self.recording.exit_codes if code in _BREAKDOWNS), None)

    @property
    def ending(self) -> str:
        code = self.done.exit_code
        if "" in self.recording.deadlocked:
            return "hung, and was ended"
        if code == 0 and self._hidden_code:
            return f"succeeded, though pytest {describe_exit(self._hidden_code)} in it"
        return f"was stopped after {self.timeout} s" if code is None else describe_exit(code)

    def failed_tests(self) -> list[Result]:
        """Whatever the command's exit code, which a pipe or `|| true` hides."""
        recording, found = self.recording, {}
        for failure in recording.failures.values():
            result = self._under_doctors_finding(_failed_test(failure))
            has_recovered = self.done.exit_code == 0 and recording.has_recovered(failure)
            found[failure.name] = _recovered(result) if has_recovered else result
        for name, test in recording.deadlocked.items():
            if name:
                found[name] = replace(_hung_test(test), log=found[name].log if name in found else "")
        for test in recording.running:
            if test.name in found:
                continue
            if self.done.exit_code is not None and test.stacks:  # pytest-timeout ended the process
                found[test.name] = _hung_test(test)
            elif self.done.exit_code is not None:
                found[test.name] = _dead_test(test, self.ending, self.done.output)
            elif test.stacks_after >= min(HANG_SECONDS, HANG_SHARE * self.timeout):
                found[test.name] = _hung_test(test)
        marked = {name for name, failure in recording.failures.items() if failure.has_marker}
        return [
            replace(result, run_by=self.command, has_marker=name in marked) for name, result in found.items()
        ]

    def failed_command(self, tests: Sequence[Result], is_expected: Callable[[Result], bool]) -> Result:
        """The result for a command that failed. It is due to a test only if that test explains all of it."""
        recording = self.recording
        excused = {name for name, failure in recording.failures.items() if failure.is_excused}
        reasons = sorted((test for test in tests if test.test not in excused), key=is_expected)
        summary = f"`{one_line(self.command, 200)}` {self.ending}"
        if tests:
            summary += f", with {len(tests)} failed and {len(recording.passed)} passed"
        if recording.never_begun:
            summary += f"; {counted(recording.never_begun, 'test')} never began"
        result = Result(id=PROJECT_TESTS, status="fail", summary=summary, log=self.done.output)
        if hang := recording.deadlocked.get(""):
            return _with_stacks(
                replace(result, hung_after=round(hang.stacks_after, 1)), hang.stacks or (), ": "
            )
        if self.done.exit_code is None and not any(
            test.name in {t.test for t in tests} for test in recording.running
        ):
            return self._out_of_time(result)
        if reasons and not (is_expected(reasons[0]) and recording.never_begun):
            return replace(result, due_to=reasons[0].due_to or reasons[0].id)
        if tests:
            return result
        return self._under_doctors_finding(replace(result, cause=definite_cause(self.done.output)))

    def _out_of_time(self, result: Result) -> Result:
        notes = [f"it was {test.stacks_after:.0f} s into {test.name}" for test in self.recording.running[:1]]
        result = replace(result, summary="; ".join([result.summary, *notes]))
        return _with_stacks(result, self.recording.last_stacks, "; ")

    def _under_doctors_finding(self, result: Result) -> Result:
        """Keep a cause only if the doctor found it too: a test may well raise such an error by itself."""
        for finding in findings(self.doctor):
            if result.cause and finding.root.cause == result.cause and finding.root.status == "fail":
                return replace(result, due_to=finding.root.id)
        return replace(result, cause=None)


def _failed_test(failure: Failure) -> Result:
    if failure.started and failure.started.stacks and _PYTEST_TIMEOUT.match(failure.message):
        return replace(_hung_test(failure.started), log=failure.text)
    file, line = _place(failure)
    evidence = failure.message or failure.text
    output = failure.output if _CHILD_FAILED.search(evidence) else ""
    result = Result(
        id=result_id(failure.name),
        status="fail",
        summary=_STAGES.get(failure.when, "") + _error_line(failure),
        cause=definite_cause(evidence) or definite_cause(output),
        test=failure.name,
        file=_in_repository(file),
        line=line,
        log=f"{failure.text}\n{failure.output}".strip(),
    )
    quoted = failure.message.partition("\n")[2]  # some launchers put the output into their exception
    inner = root_in(f"{output}\n{quoted}") if _CHILD_FAILED.search(evidence) else None
    if inner is None or inner.cause == "noise-child-failed-wrapper" or inner.summary in result.summary:
        return result
    process = f"rank {inner.rank} of its launch" if inner.rank is not None else "a process that it started"
    summary = f"{_STAGES.get(failure.when, '')}in {process}: {inner.summary}"
    return replace(result, summary=summary, rank=inner.rank, culprits=inner.culprits, evidence=inner.evidence)


def root_in(output: str) -> Result | None:
    """The first failure that `explain` finds in a command's output."""
    reader = Reader("the output")
    reader.feed(output.encode(errors="replace"))
    reader.close()
    root = judge([reader])[0]
    return root if root.status == "fail" else None


def _hung_test(test: Started) -> Result:
    result = _about(test, f"still running after {test.stacks_after:.0f} s")
    return _with_stacks(replace(result, hung_after=round(test.stacks_after, 1)), test.stacks or (), ": ")


def _dead_test(test: Started, ending: str, output: str) -> Result:
    return replace(
        _about(test, f"the test runner ended in the middle of this test, and the command {ending}"),
        log=output,
    )


def _with_stacks(result: Result, found: Sequence[ProcessStack], separator: str) -> Result:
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
        id=result_id(test.name),
        status="fail",
        summary=summary,
        test=test.name,
        file=_in_repository(test.file),
        line=test.line,
    )


def result_id(name: str) -> str:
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
