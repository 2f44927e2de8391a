"""Put the ranks' states into words. Nothing reads these words back."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PureWindowsPath  # which splits at either kind of slash

from diagdist.blame import exits
from diagdist.blame.sequences import Comparison
from diagdist.blame.waits import RENDEZVOUS
from diagdist.report import stacks
from diagdist.report.model import Collective, Frame, RankState
from diagdist.report.sanitize import one_line
from diagdist.report.wording import counted, name_processes

_GROUPS_IN_A_STORY = 4
_LAUNCHER_PREFIX = re.compile(r"^.{0,300}?(?=failed \(exitcode|Received \S+ death signal)")
_LAUNCHER_SUMMARY = re.compile(r":?\s*={20,}.*", re.DOTALL)
_SOURCE_PLACE = re.compile(r"\[(enforce fail at )?[^\s\]]{1,300}\.(cc|cpp|h):\d+\] ")


def describe_exit(code: int) -> str:
    if code < 0:
        return f"was killed by {exits.signal_name(code)}"
    return f"crashed with status 0x{code:X}" if code >= exits.WINDOWS_CRASH else f"exited with code {code}"


def describe_error(error: str) -> str:
    """An error on one line, without the launcher's and C++'s additions."""
    message = error.partition("\nException raised from")[0]
    message = _LAUNCHER_SUMMARY.sub("", message) or message
    return one_line(_SOURCE_PLACE.sub("", _LAUNCHER_PREFIX.sub("", message)), 500)


def describe_death(state: RankState) -> str:
    """How a process ended that raised no exception, as in `was killed by SIGKILL`."""
    if state.kind == "vanished":
        return "vanished: it was killed, or called os._exit"
    if state.exit_code:
        return describe_exit(state.exit_code)
    return f"crashed ({state.error})" if state.error else "crashed"


def describe_failure(state: RankState) -> str:
    if state.kind == "raised" or state.file:  # a log's own words say it best
        return describe_error(state.error)
    return f"{state.process} {describe_death(state)}"


def describe_call(call: Collective | None) -> str:
    if call and call.name:
        return "the rendezvous" if call.name == RENDEZVOUS else f"{call.name}()"
    return f"`{call.site.code}`" if call and call.site and call.site.code else "a collective"


def describe_site(frame: Frame) -> str:
    function = frame.function if frame.function.startswith("<") else f"{frame.function}()"
    return f"{function} at {PureWindowsPath(frame.file).name}:{frame.line}"


def with_stage(state: RankState) -> RankState:
    """The state with its label for a list of stacks, unless its source has given one."""
    return state if state.stage else replace(state, stage=_activity(state)[2])


def story(states: Sequence[RankState]) -> str:
    return "; ".join(clauses(states))


def clauses(states: Sequence[RankState]) -> list[str]:
    """Who waits where, and then what the others do."""
    groups: dict[tuple[str, str, str], list[RankState]] = {}
    for state in sorted(states, key=lambda state: (not state.collective, state.rank is None, state.rank)):
        groups.setdefault(_activity(state), []).append(state)
    parts = [
        f"{name_processes(members)} {singular if len(members) == 1 else plural}"
        for (singular, plural, _), members in groups.items()
    ]
    if len(parts) > _GROUPS_IN_A_STORY:  # the last ones are those that do not wait
        parts[_GROUPS_IN_A_STORY // 2 : -_GROUPS_IN_A_STORY // 2] = ["..."]
    return parts


def describe_comparison(comparison: Comparison) -> list[str]:
    """The sides of a difference in sequence number, operation, size or dtype."""
    sides: dict[str, list[RankState]] = {}
    late = comparison.culprits if comparison.kind == "late" else ()
    for state in (*comparison.compared, *late):
        sides.setdefault(_side(state, comparison), []).append(state)
    parts = [f"{name_processes(members)} {words}" for words, members in sides.items()]
    if len(parts) > _GROUPS_IN_A_STORY:
        parts[_GROUPS_IN_A_STORY - 1 : -1] = ["..."]
    call = comparison.compared[0].collective
    if comparison.kind in ("late", "behind") or not call:
        return parts
    place = f"collective {call.sequence}" if call.sequence else "one collective"
    if comparison.kind != "operation":
        place += f" ({call.name})"
    return [f"at {place}, {parts[0]}", *parts[1:]]


def _side(state: RankState, comparison: Comparison) -> str:
    call = state.collective or Collective()
    if state.kind == "idle":
        return f"had got only as far as collective {call.sequence}"
    size = f"passed {counted(call.elements or 0, 'element')}"
    return {
        "operation": f"called {call.name}",
        "barrier": f"{size}, as a barrier or a metric does" if call.elements == 1 else size,
        "size": size,
        "dtype": f"passed {call.dtype}",
    }.get(comparison.kind, f"waited in collective {call.sequence}")


def _activity(state: RankState) -> tuple[str, str, str]:
    """What a process does: said of one, said of several, and as a label."""
    call = describe_call(state.collective)
    if state.kind == "waiting":
        return f"waits in {call}", f"wait in {call}", f"waiting in {call}"
    if state.kind == "finished":
        return "has exited with code 0", "have exited with code 0", "exited with code 0"
    if state.kind == "raised":
        site = stacks.own_frame(state.frames)
        where = f" in {describe_site(site)}" if site else ""
        if state.cause == "peer-exited":
            ending = f"lost the connection to a peer{where}"
        else:
            ending = f"gave up waiting in {call}" if state.collective else f"failed{where}"
        return ending, ending, ending
    if state.has_failed:
        ending = describe_death(state)
        if state.collective:
            ending = f"gave up waiting in {call}, and {ending}"
        return ending, ending.replace("was killed", "were killed"), ending
    if state.kind == "running" and state.stage and not state.frames:
        return f"was still working ({state.stage})", f"were still working ({state.stage})", "working"
    if state.kind == "idle" and state.file:
        return "had not got there", "had not got there", "not in the collective"
    if not state.frames:
        return "does not answer", "do not answer", "not answering"
    frame = stacks.shown_frame(state.frames)
    place = f"in `{frame.code}`, in {describe_site(frame)}" if frame.code else f"in {describe_site(frame)}"
    if state.kind == "running":
        place = f"working {place}"
    return f"is {place}", f"are {place}", place
