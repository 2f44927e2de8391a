"""Who is at fault, and why. The first rule that has an answer decides, and nothing changes it afterwards.

A rule starts no process, reads no file, and cannot tell which source its evidence came from.
"""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from diagdist.blame import audit, calls, wait_graph
from diagdist.blame.evidence import Evidence, is_numbered
from diagdist.blame.failures import Strength, error_key, is_abort, is_timeout, is_victim, ranks_of, strength
from diagdist.blame.waits import JOINING, is_in_data_loader
from diagdist.causes import gpu_memory, matching
from diagdist.model.history import Divergence, DivergenceKind
from diagdist.model.report import RankState

# These errors say that calls differ, and the histories can say how.
_MISMATCHES = ("collective-shape-mismatch", "rank-conditional-collective")
_CAUSE_OF_DIVERGENCE: dict[DivergenceKind, str] = {
    "extra": "rank-conditional-collective",
    "missing": "rank-conditional-collective",
    "order": "rank-conditional-collective",
    "different": "rank-conditional-collective",
    "fewer-steps": "uneven-inputs",
    "more-steps": "uneven-inputs",
    "shape": "collective-shape-mismatch",
    "dtype": "collective-dtype-mismatch",
    "root": "collective-root-mismatch",
    "threads": "collectives-from-threads",
    "wrong-group": "process-group-mismatch",
    "group-skipped": "process-group-mismatch",
    "circle": "process-group-mismatch",
    "unmatched": "p2p-deadlock",
    "stuck-device": "device-stalled",
    "stuck-link": "link-stalled",
    "unseen": "collective-stalled",
}
_CAUSE_OF_COMPARISON: dict[calls.ComparisonKind, str] = {
    "operation": "rank-conditional-collective",
    "barrier": "rank-conditional-collective",
    "size": "collective-shape-mismatch",
    "dtype": "collective-dtype-mismatch",
    "late": "rank-stalled",
    "behind": "device-stalled",
}
_ABOUT_NAN = re.compile(r"(?i)(?<![a-z])(nans?|infs?)(?![a-z])|finite|isnan|isinf")
_NEEDS_A_GPU = re.compile(
    r"diagdist cannot map|not compiled with CUDA|No CUDA GPUs|no NVIDIA driver|CUDA driver|libcuda|libnvidia|NVML"
    r"|(?i:only (supported|available|works) (on|for|with) (cuda|gpu)|requires? (a )?(cuda|gpu)"
    r"|(must|to) be (a |on )?(cuda|gpu))"
    r"|'(CPU|CUDA)' backend|not implemented for '|not (implemented|supported) (for|on) (the )?CPU|active drivers"
    r"|[Gg]loo.{0,40}(does not support|unsupported)|Cannot use ReduceOp|torch\._C' has no attribute '_cuda"
    r"|No module named '(flash_attn|triton|apex|transformer_engine|xformers|cupy|bitsandbytes|pynvml)"
)
_MAX_SILENT_CULPRITS = 3  # more are a node whose log is missing, or ranks that were stopped before they spoke
_ENOUGH_WITNESSES = 3  # with fewer, a gap between their ranks may just as well be a gap in an excerpt


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    cause: str | None = None  # None if nothing has failed, and nobody waits
    failure: RankState | None = None  # the error or death that explains the rest. A hang has none.
    culprits: tuple[RankState, ...] = ()  # the first to fail comes first
    victims: tuple[RankState, ...] = ()
    silent: tuple[int, ...] = ()
    is_likely: bool = False  # it is an inference
    divergence: Divergence | None = None  # what the histories show
    comparison: calls.Comparison | None = None  # what the numbers of single calls show
    fault: audit.Fault | None = None  # what an audit shows
    hang: "Diagnosis | None" = None  # the one that the failure has led to
    rule: str = ""

    @property
    def ranks_at_fault(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(state.rank for state in self.culprits if state.rank is not None))


Rule = Callable[[Evidence], Diagnosis | None]


def decide(evidence: Evidence) -> Diagnosis:
    for rule in RULES:
        if diagnosis := rule(evidence):
            return replace(diagnosis, rule=rule.__name__)
    return Diagnosis()


