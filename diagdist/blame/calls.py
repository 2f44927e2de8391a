"""Line the ranks' collectives up by group, and find the first call at which they differ.

`find` takes whole histories. `compare` is for a log, which shows only one call of each rank.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from diagdist.model.history import Call, Channel, Divergence, DivergenceKind, Entry, Histories, History, Side
from diagdist.model.report import Collective, RankState

# After a failure, gloo counts the calls that failed as finished, so this many of the last are compared.
_CALLS_BEFORE_A_FAILURE = 50
_LOOKAHEAD = 20  # calls within which a rank comes back to where it left the others
ComparisonKind = Literal["operation", "barrier", "size", "dtype", "late", "behind"]
# In these, the ranks of a correct job make different calls, or pass different sizes.
_ONE_SIDED = ("send", "recv", "recvanysource")
_UNEVEN = ("alltoall", "alltoall_base", "all_to_all", "gather", "scatter")


def find(histories: Histories, has_failed: bool) -> Divergence | None:
    """A pair of calls that cannot go together, traced back to where the ranks got out of step."""
    for channel, start in _first_in_doubt(histories, has_failed).items():
        members = [history for history in histories.values() if channel in history.collectives]
        for sequence in range(start, max(history.last_sequence(channel) for history in members) + 1):
            calls = {
                history.rank: entry.call
                for history in members
                if (entry := history.collectives[channel].get(sequence))
            }
            if not calls:
                break
            sample = next(iter(calls.values()))
            if any(sample.clashes_with(call) for call in set(calls.values())):
                return _explain(histories, channel, sequence, _rank_groups(calls))
    return None


def _first_in_doubt(histories: Histories, has_failed: bool) -> dict[Channel, int]:
    """For each channel, the first call that may not have ended well. A clash that passed holds nobody up."""
    starts: dict[Channel, int] = {}
    for history in histories.values():
        doubtful = history.entries[-_CALLS_BEFORE_A_FAILURE:] if has_failed else ()
        for entry in (*doubtful, *history.unfinished):
            if entry.call.is_collective:
                channel = entry.call.channel
                starts[channel] = min(entry.sequence, starts.get(channel, entry.sequence))
    return starts


def _rank_groups(calls: dict[int, Call]) -> list[tuple[int, ...]]:
    """The ranks whose calls go together, the largest side first."""
    sides: dict[Call, list[int]] = {}
    for rank, call in sorted(calls.items()):
        sides.setdefault(next((other for other in sides if not other.clashes_with(call)), call), []).append(
            rank
        )
    return sorted(map(tuple, sides.values()), key=len, reverse=True)


@dataclass(frozen=True)
class _Track:
    """One side's calls in the channel, seen from the place where the sides first differ."""

    ranks: tuple[int, ...]
    history: History
    before: Sequence[Call]
    entry: Entry
    after: Sequence[Call]
    opposite: Call  # the other side's

    @property
    def call(self) -> Call:
        return self.entry.call

    @property
    def side(self) -> Side:
        return Side(self.ranks, self.entry)

    def has_made(self, call: Call) -> bool:
        return any(earlier.site == call.site for earlier in self.before)

    def comes_to(self, call: Call) -> bool:
        return any(later.site == call.site for later in self.after[:_LOOKAHEAD])


def _explain(histories: Histories, channel: Channel, clash: int, sides: list[tuple[int, ...]]) -> Divergence:
    first, second = (histories[side[0]].collectives[channel] for side in sides[:2])
    if _is_race_of_threads(first, second, clash):
        usual_side, odd_side = Side(sides[0], first[clash]), Side(sides[1], second[clash])
        return Divergence(kind="threads", usual=usual_side, odd=odd_side)
    diverged_at = _first_divergence(first, second, clash)
    usual = _track(sides[0], histories[sides[0][0]], second[diverged_at])
    odd = _track(sides[1], histories[sides[1][0]], first[diverged_at])
    has_majority = len(usual.ranks) > len(odd.ranks)
    suspect = odd if has_majority else _suspect(usual, odd)
    if suspect is usual:
        usual, odd = odd, usual
    outside_majority = sorted(rank for side in sides[1:] for rank in side)
    return Divergence(
        kind=_kind(usual, odd, has_suspect=suspect is not None),
        usual=usual.side,
        odd=odd.side,
        culprits=tuple(outside_majority) if has_majority else _ranks(suspect),
        is_likely=suspect is not None and not has_majority,
        noticed_at=clash if clash > diverged_at else None,
    )


def _is_race_of_threads(first: dict[int, Entry], second: dict[int, Entry], clash: int) -> bool:
    """Whether different threads made the two calls, and both sides use the group from both."""
    if first[clash].call.is_from_thread == second[clash].call.is_from_thread:
        return False
    return all(len({entry.call.is_from_thread for entry in side.values()}) == 2 for side in (first, second))


