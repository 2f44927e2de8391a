"""From a command to a reproducer: run it, gather it, shrink it, and confirm the result in fresh processes."""

import os
import platform
import re
import shlex
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from diagdist import causes
from diagdist.agent.trial.server import SCRATCH
from diagdist.blame import results
from diagdist.fixes.culprits import reported_variables
from diagdist.model import stacks
from diagdist.model.report import Environment, Report, Result
from diagdist.reduce import failure, marked_test, script, trace
from diagdist.reduce.failure import Failure
from diagdist.reduce.gather import MAIN, Project
from diagdist.reduce.runs import Ending, OutOfTime, Runner, Unfit
from diagdist.reduce.sandbox import Flags
from diagdist.reduce.script import Script
from diagdist.reduce.search import Program, Search, Show, locator
from diagdist.report.cited import COMMAND
from diagdist.report.redaction import secret_hider
from diagdist.report.sanitize import one_line
from diagdist.report.wording import counted

_KEPT_VARIABLES = re.compile(r"PATH|LD_LIBRARY_PATH|LANG|LC_\w+|PYTHONHOME|\w+_VISIBLE_DEVICES")
_REFUSED_BY_SANDBOX = re.compile(r"Errno (30|75|101|-3)\]")  # read-only, another owner, no network, no DNS
_WATCHDOG_SECONDS = 30
_OUTPUT_LINES = 15


@dataclass(frozen=True)
class Reduction:
    report: Report
    script: str = ""  # empty if there is none, and the report says why


