"""Turn a diagnosis into results, and results into a report."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import diagdist
from diagdist import causes
from diagdist.blame import audit, frameworks, sentences, timelines
from diagdist.blame.decide import Diagnosis, decide
from diagdist.blame.evidence import Evidence
from diagdist.blame.failures import Strength, error_key, is_victim, ranks_of, strength
from diagdist.causes import gpu_memory
from diagdist.model import stacks
from diagdist.model.report import (
    SCHEMA,
    Environment,
    Fix,
    Frame,
    RankState,
    Report,
    Result,
    Status,
    rank_ranges,
)
from diagdist.report.wording import abbreviate, list_ranges, name_processes, name_ranks

MAX_FOLLOWERS = 12
MAX_ALIKE = 4  # more processes than this in one state share an item of evidence
_BARRIER_FIX = Fix(
    "This looks like a barrier, where the ranks usually wait for one that prepares data, evaluates or saves a "
    "checkpoint. If so, make that faster, or raise the timeout of init_process_group.",
    id="barrier.1",
)
_TRANSPORT_FIXES = (
    Fix(
        "The very first collective never ended, which points to the transport. On one machine, try "
        "NCCL_P2P_DISABLE=1, and if that helps, have PCIe ACS and the IOMMU checked.",
        variables={"NCCL_P2P_DISABLE": "1"},
        id="first-collective.1",
    ),
    Fix("Between machines, check NCCL_SOCKET_IFNAME, and try NCCL_IB_DISABLE=1.", id="first-collective.2"),
)


def of_job(evidence: Evidence, family: str) -> list[Result]:
    """The root cause, what else it could be, and what followed. Empty if nothing is wrong."""
    diagnosis = decide(evidence)
    groups: dict[Hashable, list[RankState]] = {}
    for state in evidence.all_failures:
        if not evidence.is_stopped_hang or state.cause == "job-stopped":
            groups.setdefault(error_key(state), []).append(state)
    alike: Sequence[RankState] = []
    if diagnosis.cause is None:
        return []
    if diagnosis.cause == "node-lost":
        return [_of_lost_nodes(diagnosis, evidence)]
    if failure := diagnosis.failure:
        alike = groups.pop(error_key(failure), []) or diagnosis.culprits
        root = _of_failure(diagnosis, failure, alike, family)
        found = [root, *_alternatives(root, failure, evidence)]
    elif diagnosis.fault:
        found = [of_fault(diagnosis.fault, evidence)]
    else:
        found = [of_hang(diagnosis, evidence, family)]
    if diagnosis.hang:
        hang = of_hang(diagnosis.hang, evidence, family)
        has_own_fix = diagnosis.hang.cause == "pool-swallows-exception"
        found.append(hang if has_own_fix else replace(hang, due_to=found[0].id))
    root_logs = {state.file for state in alike}
    for number, group in enumerate(itertools.islice(groups.values(), MAX_FOLLOWERS), 1):
        first = group[0]
        follower = replace(of_state(first, family, "fail"), details=_seen_on(group))
        if any(follower.id == result.id for result in found):
            follower = replace(follower, id=f"{follower.id}-{number}")
        # Between two logs there is no order, so a definite error in another one stands by itself.
        is_apart = alike and first.file and first.file not in root_logs
        if not (is_apart and first.stack and strength(first) == Strength.DEFINITE):
            is_own = strength(first) != Strength.FOLLOWS and not is_victim(first) and first.kind == "raised"
            follower = replace(follower, due_to=found[0].id, may_be_unrelated=is_own)
        found.append(follower)
    others = [fault for fault in audit.faults(evidence.audits) if fault.cause != diagnosis.cause]
    return [*found, *(of_fault(fault, evidence) for fault in others)]


def of_fault(fault: audit.Fault, evidence: Evidence) -> Result:
    site, rank = fault.site, fault.culprits[0] if fault.culprits else None
    result = Result(
        id=f"job.{fault.cause}",
        status="fail",
        summary="; ".join(fault.sentences),
        sentences=fault.sentences,
        rank=rank,
        host=next((node.host for node in evidence.nodes if rank in node.ranks), None),
        culprits=fault.culprits,
        site=Frame(site.file, site.line, site.function) if site else None,
        topic=fault.topic,
        is_likely=fault.is_likely,
    )
    return with_cause(result, fault.cause)


def of_hang(diagnosis: Diagnosis, evidence: Evidence, family: str) -> Result:
    """The result for ranks that wait, or have waited until they gave up."""
    states = [*diagnosis.culprits, *diagnosis.victims]
    loaders = _loaders(diagnosis, evidence)
    seconds = 0 if evidence.failures else evidence.waited or evidence.quiet
    summary, said = _describe_hang(diagnosis, evidence, seconds)
    result = Result(
        id=f"{family}.hang",
        status="fail",
        summary=summary,
        sentences=tuple(said),
        site=_site_of_hang(diagnosis, loaders),
        evidence=(*as_evidence(loaders), *as_evidence(states)),
        hung_after=round(seconds, 1) or None,
        at=min((node.waits_since for node in evidence.nodes if node.waits_since), default=None),
        silent=rank_ranges(diagnosis.silent),
        is_likely=diagnosis.is_likely,
        topic=_topic_of_hang(diagnosis),
    )
    if loaders:
        result = with_sentence(result, sentences.story(loaders[:1]))
    if diagnosis.silent and not (diagnosis.divergence and diagnosis.divergence.kind == "unseen"):
        result = with_sentence(result, f"Nothing is known here of {name_ranks(diagnosis.silent)}")
    if logged := next((state for state in states if state.line), None):
        result = replace(result, file=logged.file, line=logged.line)
    if diagnosis.divergence:
        found, first_difference = timelines.timelines(diagnosis.divergence, evidence.histories)
        result = replace(result, timelines=found, first_difference=first_difference if found else None)
    return with_cause(with_culprits(result, diagnosis), diagnosis.cause)


def _describe_hang(diagnosis: Diagnosis, evidence: Evidence, seconds: float) -> tuple[str, list[str]]:
    """The summary, and the sentences that a finding shows. Those leave the culprit's line to its own field."""
    divergence, culprits = diagnosis.divergence, diagnosis.culprits
    # A rank that never came is best described by its stack.
    is_seen = all(state.frames or state.kind == "finished" for state in culprits)
    if diagnosis.comparison:
        said = sentences.describe_comparison(diagnosis.comparison)
        return "; ".join(said), said
    if divergence and not (divergence.kind == "absent" and is_seen):
        said = sentences.describe_divergence(divergence, evidence.histories)
        return "; ".join(said), said
    if diagnosis.cause == "exception-hidden":
        raised = f"{culprits[0].process} has raised {sentences.describe_error(culprits[0].handling)}"
        said = [raised, *sentences.clauses([*culprits, *diagnosis.victims])]
        return "; ".join(said), said
    if diagnosis.cause == "rank-never-joined":
        joined = f"{len(diagnosis.victims)} of {evidence.world_size} ranks have joined"
        said = [
            joined,
            f"{name_ranks(diagnosis.ranks_at_fault)} never did",
            *sentences.clauses(diagnosis.victims),
        ]
        return "; ".join(said), said
    summary = sentences.story([*culprits, *diagnosis.victims])
    first = culprits[0] if len(culprits) == 1 else None
    has_own_field = first and first.frames and not (first.collective or first.obstacle) and diagnosis.victims
    said = sentences.clauses(diagnosis.victims if has_own_field else [*culprits, *diagnosis.victims])
    return f"for {seconds:.0f} s, {summary}" if seconds else summary, said


