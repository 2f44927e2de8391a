"""Apply fixes: to a child's variables, or as a folder that the user's shell can load."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from diagdist.report import shells
from diagdist.report.model import Fix

HOOKS = {"no-libuv": Path(__file__).with_name("no_libuv")}


def unset(names: Sequence[str]) -> Fix:
    return Fix(f"Unset {', '.join(names)}.", variables=dict.fromkeys(names))


def with_fix(variables: Mapping[str, str], fix: Fix) -> dict[str, str]:
    changed = {name: value for name, value in {**variables, **fix.variables}.items() if value is not None}
    return first_on_python_path(changed, HOOKS[fix.hook]) if fix.hook else changed


def first_on_python_path(variables: Mapping[str, str], folder: Path) -> dict[str, str]:
    entries = filter(None, (str(folder), variables.get("PYTHONPATH")))
    return {**variables, "PYTHONPATH": os.pathsep.join(entries)}


def folder_contents(fixes: Sequence[Fix], folder: Path) -> dict[str, str]:
    """The files of `folder`, by name: a script for each shell, and the hook if one is needed."""
    if not fixes:
        return {}
    files = {shell.script: shells.script(fixes, shell, str(folder.absolute())) for shell in shells.ALL}
    for fix in fixes:
        if fix.hook:
            files["sitecustomize.py"] = (HOOKS[fix.hook] / "sitecustomize.py").read_text(encoding="utf-8")
    return files
