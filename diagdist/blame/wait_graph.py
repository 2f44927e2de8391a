"""Follow who waits for whom, across groups, to the ranks that wait for nobody."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import replace

from diagdist.blame.calls import usual_successor
from diagdist.model.history import (
    NEW_GROUP,
    Channel,
    Divergence,
    DivergenceKind,
    Entry,
    Histories,
    History,
    Side,
)

_RECENT_CALLS = 10


class WaitGraph:
    def __init__(self, histories: Histories, waiting: Collection[int], seen: Collection[int]) -> None:
        """`waiting` are the ranks that are held up, and `seen` all those of which something is known."""
        self._histories, self._waiting, self._seen = histories, set(waiting), set(seen)
        self._blocked = {
            rank: history.unfinished[0]
            for rank, history in sorted(histories.items())
            if rank in self._waiting and history.unfinished
        }
        self._behind_cache: dict[Hashable, frozenset[int]] = {}
        self._edges = {rank: self._waits_of(histories[rank]) for rank in self._blocked}

    def divergence(self) -> Divergence | None:
        """None if the histories do not show why the ranks wait."""
        if not self._blocked:
            return None
        awaited = self._awaited_by(self._blocked)
        if absent := sorted(awaited & self._seen - self._waiting):
            usual = self._waiting_for(absent)
            return Divergence(kind="absent", usual=usual, odd=Side(tuple(absent)), culprits=tuple(absent))
        if stuck := [rank for rank in self._blocked if self._has_ended_elsewhere(rank)]:
            entry = self._blocked[stuck[0]]
            ahead = [rank for rank in self._members(stuck[0], entry) or () if rank not in stuck]
            odd = Side(tuple(stuck), entry)
            return Divergence(kind="stuck-device", usual=Side(tuple(ahead)), odd=odd, culprits=odd.ranks)
        for rank, entry in self._blocked.items():
            if not self._behind(rank, entry) and (members := self._members(rank, entry)):
                return Divergence(kind="stuck-link", usual=Side(members, entry))
        if circle := self._circle():
            return self._explain_circle(circle)
        if unseen := sorted(awaited - self._seen):
            return Divergence(kind="unseen", usual=self._waiting_for(unseen), odd=Side(tuple(unseen)))
        return None

    def _waits_of(self, history: History) -> list[tuple[Entry, frozenset[int]]]:
        """The first unfinished call of each channel and peer, with the ranks that hold it up."""
        first: dict[Hashable, Entry] = {}
        for entry in history.unfinished:
            first.setdefault((entry.call.channel, entry.call.peer), entry)
        return [(entry, self._behind(history.rank, entry)) for entry in first.values()]

    def _members(self, rank: int, entry: Entry) -> tuple[int, ...] | None:
        group = self._histories[rank].groups.get(entry.call.channel.group)
        return group.ranks if group else None

    def _behind(self, rank: int, entry: Entry) -> frozenset[int]:
        call = entry.call
        if call.is_p2p:
            others = self._members(rank, entry) or () if call.peer is None else (call.peer,)
            return frozenset(others) - {rank}
        key = call.name == NEW_GROUP, call.channel, entry.sequence
        if key not in self._behind_cache:
            members = self._members(rank, entry) or self._users_of(call.channel)
            self._behind_cache[key] = frozenset(
                each for each in members if not self._has_reached(each, entry)
            )
        behind = self._behind_cache[key]
        return behind - {rank} if rank in behind else behind

    def _users_of(self, channel: Channel) -> list[int]:
        return [rank for rank, history in self._histories.items() if channel in history.collectives]

    def _has_reached(self, rank: int, entry: Entry) -> bool:
        history, channel = self._histories.get(rank), entry.call.channel
        if history is None:
            return False
        if entry.call.name == NEW_GROUP:
            return channel.group in history.groups
        if history.last_sequence(channel) < entry.sequence:
            return False
        own = history.collectives[channel].get(entry.sequence)
        if own is None or own.is_finished or channel.backend != "nccl":
            return True
        return own is history.unfinished[0]  # a GPU takes its queue in order

    def _has_ended_elsewhere(self, rank: int) -> bool:
        entry = self._blocked[rank]
        if not entry.call.is_collective or self._behind(rank, entry):
            return False
        for other in self._members(rank, entry) or ():
            own = self._histories[other].collectives[entry.call.channel].get(entry.sequence)
            if own is None or own.is_finished:  # a dump may hold only what is unfinished
                return True
        return False

    def _awaited_by(self, ranks: Iterable[int]) -> set[int]:
        distinct = {id(behind): behind for rank in ranks for _, behind in self._edges[rank]}
        return set().union(*distinct.values())

    def _waiting_for(self, awaited: Collection[int]) -> Side:
        """The most ranks that wait in one call for some of these."""
        waiters: dict[Hashable, list[tuple[int, Entry]]] = {}
        for rank, waits in self._edges.items():
            for entry, behind in waits:
                if rank not in awaited and not behind.isdisjoint(awaited):
                    key = entry.call.channel, entry.sequence, entry.call.peer
                    waiters.setdefault(key, []).append((rank, entry))
        largest = max(waiters.values(), key=len, default=[])
        return Side(tuple(rank for rank, _ in largest), largest[0][1] if largest else None)

    def _circle(self) -> list[int]:
        """The ranks that wait for each other, without those that only wait behind them."""
        ranks = set(self._blocked)
        while True:
            awaited = self._awaited_by(ranks)
            inner = {
                rank
                for rank in ranks & awaited
                if any(not behind.isdisjoint(ranks) for _, behind in self._edges[rank])
            }
            if inner == ranks:
                return sorted(ranks)
            ranks = inner

    def _explain_circle(self, circle: list[int]) -> Divergence:
        calls = {rank: self._blocked[rank].call for rank in circle}
        if exchanging := [rank for rank in circle if calls[rank].is_p2p]:
            peers = self._awaited_by(exchanging) & set(circle)
            owing = sorted(peers - set(exchanging))
            if owing:
                return self._blame("unmatched", owing)
            first, *rest = exchanging
            odd = Side(tuple(rest), self._blocked[rest[0]]) if rest else Side(())
            usual = Side((first,), self._blocked[first])
            return Divergence(kind="unmatched", usual=usual, odd=odd, culprits=tuple(exchanging))
        if creating := [rank for rank in circle if calls[rank].name == NEW_GROUP]:
            absent = sorted(self._awaited_by(creating))
            return self._blame("group-skipped", absent if len(absent) <= len(creating) else creating)
        if strays := [rank for rank in circle if self._has_changed_group(rank)]:
            divergence = self._blame("wrong-group", strays)
            return replace(divergence, usual=self._at_same_site(strays) or divergence.usual)
        leavers = [rank for rank in circle if self._leaves_pattern(rank)]
        if leavers and 2 * len(leavers) <= len(self._blocked):
            return self._blame("different", leavers, is_likely=True)
        odd = Side((circle[0],), self._blocked[circle[0]])
        return Divergence(kind="circle", usual=self._waiting_for(odd.ranks), odd=odd)

    def _blame(self, kind: DivergenceKind, ranks: Sequence[int], is_likely: bool = False) -> Divergence:
        odd = Side(tuple(ranks), self._blocked.get(ranks[0]))
        return Divergence(
            kind=kind, usual=self._waiting_for(ranks), odd=odd, culprits=odd.ranks, is_likely=is_likely
        )

    def _earlier(self, rank: int) -> Sequence[Entry]:
        entries = self._histories[rank].entries
        return entries[: entries.index(self._blocked[rank])]

    def _has_changed_group(self, rank: int) -> bool:
        """Whether its line of code used another group before, or does so on most other ranks."""
        call = self._blocked[rank].call
        if not call.callers:
            return False
        if used := {entry.call.channel for entry in self._earlier(rank) if entry.call.site == call.site}:
            return call.channel not in used
        roles = Counter(
            self._role(other, entry)
            for other, history in self._histories.items()
            for entry in history.entries[-_RECENT_CALLS:]
            if entry.call.site == call.site
        )
        return 2 * roles[self._role(rank, self._blocked[rank])] < roles.total()

    def _at_same_site(self, strays: Collection[int]) -> Side | None:
        """The other ranks' last calls from the line at which these ranks have chosen another group."""
        site, found = self._blocked[min(strays)].call.site, {}
        for rank, history in sorted(self._histories.items()):
            for entry in history.entries[-_RECENT_CALLS:] if rank not in strays else ():
                if entry.call.site == site:
                    found[rank] = entry
        roles = {rank: self._role(rank, entry) for rank, entry in found.items()}
        first = next(iter(found), None)
        if first is None:
            return None
        return Side(tuple(rank for rank in found if roles[rank] == roles[first]), found[first])

    def _role(self, rank: int, entry: Entry) -> Hashable:
        """Equal for groups that serve the same purpose, such as two data-parallel ones."""
        group = self._histories[rank].groups.get(entry.call.channel.group)
        return (group.description, len(group.ranks or ())) if group else None

    def _leaves_pattern(self, rank: int) -> bool:
        habits = [(entry.call.site, entry.call.channel) for entry in self._earlier(rank)]
        call = self._blocked[rank].call
        return usual_successor(habits) not in (None, (call.site, call.channel))


