"""Read the files that torch's flight recorder writes, and say plainly what is missing from them."""

import contextlib
import datetime
import functools
import gc
import json
import math
import os
import re
import subprocess
import sys
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from diagdist.model import stacks
from diagdist.model.history import Entry, Group, History
from diagdist.model.report import Collective, RankState
from diagdist.recorder import parsing
from diagdist.recorder.entries import Reader
from diagdist.report.wording import abbreviate, counted, name_ranks

_PEEK_BYTES = 2**16
_KEYS = rb"pg_config|pg_status|collective_seq_id|comm_lib_version|profiling_name"
_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_JSON = re.compile(rb'[\xef\xbb\xbf\xfe\xff]*\s*\{\s*"(entries|version|nccl_\w+|%s)"\s*:' % _KEYS)
_CLOCK_SECONDS = 5  # by which the nodes' clocks may differ
_DEFAULT_GROUP = "default_pg"
_FILES_FOR_A_CHILD, _MAX_CHILDREN = 16, 4
_NAMED_RANK = re.compile(r"(?i)(?<!node)(?<!node.)(?<!local.)rank[-_.]?([0-9]{1,7})(?![0-9])")
_MAX_RANK = 2**20


@dataclass(frozen=True, kw_only=True)
class _Dump:
    path: str
    history: History
    written: float
    timeout: float

    @property
    def last_time(self) -> float:
        """When its last call was issued, or 0 if it has none."""
        entries = self.history.entries
        return (entries[-1].time or 0) if entries else 0

    @property
    def world_size(self) -> int:
        groups = self.history.groups.values()
        return max((len(g.ranks or ()) for g in groups if g.description == _DEFAULT_GROUP), default=0)


@dataclass
class Dumps:
    """The dumps of one job."""

    histories: dict[int, History] = field(default_factory=dict)
    world_size: int = 0
    unreadable: list[str] = field(default_factory=list)  # a sentence for each file that could not be used
    stale: str = ""  # a sentence about the files of an earlier job
    last_time: float = 0.0

    @property
    def missing(self) -> list[int]:
        return [rank for rank in range(self.world_size) if rank not in self.histories]

    @property
    def states(self) -> list[RankState]:
        return [_state(history) for history in self.histories.values()]

    @property
    def summary(self) -> str:
        text = f"read the flight recorder of {name_ranks(self.histories)}"
        if self.last_time:
            text += f", whose last call was at {_clock(self.last_time)}"
        if partial := [rank for rank, history in self.histories.items() if not history.is_whole]:
            text += (
                f". The earlier calls of {name_ranks(partial)} are not in it, because the ring has wrapped or only "
                "unfinished calls were dumped, so the ranks may have parted before what is shown"
            )
        return text


def is_dump(path: str, was_named: bool) -> bool:
    try:
        with open(path, "rb") as file:
            return begins_like_dump(file.read(_PEEK_BYTES), was_named)
    except OSError:
        return False


def begins_like_dump(start: bytes, was_named: bool) -> bool:
    """Any pickle that the user has named counts, so that they learn what is wrong with it."""
    if _PICKLE.match(start):
        return was_named or len(start) < 200 or bool(re.search(_KEYS, start))
    text = start.replace(b"\0", b"")  # UTF-16
    return bool(_JSON.match(text) and (re.search(_KEYS, text) or len(text) < 200))


def read(paths: Sequence[str]) -> Dumps:
    found, reader, dumps = Dumps(), Reader(), []
    ranks = ranks_in(paths)
    for path, facts in zip(paths, _reduced_in_parallel(paths), strict=True):
        if isinstance(facts, str):
            found.unreadable.append(f"{path}: {facts}")
        elif (rank := ranks[path]) is None:
            found.unreadable.append(f"{path}: has no rank in its name, and a dump does not say whose it is")
        else:
            dumps.append(_dump(path, rank, facts, reader))
            gc.freeze()  # or the collector walks millions of entries again and again
    if not dumps:
        return found
    newest = max(dumps, key=lambda dump: (dump.last_time, dump.written))
    current: dict[int, list[_Dump]] = {}
    stale = []
    for dump in sorted(dumps, key=lambda dump: -dump.last_time):
        earlier = current.get(dump.history.rank, [])
        if _is_of_earlier_job(dump, newest) or any(_backends(dump) == _backends(other) for other in earlier):
            stale.append(dump)
        else:
            current[dump.history.rank] = [*earlier, dump]
    if stale:
        last = max(dump.last_time for dump in stale)
        found.stale = (
            f"left out {counted(len(stale), 'dump')} from an earlier job or moment"
            + (f", which ended by {_clock(last)}" if last else "")
            + f": {abbreviate(sorted(dump.path for dump in stale), 4)}"
        )
    kept = [dump for own in current.values() for dump in own]
    found.world_size = max(max(dump.world_size for dump in kept), max(current) + 1)
    found.last_time = newest.last_time
    found.histories = {rank: _merged(current[rank], found.world_size) for rank in sorted(current)}
    _reopen_timeouts(found.histories, {rank: own[0].written for rank, own in current.items()})
    return found


def _reduced_in_parallel(paths: Sequence[str]) -> Iterator[dict[str, Any] | str]:
    """The children take turns, and each works on its next file while the others' answers are read."""
    count = min(len(paths) // _FILES_FOR_A_CHILD + 1, os.cpu_count() or 1, _MAX_CHILDREN)
    with contextlib.ExitStack() as stack:
        children = [stack.enter_context(contextlib.closing(_reduced(paths[n::count]))) for n in range(count)]
        for place in range(len(paths)):
            yield next(children[place % count])


def _reduced(paths: Sequence[str]) -> Generator[dict[str, Any] | str, None, None]:
    """Each file's facts, or what is wrong with it. A file that ends the child costs no other its turn."""
    done = 0
    while done < len(paths):
        command = [sys.executable, "-I", parsing.__file__]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        ) as child:
            assert child.stdin and child.stdout
            try:
                with contextlib.suppress(BrokenPipeError), child.stdin:
                    child.stdin.write(json.dumps(paths[done:]).encode())
                for line in child.stdout:
                    if line.endswith(b"\n"):
                        done += 1
                        yield json.loads(line)
            finally:
                child.kill()
        if done < len(paths):
            done += 1
            yield f"is nested deeper than the limit of {parsing.MAX_DEPTH} levels, or takes too long to read"


