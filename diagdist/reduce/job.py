"""From a command to a reproducer: run it, gather it, shrink it, and confirm the result in fresh processes."""

import ast
import contextlib
import os
import platform
import re
import shlex
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from diagdist import causes
from diagdist.agent.trial.server import SCRATCH
from diagdist.blame import results
from diagdist.fixes.culprits import SETTINGS, reported_variables
from diagdist.model import stacks
from diagdist.model.report import UNKNOWN, Environment, Report, Result
from diagdist.reduce import failure, marked_test, script, trace, tree
from diagdist.reduce.failure import Failure
from diagdist.reduce.gather import MAIN, Project
from diagdist.reduce.runs import Ending, OutOfTime, Runner, Unfit, is_installed
from diagdist.reduce.sandbox import Flags
from diagdist.reduce.script import Script
from diagdist.reduce.search import Program, Search, locator
from diagdist.report.cited import COMMAND
from diagdist.report.redaction import secret_hider
from diagdist.report.sanitize import one_line
from diagdist.report.wording import counted

_KEPT_VARIABLES = re.compile(
    r"PATH|LD_LIBRARY_PATH|LANG|LC_\w+|PYTHONHOME|PYTHONUSERBASE|\w+_VISIBLE_DEVICES"
)
# A launcher sets these, or they belong to this machine.
_NOT_THE_JOBS = re.compile(
    r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_\w+|(TORCHELASTIC|PET|DIAGDIST|PYTHON)\w*|HOME|TMPDIR|PATH|PWD"
    r"|OMP_NUM_THREADS|TORCH_NCCL_ASYNC_ERROR_HANDLING|\w+_(IFNAME|DEVICES|DIR|HOME|PATH|VERSION)"
)
_WATCHDOG_SECONDS = 30
_CONFIRMATIONS = 3  # of ever longer scripts


@dataclass(frozen=True)
class Reduction:
    report: Report
    script: str = ""  # empty if there is none, and the report says why


