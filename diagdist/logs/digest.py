"""About 40 lines on what the logs hold, for a person or a language model to read on."""

from collections.abc import Hashable, Iterator, Sequence

from diagdist import causes
from diagdist.blame.sentences import describe_error, describe_site
from diagdist.logs.events import Event
from diagdist.logs.launches import Launch
from diagdist.logs.reader import Reader
from diagdist.model import stacks
from diagdist.model.report import Result
from diagdist.report.sanitize import one_line
from diagdist.report.wording import abbreviate, counted, name_ranges, name_ranks

_LAUNCHES, _ERRORS, _CHARACTERS = 8, 12, 170


def lines(readers: Sequence[Reader], roots: dict[Launch, Result], lead: Result) -> tuple[str, ...]:
    """`roots` has the cause of each launch that has failed."""
    if not readers:
        return ()
    size = counted(sum(reader.lines for reader in readers), "line")
    said = [f"Read {size} of {abbreviate([reader.name for reader in readers], 3)}."]
    said += _launches(readers, roots)
    said += _errors(readers)
    if lead.silent:
        said.append(f"Silent: {name_ranges(lead.silent)}.")
    return tuple(one_line(line, 240) if line[0] != " " else f"  {one_line(line, 240)}" for line in said)


def _launches(readers: Sequence[Reader], roots: dict[Launch, Result]) -> Iterator[str]:
    found = [(reader, number, each) for reader in readers for number, each in enumerate(reader.launches, 1)]
    if len(readers) > 1:  # of many ranks' logs, those that say something
        found = [row for row in found if row[2] in roots or row[2].steps or len(row[0].launches) > 1] or found
    if len(readers) == 1 and len(found) > 1:
        yield f"The log holds {len(found)} launches."
    shown = found if len(found) <= _LAUNCHES else [*found[: _LAUNCHES // 2], *found[-_LAUNCHES // 2 :]]
    for reader, number, launch in shown:
        name = (
            f"Launch {number}, from line {reader.line_in_file(launch.first_line)},"
            if reader.launches[1:]
            else "It"
        )
        if len(readers) > 1:
            name = f"{reader.name}: {name}"
        progress = "It shows no progress."
        if launch.progress:
            progress = f"Last progress: {launch.progress} (line {reader.line_in_file(launch.progress_line)})."
        yield f"{name} {_ending(launch, roots.get(launch))}. {progress}"
    if len(shown) < len(found):
        yield f"Left out: {len(found) - len(shown)} more."


def _ending(launch: Launch, root: Result | None) -> str:
    if root is None:
        return (
            "completed"
            if launch.completed_at
            else "shows no end: it may still run, hang, or have ended in silence"
        )
    if root.cause and causes.catalogue()[root.cause].role == "last-resort":
        return f"was stopped from outside, at line {root.line}"
    how = "failed" if launch.has_failed else "ends with an error"
    return f"{how} [{root.cause}]" + (
        f", at line {root.line}" if root.line and root.file == launch.file else ""
    )


def _errors(readers: Sequence[Reader]) -> Iterator[str]:
    groups: dict[Hashable, list[tuple[Reader, Launch, Event]]] = {}
    for reader in readers:
        for launch in reader.launches:
            for event in launch.events:
                if event.cause is None or causes.catalogue()[event.cause].role != "noise":
                    groups.setdefault((event.cause, event.gist), []).append((reader, launch, event))
    if not groups:
        yield "It shows no error."
        return
    found = list(groups.values())
    is_outlived = [all(launch.went_on_after(event) for _, launch, event in copies) for copies in found]
    chosen = sorted(sorted(range(len(found)), key=is_outlived.__getitem__)[:_ERRORS])
    yield "Errors, in the order of the log:"
    for place in chosen:
        reader, _, first = found[place][0]
        events = [event for _, _, event in found[place]]
        facts = [
            f"line {reader.line_in_file(first.line or 0)}" + (f" of {reader.name}" if readers[1:] else "")
        ]
        if ranks := {event.rank for event in events if event.rank is not None and event.rank_is == "global"}:
            facts.append(name_ranks(ranks))
        if (count := sum(event.count for event in events)) > 1:
            facts.append(f"{count} times")
        if site := stacks.own_frame(stacks.parse(first.stack)):
            facts.append(f"in {describe_site(site)}")
        if is_outlived[place]:
            facts.append("and the job went on")
        yield f"- {', '.join(facts)}" + (f" [{first.cause}]" if first.cause else "")
        yield f"  {one_line(describe_error(first.text), _CHARACTERS)}"
    if len(chosen) < len(found):
        yield f"Left out: {counted(len(found) - len(chosen), 'further error')}."
