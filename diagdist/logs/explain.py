"""`diagdist explain`: read a job's logs and dumps, and put its errors in order."""

import itertools
import re
import tempfile
import time
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from diagdist.blame import results
from diagdist.blame.evidence import Evidence
from diagdist.blame.failures import Strength, strength
from diagdist.errors import UsageError
from diagdist.logs import bundles, digest, states, with_dumps
from diagdist.logs.events import Event
from diagdist.logs.launches import Launch, first_failed
from diagdist.logs.reader import Reader
from diagdist.logs.sources import Sources
from diagdist.model.report import UNKNOWN, Environment, NodeView, RankState, Report, Result
from diagdist.recorder import dumps
from diagdist.recorder.dumps import Dumps
from diagdist.report.sanitize import one_line
from diagdist.report.wording import abbreviate, counted

_RESOLVER_TIMEOUT = 5  # seconds
_SKIPPED_IN_SUMMARY = 20
_OTHER_LAUNCHES, _FINDINGS = 400, 2  # that are judged, and that get a finding besides the first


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
    found, roots = _judge_logs(sources.logs, recorded)
    lines = digest.lines(sources.logs, roots, found[0])
    if sources.skipped:
        summary = f"skipped {counted(len(sources.skipped), 'file')}: "
        summary += abbreviate(sources.skipped, _SKIPPED_IN_SUMMARY)
        found.append(Result(id="log.skipped", status="skip", summary=summary, log="\n".join(sources.skipped)))
    environment = Environment(UNKNOWN, UNKNOWN, None)
    return replace(
        results.build_report("explain", found, environment, time.monotonic() - began), digest=lines
    )


def _of_bundles(saved: dict[Path, Report], paths: Sequence[str], began: float) -> Report:
    """They hold more than the job's logs do."""
    found = bundles.judge(saved)
    if others := [path for path in paths if not any(Path(path) in (file, *file.parents) for file in saved)]:
        summary = f"skipped, since the bundles say more: {abbreviate(others, _SKIPPED_IN_SUMMARY)}"
        found.append(Result(id="log.skipped", status="skip", summary=summary))
    environment = next(iter(saved.values())).environment
    return results.build_report("explain", found, environment, time.monotonic() - began)


def judge(readers: Sequence[Reader]) -> list[Result]:
    """The results for logs that have been read to their end."""
    return _judge_logs(readers, Dumps())[0]


def _judge_logs(readers: Sequence[Reader], recorded: Dumps) -> tuple[list[Result], dict[Launch, Result]]:
    """And the cause of each launch that has failed."""
    leading = [first_failed(reader.launches) for reader in readers]
    conditions = tuple({pattern for reader in readers for pattern in reader.conditions})
    events = states.counting_events(leading)
    recorded = with_dumps.of_same_job(recorded, events)
    found = _judge_launch(leading, events, conditions, recorded)
    roots = {
        launch: found[0] for launch in leading if found and (launch.death or launch.file == found[0].file)
    }
    others = [launch for reader in readers for launch in reader.launches if launch not in leading]
    for launch in others[:_OTHER_LAUNCHES]:
        if own := _judge_launch([launch], states.counting_events([launch]), conditions, Dumps()):
            roots[launch] = own[0]
    found = _with_other_launches(found, roots, readers)
    found += (slow := list(_slow_lookups(events)))
    if cut := [reader.name for reader in readers if reader.is_cut_short]:
        found.append(results.of_cut_logs(cut, has_cause=bool(roots)))
    if not found:
        found += itertools.islice(itertools.chain(_recurring(leading), _about_endings(readers)), 1)
    noise = [state for state in map(states.state_of, events) if strength(state) == Strength.NOISE]
    harmless = {state.cause: state for state in reversed(noise)}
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

    def placed(result: Result) -> Result:
        return (
            replace(result, line=in_file[result.file](result.line))
            if result.file in in_file and result.line
            else result
        )

    return list(map(placed, found)), {launch: placed(root) for launch, root in roots.items()}


