"""Shrink a program by trials, each of which must fail as the original did."""

import ast
import contextlib
import itertools
import math
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from diagdist.model.report import Frame
from diagdist.reduce import cuts, failure, script, standalone, trace, tree, unused
from diagdist.reduce.cuts import Context, Cut
from diagdist.reduce.failure import Failure, Locate, Run
from diagdist.reduce.runs import Ending, OutOfTime, Runner, Unfit
from diagdist.reduce.script import Script
from diagdist.reduce.trace import Trace
from diagdist.reduce.tree import Body, Changes
from diagdist.report.sanitize import one_line

# A bolder cut can keep an exception and lose what led to it, so one that is this short gets none.
_SHORT_ENOUGH = 85
_MAX_REPAIRS = 60
_REPEATS = 3  # of a result that is to be relied on
_GENTLE_CUTS: tuple[Cut, ...] = (cuts.drop_parameter, cuts.delete, cuts.unwrap)
_BOLD_CUTS: tuple[Cut, ...] = (
    cuts.drop_parameter,
    cuts.delete,
    cuts.made_up,
    cuts.unwrap,
    cuts.drop_parameter,
    cuts.inline_call,
    cuts.inline_variable,
    cuts.simplify,
)
_OUTPUT = re.compile(r"(print|log|logger|logging|shutil|wandb|torch\.save|os\.(remove|unlink|system))\b")

Show = Callable[[int, int, int], None]  # gets the lines, the ranks and the trials so far


@dataclass(frozen=True)
class Program:
    body: Body
    size: int  # of its world


def locator(written: Script, path: str) -> Locate:
    def locate(frame: Frame) -> int | None:
        return written.keys.get(frame.line) if frame.file == path else None

    return locate


def around(body: Body, keys: Sequence[int]) -> set[int]:
    """These statements, and all that they are inside."""
    parent_of = tree.parents(body)
    return {*keys, *(tree.key(each) for key in keys for each in tree.ancestors(key, parent_of))}


