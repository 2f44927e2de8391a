"""Choose the calls that show where the ranks diverge, with identical ranks grouped."""

from collections.abc import Hashable, Mapping, Sequence

from diagdist.blame import frameworks
from diagdist.model import stacks
from diagdist.model.history import Call, Channel, Divergence, Entry, Histories, History
from diagdist.model.report import Frame, RecordedCall, Timeline, rank_ranges

MAX_TIMELINES = 4
_CALLS_BEFORE, _CALLS_AFTER = 2, 1
_DEFAULT_GROUP = "default_pg"


def timelines(divergence: Divergence, histories: Histories) -> tuple[tuple[Timeline, ...], int | None]:
    """The timelines, and the row of the first difference."""
    channel = _shared_channel(divergence)
    entry = divergence.usual.entry or divergence.odd.entry
    if channel and entry:
        first_difference, shown = entry.sequence, _by_number(divergence, histories, entry)
    else:
        first_difference, shown = _by_position(divergence, histories)
    alike: dict[Hashable, list[int]] = {}
    for rank in dict.fromkeys(
        [*divergence.culprits, *divergence.odd.ranks, *divergence.usual.ranks, *sorted(shown)]
    ):
        if rank in shown:
            alike.setdefault(_pattern(shown[rank], histories[rank]), []).append(rank)
    chosen = _both_sides(list(alike.values()), set(divergence.usual.ranks))
    found = tuple(_timeline(ranks, shown[ranks[0]], histories[ranks[0]], divergence) for ranks in chosen)
    is_difference = divergence.kind not in ("stuck-link", "unseen")
    is_worth_showing = any(each.calls for each in found) and (len(found) > 1 or not is_difference)
    return found if is_worth_showing else (), first_difference if is_difference else None


def site_of(call: Call, other: Call | None = None) -> Frame | None:
    """The user's line that made the call. Where `other` came through the same helper, it is the helper's caller."""
    shared = other.stack if other and other.site != call.site else ()
    own = [frame for frame in call.stack if stacks.is_own_code(frame) and frame not in shared]
    if not own and call.is_from_thread and (maker := frameworks.maker_of(call.stack)):
        return maker[1]
    return own[0] if own else stacks.own_frame(call.stack)


def guilty_site(divergence: Divergence) -> Frame | None:
    """The line of the call that the culprits should not have made, or of the one that they left out."""
    own, other = divergence.odd.entry, divergence.usual.entry
    if not divergence.culprits:
        is_one_line = divergence.kind in ("shape", "dtype", "root") and own and other
        return site_of(own.call) if own and is_one_line else None
    if divergence.kind in ("missing", "fewer-steps", "group-skipped", "unmatched"):
        own, other = other, own
    site = site_of(own.call, other.call if other else None) if own else None
    if site is None and divergence.odd.entry:  # a backward pass's calls have no stack
        return site_of(divergence.odd.entry.call)
    return site


def group_name(call: Call, history: History) -> str:
    """Empty for the default group."""
    group = history.groups.get(call.channel.group)
    if group and group.description == _DEFAULT_GROUP:
        return ""
    return group.description if group and group.description else f"group {call.channel.group}"


def _shared_channel(divergence: Divergence) -> Channel | None:
    """The one channel in which the sides can be lined up by number."""
    calls = [side.entry.call for side in (divergence.usual, divergence.odd) if side.entry]
    channels = {call.channel for call in calls}
    is_lined_up = len(channels) == 1 and all(call.is_collective for call in calls)
    return channels.pop() if is_lined_up and divergence.kind not in ("group-skipped", "wrong-group") else None


