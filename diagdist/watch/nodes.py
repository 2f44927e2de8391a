"""Get a verdict on the job: from all of its nodes where they are linked, and otherwise from this one alone."""

import contextlib
import enum
import os
import queue
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import psutil

from diagdist.agent import startup
from diagdist.agent.record import KEEP_STORE
from diagdist.blame import verdicts
from diagdist.blame.evidence import Evidence
from diagdist.blame.verdicts import Verdict
from diagdist.model.overview import Row
from diagdist.model.report import NodeView
from diagdist.observe import views
from diagdist.observe.workers import REAP_SECONDS, Worker
from diagdist.processes import trees
from diagdist.processes.records import HISTORY_SECONDS
from diagdist.recorder import live, packing
from diagdist.watch.exchange import Exchange, Judge, Store, StoreLost
from diagdist.watch.local import LocalJob

_CONNECT_SECONDS = 60  # for which a verdict waits for the link to come up
_STORE_SECONDS, _LATE_STORE_SECONDS = 20, 3  # to reach the store, which may have gone once the job has failed
_SETTLE_SECONDS = 1  # so that a failure that the others have noticed is noticed here too
_VIEW_SECONDS = 60
_FINAL_SECONDS = 90
_LEAVE_SECONDS = 3
_ROWS_SECONDS = 5


