"""Find the statements whose results nothing uses, and programs that use what nothing defines."""

import ast
import builtins
import symtable
from collections import Counter
from collections.abc import Collection, Iterator

from diagdist.reduce import tree
from diagdist.reduce.tree import Body

_RECORDS = ("dict", "Namespace", "SimpleNamespace")  # whose keywords become attributes or keys


def undefined(source: str) -> set[str]:
    """The names, and the attributes of `self`, that it reads and never sets. Raises SyntaxError."""
    compile(source, "a trial", "exec", dont_inherit=True)
    tables = [symtable.symtable(source, "a trial", "exec")]
    used, defined = set[str](), set(dir(builtins))
    for table in tables:
        tables += table.get_children()
        for symbol in table.get_symbols():
            if symbol.is_global() or table is tables[0]:
                is_set = symbol.is_assigned() or symbol.is_imported()
                (defined if is_set else used).add(symbol.get_name())
    found = list(ast.walk(ast.parse(source)))
    records = {node.name for node in found if isinstance(node, ast.ClassDef) and node.decorator_list}
    for node in found:
        if isinstance(node, ast.Call) and tree.chain(node.func) in records:  # a dataclass's fields
            used.update(f".{each.arg}" for each in node.keywords)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            defined.add(f".{node.attr}")
        elif isinstance(node, ast.Attribute) and tree.chain(node.value) == "self":
            used.add(f".{node.attr}")
        elif isinstance(node, ast.ClassDef):
            defined.update(f".{name}" for each in node.body for name in tree.bound(tree.own_nodes(each)))
    return used - defined


def without(body: Body, kept: Collection[int]) -> Body:
    """With all that is unused gone, and all that only that used. The statements with these keys stay."""
    while changes := dict(find(body, kept)):
        body = tree.edit(body, changes)
    return body


