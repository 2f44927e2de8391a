"""The one rule for who is at fault. It starts no process and reads no file.

1. A rank's own definite error, or its death. The earliest wins.
2. An error that only says that a peer has gone, or that a wait timed out, makes its rank a victim.
3. With only victims and waiters, the culprit is the rank that is in another collective, or in none.
   The ranks' histories of calls show that best. Without them, sequence numbers or stacks do.
4. If no rank stands out, those that left no evidence are listed. Only if they are few are they the likely culprits.
"""

import enum
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

from diagdist import causes
from diagdist.blame import mismatches, sequences, wait_graph
from diagdist.blame.history import Histories, Parting, PartingKind
from diagdist.blame.waits import JOINING
from diagdist.report.model import Frame, RankState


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
# These errors say that calls differ, and the histories can say how.
_CLASHES = ("collective-shape-mismatch", "rank-conditional-collective")
_CAUSE_OF_PARTING: dict[PartingKind, str] = {
    "extra": "rank-conditional-collective",
    "missing": "rank-conditional-collective",
    "order": "rank-conditional-collective",
    "different": "rank-conditional-collective",
    "fewer-steps": "uneven-inputs",
    "more-steps": "uneven-inputs",
    "shape": "collective-shape-mismatch",
    "dtype": "collective-dtype-mismatch",
    "wrong-group": "process-group-mismatch",
    "group-skipped": "process-group-mismatch",
    "circle": "process-group-mismatch",
    "unmatched": "p2p-deadlock",
    "stuck-device": "device-stalled",
    "stuck-link": "link-stalled",
    "unseen": "collective-stalled",
}
_CAUSE_OF_COMPARISON: dict[sequences.Kind, str] = {
    "operation": "rank-conditional-collective",
    "barrier": "rank-conditional-collective",
    "size": "collective-shape-mismatch",
    "dtype": "collective-dtype-mismatch",
    "late": "rank-stalled",
    "behind": "device-stalled",
}
_MAX_SILENT_CULPRITS = 3  # more are a node whose log is missing, or ranks that were stopped before they spoke
_NODE = 8  # ranks. Large jobs fill their nodes.
_DATA_LOADER = re.compile(r"torch[\\/]utils[\\/]data[\\/]")


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    cause: str | None = None
    failure: RankState | None = None  # the error or death that explains the rest. A hang has none.
    culprits: tuple[RankState, ...] = ()  # the first to fail comes first
    victims: tuple[RankState, ...] = ()
    silent: tuple[int, ...] = ()
    parting: Parting | None = None  # what the histories show
    comparison: sequences.Comparison | None = None  # what the numbers of single calls show
    is_likely: bool = False

    @property
    def ranks_at_fault(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(state.rank for state in self.culprits if state.rank is not None))


def decide(states: Sequence[RankState], world_size: int = 0, histories: Histories | None = None) -> Diagnosis:
    """A rank may have several failures. Those without a time are taken in the order given."""
    failures = failures_in_order(states)
    first = _most_telling(failures)
    failed_ranks = ranks_of(failures)
    others = [state for state in states if not state.has_failed and state.rank not in failed_ranks]
    victims = (*filter(is_victim, failures), *(state for state in others if state.kind == "waiting"))
    if histories and (first is None or is_victim(first) or _may_be_a_clash(first)):
        clash = wait_graph.conflicting_groups(histories) or mismatches.find(histories, first is not None)
        if clash:
            return _from_parting(clash, [*victims, *failures, *others])
    if not histories and first and (is_victim(first) or first.cause in _CLASHES):
        waiting = [state for state in states if state.kind == "waiting" or is_victim(state)]
        if comparison := sequences.compare(waiting, [state for state in others if state.kind == "idle"]):
            return _from_comparison(comparison)
    if first and first.file and first.cause == "rank-conditional-collective":
        # Either side may be the one that reports a mismatch.
        return Diagnosis(cause=first.cause, failure=first, victims=victims)
    if first and not is_victim(first):
        key = error_key(first)
        alike = [state for state in failures if error_key(state) == key and state is not first]
        alike.sort(key=lambda state: state.rank or 0)
        return Diagnosis(cause=first.cause, failure=first, culprits=(first, *alike), victims=victims)
    if not victims:
        return Diagnosis()
    known = [state for state in others if state.kind != "unknown"]
    # That a rank has finished its calls in one group does not show that it is idle.
    described = [state for state in known if histories or state.kind != "idle" or not _is_numbered(state)]
    diagnosis = _for_waiting(victims, described, first, histories or {})
    diagnosis = replace(diagnosis, silent=_silent(states, [*victims, *known], world_size))
    return diagnosis if histories else _with_silent_suspects(diagnosis, ranks_of(states))


