"""Imports point down the table in docs/architecture.md."""

import ast
import graphlib
import re

from harness import CHECKOUT

PACKAGE = CHECKOUT / "diagdist"


def layers():
    table = (CHECKOUT / "docs/architecture.md").read_text().partition("## Layout")[2].partition("\n## ")[0]
    rows = [re.findall(r"`(\w+)`", row.split("|")[1]) for row in table.splitlines() if row.startswith("| `")]
    return {name: number for number, names in enumerate(rows) for name in names}


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down():
    layer, upward = layers(), []
    for path in PACKAGE.rglob("*.py"):
        importer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        if importer.startswith("__"):
            continue
        for module in imported_modules(path):
            package, _, imported = module.partition(".")
            imported = imported.partition(".")[0]
            if (
                package == "diagdist"
                and imported not in ("", importer)
                and layer[imported] <= layer[importer]
            ):
                upward.append(f"{path.relative_to(CHECKOUT)} imports {module}")
    assert not upward


def test_no_package_keeps_logic_in_its_init():
    for path in PACKAGE.rglob("__init__.py"):
        defined = {getattr(node, "name", None) for node in ast.parse(path.read_text(encoding="utf-8")).body}
        assert defined <= {None, "add_nox_sessions"}, path  # which only defers the import of nox


def test_no_modules_import_each_other():
    names = {
        ".".join(path.relative_to(CHECKOUT).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")
    }
    graph = {}
    for name, path in names.items():
        imported = {each for module in imported_modules(path) for each in (module, module.rpartition(".")[0])}
        graph[name] = imported & names.keys()
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(names)


def test_only_blame_chooses_a_jobs_cause_or_culprits():
    """Sources say what each rank did. The doctor's checks, which are no job, judge for themselves."""
    choices = []
    for package in ("watch", "observe", "logs", "recorder", "testing", "matrix"):
        for path in (PACKAGE / package).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
                if not isinstance(node, ast.Call):
                    continue
                called = ast.unparse(node.func).rpartition(".")[2]
                given = {keyword.arg for keyword in node.keywords}
                is_choice = called in ("Diagnosis", "with_cause") or (
                    called == "Result" and "culprits" in given
                )
                if is_choice or (called == "Result" and "cause" in given and package != "matrix"):
                    choices.append(f"{path.relative_to(CHECKOUT)}:{node.lineno}")
    assert not choices
