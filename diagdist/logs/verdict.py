"""Tell the root cause from the errors that followed it, and from noise."""

import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import diagdist
from diagdist import causes
from diagdist.logs.events import Event, Reader
from diagdist.report.model import SCHEMA, Environment, Evidence, Report, Result, Status
from diagdist.report.plain import counted, one_line

# How much an event explains, from most to least.
DEFINITE, VAGUE, DOUBTFUL, LAST_RESORT, FOLLOWS, NOISE = range(6)
MAX_FOLLOWERS = 12
_ROLES = {"cause": DEFINITE, "vague": VAGUE, "last-resort": LAST_RESORT, "follows": FOLLOWS, "noise": NOISE}
_GENERAL = (None, "worker-crashed", "worker-exited")
_SEEN_BY_VICTIMS = ("peer-exited", "collective-timeout", "store-timeout")
_NEAR_LINES = 60
_LAUNCHER_PREFIX = re.compile(r"^.{0,300}?(?=failed \(exitcode)")
_SOURCE_PLACE = re.compile(r"\[(enforce fail at )?[^\s\]]{1,300}\.(cc|cpp|h):\d+\] ")


def from_logs(readers: Sequence[Reader]) -> list[Result]:
    events = [event for reader in readers for event in _that_count(reader)]
    seen = {pattern for reader in readers for pattern in reader.seen}
    hosts = {rank: host for reader in readers for rank, host in reader.hosts.items() if host}
    results = [*judge(events, "log", seen), *_slow_lookups(events)] or [*_missing_members(readers)]
    if results and results[0].rank is None and _is_from_a_worker(results[0]):
        results[0] = replace(results[0], rank=_only_failed_rank(readers, events))
    results = [replace(r, host=r.host or (None if r.rank is None else hosts.get(r.rank))) for r in results]
    slow = any(result.cause == "reverse-dns-slow" for result in results)
    noise = {
        e.cause: e
        for e in reversed(events)
        if weight(e) == NOISE and not (slow and e.cause == "noise-reverse-lookup")
    }
    results += [_result(event, "log", "pass") for event in reversed(noise.values())]
    read = (
        f"read {counted(sum(reader.lines for reader in readers), 'line')} in {counted(len(readers), 'log')}"
    )
    return [*results, Result("log.read", "pass", read)]


def _that_count(reader: Reader) -> list[Event]:
    """An exception that may have been caught counts only if the log ends, or the job fails, just after it."""
    launcher_failed = min(
        (e.line or 0 for e in reader.events if e.text and "failed (exitcode" in e.text), default=None
    )
    for event in reader.events:
        if launcher_failed and (event.line or 0) > launcher_failed and "connectFullMesh" in event.text:
            event.cause = "restart-stale-store"  # only a restart brings new workers after that line
    ends = [event.line or 0 for event in reader.events if not event.is_doubtful and weight(event) != NOISE]
    return [
        event
        for event in reader.events
        if not event.is_doubtful
        or any(0 <= end - event.last_line <= _NEAR_LINES for end in ends)
        or (reader.lines - event.last_line <= 1 and (event.stack or event.cause))
    ]


def weight(event: Event) -> int:
    role = _ROLES[causes.catalogue()[event.cause].role] if event.cause else DEFINITE
    if event.cause == "worker-crashed" and re.search(r"-6\b|SIGABRT|Aborted|terminate called", event.text):
        return DOUBTFUL  # an abort usually follows a message that says more
    return max(role, DOUBTFUL) if event.is_doubtful else role


def judge(events: Sequence[Event], family: str, seen: Collection[re.Pattern[str]] = ()) -> list[Result]:
    """The root cause, what else it could be, and what followed. `events` are in the order in which they happened."""
    errors = [event for event in events if weight(event) != NOISE]
    if not errors:
        return []
    root_event = min(_weighed(errors), key=lambda pair: pair[0])[1]
    root_event = _most_telling(root_event, errors)
    cause = causes.refined(root_event.cause or "worker-exception", seen.__contains__)
    root = _result(replace(root_event, cause=cause), family, "fail")
    alike = [e for e in errors if _kind(e) == _kind(root_event)]
    results = [replace(root, details=_ranks(alike))]
    if cause in _SEEN_BY_VICTIMS and root.rank is not None:
        results = [
            replace(root, rank=None, details={"reported by": _ranks(alike).get("ranks", str(root.rank))})
        ]
    for other, when in causes.catalogue()[cause].maybe:
        if set(when) <= set(seen):
            entry = causes.catalogue()[other]
            how = entry.check or entry.candidates[0].fix.text
            results.append(
                Result(f"maybe.{other}", "skip", f"{entry.cause.title}. {how}", other, due_to=root.id)
            )
    kinds: dict[object, list[Event]] = {}
    for event in errors:
        if _kind(event) != _kind(root_event):
            kinds.setdefault(_kind(event), []).append(event)
    for number, group in enumerate(itertools.islice(kinds.values(), MAX_FOLLOWERS), 1):
        follower = _result(group[0], family, "fail")
        # Between two logs there is no order, so a definite error in another one stands by itself.
        is_separate = (
            weight(group[0]) == DEFINITE
            and group[0].file not in {e.file for e in alike}
            and group[0].stack
            and group[0].file
        )
        unique = follower.id if all(follower.id != r.id for r in results) else f"{follower.id}-{number}"
        results.append(
            replace(follower, id=unique, details=_ranks(group), due_to=None if is_separate else root.id)
        )
    return results