def _is_numbered(state: RankState) -> bool:
    return state.collective is not None and state.collective.sequence is not None


def _from_comparison(comparison: sequences.Comparison) -> Diagnosis:
    at_fault = ranks_of(comparison.culprits)
    return Diagnosis(
        cause=_CAUSE_OF_COMPARISON[comparison.kind],
        culprits=comparison.culprits,
        victims=tuple(state for state in comparison.compared if state.rank not in at_fault),
        comparison=comparison,
        is_likely=comparison.is_likely,
    )


def _with_silent_suspects(diagnosis: Diagnosis, existing: set[int]) -> Diagnosis:
    """When all ranks but a few time out in one collective, they have probably waited for those few."""
    if not (diagnosis.failure and diagnosis.failure.file and diagnosis.cause == "collective-timeout"):
        return diagnosis
    heard, silent = ranks_of(diagnosis.victims), set(diagnosis.silent)
    calls = {(call.sequence, call.group or "0") for state in diagnosis.victims if (call := state.collective)}
    if not heard or len(calls) > 1 or any(group != "0" for _, group in calls):
        return diagnosis
    if len(heard) >= 3:  # a node's ranks begin at a multiple of its size
        silent.update(range(min(existing) // _NODE * _NODE, min(existing)))
    if not silent and len(heard) == max(existing) + 1 > _NODE and (len(heard) + 1) % _NODE == 0:
        silent.add(len(heard))
    is_all_heard = len(heard) >= 3 or silent <= existing
    if not (is_all_heard and 0 < len(silent) <= min(max(len(heard) // 3, 1), _MAX_SILENT_CULPRITS)):
        return diagnosis
    suspects = tuple(RankState(process=f"rank {rank}", rank=rank) for rank in sorted(silent))
    return replace(diagnosis, culprits=suspects, silent=tuple(sorted(silent)), is_likely=True)


def _may_be_a_clash(failure: RankState) -> bool:
    """Gloo aborts when sizes differ, and says why only on stderr."""
    return failure.cause in _CLASHES or (failure.kind == "crashed" and failure.is_doubtful)


def _for_waiting(
    victims: Sequence[RankState], others: Sequence[RankState], first: RankState | None, histories: Histories
) -> Diagnosis:
    """`first` is the error of the first victim that gave up, if one has."""
    has_lost_a_peer = first is not None and not _is_timeout(first)
    parting = wait_graph.WaitGraph(histories, ranks_of(victims), ranks_of([*victims, *others])).parting()
    if parting and parting.kind == "absent":
        absent = set(parting.culprits)
        others = [state for state in others if state.rank in absent]
    elif parting and not has_lost_a_peer:
        return _from_parting(parting, victims)
    cause, culprits = _waited_for(victims, others, has_lost_a_peer)
    if culprits or (cause and not first):
        at_fault = set(map(id, culprits))
        innocent = _one_for_each_rank(state for state in victims if id(state) not in at_fault)
        parting = parting if parting and parting.kind == "absent" else None
        is_likely = any(state.is_doubtful for state in culprits)
        return Diagnosis(
            cause=cause, culprits=tuple(culprits), victims=innocent, parting=parting, is_likely=is_likely
        )
    if first:
        return Diagnosis(cause=first.cause, failure=first, victims=tuple(victims))
    is_joining = any(state.collective and state.collective.name in JOINING for state in victims)
    return Diagnosis(
        cause="rendezvous-stalled" if is_joining else "collective-stalled", victims=tuple(victims)
    )


def _one_for_each_rank(states: Iterable[RankState]) -> tuple[RankState, ...]:
    """Each rank's first state. A rank that times out reports that, and then aborts."""
    first: dict[Hashable, RankState] = {}
    for state in states:
        first.setdefault((state.process, state.file) if state.rank is None else state.rank, state)
    return tuple(first.values())


def _from_parting(parting: Parting, states: Sequence[RankState]) -> Diagnosis:
    """Of a rank's states, the first is taken."""
    by_rank = {state.rank: state for state in reversed(states) if state.rank is not None}
    culprits = [by_rank.pop(rank, RankState(process=f"rank {rank}", rank=rank)) for rank in parting.culprits]
    victims = [state for _, state in sorted(by_rank.items()) if state.kind == "waiting" or state.has_failed]
    cause = _CAUSE_OF_PARTING[parting.kind]
    if parting.kind == "missing" and parting.usual.entry and parting.usual.entry.call.is_backward:
        cause = "uneven-inputs"
    return Diagnosis(cause=cause, culprits=tuple(culprits), victims=tuple(victims), parting=parting)


def is_loading_data(state: RankState) -> bool:
    return is_in_data_loader(state.frames)


def is_in_data_loader(stack: Sequence[Frame]) -> bool:
    return any(_DATA_LOADER.search(frame.file) for frame in stack)


def strength(state: RankState) -> Strength:
    entry = _entry(state)
    by_role = _BY_ROLE[entry.role] if entry else Strength.DEFINITE
    return max(by_role, Strength.DOUBTFUL) if state.is_doubtful else by_role


def is_victim(state: RankState) -> bool:
    entry = _entry(state)
    return entry is not None and entry.is_reported_by_victims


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


def _entry(state: RankState) -> causes.Entry | None:
    return causes.catalogue().get(state.cause) if state.cause else None


def _is_timeout(state: RankState) -> bool:
    return is_victim(state) and strength(state) < Strength.FOLLOWS


def _most_telling(failures: Sequence[RankState]) -> RankState | None:
    if not failures:
        return None

    def order(pair: tuple[RankState, Strength]) -> tuple[Strength, bool, bool]:
        """A fault of the hardware shows first as all kinds of other errors."""
        entry = _entry(pair[0])
        return pair[1], entry is not None and entry.is_catch_all, not entry or entry.action != "replace-node"

    first, _ = min(zip(failures, _strengths_in_context(failures), strict=True), key=order)
    if is_victim(first) and not _is_timeout(first):
        return _reported_dead(failures) or first
    return first


def _strengths_in_context(failures: Sequence[RankState]) -> Iterable[Strength]:
    """What follows a stop, or comes from a rank that has timed out or lost its peer, is clean-up."""
    stopped_logs: set[str | None] = set()
    already_hit: set[tuple[str | None, int | None]] = set()
    for state in failures:
        own, process = strength(state), (state.file, state.rank)
        is_bare = state.cause in _BARE_ENDINGS
        # A scheduler follows its SIGTERM with SIGKILL. The kernel names its own kills.
        is_forced_stop = state.cause == "worker-killed" and "oom" not in state.error.lower()
        if ((is_bare or is_forced_stop) and state.file in stopped_logs) or (
            is_bare and process in already_hit
        ):
            own = Strength.FOLLOWS
        if own == Strength.LAST_RESORT:
            stopped_logs.add(state.file)
        has_rank = state.rank is not None
        if (own == Strength.VAGUE and (has_rank or is_victim(state))) or (has_rank and is_victim(state)):
            already_hit.add(process)
        yield own


def _reported_dead(failures: Sequence[RankState]) -> RankState | None:
    """When ranks have lost a peer: the rank that the launcher saw end, and that lost none itself."""
    victims = {state.rank for state in failures if is_victim(state)}
    if None in victims:  # it could be any of them
        return None
    return next((state for state in failures if state.rank is not None and state.rank not in victims), None)


def _waited_for(
    victims: Sequence[RankState], others: Sequence[RankState], has_lost_a_peer: bool
) -> tuple[str | None, list[RankState]]:
    """Why the victims wait, and for whom."""
    gone = [state for state in others if state.kind == "finished"]
    if has_lost_a_peer:
        return "rank-left-early" if gone else None, gone
    if idle := [state for state in others if state.kind == "idle"]:
        return "dataloader-stalled" if all(map(is_loading_data, idle)) else "rank-stalled", idle
    if running := [state for state in others if state.kind == "running"]:
        return "slow-rank-timeout", running
    if gone:
        return "rank-left-early", gone
    # Ranks that wait for one collective can block on different lines, so only named calls are compared.
    named = [
        (state, state.collective.name)
        for state in victims
        if state.collective and state.collective.name and not _is_numbered(state)
    ]
    counts = Counter(name for _, name in named)
    if len(counts) < 2:
        return None, []
    most = max(counts.values())
    return "rank-conditional-collective", [state for state, name in named if counts[name] < most]


def _silent(states: Sequence[RankState], heard: Sequence[RankState], world_size: int) -> tuple[int, ...]:
    """The ranks that must exist, and of which nothing useful is known."""
    heard_ranks = ranks_of(heard)
    if not heard_ranks:
        return ()
    existing = {*range(world_size), *ranks_of(states), *range(min(heard_ranks), max(heard_ranks))}
    return tuple(sorted(existing - heard_ranks))
