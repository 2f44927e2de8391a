"""Apply fixes: to a child's variables, or as a folder that the user's shell can load."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from diagdist import causes
from diagdist.errors import UsageError
from diagdist.model.report import Fix
from diagdist.report import shells

HOOKS = {"no-libuv": Path(__file__).with_name("no_libuv")}


def unset(names: Sequence[str]) -> Fix:
    return Fix(f"Unset {', '.join(names)}.", variables=dict.fromkeys(names))


def for_cause(cause: str) -> Fix:
    """The first fix of a cause that needs no change to the job's command."""
    settings = {
        name: [c.fix for c in entry.candidates if c.fix.is_setting]
        for name, entry in causes.catalogue().items()
    }
    if not settings.get(cause):
        problem = "has no fix that can be applied to a job" if cause in settings else "is not a known cause"
        raise UsageError(
            f"{cause} {problem}; these can be: {', '.join(name for name in settings if settings[name])}"
        )
    return settings[cause][0]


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
