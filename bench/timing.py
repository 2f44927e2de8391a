"""Ratios to a peer, from alternating runs."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable

# The diagdist process's own peak, without its children.
_PEAK_MEMORY = """\
import resource, sys
from diagdist.cli import main
main(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))
"""


def python(*arguments: object, cwd: object = None, codes: tuple[int, ...] = (0,)) -> Callable[[], str]:
    def run() -> str:
        done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, cwd=cwd)
        assert done.returncode in codes, (done.stdout + done.stderr)[-3000:]
        return done.stdout

    return run


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def report(
    name: str, figure: float, at_most: float | None = None, at_least: float | None = None, note: str = ""
) -> bool:
    is_met = (at_most is None or figure <= at_most) and (at_least is None or figure >= at_least)
    target = f"at most {at_most}" if at_most else f"at least {at_least}" if at_least else "no target"
    print(f"{'ok  ' if is_met else 'MISS'} {name}: {figure:.2f} ({target}{note})", flush=True)
    return is_met


def compare(
    name: str, one: Callable[[], object], other: Callable[[], object], rounds: int, **target: float
) -> bool:
    """The median of one's time over the other's."""
    pairs = [(seconds(one), seconds(other)) for _ in range(rounds)]
    ratios = sorted(first / second for first, second in pairs)
    first, second = (statistics.median(column) for column in zip(*pairs, strict=True))
    note = f"; {ratios[0]:.2f} to {ratios[-1]:.2f} over {rounds}; {first:.2f} s / {second:.2f} s"
    return report(name, statistics.median(ratios), note=note, **target)


def peak_megabytes(*arguments: object) -> float:
    return float(python("-c", _PEAK_MEMORY, *arguments)().splitlines()[-1])
