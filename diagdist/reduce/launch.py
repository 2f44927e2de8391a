"""How the job's ranks were started: which code is the project's, and which settings the script must carry."""

import ast
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from diagdist.fixes.culprits import SETTINGS
from diagdist.model.report import UNKNOWN
from diagdist.reduce import tree
from diagdist.reduce.tree import Body

_TOOLS = ("torch", "diagdist", "diagdist_agent", "sitecustomize", "__main__")  # wherever they are installed
_OF_THE_LAUNCHER = re.compile(
    r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_\w+|(TORCHELASTIC|PET|DIAGDIST|PYTHON)\w*|HOME|TMPDIR|PATH"
    r"|OMP_NUM_THREADS|TORCH_NCCL_ASYNC_ERROR_HANDLING"
)
_OF_THE_MACHINE = re.compile(r"\w+_(IFNAME|DEVICES|DIR|HOME|PATH|VERSION)")


@dataclass(frozen=True, kw_only=True)
class Launch:
    """As agent/trial/observer.py has written it."""

    script: str = ""
    package: str = ""  # the script's, under `python -m`
    arguments: Sequence[str] = ()
    variables: Mapping[str, str] = field(default_factory=dict)
    folder: str = ""
    python: str = ""
    version: str = UNKNOWN
    torch: str | None = None
    prefixes: Sequence[str] = ()
    path: Sequence[str] = ()
    modules: Mapping[str, str] = field(default_factory=dict)  # each one's file
    is_spawned: bool = False

    @property
    def own_modules(self) -> dict[str, str]:
        return {
            name: file
            for name, file in self.modules.items()
            if name.partition(".")[0] not in _TOOLS and file != self.script and not self._is_installed(file)
        }

    @property
    def library_path(self) -> list[str]:
        """sys.path without the project."""
        above_torch = os.path.dirname(os.path.dirname(self.modules.get("torch", "")))
        return [
            each
            for each in self.path
            if os.path.isdir(each) and (self._is_installed(each) or each == above_torch)
        ]

    def _is_installed(self, path: str) -> bool:
        is_standard = any(re.match(rf"{re.escape(prefix)}/lib(64)?/python", path) for prefix in self.prefixes)
        return is_standard or bool(re.search(r"/(site|dist)-packages(/|$)", path))

    def written_into(self, body: Body) -> Body:
        """The program with its arguments and variables. On another machine, a variable may name anything."""
        arguments = [word for word in self.arguments if not re.match(r"--local[-_]rank=", word)]
        lines = [f"sys.argv = {[self.script, *arguments]!r}"]
        if len(arguments) < len(self.arguments):  # torch.distributed.launch gives each rank its own
            lines.append("sys.argv.append('--local_rank=' + os.environ['LOCAL_RANK'])")
        strings = [node.value for node in tree.nodes(body) if isinstance(node, ast.Constant)]
        for name, value in sorted(self.variables.items()):
            is_torchs = SETTINGS.fullmatch(name) and not _OF_THE_MACHINE.fullmatch(name)
            if (is_torchs or name in strings) and not _OF_THE_LAUNCHER.fullmatch(name):
                lines.append(f"os.environ[{name!r}] = {value!r}")
        reads = [name for node in tree.nodes(body) if (name := _variable_read_by(node))]

        def value_of(node: ast.AST) -> ast.AST | None:
            name = _variable_read_by(node)
            is_set_too = name and strings.count(name) > reads.count(name)
            if not name or is_set_too or _OF_THE_LAUNCHER.fullmatch(name):
                return None
            if name in self.variables:
                return ast.Constant(self.variables[name])
            return [*node.args, ast.Constant(None)][1] if isinstance(node, ast.Call) else None

        return [*tree.parse("\n".join(lines)), *tree.replaced_everywhere(body, value_of)]


def _variable_read_by(node: ast.AST) -> str:
    if (
        isinstance(node, ast.Call)
        and tree.chain(node.func) in ("os.environ.get", "os.getenv")
        and not node.keywords
    ):
        name = node.args[0] if node.args else None
    elif (
        isinstance(node, ast.Subscript)
        and tree.chain(node.value) == "os.environ"
        and isinstance(node.ctx, ast.Load)
    ):
        name = node.slice
    else:
        return ""
    return name.value if isinstance(name, ast.Constant) and isinstance(name.value, str) else ""
