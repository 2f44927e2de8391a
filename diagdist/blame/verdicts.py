"""Whether what a watched job shows is a hang, only a long wait, or a failure, and which of two verdicts stands."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from diagdist.blame import results, sentences
from diagdist.blame.decide import decide
from diagdist.blame.evidence import Evidence
from diagdist.model.report import RankState, Result

LONG_WAIT_SECONDS = 10  # a shorter wait may be an ordinary one
_MEASURING_SECONDS = 2  # by which the end of work can be seen later than the start of a wait
_UNSURE = "So short a look cannot tell that from one long computation"

VerdictKind = Literal["nothing", "notice", "hung", "failed"]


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
    """`quiet` is the time since anything worked, and `limit` is --hang-after."""
    if waited < limit:
        return "nothing"
    if quiet >= limit:
        return "hung"
    # Work that ended as the wait began is no sign of life, and such a job will soon count as hung.
    has_worked_meanwhile = quiet < min(limit / 2, waited - _MEASURING_SECONDS)
    return "notice" if has_worked_meanwhile else "nothing"


def of_running_job(evidence: Evidence, limit: float) -> Verdict:
    """For one node or for many."""
    if any(node.failures for node in evidence.nodes):
        return of_ended_job(evidence, limit)
    kind = kind_of_wait(evidence.waited, min(node.quiet for node in evidence.nodes), limit)
    found = results.of_job(evidence, "job") if kind != "nothing" else []
    if not found:
        return Verdict(kind="nothing")
    if kind == "notice":
        found = [replace(found[0], status="warn")]
    return Verdict(kind=kind, results=tuple(found), hosts=_hosts(found, evidence))


def of_ended_job(evidence: Evidence, limit: float) -> Verdict:
    """If it was only stopped from outside, a long wait is the verdict."""
    evidence = replace(evidence, are_waits_long=evidence.waited >= min(LONG_WAIT_SECONDS, limit))
    if not evidence.has_store and evidence.first and evidence.first.cause == "job-stopped":
        evidence = replace(evidence, lost=())  # the store's node was stopped like this one
    found = results.of_job(evidence, "job")
    return Verdict(kind="failed", results=tuple(found), hosts=_hosts(found, evidence))


def is_deadlock(evidence: Evidence) -> bool:
    """Whether the waits can never end, since no rank that is waited for is free to come."""
    diagnosis = decide(evidence)
    if diagnosis.divergence and diagnosis.divergence.kind in ("unseen", "stuck-device", "stuck-link"):
        return False
    is_settled = all(state.kind not in ("idle", "running", "unknown") for state in evidence.others)
    return diagnosis.cause is not None and is_settled and not diagnosis.silent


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
