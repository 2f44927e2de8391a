"""Which rank and host a line belongs to: from its prefix, its file's name, or the launcher's own words."""

import functools
import re
from collections import deque
from collections.abc import Hashable

from diagdist.logs.events import Event, RankIs

STRUCTURE = (
    "  host  ",
    " (local_rank: ",
    "-- Process ",
    "Sending process",
    "MEMBER: ",
    "All distributed processes",
    "debug info to ",
    ") world_rank=",
)
_USUAL_NODE = 8  # ranks
_MAX_PROCESSES = 100_000

_NUMBER, _HOST = "([0-9]{1,6})", r"([A-Za-z][\w.-]{0,80})"
_TAGS: dict[RankIs, re.Pattern[str]] = {
    "global": re.compile(rf"\[[Rr]ank ?{_NUMBER}\]:|\(\w+ rank={_NUMBER} |\(Worker_TP{_NUMBER}(?:_EP\d+)? "),
    "local": re.compile(rf"\[(?:default|trainer){_NUMBER}\]:"),
    # srun, mpirun before and since Open MPI 5, and SageMaker
    "task": re.compile(
        rf"^ {{0,5}}{_NUMBER}: |\[(?:[\w.-]{{1,100}}@)?\d+,{_NUMBER}\] ?<std|,mpirank:{_NUMBER},"
    ),
}
_IN_PATH: dict[RankIs, re.Pattern[str]] = {
    "global": re.compile(rf"(?i)(?<!node.)(?<!local.)rank[-_.]?{_NUMBER}(?!\d)"),
    "task": re.compile(rf"(?i)attempt_\d+/{_NUMBER}/|(?:worker|task)[-_.]?([0-9]{{1,2}})(?!\d)"),
    "local": re.compile(rf"(?i)local.rank[-_.]?{_NUMBER}(?!\d)"),
}
_HAS_TAG = re.compile(r"\d\]|^ *\d+: |pid=|rank[=:]|_TP")
_SGLANG = rf"\[[\d: .-]{{19,26}}(?: [DP]P\d+)* TP{_NUMBER}(?: EP\d+)?\] "
_IN_TEXT: dict[RankIs, re.Pattern[str]] = {
    "local": re.compile(rf"\blocal_rank: {_NUMBER}"),
    "global": re.compile(
        rf"\[(?:PG [^\]]{{0,60}})?Rank {_NUMBER}\]|\[{_NUMBER}\] is setting up|Error: Rank {_NUMBER}[:,] |{_SGLANG}"
        rf"|\b(?:rank=|for rank |on rank: |process rank |process (?=\d+ terminated)|Rank (?=\d+ crashed)){_NUMBER}\b"
    ),
}
_HOST_IN_LINE = re.compile(
    rf"(?<![\w.-]){_HOST}:\d+:\d+ \[\d+\] |srun: error: {_HOST}: task| on node {_HOST} exited"
    rf"|^{_HOST} +\| |^\[pod/{_HOST}/|^([a-z][a-z.-]*\d[\w.-]*|\d+(?:\.\d+){{3}}): |\bip=([\d.]+)[),]"
    rf"|,mpirank:\d+,{_HOST}\]| {_HOST} kernel: "
)
_PROCESS = re.compile(r"(?:\(| )pid=(\d{1,9})(?:, ip=([\d.]+))?[),]")  # as Ray and vLLM name one
_RAY_WORKER = re.compile(rf"ip=([\d.]+), pid=(\d{{1,9}})\) world_rank={_NUMBER}")


def _last(pattern: re.Pattern[str], text: str) -> str | None:
    found = [group for match in pattern.finditer(text) for group in match.groups() if group]
    return found[-1] if found else None


def _rank(patterns: dict[RankIs, re.Pattern[str]], text: str) -> tuple[int | None, RankIs]:
    return next(
        ((int(found), kind) for kind, p in patterns.items() if (found := _last(p, text))), (None, "global")
    )


@functools.lru_cache(maxsize=4096)
def tag(prefix: str) -> tuple[int | None, RankIs]:
    """The last tag before the text counts, since ranks can share a line."""
    return _rank(_TAGS, prefix)


@functools.lru_cache(maxsize=1024)
def writer(prefix: str) -> Hashable:
    """What tells this line's process from others that write to the same log. None if nothing does."""
    if not _HAS_TAG.search(prefix):
        return None
    rank, kind = tag(prefix[-400:])
    if kind == "local" and (task := _last(_TAGS["task"], prefix)):
        return task, rank
    # Workers can inherit the prefix of the process that started them.
    processes = (
        _PROCESS.findall(prefix) if "pid=" in prefix and not (kind == "global" and rank is not None) else None
    )
    return processes[-1] if processes else rank


def announcer(line: str) -> int | None:
    """SGLang and torch's checkpointer name the rank only on a traceback's first line."""
    found = re.search(rf"{_SGLANG}|\(RANK {_NUMBER}\)", line) if " TP" in line or "(RANK" in line else None
    return int(found[1] or found[2]) if found else None


def host(line: str) -> str | None:
    return _last(_HOST_IN_LINE, line[:300])