class Search:
    def __init__(
        self, runner: Runner, original: Failure, seconds: float, deadline: float, show: Show
    ) -> None:
        """`seconds` is what the original took."""
        self._runner, self._original, self._deadline, self._show = runner, original, deadline, show
        self._patience = 2 * seconds
        self.trials = 0
        self.steps: list[Program] = []  # each has failed in the same way several times
        self._best: Program | None = None
        self._needed: set[int] = set()  # the statements that the ranks are in, and those around them
        self._useful: set[int] = set()  # they look unused, and are not
        self._tried: set[str] = set()
        self._counted: tuple[int, int] | None = None  # a statement, and how often it runs before the failure
        self._repeats = 1
        self._least_work = math.inf

    def begin(self, program: Program, run: Run) -> None:
        """Make it stand alone. `run` is a traced one, with the project's files. Raises Unfit."""
        traced, stacks = Trace(run.ending, program.body), run.stacks()
        failing = around(program.body, [key for stack in stacks for key in stack])
        body = standalone.without_listings(standalone.only_what_ran(program.body, traced), traced, failing)
        outcomes = self._original.outcomes
        # A rank that polls for something has its loop for a bug.
        idle = [
            key for stack, each in zip(stacks, outcomes, strict=True) if each.kind == "idle" for key in stack
        ]
        body = standalone.with_bounded_loops(body, traced, failing - around(program.body, idle))
        [first, *others] = {(each.kind, each.line) for each in outcomes}
        if first[0] == "raised" and first[1] and first[1] not in traced.done and not others:
            body = standalone.with_exit_after(body, first[1])
        program = self._repaired(replace(program, body=script.with_imports_first(body)), traced, failing)
        for _ in range(_REPEATS - 1):
            if not self._fails_alike(program):
                raise Unfit(
                    "it does not fail in the same way each time, once made-up data stands for its files"
                )
        self.steps.append(program)

    def shrink(self) -> None:
        """Until no cut is left. Raises OutOfTime."""
        self._fewer_ranks()
        self._confirm()
        self._count_turns()
        is_bold, before = self._original.is_hang, None
        while before != (tree.unparse(self._program.body), is_bold):
            before = tree.unparse(self._program.body), is_bold
            self._round(is_bold)
            lines = script.render(self._program.body, self._program.size).lines
            is_bold = self._original.is_hang or lines > _SHORT_ENOUGH

    def best_first(self) -> list[Program]:
        """And two longer ones, in case it fails otherwise in fresh processes."""
        earlier = [each for each in self.steps if each is not self._best]
        return [self._program, *earlier[len(earlier) // 2 :][:1], *earlier[:1]]

    @property
    def _program(self) -> Program:
        assert self._best
        return self._best

    def _round(self, is_bold: bool) -> None:
        free = [each for each in tree.walk(self._program.body) if tree.key(each) not in self._needed]
        self._try_together([(tree.key(each), parts) for each in free if (parts := cuts.apart(each))])
        traced, self._useful = self._trace(), set()
        self._try(standalone.only_what_ran(self._program.body, traced))
        if self._original.is_hang:  # an exception must come at the same step
            self._cut_each(cuts.shorten_loop, traced)
        self._change_all(cuts.without_annotations)
        # First, so that they are gone even if the time runs out.
        output = [tree.key(each) for each in tree.walk(self._program.body) if _is_output(each)]
        self._try_together([(key, []) for key in output if key not in self._needed])
        self._drop_unused()
        if is_bold:
            raising = {
                each.line for each in self._original.outcomes if each.kind == "raised"
            }  # stays as written
            self._change_all(lambda each: None if tree.key(each) in raising else cuts.folded(each, traced))
            self._drop_unused()
        for cut in _BOLD_CUTS if is_bold else _GENTLE_CUTS:
            self._cut_each(cut, traced)
            self._try(script.with_imports_first(self._program.body))
            self._confirm()
        self._fewer_ranks()

    def _change_all(self, change: Callable[[ast.stmt], ast.stmt | None]) -> None:
        changed = ((tree.key(each), change(each)) for each in tree.walk(self._program.body))
        self._try_together([(key, [new]) for key, new in changed if new])

    def _cut_each(self, cut: Cut, traced: Trace) -> None:
        """From the end, so that a value's users go before it. A block is tried before what is in it."""
        for key in _last_first(self._program.body):
            while statement := next(
                (each for each in tree.walk(self._program.body) if tree.key(each) == key), None
            ):
                context = Context(self._program.body, traced, self._needed, self._original.is_hang)
                if not any(map(self._try_tidied, cut(statement, context))):
                    break

    def _try_tidied(self, body: Body) -> bool:
        """A layer can often go only together with its use, since DDP refuses a parameter that is unused."""
        return self._try(unused.without(body, self._needed | self._useful)) or self._try(body)

    def _drop_unused(self) -> None:
        if self._try(unused.without(self._program.body, self._needed | self._useful)):
            return
        before = None
        while before is not self._program:
            before = self._program
            self._useful.update(
                self._try_together(list(unused.find(before.body, self._needed | self._useful)))
            )

    def _try_together(self, changes: Sequence[tuple[int, Body]]) -> list[int]:
        """As many of them as can be made. Returns the keys of the others."""
        present = {tree.key(each): each for each in tree.walk(self._program.body)}
        fresh: Changes = {key: _with_blocks_of(present[key], new) for key, new in changes if key in present}
        body = tree.edit(self._program.body, fresh)
        if tree.unparse(body) == tree.unparse(self._program.body) or self._try(body):
            return []
        if len(changes) == 1:
            return [changes[0][0]]
        half = len(changes) // 2
        return [*self._try_together(changes[half:]), *self._try_together(changes[:half])]

    def _fewer_ranks(self) -> None:
        for size in (size for size in (2, 3, 4) if size < self._program.size):
            if self._fails_alike(replace(self._program, size=size)):
                return

    def _count_turns(self) -> None:
        """An exception that came at the fourth step and now comes at the first has another reason."""
        if self._original.is_hang or not (
            run := self._run(self._program, trace.tracing(self._program.body), slack=5)
        ):
            return
        for state, standing, stack in zip(run.ending.states, run.ending.standings, run.stacks(), strict=True):
            counts = dict(standing.counts)
            repeated = [(key, counts[key]) for key in reversed(stack) if counts.get(key, 0) > 1]
            if state.kind == "raised" and repeated:
                self._counted = repeated[0]
                return

    def _trace(self) -> Trace:
        run = self._run(self._program, trace.tracing(self._program.body), slack=5)
        if run and run.is_like(self._original):
            return Trace(run.ending, self._program.body)
        return Trace(Ending(), [])

    def _confirm(self) -> None:
        """A program without its seed may have failed by luck. Then go back, and ask more of each trial."""
        if self._best is self.steps[-1]:
            return
        if all(self._fails_alike(self._program) for _ in range(_REPEATS - 1)):
            self.steps.append(self._program)
        else:
            self._best, self._repeats = self.steps[-1], self._repeats + 2
            self._tried.clear()
            self._fails_alike(self._program)

    def _try(self, body: Body) -> bool:
        body = script.with_own_paths(body)  # a value that was written out may be a path
        old, source = tree.unparse(self._program.body), tree.unparse(body)
        if source == old or source in self._tried:
            return False
        self._tried.add(source)
        with contextlib.suppress(SyntaxError):
            written = script.render(body, self._program.size).text
            if unused.undefined(written) <= unused.undefined(script.render(self._program.body, 1).text):
                return self._fails_alike(replace(self._program, body=body), self._repeats)
        return False

    def _fails_alike(self, program: Program, times: int = 1) -> bool:
        """If so, it is the best from now on."""
        counted = self._counted[0] if self._counted else None
        for _ in range(times):
            run = self._run(program, trace.counting(program.body, counted))
            if not (run and run.is_like(self._original)):
                return False
            # Cutting a setting can bring back a large default, with the same failure and a far slower trial.
            if run.ending.work > 2 * self._least_work + 0.3 * program.size:
                return False
            counts = {(key, count) for each in run.ending.standings for key, count in each.counts}
            if self._counted and self._counted not in counts:
                return False
        assert run
        self._accept(program, run)
        return True

    def _accept(self, program: Program, run: Run) -> None:
        self._best = program
        self._patience = max(3 * run.ending.seconds + 2, 0.8 * min(self._patience, 10))
        self._least_work = min(self._least_work, run.ending.work)
        lines = list(itertools.chain(*run.stacks()))
        self._needed = around(program.body, [*lines, *_under_test(program.body, lines)])
        self._show(script.render(program.body, program.size).lines, program.size, self.trials)

    def _run(self, program: Program, body: Body, slack: float = 1) -> Run | None:
        seconds = min(slack * self._patience, self._deadline - time.monotonic())
        if seconds <= 0:
            raise OutOfTime
        self.trials += 1
        written = script.render(body, program.size)
        path = self._runner.save(written.text)
        locate = locator(written, path)
        ending = self._runner.trial(
            path, program.size, seconds, lambda each: Run(each, locate).is_like(self._original)
        )
        if ending is None and time.monotonic() >= self._deadline:
            raise OutOfTime
        return Run(ending, locate) if ending else None

    def _repaired(self, program: Program, traced: Trace, failing: set[int]) -> Program:
        """Wherever it now fails for want of the project, put in what that statement gave in the real run."""
        replaced: set[int] = set()
        problem = "does not come to rest"
        for _ in range(_MAX_REPAIRS):
            program = replace(program, body=script.with_own_paths(program.body))
            run = self._run(program, program.body)
            if run is None:
                break
            if run.is_like(self._original):
                self._accept(program, run)
                return program
            outcomes = failure.of(run.ending, run.locate).outcomes
            new = [
                place
                for place, each in enumerate(outcomes)
                if each.kind == "raised"
                and replace(each, values="") not in self._original.without_values().outcomes
            ]
            if not new:
                problem = "fails in another way, or not at all"
                break
            problem = f"raises {one_line(run.ending.states[new[0]].error, 200)}"
            repairs = standalone.repairs(program.body, traced, run.stacks()[new[0]], failing)
            key, body = next((each for each in repairs if each[0] not in replaced), (0, []))
            if not key:
                break
            replaced.add(key)
            program = replace(program, body=body)
        raise Unfit(f"it needs the project's files. Without them, and with made-up data, it {problem}")


def _under_test(body: Body, lines: Sequence[int]) -> Iterator[int]:
    """The calls that are given what a failing `assert` looks at. One may be wrong by changing nothing."""
    statements = list(tree.walk(body))
    tests = [each.test for each in statements if isinstance(each, ast.Assert) and tree.key(each) in lines]
    asserted = tree.loaded(tree.nodes(tests))
    for statement in statements:
        if (
            isinstance(statement, ast.Expr)
            and isinstance(statement.value, ast.Call)
            and not _is_output(statement)
        ):
            given = {tree.chain(each) for each in statement.value.args}
            if given & asserted:
                yield tree.key(statement)


def _last_first(body: Body) -> list[int]:
    keys = []
    for statement in reversed(body):
        keys.append(tree.key(statement))
        for block in reversed(list(tree.blocks(statement))):
            keys += _last_first(block)
    return keys


def _with_blocks_of(present: ast.stmt, new: Body) -> Body:
    """A change to a statement's own line must not undo the changes that have since been made inside it."""
    if len(new) != 1 or type(new[0]) is not type(present) or not any(tree.blocks(present)):
        return new
    merged = tree.with_blocks(new[0], list)
    for name in ("body", "orelse", "finalbody", "handlers", "cases"):
        if hasattr(present, name):
            setattr(merged, name, getattr(present, name))
    return [merged]


def _is_output(statement: ast.stmt) -> bool:
    """Whether it only prints, saves or deletes."""
    return isinstance(statement, ast.Expr) and bool(_OUTPUT.match(ast.unparse(statement)))