class Reducer:
    def __init__(
        self,
        runner: Runner,
        seconds: float,
        say: Callable[[str], None],
        show: Callable[[int, int, int], None],
    ) -> None:
        """`say` gets each stage, and `show` the lines, the ranks and the trials so far."""
        self._runner, self._say, self._show = runner, say, show
        self._began = time.monotonic()
        self._deadline = self._began + seconds
        self._first: Ending | None = None
        # The sandbox has only loopback.
        self._variables = {name: value for name, value in os.environ.items() if not name.endswith("_IFNAME")}

    def reduce(self, command: Sequence[str]) -> Reduction:
        """Raises KeyboardInterrupt if that comes before there is any script."""
        try:
            summary, text = self._reduce(command)
        except (Unfit, OutOfTime) as reason:
            why = str(reason) or "the time ran out before there was one that stands alone. Raise --time-limit"
            summary, text = f"No reproducer was written: {why}", ""
        return Reduction(
            self._report(command, Result(id="job.reduced", status="skip", summary=summary)), text
        )

    def _reduce(self, command: Sequence[str]) -> tuple[str, str]:
        hide, check = secret_hider(command), None
        if marked_test.is_pytest(command):
            self._say("running the test in a sandbox")
            command, check = marked_test.as_job(self._runner, command, self._variables, self._deadline)
        runner = self._runner
        flags = runner.sandbox.with_all_files(os.getcwd())
        self._say("running the job in a sandbox")
        first = self._first = runner.run(flags, command, self._variables, self._deadline)
        _refuse_unfit(first)
        if check:
            check(first)
        facts = first.facts
        own = {name: file for name, file in facts["modules"].items() if _is_projects(name, file, facts)}
        project = Project({**own, MAIN: facts["script"]}, facts["package"])
        self._say("running it again, to see that it fails in the same way")
        original = _steady(first, runner.run(flags, command, self._variables, self._deadline), project)
        program = Program(_with_settings(project.gathered(), facts), first.size)
        self._say(
            f"running it as one file, gathered from {counted(len(own) + 1, 'module')} with {project.lines} lines"
        )
        traced, stacks_at_failure = self._traced(program, original, facts)
        deadline = self._deadline - min(1.5 * first.seconds, (self._deadline - time.monotonic()) / 2)
        search = Search(runner, original, first.seconds, deadline, self._show)
        installed = [path for path in (*facts["prefixes"], *facts["path"]) if _is_library_folder(path, facts)]
        installed += filter(None, self._variables.get("LD_LIBRARY_PATH", "").split(os.pathsep))
        alone = runner.sandbox.with_only([*installed, os.path.dirname(facts["python"])], facts["folder"])
        variables = {
            name: value for name, value in self._variables.items() if _KEPT_VARIABLES.fullmatch(name)
        }
        variables.update(HOME=SCRATCH, TMPDIR=SCRATCH, OMP_NUM_THREADS="1", PYTHONDONTWRITEBYTECODE="1")
        variables.update(PYTHONPATH=os.pathsep.join(path for path in facts["path"] if path in installed))
        ending = ""
        try:
            with runner.serving(alone, facts["python"], variables):
                runner.preload(
                    [name for name in facts["modules"] if name not in own and "__main__" not in name],
                    deadline,
                )
                self._say("cutting it down, without the project's files")
                search.begin(program, traced, stacks_at_failure)
                search.shrink()
        except (OutOfTime, KeyboardInterrupt) as stop:
            if search.best is None:
                raise
            ending = "The time ran out" if isinstance(stop, OutOfTime) else "It was interrupted"
        self._say("confirming the result in fresh processes, in an empty folder")
        for each in _best_first(search):
            written = self._confirmed(
                replace(each, body=script.without_secrets(each.body, hide)), original, alone, variables
            )
            if written:
                summary = (
                    f"Reduced from {project.lines} lines on {first.size} ranks to {written.lines} on {each.size}, "
                    f"in {counted(search.trials, 'trial')}. It failed in the same way in fresh processes"
                )
                more = f". {ending}, so a shorter one may exist" if ending else ""
                return summary + more, written.text
        raise Unfit("what was left of it did not fail in the same way in fresh processes")

    def _traced(
        self, program: Program, original: Failure, facts: Mapping[str, Any]
    ) -> tuple[trace.Trace, list[list[int]]]:
        """With the project's files, from which it learns what to make up."""
        written = script.render(trace.tracing(program.body), program.size, is_in_place=True)
        sandbox = self._runner.sandbox
        path = sandbox.records / "gathered/project/.diagdist-job.py"
        path.parent.mkdir(parents=True)
        path.write_text(written.text, encoding="utf-8")
        # Beside the real script, where a library such as hydra looks for its settings.
        flags = sandbox.with_all_files(facts["folder"]) + sandbox.with_file_in(
            os.path.dirname(facts["script"]), path
        )
        ending = self._runner.run(flags, [facts["python"], str(path)], self._variables, self._deadline)
        locate = locator(written, str(path))
        if not (ending.is_whole and failure.of(ending, locate).is_like(original)):
            raise Unfit(f"as one file under torchrun, it does not fail in the same way, but {_gist(ending)}")
        return trace.Trace(ending, program.body), [failure.stack_of(state, locate) for state in ending.states]

    def _confirmed(
        self, program: Program, original: Failure, flags: Flags, variables: Mapping[str, str]
    ) -> Script | None:
        assert self._first and original.cause
        title = f"Its bug: {causes.catalogue()[original.cause].cause.title}."
        header = script.header(title, program.body, self._first.facts["path"])
        seconds = _WATCHDOG_SECONDS * (1 if original.is_hang else 10) + 10 * int(self._first.seconds / 20)
        written = script.render(program.body, program.size, header, seconds)
        path = self._runner.sandbox.records / f"confirm{written.lines}-{time.monotonic_ns()}.py"
        path.write_text(written.text, encoding="utf-8")
        with contextlib.suppress(OutOfTime):
            deadline = time.monotonic() + 3 * self._first.seconds + _WATCHDOG_SECONDS
            ending = self._runner.run(flags, [self._first.facts["python"], str(path)], variables, deadline)
            if ending.is_whole and failure.of(ending, locator(written, str(path))).is_like(original):
                return written
        return None

    def _report(self, command: Sequence[str], note: Result) -> Report:
        """The diagnosis of the job's first run, as `run` would give it."""
        first = self._first or Ending()
        found = results.of_job(first.evidence, "job") if first.is_whole else []
        if found and (site := found[0].site):
            found[0] = replace(found[0], site=stacks.with_code(site), context=stacks.excerpt(site))
        found.append(note)
        found[0] = replace(found[0], log=first.output)
        environment = Environment(
            os=platform.platform(),
            python=first.facts.get("version", UNKNOWN),
            torch=first.facts.get("torch"),
            details={COMMAND: shlex.join(command)},
            variables=reported_variables(self._variables),
        )
        return results.build_report("reduce", found, environment, time.monotonic() - self._began)


