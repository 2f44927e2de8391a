"""Decide when this node calls the job's other nodes, and answer when they call."""

import contextlib
import functools
import os
import time
from collections.abc import Mapping

import psutil

from diagdist.agent import startup
from diagdist.blame import nodes
from diagdist.observe.workers import REAP_SECONDS
from diagdist.processes import trees
from diagdist.report.model import NodeView, Result
from diagdist.watch import judging
from diagdist.watch.exchange import Verdict
from diagdist.watch.local import LocalJob
from diagdist.watch.peers import Peers
from diagdist.watch.store import Store

_CONNECT_SECONDS = 60  # for which a verdict waits for the link to come up
_STORE_SECONDS, _LATE_STORE_SECONDS = 20, 3  # to reach the store, which may have gone once the job has failed
_SETTLE_SECONDS = 1  # so that a failure that the others have noticed is noticed here too
_FINAL_SECONDS = 90
_LEAVE_SECONDS = 3


class AcrossNodes:
    def __init__(self, local: LocalJob, variables: Mapping[str, str], limit: float) -> None:
        """`variables` are the command's, and `limit` is --hang-after."""
        self._variables = variables
        self.failure: Verdict | None = None  # the first of the present attempt
        self._local, self._limit = local, limit
        self._peers: Peers | None = None
        self._ranks: set[int] = set()  # the process ids of the present attempt
        self._has_linked = False  # for those
        self._has_told_of_failure = False
        self._next_question = 0.0

    @property
    def is_linked(self) -> bool:
        """Whether the verdicts are to come from all nodes."""
        peers = self._peers
        if peers and peers.state == "connecting":
            return time.monotonic() - peers.began < _CONNECT_SECONDS
        return peers is not None and peers.state == "connected"

    def ask(self) -> None:
        """Call a round, unless there has just been one."""
        if self._peers and not self._peers.is_in_round and time.monotonic() >= self._next_question:
            self._peers.ask()

    def look(self, has_ended: bool = False) -> list[Verdict]:
        """The verdicts that have come since the last look. `has_ended` says that the job here has failed."""
        self._connect()
        local = self._local
        if not (peers := self._peers):
            return []
        verdicts = self._new_verdicts(peers)
        has_failed = has_ended or local.has_failed_rank or local.workers.is_leaving
        if has_failed and not (self.failure or self._has_told_of_failure or peers.is_in_round):
            peers.ask()
        if peers.called_at is not None and self._is_ready(time.monotonic() - peers.called_at, has_ended):
            self._has_told_of_failure |= has_failed
            peers.answer(local.view(has_failed))
        elif has_failed and (self.failure or self._has_told_of_failure) and not peers.is_in_round:
            peers.release_store()
        return verdicts

    def last_verdicts(self, has_failed: bool) -> list[Verdict]:
        """Those that have come since the last look, and that of a round which this node has answered."""
        if not (peers := self._peers):
            return []
        deadline = time.monotonic() + (_LEAVE_SECONDS if has_failed else 0)
        while peers.is_in_round and peers.called_at is None and time.monotonic() < deadline:
            time.sleep(0.1)
        return self._new_verdicts(peers)

    def _new_verdicts(self, peers: Peers) -> list[Verdict]:
        verdicts = peers.verdicts()
        for verdict in verdicts:
            self._next_question = time.monotonic() + min(max(self._limit / 5, 2), 30)
            self._local.forget_request()
            if verdict.kind == "failed" and not self.failure:
                self.failure = verdict
        return verdicts

    def settle(self) -> None:
        """Once the job here has failed, wait for the verdict of all nodes."""
        self._connect(has_failed=True)
        deadline = time.monotonic() + _FINAL_SECONDS
        while self._peers and time.monotonic() < deadline:
            is_over = not self.is_linked or (self._has_told_of_failure and not self._peers.is_in_round)
            self.look(has_ended=True)
            if is_over or self.failure:
                return
            time.sleep(0.1)

    def leave(self, has_failed: bool) -> None:
        if self._peers:
            self._peers.leave(self._local.view(has_failed), _LEAVE_SECONDS)

    def for_lost_store(self, view: NodeView) -> list[Result]:
        """The store's node is the likely cause, if nothing here explains more."""
        peers = self._peers
        if not (peers and peers.state == "lost" and peers.store_holder) or nodes.has_own_failure([view]):
            return []
        return nodes.for_lost([peers.store_holder], [view], has_store=False)

    def _is_ready(self, seconds: float, has_ended: bool) -> bool:
        if has_ended:
            return True
        is_unclear = any(worker.has_vanished for worker in self._local.workers.ranks)
        return self._local.has_histories() and seconds >= (REAP_SECONDS if is_unclear else _SETTLE_SECONDS)

    def _connect(self, has_failed: bool = False) -> None:
        local = self._local
        ranks = {worker.pid for worker in local.workers.ranks}
        if ranks and not ranks & self._ranks:  # a restart, or the script's next job
            self.failure, self._has_told_of_failure, self._has_linked = None, False, False
        self._ranks = ranks
        speaker = next(
            (w for w in local.workers.ranks if w.store and (has_failed or w.gone_at is None)), None
        )
        is_complete = len(ranks) >= local.workers.local_size
        if self._has_linked or not (speaker and is_complete and local.workers.is_one_of_several):
            return
        self._has_linked, identity = True, speaker.identity
        if self._peers:
            self._peers.leave(NodeView(host=""), _LEAVE_SECONDS)
        variables = dict(self._variables)
        with contextlib.suppress(psutil.Error, OSError):
            variables = psutil.Process(speaker.pid).environ() or variables
        with contextlib.suppress(OSError):
            assert speaker.store
            variables["PYTHONPATH"] = os.pathsep.join(filter(None, identity.path))
            for name in (trees.MARKER, startup.VARIABLE):  # it is no part of the job
                variables.pop(name, None)
            patience = _LATE_STORE_SECONDS if has_failed else _STORE_SECONDS
            store = Store(identity.executable, variables, speaker.store, patience)
            own = local.view(has_failed=False)
            judge = functools.partial(judging.judge, limit=self._limit)
            in_brief = NodeView(host=own.host, ranks=own.ranks, world_size=own.world_size)
            self._peers = Peers(store, in_brief, judge, local.folder)
