"""Read what torch and NCCL print when a collective fails: each rank's call, and NCCL's own reason."""

import math
import re
from dataclasses import dataclass, replace

from diagdist.logs import origin
from diagdist.model.report import Collective, RankState

STRUCTURE = (
    *("by watchdog at work", "Last enqueued NCCL work", " collective #", "are the lagging ranks"),
    *("WorkNCCL", "monitoredB", "FingerPrint", " nranks ", "initialization options: size"),
)

_N = r"[0-9]{1,15}"
_GROUP_SIZE = re.compile(r"(?:NCCL INFO .* nranks|initialization options: size:) ([0-9]{1,6})\b")
_RANK = re.compile(r"\[(?:PG (?:ID \d+ PG )?(?:GUID )?(\w{1,64})[^\]]{0,80}? )?Rank ([0-9]{1,6})\]")
_TIMEOUT = re.compile(
    rf"timeout: WorkNCCL\(SeqNum=({_N}), OpType=(\w+)(?:, NumelIn=({_N}),)?(?:.*?Timeout\(ms\)=({_N}))?"
)
_FAILED_WORK = re.compile(rf"by watchdog at work(?: sequence id)?: ({_N})")
_DUMP_SIGNAL = re.compile(rf"Last enqueued NCCL work: (-?{_N}), last completed NCCL work: (-?{_N})")
_SOURCE = re.compile(r"from +rank ([0-9]{1,6})")
_DESYNC = re.compile(rf"\[([\d, ]+)\] (finished|joined but didn't finish) collective #({_N})")
_NAMED_LATE = re.compile(r"ranks \[([\d, ]+)\] are the lagging|Ranks? (\d[\d, ]*) failed to pass monitoredB")
_FINGERPRINT = re.compile(
    rf"Rank ([0-9]{{1,6}}) is running collective: CollectiveFingerPrint\((?:SequenceNumber=({_N}), )?OpType=(\w+)(?=[,)])"
    r"(?:, TensorShape=\[([\d, ]{0,100})\])?(?:, TensorDtypes=(\w+))?"
)
_BAR = re.compile(r"([^\r|]{0,80}\d%)\|[^|]*\| *(\S+) \[(?:(\d{1,3}):)?(\d\d):(\d\d)<([^\]]*)\]")
_EARLY_CALLS = 50
_WARNING, _LAST_ERROR, _ERROR = NCCL_STRUCTURE = ("NCCL WARN ", "Last error:", "NCCL error")
_MAX_RANKS, _MAX_TEXT = 1000, 300
_NO_REASON = ("Exception raised from", "Traceback", "frame #", "terminate called")


class Collectives:
    def __init__(self, file: str) -> None:
        self._file = file
        self.timed_out: dict[int, Collective] = {}  # the first call at which each rank gave up
        self.seen: dict[int, RankState] = {}  # what the lines say of other ranks
        self.busy: RankState | None = None  # a progress bar that ran all through a wait
        self.largest_group = 0  # so many ranks exist at least

    def take(self, line: str, number: int, previous: str) -> None:
        if ("nranks" in line or "options: size" in line) and (size := _GROUP_SIZE.search(line)):
            self.largest_group = max(self.largest_group, int(size[1]))
        if found := _TIMEOUT.search(line):
            self._take_timeout(found, line, number, previous)
        elif found := _FAILED_WORK.search(line):
            rank, group = _rank_and_group(line)
            if rank in self.timed_out and self.timed_out[rank].sequence == int(found[1]):
                self.timed_out[rank] = replace(self.timed_out[rank], group=group)
        elif found := _DUMP_SIGNAL.search(line):
            self._take_dump_signal(line, number, max(int(found[1]), 0), max(int(found[2]), 0))
        elif found := _NAMED_LATE.search(line):
            for rank in _numbers(found[1] or found[2]):
                self.seen.setdefault(rank, replace(self._state(rank, number), kind="idle"))
        for ranks, verb, sequence in _DESYNC.findall(line):
            call = Collective(sequence=int(sequence))
            for rank in _numbers(ranks):
                state = replace(self._state(rank, number), collective=call)
                self.seen.setdefault(rank, replace(state, kind="idle" if verb == "finished" else "waiting"))
        self._take_fingerprints(line, number)

    def _take_timeout(self, found: re.Match[str], line: str, number: int, previous: str) -> None:
        rank, group = _rank_and_group(line)
        if rank is None or rank in self.timed_out:
            return
        sequence, elements = int(found[1]), int(found[3]) if found[3] else None
        if found[4] and not self.timed_out:
            self._look_for_bar(f"{previous}\r{line}", number, sequence, int(found[4]) / 1000)
        name = found[2].lower().strip("_")
        self.timed_out[rank] = Collective(name=name, group=group, sequence=sequence, elements=elements)

    def _look_for_bar(self, text: str, number: int, sequence: int, timeout: float) -> None:
        """A bar that stopped when the job hung could show the same time by chance, so it must look like preparation."""
        for label, count, hours, minutes, seconds, rate in _BAR.findall(text):
            elapsed = 3600 * int(hours or 0) + 60 * int(minutes) + int(seconds)
            is_preparation = sequence <= _EARLY_CALLS or re.search(r"examples|ba\b|B/s", rate)
            if is_preparation and 0.85 * timeout <= elapsed <= 1.15 * timeout:
                self.busy = RankState(
                    process="a rank",
                    kind="running",
                    is_doubtful=True,
                    file=self._file,
                    line=number,
                    stage=f"{' '.join(label.split())}, {count} after {elapsed} s",
                )

    def _take_dump_signal(self, line: str, number: int, enqueued: int, completed: int) -> None:
        rank, group = _rank_and_group(line)
        if rank is not None:
            is_waiting = enqueued > completed
            call = Collective(group=group, sequence=completed + 1 if is_waiting else enqueued)
            state = replace(self._state(rank, number), collective=call)
            self.seen.setdefault(rank, replace(state, kind="waiting" if is_waiting else "idle"))

    def _take_fingerprints(self, line: str, number: int) -> None:
        """TORCH_DISTRIBUTED_DEBUG=DETAIL compares calls that have met, whatever their sequence numbers."""
        for rank, _, name, shape, dtype in _FINGERPRINT.findall(line):
            elements = math.prod(_numbers(shape)) if shape else None
            call = Collective(
                name=name.lower().strip("_"), group="compared", sequence=0, elements=elements, dtype=dtype
            )
            self.seen.setdefault(
                int(rank), replace(self._state(int(rank), number), kind="waiting", collective=call)
            )

    def _state(self, rank: int, number: int) -> RankState:
        return RankState(process=f"rank {rank}", rank=rank, file=self._file, line=number)


