"""The ways to make one statement of a program smaller. Each gives programs to try, the smallest first."""

import ast
import copy
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from diagdist.reduce import tree
from diagdist.reduce.standalone import EXIT
from diagdist.reduce.trace import Trace
from diagdist.reduce.tree import Body

# Without these, a job would go on for long once its bug is gone, or take another backend on another machine.
_KEPT_KEYWORDS = re.compile(r"backend|accelerator|max_|limit_|num_train|.*epochs|.*steps")
_COUNT = re.compile(r"range\((?P<count>\d+)\)")
_SLICE = re.compile(r"itertools\.islice\((?P<all>.*), (?P<count>\d+)\)")


@dataclass(frozen=True)
class Context:
    body: Body
    trace: Trace
    needed: Collection[int]  # the statements that the ranks are in at the failure, and those around them
    is_hang: bool

    def with_(self, statement: ast.stmt, *new: ast.stmt) -> Body:
        return tree.edit(self.body, {tree.key(statement): list(new)})


Cut = Callable[[ast.stmt, Context], Iterator[Body]]


def delete(statement: ast.stmt, context: Context) -> Iterator[Body]:
    is_kept = isinstance(statement, (*tree.IMPORTS, ast.Pass)) or tree.key(statement) in context.needed
    if not is_kept and not (isinstance(statement, ast.Expr) and ast.unparse(statement) == EXIT):
        yield context.with_(statement)


def unwrap(statement: ast.stmt, context: Context) -> Iterator[Body]:
    """A block in the place of the statement around it. A test that has gone both ways may be the bug itself."""
    if isinstance(statement, ast.If) and (context.is_hang or not context.trace.has_varied(statement)):
        yield context.with_(statement, *statement.body)
        if statement.orelse:
            yield context.with_(statement, *statement.orelse)
    elif isinstance(statement, (ast.With, ast.Try)):
        yield context.with_(statement, *statement.body)
    elif isinstance(statement, ast.For):
        yield context.with_(statement, *statement.body)
        if isinstance(statement.target, ast.Name) and ast.unparse(statement.iter) == "range(1)":
            yield context.with_(statement, *tree.parse(f"{statement.target.id} = 0"), *statement.body)


def without_annotations(statement: ast.stmt) -> ast.stmt | None:
    if not isinstance(statement, tree.FUNCTIONS):
        return None
    new = tree.replaced(statement, lambda node: ast.arg(node.arg) if isinstance(node, ast.arg) else None)
    new.returns = None  # type: ignore[attr-defined]
    return new


def apart(statement: ast.stmt) -> Body | None:
    """`a, b = x, y` as two statements, of which one may go."""
    if not (isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Tuple)):
        return None
    targets, values = getattr(statement.targets[0], "elts", ()), statement.value.elts
    read = {tree.chain(node) for node in tree.nodes(values)}
    if len(targets) != len(values) or any(ast.unparse(each) in read for each in targets):
        return None
    pairs = zip(targets, values, strict=True)
    return tree.parse("\n".join(f"{ast.unparse(target)} = ({ast.unparse(value)})" for target, value in pairs))


def folded(statement: ast.stmt, trace: Trace) -> ast.stmt | None:
    """With the numbers and strings that it looks up written out, if they were always the same."""
    constants = {
        text: source
        for text, source in trace.constants("load", tree.key(statement)).items()
        if text != "__name__"
    }
    if not constants or isinstance(statement, ast.AugAssign):
        return None
    inner = {
        id(node.value)
        for node in tree.own_nodes(statement)
        if isinstance(node, (ast.Attribute, ast.Subscript))
    }

    tests = (node for node in tree.own_nodes(statement) if isinstance(node, ast.Compare))
    inner |= {id(node.left) for node in tests if isinstance(node.ops[0], (ast.Is, ast.IsNot))}

    def constant(node: ast.AST) -> ast.AST | None:
        is_read = isinstance(getattr(node, "ctx", None), ast.Load) and id(node) not in inner
        return (
            tree.expression(constants[tree.chain(node)])
            if is_read and tree.chain(node) in constants
            else None
        )

    return tree.replaced(statement, constant)


def made_up(statement: ast.stmt, context: Context) -> Iterator[Body]:
    """Its result in its place, such as random numbers in that of a layer's output."""
    if not context.is_hang:  # the way to an exception is part of its bug
        return
    if tree.key(statement) in context.needed or not isinstance(statement, (ast.Assign, ast.Return)):
        return
    values = context.trace.constants("store", tree.key(statement))
    if isinstance(statement, ast.Return):
        source = f"return {values['return']}" if "return" in values else ""
    else:
        target = statement.targets[0]
        parts = [
            values.get(ast.unparse(each))
            for each in (target.elts if isinstance(target, ast.Tuple) else [target])
        ]
        source = f"{ast.unparse(target)} = {', '.join(map(str, parts))}" if all(parts) else ""
    uses_others = tree.loaded(tree.own_nodes(statement)) - {"torch", "numpy", "range"}
    if source and uses_others and not uses_others <= tree.loaded(ast.walk(ast.parse(source))):
        yield context.with_(statement, tree.in_place_of(statement, source))


