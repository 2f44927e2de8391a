"""Write a program out as a script that starts its own ranks, in a temporary folder, and ends a hang."""

import ast
import importlib.metadata
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from diagdist.agent.record import REPRO_VARIABLE
from diagdist.reduce import tree
from diagdist.reduce.tree import Body
from diagdist.report.redaction import HIDDEN
from diagdist.report.sanitize import one_line

_OF_THE_LAUNCHER = ("faulthandler", "os", "subprocess", "sys", "tempfile")
_OF_MADE_UP_VALUES = ("argparse", "itertools", "numpy", "omegaconf", "pathlib", "torch")
_LAUNCHER = (
    'if "{variable}" not in os.environ:  # start the ranks, in a folder of their own\n'
    "    with tempfile.TemporaryDirectory() as folder:\n"
    '        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", '
    '"--local-addr=127.0.0.1", "--nproc-per-node={size}"]\n'
    "        sys.exit(subprocess.call([*torchrun, os.path.abspath(__file__)], cwd={cwd}, "
    'env={{**os.environ, "TMPDIR": folder, "{variable}": folder}}))\n'
)
_OWN_HOME = 'os.environ["HOME"] = os.getcwd()\n'
_WATCHDOG = "faulthandler.dump_traceback_later({seconds}, exit=True)  # ends a hang, with each rank's stack\n"
_ESCAPING = re.compile(r"^(?:/|~/|~$)(?=\w|\.|$)|(?<![^/])\.\.(?![^/])")


@dataclass(frozen=True)
class Script:
    text: str
    keys: Mapping[int, int]  # of each line's statement

    @property
    def lines(self) -> int:
        return sum(bool(line.strip()) for line in self.text.splitlines())


def render(body: Body, size: int, header: str = "", seconds: int = 3600, is_in_place: bool = False) -> Script:
    """`is_in_place` keeps the ranks in the present folder and home, for a run that still needs the project's files."""
    imports, rest = _imports_apart(body)
    launcher = _LAUNCHER.format(variable=REPRO_VARIABLE, size=size, cwd="None" if is_in_place else "folder")
    standard = sorted({*_OF_THE_LAUNCHER, *(name for name in imports if name in sys.stdlib_module_names)})
    others = [line if " " in line else f"import {line}" for line in imports if line not in standard]
    top = f"{header}import {', '.join(standard)}\n{launcher}{'' if is_in_place else _OWN_HOME}"
    top += "".join(f"{line}\n" for line in others) + _WATCHDOG.format(seconds=seconds) + "\n"
    code, keys = re.sub(r"\n\n(?= +(@|def |class |async ))", "\n", tree.unparse(rest)), {}
    for old, new in zip(tree.walk(rest), tree.walk(ast.parse(code).body), strict=True):
        first = min(each.lineno for each in (new, *getattr(new, "decorator_list", ())))
        for line in range(first, (new.end_lineno or first) + 1):
            keys[line + top.count("\n")] = tree.key(old)
    if "DistributedDataParallel" in f"{top}{code}":
        code += "\nos._exit(0)  # torch can abort at exit, while DDP holds its group"
    return Script(f"{top}{code}\n", keys)


def _imports_apart(body: Body) -> tuple[list[str], Body]:
    """The imports at its start, each once, and the other statements. A plain import is only its module's name."""
    count = next((place for place, each in enumerate(body) if not isinstance(each, tree.IMPORTS)), len(body))
    missing = tree.loaded(tree.nodes(body)) - tree.bound(tree.nodes(body))
    lines = [f"import {name}" for name in _OF_MADE_UP_VALUES if name in missing]
    taken: dict[str, list[str]] = {}  # from each module
    for statement in body[:count]:
        start, _, name = ast.unparse(statement).partition(" import ")
        if name in ("", "*"):
            lines.append(ast.unparse(statement))
        else:
            taken.setdefault(start, []).append(name)
    lines += (f"{start} import {', '.join(dict.fromkeys(names))}" for start, names in taken.items())
    plain = (line.removeprefix("import ") if re.fullmatch(r"import \S+", line) else line for line in lines)
    return list(dict.fromkeys(plain)), body[count:]


