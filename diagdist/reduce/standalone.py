"""Changes that free a program from its project: drop what never ran, and make up what it read from files."""

import ast
import copy
from collections.abc import Callable, Collection, Iterator, Sequence

from diagdist.reduce import tree
from diagdist.reduce.trace import Trace
from diagdist.reduce.tree import Body

EXIT = "sys.exit()"
_LISTINGS = ("glob", "iglob", "rglob", "walk", "listdir", "scandir", "iterdir", "exists", "isfile", "isdir")
_QUESTIONS = (
    "is",
    "has",
    "get",
    "len",
    "exists",
    "startswith",
    "endswith",
    "int",
    "bool",
    "dim",
    "size",
    "lower",
)


def only_what_ran(body: Body, trace: Trace) -> Body:
    """A test that always came out the same goes too. It may ask for a file that will not be there."""

    def kept(block: Body) -> Body:
        result: Body = []
        for statement in block:
            if trace.never_ran(statement) and not _must_stay(statement):
                continue
            if (
                isinstance(statement, ast.If)
                and tree.key(statement) in trace.ran
                and _is_decided(statement, trace)
            ):
                result += kept(statement.orelse if -tree.key(statement) in trace.ran else statement.body)
            elif isinstance(statement, ast.Try):
                result += _try_that_ran(statement, trace, kept)
            else:
                result.append(tree.with_blocks(statement, kept))
        return result

    return tree.edit(kept(body), {})


def _must_stay(statement: ast.stmt) -> bool:
    """Our own exit, and a `yield`, which makes its function a generator."""
    if not isinstance(statement, ast.Expr):
        return False
    return isinstance(statement.value, (ast.Yield, ast.YieldFrom)) or ast.unparse(statement) == EXIT


def _is_decided(branch: ast.If, trace: Trace) -> bool:
    """Whether its test always came out the same, and does nothing else."""
    was_true, was_false = not trace.never_ran(branch.body[0]), -tree.key(branch) in trace.ran
    assigns = any(isinstance(node, ast.NamedExpr) for node in ast.walk(branch.test))
    return was_true != was_false and not assigns and not _may_act(branch.test)


def _may_act(test: ast.expr) -> bool:
    """Whether it calls anything that may do more than answer a question."""
    calls = (
        ast.unparse(node.func).rpartition(".")[2] for node in ast.walk(test) if isinstance(node, ast.Call)
    )
    return not all(name.startswith(_QUESTIONS) for name in calls)


def _try_that_ran(statement: ast.Try, trace: Trace, kept: Callable[[Body], Body]) -> Body:
    new = copy.copy(statement)
    new.handlers = [each for each in statement.handlers if not trace.never_ran(each.body[0])]
    if new.handlers:
        return [tree.with_blocks(new, kept)]
    return kept([*statement.body, *statement.orelse, *statement.finalbody])


def with_bounded_loops(body: Body, trace: Trace, loops: Collection[int]) -> Body:
    """These were still running at the failure, so their exits may be gone. Without the bug they must end."""
    changes = {}
    for loop in tree.walk(body):
        turns = trace.turns.get(tree.key(loop))
        if not turns or tree.key(loop) not in loops:
            continue
        if isinstance(loop, ast.While):
            new = tree.in_place_of(loop, f"for _ in range({turns}): pass")
            is_endless = isinstance(loop.test, ast.Constant)
            test = [] if is_endless else tree.parse(f"if not ({ast.unparse(loop.test)}): break")
            new.body = [*test, *loop.body]  # type: ignore[attr-defined]
            changes[tree.key(loop)] = [new]
        elif isinstance(loop, ast.For) and tree.key(loop) not in trace.done:
            new, source = copy.copy(loop), ast.unparse(loop.iter)
            is_count = (
                isinstance(loop.iter, ast.Call) and source.startswith("range(") and len(loop.iter.args) == 1
            )
            new.iter = tree.expression(
                f"range({turns})" if is_count else f"itertools.islice({source}, {turns})"
            )
            changes[tree.key(loop)] = [new]
    return tree.edit(body, changes)


def with_exit_after(body: Body, key: int) -> Body:
    """For a statement that no rank has got past. The code after it is gone, so its callers cannot go on."""
    statement = next(each for each in tree.walk(body) if tree.key(each) == key)
    if isinstance(statement, ast.Return) and statement.value:
        statement = tree.in_place_of(statement, ast.unparse(statement.value))
    elif isinstance(statement, ast.Raise) or any(tree.blocks(statement)):
        return body
    return tree.edit(body, {key: [statement, *tree.parse(EXIT)]})


def without_listings(body: Body, trace: Trace, failing: Collection[int]) -> Body:
    """A look at a folder that is not there raises nothing, so it is replaced before anything fails."""
    changes = {}
    for statement in tree.walk(body):
        calls = (node.func for node in tree.own_nodes(statement) if isinstance(node, ast.Call))
        is_listing = any(ast.unparse(each).rpartition(".")[2] in _LISTINGS for each in calls)
        if is_listing and tree.key(statement) in trace.done and tree.key(statement) not in failing:
            changes[tree.key(statement)] = _results_of(statement, trace)
    return tree.edit(body, changes)


def repairs(
    body: Body, trace: Trace, stack: Sequence[int], failing: Collection[int]
) -> Iterator[tuple[int, Body]]:
    """For a program that has failed with this stack, since it lacks its project. The least change comes first.

    Each comes with the key of the statement that it replaces. Those that lead to the real failure stay.
    """
    by_key, parent_of = {tree.key(each): each for each in tree.walk(body)}, tree.parents(body)
    for key in stack:
        for statement in (by_key[key], *tree.ancestors(key, parent_of)) if key in by_key else ():
            if isinstance(statement, tree.DEFINITIONS):
                break
            if tree.key(statement) in trace.done and tree.key(statement) not in failing:
                yield (
                    tree.key(statement),
                    tree.edit(body, {tree.key(statement): _results_of(statement, trace)}),
                )
    for function in tree.walk(body):
        if (
            isinstance(function, ast.FunctionDef)
            and function.decorator_list
            and tree.key(function) in failing
        ):
            given = trace.first_values("argument", tree.key(function))
            if list(given) == tree.parameters(function):  # as under hydra or click, which read files for it
                defaults = ", ".join(f"{name}={source}" for name, source in given.items())
                plain = tree.in_place_of(function, f"def {function.name}({defaults}): pass")
                plain.body = function.body  # type: ignore[attr-defined]
                yield tree.key(function), tree.edit(body, {tree.key(function): [plain]})


def _results_of(statement: ast.stmt, trace: Trace) -> Body:
    """Assignments of what it has left behind. What cannot be made up is left out, and its users go next."""
    values = trace.first_values("store", tree.key(statement))
    lines = [
        f"return {source}" if text == "return" else f"{text} = {source}" for text, source in values.items()
    ]
    return tree.parse("\n".join(lines))
