"""The calls that a rank has made to its process groups."""

import math
import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from diagdist.model import stacks
from diagdist.model.stacks import Stack

NEW_GROUP = "new_group"
_SITE_FRAMES = 8
# In these, every rank must pass the same number of elements of the same type.
_UNIFORM = ("all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter")


class Channel(NamedTuple):
    """One backend of one process group. Its collectives are numbered alike on every member."""

    group: str
    backend: str


@dataclass(frozen=True, kw_only=True, eq=False)
class Call:
    """What was called, and from where. Equal calls share one object, since a history repeats itself."""

    name: str  # such as all_reduce, send or new_group
    channel: Channel
    shapes: tuple[tuple[int, ...], ...] | None = None  # of this rank's tensors, if known
    dtype: str = ""
    peer: int | None = None  # the global rank at the other end of a send or a receive
    root: int | None = None  # the global rank from which it sends to all, or to which all send
    stack: Stack = ()
    is_backward: bool = False

    @cached_property
    def is_p2p(self) -> bool:
        return self.name in ("send", "recv")

    @cached_property
    def is_collective(self) -> bool:
        return not self.is_p2p and self.name != NEW_GROUP

    @property
    def is_buffer_sync(self) -> bool:
        """Whether it is the broadcast with which DDP's forward pass shares buffers such as BatchNorm's."""
        return any(frame.function == "_sync_buffers" for frame in self.stack)

    @cached_property
    def is_from_thread(self) -> bool:
        """Whether another thread than the main one made it."""
        return any(frame.function == "_bootstrap_inner" for frame in self.stack[-2:])

    @cached_property
    def elements(self) -> int | None:
        """The number that must be the same on every rank, if this call has one."""
        if self.shapes is None or self.name not in _UNIFORM:
            return None
        return sum(map(math.prod, self.shapes))

    @cached_property
    def callers(self) -> Stack:
        """The frames outside torch."""
        return tuple(frame for frame in stacks.without_harness(self.stack) if not stacks.is_torch(frame))

    @cached_property
    def site(self) -> Hashable:
        """Equal for calls from the same place, also on nodes that keep the code in different folders."""
        places = [f"{os.path.basename(frame.file)}:{frame.line}" for frame in self.callers[:_SITE_FRAMES]]
        return " ".join([self.name, "backward" if self.is_backward else "", *places])

    def has_other_root_than(self, other: "Call") -> bool:
        return self.root is not None and other.root is not None and self.root != other.root

    def clashes_with(self, other: "Call") -> bool:
        """Whether the two cannot be halves of one collective."""
        if self.name != other.name:
            return True
        if self.has_other_root_than(other):
            return True
        if self.elements is None or other.elements is None:
            return False
        return (self.elements, self.dtype) != (other.elements, other.dtype)


class Entry(NamedTuple):
    call: Call
    sequence: int  # among the channel's collectives, from 1
    is_finished: bool
    time: float | None = None  # when it was issued


@dataclass(frozen=True)
class Group:
    description: str = ""
    ranks: tuple[int, ...] | None = None  # None if the source does not say


@dataclass(frozen=True)
class Place:
    """What surrounds a line of source code, within its function."""

    loops: tuple[int, ...] = ()  # the first line of each loop around it, innermost first
    condition: Literal["none", "other", "rank"] = "none"  # what a test around it, inside its loop, looks at


@dataclass(frozen=True, kw_only=True)
class History:
    rank: int
    entries: Sequence[Entry]  # oldest first
    groups: Mapping[str, Group] = field(default_factory=dict)  # by name
    is_whole: bool = True  # it goes back to the rank's first call
    places: Mapping[tuple[str, int], Place] = field(default_factory=dict)  # by file and line

    @cached_property
    def unfinished(self) -> list[Entry]:
        return [entry for entry in self.entries if not entry.is_finished]

    @cached_property
    def collectives(self) -> dict[Channel, dict[int, Entry]]:
        """Each channel's collectives by their number."""
        found: dict[Channel, dict[int, Entry]] = {}
        for entry in self.entries:
            if entry.call.is_collective:
                found.setdefault(entry.call.channel, {})[entry.sequence] = entry
        return found

    def last_sequence(self, channel: Channel) -> int:
        return next(reversed(self.collectives.get(channel, {})), 0)


Histories = Mapping[int, History]  # by rank

DivergenceKind = Literal[
    "extra",  # the odd ranks made a call that the others did not
    "missing",  # or left one out
    "fewer-steps",
    "more-steps",
    "order",
    "different",  # the calls differ, and nothing says how that came about
    "shape",
    "dtype",
    "root",  # the source or the destination
    "threads",  # two threads of each rank use the group, in no fixed order
    "wrong-group",
    "group-skipped",  # they did not create the same groups
    "circle",  # they wait for each other in different groups
    "unmatched",  # a send or a receive lacks its other half
    "absent",  # the odd ranks have not issued the call, and wait for nobody
    "stuck-device",  # the call has ended on the others, but not on the odd ranks
    "stuck-link",  # every member has issued the same call, and it ends nowhere
    "unseen",  # they may wait for ranks of which nothing is known
]


@dataclass(frozen=True)
class Side:
    """Ranks that did the same, and the first one's call."""

    ranks: tuple[int, ...]
    entry: Entry | None = None


@dataclass(frozen=True, kw_only=True)
class Divergence:
    """Where the ranks diverge."""

    kind: DivergenceKind
    usual: Side
    odd: Side = Side(())
    culprits: tuple[int, ...] = ()
    is_likely: bool = False  # the calls differ for certain, but which side is wrong is an inference
    noticed_at: int | None = None  # the number of the call that could not go on, if that is a later one