def _site_of_hang(diagnosis: Diagnosis, loaders: Sequence[RankState]) -> Frame | None:
    divergence = diagnosis.divergence
    if divergence and divergence.kind != "absent":
        return timelines.guilty_site(divergence)
    for state in (*loaders, *diagnosis.culprits[:1]):
        if state.frames:
            return stacks.shown_frame(state.frames)
    # With no rank at fault, it is the line at which all stand that are in no collective.
    standing = [
        state for state in diagnosis.victims if state.frames and (state.obstacle or state.kind == "idle")
    ]
    sites = {stacks.shown_frame(state.frames) for state in standing}
    return sites.pop() if len(sites) == 1 else None


def _topic_of_hang(diagnosis: Diagnosis) -> str:
    if diagnosis.culprits and all(
        s.kind == "running" and frameworks.is_saving(s.frames) for s in diagnosis.culprits
    ):
        return "saving"
    divergence = diagnosis.divergence
    sides = (divergence.odd, divergence.usual) if divergence else ()
    return frameworks.topic_of(side.entry.call.stack for side in sides if side.entry)


def _loaders(diagnosis: Diagnosis, evidence: Evidence) -> list[RankState]:
    """A rank that waits for its data loader only stands in a queue. The loader's workers show why."""
    if diagnosis.cause != "dataloader-stalled":
        return []
    rank = diagnosis.culprits[0].rank
    return [
        replace(state, rank=None) for node in evidence.nodes for state in node.loaders if state.rank == rank
    ]