class LauncherNotes:
    def __init__(self, file: str) -> None:
        self.failed: dict[int, tuple[int, str | None]] = {}  # from torchrun's summary; rank: local rank, host
        self.members: dict[int, Event] = {}  # Lightning's ranks, until it says that all have come
        self.dumps: deque[str] = deque(maxlen=100)  # the files that the flight recorder says it has written
        self._file = file
        self._file_rank = _rank(_IN_PATH, "/".join(re.split(r"[\\/]", file)[-3:]))
        self._stopped: set[str] = set()  # the ids of the processes that the launcher ended
        self._ray_workers: dict[str, dict[str, int]] = {}  # each one's rank, by process id and address
        self._bases: set[int] = set()  # the first rank of each node that the log speaks of
        self._by_local_rank: dict[int, set[int]] = {}
        self._lowest, self._highest = 10**6, 0  # of the global ranks seen
        self._host: str | None = None
        self._is_in_task = False  # torchrun's own lines have a task's tag
        self._named: tuple[int, int] | None = None  # a rank that the log has just named, and up to which line

    def take(self, line: str, number: int) -> None:
        if found := re.search(r" host {2,}: (\S+)", line):
            self._host = found[1]
        elif found := re.search(rf" rank *: {_NUMBER} \(local_rank: {_NUMBER}", line):
            self._named = int(found[1]), number + 2
            self._is_in_task |= bool(_TAGS["task"].search(line[: found.start()]))
            self.failed[int(found[1])] = int(found[2]), self._host
            self._learn(int(found[1]), int(found[2]))
        elif (found := _RAY_WORKER.search(line)) and len(self._ray_workers) < _MAX_PROCESSES:
            self._ray_workers.setdefault(found[2], {})[found[1]] = int(found[3])
        elif found := re.search(rf"-- Process {_NUMBER} terminated", line):
            self._named = int(found[1]), number + 300
        elif found := re.search(r"Sending process (\d+) closing signal", line):
            self._stopped.add(found[1][:9])
        elif found := re.search(rf"GLOBAL_RANK: {_NUMBER}, MEMBER: \d+/{_NUMBER}", line):
            cause = "ranks-duplicated" if int(found[1]) in self.members else "world-size-mismatch"
            self.members[int(found[1])] = Event(cause, found[0], file=self._file, line=number)
        elif found := re.search(r"Finished writing \w+ debug info to (\S+)", line):
            self.dumps.append(found[1])
        elif "All distributed processes" in line:
            self.members.clear()

    def has_stopped(self, line: str) -> bool:
        """Whether this line is about a process that the launcher itself ended."""
        found = re.search(r"pid: (\d+)\)", line) if "pid: " in line else None
        return found is not None and found[1] in self._stopped

    def place(self, event: Event, line: str) -> None:
        """Improve on the line's tag, unless that is the global rank. A file's name counts last."""
        in_text = _rank(_IN_TEXT, line) if event.cause else (None, "global")
        named = self._named[0] if self._named and event.last_line <= self._named[1] else None
        options = [(event.rank, event.rank_is), (self._ray_rank(line), "global"), (named, "global"), in_text]
        known = [option for option in options if option[0] is not None]
        if all(kind == "task" for _, kind in known) and self._file_rank[0] is not None:
            known.append(self._file_rank)
        if known:
            event.rank, event.rank_is = min(known, key=lambda option: list(_TAGS).index(option[1]))
        if event.rank is not None and event.rank_is == "global":
            self._lowest, self._highest = min(self._lowest, event.rank), max(self._highest, event.rank)
            if "]:[rank" in line and (local := _last(_TAGS["local"], line)):
                self._learn(event.rank, int(local))

    def settle(self, event: Event) -> None:
        """Once the log is read, turn a local rank into a global one, or else into none."""
        if event.rank is not None and event.rank_is != "global":
            # Under torchrun, a task is a whole node. The folders of its --log-dir are named by local rank.
            is_local = event.rank_is == "local" or "attempt_" in self._file
            if is_local and (self._bases or event.rank_is == "local"):
                local, event.rank = event.rank, self._global_rank(event.rank)
                event.local_rank = local if event.rank is None else None
            elif self.failed and (self._is_in_task or self._file_rank[0] is not None):
                event.rank = None
            event.rank_is = "global"
        if event.rank in self.failed:
            event.host = self.failed[event.rank][1] or event.host

    def _learn(self, rank: int, local_rank: int) -> None:
        self._bases.add(rank - local_rank)
        self._by_local_rank.setdefault(local_rank, set()).add(rank)

    def _global_rank(self, local_rank: int) -> int | None:
        same = self._by_local_rank.get(local_rank, ())
        if len(same) == 1:
            return min(same)
        if len(self._bases) == 1:
            return min(self._bases) + local_rank
        is_first_node = not self._bases and self._lowest == 0 and self._highest < _USUAL_NODE
        return local_rank if is_first_node else None

    def _ray_rank(self, line: str) -> int | None:
        processes = _PROCESS.findall(line) if self._ray_workers else []
        for pid, address in reversed(processes):
            by_address = self._ray_workers.get(pid, {})
            if address in by_address:
                return by_address[address]
            if len(by_address) == 1 and not address:
                return min(by_address.values())
        return None
