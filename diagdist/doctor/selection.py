"""Which checks the user asked for."""

import difflib
from collections.abc import Sequence
from fnmatch import fnmatchcase

from diagdist.errors import UsageError
from diagdist.probes import CHECKS
from diagdist.probes.check import Check


def select(only: Sequence[str], skip: Sequence[str], full: bool) -> tuple[list[Check], set[str]]:
    """The checks to run, and the ids that must not run even as prerequisites."""
    usual = {
        check.id for check in CHECKS.values() if check.tier == "default" or (full and check.tier == "full")
    }
    wanted = set() if only else usual
    for pattern in only:
        # A pattern reaches into a rarer tier only if it matches nothing in a more usual one.
        found = matching(pattern, "--only")
        wanted |= found & usual or {i for i in found if CHECKS[i].tier == "full"} or found
    excluded = {check_id for pattern in skip for check_id in matching(pattern, "--skip")}
    if not wanted - excluded:
        raise UsageError("--skip leaves no check to run")
    return [check for check in CHECKS.values() if check.id in wanted - excluded], excluded


def matching(patterns: str, option: str) -> set[str]:
    """Commas separate patterns, and a family's name stands for all of its checks."""
    found = set()
    for pattern in patterns.lower().replace(" ", "").split(","):
        ids = {i for i in CHECKS if fnmatchcase(i, pattern) or i.partition(".")[0] == pattern}
        if not ids:
            raise UsageError(f"{option} {pattern!r} matches no check; {suggestion(pattern)}")
        found |= ids
    return found


def suggestion(name: str) -> str:
    close = difflib.get_close_matches(name, CHECKS, n=1)
    return f"did you mean {close[0]}?" if close else "`diagdist doctor --list` shows them"
