"""Put a project's script and the modules that it has imported into one namespace.

A module's code goes where it was first imported. Its names stay, unless another module has the same ones.
"""

import ast
import builtins
import importlib.util
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from diagdist.model.report import Frame
from diagdist.reduce import tree
from diagdist.reduce.runs import Unfit
from diagdist.reduce.tree import Body

MAIN = "__main__"
MAX_LINES = 100_000
RESERVED = (
    "faulthandler",
    "os",
    "subprocess",
    "sys",
    "tempfile",
    "argparse",
    "itertools",
    "numpy",
    "pathlib",
)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)

Symbol = tuple[str, str]  # a module and one of its names. With no name, it is the module itself.


@dataclass
class _Module:
    name: str
    file: str
    package: str
    body: Body
    own: set[str] = field(default_factory=set)  # the names that it binds at its top
    outside: dict[str, str] = field(default_factory=dict)  # those that only import a library, and what
    aliases: dict[str, Symbol] = field(default_factory=dict)  # those that import from the project
    stars: list[str] = field(default_factory=list)


class Project:
    def __init__(self, files: Mapping[str, str], package: str) -> None:
        """`files` has each module's file, and the script's under MAIN. `package` is the script's."""
        self._lines: dict[tuple[str, int], int] = {}
        self._modules = {name: self._read(name, file, package) for name, file in files.items()}
        self._names: dict[Symbol, str] = {}
        self._as_objects: set[str] = set()  # the modules that are used other than for one of their names
        self._shadowed: set[Symbol] = set()
        for module in self._modules.values():
            self._find_names(module)
        used = {
            ast.unparse(node)
            for each in self._modules.values()
            for node in tree.nodes(each.body)
            if isinstance(node, (ast.Name, ast.Attribute))
        }
        if any(name.endswith(("import_module", "__import__")) for name in used):
            self._as_objects.update(self._modules.keys() - {MAIN})

    @property
    def lines(self) -> int:
        return len(self._lines)

    def locate(self, frame: Frame) -> int | None:
        return self._lines.get((os.path.realpath(frame.file), frame.line))

    def gathered(self) -> Body:
        """The first try shows which names need another, and which modules an object."""
        self._choose_names()
        self._inlined(MAIN, set())
        self._choose_names()
        return self._inlined(MAIN, set())

    def _read(self, name: str, file: str, package: str) -> _Module:
        if not file.endswith(".py") and name != MAIN:
            raise Unfit(f"its module {name} is not written in Python")
        try:
            body = ast.parse(Path(file).read_bytes() if os.path.exists(file) else b"").body
        except (SyntaxError, ValueError, OSError, RecursionError) as error:
            raise Unfit(f"{file} cannot be read by diagdist's Python: {error}") from None
        spans = [(_first_line(each), each.end_lineno or 0) for each in tree.walk(body)]
        real = os.path.realpath(file)
        for (first, last), statement in zip(spans, tree.walk(tree.with_new_keys(body)), strict=True):
            self._lines.update({(real, line): tree.key(statement) for line in range(first, last + 1)})
        if self.lines > MAX_LINES:
            raise Unfit(f"it imports more than the limit of {MAX_LINES} lines of its own")
        if name != MAIN:
            package = name if file.endswith("__init__.py") else name.rpartition(".")[0]
        return _Module(name, file, package, body)

    def source_of(self, statement: ast.ImportFrom, module: _Module) -> str:
        try:
            return importlib.util.resolve_name(
                "." * statement.level + (statement.module or ""), module.package
            )
        except ImportError:
            return ""

    def is_projects(self, name: str) -> bool:
        return name.partition(".")[0] in self._modules

    def _find_names(self, module: _Module) -> None:
        at_top = set(map(tree.key, tree.walk_scope(module.body)))
        for statement in tree.walk(module.body):
            if isinstance(statement, ast.Global):
                module.own.update(statement.names)
            elif isinstance(statement, tree.IMPORTS):
                for alias in statement.names:
                    self._note_import(module, statement, alias, tree.key(statement) in at_top)
            elif tree.key(statement) in at_top:
                module.own |= _bound_by(statement)

    def _note_import(self, module: _Module, statement: ast.stmt, alias: ast.alias, is_at_top: bool) -> None:
        [name] = tree.bound([alias])
        if isinstance(statement, ast.ImportFrom):
            symbol = self.source_of(statement, module), alias.name
        else:
            symbol = alias.name if alias.asname else name, ""
        if not self.is_projects(symbol[0]):
            if is_at_top and name != "*":
                module.outside[name] = ".".join(filter(None, symbol))
        elif name == "*":
            module.stars.append(symbol[0])
        else:
            module.aliases[name] = symbol

    def resolve(self, symbol: Symbol, seen: tuple[Symbol, ...] = ()) -> Symbol | None:
        """Where the name is bound, or None if the project does not bind it."""
        owner, name = symbol
        module = self._modules.get(owner)
        if module is None or not name:
            return symbol if module else None
        if name in module.own or name in module.outside:
            return symbol
        sources = (
            [module.aliases[name]] if name in module.aliases else [(star, name) for star in module.stars]
        )
        for source in sources if symbol not in seen else ():
            if found := self.resolve(source, (*seen, symbol)):
                return found
        return (f"{owner}.{name}", "") if f"{owner}.{name}" in self._modules else None

    def _choose_names(self) -> None:
        taken: dict[str, object] = {name: name for name in RESERVED}
        everywhere = {name for each in self._modules.values() for name in tree.bound(tree.nodes(each.body))}
        built_in = {
            name
            for each in self._modules.values()
            for name in tree.loaded(tree.nodes(each.body))
            if hasattr(builtins, name) and not self.resolve((each.name, name))
        }
        for module in sorted(self._modules.values(), key=lambda each: each.name != MAIN):
            prefix = module.name.strip("_").rpartition(".")[2]
            for name in sorted(
                {*module.own, *module.outside, *([""] if module.name in self._as_objects else [])}
            ):
                symbol = module.name, name
                meaning = symbol if name in module.own or not name else module.outside[name]
                final, is_hidden = (
                    name or f"{prefix}_module",
                    symbol in self._shadowed or name in built_in,
                )
                while taken.get(final, meaning) != meaning or (is_hidden and final in everywhere):
                    final = f"{prefix}_{final}"
                taken[final], self._names[symbol] = meaning, final

    def _inlined(self, name: str, done: set[str]) -> Body:
        if name in done or name not in self._modules:
            return []
        done.add(name)
        module = self._modules[name]
        body = self._inlined(name.rpartition(".")[0], done)
        for statement in module.body:
            # Imports in functions may be there to break a circle, so those modules come as late as they can.
            is_late = name == MAIN and not isinstance(statement, (*tree.IMPORTS, *tree.DEFINITIONS))
            for imported in self._imports(module, statement):
                body += self._inlined(imported, done)
            if is_late and _starts_the_work(statement, module.body):
                for other in self._modules:
                    body += self._inlined(other, done)
            body += _Renamer(self, module).statements([statement])
        return body + (self._as_object(module) if name != MAIN else [])

    def _imports(self, module: _Module, statement: ast.stmt) -> Iterator[str]:
        for each in tree.walk_scope([statement]):
            if isinstance(each, ast.Import):
                yield from (alias.name for alias in each.names)
            elif isinstance(each, ast.ImportFrom):
                source = self.source_of(each, module)
                yield from (source, *(f"{source}.{alias.name}" for alias in each.names))

    def _as_object(self, module: _Module) -> Body:
        """For code that passes a module around, or imports it by a name that it has put together."""
        if module.name not in self._as_objects:
            return []
        names = {}
        for name in sorted({*module.own, *module.aliases}):
            symbol = self.resolve((module.name, name))
            if symbol and symbol[1]:
                names[name] = self._names[symbol]
        final = self._names.get((module.name, ""), "_")
        values = f"{{name: globals()[final] for name, final in {names}.items() if final in globals()}}"
        return tree.parse(
            f"{final} = sys.modules[{module.name!r}] = argparse.Namespace(__path__=[], **{values})"
        )

    def name_of(self, symbol: Symbol, is_shadowed: Callable[[str], bool]) -> str:
        if not symbol[1]:
            self._as_objects.add(symbol[0])
        final = self._names.get(symbol, "")
        if is_shadowed(final):
            self._shadowed.add(symbol)
        return final