def _ranks(track: _Track | None) -> tuple[int, ...]:
    return track.ranks if track else ()


def _track(ranks: tuple[int, ...], history: History, opposite: Entry) -> _Track:
    entries, diverged_at = history.collectives[opposite.call.channel], opposite.sequence
    return _Track(
        ranks=ranks,
        history=history,
        before=[entry.call for sequence, entry in entries.items() if sequence < diverged_at],
        entry=entries[diverged_at],
        after=[entry.call for sequence, entry in entries.items() if sequence > diverged_at],
        opposite=opposite.call,
    )


def _first_divergence(first: dict[int, Entry], second: dict[int, Entry], clash: int) -> int:
    """Ranks can be out of step long before they clash, as long as their calls look alike.

    This walks back to the last sign that they were in step, and returns the first difference after it.
    """
    sites = [{entry.call.site for entry in entries.values()} for entries in (first, second)]

    def agree(sequence: int) -> bool:
        one, other = first[sequence].call.site, second[sequence].call.site
        # Each rank may have a line of its own for the same collective, as in `if rank == 0: ... else: ...`.
        return one == other or (one not in sites[1] and other not in sites[0])

    diverged_at = sequence = clash
    while (sequence := sequence - 1) in first and sequence in second:
        if not agree(sequence):
            diverged_at = sequence
            continue
        is_both_known = sequence - 1 in first and sequence - 1 in second
        if (
            is_both_known
            and agree(sequence - 1)
            and first[sequence].call.site != first[sequence - 1].call.site
        ):
            break  # both went from one place in the code to the next together
    return diverged_at


def _suspect(one: _Track, other: _Track) -> _Track | None:
    """Of two sides of equal size, the one that left the pattern, or else the one that tested its rank."""
    for is_suspect in (_leaves_pattern, _tests_rank):
        if is_suspect(one) != is_suspect(other):
            return one if is_suspect(one) else other
    return None


def _leaves_pattern(track: _Track) -> bool:
    if not track.before:
        return False
    expected = usual_successor([_habit(call) for call in track.before])
    return expected is not None and expected != _habit(track.call)


def _habit(call: Call) -> Hashable:
    return call.site, call.elements, call.dtype


def usual_successor(habits: Sequence[Hashable]) -> Hashable | None:
    """What has most often come after the last two items, or else after the last one."""
    for length in (2, 1):
        ending = habits[-length:]
        successors = Counter(
            habits[end] for end in range(length, len(habits)) if habits[end - length : end] == ending
        )
        if successors:
            return successors.most_common(1)[0][0]
    return None


def _kind(usual: _Track, odd: _Track, has_suspect: bool) -> DivergenceKind:
    if usual.call.name == odd.call.name and _is_one_statement(usual, odd):
        if usual.call.has_other_root_than(odd.call):
            return "root"
        return "dtype" if usual.call.dtype != odd.call.dtype else "shape"
    if _are_swapped(usual, odd):
        return "order"
    if not has_suspect:
        return "different"
    if _tests_rank(odd):
        return "different" if _tests_rank(usual) else "extra"
    if _has_left_loop(odd, usual):
        return "missing" if _tests_rank(usual) and not usual.call.is_backward else "fewer-steps"
    if _has_left_loop(usual, odd):
        return "more-steps"
    if odd.has_made(odd.call) or usual.comes_to(odd.call) or _tests_rank(usual):
        return "missing"
    return "extra" if odd.comes_to(usual.call) or "other" in _conditions(odd) else "different"


def _is_one_statement(usual: _Track, odd: _Track) -> bool:
    """Whether the two are meant as the same call: from one place, or from the branches of one test of the rank."""
    if usual.call.site == odd.call.site:
        return True
    is_shared = usual.has_made(odd.call) or odd.has_made(usual.call)
    return not is_shared and _tests_rank(usual) and _tests_rank(odd)


def _are_swapped(usual: _Track, odd: _Track) -> bool:
    if not (usual.after and odd.after):
        return False
    return (
        not usual.after[0].clashes_with(odd.call)
        and not odd.after[0].clashes_with(usual.call)
        and (usual.call.clashes_with(odd.call))
    )


def _conditions(track: _Track) -> Iterator[str]:
    """A test outside a loop decides on all of its steps alike. It counts only if it chose this side by its rank."""
    is_outside_loop = False
    for frame in track.call.callers:
        place = track.history.places.get((frame.file, frame.line))
        if place is None:
            continue
        if not is_outside_loop or (place.condition == "rank" and frame not in track.opposite.callers):
            yield place.condition
        is_outside_loop |= bool(place.loops)


def _tests_rank(track: _Track) -> bool:
    return "rank" in _conditions(track)