def _dump(path: str, rank: int, facts: dict[str, Any], reader: Reader) -> _Dump:
    groups = reader.groups(facts)
    entries = reader.entries(facts, groups)
    history = History(rank=rank, entries=entries, groups=groups, is_whole=facts["first_record"] == 0)
    return _Dump(path=path, history=history, written=os.path.getmtime(path), timeout=facts["timeout"])


def _backends(dump: _Dump) -> set[str]:
    """A rank has a recorder for each backend, and so may have several dumps."""
    return {entry.call.channel.backend for entry in dump.history.entries[-20:]}


def _is_of_earlier_job(dump: _Dump, newest: _Dump) -> bool:
    """torch's default file names have no job in them, so a smaller job leaves a larger one's files in place."""
    if newest.world_size and dump.history.rank >= newest.world_size and dump is not newest:
        return True
    if newest.world_size and dump.world_size not in (0, newest.world_size):
        return True
    if not dump.last_time:
        return False
    began = newest.history.entries[0].time or newest.last_time
    # Before a ring's first entry, a rank of the same job can have been stuck only for as long as the timeout.
    margin = _CLOCK_SECONDS if newest.history.is_whole else 2 * max(newest.timeout, 600)
    return dump.last_time < began - margin and bool(_backends(dump) & _backends(newest))


def _merged(dumps: Sequence[_Dump], world_size: int) -> History:
    history = dumps[0].history
    groups = {name: group for dump in dumps for name, group in dump.history.groups.items()}
    for name, group in groups.items():
        if group.description == _DEFAULT_GROUP and group.ranks is None:  # gloo does not list its members
            groups[name] = Group(_DEFAULT_GROUP, _everyone(world_size))
    entries = history.entries
    if len(dumps) > 1:
        entries = sorted(
            (entry for dump in dumps for entry in dump.history.entries), key=lambda e: e.time or 0
        )
    return replace(history, entries=entries, groups=groups)


@functools.cache
def _everyone(world_size: int) -> tuple[int, ...]:
    return tuple(range(world_size))


def _reopen_timeouts(histories: dict[int, History], written: dict[int, float]) -> None:
    """gloo counts a call that timed out as finished. It cannot be, if a member had not made it by a later time."""
    last_calls = {
        rank: history.entries[-1]
        for rank, history in histories.items()
        if history.entries and not history.unfinished and history.entries[-1].call.channel.backend == "gloo"
    }
    for rank, last in last_calls.items():
        if last.call.is_collective and any(
            _lacks(other, last) and written[other.rank] > (last.time or math.inf)
            for other in histories.values()
        ):
            history = histories[rank]
            histories[rank] = replace(
                history, entries=[*history.entries[:-1], last._replace(is_finished=False)]
            )


def _lacks(history: History, entry: Entry) -> bool:
    """Whether this member of the call's group has not made it, or has made another in its place."""
    calls = history.collectives.get(entry.call.channel)
    if not calls or history.last_sequence(entry.call.channel) > entry.sequence:
        return False
    own = calls.get(entry.sequence)
    return own is None or own.call.clashes_with(entry.call)


def _state(history: History) -> RankState:
    state = RankState(process=f"rank {history.rank}", rank=history.rank)
    if not history.unfinished:
        return replace(state, kind="idle", stage="no unfinished call")
    call, sequence, *_ = history.unfinished[0]
    frames = stacks.without_harness(call.stack)
    collective = Collective(
        name=call.name, group=call.channel.group, sequence=sequence, site=stacks.own_frame(frames)
    )
    return replace(state, kind="waiting", collective=collective, frames=frames, stack=stacks.as_text(frames))


def _clock(time: float) -> str:
    with contextlib.suppress(OverflowError, ValueError, OSError):
        return f"{datetime.datetime.fromtimestamp(time, datetime.timezone.utc):%Y-%m-%d %H:%M:%S} UTC"
    return "an unknown time"


def ranks_in(paths: Sequence[str]) -> dict[str, int | None]:
    """torch appends the rank to the name. People rename the files, or put each in a folder of its own."""
    numbers = {path: [int(text) for text in re.findall(r"[0-9]{1,20}", path)][::-1] for path in paths}
    # Counted from the end, the first place at which the numbers could be ranks.
    place = next(
        (
            place
            for place in range(8)
            if _could_be_ranks([each[place : place + 1] for each in numbers.values()])
        ),
        0,
    )
    ranks: dict[str, int | None] = {}
    for path in paths:
        folder, name = os.path.split(path)
        named = _NAMED_RANK.findall(name) or _NAMED_RANK.findall(os.path.basename(folder))
        number = int(named[-1]) if named else next(iter(numbers[path][place:]), None)
        is_near = len(paths) > 1 or re.search("[0-9]", name) or named
        ranks[path] = number if number is not None and number < _MAX_RANK and is_near else None
    return ranks


def _could_be_ranks(numbers: list[list[int]]) -> bool:
    present = [each[0] for each in numbers if each]
    is_small = max(present, default=0) < max(64 * len(present), 1024)
    return len(set(present)) > len(present) / 2 and len(set(present)) >= min(len(numbers), 2) and is_small
