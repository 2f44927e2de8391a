"""`explain` on the dumps of many ranks, each with a full ring of 2,000 entries and stacks of 25 frames."""

import sys
from pathlib import Path

from timing import peak_megabytes, python, report, seconds

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))
from made_up_dumps import call, waits, write

_UNPICKLE = "import pathlib, pickle, sys\nfor path in pathlib.Path(sys.argv[1]).iterdir(): pickle.loads(path.read_bytes())"


def measure(folder):
    steps = [call("all_gather", 10 + number % 20, shape=(number % 20, 512)) for number in range(1999)]
    times = {}
    for size in (128, 1024):
        (dumps := folder / str(size)).mkdir()
        write(
            dumps,
            [steps if rank == 77 else [*steps, waits()] for rank in range(size)],
            first_record=9000,
            depth=24,
        )
        explain = python("-m", "diagdist", "explain", dumps, codes=(1,))
        times[size] = seconds(lambda: check(explain()))  # noqa: B023
    yield report("seconds for 1,024 ranks", times[1024], at_most=60)
    yield report(
        "time / only unpickling them", times[1024] / seconds(python("-c", _UNPICKLE, dumps)), at_most=1.5
    )
    yield report("time for 1,024 ranks / 128", times[1024] / times[128], at_most=10)
    yield report("peak megabytes", peak_megabytes("explain", dumps), at_most=1000)


def check(output):
    assert '"culprits": [77]' in output, output