class Nodes:
    def __init__(self, local: LocalJob, variables: Mapping[str, str], limit: float) -> None:
        """`variables` are the command's, and `limit` is --hang-after."""
        self._local, self._variables, self._limit = local, variables, limit
        self._peers: Peers | None = None
        self._is_asked = False  # with no link
        # These four are about the present attempt.
        self._pids: set[int] = set()
        self._failure: Verdict | None = None  # the first that the nodes have agreed on
        self._has_linked = self._has_told_of_failure = False
        self._audited: Verdict | None = None

    @property
    def is_linked(self) -> bool:
        """Whether the verdicts are to come from all nodes."""
        peers = self._peers
        if peers and peers.state is Link.CONNECTING:
            return time.monotonic() - peers.began < _CONNECT_SECONDS
        return peers is not None and peers.state is Link.CONNECTED

    def ask(self) -> None:
        """A later look brings the verdict."""
        if not (self._peers and self.is_linked):
            self._is_asked = True
        elif not self._peers.is_in_round:
            self._peers.ask()

    def look(self) -> Verdict | None:
        """Answer the other nodes if they call, and return a verdict if one has come."""
        self._connect(has_failed=False)
        if self._peers and (verdict := self._take_part(self._peers, has_ended=False)):
            return verdict
        if not self._is_asked or self.is_linked:
            self._is_asked = False
            return None
        if self._local.may_audit_be_over:
            self._is_asked = False
            return self.judge_alone(self._limit)
        hangs = self._local.hangs
        if verdicts.kind_of_wait(hangs.longest_wait, hangs.quiet_seconds, self._limit) == "nothing":
            self._is_asked = False
            return Verdict(kind="nothing")
        if not self._local.has_histories():
            return None
        self._is_asked = False
        return self._failure or self.judge_alone(self._limit)

    def all_rows(self, own: Callable[[], tuple[Row, ...]]) -> tuple[Row, ...]:
        """This node's, and those of the nodes that are linked to it."""
        peers = self._peers
        if peers is None or peers.state is not Link.CONNECTED:
            return own()
        peers.ask_for_rows()
        rows = own()
        peers.give_rows(rows)  # another node may be asking at the same time
        with contextlib.suppress(queue.Empty):
            return rows + peers.others_rows.get(timeout=_ROWS_SECONDS)
        return rows

    def give_rows(self, own: Callable[[], tuple[Row, ...]]) -> None:
        """If another node has asked for them."""
        if self._peers and self._peers.are_rows_wanted:
            self._peers.give_rows(own())

    def last_look(self, has_failed: bool) -> Verdict | None:
        """The verdict of a round that this node has answered."""
        if not (peers := self._peers):
            return None
        deadline = time.monotonic() + (_LEAVE_SECONDS if has_failed else 0)
        while peers.is_in_round and peers.called_at is None and time.monotonic() < deadline:
            time.sleep(0.1)
        return self._next_verdict(peers)

    def settle(self) -> Verdict:
        """Once the job here has failed, wait for the verdict on that."""
        self._connect(has_failed=True)
        deadline = time.monotonic() + _FINAL_SECONDS
        while self._peers and time.monotonic() < deadline:
            is_over = not self.is_linked or (self._has_told_of_failure and not self._peers.is_in_round)
            verdict = self._take_part(self._peers, has_ended=True)
            if self._failure or (is_over and not verdict):
                break
            time.sleep(0.1)
        return self._failure or verdicts.of_ended_job(self._own_evidence(has_failed=True), self._limit)

    def settle_audit(self) -> Verdict:
        """Once the job here has succeeded or has been stopped, wait for the other nodes' ranks to get as far."""
        if not self._audited:
            self._connect(has_failed=True)
        deadline = time.monotonic() + _FINAL_SECONDS
        while self._peers and self.is_linked and time.monotonic() < deadline:
            if self._audited or self._failure:
                break
            self.ask()
            self._take_part(self._peers, has_ended=False)
            time.sleep(0.1)
        return self._audited or self._failure or verdicts.of_audit(self._own_evidence(has_failed=False))

    def judge_alone(self, limit: float) -> Verdict:
        return verdicts.of_running_job(self._own_evidence(self._local.has_failed_rank), limit)

    def leave(self, has_failed: bool) -> None:
        if self._peers:
            self._peers.leave(self._local.packed_view(has_failed), _LEAVE_SECONDS)

    def _own_evidence(self, has_failed: bool) -> Evidence:
        view, saved = self._local.view(has_failed)
        peers, lost = self._peers, list[NodeView]()
        if peers and peers.state is Link.LOST and peers.store_holder:
            lost.append(peers.store_holder)
        return Evidence(nodes=(view,), histories=live.combine(saved), lost=tuple(lost), has_store=False)

    def _judge_all(self, seen: Sequence[NodeView], lost: Sequence[NodeView]) -> Verdict:
        return judge(seen, lost, self._limit)

    def _take_part(self, peers: "Peers", has_ended: bool) -> Verdict | None:
        local, verdict = self._local, self._next_verdict(peers)
        has_failed = has_ended or local.has_failed_rank or local.workers.is_leaving
        is_known = self._failure is not None or self._has_told_of_failure
        if has_failed and not (is_known or peers.is_in_round):
            peers.ask()
        if peers.called_at is not None and (has_ended or self._is_ready(time.monotonic() - peers.called_at)):
            self._has_told_of_failure |= has_failed
            peers.answer(local.packed_view(has_failed))
        elif has_failed and is_known and not peers.is_in_round:
            peers.release_store()
        return verdict

    def _next_verdict(self, peers: "Peers") -> Verdict | None:
        verdict = peers.next_verdict()
        if verdict is None:
            return None
        self._local.forget_request()
        if verdict.kind == "failed":
            verdict = self._failure = self._failure or verdict
        if verdict.kind == "audited":
            self._audited = verdict
            peers.release_store()
        return verdict

    def _is_ready(self, seconds: float) -> bool:
        """Whether to answer a call that came this long ago."""
        if not self._local.has_histories() and seconds < HISTORY_SECONDS + _SETTLE_SECONDS:
            return False
        is_unclear = any(worker.has_vanished for worker in self._local.workers.ranks)
        return seconds >= (REAP_SECONDS if is_unclear else _SETTLE_SECONDS)

    def _connect(self, has_failed: bool) -> None:
        workers = self._local.workers
        pids = {worker.pid for worker in workers.ranks}
        if pids and not pids & self._pids:  # a restart, or the script's next job
            self._failure, self._has_told_of_failure, self._has_linked = None, False, False
        self._pids = pids
        if self._has_linked or len(pids) < workers.local_size or not workers.is_one_of_several:
            return
        for worker in workers.ranks:
            if worker.store and (has_failed or worker.gone_at is None):
                self._link(worker, worker.store, _LATE_STORE_SECONDS if has_failed else _STORE_SECONDS)
                return

    def _link(self, rank: Worker, address: tuple[str, int], patience: int) -> None:
        """Reach the store as this rank does."""
        self._has_linked = True
        if self._peers:
            self._peers.leave(NodeView(host=""), _LEAVE_SECONDS)
        variables = dict(self._variables)
        with contextlib.suppress(psutil.Error, OSError):
            variables = psutil.Process(rank.pid).environ() or variables
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, rank.identity.path))
        for name in (trees.MARKER, startup.VARIABLE):  # it is no part of the job
            variables.pop(name, None)
        with contextlib.suppress(OSError):
            store = Store(rank.identity.executable, variables, address, patience)
            self._peers = Peers(
                store, views.in_brief(self._local.workers), self._judge_all, self._local.folder
            )


