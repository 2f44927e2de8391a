"""`diagdist explain`: read a job's logs and dumps, and put its errors in order."""

import itertools
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from diagdist.blame import results
from diagdist.blame.evidence import Evidence
from diagdist.blame.failures import Strength, strength
from diagdist.errors import UsageError
from diagdist.logs import bundles, states, with_dumps
from diagdist.logs.events import Event
from diagdist.logs.reader import Reader
from diagdist.logs.sources import Sources
from diagdist.model.report import UNKNOWN, Environment, NodeView, RankState, Report, Result
from diagdist.recorder import dumps
from diagdist.recorder.dumps import Dumps
from diagdist.report.sanitize import one_line
from diagdist.report.wording import abbreviate, counted

_RESOLVER_TIMEOUT = 5  # seconds
_SKIPPED_IN_SUMMARY = 20


def explain(paths: Sequence[str]) -> Report:
    began = time.monotonic()
    if saved := bundles.find(paths):
        return _of_bundles(saved, paths, began)
    if report := bundles.only_report(paths):
        return report
    with tempfile.TemporaryDirectory(prefix="diagdist-") as scratch:
        sources = Sources(Path(scratch))
        sources.add(paths)
        recorded = dumps.read(sources.dumps)
    if not sources.logs and not recorded.histories:
        raise UsageError(abbreviate([*recorded.unreadable, *sources.skipped], 3) or "there is no log in that")
    found = judge(sources.logs, recorded)
    if sources.skipped:
        summary = f"skipped {counted(len(sources.skipped), 'file')}: "
        summary += abbreviate(sources.skipped, _SKIPPED_IN_SUMMARY)
        found.append(Result(id="log.skipped", status="skip", summary=summary, log="\n".join(sources.skipped)))
    environment = Environment(UNKNOWN, UNKNOWN, None)
    return results.build_report("explain", found, environment, time.monotonic() - began)


def _of_bundles(saved: dict[Path, Report], paths: Sequence[str], began: float) -> Report:
    """They hold more than the job's logs do."""
    found = bundles.judge(saved)
    if others := [path for path in paths if not any(Path(path) in (file, *file.parents) for file in saved)]:
        summary = f"skipped, since the bundles say more: {abbreviate(others, _SKIPPED_IN_SUMMARY)}"
        found.append(Result(id="log.skipped", status="skip", summary=summary))
    environment = next(iter(saved.values())).environment
    return results.build_report("explain", found, environment, time.monotonic() - began)


def judge(readers: Sequence[Reader], recorded: Dumps | None = None) -> list[Result]:
    """The results for logs that have been read to their end, and for the dumps that came with them."""
    events, recorded = states.counting_events(readers), recorded or Dumps()
    seen = states.states_of(events, readers)
    recorded = with_dumps.of_same_job(recorded, events)
    seen = with_dumps.joined(seen, recorded)
    node = NodeView(
        host="",
        states=tuple(seen),
        world_size=max([recorded.world_size, *(reader.collectives.largest_group for reader in readers)]),
        conditions=tuple({pattern for reader in readers for pattern in reader.conditions}),
        has_watchdog=bool(recorded.histories),
    )
    found = results.of_job(Evidence(nodes=(node,), histories=recorded.histories), "log")
    if found and not recorded.histories:
        found[0] = with_dumps.with_pointer(found[0], readers, events)
    if found:
        found[0] = _with_notes(found[0], readers, events)
    found += (slow := list(_slow_lookups(events)))
    if not found and (waiting := _missing_members(readers)):
        found = results.of_job(Evidence(nodes=(replace(node, states=(waiting,)),)), "log")
    if not found:
        found += itertools.islice(_about_endings(readers), 1)
    harmless = {state.cause: state for state in reversed(seen) if strength(state) == Strength.NOISE}
    if slow:
        del harmless["noise-reverse-lookup"]
    for state in sorted(harmless.values(), key=lambda state: state.line or 0):
        found.append(results.of_state(state, "log", "pass"))
    found += with_dumps.statements(recorded)
    if readers:
        lines = sum(reader.lines for reader in readers)
        summary = f"read {counted(lines, 'line')} in {counted(len(readers), 'log')}"
        found.append(Result(id="log.read", status="pass", summary=summary))
    in_file = {reader.name: reader.line_in_file for reader in readers}
    return [replace(r, line=in_file[r.file](r.line)) if r.file in in_file and r.line else r for r in found]


def _with_notes(root: Result, readers: Sequence[Reader], events: Sequence[Event]) -> Result:
    """With what else the log says about this failure: the start of its chain, and NCCL's own words."""
    event = next((each for each in events if (each.file, each.line) == (root.file, root.line)), None)
    notes = {}
    if event:
        notes["first exception"] = one_line(event.began_with, 300)
        notes["local rank"] = "" if event.local_rank is None or root.reported_by else str(event.local_rank)
    nearest_first = sorted(readers, key=lambda reader: reader.name != root.file)
    if reasons := next((reader.nccl.reasons for reader in nearest_first if reader.nccl.reasons), None):
        with_text = (reason for reason in reasons.values() if reason.last_error)
        reason = reasons.get(event.rank if event else None) or next(with_text, next(iter(reasons.values())))
        notes |= {"last warning": reason.warning, "last error": reason.last_error}
    return replace(root, details=root.details | {name: text for name, text in notes.items() if text})


def _about_endings(readers: Sequence[Reader]) -> Iterator[Result]:
    """What there is to say of logs that show no failure, and no progress at their end."""
    endings = [(reader, reader.ending) for reader in readers]
    has_progress = any(ending.last_progress for _, ending in endings)  # one rank may print it for all
    for reader, ending in endings:
        if ending.last_error:
            summary = (
                f"{reader.name} ends after an error that may be harmless: {one_line(ending.last_error, 300)}"
            )
            yield Result(id="log.ending", status="skip", summary=summary)
        elif has_progress:
            continue
        elif ending.in_nccl_start and ending.has_only_nccl:
            summary = (
                f"{reader.name} ends inside NCCL's start-up. It holds nothing but NCCL's own lines, so it does "
                "not show whether the job went on"
            )
            yield Result(id="log.ending", status="skip", summary=summary)
        elif ending.in_nccl_start:
            last = Event(
                "nccl-start-unfinished", ending.in_nccl_start, file=reader.name, line=ending.last_line
            )
            yield results.of_state(states.state_of(last), "log", "warn")


def _slow_lookups(events: Sequence[Event]) -> Iterator[Result]:
    """The same line is harmless, unless it comes in steps of a resolver's timeout."""
    for event in events:
        gaps = [later - earlier for earlier, later in itertools.pairwise(event.clock)]
        if event.cause == "noise-reverse-lookup" and sum(map(_is_resolver_timeout, gaps)) >= 2:
            yield results.of_state(states.state_of(replace(event, cause="reverse-dns-slow")), "log", "warn")
            return


def _is_resolver_timeout(seconds: float) -> bool:
    tries = round(seconds / _RESOLVER_TIMEOUT)
    return 1 <= tries <= 8 and abs(seconds - tries * _RESOLVER_TIMEOUT) < 0.8


def _missing_members(readers: Sequence[Reader]) -> RankState | None:
    """Lightning's log stops while it still waits for ranks."""
    joined = {rank for reader in readers for rank in reader.launcher.members}
    for reader in readers:
        if first := reader.launcher.members.get(0):
            is_at_end = reader.lines - (first.line or 0) < len(joined) + 3
            if is_at_end and len(joined) < int(first.text.rpartition("/")[2]):
                return states.state_of(first)
    return None
