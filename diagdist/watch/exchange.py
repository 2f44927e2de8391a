"""How the nodes of one job come to one verdict, through the job's own store.

While the job is healthy, each node only polls two counters. A node that sees trouble opens a round, and
the first to do so is its judge. Every node puts in its view, the judge reads them all and puts in the verdict,
and every node reads that. So the work grows with the number of nodes, and not with its square.
"""

import contextlib
import dataclasses
import json
import queue
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from diagdist.blame.verdicts import Verdict
from diagdist.model.overview import Overview, Row
from diagdist.model.report import NodeView, RankState
from diagdist.observe import audits
from diagdist.recorder import packing
from diagdist.recorder.live import Saved
from diagdist.report import json_format
from diagdist.watch.signals import HELPERS

PREFIX = "diagdist/1/"
MAX_BYTES = 2**19  # of one value
MAX_NODES = 100_000
POLL_SECONDS, QUICK_POLL_SECONDS = 1.0, 0.4
_FEW_NODES = 32  # these poll quickly, so that `status` answers at once
_ROWS_SECONDS = 4
ANSWER_SECONDS = 20  # without a further answer, after which the other nodes count as lost
_JOIN_SECONDS = 15  # by which one node may link later than another
_STEP_SECONDS = 0.25
_READ_SECONDS = 5
_BATCH = 32
_START_SECONDS, _STORE_SECONDS = 600, 30  # the store's first answer has to wait for torch's import
_MAX_LINE = 2**25
_Value = TypeVar("_Value")


Operation = tuple[Any, ...]  # a method of torch's Store, and its arguments


class StoreLost(Exception):
    pass


