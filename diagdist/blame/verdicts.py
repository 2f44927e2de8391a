"""Whether what a watched job shows is a hang, only a long wait, or a failure, and which of two verdicts stands."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from diagdist.blame import audit, coverage, results, sentences
from diagdist.blame.decide import decide
from diagdist.blame.evidence import Evidence
from diagdist.model.report import RankState, Result

LONG_WAIT_SECONDS = 10  # a shorter wait may be an ordinary one
DEADLOCK_SECONDS = 8  # after which waits that can never end are reported
_MEASURING_SECONDS = 2  # by which the end of work can be seen later than the start of a wait
_UNSURE = "So short a look cannot tell that from one long computation"

# A deadlock is proven early. It counts as hung, and so may be ended, only after --hang-after.
VerdictKind = Literal["nothing", "notice", "deadlock", "hung", "failed", "audited"]
# By these causes, the ranks' waits cannot end, provided that no rank is free to act.
_PROVEN = (
    "rank-conditional-collective",
    "uneven-inputs",
    "collective-shape-mismatch",
    "collective-dtype-mismatch",
    "collective-root-mismatch",
    "collectives-from-threads",
    "process-group-mismatch",
    "p2p-deadlock",
    "rank-left-early",
    "exception-hidden",
    "lock-deadlock",
    "store-key-missing",
)


@dataclass(frozen=True, kw_only=True)
class Verdict:
    kind: VerdictKind
    results: tuple[Result, ...] = ()
    hosts: tuple[str, ...] = ()  # those that the results may name
    readers: int = 0  # the nodes that took part through the store

    @property
    def is_shared(self) -> bool:
        return self.readers > 0


def kind_of_wait(waited: float, quiet: float, limit: float) -> VerdictKind:
    """The most that these times allow. `quiet` is since anything worked, and `limit` is --hang-after."""
    if quiet >= limit and (waited >= limit or not waited):
        return "hung"
    if waited < limit:
        is_early = min(waited, quiet) >= DEADLOCK_SECONDS and limit > 2 * DEADLOCK_SECONDS
        return "deadlock" if is_early else "nothing"
    # Work that ended as the wait began is no sign of life, and such a job will soon count as hung.
    has_worked_meanwhile = quiet < min(limit / 2, waited - _MEASURING_SECONDS)
    return "notice" if has_worked_meanwhile else "nothing"


def of_running_job(evidence: Evidence, limit: float) -> Verdict:
    """For one node or for many."""
    if evidence.is_audit_over:
        return of_audit(evidence)
    if any(node.failures for node in evidence.nodes):
        return of_ended_job(evidence, limit)
    if any(each.end == "held" for node in evidence.nodes for each in node.audits):
        return Verdict(kind="nothing")
    kind = kind_of_wait(evidence.waited, evidence.quiet, limit)
    if kind == "deadlock" and not is_deadlock(evidence):
        kind = "nothing"
    if kind == "hung" and _may_be_meant(evidence):
        kind = "notice"
    found = results.of_job(evidence, "job") if kind != "nothing" else []
    if not found:
        return Verdict(kind="nothing")
    if kind == "notice":
        found = [replace(found[0], status="warn")]
    return Verdict(kind=kind, results=tuple(found), hosts=_hosts(found, evidence))


def of_ended_job(evidence: Evidence, limit: float) -> Verdict:
    """If it was only stopped from outside, a long wait is the verdict."""
    if evidence.first and evidence.is_audit_over:
        return of_audit(evidence)
    is_long = evidence.waited >= min(LONG_WAIT_SECONDS, limit) or evidence.quiet >= LONG_WAIT_SECONDS
    evidence = replace(evidence, are_waits_long=is_long)
    if not evidence.has_store and evidence.first and evidence.first.cause == "job-stopped":
        evidence = replace(evidence, lost=())  # the store's node was stopped like this one
    found = results.of_job(evidence, "job")
    return Verdict(kind="failed", results=tuple(found), hosts=_hosts(found, evidence))


def of_audit(evidence: Evidence) -> Verdict:
    """For a job that has not failed, and has come as far as it will."""
    found = [results.of_fault(fault, evidence) for fault in audit.faults(evidence.audits)]
    found += coverage.of_audit(evidence, has_fault=bool(found))
    return Verdict(kind="audited", results=tuple(found), hosts=_hosts(found, evidence))


def is_deadlock(evidence: Evidence) -> bool:
    """Whether the waits can never end, since no rank that is waited for is free to come."""
    diagnosis = decide(evidence)
    if diagnosis.cause not in _PROVEN or diagnosis.silent or diagnosis.rule == "stacks_differ":
        return False
    free = [state for state in evidence.others if state.kind in ("idle", "running", "unknown")]
    if not all(state.is_held_by("lock", "store-key", "exit") for state in free):
        return False
    if diagnosis.cause == "store-key-missing":  # which a helper may set, if every rank waits for it
        return any(not state.obstacle for state in evidence.victims)
    # NCCL connects two ranks at their first message, which can take a while.
    halves = {
        (entry.call.name, history.rank, entry.call.peer)
        for history in evidence.histories.values()
        for entry in history.unfinished
        if entry.call.channel.backend == "nccl"
    }
    return not any(name == "send" and ("recv", peer, rank) in halves for name, rank, peer in halves)


def _may_be_meant(evidence: Evidence) -> bool:
    """Whether a job that does nothing may be well: it is a server, is paused, or has work that is not seen."""
    diagnosis = decide(evidence)
    if diagnosis.cause == "server-idle" or (diagnosis.cause == "process-stopped" and not diagnosis.culprits):
        return True
    if diagnosis.rule != "idle_job" and evidence.victims:
        return False
    is_whole = evidence.world_size > 0 and not evidence.silent
    if diagnosis.cause == "exit-stalled":
        return bool(evidence.silent)
    return (
        not is_whole
        or bool(evidence.held_by("device"))
        or not any(s.rank is not None for s in (*diagnosis.culprits, *diagnosis.victims))
    )


def does_hang_stand(hang: Verdict, ending: Verdict) -> bool:
    """For a job that was left running as hung, and has now ended, most likely because somebody ended it."""
    if hang.is_shared or not ending.results:
        return True
    root = ending.results[0]
    return root.cause not in ("worker-exception", "worker-crashed") and root.id != "job.hang"


def of_bundles(evidence: Evidence, agreed: Sequence[Result], has_all_nodes: bool) -> Sequence[Result]:
    """`agreed` is what the nodes found while the job ran.

    That knew of the nodes that have left no bundle. It also came before they ended a hung job, after which a
    node's view may only show a rank that has lost its peer.
    """
    found = of_ended_job(evidence, limit=1).results
    if not agreed:
        return found
    has_lost_the_culprit = agreed[0].status == "fail" and not (found and found[0].culprits)
    return agreed if has_lost_the_culprit or not has_all_nodes else found


def of_short_look(states: Sequence[RankState], spinning: Sequence[RankState], is_moving: bool) -> Result:
    """For a job that was looked at for seconds. Those that are `spinning` ran at full speed on one line."""
    evidence = Evidence.of_states(states)
    diagnosis = decide(evidence)
    if diagnosis.cause and not is_moving:
        result = results.of_hang(diagnosis, evidence, "job")
        is_sure = diagnosis.cause != "slow-rank-timeout" and (diagnosis.culprits or not spinning)
        return result if is_sure else results.with_sentence(replace(result, status="warn"), _UNSURE)
    result = Result(id="job.hang", status="pass", summary="", evidence=results.as_evidence(states))
    if spinning:
        summary = f"{sentences.story(spinning)}, at full speed and on the same line at every look. {_UNSURE}"
        return results.with_cause(replace(result, status="warn", summary=summary), "stack-unchanged")
    why = "it is computing" if is_moving else "no rank waits in a collective"
    return replace(result, summary=f"the job does not look hung, since {why}. Now {sentences.story(states)}")


def _hosts(found: Sequence[Result], evidence: Evidence) -> tuple[str, ...]:
    named = {result.host for result in found} | {state.host for result in found for state in result.evidence}
    return tuple(sorted(filter(None, named | {node.host for node in evidence.lost[:100]})))
