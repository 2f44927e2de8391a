"""Small pieces of English."""

from collections.abc import Iterable, Sequence

from diagdist.model.report import RankRange, RankState, rank_ranges


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def abbreviate(names: Sequence[str], shown: int = 6) -> str:
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")


def list_ranges(ranges: Sequence[RankRange], shown: int = 16) -> str:
    """Such as `0, 1, 4-9`."""
    parts = []
    for each in ranges:
        if each.last - each.first > 1:
            parts.append(f"{each.first}-{each.last}")
        else:
            parts += map(str, range(each.first, each.last + 1))
    return ", ".join([*parts[:shown], "..."] if len(parts) > shown else parts)


def name_ranges(ranges: Sequence[RankRange]) -> str:
    """Such as `rank 3` or `ranks 0, 1, 4-9`."""
    is_one = len(ranges) == 1 and ranges[0].first == ranges[0].last
    return f"{'rank' if is_one else 'ranks'} {list_ranges(ranges)}"


def name_ranks(ranks: Iterable[int]) -> str:
    return name_ranges(rank_ranges(ranks))


def name_processes(states: Sequence[RankState]) -> str:
    ranks = [state.rank for state in states if state.rank is not None]
    if [state.process for state in states] == [f"rank {rank}" for rank in ranks]:
        return name_ranks(ranks)
    return abbreviate([state.process for state in states], 4)


def redaction_notice(count: int | None) -> str:
    if count is None:
        return "It is NOT redacted."
    return f"Redaction hid {count} {'name or secret' if count == 1 else 'names and secrets'}."


def size_of(count: int) -> str:
    return f"{count / 2**30:.1f} GB" if count >= 2**30 else f"{count / 2**20:.0f} MB"
