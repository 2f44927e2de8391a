"""Turn the histories that the agents of a job on this machine have saved into calls."""

import ast
import base64
import functools
import linecache
import re
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from diagdist.agent import record
from diagdist.model.history import NEW_GROUP, Call, Channel, Entry, Group, Histories, History, Place
from diagdist.recorder import parsing
from diagdist.recorder.entries import Reader, common_name

_OTHER_HALF = {"send": "recv", "recv": "send"}
_ISSUE_SECONDS = 1  # from the start of a call to its entry
_RANK_TEST = re.compile(
    r"(?i)(?<![a-z])(rank|master|chief|leader|primary)(?![a-z])|main_process|is_main|is_root|process_zero"
    r"|global_zero|process_index"
)
_LOOPS = (ast.For, ast.AsyncFor, ast.While, ast.ListComp, ast.GeneratorExp, ast.DictComp, ast.SetComp)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


@dataclass(frozen=True)
class Saved:
    """One rank's history, without the sends and receives that only a look at its peers can judge."""

    history: History
    messages: list[Entry]  # the last of each kind to each peer, with their count as the sequence
    is_in_message: bool  # its main thread is in send() or recv()
    handling: str = ""  # the exception that it is handling


def read(saved: record.History) -> Saved:
    reader = Reader()
    history = _recorded(saved, reader)
    current = saved.call
    is_in_message = current is not None and current.name in _OTHER_HALF
    if current and not is_in_message and not history.unfinished:
        history = _with_current_call(history, _call(current, reader, saved.uses_gpu), current.members)
    messages = [
        Entry(_call(message, reader, saved.uses_gpu), message.count, False, message.time)
        for message in sorted(saved.messages, key=lambda message: message.time)
        if not _is_captured(message.time, saved)
    ]
    return Saved(history, messages, is_in_message, saved.handling)


def _recorded(saved: record.History, reader: Reader) -> History:
    """The calls that the flight recorder knows."""
    try:
        dumps = [parsing.reduce(zlib.decompress(base64.b64decode(dump))) for dump in saved.dumps]
    except parsing.Unreadable:  # a form that is newer than diagdist
        dumps = []
    groups = {name: group for dump in dumps for name, group in reader.groups(dump).items()}
    for name, (description, ranks) in saved.groups.items():
        groups[name] = Group("" if description == "undefined" else description, tuple(ranks))
    entries = [entry for dump in dumps for entry in reader.entries(dump, groups)]
    entries = [entry for entry in entries if entry.is_finished or not _is_captured(entry.time, saved)]
    _add_roots(entries, saved, groups)
    if len(dumps) > 1:
        entries.sort(key=lambda entry: entry.time or 0)
    if saved.has_failed and entries and all(entry.is_finished for entry in entries):
        entries[-1] = entries[-1]._replace(is_finished=False)
    is_whole = bool(dumps) and all(dump["first_record"] == 0 for dump in dumps)
    return History(rank=saved.rank, entries=entries, groups=groups, is_whole=is_whole)


def _add_roots(entries: list[Entry], saved: record.History, groups: Mapping[str, Group]) -> None:
    """The agent has noted each root just before the call, so it belongs to the group's next entry."""
    rooted: dict[tuple[Call, int], Call] = {}
    timed = [(entry.time, place) for place, entry in enumerate(entries) if entry.time]
    timed.sort()
    for at, name, group, root in saved.roots:
        later = (place for time, place in timed if time >= at and entries[place].call.channel.group == group)
        place, members = next(later, None), groups[group].ranks or ()
        if place is None or at < timed[0][0] - _ISSUE_SECONDS or root not in range(len(members)):
            continue
        call = entries[place].call
        if call.name == name:
            call = rooted.setdefault((call, root), replace(call, root=members[root]))
            entries[place] = entries[place]._replace(call=call)


def _is_captured(time: float | None, saved: record.History) -> bool:
    """A call that went into a CUDA graph was not made then, and the recorder never sees it end."""
    return time is not None and any(began <= time <= ended for began, ended in saved.captures)


def combine(saved: Iterable[Saved]) -> Histories:
    """For ranks on this machine, whose source code can be read."""
    return with_places(with_messages(saved))


def with_messages(saved: Iterable[Saved]) -> Histories:
    by_rank = {each.history.rank: each for each in saved}
    counts = {
        (rank, call.channel.group, call.name, call.peer): count
        for rank, each in by_rank.items()
        for call, count, _, _ in each.messages
    }
    histories = {}
    for rank, each in by_rank.items():
        history = each.history
        if each.is_in_message or not history.unfinished:
            open_messages = _open_messages(each, counts, by_rank)
            history = replace(history, entries=[*history.entries, *open_messages])
        histories[rank] = history
    return histories