class Reducer:
    def __init__(self, runner: Runner, seconds: float, say: Callable[[str], None], show: Show) -> None:
        """`say` gets each stage."""
        self._runner, self._say, self._show = runner, say, show
        self._began = time.monotonic()
        self._deadline = self._began + seconds
        self._first = Ending()  # of the job's first run
        # The sandbox has only loopback.
        self._variables = {name: value for name, value in os.environ.items() if not name.endswith("_IFNAME")}

    def reduce(self, command: Sequence[str]) -> Reduction:
        """Raises KeyboardInterrupt if that comes before there is any script."""
        try:
            summary, text = self._reduce(command)
        except Unfit as reason:
            summary, text = f"No reproducer was written: {reason}", ""
            if reason.output:  # which is not for the report
                self._say("\n".join(["its output ended with:", *reason.output.splitlines()[-_OUTPUT_LINES:]]))
        except OutOfTime:
            stage = "there was one that stands alone" if self._first.states else "the job had failed"
            summary, text = (
                f"No reproducer was written: the time ran out before {stage}. Raise --time-limit",
                "",
            )
        return Reduction(self._report(command, summary), text)

    def _reduce(self, command: Sequence[str]) -> tuple[str, str]:
        """Returns what was done, and the script."""
        project, original = self._run_twice(command)
        body = self._first.launch.written_into(project.gathered())
        program = Program(
            marked_test.without_pytest(body) if marked_test.is_pytest(command) else body, self._first.size
        )
        self._say(f"running it as one file, of {counted(project.lines, 'line')}")
        traced = self._run_traced(program, original)
        for_confirming = min(1.5 * self._first.seconds, (self._deadline - time.monotonic()) / 2)
        search = Search(
            self._runner, original, self._first.seconds, self._deadline - for_confirming, self._show
        )
        flags, variables = self._without_project()
        remark = self._search(search, program, traced, flags, variables)

        self._say("confirming the result in fresh processes, in an empty folder")
        hide = secret_hider(command)
        for each in search.best_first():
            written = self._written(replace(each, body=script.without_secrets(each.body, hide)), original)
            summary = (
                f"Reduced from {project.lines} lines on {self._first.size} ranks to {written.lines} on {each.size}, "
                f"in {counted(search.trials, 'trial')}. {remark}"
            )
            try:
                if self._fails_alone(written, original, flags, variables):
                    return f"{summary}It has failed in the same way in fresh processes", written.text
            except KeyboardInterrupt:
                return f"{summary}It has not been confirmed in fresh processes", written.text
        raise Unfit("what was left of it did not fail in the same way in fresh processes")

    def _run_twice(self, command: Sequence[str]) -> tuple[Project, Failure]:
        runner, test = self._runner, None
        if marked_test.is_pytest(command):
            self._say("running the test in a sandbox")
            test = marked_test.run(runner, command, self._variables, self._deadline)
            command = test.command
        self._say("running the job in a sandbox")
        flags = runner.sandbox.with_all_files(os.getcwd())
        first = self._first = runner.run(flags, command, self._variables, self._deadline)
        _refuse_unfit(first)
        if test and not test.has_failed_like(first):
            raise Unfit("without pytest, the test does not fail at the same line")
        project = Project({**first.launch.own_modules, MAIN: first.launch.script}, first.launch.package)
        self._say("running it again, to see that it fails in the same way")
        second = runner.run(flags, command, self._variables, self._deadline)
        one, other = (failure.of(each, project.locate) if each.is_whole else None for each in (first, second))
        if one is None or one.cause is None:
            raise Unfit("nothing shows why it stopped", first.output)
        if other is None or other.without_values() != one.without_values():
            raise Unfit(
                f"it does not fail in the same way each time. First {_gist(first)}, and then {_gist(second)}"
            )
        # The values in an `assert` count only if they were the same too.
        return project, one if one == other else one.without_values()

    def _run_traced(self, program: Program, original: Failure) -> failure.Run:
        """With the project's files, from which it learns what to make up."""
        launch, sandbox = self._first.launch, self._runner.sandbox
        written = script.render(trace.tracing(program.body), program.size, is_in_place=True)
        path = sandbox.records / "gathered/project/.diagdist-job.py"
        path.parent.mkdir(parents=True)
        path.write_text(written.text, encoding="utf-8")
        # Beside the real script, where a library such as hydra looks for its settings.
        flags = sandbox.with_all_files(launch.folder) + sandbox.with_file_in(
            os.path.dirname(launch.script), path
        )
        ending = self._runner.run(flags, [launch.python, str(path)], self._variables, self._deadline)
        run = failure.Run(ending, locator(written, str(path)))
        if not run.is_like(original):
            raise Unfit(
                f"as one file under torchrun, it does not fail in the same way: {_gist(ending)}",
                ending.output,
            )
        return run

    def _without_project(self) -> tuple[Flags, dict[str, str]]:
        """The sandbox and the variables of somebody who has only the same libraries."""
        launch = self._first.launch
        installed = [*launch.prefixes, *launch.library_path, os.path.dirname(launch.python)]
        installed += filter(None, self._variables.get("LD_LIBRARY_PATH", "").split(os.pathsep))
        variables = {
            name: value for name, value in self._variables.items() if _KEPT_VARIABLES.fullmatch(name)
        }
        variables.update(HOME=SCRATCH, TMPDIR=SCRATCH, OMP_NUM_THREADS="1", PYTHONDONTWRITEBYTECODE="1")
        variables.update(PYTHONPATH=os.pathsep.join(launch.library_path))
        return self._runner.sandbox.with_only(installed, launch.folder), variables

    def _search(
        self,
        search: Search,
        program: Program,
        traced: failure.Run,
        flags: Flags,
        variables: Mapping[str, str],
    ) -> str:
        """Returns a sentence if it has ended early."""
        launch = self._first.launch
        own = launch.own_modules
        libraries = [name for name in launch.modules if name not in own and "__main__" not in name]
        try:
            with self._runner.serving(flags, launch.python, variables):
                self._runner.preload(libraries, self._deadline)
                self._say("cutting it down, without the project's files")
                search.begin(program, traced)
                search.shrink()
        except (Exception, KeyboardInterrupt) as stop:  # minutes of work are not to be lost
            if not search.steps:
                raise
            reasons = {OutOfTime: "The time ran out", KeyboardInterrupt: "It was interrupted"}
            reason = reasons.get(
                type(stop), f"A fault in diagdist ended the search ({one_line(repr(stop), 200)})"
            )
            return f"{reason}, so a shorter script may exist. "
        return ""

    def _written(self, program: Program, original: Failure) -> Script:
        assert original.cause
        title = f"Its bug: {causes.catalogue()[original.cause].cause.title}."
        header = script.header(title, program.body, self._first.launch.path)
        seconds = _WATCHDOG_SECONDS * (1 if original.is_hang else 10) + 10 * int(self._first.seconds / 20)
        return script.render(program.body, program.size, header, seconds)

    def _fails_alone(
        self, written: Script, original: Failure, flags: Flags, variables: Mapping[str, str]
    ) -> bool:
        path = self._runner.save(written.text)
        deadline = time.monotonic() + 3 * self._first.seconds + _WATCHDOG_SECONDS
        try:
            ending = self._runner.run(flags, [self._first.launch.python, path], variables, deadline)
        except OutOfTime:
            return False
        return failure.Run(ending, locator(written, path)).is_like(original)

    def _report(self, command: Sequence[str], summary: str) -> Report:
        """The diagnosis of the job's first run, as `run` would give it."""
        first = self._first
        found = results.of_job(first.evidence, "job") if first.is_whole else []
        if found and (site := found[0].site):
            found[0] = replace(found[0], site=stacks.with_code(site), context=stacks.excerpt(site))
        found.append(Result(id="job.reduced", status="skip", summary=summary))
        found[0] = replace(found[0], log=first.output)
        environment = Environment(
            os=platform.platform(),
            python=first.launch.version,
            torch=first.launch.torch,
            details={COMMAND: shlex.join(command)},
            variables=reported_variables(self._variables),
        )
        return results.build_report("reduce", found, environment, time.monotonic() - self._began)


def _refuse_unfit(first: Ending) -> None:
    if not first.states:
        raise Unfit("the command started no rank that imported torch", first.output)
    if first.launch.is_spawned or not first.launch.script:
        raise Unfit(
            "its ranks do not each run a script from the top. Start it with torchrun, not with spawn() or -c"
        )
    if not first.is_whole:
        raise Unfit(
            f"only {counted(len(first.states), 'rank')} of it ran here. It takes a job on one node",
            first.output,
        )
    if all(state.kind == "finished" for state in first.states):
        raise Unfit("the job did not fail")
    for state in first.states:
        if _REFUSED_BY_SANDBOX.search(state.error):
            raise Unfit(f"in the sandbox, which has no network, it raises {one_line(state.error, 200)}")


def _gist(ending: Ending) -> str:
    if not ending.is_whole:
        return "not all of its ranks started"
    found = results.of_job(ending.evidence, "job")
    return f"it showed {one_line(found[0].summary, 200)}" if found else "it succeeded"