def simplify(statement: ast.stmt, context: Context) -> Iterator[Body]:
    """With one of its expressions smaller."""
    if isinstance(statement, ast.Assign) and tree.key(statement) in context.needed:
        yield context.with_(statement, tree.in_place_of(statement, ast.unparse(statement.value)))
    if isinstance(statement, tree.DEFINITIONS) and statement.decorator_list:
        plain = copy.copy(statement)
        plain.decorator_list = []
        yield context.with_(statement, plain)
    turns = context.trace.turns.get(tree.key(statement))
    if isinstance(statement, ast.For) and turns and not _COUNT.fullmatch(ast.unparse(statement.iter)):
        first = next((node.id for node in ast.walk(statement.target) if isinstance(node, ast.Name)), "_")
        yield context.with_(statement, _loop_like(statement, f"{first} in range({turns})"))
    for node in tree.own_nodes(statement):
        for smaller in _smaller(
            node, is_failing=tree.key(statement) in context.needed and not any(tree.blocks(statement))
        ):
            new = tree.replaced(statement, lambda each, old=node, new=smaller: new if each is old else None)  # type: ignore[misc]
            yield context.with_(statement, new)


def shorten_loop(statement: ast.stmt, context: Context) -> Iterator[Body]:
    """With fewer turns, which makes every later trial quicker."""
    if not isinstance(statement, ast.For):
        return
    target, source = ast.unparse(statement.target), ast.unparse(statement.iter)
    turns = context.trace.turns.get(tree.key(statement), 0)
    if bounded := _COUNT.fullmatch(source) or _SLICE.fullmatch(source):
        turns = int(bounded["count"])
    if sliced := _SLICE.fullmatch(source):
        source = sliced["all"]
    is_count = source.startswith("range(")
    for count in (count for count in (1, 2, 4, 8) if count < turns and (is_count or turns > 8)):
        shorter = f"range({count})" if is_count else f"itertools.islice({source}, {count})"
        yield context.with_(statement, _loop_like(statement, f"{target} in {shorter}"))


def _loop_like(loop: ast.For, head: str) -> ast.stmt:
    new = tree.in_place_of(loop, f"for {head}: pass")
    new.body = loop.body  # type: ignore[attr-defined]
    return new


def _smaller(node: ast.AST, is_failing: bool) -> Iterator[ast.AST]:
    if isinstance(node, ast.Call):
        droppable = [each for each in node.keywords if not _KEPT_KEYWORDS.match(each.arg or "")]
        if not is_failing:
            yield from (each for each in node.args[:1] if not isinstance(each, (ast.Constant, ast.Starred)))
            if node.args and re.search("loss|entropy|criterion", ast.unparse(node.func)):
                yield tree.expression(f"({ast.unparse(node.args[0])}).sum()")
            if isinstance(node.func, ast.Attribute) and not tree.chain(node.func):
                yield node.func.value
        if len(droppable) > 1:
            yield ast.Call(node.func, node.args, [each for each in node.keywords if each not in droppable])
        for keyword in droppable:
            yield ast.Call(node.func, node.args, [each for each in node.keywords if each is not keyword])
        if len(node.args) > 1 and ast.unparse(node.func).endswith("Sequential"):
            yield from (
                ast.Call(node.func, [each for each in node.args if each is not one], []) for one in node.args
            )
    elif isinstance(node, ast.BoolOp):
        yield from node.values
    elif isinstance(node, ast.IfExp):
        yield from (node.body, node.orelse)
    elif isinstance(node, ast.BinOp) and tree.loaded(ast.walk(node)):
        yield from (node.left, node.right)


