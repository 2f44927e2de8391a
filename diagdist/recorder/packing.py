"""Pack the histories of a node's ranks for another node or a bundle, and unpack them."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

from diagdist.model import stacks
from diagdist.model.history import Call, Channel, Entry, Group, Histories, History, Place
from diagdist.model.report import Frame, PackedCall, PackedFrame, PackedGroup, PackedHistories, PackedHistory
from diagdist.recorder import live
from diagdist.recorder.live import Saved, place_of
from diagdist.report.json_format import MAX_RANKS

KEPT_ENTRIES = 128
_MAX_SHAPES = 16
_Item = TypeVar("_Item", bound=Hashable)


def pack(saved: Iterable[Saved], kept: int = KEPT_ENTRIES) -> PackedHistories:
    """Of each rank, the `kept` calls up to its first unfinished one, and a few after that."""
    frames: dict[Frame, int] = {}
    calls: dict[PackedCall, int] = {}
    groups: dict[PackedGroup, int] = {}
    numbered: dict[Call, int] = {}

    def numbers(entries: Sequence[Entry]) -> Iterator[int]:
        for call, sequence, is_finished, time in entries:
            if call not in numbered:
                numbered[call] = _place(calls, _packed_call(call, [_place(frames, f) for f in call.stack]))
            yield from (numbered[call], sequence, int(is_finished), round((time or 0) * 1000))

    ranks = []
    for each in saved:
        entries = each.history.entries
        stuck = next((place for place, entry in enumerate(entries) if not entry.is_finished), len(entries))
        start = max(stuck - kept, 0)
        packed = PackedHistory(
            rank=each.history.rank,
            entries=tuple(numbers(entries[start : stuck + kept])),
            messages=tuple(numbers(each.messages[-kept:])),
            groups=tuple(_place(groups, _packed_group(*item)) for item in each.history.groups.items()),
            is_whole=each.history.is_whole and not start,
            is_in_message=each.is_in_message,
        )
        ranks.append(packed)
    return PackedHistories(
        ranks=tuple(ranks), calls=tuple(calls), frames=tuple(map(_packed_frame, frames)), groups=tuple(groups)
    )


def _place(table: dict[_Item, int], item: _Item) -> int:
    return table.setdefault(item, len(table))


def _packed_call(call: Call, frames: Sequence[int]) -> PackedCall:
    shapes = call.shapes
    if shapes and len(shapes) > _MAX_SHAPES:
        shapes = ((call.elements,),) if call.elements else None
    return PackedCall(
        name=call.name,
        group=call.channel.group,
        backend=call.channel.backend,
        shapes=shapes,
        dtype=call.dtype,
        peer=call.peer,
        root=call.root,
        frames=tuple(frames),
        is_backward=call.is_backward,
    )


def _packed_frame(frame: Frame) -> PackedFrame:
    place = None if stacks.is_torch(frame) else place_of(frame.file, frame.line)
    return (
        PackedFrame(frame=frame, loops=place.loops, condition=place.condition)
        if place
        else PackedFrame(frame=frame)
    )


def _packed_group(name: str, group: Group) -> PackedGroup:
    ranks = group.ranks
    if ranks and len(ranks) > 3 and ranks[1] > ranks[0]:
        bounds = ranks[0], ranks[-1] + 1, ranks[1] - ranks[0]
        if ranks == tuple(range(*bounds)):
            return PackedGroup(name=name, description=group.description, ranks=bounds, is_range=True)
    return PackedGroup(name=name, description=group.description, ranks=ranks)


def unpack(nodes: Iterable[PackedHistories]) -> Histories:
    """A node whose numbers do not fit together is left out. No file that a frame names is opened."""
    saved: list[Saved] = []
    known_calls: dict[Hashable, Call] = {}  # so that equal calls share one object, also across nodes
    known_groups: dict[PackedGroup, Group] = {}
    for node in nodes:
        try:
            saved += list(_unpacked(node, known_calls, known_groups))
        except (IndexError, ValueError, TypeError):
            continue
    return live.with_messages(saved)


def _unpacked(
    node: PackedHistories, known_calls: dict[Hashable, Call], known_groups: dict[PackedGroup, Group]
) -> Iterator[Saved]:
    calls = []
    for packed in node.calls:
        stack = tuple(node.frames[place].frame for place in packed.frames)
        call = Call(
            name=packed.name,
            channel=Channel(packed.group, packed.backend),
            shapes=packed.shapes,
            dtype=packed.dtype,
            peer=packed.peer,
            root=packed.root,
            stack=stack,
            is_backward=packed.is_backward,
        )
        key = call.name, call.channel, call.shapes, call.dtype, call.peer, call.root, stack, call.is_backward
        calls.append(known_calls.setdefault(key, call))
    for group in node.groups:
        if group not in known_groups:
            members = range(*group.ranks)[:MAX_RANKS] if group.is_range and group.ranks else group.ranks
            known_groups[group] = Group(group.description, None if members is None else tuple(members))
    places = {
        (each.frame.file, each.frame.line): Place(each.loops, each.condition)
        for each in node.frames
        if each.loops is not None
    }

    def entries(numbers: Sequence[int]) -> list[Entry]:
        rows = zip(*(numbers[column::4] for column in range(4)), strict=True)
        return [
            Entry(calls[call], number, bool(ended), time / 1000 or None) for call, number, ended, time in rows
        ]

    for rank in node.ranks:
        groups = {node.groups[place].name: known_groups[node.groups[place]] for place in rank.groups}
        history = History(
            rank=rank.rank,
            entries=entries(rank.entries),
            groups=groups,
            is_whole=rank.is_whole,
            places=places,
        )
        yield Saved(history, entries(rank.messages), rank.is_in_message)