def conflicting_groups(histories: Histories) -> Divergence | None:
    """Ranks that wait in a group whose name means other members to some of them.

    torch numbers groups in the order of their creation, so this comes of a rank that skipped a new_group.
    """
    waiters = {history.rank: history.unfinished[0] for history in histories.values() if history.unfinished}
    for name in dict.fromkeys(entry.call.channel.group for entry in waiters.values()):
        sides: dict[tuple[int, ...], list[int]] = {}
        for rank, history in sorted(histories.items()):
            if (group := history.groups.get(name)) and group.ranks:
                sides.setdefault(group.ranks, []).append(rank)
        overlapping = [
            members
            for members in sides
            if any(other != members and not set(other).isdisjoint(members) for other in sides)
        ]
        if overlapping:
            # Those that skipped have given this name to a group that the others made later.
            odd, usual, *_ = sorted(
                overlapping,
                key=lambda members: (not _has_other_name(histories, name, members), len(sides[members])),
            )
            is_clear = _has_other_name(histories, name, odd) or len(sides[odd]) < len(sides[usual])
            return Divergence(
                kind="group-skipped",
                usual=Side(tuple(sides[usual]), waiters.get(sides[usual][0])),
                odd=Side(tuple(sides[odd]), waiters.get(sides[odd][0])),
                culprits=tuple(sides[odd]) if is_clear else (),
            )
    return None


def _has_other_name(histories: Histories, name: str, members: tuple[int, ...]) -> bool:
    return any(
        group.ranks == members and other.isdecimal() and name.isdecimal() and int(other) > int(name)
        for history in histories.values()
        for other, group in history.groups.items()
    )