def _loops(track: _Track) -> list[tuple[str, int]]:
    """The loops around the call, innermost first. Those over a model's layers are left out."""
    return [
        (frame.file, line)
        for frame in track.call.callers
        if frame.function != "forward" and (place := track.history.places.get((frame.file, frame.line)))
        for line in place.loops
    ]


def _has_left_loop(leaver: _Track, stayer: _Track) -> bool:
    if not leaver.has_made(stayer.call):
        return False
    if loops := _loops(stayer):
        return loops[0] not in _loops(leaver)
    # There is no source to go by. A GPU's backward pass has not even a stack.
    is_in_a_step = _loops(leaver) and "other" in _conditions(leaver)
    is_known_step = leaver.has_made(leaver.call) and leaver.call.name != "barrier"
    is_known = leaver.history.places or leaver.call.name == "barrier"
    return stayer.call.is_backward and bool(is_known) and not (is_in_a_step or is_known_step)


@dataclass(frozen=True, kw_only=True)
class Comparison:
    kind: ComparisonKind
    culprits: tuple[RankState, ...]  # none, if no side is the smaller
    compared: tuple[RankState, ...]
    is_likely: bool  # the calls might belong to different groups, or to a wait that is not shown


Placed = tuple[RankState, Collective]


def compare(waiting: Sequence[RankState], idle: Sequence[RankState]) -> Comparison | None:
    """A waiting rank's collective is the one that it is in, and an idle rank's the last that it issued."""
    waiters = _placed(waiting)
    named = {call.group for _, call in waiters if call.group}
    # A call of unknown group goes with the others only if they all share one.
    groups: dict[str, list[Placed]] = {}
    for state, call in waiters:
        groups.setdefault(call.group if len(named) > 1 else "", []).append((state, call))
    for members in groups.values():
        names = {call.group for _, call in members}
        is_sure = len(names) == 1 and "" not in names
        absent = [
            pair for pair in _placed(idle) if pair[1].group in names or not pair[1].group or names == {""}
        ]
        found = (
            _late(members, absent, len(named) > 1 or "" in names)
            or _mismatch(members, not is_sure)
            or _behind(members)
        )
        if found:
            return found
    return None


def _placed(states: Sequence[RankState]) -> list[Placed]:
    """One for each rank."""
    placed = {
        state.rank: (state, state.collective)
        for state in reversed(states)
        if state.collective
        and state.collective.sequence is not None
        and state.collective.name not in _ONE_SIDED
    }
    return sorted(placed.values(), key=lambda pair: pair[0].rank or 0)


def _late(members: Sequence[Placed], idle: Sequence[Placed], is_likely: bool) -> Comparison | None:
    awaited = min(call.sequence or 0 for _, call in members)
    late = tuple(state for state, call in idle if (call.sequence or 0) < awaited)
    # With the group unknown, these numbers may be of two groups. Those of one would be close.
    is_close = all(awaited - (call.sequence or 0) == 1 for _, call in idle if (call.sequence or 0) < awaited)
    if not late or (is_likely and not is_close):
        return None
    compared = tuple(state for state, _ in members)
    return Comparison(kind="late", culprits=late, compared=compared, is_likely=len(late) > len(compared))


def _mismatch(members: Sequence[Placed], is_likely: bool) -> Comparison | None:
    aspects: dict[ComparisonKind, Callable[[Collective], Hashable]] = {
        "operation": lambda call: call.name or None,
        # NCCL's barrier is an all-reduce of one element.
        "barrier": lambda call: (
            call.elements == 1 if call.name == "allreduce" and call.elements and call.sequence else None
        ),
        "size": lambda call: None if call.name in _UNEVEN else call.elements,
        "dtype": lambda call: call.dtype or None,
    }
    by_sequence: dict[int | None, list[Placed]] = {}
    for state, call in members:
        by_sequence.setdefault(call.sequence, []).append((state, call))
    for meeting in by_sequence.values():
        for kind, aspect in aspects.items():
            values = [(state, value) for state, call in meeting if (value := aspect(call)) is not None]
            counts = Counter(value for _, value in values)
            if len(counts) > 1:
                (usual, most), (_, next_most) = counts.most_common(2)
                odd = tuple(state for state, value in values if value != usual and most > next_most)
                compared = tuple(state for state, _ in values)
                return Comparison(
                    kind=kind, culprits=odd, compared=compared, is_likely=is_likely or kind == "barrier"
                )
    return None


def _behind(members: Sequence[Placed]) -> Comparison | None:
    """A few ranks still wait in a call that all the others have finished."""
    numbers = Counter(call.sequence or 0 for _, call in members)
    lowest = min(numbers)
    if len(numbers) != 2 or max(numbers) - lowest > 1 or 2 * numbers[lowest] >= len(members):
        return None
    behind = tuple(state for state, call in members if call.sequence == lowest)
    return Comparison(
        kind="behind", culprits=behind, compared=tuple(state for state, _ in members), is_likely=True
    )