def signalling_rank(line: str) -> tuple[bool, int | None]:
    """Whether this line only passes on another rank's signal to dump, and that rank if it is named."""
    if "Last enqueued NCCL work" not in line or "this local rank" in line:
        return False, None
    found = _SOURCE.search(line)
    return True, int(found[1]) if found else None


def _rank_and_group(line: str) -> tuple[int | None, str]:
    """In `[Rank N]`, N counts within the group. The line's tag has the global rank."""
    found = _RANK.search(line)
    tagged, kind = origin.tag(line[: found.start()] if found else line)
    if not found:
        return tagged if kind == "global" else None, ""
    rank = tagged if tagged is not None and kind == "global" else int(found[2])
    unnamed = "" if rank == int(found[2]) else f"a subgroup of rank {rank}"
    return rank, found[1] or unnamed


def _numbers(text: str) -> list[int]:
    return [int(digits) for digits in re.findall("[0-9]{1,9}", text)]


@dataclass
class Reason:
    warning: str = ""  # the last one before the error
    last_error: str = ""


class NcclNotes:
    def __init__(self) -> None:
        self.reasons: dict[int | None, Reason] = {}  # for each rank's first error
        self._warnings = ["", ""]  # the last two that differ
        self._awaited: dict[int | None, tuple[int, str]] = {}  # the line and the prefix of "Last error:"

    def take(self, line: str, number: int) -> None:
        if self._awaited:
            self._take_reason(line, number)
        if _WARNING in line:
            if (text := line.partition(_WARNING)[2].strip()[:_MAX_TEXT]) != self._warnings[1]:
                self._warnings = [self._warnings[1], text]
        elif (_ERROR in line or _LAST_ERROR in line or _is_return_trace(line)) and len(
            self.reasons
        ) < _MAX_RANKS:
            prefix, label, rest = line.partition(_LAST_ERROR)
            if label and not rest.strip() and origin.tag(prefix)[0] is None and self.reasons:
                rank = next(reversed(self.reasons))  # C++ tags only the first line of its message
            else:
                rank = origin.tag(prefix)[0]
            reason = self.reasons.setdefault(rank, Reason(self._warnings[1]))
            if label and not reason.last_error:
                if rest.strip():
                    self._set(reason, rest)
                else:
                    self._awaited[rank] = number, prefix

    def _take_reason(self, line: str, number: int) -> None:
        for rank, (label_line, prefix) in list(self._awaited.items()):
            if origin.tag(line[: len(prefix)]) == origin.tag(prefix):
                del self._awaited[rank]
                # A prefix with a time in it has other digits, and the same length.
                has_prefix = line[: len(prefix)][-2:] == prefix[-2:]
                self._set(self.reasons[rank], line[len(prefix) :] if has_prefix else line)
            elif number - label_line > _MAX_RANKS:
                del self._awaited[rank]

    def _set(self, reason: Reason, text: str) -> None:
        text = text.strip()[:_MAX_TEXT]
        if text and not text.startswith(_NO_REASON):
            reason.last_error = text
            if reason.warning == text:
                reason.warning = self._warnings[0] if text == self._warnings[1] else ""


def _is_return_trace(line: str) -> bool:
    return " -> " in line and bool(
        re.search(r"NCCL INFO \S*(group|init|bootstrap|enqueue)\.c[cu]:\d+ -> \d", line)
    )
