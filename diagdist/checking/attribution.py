"""Trace results back to their root causes, so that each is reported once."""

import re
from collections.abc import Hashable
from dataclasses import replace

from diagdist.model.report import WORST_FIRST, Result
from diagdist.probes import CHECKS
from diagdist.probes.host.resources import has_too_few_files

Results = dict[str, Result]

# Running out of one resource shows as any of these.
_EXHAUSTION = (
    "fd-limit",
    "memory-limit",
    "process-limit",
    "resource-limit",
    "tempdir-unusable",
    "worker-killed",
)
# With less address space than this, torch can die in any way, and often without a word about memory.
_STARVED_BYTES = 2**30
_SILENT_DEATHS = ("torch-import-crash", "torch-import-error", "worker-crashed")


def attribute(results: Results, lookups_stall: bool = False) -> Results:
    """Give each problem its cause. `lookups_stall` says that host.hostname was slow to fail."""
    if lookups_stall:
        results = {i: _blame_lookups(result, results["host.hostname"]) for i, result in results.items()}
    results = {check_id: _blame_suspects(result, results) for check_id, result in results.items()}
    hostname, standalone = results.get("host.hostname"), results.get("launch.standalone")
    if hostname and standalone and (hostname.status, standalone.status) == ("fail", "pass"):
        summary = f"{hostname.summary}. torchrun works regardless, but jobs on several machines may not"
        results["host.hostname"] = replace(hostname, status="warn", summary=summary)
    parsed, ruled = results.get("host.launcher-variables"), results.get("host.variables")
    is_refused = parsed and ruled and (parsed.status, ruled.status) == ("fail", "warn")
    # torchrun's own refusal says more than that a variable gives it a flag.
    if ruled and is_refused and all(name.startswith("PET_") for name in ruled.variables):
        results["host.variables"] = replace(
            ruled, status="skip", summary="see host.launcher-variables", cause=None, fixes=()
        )
    return group(results)


def _blame_lookups(result: Result, hostname: Result) -> Result:
    """Gloo, the stores and the launcher all look up this machine's name, so they stall where it does."""
    if result.hung_after is None or result.cause or not _runs_after(result.id, hostname.id):
        return result
    summary = f"made no progress for {result.hung_after:.0f} s, while look-ups of this machine's name stall"
    return replace(result, summary=summary, cause=hostname.cause)


def _runs_after(check_id: str, earlier_id: str) -> bool:
    return any(other == earlier_id or _runs_after(other, earlier_id) for other in CHECKS[check_id].waits_for)


def _blame_suspects(result: Result, results: Results) -> Result:
    limits = results.get("host.limits")
    if result.cause in _EXHAUSTION and limits and limits.cause in _EXHAUSTION:
        return replace(result, cause=limits.cause)
    if result.cause in _SILENT_DEATHS and limits and _is_starved(limits):
        return replace(result, cause=limits.cause)
    if result.hung_after is not None and not result.cause and limits and has_too_few_files(limits):
        return replace(result, cause="fd-limit")
    connections = results.get("host.connections")
    is_about_sockets = result.cause in (None, "port-in-use", "loopback-down") and bool(result.evidence)
    if connections and connections.is_problem and result.is_problem and is_about_sockets:
        return replace(result, cause=connections.cause)
    if result.is_problem and not result.cause and result.hung_after is not None:
        suspects = (results[i] for i in CHECKS[result.id].suspects if i in results)
        return replace(result, cause=next((s.cause for s in suspects if s.status == "fail"), None))
    return result


def _is_starved(limits: Result) -> bool:
    return any(
        limits.limits.get(name, _STARVED_BYTES) < _STARVED_BYTES for name in ("RLIMIT_AS", "RLIMIT_DATA")
    )


def group(results: Results) -> Results:
    """Among the problems that share a cause, point `due_to` at one root."""
    groups: dict[Hashable, list[Result]] = {}
    for result in results.values():
        if result.is_problem:
            groups.setdefault(_signature(result), []).append(result)
    grouped = dict(results)
    for members in groups.values():
        # A finding about the host says more than the error of a job that it broke.
        root = min(members, key=lambda r: (r.family != "host", WORST_FIRST.index(r.status)))
        worst = min((member.status for member in members), key=WORST_FIRST.index)
        grouped |= {member.id: replace(member, due_to=root.id) for member in members}
        grouped[root.id] = replace(root, status=worst, due_to=None)
    return grouped


def _signature(result: Result) -> Hashable:
    if result.cause == "bad-variable":
        return frozenset(result.variables)
    return result.cause or re.sub(r"\d+", "", result.summary)  # ports, ranks and times differ


def relevant(results: Results, selected: set[str]) -> Results:
    """Keep a check that ran only as a prerequisite if it explains a selected one."""
    kept = set(selected)
    while more := {due_to for i in kept if (due_to := results[i].due_to)} - kept:
        kept |= more
    return {check_id: result for check_id, result in results.items() if check_id in kept}