def find(body: Body, kept: Collection[int]) -> Iterator[tuple[int, Body]]:
    """Each one's key, and what is left of it."""
    reads, words = _reads(body), set[str]()  # attributes and strings
    for node in tree.nodes(body):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
            words.add(node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            words.add(node.value)
    text = tree.unparse([each for each in body if not isinstance(each, tree.IMPORTS)])
    parent_of, dead = tree.parents(body), set(_dead_stores(body))
    for statement in tree.walk(body):
        key, parent = tree.key(statement), parent_of.get(tree.key(statement))
        if key in kept:
            continue
        if isinstance(parent, ast.ClassDef):
            is_unused = _is_unused_method(statement, parent, words | reads.keys())
        elif isinstance(statement, tree.DEFINITIONS):
            is_unused = reads[statement.name] == _reads([statement])[statement.name]
        elif isinstance(statement, tree.IMPORTS):
            is_unused = _is_unused_import(statement, set(reads), text)
        else:
            is_unused = key in dead or _is_unread_attribute(statement, words) or _is_empty(statement)
        if is_unused:
            yield key, []
        elif (smaller := _without_unread_fields(statement, words)) is not None:
            yield key, [smaller]


def _reads(body: Body) -> Counter[str]:
    names = (node for node in tree.nodes(body) if isinstance(node, ast.Name))
    return Counter(node.id for node in names if not isinstance(node.ctx, ast.Store))


def _is_unused_method(statement: ast.stmt, owner: ast.ClassDef, words: set[str]) -> bool:
    """A library may call any method of its own class's subclass."""
    if not isinstance(statement, tree.FUNCTIONS) or owner.bases:
        return False
    return statement.name not in words and not statement.name.startswith("__")


def _is_unused_import(statement: ast.Import | ast.ImportFrom, names: set[str], text: str) -> bool:
    alias = statement.names[0]
    if isinstance(statement, ast.Import) and "." in alias.name and not alias.asname:
        return alias.name not in text
    return alias.name != "*" and not tree.bound([alias]) & names


def _is_unread_attribute(statement: ast.stmt, words: set[str]) -> bool:
    if not isinstance(statement, ast.Assign):
        return False
    return all(
        isinstance(target, ast.Attribute) and tree.chain(target.value) == "self" and target.attr not in words
        for target in statement.targets
    )


def _is_empty(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Assign):
        return [ast.unparse(each) for each in statement.targets] == [ast.unparse(statement.value)]
    if isinstance(statement, ast.Expr):
        return bool(tree.chain(statement.value)) or isinstance(statement.value, ast.Constant)
    inside = [each for block in tree.blocks(statement) for each in block]
    return bool(inside) and all(isinstance(each, ast.Pass) for each in inside)


def _without_unread_fields(statement: ast.stmt, words: set[str]) -> ast.stmt | None:
    """As of the dict that a ModuleDict is made from."""
    for outer in tree.own_nodes(statement):
        if not isinstance(outer, ast.Call):
            continue
        name = ast.unparse(outer.func).rpartition(".")[2]
        call = (
            outer.args[0] if name == "ModuleDict" and outer.args else outer if name in _RECORDS[1:] else None
        )
        if isinstance(call, ast.Call) and any(each.arg and each.arg not in words for each in call.keywords):
            new = ast.Call(
                call.func, call.args, [each for each in call.keywords if not each.arg or each.arg in words]
            )
            return tree.replaced(statement, lambda node, old=call, new=new: new if node is old else None)  # type: ignore[misc]
    return None


def _dead_stores(body: Body) -> Iterator[int]:
    """The assignments to variables that are not read afterwards."""
    for block in (body, *(each.body for each in tree.walk(body) if isinstance(each, tree.FUNCTIONS))):
        scope = list(tree.walk_scope(block))
        inner = [each for each in scope if isinstance(each, tree.DEFINITIONS)]
        shared = {name for each in inner for name in _free(each)}
        shared |= tree.loaded(tree.nodes(node for node in tree.nodes(block) if isinstance(node, ast.Lambda)))
        shared |= {
            name for each in scope if isinstance(each, (ast.Global, ast.Nonlocal)) for name in each.names
        }
        dead: list[int] = []
        _live_before(block, set(), shared, dead)
        yield from dead


def _free(definition: ast.stmt) -> set[str]:
    """The names that it may read from outside."""
    names = tree.loaded(ast.walk(definition))
    if isinstance(definition, ast.ClassDef):
        return tree.loaded(tree.own_nodes(definition)).union(*map(_free, definition.body))
    if isinstance(definition, tree.FUNCTIONS):
        scope = list(tree.walk_scope(definition.body))
        local = tree.bound(node for each in scope for node in tree.own_nodes(each)) | {
            *tree.parameters(definition)
        }
        local -= {
            name for each in scope if isinstance(each, (ast.Global, ast.Nonlocal)) for name in each.names
        }
        return (names - local) | tree.loaded(tree.own_nodes(definition))
    return names


def _live_before(block: Body, live: set[str], shared: set[str], dead: list[int]) -> set[str]:
    for statement in reversed(block):
        own = list(tree.own_nodes(statement))
        if isinstance(statement, (ast.Assign, ast.AugAssign, ast.AnnAssign)):
            stored = [node for node in own if isinstance(getattr(node, "ctx", None), ast.Store)]
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            names = tree.bound(tree.nodes(targets))
            is_plain = all(isinstance(node, (ast.Name, ast.Tuple, ast.List)) for node in stored)
            if is_plain and not names & (live | shared):
                dead.append(tree.key(statement))
            elif not isinstance(statement, ast.AugAssign):
                live = live - names
        elif not isinstance(statement, tree.DEFINITIONS):
            after = live | _read_in_next_turn(statement)
            live = live.union(*(_live_before(inner, after, shared, dead) for inner in tree.blocks(statement)))
        live = live | tree.loaded(own)
    return live


def _read_in_next_turn(statement: ast.stmt) -> set[str]:
    """What a statement reads only to assign it again does not count, as in `x = layer(x)`."""
    names: set[str] = set()
    for each in tree.walk_scope([statement]) if isinstance(statement, (*tree.LOOPS, ast.Try)) else ():
        names |= tree.loaded(tree.own_nodes(each)) - tree.bound(tree.own_nodes(each))
    return names
