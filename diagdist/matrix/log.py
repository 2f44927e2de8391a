"""What a cell prints while it runs. On GitHub Actions, each stage is a folded group."""

import contextlib
import os
import sys
from collections.abc import Iterator

from diagdist.model.report import Result
from diagdist.report.sanitize import for_log, one_line


class Log:
    """It also serves as the doctor's `Progress`."""

    def __init__(self) -> None:
        self._can_fold = os.environ.get("GITHUB_ACTIONS") == "true"

    def say(self, text: str) -> None:
        """Print text, of which no part can act as a terminal code or a workflow command."""
        _print(for_log(text))

    def detail(self, text: str) -> None:
        """Print text that is worth having only where it can be folded away."""
        if self._can_fold:
            self.say(text)

    @contextlib.contextmanager
    def stage(self, title: str) -> Iterator[None]:
        if not self._can_fold:
            self.say(title)
            yield
            return
        _print("::group::" + for_log(one_line(title)).replace("%", "%25"))
        try:
            yield
        finally:
            _print("::endgroup::")

    def started(self, label: str) -> None:
        self.detail(f"  started {label}")

    def finished(self, label: str) -> None:
        self.say(f"  finished {label}")

    def waiting(self, why: str) -> None:
        self.say(f"  {why}")

    def found(self, problem: Result) -> None:
        self.detail(f"  {problem.id}: {one_line(problem.summary, 200)}")


def _print(text: str) -> None:
    encoding = sys.stdout.encoding or "ascii"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