def lost_node(evidence: Evidence) -> Diagnosis | None:
    """A node no longer answers, and no rank has failed by itself."""
    if not evidence.lost or any(strength(state) == Strength.DEFINITE for state in evidence.failures):
        return None
    culprits = [replace(_only_rank(rank), host=node.host) for node in evidence.lost for rank in node.ranks]
    failed = [state for state in evidence.failures if state.rank is not None]
    waiting = [state for state in evidence.others if state.kind == "waiting"]
    return Diagnosis(
        cause="node-lost",
        culprits=tuple(culprits),
        victims=(*failed, *waiting),
        is_likely=not evidence.has_store,
    )


def wrong_values(evidence: Evidence) -> Diagnosis | None:
    """An audit shows why the job has failed or waits, which may well be on an innocent rank."""
    first = evidence.first
    fault = audit.splits(evidence.audits)
    if not fault and first and _ABOUT_NAN.search(f"{first.error} {first.stack[-300:]}"):
        fault = audit.non_finite(evidence.audits, has_failed_over_it=True)
    if fault is None:
        return None
    return Diagnosis(cause=fault.cause, culprits=tuple(map(_only_rank, fault.culprits)), fault=fault)


def beyond_the_cpu(evidence: Evidence) -> Diagnosis | None:
    """Under --on-cpu, the job has asked for something that only a GPU or NCCL has. No rank is at fault for that."""
    first = evidence.first
    if first is None or not any(node.is_on_cpu for node in evidence.nodes):
        return None
    is_sure = bool(_NEEDS_A_GPU.search(first.error))
    is_gloos = first.error.startswith("RuntimeError") and any(
        frame.file.endswith("distributed_c10d.py") for frame in first.frames[:1]
    )
    if not (is_sure or (is_gloos and not first.cause)):
        return None
    return Diagnosis(cause="on-cpu-limit", failure=first, is_likely=not is_sure)


def hidden_exception(evidence: Evidence) -> Diagnosis | None:
    """The ranks that are out of step wait in the clean-up of an exception, which so is never printed."""
    handling = tuple(state for state in evidence.others if state.handling and state.kind == "waiting")
    hang = (calls_differ(evidence) or blocked_calls(evidence)) if handling else None
    if hang is None or hang.divergence is None:
        return None
    odd, usual = hang.divergence.odd, hang.divergence.usual
    if ranks_of(handling) not in (set(odd.ranks), set(usual.ranks)) or not (odd.ranks and usual.ranks):
        return None
    return _of_waiting(evidence, cause="exception-hidden", culprits=handling)


def calls_differ(evidence: Evidence) -> Diagnosis | None:
    """The histories show calls that cannot go together. gloo aborts over that, and says why only on stderr."""
    first = evidence.first
    if first and not (is_victim(first) or is_abort(first) or first.cause in _MISMATCHES):
        return None
    if not (first or evidence.victims):
        return None
    divergence = wait_graph.conflicting_groups(evidence.histories)
    divergence = divergence or calls.find(evidence.histories, has_failed=first is not None)
    if divergence is None:
        return None
    return _from_divergence(divergence, [*evidence.victims, *evidence.failures, *evidence.others])


def last_calls_differ(evidence: Evidence) -> Diagnosis | None:
    """With no histories, the one call that is known of each rank differs in its number, operation or size."""
    first = evidence.first
    if evidence.histories or first is None or not (is_victim(first) or first.cause in _MISMATCHES):
        return None
    waiting = [
        *filter(is_victim, evidence.failures),
        *(s for s in evidence.activities if s.kind == "waiting"),
    ]
    comparison = calls.compare(waiting, [state for state in evidence.others if state.kind == "idle"])
    if comparison is None:
        return None
    at_fault = ranks_of(comparison.culprits)
    return Diagnosis(
        cause=matching.refined(_CAUSE_OF_COMPARISON[comparison.kind], evidence.conditions),
        culprits=comparison.culprits,
        victims=tuple(state for state in comparison.compared if state.rank not in at_fault),
        comparison=comparison,
        is_likely=comparison.is_likely,
    )


def reported_mismatch(evidence: Evidence) -> Diagnosis | None:
    """A rank reports that the calls differ. Either side may be the one that does, so none is blamed."""
    first = evidence.first
    if first is None or first.cause != "rank-conditional-collective":
        return None
    return Diagnosis(cause=first.cause, failure=first, victims=evidence.victims)


