"""Put the ranks' states, and the place where their calls diverge, into words. Nothing reads these words back."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PureWindowsPath  # which splits at either kind of slash

from diagdist.blame import exits, frameworks
from diagdist.blame.calls import Comparison
from diagdist.blame.timelines import group_name, site_of
from diagdist.blame.waits import RENDEZVOUS
from diagdist.model import stacks
from diagdist.model.history import NEW_GROUP, Call, Divergence, Histories, Side
from diagdist.model.report import Collective, Frame, Memory, Obstacle, RankState
from diagdist.report.sanitize import one_line
from diagdist.report.wording import counted, name_processes, name_ranks, size_of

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
    death = f"{state.process} {describe_death(state)}"
    return f"{death}. {_describe_memory(state.memory)}" if state.memory else death


def _describe_memory(memory: Memory) -> str:
    text = f"It last used {size_of(memory.used)}, of a shared limit of {size_of(memory.limit)}"
    if memory.oom_kills is None:
        return text
    return f"{text}, and the kernel has killed {'a' if memory.oom_kills else 'no'} process over that limit"


def describe_call(call: Collective | None) -> str:
    if call and call.name:
        return "the rendezvous" if call.name == RENDEZVOUS else f"{call.name}()"
    return f"`{call.site.code}`" if call and call.site and call.site.code else "a collective"


def describe_site(frame: Frame) -> str:
    function = frame.function if frame.function.startswith("<") else f"{frame.function}()"
    return f"{function} at {PureWindowsPath(frame.file).name}:{frame.line}"


def with_stage(state: RankState) -> RankState:
    """The state with its label for a list of stacks, unless its source has given one."""
    if state.stage:
        return state
    stage = _activity(state)[2]
    if state.stack_age:
        stage += f"; this stack is from {state.stack_age:.0f} s before that"
    return replace(state, stage=stage)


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
    if state.obstacle and state.obstacle.kind != "device":
        singular, plural, label = _held_up(state.obstacle)
        if state.frames:
            place = describe_site(stacks.shown_frame(state.frames))
            return f"{singular}, in {place}", f"{plural}, in {place}", label
        return singular, plural, label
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


def describe_obstacle(obstacle: Obstacle) -> str:
    return _held_up(obstacle)[2]


def _held_up(obstacle: Obstacle) -> tuple[str, str, str]:
    """As for `_activity`."""
    name = obstacle.name
    if obstacle.kind in ("stopped", "debugger"):
        how = f"stopped by a signal ({name})" if obstacle.kind == "stopped" else "stopped by a debugger"
        return f"is {how}", f"are {how}", how
    if obstacle.kind == "exit":
        why = f"for {name}" if name else "in a function that runs at exit"
        return f"cannot exit: it waits {why}", f"cannot exit: they wait {why}", f"at exit, waiting {why}"
    awaited = {
        "disk": f"a disk or a driver (the kernel is in {name})" if name else "a disk or a driver",
        "lock": f"the lock {name}" if name else "a file's lock",
        "build-lock": f"the build lock {name}" if name else "an extension's build lock",
        "store-key": f"the store's key `{name}`" if name else "a key of the store",
        "requests": "requests",
    }[obstacle.kind]
    if obstacle.holder is not None:
        awaited += f", which rank {obstacle.holder} holds"
    elif obstacle.holder_pid:
        awaited += f", which process {obstacle.holder_pid} holds"
    return f"waits for {awaited}", f"wait for {awaited}", f"waiting for {awaited}"


def describe_divergence(divergence: Divergence, histories: Histories) -> list[str]:
    """In short sentences."""
    said = _Words(divergence, histories).sentences()
    if divergence.noticed_at and divergence.usual.entry:
        later = counted(divergence.noticed_at - divergence.usual.entry.sequence, "call")
        said.append(f"from there on the ranks were out of step, and {later} later they could not go on")
    if divergence.is_likely:
        said.append(f"the fault is likely with {name_ranks(divergence.culprits)}")
    return said


class _Words:
    def __init__(self, divergence: Divergence, histories: Histories) -> None:
        self._divergence, self._histories = divergence, histories
        self._odd, self._usual = divergence.odd, divergence.usual

    def sentences(self) -> list[str]:
        odd, usual = self._odd, self._usual
        these, those = name_ranks(odd.ranks), name_ranks(usual.ranks)
        match self._divergence.kind:
            case "extra":
                return [
                    f"only {these} called {self._call(odd)}",
                    f"there, {those} called {self._call(usual)}",
                ]
            case "missing":
                skipped = f"{these} skipped {self._call(usual)}, which {those} called"
                return [skipped, f"{these} went on to {self._call(odd)}"]
            case "fewer-steps":
                return self._uneven(fewer=odd, more=usual)
            case "more-steps":
                return self._uneven(fewer=usual, more=odd)
            case "order":
                return [
                    f"{these} called {self._call(odd)} first",
                    f"{those} called {self._call(usual)} first",
                ]
            case "different" | "wrong-group":
                return [f"{these} called {self._call(odd)}", f"there, {those} called {self._call(usual)}"]
            case "shape" | "dtype":
                return [f"{these} passed {_tensor(odd)} and {those} {_tensor(usual)} to {self._call(odd)}"]
            case "root":
                return [f"{these} called {self._call(odd)}", f"{those} called it {_root_of(usual)}"]
            case "threads":
                said = [f"{these} called {self._call(odd)}", f"there, {those} called {self._call(usual)}"]
                return [*said, "on each of them two threads use that group, and either may come first"]
            case "group-skipped":
                return [self._skipped_group(), *(self._waits(side) for side in (odd, usual) if side.entry)]
            case "circle":
                return ["the ranks wait for each other", self._waits(odd), self._waits(usual)]
            case "unmatched":
                return self._unmatched()
            case "absent":
                return [f"{self._waits(usual)}, which {these} never issued"]
            case "stuck-device":
                stuck = f"on {these}, {self._call(odd)} never ended"
                return [stuck, "the other members of the group got past it"]
            case "stuck-link":
                return [f"{those} have all issued the same {self._call(usual)}", "it ends on none of them"]
            case "unseen":
                return [self._waits(usual), f"nothing shows whether {these} issued it"]

    def _call(self, side: Side) -> str:
        if side.entry is None:
            return "no collective"
        call, history = side.entry.call, self._histories[side.ranks[0]]
        opposite = self._usual.entry if side is self._odd else self._odd.entry
        words = [f"{call.name}()"]
        if call.peer is not None:
            words.append(f"{'to' if call.name == 'send' else 'from'} rank {call.peer}")
        if self._divergence.kind == "root":
            words.append(_root_of(side))
        if call.name == NEW_GROUP:
            words.append(f"for {name_ranks(history.groups[call.channel.group].ranks or ())}")
        elif group := group_name(call, history):
            words.append(f"on {group}")
        if call.is_backward:
            words.append("of a backward pass")
        elif call.is_buffer_sync:
            words.append("of DDP's buffers")
        if self._divergence.kind == "threads":
            words.append("from a thread" if call.is_from_thread else "from the main thread")
        site, maker = site_of(call, opposite.call if opposite else None), frameworks.maker_of(call.stack)
        if maker:
            words.append(f"through {frameworks.owner_of(maker[0])} {maker[1].function}()")
        if site and not (maker and site == maker[1]):
            words.append(f"in {describe_site(site)}")
        return " ".join(words)

    def _waits(self, side: Side) -> str:
        return f"{name_ranks(side.ranks)} {'waits' if len(side.ranks) == 1 else 'wait'} in {self._call(side)}"

    def _uneven(self, fewer: Side, more: Side) -> list[str]:
        assert more.entry
        steps = self._count(fewer, more.entry.call, more.entry.sequence)
        if steps is None:
            ran = "ran fewer steps"
        elif more.entry.call.is_backward:
            ran = f"ran {steps} backward {'pass' if steps == 1 else 'passes'}"
        else:
            ran = f"ran {counted(steps, 'step')}"
        return [
            f"{name_ranks(fewer.ranks)} {ran} and went on to {self._call(fewer)}",
            f"{name_ranks(more.ranks)} began one more, with {self._call(more)}",
        ]

    def _count(self, side: Side, call: Call, before: int) -> int | None:
        """How many steps made this call, if each made it once and the history has them all."""
        history = self._histories[side.ranks[0]]
        entries = history.collectives[call.channel].values()
        earlier = [
            entry.call for entry in entries if entry.sequence < before and entry.call.site == call.site
        ]
        # DDP begins with one bucket for all gradients, and may then split it.
        is_once_a_step = not call.is_backward or all(each.elements == call.elements for each in earlier)
        return len(earlier) if history.is_whole and is_once_a_step else None

    def _skipped_group(self) -> str:
        culprits = self._divergence.culprits
        usual_count = max((len(self._histories[rank].groups) for rank in self._usual.ranks), default=0)
        if not culprits or len(self._histories[culprits[0]].groups) > usual_count:
            return "the ranks did not make the same calls of new_group()"
        return f"{name_ranks(culprits)} skipped a new_group() that the others called"

    def _unmatched(self) -> list[str]:
        odd, usual = self._odd, self._usual
        if odd.entry and odd.entry.call.is_p2p:
            return ["each waits for another", self._waits(usual), self._waits(Side(odd.ranks[:1], odd.entry))]
        other_half = "send" if usual.entry and usual.entry.call.name == "recv" else "recv"
        never = f"{name_ranks(odd.ranks)} never made that {other_half}, and went on to {self._call(odd)}"
        return [self._waits(usual), never]


def _tensor(side: Side) -> str:
    assert side.entry
    call = side.entry.call
    shapes = [str(list(shape)) if shape else "scalar" for shape in (call.shapes or ())[:3]]
    return f"{call.dtype} {', '.join(shapes)}"


def _root_of(side: Side) -> str:
    assert side.entry
    call = side.entry.call
    return f"{'from' if call.name in ('broadcast', 'scatter') else 'to'} rank {call.root}"