class Store:
    """A connection to the job's own store, through a process in the job's interpreter."""

    def __init__(
        self, python: str, variables: Mapping[str, str], address: tuple[str, int], seconds: int
    ) -> None:
        """`seconds` limits the wait for a connection."""
        self._process = subprocess.Popen(
            [python, str(HELPERS / "store_proxy.py"), *map(str, address), str(seconds)],
            env={**variables, "OMP_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._answers: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._patience = _START_SECONDS
        threading.Thread(target=self._read, daemon=True).start()

    def __call__(self, operations: Sequence[Operation]) -> list[Any]:
        """Their answers, in order. Raises StoreLost."""
        assert self._process.stdin
        try:
            with open(self._process.stdin.fileno(), "wb", closefd=False) as requests:
                requests.write(json.dumps(operations).encode() + b"\n")
            answers: list[Any] = json.loads(self._answers.get(timeout=self._patience))
        except (OSError, ValueError, queue.Empty):
            raise StoreLost from None
        self._patience = _STORE_SECONDS
        return answers

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._process.kill()

    def _read(self) -> None:
        assert self._process.stdout
        with self._process.stdout as output:
            while line := output.readline(_MAX_LINE):
                if line.startswith(b"answers "):  # a start-up hook may print too
                    self._answers.put(line.removeprefix(b"answers "))
        self._answers.put(b"")


Judge = Callable[[Sequence[NodeView], Sequence[NodeView]], Verdict]  # from the views, and the lost nodes


def encode(value: Any) -> str:
    return json.dumps(value, default=_changed_fields, separators=(",", ":"))


def _changed_fields(value: Any) -> dict[str, Any]:
    found = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
    return {field.name: item for field, item in found if item != field.default}


def _decode(kind: type[_Value], text: str) -> _Value | None:
    try:
        return json_format.build(kind, json.loads(text), "a value") if len(text) <= MAX_BYTES else None
    except (ValueError, RecursionError):
        return None


class Exchange:
    """One node's part. `store` carries out operations on the store. Any method may raise what it raises."""

    def __init__(self, store: Callable[[Sequence[Operation]], list[Any]], own: NodeView) -> None:
        self._store, self._holds_store = store, 0 in own.ranks
        self.store_holder: NodeView | None = None  # the node of rank 0, if that is another
        self._number = self._add("nodes", 1)
        self._put(f"node/{self._number}", own)
        self._add("ranks", len(own.ranks))
        self._world_size, self._joined_at = own.world_size or 0, time.monotonic()
        if self._holds_store:
            self._put("holder", own)
        self._overviews = self._add("overviews")  # the last request that it knows of
        is_small = self._world_size <= _FEW_NODES * len(own.ranks)
        self.poll_seconds = QUICK_POLL_SECONDS if is_small else POLL_SECONDS
        self._round = 1
        while self._add(f"{self._round}/verdict?"):  # these were before this node's time
            self._round += 1

    def is_called(self) -> bool:
        """Whether another node has opened a round."""
        if not (self._holds_store or self.store_holder):
            self.store_holder = next(self._get(NodeView, ["holder"]))
        return self._add(f"{self._round}/opened") > 0

    def is_asked_for_rows(self) -> bool:
        before, self._overviews = self._overviews, self._add("overviews")
        return self._overviews > before

    def give_rows(self, rows: tuple[Row, ...]) -> None:
        self._put(f"rows/{self._number}", Overview(request=self._overviews, rows=rows))

    def others_rows(self) -> tuple[Row, ...]:
        """From the other nodes that answer in time."""
        request = self._overviews = self._add("overviews", 1)
        numbers = range(1, min(self._add("nodes"), MAX_NODES) + 1)
        late = [number for number in numbers if number != self._number]
        rows: list[Row] = []
        deadline, gone = time.monotonic() + _ROWS_SECONDS, self._add("left")
        while len(late) > gone and time.monotonic() < deadline:
            time.sleep(0.05)
            for number, answer in zip(
                list(late), self._get(Overview, [f"rows/{n}" for n in late]), strict=True
            ):
                if answer and answer.request >= request:
                    late.remove(number)
                    rows += answer.rows
        return tuple(rows)

    def take_part(self, view: Callable[[], NodeView], judge: Judge) -> Verdict | None:
        """Open a round, or join the one that is open. None if its judge is lost."""
        name, is_judge = str(self._round), self._add(f"{self._round}/opened", 1) == 1
        self._round += 1
        self._put(f"{name}/view/{self._number}", view())
        self._add(f"{name}/answers", 1)
        if is_judge:
            self._put(f"{name}/verdict", _fitted(self._judge(name, judge)))
        else:
            patience = 3 * ANSWER_SECONDS + self._add("nodes") / 10
            self._until(lambda: self._add(f"{name}/verdict?") > 0, patience)
        verdict = next(self._get(Verdict, [f"{name}/verdict"]))
        self._add(f"{name}/read", 1)
        # The store may end with this node's job, and a node that ends a hung job makes the others fail.
        if verdict and (self._holds_store or verdict.kind in ("hung", "audited")):
            self._until(lambda: self._add(f"{name}/read") >= verdict.readers, _READ_SECONDS)
        return verdict

    def leave(self, view: NodeView) -> None:
        """The judges of later rounds take this view in the place of an answer."""
        self._put(f"last/{self._number}", view)
        self._add("left", 1)

    def _judge(self, name: str, judge: Judge) -> Verdict:
        early_by = self._joined_at + _JOIN_SECONDS - time.monotonic()
        self._until(lambda: self._add("ranks") >= self._world_size, early_by)
        heard, deadline = 0, 0.0
        while heard < (count := min(self._add("nodes"), MAX_NODES)):
            if (now := self._add(f"{name}/answers") + self._add("left")) > heard:
                heard, deadline = now, time.monotonic() + ANSWER_SECONDS
            elif time.monotonic() > deadline:
                break
            else:
                time.sleep(_STEP_SECONDS)
        numbers = range(1, count + 1)
        keys = [f"{name}/view/{number}" for number in numbers]
        answers = dict(zip(numbers, self._get(NodeView, keys), strict=True))
        absent = [number for number, view in answers.items() if view is None]
        last = dict(zip(absent, self._get(NodeView, [f"last/{number}" for number in absent]), strict=True))
        views = sorted(filter(None, (*answers.values(), *last.values())), key=lambda view: view.ranks)
        silent = self._get(NodeView, [f"node/{number}" for number in absent if last[number] is None])
        covered = {rank for view in views for rank in view.ranks}  # by a node that has taken another's place
        lost = [node for node in silent if node and not covered >= set(node.ranks)]
        self._store([("delete_key", PREFIX + key + end) for key in keys for end in ("", "?")])
        return replace(judge(views, sorted(lost, key=lambda node: node.ranks)), readers=count - len(absent))

    def _add(self, key: str, amount: int = 0) -> int:
        return int(self._store([("add", PREFIX + key, amount)])[0])

    def _put(self, key: str, value: object) -> None:
        """A counter says that the value is there, since asking for one that is not would block."""
        self._store([("set", PREFIX + key, encode(value)), ("add", f"{PREFIX}{key}?", 1)])

    def _get(self, kind: type[_Value], keys: Sequence[str]) -> Iterator[_Value | None]:
        for start in range(0, len(keys), _BATCH):
            batch = [PREFIX + key for key in keys[start : start + _BATCH]]
            counts = self._store([("add", f"{key}?", 0) for key in batch])
            there = [key for key, count in zip(batch, counts, strict=True) if count]
            texts = dict(
                zip(there, self._store([("get", key) for key in there]) if there else (), strict=True)
            )
            yield from (_decode(kind, texts[key]) if key in texts else None for key in batch)

    def _until(self, condition: Callable[[], bool], seconds: float) -> None:
        deadline, pause = time.monotonic() + seconds, _STEP_SECONDS
        while not condition() and time.monotonic() < deadline:
            time.sleep(pause)
            pause = min(1.5 * pause, POLL_SECONDS)


def _fitted(verdict: Verdict) -> Verdict:
    """With less evidence, and then fewer results, until it is within the limit."""
    for kept in (50, 6, 1, 0):
        results = tuple(replace(result, evidence=result.evidence[:kept]) for result in verdict.results)
        if len(encode(smaller := replace(verdict, results=results))) <= MAX_BYTES:
            return smaller
    first = replace(
        verdict.results[0], evidence=(), timelines=(), culprits=verdict.results[0].culprits[:1000]
    )
    return replace(verdict, results=(first,), hosts=verdict.hosts[:100])


def packed(view: NodeView, saved: Sequence[Saved]) -> NodeView:
    """The view with its histories, cut down until it is within the limit of a value."""
    sizes = ((packing.KEPT_ENTRIES, 8000, 256, 2000), (16, 1500, 128, 100), (0, 300, 32, 20))
    for entries, characters, count, calls in sizes:
        smaller = replace(
            view,
            states=_shortened(view.states[:count], characters),
            failures=_shortened(view.failures[:count], characters),
            held=_shortened(view.held[:count], characters),
            loaders=_shortened(view.loaders[:count], characters),
            audits=tuple(audits.shortened(each, calls, has_names=bool(entries)) for each in view.audits),
            histories=packing.pack(saved if entries else (), entries),
        )
        if len(encode(smaller)) <= MAX_BYTES:
            break
    return smaller


def _shortened(states: Sequence[RankState], characters: int) -> tuple[RankState, ...]:
    shorter = []
    for state in states:
        error, stack = state.error[:characters], state.stack[-characters:]
        shorter.append(replace(state, error=error, stack=stack, frames=state.frames[: characters // 100]))
    return tuple(shorter)