def own_failure(evidence: Evidence) -> Diagnosis | None:
    """A rank has raised an error of its own, or has died. The earliest is first, and those like it follow."""
    first = evidence.first
    if first is None or is_victim(first):
        return None
    key = error_key(first)
    alike = [state for state in evidence.failures if state is not first and error_key(state) == key]
    alike.sort(key=lambda state: state.rank or 0)
    cause, is_likely = _refined(first, evidence), first.may_be_caught
    if cause == gpu_memory.TOO_BIG and (memory := gpu_memory.read(first.error)):
        cause, is_likely = memory.cause, is_likely or memory.is_likely
    return Diagnosis(
        cause=cause, failure=first, culprits=(first, *alike), victims=evidence.victims, is_likely=is_likely
    )


def stale_store(evidence: Evidence) -> Diagnosis | None:
    """After a restart, every rank waits to join: each dials the address that its predecessor left in the store."""
    states = evidence.activities
    if evidence.failures or not any(node.attempt for node in evidence.nodes):
        return None
    if len(states) < max(evidence.world_size, 1) or not all(map(_is_joining, states)):
        return None
    return _of_waiting(evidence, cause="restart-stale-store")


def stopped_process(evidence: Evidence) -> Diagnosis | None:
    """A process has been stopped by a signal. If all have, somebody has paused the job, and none is at fault."""
    stopped = evidence.held_by("stopped")
    if not stopped or _has_lost_a_peer(evidence):
        return None
    if len(stopped) > 1 and len(stopped) == len(evidence.others) and not evidence.victims:
        return Diagnosis(cause="process-stopped", victims=stopped)
    return _of_waiting(evidence, cause="process-stopped", culprits=stopped)


def waits_for_requests(evidence: Evidence) -> Diagnosis | None:
    """A server has nothing to do. Its other ranks wait for the one that takes the requests."""
    serving = evidence.held_by("requests")
    if not serving or evidence.failures or evidence.held_by("exit"):
        return None
    if any(state.kind == "running" for state in evidence.others):
        return None
    return Diagnosis(cause="server-idle", victims=(*serving, *evidence.victims))


def held_lock(evidence: Evidence) -> Diagnosis | None:
    """Ranks wait for a file's lock, and the rank that holds it gets nowhere."""
    waiters = [
        state for state in evidence.held_by("lock") if state.obstacle and state.obstacle.holder is not None
    ]
    holding = {state.obstacle.holder for state in waiters if state.obstacle}
    holders = [state for state in (*evidence.victims, *evidence.others) if state.rank in holding]
    if not holders or any(state.kind == "running" for state in holders) or _has_lost_a_peer(evidence):
        return None
    culprits = _one_for_each_rank([state for state in holders if state not in waiters] or holders)
    victims = [state for state in (*waiters, *evidence.victims) if state.rank not in ranks_of(culprits)]
    return Diagnosis(cause="lock-deadlock", culprits=culprits, victims=_one_for_each_rank(victims))


def stale_build_lock(evidence: Evidence) -> Diagnosis | None:
    """Ranks wait for an extension to be built, and no rank is free to build it."""
    waiters = _all_that_are_not_victims(evidence, "build-lock")
    if not waiters:
        return None
    return Diagnosis(cause="build-lock-stale", victims=(*waiters, *evidence.victims), silent=evidence.silent)


def missing_key(evidence: Evidence) -> Diagnosis | None:
    """Ranks wait for a key of the store, and no rank is free to set it."""
    waiters = _all_that_are_not_victims(evidence, "store-key")
    if not waiters or evidence.silent:
        return None
    return Diagnosis(cause="store-key-missing", victims=_one_for_each_rank([*waiters, *evidence.victims]))


def never_joined(evidence: Evidence) -> Diagnosis | None:
    """All ranks that have called rank 0 wait to join the group, and the others have never called."""
    if not (evidence.silent and any(node.has_all_callers for node in evidence.nodes)):
        return None
    if any(not _is_joining(state) for state in evidence.activities):
        return None
    diagnosis = _of_waiting(
        evidence, cause="rank-never-joined", culprits=tuple(map(_only_rank, evidence.silent))
    )
    return replace(diagnosis, silent=())


def held_exception(evidence: Evidence) -> Diagnosis | None:
    """The rank that the others wait for has stalled over an exception, which a pool or a thread keeps."""
    hang = None if evidence.failures else absent_rank(evidence)
    if hang is None:
        return None
    idle = {state.rank for state in hang.culprits if state.kind == "idle"}
    holders = [node for node in evidence.nodes if any(state.rank in idle for state in node.held)]
    held = [state for node in holders for state in node.held if state.rank in idle]
    root = own_failure(Evidence.of_states(held))
    if root is None:
        return None
    if any(node.is_held_by_pool for node in holders):
        hang = replace(hang, cause="pool-swallows-exception")
    return replace(root, hang=hang)