def _weighed(errors: Sequence[Event]) -> Iterator[tuple[tuple[int, bool], Event]]:
    timed_out, victims = set(), set()
    for event in errors:
        own = weight(event)
        # What is raised after a timeout, or by a rank that has lost its peer, is clean-up.
        if event.cause in _GENERAL and (event.file in timed_out or (event.file, event.rank) in victims):
            own = FOLLOWS
        if own == VAGUE and event.cause != "communication-error":
            timed_out.add(event.file)
        if event.cause == "peer-exited" and event.rank is not None:
            victims.add((event.file, event.rank))
        yield (own, event.cause in ("communication-error", "noise-child-failed-wrapper")), event


def _most_telling(event: Event, errors: Sequence[Event]) -> Event:
    alike = [e for e in errors if e.cause == event.cause and e.file == event.file and e.rank is not None]
    if (
        event.cause in ("worker-killed", "worker-crashed")
        and alike
        and (event.rank is None or "local_rank" in event.text)
    ):
        # The launcher's summary knows the global rank, which its first line does not.
        return replace(event, rank=next((e for e in alike if e.text.startswith("exitcode")), alike[0]).rank)
    victims = {e.rank for e in errors if e.cause == "peer-exited"}
    silent = [e for e in errors if e.cause == "noise-child-failed-wrapper" and e.rank not in (None, *victims)]
    return silent[0] if event.cause == "peer-exited" and silent and None not in victims else event


def _kind(event: Event) -> object:
    return event.cause or re.sub(r"\d+", "", event.text[:80])


def _ranks(events: Sequence[Event]) -> dict[str, str]:
    ranks = sorted({event.rank for event in events if event.rank is not None})
    return {"ranks": ", ".join(map(str, ranks[:16])) + ", ..." * (len(ranks) > 16)} if len(ranks) > 1 else {}


def _is_from_a_worker(result: Result) -> bool:
    stack = "".join(item.stack for item in result.evidence).replace("\\", "/")
    return bool(stack) and "elastic/" not in stack and result.cause not in _SEEN_BY_VICTIMS


def _only_failed_rank(readers: Sequence[Reader], events: Sequence[Event]) -> int | None:
    """Old torch does not tag tracebacks. The launcher's word is good if no victim failed beside it."""
    ranks = {rank for reader in readers for rank in reader.hosts} or {
        e.rank for e in events if e.cause == "noise-child-failed-wrapper" and e.rank is not None
    }
    if len(ranks) == 1 and (
        any(reader.hosts for reader in readers) or not any(e.cause == "peer-exited" for e in events)
    ):
        return ranks.pop()
    return None


def _slow_lookups(events: Sequence[Event]) -> Iterator[Result]:
    """The same line is harmless, unless it comes in steps of a resolver's five-second timeout."""
    for event in events:
        gaps = [later - earlier for earlier, later in itertools.pairwise(event.clock)]
        if (
            event.cause == "noise-reverse-lookup"
            and sum(4 < gap < 41 and abs(gap - 5 * round(gap / 5)) < 0.8 for gap in gaps) >= 2
        ):
            yield _result(replace(event, cause="reverse-dns-slow"), "log", "warn")
            return


def _missing_members(readers: Sequence[Reader]) -> Iterator[Result]:
    """Lightning's log stops while it still waits for ranks."""
    come = {rank for reader in readers for rank in reader.members}
    for reader in readers:
        if (
            (first := reader.members.get(0))
            and reader.lines - (first.line or 0) < len(come) + 3
            and len(come) < int(first.text.rpartition("/")[2][:9])
        ):
            yield from judge([first], "log", reader.seen)
            return


def _result(event: Event, family: str, status: Status) -> Result:
    cause = event.cause or "worker-exception"
    check_id, who = f"{family}.{cause}", "the job" if event.rank is None else f"rank {event.rank}"
    error = event.text if event.is_exception else ""
    return Result(
        check_id,
        status,
        one_line(_SOURCE_PLACE.sub("", _LAUNCHER_PREFIX.sub("", event.text)), 500),
        cause,
        event.rank,
        fixes=causes.catalogue()[cause].fixes(check_id) or causes.catalogue()[cause].fixes("launch.static"),
        host=event.host,
        file=event.file,
        line=event.line,
        evidence=(Evidence(who, event.rank, "", None, error, event.stack),) if event.stack else (),
    )


def report(command: str, results: Sequence[Result], environment: Environment, seconds: float) -> Report:
    named = dict.fromkeys(result.cause for result in results)
    found = tuple(causes.catalogue()[cause].cause for cause in named if cause)
    return Report(
        SCHEMA, environment, tuple(results), found, diagdist.__version__, round(seconds, 2), command
    )
