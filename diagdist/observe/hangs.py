"""Follow what each rank does over time: which wait, for how long, and whether anything else goes on.

While every rank issues calls, nothing is looked at. A rank that stands still is first looked at from outside,
and its agent is asked for two more numbers. Evidence that is old or missing never counts as a wait.
"""

import contextlib
import enum
import statistics
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import psutil

from diagdist.agent.record import Counters, Request
from diagdist.blame.waits import JOINING, Wait, is_in_data_loader, waiting_in
from diagdist.model import stacks
from diagdist.model.history import NEW_GROUP
from diagdist.model.report import Collective
from diagdist.observe import obstacles
from diagdist.observe.usage import Activity, Meter, Usage
from diagdist.observe.workers import Worker, Workers
from diagdist.processes import live_stacks, trees
from diagdist.processes.live_stacks import Threads

WINDOW_SECONDS = 2
MAX_PAUSE_SECONDS = 30  # before a rank that stands still is looked at, and between two looks
_HELD_SECONDS = 0.9  # two of the agent's ticks
_MAX_LOADER_WORKERS = 16
_LOOPING_CALLS = (*JOINING, NEW_GROUP)  # these wait in a loop of Python, and are not made again and again
_UNNAMED = Wait(Collective(), "collective")


class Proof(enum.Enum):
    """How sure it is that a rank which seems to wait gets nowhere."""

    SURE = enum.auto()
    ON_GPU = enum.auto()  # it waits for its GPU, which may be at work
    OVERLAPPING = enum.auto()  # it has a call pending, and runs all the same


@dataclass
class _Track:
    """One process, as of the last window."""

    counters: Counters | None = None
    is_fresh: bool = False  # the counters were written during this window
    still_for: float = 0.0  # since it issued a call
    pauses: deque[float] = field(default_factory=lambda: deque([0, 0, 0], maxlen=3))  # the last that ended
    next_look: float = 0.0  # by `still_for`
    is_stack_current: bool = False
    has_stayed: bool = False  # its main thread is in one long call
    has_moved: bool = False  # it has got somewhere during this window
    wait: Wait | None = None
    proof: Proof = Proof.SURE
    waited: float = 0.0  # in the present wait
    activity: Activity = field(default_factory=Activity)
    untouched_for: float = 0.0  # since it worked, or read or wrote a byte