def _refuse_unfit(first: Ending) -> None:
    if not first.states:
        raise Unfit(
            f"the command started no rank that imported torch. It ended with: {one_line(first.output[-300:], 300)}"
        )
    if not first.is_whole:
        raise Unfit(
            f"only {len(first.states)} of its {first.size or 'unknown number of'} ranks ran here. It takes a job on one node"
        )
    if first.facts.get("is_spawned") or not first.facts.get("script"):
        raise Unfit(
            "its ranks do not each run a script from the top. Start it with torchrun, and not with spawn() or -c"
        )
    if all(state.kind == "finished" for state in first.states):
        raise Unfit("the job did not fail")
    if errors := [state.error for state in first.states if re.search(r"Errno (30|75|101|-3)\]", state.error)]:
        raise Unfit(
            f"in the sandbox, which has no network and changes no file, it raises {one_line(errors[0], 200)}"
        )


def _steady(first: Ending, second: Ending, project: Project) -> Failure:
    """The failure that both runs had. The values in an `assert` count only if they were the same too."""
    one = failure.of(first, project.locate)
    other = failure.of(second, project.locate) if second.is_whole else None
    if one.cause is None:
        raise Unfit("nothing shows why it stopped")
    if other is None or other.without_values() != one.without_values():
        raise Unfit(
            f"it does not fail in the same way each time. First {_gist(first)}, and then {_gist(second)}"
        )
    return one if one == other else one.without_values()


def _gist(ending: Ending) -> str:
    found = results.of_job(ending.evidence, "job") if ending.is_whole else []
    if not ending.is_whole:
        return f"it ended with: {one_line(ending.output[-200:], 200)}"
    return f"it showed: {one_line(found[0].summary, 200)}" if found else "it succeeded"


def _is_projects(name: str, file: str, facts: Mapping[str, Any]) -> bool:
    is_tool = name.partition(".")[0] in ("torch", "diagdist", "diagdist_agent", "sitecustomize", "__main__")
    return not is_tool and not is_installed(file, facts["prefixes"]) and file != facts["script"]


def _is_library_folder(path: str, facts: Mapping[str, Any]) -> bool:
    has_torch = facts["modules"].get("torch", "").startswith(os.path.join(path, "torch", ""))
    return os.path.isdir(path) and (
        path in facts["prefixes"] or is_installed(path, facts["prefixes"]) or has_torch
    )


def _with_settings(body: tree.Body, facts: Mapping[str, Any]) -> tree.Body:
    """With the command's arguments, and the variables that the job or torch may read."""
    strings = {
        node.value
        for node in tree.nodes(body)
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    }
    arguments = [word for word in facts["arguments"] if not re.match(r"--local[-_]rank=", word)]
    lines = [f"sys.argv = {[facts['script'], *arguments]!r}"]
    if arguments != facts["arguments"]:  # torch.distributed.launch gives each rank its own
        lines.append("sys.argv.append('--local_rank=' + os.environ['LOCAL_RANK'])")
    for name, value in sorted(facts["variables"].items()):
        if (name in strings or SETTINGS.fullmatch(name)) and not _NOT_THE_JOBS.fullmatch(name):
            lines.append(f"os.environ[{name!r}] = {value!r}")
    return [*tree.parse("\n".join(lines)), *body]


def _best_first(search: Search) -> list[Program]:
    assert search.best
    earlier = [each for each in search.steps if each is not search.best]
    return [search.best, *earlier[len(earlier) // 2 :][:1], *earlier[:1]][:_CONFIRMATIONS]