def blocked_calls(evidence: Evidence) -> Diagnosis | None:
    """The histories show ranks that wait for each other, for a device or a link, or for ranks that are not seen."""
    divergence = evidence.blockage
    if divergence is None or divergence.kind == "absent" or _has_lost_a_peer(evidence):
        return None
    if divergence.kind == "unseen" and silent_ranks(evidence):
        return None
    return replace(_from_divergence(divergence, evidence.victims), silent=evidence.silent)


def absent_rank(evidence: Evidence) -> Diagnosis | None:
    """Ranks wait for one that is in no collective: it has stalled, is slow, or has left."""
    if not evidence.victims:
        return None
    suspects, divergence = evidence.described, evidence.blockage
    if divergence and divergence.kind == "absent":
        suspects = [state for state in suspects if state.rank in divergence.culprits]
    else:
        divergence = None
    if any(
        state.kind == "running" for state in suspects
    ):  # those that wait for a lock or a request wait for it
        suspects = [s for s in suspects if not s.is_held_by("lock", "build-lock", "store-key", "requests")]
    causes = {"idle": "rank-stalled", "running": "slow-rank-timeout", "finished": "rank-left-early"}
    for kind in ["finished"] if _has_lost_a_peer(evidence) else causes:
        culprits = tuple(state for state in suspects if state.kind == kind)
        if not culprits:
            continue
        cause = causes[kind]
        if kind == "idle" and all(is_in_data_loader(state.frames) for state in culprits):
            cause = "dataloader-stalled"
        elif all(state.is_held_by("disk") for state in culprits):
            cause = "disk-stalled"
        elif all(state.is_held_by("exit") for state in culprits):
            cause = "rank-left-early"
        is_likely = any(state.is_doubtful for state in culprits)
        return _of_waiting(
            evidence, cause=cause, culprits=culprits, divergence=divergence, is_likely=is_likely
        )
    return None


def stacks_differ(evidence: Evidence) -> Diagnosis | None:
    """The ranks wait in collectives of different names. Lines are not compared: one wait can block on any."""
    if _has_lost_a_peer(evidence):
        return None
    named = []
    for state in evidence.victims:
        if state.collective and state.collective.name and not is_numbered(state):
            named.append((state, state.collective.name))
    counts = Counter(name for _, name in named)
    if len(counts) < 2:
        return None
    most = max(counts.values())
    culprits = tuple(state for state, name in named if counts[name] < most)
    if evidence.first and not culprits:
        return None
    return _of_waiting(evidence, cause="rank-conditional-collective", culprits=culprits)


