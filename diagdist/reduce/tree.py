"""A program as a list of statements, and changes that leave the old list as it was.

Each statement has a key, which it keeps through every change. It is kept in `lineno`, which copying preserves.
"""

import ast
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

Body = list[ast.stmt]
Changes = Mapping[int, Body]  # what takes each statement's place, by its key

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
DEFINITIONS = (*FUNCTIONS, ast.ClassDef)
LOOPS = (ast.For, ast.While)
IMPORTS = (ast.Import, ast.ImportFrom)
_BLOCKS, _CLAUSES = ("body", "orelse", "finalbody"), ("handlers", "cases")
_keys = itertools.count(1)


def key(statement: ast.stmt) -> int:
    return statement.lineno


def with_new_keys(body: Body) -> Body:
    for statement in walk(body):
        statement.lineno = next(_keys)
    return body


def parse(source: str) -> Body:
    return with_new_keys(ast.parse(source).body)


def in_place_of(old: ast.stmt, source: str) -> ast.stmt:
    [new] = parse(source)
    new.lineno = key(old)
    return new


def expression(source: str) -> ast.expr:
    return ast.parse(source, mode="eval").body


def unparse(body: Body) -> str:
    return ast.unparse(ast.Module(body, []))


def blocks(statement: ast.AST) -> Iterator[Body]:
    for name in _BLOCKS:
        yield getattr(statement, name, [])
    for name in _CLAUSES:
        yield from (clause.body for clause in getattr(statement, name, ()))


def walk(body: Iterable[ast.stmt]) -> Iterator[ast.stmt]:
    """Each statement, and then those inside it."""
    for statement in body:
        yield statement
        for block in blocks(statement):
            yield from walk(block)


def walk_scope(body: Iterable[ast.stmt]) -> Iterator[ast.stmt]:
    """Likewise, but not into functions and classes."""
    for statement in body:
        yield statement
        for block in () if isinstance(statement, DEFINITIONS) else blocks(statement):
            yield from walk_scope(block)


def parents(body: Body) -> dict[int, ast.stmt]:
    return {key(child): each for each in walk(body) for block in blocks(each) for child in block}


def ancestors(of: int, parent_of: Mapping[int, ast.stmt]) -> Iterator[ast.stmt]:
    while of in parent_of:
        yield parent_of[of]
        of = key(parent_of[of])


def own_nodes(statement: ast.stmt) -> Iterator[ast.AST]:
    """All that is in it, but for the statements in its blocks."""
    waiting: list[ast.AST] = [statement]
    while waiting:
        node = waiting.pop()
        yield node
        waiting += [child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.stmt)][::-1]


def nodes(body: Iterable[ast.AST]) -> Iterator[ast.AST]:
    return (node for statement in body for node in ast.walk(statement))


def loaded(found: Iterable[ast.AST]) -> set[str]:
    return {node.id for node in found if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store)}


def bound(found: Iterable[ast.AST]) -> set[str]:
    names = set()
    for node in found:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, (*DEFINITIONS, ast.ExceptHandler, ast.MatchAs)) and node.name:
            names.add(node.name)
    return names


def with_blocks(statement: ast.stmt, change: Callable[[Body], Body]) -> ast.stmt:
    """A copy in which each block has been changed. One that must not be empty gets a `pass`."""

    def changed(block: Body, is_needed: bool) -> Body:
        kept = [each for each in change(block) if not isinstance(each, ast.Pass)]
        return kept or (parse("pass") if is_needed else [])

    new = copy.copy(statement)
    for name in _CLAUSES:
        if hasattr(new, name):
            setattr(new, name, list(map(copy.copy, getattr(new, name))))
        for clause in getattr(new, name, ()):
            clause.body = changed(clause.body, is_needed=True)
    for name in _BLOCKS:
        if hasattr(new, name):
            is_needed = name == "body" or (name == "finalbody" and not getattr(new, "handlers", ()))
            setattr(new, name, changed(getattr(new, name), is_needed))
    return new


def edit(body: Body, changes: Changes) -> Body:
    def change(block: Body) -> Body:
        result: Body = []
        for statement in block:
            for each in changes.get(key(statement), [statement]):
                if each is not statement and key(each) != key(statement) and key(each) in changes:
                    result += change([each])
                else:
                    result.append(with_blocks(each, change) if any(blocks(each)) else each)
        return result

    return [each for each in change(body) if not isinstance(each, ast.Pass)]


def replaced(statement: ast.stmt, replacement: Callable[[ast.AST], ast.AST | None]) -> ast.stmt:
    """A copy in which its own expressions are replaced, the outermost first. None leaves one as it is."""

    def visit(value: object) -> object:
        if isinstance(value, list):
            return list(map(visit, value))
        if not isinstance(value, ast.AST) or (isinstance(value, ast.stmt) and value is not statement):
            return value
        if value is not statement and (new := replacement(value)):
            return new
        node = copy.copy(value)
        for name, item in ast.iter_fields(value):
            setattr(node, name, visit(item))
        return node

    return visit(statement)  # type: ignore[return-value]


def replaced_everywhere(body: Body, replacement: Callable[[ast.AST], ast.AST | None]) -> Body:
    def change(block: Body) -> Body:
        return [with_blocks(replaced(each, replacement), change) for each in block]

    return change(body)


def chain(node: ast.AST) -> str:
    """Its text, if it only looks a value up, as `a.b['c']` does."""
    inner = node
    while isinstance(inner, ast.Attribute) or (
        isinstance(inner, ast.Subscript) and isinstance(inner.slice, ast.Constant)
    ):
        inner = inner.value
    return ast.unparse(node) if isinstance(inner, ast.Name) else ""


def parameters(function: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> Sequence[str]:
    given = function.args
    return [
        each.arg
        for each in (*given.posonlyargs, *given.args, *given.kwonlyargs, given.vararg, given.kwarg)
        if each
    ]
