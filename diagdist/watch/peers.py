"""This node's link to the job's other nodes. A thread talks to the store, so that watching never waits for it."""

import contextlib
import queue
import threading
import time
from pathlib import Path
from typing import Literal

from diagdist.agent.record import KEEP_STORE
from diagdist.report.model import NodeView
from diagdist.watch import exchange
from diagdist.watch.exchange import Exchange, Judge, Verdict
from diagdist.watch.store import Store, StoreLost

_VIEW_SECONDS = 60


class Peers:
    def __init__(self, store: Store, own: NodeView, judge: Judge, folder: Path) -> None:
        self.state: Literal["connecting", "connected", "lost"] = "connecting"
        self.began = time.monotonic()
        self.store_holder: NodeView | None = None
        self.called_at: float | None = None  # when a round began that still wants this node's view
        self.is_in_round = False
        self._store, self._own, self._judge = store, own, judge
        self._verdicts: queue.SimpleQueue[Verdict] = queue.SimpleQueue()
        self._views: queue.SimpleQueue[NodeView] = queue.SimpleQueue()
        self._wake = threading.Event()
        self._is_asking = False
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

    def verdicts(self) -> list[Verdict]:
        """Those that have come since the last call."""
        return [self._verdicts.get() for _ in range(self._verdicts.qsize())]

    def release_store(self) -> None:
        self._keep_store.unlink(missing_ok=True)

    def leave(self, view: NodeView, seconds: float) -> None:
        self._last_view = view
        self._wake.set()
        if self.state == "connected":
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
            self.state, self.is_in_round, self.called_at = "lost", False, None
            self.release_store()
            self._store.close()

    def _take_rounds(self, link: Exchange) -> None:
        self.state = "connected"
        while self._last_view is None:
            if link.is_called() or self._is_asking:
                self.is_in_round, self.store_holder = True, link.store_holder
                if verdict := link.take_part(self._view, self._judge):
                    self._verdicts.put(verdict)
                self._is_asking = self.is_in_round = False
            self.store_holder = link.store_holder
            self._wake.wait(exchange.POLL_SECONDS)
            self._wake.clear()
        link.leave(self._last_view)

    def _view(self) -> NodeView:
        self.called_at = time.monotonic()
        return self._views.get(timeout=_VIEW_SECONDS)
