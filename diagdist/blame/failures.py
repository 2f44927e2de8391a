"""How much an error or a death explains, and which of several says most."""

import enum
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence

from diagdist import causes
from diagdist.model.report import RankState


class Strength(enum.IntEnum):
    """How much a failure explains, from most to least."""

    DEFINITE = enum.auto()
    VAGUE = enum.auto()
    DOUBTFUL = enum.auto()
    LAST_RESORT = enum.auto()
    FOLLOWS = enum.auto()
    NOISE = enum.auto()


_BY_ROLE = {
    "cause": Strength.DEFINITE,
    "vague": Strength.VAGUE,
    "last-resort": Strength.LAST_RESORT,
    "follows": Strength.FOLLOWS,
    "noise": Strength.NOISE,
}
_UNEXPLAINED = (None, "worker-exception")
# These say how a process ended, and not why. Clean-up after another failure gives them too.
_BARE_ENDINGS = (*_UNEXPLAINED, "worker-crashed", "worker-exited")


def strength(state: RankState) -> Strength:
    entry = _entry(state)
    by_role = _BY_ROLE[entry.role] if entry else Strength.DEFINITE
    return max(by_role, Strength.DOUBTFUL) if state.is_doubtful else by_role


def is_victim(state: RankState) -> bool:
    """Whether its error only says that a wait has timed out, or that a peer has gone."""
    entry = _entry(state)
    return entry is not None and entry.is_reported_by_victims


def is_timeout(state: RankState) -> bool:
    return is_victim(state) and strength(state) < Strength.FOLLOWS


def is_abort(state: RankState) -> bool:
    """An abort usually follows a message that says more."""
    return state.kind == "crashed" and state.is_doubtful


def failures_in_order(states: Iterable[RankState]) -> list[RankState]:
    """A death that has no time comes first, since the other ranks can only have noticed it."""
    failures = (state for state in states if state.has_failed and strength(state) != Strength.NOISE)
    return sorted(failures, key=lambda state: state.at or 0)


def error_key(state: RankState) -> Hashable:
    """Equal for the same failure on different ranks."""
    if state.cause not in _UNEXPLAINED:
        return state.cause
    return re.sub(r"\d+", "", " ".join(state.error[:400].split())[:80])


def ranks_of(states: Iterable[RankState]) -> set[int]:
    return {state.rank for state in states if state.rank is not None}


def most_telling(failures: Sequence[RankState]) -> RankState | None:
    """Of failures in the order of time, the earliest of those that explain most."""
    if not failures:
        return None

    def order(pair: tuple[RankState, Strength]) -> tuple[Strength, bool, bool]:
        entry = _entry(pair[0])
        if entry is None:
            return pair[1], False, True
        # A fault of the hardware shows first as all kinds of other errors.
        return pair[1], entry.is_catch_all, entry.action != "replace-node"

    first, _ = min(zip(failures, _strengths_in_context(failures), strict=True), key=order)
    if is_victim(first) and not is_timeout(first):
        return _reported_dead(failures) or first
    return first


def _strengths_in_context(failures: Sequence[RankState]) -> Iterator[Strength]:
    """What follows a stop, or comes from a rank that has timed out or lost its peer, is clean-up."""
    stopped_logs: set[str | None] = set()
    already_hit: set[tuple[str | None, int | None]] = set()
    for state in failures:
        own, process = strength(state), (state.file, state.rank)
        is_bare = state.cause in _BARE_ENDINGS
        # A scheduler follows its SIGTERM with SIGKILL.
        is_forced_stop = state.cause == "worker-killed" and not state.is_oom_kill
        if state.file in stopped_logs and (is_bare or is_forced_stop or is_victim(state)):
            own = Strength.FOLLOWS
        if process in already_hit and is_bare:
            own = Strength.FOLLOWS
        if own == Strength.LAST_RESORT:
            stopped_logs.add(state.file)
        if state.rank is None:
            if own == Strength.VAGUE and is_victim(state):
                already_hit.add(process)
        elif own == Strength.VAGUE or is_victim(state):
            already_hit.add(process)
        yield own


def _reported_dead(failures: Sequence[RankState]) -> RankState | None:
    """When ranks have lost a peer: the rank that the launcher saw end, and that lost none itself."""
    victims = {state.rank for state in failures if is_victim(state)}
    if None in victims:  # it could be any of them
        return None
    return next((state for state in failures if state.rank is not None and state.rank not in victims), None)


def _entry(state: RankState) -> causes.Entry | None:
    return causes.catalogue().get(state.cause) if state.cause else None
