"""Turn the facts of a dump into calls, in the same terms for gloo, NCCL and nccl2."""

import json
import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from diagdist.model.history import Call, Channel, Entry, Group
from diagdist.model.report import Frame
from diagdist.model.stacks import Stack

_DTYPES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
}
_SPELLINGS = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "alltoall": "all_to_all",
    "all_reduce_barrier": "barrier",
    "ALLGATHER_coalesced": "all_gather",  # these two close the batch that makes up an uneven call
    "REDUCE_SCATTER_coalesced": "reduce_scatter",
    "isend": "send",
    "irecv": "recv",
}
_VARIANT = re.compile(r"^_|_(base|oop|into_tensor|tensor|single)$")
_PEER = re.compile(r"\d+(?:->|<-)(\d{1,7})")
_BACKWARD_FUNCTIONS = ("backward", "_engine_run_backward")


class Reader:
    """Shares equal calls, stacks and lists of ranks between the dumps of one job."""

    def __init__(self) -> None:
        self._stacks: dict[Hashable, Stack] = {}
        self._calls: dict[Hashable, Call] = {}
        self._ranks: dict[str, tuple[int, ...]] = {}

    def groups(self, facts: Mapping[str, Any]) -> dict[str, Group]:
        found = {}
        for name, (description, listed) in facts["groups"].items():
            if listed and listed not in self._ranks:
                self._ranks[listed] = tuple(json.loads(listed))
            found[name] = Group("" if description == "undefined" else description, self._ranks.get(listed))
        return found

    def entries(self, facts: Mapping[str, Any], groups: Mapping[str, Group]) -> list[Entry]:
        stacks = [self.stack(frames) for frames in facts["stacks"]]
        calls = [self._call(described, stacks, groups) for described in facts["calls"]]
        made = list(map(calls.__getitem__, facts["numbers"]))
        finished, times = [True] * len(made), {place: time for place, time in facts["times"] if time}
        # gloo never sets a state. NCCL also retires a call that has timed out.
        for place in (
            *facts["unretired"],
            *(p for p in facts["incomplete"] if made[p].channel.backend == "nccl"),
        ):
            finished[place] = False
        rows = zip(
            made,
            facts["sequences"],
            finished,
            map(times.get, range(len(made))),
            strict=True,
        )
        entries = list(map(Entry._make, rows))
        # The parts of a batch are never updated, so all is plain up to the first entry that has not finished.
        is_batched = any(call.name == "coalesced" for call in calls)
        start = 0 if is_batched else [*finished, False].index(False)
        entries[start:] = _with_overtaken_finished(_without_batching(entries[start:]))
        return entries

    def stack(self, frames: Sequence[Sequence[Any]]) -> Stack:
        key = tuple(map(tuple, frames))
        if key not in self._stacks:
            self._stacks[key] = tuple(Frame(*frame) for frame in frames)
        return self._stacks[key]

    def _call(self, described: Sequence[Any], stacks: Sequence[Stack], groups: Mapping[str, Group]) -> Call:
        title, group, dtype, thread, inputs, outputs, stack_number = described
        backend, _, operation = title.rpartition(":")
        name, stack = common_name(operation.partition(" ")[0]), stacks[stack_number]
        peer = None
        if in_group := _PEER.search(operation):
            members = groups[group].ranks
            peer = members[int(in_group[1])] if members and int(in_group[1]) < len(members) else None
        # NCCL lets the ranks of an all_gather contribute different sizes, which then all of them expect.
        is_uneven = name == "all_gather" and len({tuple(shape) for shape in outputs}) > 1
        shapes = None if is_uneven else tuple(map(tuple, inputs or outputs)) or None
        is_backward = thread.startswith("pt_autograd") or any(
            f.function in _BACKWARD_FUNCTIONS for f in stack
        )
        key = name, group, backend, shapes, dtype, peer, id(stack), is_backward
        if key not in self._calls:
            self._calls[key] = Call(
                name=name,
                channel=Channel(group, "nccl" if backend.startswith(("nccl", "xccl")) else backend),
                shapes=shapes,
                dtype=_DTYPES.get(dtype, dtype.lower()),
                peer=peer,
                stack=stack,
                is_backward=is_backward,
            )
        return self._calls[key]


def common_name(name: str) -> str:
    """One name for a collective's variants, which torch spells in many ways."""
    name = _VARIANT.sub("", name)
    return _SPELLINGS.get(name, name)


def _without_batching(entries: list[Entry]) -> list[Entry]:
    """NCCL never updates the parts of a batch. Only the entry that closes it says whether it has ended."""
    kept: list[Entry] = []
    for entry in entries:
        is_batch = entry.call.name == "coalesced"
        parts = []
        # A collective takes a number of its own, so any call before it with that number is its part.
        while kept and (is_batch or _is_nccl_collective(entry)) and _is_part(kept[-1], entry):
            parts.append(kept.pop())
        if not is_batch:
            kept.append(entry)
        elif parts and parts[0].call.is_p2p:
            kept += [part._replace(is_finished=entry.is_finished) for part in reversed(parts)]
        elif parts or not (kept and kept[-1].call.is_p2p and kept[-1].sequence == entry.sequence):
            kept.append(entry)
    return kept


def _is_nccl_collective(entry: Entry) -> bool:
    return entry.call.is_collective and entry.call.channel.backend == "nccl"


def _with_overtaken_finished(entries: list[Entry]) -> list[Entry]:
    """A GPU takes a group's collectives in order. One that a later one has overtaken was captured in a graph."""
    has_later_ended: set[Channel] = set()
    found = []
    for entry in reversed(entries):
        if _is_nccl_collective(entry):
            if entry.is_finished:
                has_later_ended.add(entry.call.channel)
            elif entry.call.channel in has_later_ended:
                entry = entry._replace(is_finished=True)
        found.append(entry)
    return found[::-1]


def _is_part(part: Entry, batch: Entry) -> bool:
    is_alike = part.call.channel == batch.call.channel and part.sequence == batch.sequence
    return is_alike and not part.is_finished