def _of_lost_nodes(diagnosis: Diagnosis, evidence: Evidence) -> Result:
    hosts = abbreviate(list(dict.fromkeys(node.host for node in evidence.lost)))
    how = "no longer answers" if evidence.has_store else "held the job's store, which no longer answers"
    result = Result(
        id="job.node-lost",
        status="fail",
        summary=f"{hosts}, with {name_ranks(diagnosis.ranks_at_fault)}, {how}",
        is_likely=diagnosis.is_likely,
        evidence=as_evidence(diagnosis.victims),
    )
    return with_cause(with_culprits(result, diagnosis), diagnosis.cause)


def of_straggler(
    ranks: Sequence[int], share: float, waits: int, places: Sequence[tuple[Frame, float]], is_saving: bool
) -> Result:
    """The slowest rank comes first, and `places` are where it was meanwhile, with each one's share."""
    summary = f"the other ranks waited for {name_ranks(ranks)} during {share:.0%} of the job, at {waits} or more steps"
    result = Result(id="job.straggler", status="warn", summary=summary, rank=ranks[0], culprits=tuple(ranks))
    if places:
        shares = ", ".join(f"{part:.0%} in {sentences.describe_site(frame)}" for frame, part in places)
        result = with_sentence(
            replace(result, site=places[0][0]), f"Rank {ranks[0]} spent that time {shares}"
        )
    return with_cause(replace(result, topic="saving" if is_saving else ""), "straggler")


def of_earlier_attempt(failures: Sequence[RankState], attempt: int, attempts: int) -> list[Result]:
    """Why the job was restarted. That did not end it, so it is a warning."""
    failure = decide(Evidence.of_states(failures)).failure
    if failure is None:
        return []
    result = of_state(failure, "job", "warn")
    summary = f"this ended attempt {attempt} of {attempts}: {result.summary}"
    return [replace(result, id=f"job.attempt-{attempt}", summary=summary)]


def of_cut_logs(names: Sequence[str], has_cause: bool) -> Result:
    """A log whose end is missing never passes. If it shows a cause all the same, this is only a note."""
    summary = f"{abbreviate(names, 3)}: the file is cut short, so the end of the log is missing"
    note = Result(id="log.cut-short", status="skip", summary=summary)
    return note if has_cause else with_cause(replace(note, status="fail"), "log-cut-short")


def from_another_node(result: Result) -> Result:
    """Only its words are taken. The fixes come from this node's catalogue."""
    cause = result.cause if result.is_problem and result.cause in causes.catalogue() else None
    return with_cause(replace(result, reproducer=None, context=None), cause)


def with_sentence(result: Result, sentence: str) -> Result:
    said = result.sentences or (result.summary,)
    joint = ". " if sentence[0].isupper() else "; "
    return replace(result, summary=f"{result.summary}{joint}{sentence}", sentences=(*said, sentence))


def of_state(state: RankState, family: str, status: Status) -> Result:
    """The result for one error or death, by itself."""
    cause = state.cause or "worker-exception"
    result = Result(
        id=f"{family}.{cause}",
        status=status,
        summary=sentences.describe_failure(state),
        rank=state.rank,
        host=state.host,
        file=state.file,
        line=state.line,
        site=stacks.own_frame(state.frames),
        at=state.at,
        evidence=(sentences.with_stage(state) if state.stack_age else state,) if state.stack else (),
        topic="not-memory" if state.memory and state.memory.oom_kills == 0 else "",
    )
    return with_cause(result, cause)


def with_cause(result: Result, cause: str | None) -> Result:
    return replace(result, cause=cause, fixes=_fixes(cause, result) if cause else ())


def with_culprits(result: Result, diagnosis: Diagnosis) -> Result:
    ranks = diagnosis.ranks_at_fault
    first = next((state for state in diagnosis.culprits if state.rank is not None), None)
    if first is None:
        return result
    return replace(result, rank=first.rank, host=first.host, culprits=ranks)


