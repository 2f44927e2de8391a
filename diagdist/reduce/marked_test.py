"""Turn one pytest test that has diagdist's marker into a command for torchrun."""

import ast
import copy
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from diagdist.model import stacks
from diagdist.reduce import tree
from diagdist.reduce.runs import Ending, Runner, Unfit
from diagdist.reduce.tree import Body

FILE_VARIABLE = "DIAGDIST_DRIVER"  # for which the plugin describes its one test (see testing/driver.py)
_MARK = re.compile(r"(pytest\.)?(fixture\b|mark\.)")


@dataclass(frozen=True)
class MarkedTest:
    command: list[str]  # that runs it without pytest
    report: str  # pytest's, of its failure

    def has_failed_like(self, ending: Ending) -> bool:
        sites = (stacks.own_frame(state.frames) for state in ending.states)
        places = (rf"{re.escape(Path(site.file).name)}\W+(line )?{site.line}\b" for site in sites if site)
        return any(re.search(place, self.report) for place in places)


def is_pytest(command: Sequence[str]) -> bool:
    return any(os.path.basename(word) in ("pytest", "py.test") for word in command)


def run(runner: Runner, command: Sequence[str], variables: Mapping[str, str], deadline: float) -> MarkedTest:
    """Once, under pytest. Raises Unfit."""
    answer = runner.sandbox.records / "test.json"
    flags = runner.sandbox.with_all_files(os.getcwd())
    output = runner.output_of(flags, command, {**variables, FILE_VARIABLE: str(answer)}, deadline)
    if not answer.exists():
        raise Unfit("pytest ran no test with diagdist's marker", output)
    test = json.loads(answer.read_bytes())
    if "problem" in test:
        raise Unfit(test["problem"])
    settings = command[
        : next(place for place, word in enumerate(command) if word != "env" and "=" not in word)
    ]
    with_path = ["sh", "-c", 'export PYTHONPATH="$PYTHONPATH:$0"; exec "$@"', os.pathsep.join(test["path"])]
    torchrun = [
        test["python"],
        "-m",
        "torch.distributed.run",
        "--standalone",
        f"--nproc-per-node={test['size']}",
    ]
    return MarkedTest([*settings, *with_path, *torchrun, runner.save(test["source"])], test["report"])


def without_pytest(body: Body) -> Body:
    """With plain functions for the tests and the fixtures."""

    def unwrapped(node: ast.AST) -> ast.AST | None:
        return node.value if isinstance(node, ast.Attribute) and node.attr == "__wrapped__" else None

    changes: dict[int, Body] = {}
    for statement in tree.walk(body):
        if isinstance(statement, tree.DEFINITIONS):
            plain = copy.copy(statement)
            plain.decorator_list = [
                each for each in plain.decorator_list if not _MARK.match(ast.unparse(each))
            ]
            changes[tree.key(statement)] = [plain]
    body = tree.edit(body, changes)
    return tree.replaced_everywhere(body, unwrapped)
