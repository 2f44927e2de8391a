"""The text of a scenario, with the helpers and imports of its module that it uses."""

import ast
import inspect
from collections.abc import Callable
from pathlib import Path


def definitions(function: Callable[..., object]) -> list[str]:
    text = Path(inspect.getfile(function)).read_text(encoding="utf-8")
    defined = {node.name: node for node in ast.parse(text).body if isinstance(node, ast.FunctionDef)}
    needed = {function.__name__}
    while more := {name for own in needed for name in _names(defined[own])} & defined.keys() - needed:
        needed |= more
    return [ast.get_source_segment(text, node) or "" for name, node in defined.items() if name in needed]


def imports(code: str, *functions: Callable[..., object]) -> list[str]:
    """The imports that `code` needs, out of those in the modules of `functions` and the launchers' own."""
    available = {
        f"import {name}"
        for name in ("faulthandler", "os", "resource", "socket", "subprocess", "sys", "tempfile", "threading")
    }
    for function in functions:
        for node in ast.parse(Path(inspect.getfile(function)).read_text(encoding="utf-8")).body:
            if isinstance(node, ast.Import):
                available |= {f"import {alias.name}" for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                available |= {f"from {node.module} import {alias.name}" for alias in node.names}
    tree = ast.parse(code)
    used = _names(tree) | {ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    needed = [line for line in available if line.split()[-1] in used]
    return sorted(needed, key=lambda line: (line.startswith("from"), line))


def _names(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