def silent_ranks(evidence: Evidence) -> Diagnosis | None:
    """All ranks but a few have timed out in one collective of the default group. They likely waited for those."""
    first, heard = evidence.first, ranks_of(evidence.victims)
    if first is None or first.cause != "collective-timeout" or not heard:
        return None
    calls = {(call.sequence, call.group or "0") for state in evidence.victims if (call := state.collective)}
    if len(calls) > 1 or any(group != "0" for _, group in calls):
        return None
    silent = set(evidence.silent)
    most = min(max(len(heard) // 3, 1), _MAX_SILENT_CULPRITS)
    if len(heard) < _ENOUGH_WITNESSES:
        if not silent <= evidence.known_ranks | set(range(evidence.world_size)):
            return None
    elif min(evidence.known_ranks) <= _MAX_SILENT_CULPRITS:  # or else the lower ranks are another node's
        silent.update(range(min(evidence.known_ranks)))
    if not 0 < len(silent) <= most:
        return None
    ranks = tuple(sorted(silent))
    diagnosis = victims_error(evidence)
    return diagnosis and replace(
        diagnosis, culprits=tuple(map(_only_rank, ranks)), silent=ranks, is_likely=True
    )


def victims_error(evidence: Evidence) -> Diagnosis | None:
    """Ranks have timed out or lost a peer, and nothing shows who is at fault."""
    first = evidence.first
    if first is None:
        return None
    return Diagnosis(
        cause=_refined(first, evidence), failure=first, victims=evidence.victims, silent=evidence.silent
    )


def all_wait(evidence: Evidence) -> Diagnosis | None:
    """Ranks wait, and nothing shows for whom."""
    if not evidence.victims:
        return None
    is_joining = any(map(_is_joining, evidence.victims))
    return _of_waiting(evidence, cause="rendezvous-stalled" if is_joining else "collective-stalled")


def stalled_exit(evidence: Evidence) -> Diagnosis | None:
    """A process has come to the end of its code, and something keeps it from exiting."""
    leaving = evidence.held_by("exit")
    if not (leaving and evidence.is_idle):
        return None
    return Diagnosis(cause="exit-stalled", culprits=leaving)


def idle_job(evidence: Evidence) -> Diagnosis | None:
    """Nothing works, and no rank waits for another. Ranks stand out if a disk holds them, or all others have ended."""
    if not evidence.is_idle:
        return None
    idle = tuple(state for state in evidence.others if state.kind == "idle")
    if on_disk := evidence.held_by("disk"):
        return Diagnosis(
            cause="disk-stalled", culprits=on_disk, victims=tuple(s for s in idle if s not in on_disk)
        )
    finished = tuple(state for state in evidence.others if state.kind == "finished")
    if finished and ranks_of(idle):
        return Diagnosis(cause="job-idle", culprits=idle, victims=finished, silent=evidence.silent)
    return Diagnosis(cause="job-idle", victims=idle, silent=evidence.silent)


# From the evidence that explains most to that which explains least.
RULES: tuple[Rule, ...] = (
    lost_node,
    wrong_values,
    beyond_the_cpu,
    hidden_exception,
    calls_differ,
    last_calls_differ,
    reported_mismatch,
    own_failure,
    stopped_process,
    stale_store,
    never_joined,
    held_lock,
    stale_build_lock,
    missing_key,
    waits_for_requests,
    blocked_calls,
    held_exception,
    absent_rank,
    stacks_differ,
    silent_ranks,
    victims_error,
    all_wait,
    stalled_exit,
    idle_job,
)


def _of_waiting(evidence: Evidence, culprits: tuple[RankState, ...] = (), **fields: Any) -> Diagnosis:
    """A diagnosis in which all that wait, but for the culprits, are victims."""
    at_fault = set(map(id, culprits))
    victims = _one_for_each_rank(state for state in evidence.victims if id(state) not in at_fault)
    return Diagnosis(culprits=culprits, victims=victims, silent=evidence.silent, **fields)


def _all_that_are_not_victims(evidence: Evidence, obstacle: str) -> tuple[RankState, ...]:
    """Those that this holds up, provided that every other rank waits or has ended."""
    free = [state for state in evidence.others if state.kind in ("idle", "running")]
    if _has_lost_a_peer(evidence) or not all(state.is_held_by(obstacle) for state in free):
        return ()
    return evidence.held_by(obstacle)


def _from_divergence(divergence: Divergence, states: Sequence[RankState]) -> Diagnosis:
    """Of a rank's states, the first is taken."""
    by_rank = {state.rank: state for state in reversed(states) if state.rank is not None}
    culprits = [by_rank.pop(rank, _only_rank(rank)) for rank in divergence.culprits]
    victims = [state for _, state in sorted(by_rank.items()) if state.kind == "waiting" or state.has_failed]
    cause = _CAUSE_OF_DIVERGENCE[divergence.kind]
    if divergence.kind == "missing" and divergence.usual.entry and divergence.usual.entry.call.is_backward:
        cause = "uneven-inputs"
    return Diagnosis(cause=cause, culprits=tuple(culprits), victims=tuple(victims), divergence=divergence)


def _refined(failure: RankState, evidence: Evidence) -> str:
    return matching.refined(failure.cause or "worker-exception", evidence.conditions)


def _has_lost_a_peer(evidence: Evidence) -> bool:
    return evidence.first is not None and not is_timeout(evidence.first)


def _is_joining(state: RankState) -> bool:
    return state.collective is not None and state.collective.name in JOINING


def _only_rank(rank: int) -> RankState:
    """The state of a rank of which nothing is known but that it exists."""
    return RankState(process=f"rank {rank}", rank=rank)


def _one_for_each_rank(states: Iterable[RankState]) -> tuple[RankState, ...]:
    """Each rank's first state. A rank that times out reports that, and then aborts."""
    first: dict[Hashable, RankState] = {}
    for state in states:
        first.setdefault((state.process, state.file) if state.rank is None else state.rank, state)
    return tuple(first.values())