def _open_messages(saved: Saved, counts: Mapping[Any, int], everyone: Mapping[int, Saved]) -> list[Entry]:
    """The sends and receives that the recorder does not show, and whose other half is missing."""
    if any(entry.call.is_p2p for entry in saved.history.unfinished):
        return []
    if saved.is_in_message:
        return saved.messages[-1:]
    found = []
    for entry in saved.messages:
        call = entry.call
        halves = counts.get((call.peer, call.channel.group, _OTHER_HALF[call.name], saved.history.rank), 0)
        takes_any = (call.peer, call.channel.group, "recv", None) in counts
        if call.peer in everyone and entry.sequence > halves and not takes_any:
            found.append(entry)
    return found


def _call(described: record.Call, reader: Reader, uses_gpu: bool) -> Call:
    is_cuda = uses_gpu if described.is_cuda is None else described.is_cuda
    return Call(
        name=common_name(described.name),
        channel=Channel(described.group, "nccl" if is_cuda else "gloo"),
        shapes=None if described.shape is None else (tuple(described.shape),),
        dtype=described.dtype.removeprefix("torch."),
        peer=described.peer,
        stack=reader.stack(described.stack),
    )


def _with_current_call(history: History, call: Call, new_members: list[int]) -> History:
    """The recorder does not know a call before its communicator exists, and older torch has no recorder."""
    groups = dict(history.groups)
    if call.name == NEW_GROUP:
        groups[call.channel.group] = Group(ranks=tuple(new_members))
    entry = Entry(call, history.last_sequence(call.channel) + 1, is_finished=False)
    return replace(history, entries=[*history.entries, entry], groups=groups)


def with_places(histories: Histories) -> Histories:
    calls = {entry.call for history in histories.values() for entry in history.entries}
    lines = {(frame.file, frame.line) for call in calls for frame in call.callers}
    places = {line: place for line in lines if (place := place_of(*line))}
    return {rank: replace(history, places=places) for rank, history in histories.items()}


def place_of(file: str, line: int) -> Place | None:
    if (module := _parse(file)) is None:
        return None
    loops: list[int] = []
    tests: list[ast.expr] = []  # that decide whether the line runs, since its innermost loop began
    for parent, node in _path_to(module, line):
        if isinstance(node, _FUNCTIONS):
            loops, tests = [], []
            continue
        tests += _earlier_exits(parent, node)
        if isinstance(parent, (ast.If, ast.IfExp)) and node is not parent.test:
            tests.append(parent.test)
        if isinstance(node, _LOOPS):
            loops.insert(0, node.lineno)
            tests = [test for test in tests if _looks_at_rank(test)]
    tests = [test for test in tests if "__name__" not in ast.unparse(test)]
    if any(map(_looks_at_rank, tests)):
        return Place(tuple(loops), "rank")
    return Place(tuple(loops), "other" if tests else "none")


def _looks_at_rank(test: ast.expr) -> bool:
    return bool(_RANK_TEST.search(ast.unparse(test)))


@functools.lru_cache(maxsize=100)
def _parse(file: str) -> ast.Module | None:
    source = "".join(linecache.getlines(file)) if file.endswith(".py") else ""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the user's code, which their own Python has shown them
            return ast.parse(source) if source else None
    except (SyntaxError, ValueError, RecursionError):  # the job may use a newer Python
        return None


def _path_to(node: ast.AST, line: int) -> Iterator[tuple[ast.AST, ast.AST]]:
    """Each parent and child on the way from `node` down to the line."""
    for child in ast.iter_child_nodes(node):
        if getattr(child, "lineno", line + 1) <= line <= (getattr(child, "end_lineno", None) or 0):
            yield node, child
            yield from _path_to(child, line)
            return


def _earlier_exits(parent: ast.AST, node: ast.AST) -> list[ast.expr]:
    """The tests of statements such as `if rank != 0: return` that come before `node` in its block."""
    for name in ("body", "orelse", "finalbody"):
        block: Sequence[ast.AST] = getattr(parent, name, ())
        if isinstance(block, list) and node in block:
            return [
                earlier.test
                for earlier in block[: block.index(node)]
                if isinstance(earlier, ast.If) and isinstance(earlier.body[-1], (ast.Return, ast.Continue))
            ]
    return []
