"""Instrument a program, and read what it then says of itself (see agent/trial/tracer.py)."""

import ast
import copy
import re
from collections import defaultdict

from diagdist.reduce import tree
from diagdist.reduce.runs import Ending
from diagdist.reduce.tree import Body

_IMPORT = "import diagdist_agent.trial.tracer as __trace__"
_FILLING = ("append", "extend", "update", "add", "insert", "setdefault")
_COMPILED = re.compile(r"\b(jit|compile|script)\b")  # by a decorator, under which a call to the tracer fails
_RANGE = re.compile(r"randint\(-?\d+, -?\d+|\brandn?\(")

Values = dict[
    str, dict[int, list[str]]
]  # for each expression and rank, its sources. An unknown one is empty.


class Trace:
    def __init__(self, ending: Ending, body: Body) -> None:
        self.ran: set[int] = set()  # with the key's negative for an `if` whose test was false
        self.done: set[int] = set()
        compiled = [each for each in tree.walk(body) if _is_compiled(each)]
        unseen = (*tree.walk(compiled), *(each for each in body if isinstance(each, tree.IMPORTS)))
        self._known = set(map(tree.key, tree.walk(body))) - set(map(tree.key, unseen))
        self._values: dict[tuple[str, int], Values] = defaultdict(
            lambda: defaultdict(lambda: defaultdict(list))
        )
        for rank, kind, key, *value in ending.trace:
            if kind in ("ran", "done"):
                (self.ran if kind == "ran" else self.done).add(key)
            else:
                self._values[kind, key][value[0]][rank].append(value[1])
        self.turns: dict[int, int] = {}
        for key, turns in (pair for standing in ending.standings for pair in standing.turns):
            self.turns[key] = max(self.turns.get(key, 0), turns)

    def never_ran(self, statement: ast.stmt) -> bool:
        return tree.key(statement) in self._known and tree.key(statement) not in self.ran

    def has_varied(self, branch: ast.If) -> bool:
        return -tree.key(branch) in self.ran and not self.never_ran(branch.body[0])

    def constants(self, kind: str, key: int) -> dict[str, str]:
        """The expressions that had one value, or tensors of one shape, on every rank and at every look."""
        found = {}
        for text, by_rank in self._values[kind, key].items():
            sources = [source for each in by_rank.values() for source in each]
            if sources[0] and len({_RANGE.sub("", source) for source in sources}) == 1:
                found[text] = sources[0]
        return found

    def first_values(self, kind: str, key: int) -> dict[str, str]:
        """Each rank's first, as one expression."""
        found = self.constants(kind, key)
        for text, by_rank in self._values[kind, key].items():
            firsts = {rank: sources[0] for rank, sources in sorted(by_rank.items())}
            if text in found or not all(firsts.values()):
                continue
            if len({_RANGE.sub("", source) for source in firsts.values()}) == 1:
                found[text] = next(iter(firsts.values()))
            else:
                pairs = ", ".join(f"{rank}: {source}" for rank, source in firsts.items())
                found[text] = f"{{{pairs}}}[int(os.environ['RANK'])]"
        return found


def counting(body: Body, key: int | None) -> Body:
    """With a count of how often one statement runs."""
    counted = next((each for each in tree.walk(body) if tree.key(each) == key), None)
    if counted is None:
        return body
    return [*tree.parse(_IMPORT), *tree.edit(body, {tree.key(counted): [*_call(f"count({key})"), counted]})]


def tracing(body: Body) -> Body:
    count = next((place for place, each in enumerate(body) if not isinstance(each, tree.IMPORTS)), len(body))
    return [*tree.parse(_IMPORT), *body[:count], *_traced(body[count:])]


def _is_compiled(statement: ast.stmt) -> bool:
    return any(_COMPILED.search(ast.unparse(each)) for each in getattr(statement, "decorator_list", ()))


def _traced(block: Body) -> Body:
    result: Body = []
    for statement in block:
        key = tree.key(statement)
        new = statement if _is_compiled(statement) else tree.with_blocks(statement, _traced)
        if isinstance(new, ast.If):
            new.orelse = [*_call(f"before({-key})"), *new.orelse]
        elif isinstance(new, tree.LOOPS):
            new.body = [*_call(f"turn({key})"), *new.body]
        elif isinstance(new, tree.FUNCTIONS) and new.decorator_list and new is not statement:
            new.body = [*_call(f"after({key}, {list(tree.parameters(new))}, 'argument')"), *new.body]
        elif isinstance(new, ast.Return) and new.value:
            new = copy.copy(new)
            new.value = tree.expression(f"__trace__.returns({key}, ({ast.unparse(new.value)}))")  # type: ignore[arg-type]
        if isinstance(statement, ast.Expr) and ast.unparse(statement).startswith("exec("):
            after = _call(f"after_exec({key})")
        else:
            after = _call(f"after({key}, {stores(statement)})")
        result += [*_call(f"before({key}, {loads(statement)})"), new, *after]
    return result


def _call(text: str) -> Body:
    return tree.parse(f"__trace__.{text}")


def loads(statement: ast.stmt) -> list[str]:
    """What it looks up, other than to call it."""
    own = list(tree.own_nodes(statement))
    inner = {id(node.func) for node in own if isinstance(node, ast.Call)}
    inner |= {id(node.value) for node in own if isinstance(node, (ast.Attribute, ast.Subscript))}
    rebound = tree.bound(
        node for each in own if isinstance(each, ast.comprehension) for node in ast.walk(each.target)
    )
    found = (
        node for node in own if isinstance(getattr(node, "ctx", None), ast.Load) and id(node) not in inner
    )
    return list(
        dict.fromkeys(
            text for node in found if (text := tree.chain(node)) and not tree.loaded(ast.walk(node)) & rebound
        )
    )


def stores(statement: ast.stmt) -> list[str]:
    """What it, or a statement inside it, assigns to or fills."""
    found = []
    for each in () if isinstance(statement, tree.DEFINITIONS) else tree.walk_scope([statement]):
        own = list(tree.own_nodes(each))
        inner = {id(node) for node in tree.nodes(node for node in own if isinstance(node, ast.comprehension))}
        for node in own:
            if (
                isinstance(node, ast.Call)
                and isinstance(node.func, ast.Attribute)
                and node.func.attr in _FILLING
            ):
                found.append(tree.chain(node.func.value))
            elif isinstance(getattr(node, "ctx", None), ast.Store) and id(node) not in inner:
                found.append(tree.chain(node) or tree.chain(getattr(node, "value", node)))
    return list(dict.fromkeys(filter(None, found)))