def inline_call(statement: ast.stmt, context: Context) -> Iterator[Body]:
    """The body of a function in the place of its only call."""
    call = getattr(statement, "value", None)
    if not (isinstance(statement, (ast.Expr, ast.Assign, ast.Return)) and isinstance(call, ast.Call)):
        return
    name = ast.unparse(call.func).rpartition(".")[2]
    definitions = [
        each for each in tree.walk(context.body) if isinstance(each, tree.DEFINITIONS) and each.name == name
    ]
    uses = [n for n in tree.nodes(context.body) if name in (getattr(n, "id", None), getattr(n, "attr", None))]
    if len(definitions) != 1 or len(uses) != 1:
        return
    [function], given = definitions, list(call.args)
    removed, result = tree.key(function), ""
    if isinstance(function, ast.ClassDef):
        if function.bases or [getattr(each, "name", "") for each in function.body] != ["__init__"]:
            return
        function, result = function.body[0], "self"  # type: ignore[assignment]
        given.insert(0, tree.expression("argparse.Namespace()"))
    elif isinstance(call.func, ast.Attribute):
        given.insert(0, call.func.value)
    if not isinstance(function, ast.FunctionDef) or function.decorator_list:
        return
    inner, last = list(function.body), function.body[-1]
    if isinstance(last, ast.Return):
        inner, result = inner[:-1], ast.unparse(last.value) if last.value else ""
    if any(
        isinstance(node, (ast.Return, ast.Yield, ast.Starred))
        for each in tree.walk_scope(inner)
        for node in (each, *given)
    ):
        return
    if result:
        # It takes the key of the `return`, which may be the line that fails.
        ending = copy.copy(statement)
        ending.value = tree.expression(result)
        ending.lineno = tree.key(last) if isinstance(last, ast.Return) else tree.key(statement)
        inner.append(ending)
    rest = tree.edit(context.body, {removed: []})
    yield tree.edit(rest, {tree.key(statement): [*_arguments(function, given, call.keywords), *inner]})


def _arguments(function: ast.FunctionDef, given: list[ast.expr], keywords: list[ast.keyword]) -> Body:
    names = [each.arg for each in (*function.args.posonlyargs, *function.args.args)]
    values = dict(zip(names[::-1], function.args.defaults[::-1], strict=False))
    values.update(zip(names, given, strict=False))
    values.update({each.arg: each.value for each in keywords if each.arg})
    return tree.parse("\n".join(f"{name} = {ast.unparse(value)}" for name, value in values.items()))


def inline_variable(statement: ast.stmt, context: Context) -> Iterator[Body]:
    """Its value in the place of a variable that is set once, if that is only another name, or is read only once."""
    if not isinstance(statement, ast.Assign) or len(statement.targets) > 1:
        return
    target, value = tree.chain(statement.targets[0]), statement.value
    mentions = [
        node for node in tree.nodes(context.body) if hasattr(node, "ctx") and tree.chain(node) == target
    ]
    reads = [node for node in mentions if isinstance(node.ctx, ast.Load)]
    if isinstance(statement.targets[0], ast.Attribute) and target.count(".") == 1:
        plain = statement.targets[0].attr
        names = {id(node): ast.Name(plain, ast.Load() if node in reads else ast.Store()) for node in mentions}
        yield tree.replaced_everywhere(context.body, lambda node: names.get(id(node)))
    is_name = bool(tree.chain(value)) or isinstance(value, ast.Constant)
    is_short = len(reads) == 1 and len(ast.unparse(value)) < 60
    if (
        target
        and len(mentions) == len(reads) + 1
        and (is_name or is_short)
        and tree.key(statement) not in context.needed
    ):
        body = tree.replaced_everywhere(context.body, lambda node: value if node in reads else None)
        yield tree.edit(body, {tree.key(statement): []})


def drop_parameter(statement: ast.stmt, context: Context) -> Iterator[Body]:
    """A constructor's last parameter, if it is unused, with the argument that each call gives for it."""
    methods = statement.body if isinstance(statement, ast.ClassDef) else [statement]
    for function in (each for each in methods if isinstance(each, ast.FunctionDef)):
        is_method = function is not statement or tree.parameters(function)[:1] == ["self"]
        if function is not statement and function.name not in ("__init__", "forward"):
            continue
        name = statement.name if function.name == "__init__" else function.name  # type: ignore[attr-defined]
        used = tree.loaded(tree.nodes(function.body))
        for place, parameter in enumerate(function.args.args):
            if place >= is_method and parameter.arg not in used and function.name != "forward":
                yield _without_parameter(context.body, function, name, place, place - is_method)


def _without_parameter(body: Body, function: ast.FunctionDef, name: str, place: int, given_at: int) -> Body:
    new, dropped = copy.copy(function), function.args.args[place].arg
    new.args = copy.deepcopy(function.args)
    default_at = place - (len(new.args.args) - len(new.args.defaults))
    del new.args.args[place]
    if default_at >= 0:
        del new.args.defaults[default_at]

    def shorter(node: ast.AST) -> ast.AST | None:
        if not (isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] == name):
            return None
        keywords = [each for each in node.keywords if each.arg != dropped]
        return ast.Call(node.func, [*node.args[:given_at], *node.args[given_at + 1 :]], keywords)

    return tree.replaced_everywhere(tree.edit(body, {tree.key(function): [new]}), shorter)
