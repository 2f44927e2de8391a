"""Say what an audit has compared, and what it could not. Having seen nothing is no pass."""

from collections.abc import Iterator

from diagdist.blame import audit, results
from diagdist.blame.evidence import Evidence
from diagdist.model.report import Result
from diagdist.report.wording import counted, name_ranks


def of_audit(evidence: Evidence, has_fault: bool) -> list[Result]:
    found = []
    if reason := _why_nothing(evidence):
        if not has_fault:
            nothing = Result(id="job.audit", status="fail", summary=f"nothing was compared: {reason}")
            found.append(results.with_cause(nothing, "nothing-audited"))
    else:
        steps = max(each.steps for each in evidence.audits.values())
        compared = ", ".join(_compared(evidence.audits))
        summary = f"Compared {name_ranks(evidence.audits)} over {counted(steps, 'step')}: {compared}"
        found.append(Result(id="job.audit", status="skip" if has_fault else "pass", summary=summary))
    if gaps := list(dict.fromkeys(_gaps(evidence))):
        found.append(Result(id="job.not-compared", status="skip", summary=f"Not compared: {'; '.join(gaps)}"))
    return found


def of_no_gpu() -> Result:
    summary = "No GPU was tested. The job ran on the CPU over gloo, without torch.compile or CUDA's autocast"
    return Result(id="job.no-gpu", status="skip", summary=summary)


def _why_nothing(evidence: Evidence) -> str:
    if not evidence.audits:
        return "no process joined a process group"
    if len(evidence.audits) == 1:
        return "only one rank was seen"
    stepping = [rank for rank, each in evidence.audits.items() if each.steps]
    if not stepping:
        return "no rank took a step of a torch.optim optimizer"
    return f"only {name_ranks(stepping)} took an optimizer step" if len(stepping) == 1 else ""


def _compared(audits: audit.Audits) -> Iterator[str]:
    parameters = 0
    for described, rows in audit.sample_series(audits):
        if described.declared_by != "nothing" or not all(audit.differences(rows)[1:]):
            parameters += len(described.names)
    counts = {
        "replicated parameter": parameters,
        "data-parallel input": sum(map(len, audit.input_series(audits, "data"))),
        "tensor-parallel input": sum(map(len, audit.input_series(audits, "tensor"))),
        "shuffled epoch": max(sum(map(len, audit.epochs(each))) for each in audits.values()),
        "collective": sum(map(len, audit.call_series(audits))),
    }
    yield from (counted(count, noun) for noun, count in counts.items() if count)
    yield "each rank's values for NaNs"


def _gaps(evidence: Evidence) -> Iterator[str]:
    audits = evidence.audits
    yield from (note for node in evidence.nodes for each in node.audits for note in each.notes)
    if _why_nothing(evidence):
        return
    if missing := set(range(evidence.world_size)) - audits.keys():
        yield f"{name_ranks(missing)}, of which nothing is known here"
    series = audit.sample_series(audits)
    if not series:
        yield "parameters, since no two ranks were seen to hold the same ones"
    for described, rows in series:
        differs = audit.differences(rows)
        if described.declared_by == "nothing" and all(differs[1:]):
            yield "parameters that differ between the ranks, and that neither DDP nor a DTensor says are replicated"
        elif True in differs and not all(differs[differs.index(True) :]):
            yield "replicas that differ for a time and come together again, as in local SGD"
    batches = audit.input_series(audits, "data")
    if not batches:
        yield "batches, which takes DDP, or FSDP with a DataLoader"
    elif all(len({each.fingerprint for row in rows for each in row.values()}) == 1 for rows in batches):
        yield "batches, since the input never changed"
    if any(each.passes and not audit.epochs(each) for each in audits.values()):
        yield "the order of the epochs, since no second one began"