class Hangs:
    def __init__(self, workers: Workers, members: Callable[[], list[psutil.Process]], limit: float) -> None:
        """`members` finds all processes that may work for the job. `limit` is --hang-after."""
        self._workers, self._members, self._meter = workers, members, Meter()
        self._max_pause = min(MAX_PAUSE_SECONDS, limit / 2)
        self._tracks: dict[int, _Track] = {}
        self._window_began: float | None = None
        self.waits: dict[int, Wait] = {}  # by process id
        self.quiet_seconds = 0.0  # since anything worked, or any wait began or ended
        self.is_looking = False  # some rank has stood still for longer than is usual for it

    @property
    def longest_wait(self) -> float:
        return max((self._tracks[pid].waited for pid in self.waits), default=0)

    @property
    def working(self) -> set[int]:
        """The processes that have worked during the later part of the longest wait."""
        longest_wait = self.longest_wait
        return {pid for pid, track in self._tracks.items() if track.activity.is_working(longest_wait)}

    def still_seconds(self, pid: int) -> float:
        """Since it last issued a call."""
        return self._tracks[pid].still_for if pid in self._tracks else 0

    def rested_seconds(self, pid: int) -> float:
        """Since it, or a process under it, last worked."""
        return self._tracks[pid].activity.rested if pid in self._tracks else 0

    def untouched_seconds(self, pid: int) -> float:
        return self._tracks[pid].untouched_for if pid in self._tracks else 0

    def observe(self, now: float) -> None:
        """`now` is by a monotonic clock."""
        if self._window_began is None:
            self._window_began = now
        window = now - self._window_began
        if window < WINDOW_SECONDS:
            return
        self._window_began = now
        # A long window means that we were suspended, and probably the job with us.
        elapsed = min(window, 2 * WINDOW_SECONDS)
        followed = self.followed
        self._tracks = {worker.pid: self._tracks.get(worker.pid) or _Track() for worker in followed}
        earlier = {worker.pid: self._count(worker, elapsed) for worker in followed}
        if not any(track.still_for for track in self._tracks.values()):
            self._note_progress(elapsed)
            return
        processes = list({*self._members(), *(worker.process for worker in followed if worker.process)})
        usage = self._meter.measure(processes, self._workers, window, with_network=self.is_looking)
        for worker in followed:
            self._follow_main_thread(worker, earlier[worker.pid], usage.setdefault(worker.pid, Usage()))
        self._look(followed, usage)
        for worker in followed:
            self._follow_wait(worker, usage[worker.pid], elapsed)
        working = self._working(usage)
        self._choose_waits(working)
        for pid, track in self._tracks.items():
            if pid in working:
                track.activity.add_work(elapsed, is_sure=track.has_moved or usage[pid].is_main_busy)
            else:
                track.activity.add_rest(elapsed)
            is_touched = pid in working or usage[pid].touches_files
            track.untouched_for = 0 if is_touched else track.untouched_for + elapsed
        self.quiet_seconds = 0 if working else self.quiet_seconds + elapsed

    def take_stacks(self, workers: Collection[Worker]) -> None:
        """And find what holds each one up."""
        found = live_stacks.take(self._workers.records, [worker.pid for worker in workers])
        for worker in workers:
            if worker.pid in found or not self._tracks.get(worker.pid, _Track()).is_stack_current:
                worker.threads, worker.runs_in_thread = _with_users_thread_first(found.get(worker.pid, ()))
            worker.looked_at, worker.child_stacks = time.time(), ()
            if worker.process is None:
                continue
            subject = obstacles.Subject(
                process=worker.process,
                threads=worker.threads,
                rank_of=self._workers.rank_of,
                uses_gpu=worker.counters is not None and worker.counters.uses_gpu,
                lingering=worker.counters.lingering if worker.counters else (),
            )
            worker.obstacle = obstacles.find(subject)
            worker.telling_stack = obstacles.telling_stack(subject, worker.obstacle)
            if is_in_data_loader(worker.stack):
                children = trees.descendants([worker.process])[:_MAX_LOADER_WORKERS]
                seen = live_stacks.from_outside(child.pid for child in children).values()
                worker.child_stacks = tuple(each[0] for each in seen if not isinstance(each, str))

    @property
    def followed(self) -> list[Worker]:
        """The ranks. While there are none, their launcher, which may wait for other nodes, or else the script."""
        ranks = [worker for worker in self._workers.ranks if worker.gone_at is None]
        return (
            ranks or [worker for worker in self._workers.alive if worker.is_launcher] or self._workers.drivers
        )

    def _count(self, worker: Worker, elapsed: float) -> Counters | None:
        """Take in the process's counters, and return those from before."""
        track, now = self._tracks[worker.pid], worker.counters
        before, track.counters = track.counters, now
        track.is_fresh = now is not None and (before is None or now.at != before.at)
        track.has_moved = now is not None and (before is None or now.issued != before.issued)
        if not track.has_moved:
            track.still_for += elapsed
            return before
        if track.still_for:
            track.pauses.append(track.still_for)
        track.still_for = track.next_look = track.waited = 0
        track.wait, track.is_stack_current = None, False
        return before

    def _note_progress(self, elapsed: float) -> None:
        self._meter, self.waits, self.quiet_seconds, self.is_looking = Meter(), {}, 0, False
        for track in self._tracks.values():
            track.activity.add_work(elapsed, is_sure=True)
            track.untouched_for = 0

    def _follow_main_thread(self, worker: Worker, before: Counters | None, usage: Usage) -> None:
        track, now = self._tracks[worker.pid], worker.counters
        is_held = is_held_as_before = False
        if now and before and track.is_fresh:
            is_held = now.held_since is not None and now.at - now.held_since >= _HELD_SECONDS
            is_held_as_before = is_held and now.held_since == before.held_since
            if now.status and before.status and now.status.completed != before.status.completed:
                track.has_moved = True
        track.has_stayed = is_held or not usage.has_main_run
        if worker.runs_in_thread:
            track.has_stayed, is_held_as_before = not usage.is_computing, False
        if usage.has_main_run and not is_held_as_before:
            track.is_stack_current = False

    def _look(self, followed: Sequence[Worker], usage: Mapping[int, Usage]) -> None:
        still = [worker for worker in followed if self._is_unusually_still(worker, usage[worker.pid])]
        due = [worker for worker in still if self._is_due(self._tracks[worker.pid])]
        self.is_looking = bool(still)
        if due or any(self._tracks[worker.pid].has_stayed or worker.pid in self.waits for worker in still):
            self._workers.records.ask(Request.STATUS)
        places = {worker.pid: worker.stack[:1] for worker in due}
        self.take_stacks(due)
        for worker in due:
            track = self._tracks[worker.pid]
            track.is_stack_current = True
            track.next_look = track.still_for + min(track.still_for / 2, MAX_PAUSE_SECONDS)
            has_gone_on = places[worker.pid] and worker.stack and places[worker.pid] != worker.stack[:1]
            if has_gone_on and not track.wait:
                track.has_moved = True

    def _is_unusually_still(self, worker: Worker, usage: Usage) -> bool:
        """A pause that the rank has made twice lately is part of its steps."""
        track = self._tracks[worker.pid]
        if self.waits:
            return track.still_for > 0
        if worker.counters is None and usage.is_working:  # it is starting up
            return False
        return track.still_for > min(statistics.median(track.pauses), self._max_pause)

    def _is_due(self, track: _Track) -> bool:
        if not track.is_stack_current and (track.has_stayed or track.wait):
            return True
        return track.still_for >= track.next_look

    def _follow_wait(self, worker: Worker, usage: Usage, elapsed: float) -> None:
        track = self._tracks[worker.pid]
        wait, proof = self._wait_of(worker, usage)
        # While the ranks join, rank 0 polls its own store, whose port is not known yet.
        is_exchanging = wait and usage.uses_network and (worker.store or wait.call.name not in JOINING)
        if wait != track.wait or is_exchanging:
            track.has_moved = True
        track.waited = track.waited + elapsed if wait and not track.has_moved else 0
        track.wait, track.proof = wait, proof

    def _wait_of(self, worker: Worker, usage: Usage) -> tuple[Wait | None, Proof]:
        track = self._tracks[worker.pid]
        counters = worker.counters if track.is_fresh else None
        shown = waiting_in(worker.stack) if track.is_stack_current else None
        has_peers = (worker.identity.world_size or 0) > 1
        if shown and _is_plain_wait(shown, track, counters) and (has_peers or shown.kind != "poll"):
            return shown, Proof.SURE
        if not usage.is_main_busy and (in_thread := _wait_in_thread(worker)):
            return in_thread, Proof.SURE
        if counters is None or counters.status is None or not has_peers:
            return None, Proof.SURE
        is_blocked = track.has_stayed and (counters.uses_gpu or not usage.is_main_busy)
        if _has_pending_call(worker, shown):
            return (shown or _UNNAMED, Proof.SURE) if is_blocked else (_UNNAMED, Proof.OVERLAPPING)
        if not is_blocked:
            return None, Proof.SURE
        # Not any thread: at a timeout, one of torch's is busy with a dump, also in a rank that only sleeps.
        is_spinning = usage.is_computing if worker.runs_in_thread else usage.is_main_busy
        if counters.uses_gpu and (is_spinning or (shown and shown.kind == "computing")):
            is_sure = not counters.status.is_recorded and self._is_ahead_of_a_peer(counters)
            return shown or _UNNAMED, Proof.SURE if is_sure else Proof.ON_GPU
        if shown and (shown.kind == "maybe" or not counters.status.is_recorded):
            return shown, Proof.SURE
        return None, Proof.SURE

    def _is_ahead_of_a_peer(self, counters: Counters) -> bool:
        """Then its last collective cannot have ended, which shows a wait with no recorder."""
        peers = [track.counters for track in self._tracks.values() if track.counters and track.is_fresh]
        return any(counters.lead_over(peer) > 0 for peer in peers)

    def _working(self, usage: Mapping[int, Usage]) -> set[int]:
        """The processes that work, other than in a wait or as a launcher, and the ranks that they work for."""
        working = {pid for pid, track in self._tracks.items() if track.has_moved}
        for pid, used in usage.items():
            worker, track = self._workers.get(pid), self._tracks.get(pid)
            if worker and track:
                if _is_at_work(worker, track, used):
                    working.add(pid)
            elif used.is_working and not (worker and worker.is_launcher):
                working.add(pid)
                with contextlib.suppress(StopIteration):
                    working.add(next(owner for owner in trees.lineage(pid) if owner in self._tracks))
        return working

    def _choose_waits(self, working: set[int]) -> None:
        """A wait that is not sure is shown only if nothing explains more, and never makes the job quiet."""
        waiting = {pid: track for pid, track in self._tracks.items() if track.wait}
        doubtful = {pid for pid, track in waiting.items() if track.proof is not Proof.SURE}
        has_idle_rank = any(w.pid not in waiting and w.pid not in working for w in self._workers.ranks)
        has_sure_wait = len(doubtful) < len(waiting)
        self.waits = {}
        for pid, track in waiting.items():
            is_shown = has_idle_rank or (track.proof is Proof.ON_GPU and not has_sure_wait)
            if track.wait and (pid not in doubtful or is_shown):
                self.waits[pid] = track.wait
        working |= doubtful