def as_evidence(states: Sequence[RankState]) -> tuple[RankState, ...]:
    """The states with their labels. A crowd in one state becomes one item."""
    groups: dict[Hashable, list[RankState]] = {}
    for state in map(sentences.with_stage, states):
        if (state.kind in ("unknown", "raised") or state.file) and not state.frames:
            continue
        groups.setdefault((state.kind, state.stage, state.frames), []).append(state)
    items: list[RankState] = []
    for alike in groups.values():
        if len(alike) > MAX_ALIKE:
            items.append(replace(alike[0], process=name_processes(alike), rank=None, host=None))
        else:
            items += alike
    return tuple(items)


def build_report(
    command: str,
    results: Sequence[Result],
    environment: Environment,
    seconds: float,
    hosts: Sequence[str] = (),
) -> Report:
    """The report of one command, with the catalogue's words and action for each cause."""
    named = dict.fromkeys(result.cause for result in results if result.cause)
    known = (causes.catalogue()[cause].cause for cause in named if cause in causes.catalogue())
    return Report(
        schema=SCHEMA,
        environment=environment,
        results=tuple(map(_completed, results)),
        causes=tuple(known),
        diagdist=diagdist.__version__,
        seconds=round(seconds, 2),
        command=command,
        hosts=tuple(hosts),
    )


def _completed(result: Result) -> Result:
    """With `culprits` and `action`. What only followed a job's root cause has neither."""
    if not result.is_problem or (result.due_to and result.is_about_a_job):
        return replace(result, culprits=(), action=None)
    entry = causes.catalogue().get(result.cause) if result.cause else None
    culprits = () if result.rank is None else result.culprits or (result.rank,)
    return replace(result, culprits=culprits, action=entry.action if entry else None)


def _of_failure(diagnosis: Diagnosis, failure: RankState, alike: Sequence[RankState], family: str) -> Result:
    result = of_state(replace(failure, cause=diagnosis.cause), family, "fail")
    if diagnosis.cause == "on-cpu-limit":
        return replace(result, rank=None, host=None, is_likely=diagnosis.is_likely)
    if diagnosis.culprits and not is_victim(failure):
        details = _seen_on(alike)
        if failure.cause == gpu_memory.TOO_BIG and (memory := gpu_memory.read(failure.error)):
            details["GPU memory"] = memory.summary
        return replace(with_culprits(result, diagnosis), details=details, is_likely=diagnosis.is_likely)
    result = replace(result, site=None)  # a victim's line is not at fault
    result = replace(result, fixes=(*_fixes_for_the_call(diagnosis), *result.fixes))
    reported_by, silent = rank_ranges(ranks_of(alike)), rank_ranges(diagnosis.silent)
    if not reported_by:
        return result
    details = {"reported by": list_ranges(reported_by)}
    if silent:
        details["not reported by"] = list_ranges(silent)
    result = replace(result, rank=None, host=None, reported_by=reported_by, silent=silent, details=details)
    return replace(with_culprits(result, diagnosis), is_likely=diagnosis.is_likely)


def _fixes_for_the_call(diagnosis: Diagnosis) -> tuple[Fix, ...]:
    calls = {(call.sequence, call.elements) for state in diagnosis.victims if (call := state.collective)}
    if len(calls) != 1:
        return ()
    [(sequence, elements)] = calls
    if sequence == 1 and not diagnosis.culprits:
        return _TRANSPORT_FIXES
    return (_BARRIER_FIX,) if elements == 1 else ()


def _alternatives(root: Result, failure: RankState, evidence: Evidence) -> Iterator[Result]:
    for alternative in causes.catalogue()[root.cause].maybe if root.cause else ():
        if (
            evidence.conditions >= {each.pattern for each in alternative.when}
            and alternative.says in failure.error
        ):
            entry = causes.catalogue()[alternative.cause]
            how_to_tell = entry.check or entry.candidates[0].fix.text
            yield Result(
                id=f"maybe.{entry.id}",
                status="skip",
                summary=f"{entry.cause.title}. {how_to_tell}",
                cause=entry.id,
                due_to=root.id,
            )


def _seen_on(states: Sequence[RankState]) -> dict[str, str]:
    ranks = ranks_of(states)
    return {"ranks": list_ranges(rank_ranges(ranks))} if len(ranks) > 1 else {}


def _fixes(cause: str, result: Result) -> tuple[Fix, ...]:
    """Advice on the result's topic replaces the general advice. A fix that the doctor tries suits a job too."""
    entry = causes.catalogue()[cause]
    on_topic = tuple(each.fix for each in entry.candidates if f"topic.{result.topic}" in each.checks)
    return on_topic or entry.fixes(result.id) or entry.fixes("launch.static")