def with_imports_first(body: Body) -> Body:
    imports = {ast.unparse(each): each for each in body if isinstance(each, tree.IMPORTS)}
    return [*imports.values(), *(each for each in body if not isinstance(each, tree.IMPORTS))]


def with_own_paths(body: Body) -> Body:
    """Each path that would lead out of the script's folder leads into it."""

    def is_path(node: ast.AST) -> bool:
        return (
            isinstance(node, ast.Constant)
            and isinstance(node.value, str)
            and not node.value.startswith("/dev/")
        )

    # Anything else, such as the `/x` in f"{a}/x" or a + "/x", only continues a path.
    continuing: set[int] = set()
    for node in tree.nodes(body):
        if isinstance(node, ast.JoinedStr):
            continuing.update(map(id, node.values[1:]))
        elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
            continuing.add(id(node.right))

    def confined(node: ast.AST) -> ast.AST | None:
        if not (isinstance(node, ast.Constant) and is_path(node)) or node.value == "/":
            return None
        text = str(node.value)
        if id(node) not in continuing:
            text = re.sub(r"^/(home|Users)/[^/]+", "/home", text)
            return ast.Constant(_ESCAPING.sub(lambda found: "up" if found[0] == ".." else "./", text))
        return ast.Constant(re.sub(r"(?<=/)\.\.(?![^/])", "up", text))

    return tree.replaced_everywhere(body, confined)


def without_secrets(body: Body, hide: Callable[[str], str]) -> Body:
    """A string may be known for a secret only by the name before it, so each is looked at in its line."""
    changes = {}
    for statement in tree.walk(body):
        own = tree.with_blocks(statement, lambda _: []) if any(tree.blocks(statement)) else statement
        line = re.sub(r"\['(\w+)'\] = ", r".\1 = ", ast.unparse(own))  # as in os.environ['TOKEN'] = ...
        hidden = hide(line)

        def replacement(node: ast.AST, line: str = line, hidden: str = hidden) -> ast.AST | None:
            if not (isinstance(node, ast.Constant) and isinstance(node.value, (str, bytes))):
                return None
            text = node.value if isinstance(node.value, str) else node.value.decode(errors="replace")
            quoted = repr(text)[1:-1]
            if hide(text) != text:
                return ast.Constant(hide(text))
            return ast.Constant(HIDDEN) if quoted in line and quoted not in hidden else None

        changes[tree.key(statement)] = [tree.replaced(statement, replacement)]
    return tree.edit(body, changes)


def header(title: str, body: Body, path: Sequence[str]) -> str:
    """The first line is fixed text, since Python would obey an encoding that was named in it."""
    imported = {"torch"} | (
        (tree.loaded(tree.nodes(body)) - tree.bound(tree.nodes(body))) & {*_OF_MADE_UP_VALUES}
    )
    for node in tree.nodes(body):
        if isinstance(node, ast.Import):
            imported.update(alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            imported.add((node.module or "").partition(".")[0])
    pins: dict[str, str] = {}
    for package in importlib.metadata.distributions(path=list(path)):
        tops = {
            line.partition(",")[0].partition("/")[0].removesuffix(".py")
            for line in (package.read_text("RECORD") or "").splitlines()
        }
        if tops & imported:
            pins.setdefault(package.metadata["Name"], package.version.partition("+")[0])
    listed = ", ".join(f'"{name}=={version}"' for name, version in sorted(pins.items()))
    metadata = f"# /// script\n# dependencies = [{one_line(listed, 2000)}]\n# ///\n"
    return f"{metadata}# Reduced by diagdist. {one_line(title, 200)}\n"