def _with_users_thread_first(threads: Threads) -> tuple[Threads, bool]:
    """And whether that is another than the main one, as in a worker of Ray."""
    if threads and threads[0] and threads[0][-1].file.endswith("default_worker.py"):
        for stack in threads[1:]:
            if any(map(stacks.is_own_code, stack)):
                return (stack, *(each for each in threads if each is not stack)), True
    return threads, False


def _is_plain_wait(shown: Wait, track: _Track, counters: Counters | None) -> bool:
    """Whether the stack shows a wait for other ranks, and it is one wait and not many short ones."""
    if shown.call.name in _LOOPING_CALLS:
        return True
    if shown.kind == "poll":
        return counters is not None
    if shown.kind != "collective":
        return False
    is_counted = counters is not None and bool(counters.collectives) and counters.held_since is None
    return track.has_stayed or is_counted


def _wait_in_thread(worker: Worker) -> Wait | None:
    """The main thread may be waiting for a pool of threads."""
    waits = map(waiting_in, worker.threads[1:]) if worker.counters and worker.counters.collectives else ()
    return next((wait for wait in waits if wait and wait.kind == "collective"), None)


def _has_pending_call(worker: Worker, shown: Wait | None) -> bool:
    """gloo's calls can end out of order, and its counters then stay apart, so the entries have the last word."""
    counters = worker.counters
    if not (counters and counters.status and counters.status.is_pending):
        return False
    if saved := worker.history:
        return bool(saved.history.unfinished)
    return counters.uses_gpu or shown is not None


def _is_at_work(worker: Worker, track: _Track, usage: Usage) -> bool:
    if worker.is_launcher:  # its other threads serve the store, whatever the job does
        return usage.is_main_busy
    if worker.is_in_debugger:  # a person is
        return True
    if track.wait:
        # With a GPU, the threads of autograd and of NCCL spin while they wait.
        uses_gpu = worker.counters is not None and worker.counters.uses_gpu
        return usage.uses_files or (usage.are_others_busy and not uses_gpu)
    is_uncounted = worker.counters is not None and not track.is_fresh  # so it may be making calls
    return usage.is_working or (is_uncounted and usage.has_main_run)
