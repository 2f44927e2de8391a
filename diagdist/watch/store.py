"""A connection to the job's own store, through a process in the job's interpreter."""

import contextlib
import json
import queue
import subprocess
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from diagdist.watch.signals import HELPERS

START_SECONDS, ANSWER_SECONDS = 600, 30  # the first answer has to wait for torch's import
_MAX_LINE = 2**25

Operation = tuple[Any, ...]  # a method of torch's Store, and its arguments


class StoreLost(Exception):
    pass


class Store:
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
        self._patience = START_SECONDS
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
        self._patience = ANSWER_SECONDS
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
