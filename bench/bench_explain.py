"""`explain` on a training log with a real failure at its end."""

import random
from pathlib import Path

from timing import compare, peak_megabytes, python, report, seconds

FAILURE = (Path(__file__).parents[1] / "tests/data/logs/exception-2.13.0.log").read_bytes()
KILLED = (Path(__file__).parents[1] / "tests/data/logs/kill-2.13.0.log").read_bytes()
TRACEBACK = b"".join(line for line in KILLED.splitlines(keepends=True) if line.startswith(b"[rank0]"))
CAUGHT = """\
2026-01-02 03:04:05,678 ERROR sample {0} failed
Traceback (most recent call last):
  File "/job/data.py", line 31, in load
    return decode(path)
  File "/job/data.py", line 12, in decode
    image = Image.open(path)
  File "/env/site-packages/PIL/Image.py", line 3305, in open
    raise UnidentifiedImageError(msg)
PIL.UnidentifiedImageError: cannot identify image file {0}.jpg
step {0} loss 0.{0}
"""


def megabyte():
    """Step lines, progress bars, NCCL's chatter, and samples in which no two lines are alike."""
    dice, lines = random.Random(0), []
    words = ["".join(dice.choices("etaoinshrdlu", k=dice.randint(2, 9))) for _ in range(2000)]
    for step in range(3000):
        lines.append(
            f"2026-01-02 03:04:05 INFO [rank{step % 8}] step {step} loss {dice.random():.5f} lr 3e-4 error_rate 0.1\n"
        )
        lines.append(
            f"\x1b[32mEpoch 1\x1b[0m: {step % 100}%|{'#' * (step % 20):<20}| {step}/9000 [00:12<00:45, 8.1it/s]\r\n"
        )
        lines.append(
            f"node{step % 4}:4121:4188 [{step % 8}] NCCL INFO AllReduce: opCount {step:x} count 1048576 datatype 7 op 0\n"
        )
        lines.append(f"sample: {' '.join(dice.choices(words, k=14))}\n" * (step % 4 == 0))
    return ("".join(lines) * 2).encode()[: 10**6]


def measure(folder):
    def explaining(megabytes):
        path = folder / f"{megabytes}.log"
        with path.open("wb") as file:
            file.writelines([megabyte()] * megabytes + [b"\n", FAILURE])
        return python("-m", "diagdist", "explain", path, codes=(1,))

    small, large = explaining(100), explaining(1000)
    yield report(
        "peak memory of explain on 1 GB, MB", peak_megabytes("explain", folder / "1000.log"), at_most=150
    )
    yield report("explain on 1 GB, MB/s", 1000 / seconds(large), at_least=100)
    yield compare("explain on 1 GB / on 100 MB", large, small, 2, at_most=12)
    each_line = python("-c", "import sys\nfor line in open(sys.argv[1]): 'Error' in line", folder / "100.log")
    yield compare("explain / a Python loop over the lines", small, each_line, 7, at_most=3)

    def with_tracebacks(ranks):
        path = folder / f"{ranks}-ranks.log"
        path.write_bytes(b"".join(TRACEBACK.replace(b"[rank0]", b"[rank%d]" % rank) for rank in range(ranks)))
        return python("-m", "diagdist", "explain", path, codes=(1,))

    few, many = with_tracebacks(4096), with_tracebacks(16_384)
    yield compare("explain on the tracebacks of 16,384 ranks / of 4,096", many, few, 2, at_most=4.4)
    peak = peak_megabytes("explain", folder / "16384-ranks.log")
    yield report("peak memory of explain on 16,384 ranks, MB", peak, at_most=150)
    (folder / "caught.log").write_text("".join(CAUGHT.format(number) for number in range(100_000)))
    caught = python("-m", "diagdist", "explain", folder / "caught.log")
    yield report("explain on 100,000 caught tracebacks, seconds", seconds(caught), at_most=10)
    (folder / "short.log").write_bytes(FAILURE)
    short = python("-m", "diagdist", "explain", folder / "short.log", codes=(1,))
    yield report("explain on a short log, seconds", min(seconds(short) for _ in range(3)), at_most=1)