def judge(seen: Sequence[NodeView], lost: Sequence[NodeView], limit: float) -> Verdict:
    """The verdict on what the nodes have sent. `limit` is --hang-after."""
    nodes = tuple(view for view in seen if view.ranks)
    histories = packing.unpack(view.histories for view in nodes)
    return verdicts.of_running_job(Evidence(nodes=nodes, histories=histories, lost=tuple(lost)), limit)


class Link(enum.Enum):
    CONNECTING = enum.auto()
    CONNECTED = enum.auto()
    LOST = enum.auto()


class Peers:
    """The link to the job's other nodes. A thread talks to the store, so that watching never waits for it."""

    def __init__(self, store: Store, own: NodeView, judge: Judge, folder: Path) -> None:
        self.state = Link.CONNECTING
        self.began = time.monotonic()
        self.store_holder: NodeView | None = None
        self.called_at: float | None = None  # when a round began that still wants this node's view
        self.is_in_round = False
        self._store, self._own, self._judge = store, own, judge
        self._verdicts: queue.SimpleQueue[Verdict] = queue.SimpleQueue()
        self._views: queue.SimpleQueue[NodeView] = queue.SimpleQueue()
        self._wake = threading.Event()
        self._is_asking = False
        self.are_rows_wanted = self._wants_rows = False  # by another node, and by this one
        self._own_rows: queue.SimpleQueue[tuple[Row, ...]] = queue.SimpleQueue()
        self.others_rows: queue.SimpleQueue[tuple[Row, ...]] = queue.SimpleQueue()
        self._last_view: NodeView | None = None
        # While this file exists, a failing process that may hold the store stays for a moment.
        self._keep_store = folder / KEEP_STORE
        if 0 in own.ranks:
            self._keep_store.touch()
        self._thread = threading.Thread(target=self._talk, daemon=True)
        self._thread.start()

    def ask(self) -> None:
        """Open a round, or join the one that is open."""
        self._is_asking = self.is_in_round = True
        self._wake.set()

    def answer(self, view: NodeView) -> None:
        self.called_at = None
        self._views.put(view)

    def ask_for_rows(self) -> None:
        self.others_rows, self._wants_rows = queue.SimpleQueue(), True
        self._wake.set()

    def give_rows(self, rows: tuple[Row, ...]) -> None:
        self.are_rows_wanted = False
        self._own_rows.put(rows)
        self._wake.set()

    def next_verdict(self) -> Verdict | None:
        return None if self._verdicts.empty() else self._verdicts.get()

    def release_store(self) -> None:
        self._keep_store.unlink(missing_ok=True)

    def leave(self, view: NodeView, seconds: float) -> None:
        self._last_view = view
        self._wake.set()
        if self.state is Link.CONNECTED:
            self._views.put(view)  # for a round that has just begun
            self._thread.join(seconds)
        self._store.close()

    def _talk(self) -> None:
        try:
            with contextlib.suppress(StoreLost, queue.Empty):
                self._take_rounds(Exchange(self._store, self._own))
        except Exception:  # a fault of ours must look neither like a lost node, nor like the job's traceback
            self.store_holder = None
        finally:
            self.state, self.is_in_round, self.called_at = Link.LOST, False, None
            self.release_store()
            self._store.close()

    def _take_rounds(self, link: Exchange) -> None:
        self.state = Link.CONNECTED
        while self._last_view is None:
            if link.is_called() or self._is_asking:
                self.is_in_round, self.store_holder = True, link.store_holder
                if verdict := link.take_part(self._view, self._judge):
                    self._verdicts.put(verdict)
                self._is_asking = self.is_in_round = False
            self.store_holder = link.store_holder
            self._trade_rows(link)
            self._wake.wait(link.poll_seconds)
            self._wake.clear()
        link.leave(self._last_view)

    def _trade_rows(self, link: Exchange) -> None:
        if link.is_asked_for_rows():
            self.are_rows_wanted = True
        while not self._own_rows.empty():
            link.give_rows(self._own_rows.get())
        if self._wants_rows:
            self._wants_rows = False
            self.others_rows.put(link.others_rows())

    def _view(self) -> NodeView:
        self.called_at = time.monotonic()
        return self._views.get(timeout=_VIEW_SECONDS)