def _judge_launch(
    launches: Sequence[Launch], events: Sequence[Event], conditions: tuple[str, ...], recorded: Dumps
) -> list[Result]:
    """`launches` are what the logs hold of one launch. Empty if it has not failed."""
    node = NodeView(
        host="",
        states=tuple(with_dumps.joined(states.states_of(events, launches), recorded)),
        world_size=max([recorded.world_size, *(launch.collectives.largest_group for launch in launches)]),
        conditions=conditions,
        has_watchdog=bool(recorded.histories),
    )
    found = results.of_job(Evidence(nodes=(node,), histories=recorded.histories), "log")
    if not found:
        waiting = _missing_members(launches)
        return results.of_job(Evidence.of_states([waiting]), "log") if waiting else []
    if not recorded.histories:
        found[0] = with_dumps.with_pointer(found[0], launches, events)
    return [_with_notes(found[0], launches, events), *found[1:]]


def _with_other_launches(
    found: list[Result], roots: dict[Launch, Result], readers: Sequence[Reader]
) -> list[Result]:
    """Each launch's error stands by itself. Of many, the latest are shown."""
    labels = {
        launch: f"{number} of {len(reader.launches)}"
        for reader in readers
        for number, launch in enumerate(reader.launches, 1)
        if len(reader.launches) > 1
    }
    distinct: dict[Hashable, Result] = {}
    for launch, root in roots.items():
        details = root.details | ({"launch": labels[launch]} if launch in labels else {})
        distinct.setdefault((root.cause, re.sub(r"\d+", "", root.summary)), replace(root, details=details))
    if not (found and distinct):
        return found or list(distinct.values())[-1:]
    first, *others = distinct.values()
    apart = [
        replace(root, id=f"{root.id}-launch-{number}") for number, root in enumerate(others[-_FINDINGS:], 1)
    ]
    return [first, *found[1:], *apart]


def _recurring(launches: Sequence[Launch]) -> Iterator[Result]:
    for event in (event for launch in launches for event in launch.events):
        if event.recurs and event.is_exception and event.stack:
            result = results.of_state(replace(states.state_of(event), cause="error-recurs"), "log", "warn")
            yield replace(result, summary=f"{result.summary} ({event.count} times, while the steps went on)")


def _with_notes(root: Result, launches: Sequence[Launch], events: Sequence[Event]) -> Result:
    """With what else the log says about this failure: the start of its chain, and NCCL's own words."""
    event = next((each for each in events if (each.file, each.line) == (root.file, root.line)), None)
    notes = {}
    if event:
        notes["first exception"] = one_line(event.began_with, 300)
        notes["last exception"] = one_line(event.ended_with, 300)
        notes["local rank"] = "" if event.local_rank is None or root.reported_by else str(event.local_rank)
    nearest_first = sorted(launches, key=lambda launch: launch.file != root.file)
    if reasons := next((each.nccl.reasons for each in nearest_first if each.nccl.reasons), None):
        with_text = (reason for reason in reasons.values() if reason.last_error)
        reason = reasons.get(event.rank if event else None) or next(with_text, next(iter(reasons.values())))
        notes |= {"last warning": reason.warning, "last error": reason.last_error}
    return replace(root, details=root.details | {name: text for name, text in notes.items() if text})


def _about_endings(readers: Sequence[Reader]) -> Iterator[Result]:
    """What there is to say of logs that show no failure, and no progress at their end."""
    endings = [(reader, reader.ending) for reader in readers]
    has_progress = any(reader.launch.steps for reader in readers)  # one rank may print it for all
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


def _missing_members(launches: Sequence[Launch]) -> RankState | None:
    """Lightning's log stops while it still waits for ranks."""
    joined = {rank for launch in launches for rank in launch.launcher.members}
    for launch in launches:
        members = list(launch.launcher.members.values())
        first = next(
            (each for each in members if each.cause == "ranks-duplicated"), launch.launcher.members.get(0)
        )
        if first and not launch.steps:
            is_at_end = launch.last_line - max(each.line or 0 for each in members) < len(joined) + 3
            if is_at_end and len(joined) < int(first.text.rpartition("/")[2]):
                return states.state_of(first)
    return None
