"""Read what `audit` has recorded in a node's processes (see agent/audit/journal.py)."""

import json
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from diagdist.agent import record
from diagdist.model.audit import End, RankAudit
from diagdist.observe.workers import Worker, Workers
from diagdist.report import json_format

_END = b'["end",'


def read(workers: Workers) -> tuple[RankAudit, ...]:
    """Of each rank, and of any other process that is held."""
    others = [worker for worker in workers.all if worker.rank is None and end_of(worker) == "held"]
    return tuple(map(_read, [*workers.ranks, *others]))


def shortened(audit: RankAudit, calls: int, has_names: bool) -> RankAudit:
    """For another node. Without the names, it can still be told that some parameter differs."""
    if len(audit.calls) > calls:
        note = f"collectives after the first {calls}, between nodes"
        audit = replace(audit, calls=audit.calls[:calls], notes=(*audit.notes, note))
    if has_names:
        return audit
    return replace(
        audit,
        replicas=tuple(replace(each, names=()) for each in audit.replicas),
        samples=tuple(replace(each, before=each.before[:8], after=each.after[:8]) for each in audit.samples),
    )


def end_of(worker: Worker) -> End:
    lines = _lines(worker.records.path(worker.pid, record.AUDIT))
    ends: list[End] = [json.loads(line)[1] for line in lines if line.startswith(_END)]
    if ends:
        return ends[0]
    return "none" if worker.gone_at is None else "exited"


def parse(path: Path) -> RankAudit:
    facts: dict[str, Any] = {}
    for name, value in map(json.loads, _lines(path)):
        facts.setdefault(name, []).append(value)
    facts = {name: values[: json_format.MAX_ITEMS] for name, values in facts.items()}
    facts.update(steps=max(facts.get("steps", [0])), end=facts.get("end", ["none"])[0])
    audit: RankAudit = json_format.build(RankAudit, facts, "an audit")
    return replace(audit, held_for=time.time() - path.stat().st_mtime) if audit.end == "held" else audit


def _read(worker: Worker) -> RankAudit:
    end = end_of(worker)  # first, so that all that came before the end is read
    return replace(parse(worker.records.path(worker.pid, record.AUDIT)), rank=worker.rank, end=end)


def _lines(path: Path) -> list[bytes]:
    """Those that are whole."""
    try:
        return path.read_bytes().split(b"\n")[:-1]
    except OSError:
        return []