def _by_number(divergence: Divergence, histories: Histories, entry: Entry) -> dict[int, dict[int, Entry]]:
    """Each member's calls in one group, around this one."""
    channel, owner = (
        entry.call.channel,
        (divergence.usual if divergence.usual.entry else divergence.odd).ranks[0],
    )
    rows = [*range(entry.sequence - _CALLS_BEFORE, entry.sequence + 1 + _CALLS_AFTER), divergence.noticed_at]
    group = histories[owner].groups.get(channel.group)
    members = set(group.ranks) if group and group.ranks else {*divergence.usual.ranks, *divergence.odd.ranks}
    shown = {}
    for rank in members & histories.keys():
        calls = histories[rank].collectives.get(channel, {})
        # A dump of only the unfinished calls has nothing to show for a rank that has got past these.
        if not calls or next(iter(calls)) <= entry.sequence:
            shown[rank] = {row: calls[row] for row in rows if row in calls}
    return shown


def _by_position(divergence: Divergence, histories: Histories) -> tuple[int, dict[int, dict[int, Entry]]]:
    """Each rank's last calls in all groups, and the row of the odd ranks' wait.

    If all have made about as many, the rows count each rank's calls. Otherwise they count back from its wait.
    """
    shown = {rank: _up_to_wait(history) for rank, history in histories.items()}
    positions = {rank: _position(history) for rank, history in histories.items()}
    odd = next((rank for rank in (*divergence.odd.ranks, *divergence.usual.ranks) if rank in positions), None)
    is_close = max(positions.values()) - min(positions.values()) <= _CALLS_AFTER + 1
    if odd is None or not is_close or not all(history.is_whole for history in histories.values()):
        return 0, shown
    first = max(positions[odd] - _CALLS_BEFORE, 0)
    return positions[odd] + 1, {
        rank: dict(enumerate(history.entries[first : positions[rank] + 1], first + 1))
        for rank, history in histories.items()
    }


def _position(history: History) -> int:
    """The place of the call that the rank waits in, or else of its next call."""
    return history.entries.index(history.unfinished[0]) if history.unfinished else len(history.entries)


def _up_to_wait(history: History) -> dict[int, Entry]:
    """The last calls, with the one that the rank waits in as row 0."""
    entries, end = history.entries, _position(history)
    return {row: entries[end + row] for row in range(-_CALLS_BEFORE, 1) if 0 <= end + row < len(entries)}


def _pattern(entries: Mapping[int, Entry], history: History) -> Hashable:
    return tuple(
        (
            row,
            call.site,
            call.elements,
            call.dtype,
            call.peer,
            call.root,
            group_name(call, history),
            is_finished,
        )
        for row, (call, _, is_finished, _) in entries.items()
    )


def _both_sides(sides: Sequence[list[int]], usual: set[int]) -> Sequence[list[int]]:
    """The first few, without letting the odd ranks crowd out the others."""
    chosen = list(sides[:MAX_TIMELINES])
    if all(usual.isdisjoint(ranks) for ranks in chosen):
        chosen[MAX_TIMELINES - 1 :] = [ranks for ranks in sides if not usual.isdisjoint(ranks)][:1]
    return chosen


def _timeline(
    ranks: list[int], entries: Mapping[int, Entry], history: History, divergence: Divergence
) -> Timeline:
    opposite = divergence.usual.entry if ranks[0] in divergence.odd.ranks else divergence.odd.entry
    sides = [side.entry.call for side in (divergence.usual, divergence.odd) if side.entry]
    # Where all calls come from one line, such as fit(), that line tells them apart from nothing.
    is_one_line = len({site_of(call, other) for call in sides for other in sides if call is not other}) == 1
    calls = []
    for row, entry in entries.items():
        call = entry.call
        is_at_divergence = entry is divergence.usual.entry or entry is divergence.odd.entry
        site = site_of(call, opposite.call if opposite and is_at_divergence else None)
        if is_one_line and (maker := frameworks.maker_of(call.stack)):
            site = maker[1]
        calls.append(
            RecordedCall(
                row=row,
                name=call.name,
                group=group_name(call, history),
                shape=call.shapes[0] if call.shapes and call.name != "barrier" else None,
                dtype=call.dtype if call.name != "barrier" else "",
                peer=call.root if call.peer is None else call.peer,
                site=site,
                is_finished=entry.is_finished,
                at=entry.time,
            )
        )
    return Timeline(rank_ranges(ranks), tuple(calls))