class _Renamer:
    """Rewrites one module's statements for the shared namespace."""

    def __init__(self, project: Project, module: _Module) -> None:
        self._project, self._module = project, module
        self._scopes: list[tuple[set[str], bool]] = []  # the local names, and whether they are a class's
        futures = (
            each for each in module.body if isinstance(each, ast.ImportFrom) and each.module == "__future__"
        )
        self._has_lazy_annotations = any(futures)

    def statements(self, block: Body) -> Body:
        return [new for statement in block for new in self._statement(statement)]

    def _statement(self, statement: ast.stmt) -> Body:
        if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant):
            return []
        if isinstance(statement, tree.IMPORTS):
            return [new for alias in statement.names for new in self._import(statement, alias)]
        if isinstance(statement, ast.Global):
            return [tree.in_place_of(statement, f"global {', '.join(map(self._final, statement.names))}")]
        new = tree.replaced(statement, self._expression)
        if not isinstance(new, tree.DEFINITIONS):
            for handler in getattr(new, "handlers", ()):
                handler.name = handler.name and self._final(handler.name)
            return [tree.with_blocks(new, self.statements)]
        new.name = self._final(new.name)
        inside = list(tree.walk_scope(new.body))
        names = {name for each in inside for name in _bound_by(each) if not self._is_alias(each, name)}
        names -= {name for each in inside if isinstance(each, ast.Global) for name in each.names}
        is_class = isinstance(new, ast.ClassDef)
        self._scopes.append(
            (names if isinstance(new, ast.ClassDef) else {*names, *tree.parameters(new)}, is_class)
        )
        # An assignment to `module.name` becomes one to a global.
        targets = (
            node for each in inside for node in tree.own_nodes(each) if isinstance(node, ast.Attribute)
        )
        symbols = (self._symbol(node) for node in targets if isinstance(node.ctx, ast.Store))
        declared = tree.parse("\n".join({f"global {self._name_of(each)}" for each in symbols if each}))
        result = tree.with_blocks(new, lambda block: [*declared, *self.statements(block)] if block else [])
        self._scopes.pop()
        return [result]

    def _is_alias(self, statement: ast.stmt, name: str) -> bool:
        return isinstance(statement, tree.IMPORTS) and name in self._module.aliases

    def _import(self, statement: ast.Import | ast.ImportFrom, alias: ast.alias) -> Body:
        """One statement for each name, so that each can be cut by itself."""
        [name], module = tree.bound([alias]), self._module
        source = self._project.source_of(statement, module) if isinstance(statement, ast.ImportFrom) else ""
        if source == "__future__":
            return []
        if self._project.is_projects(source or alias.name):
            symbol = self._project.resolve(module.aliases[name]) if name in module.aliases else None
            if symbol and (name in module.own or self._is_local(name)):  # it is also assigned to
                return tree.parse(f"{self._final(name)} = {self._name_of(symbol)}")
            return []
        final = self._final(name) if name != "*" else name
        if not source and "." in alias.name and not alias.asname and final != name:
            return tree.parse(f"{final} = __import__({alias.name!r})")
        rest = "" if final == name and not alias.asname else f" as {final}"
        return tree.parse(
            f"from {source} import {alias.name}{rest}" if source else f"import {alias.name}{rest}"
        )

    def _is_local(self, name: str) -> bool:
        """A function does not see the names of the class around it."""
        return any(
            name in names and (not is_class or number == len(self._scopes))
            for number, (names, is_class) in enumerate(self._scopes, 1)
        )

    def _name_of(self, symbol: Symbol) -> str:
        return self._project.name_of(symbol, self._is_local) or "_"

    def _final(self, name: str) -> str:
        symbol = None if self._is_local(name) else self._project.resolve((self._module.name, name))
        return self._name_of(symbol) if symbol else name

    def _symbol(self, node: ast.AST) -> Symbol | None:
        if isinstance(node, ast.Name):
            return None if self._is_local(node.id) else self._project.resolve((self._module.name, node.id))
        if isinstance(node, ast.Attribute) and (owner := self._symbol(node.value)) and not owner[1]:
            return self._project.resolve((owner[0], node.attr))
        return None

    def _expression(self, node: ast.AST) -> ast.AST | None:
        if self._has_lazy_annotations and id(node) in self._annotations:
            return ast.Constant(ast.unparse(node))
        if isinstance(node, ast.Name) and node.id in ("__name__", "__file__", "__package__", "__path__"):
            module = self._module
            values = {"__name__": module.name, "__file__": module.file, "__package__": module.package}
            is_kept = (module.name, node.id) == (MAIN, "__name__") or isinstance(node.ctx, ast.Store)
            return node if is_kept else tree.expression(repr(values.get(node.id, [])))
        if isinstance(node, (ast.Name, ast.Attribute)) and (symbol := self._symbol(node)):
            return ast.Name(self._name_of(symbol), node.ctx)
        if isinstance(node, (ast.Lambda, *_COMPREHENSIONS)):
            return self._in_own_scope(node)
        return None

    @cached_property
    def _annotations(self) -> set[int]:
        found = tree.nodes(self._module.body)
        return {id(getattr(node, name, None)) for node in found for name in ("annotation", "returns")}

    def _in_own_scope(self, node: ast.expr) -> ast.AST:
        if isinstance(node, ast.Lambda):
            names = set(tree.parameters(node))
        else:
            names = tree.bound(tree.nodes(each.target for each in getattr(node, "generators", ())))
        self._scopes.append((names, False))
        holder = tree.replaced(
            ast.Expr(node), lambda inner: None if inner is node else self._expression(inner)
        )
        self._scopes.pop()
        return holder.value  # type: ignore[attr-defined, no-any-return]


def _bound_by(statement: ast.stmt) -> set[str]:
    """In the scope that it stands in."""
    own = list(tree.own_nodes(statement))
    inner = {
        id(node) for node in tree.nodes(each.target for each in own if isinstance(each, ast.comprehension))
    }
    return tree.bound(node for node in own if id(node) not in inner)


def _starts_the_work(statement: ast.stmt, body: Body) -> bool:
    """Whether it is the script's first that is not an import, a definition or a setting."""
    later = body[body.index(statement) :]
    has_call = any(isinstance(node, ast.Call) for node in ast.walk(statement))
    return has_call and not any(isinstance(each, tree.IMPORTS) for each in later)


def _first_line(statement: ast.stmt) -> int:
    return min(each.lineno for each in (statement, *getattr(statement, "decorator_list", ())))
