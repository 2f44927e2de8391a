"""The default doctor against a bare two-rank torchrun all-reduce, in alternating runs."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 7
BARE_JOB = """\
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
total = torch.ones(1)
dist.all_reduce(total)
assert total.item() == 2
dist.destroy_process_group()
"""
# The diagdist process's own peak, without its children.
PEAK_MEMORY = """\
import resource, sys
from diagdist.cli import main
assert main(["doctor"]) == 0
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(peak / (2**20 if sys.platform == "darwin" else 2**10))
"""


def python(*arguments: str) -> str:
    return subprocess.run([sys.executable, *arguments], check=True, capture_output=True, text=True).stdout


def seconds(arguments: tuple[str, ...]) -> float:
    began = time.perf_counter()
    python(*arguments)
    return time.perf_counter() - began


def compare(name: str, ours: tuple[str, ...], peer: tuple[str, ...], target: float) -> bool:
    seconds(ours), seconds(peer)  # warm the disk cache
    pairs = [(seconds(ours), seconds(peer)) for _ in range(ROUNDS)]
    ratios = sorted(mine / theirs for mine, theirs in pairs)
    mine, theirs = (statistics.median(column) for column in zip(*pairs, strict=True))
    ratio = statistics.median(ratios)
    print(
        f"{name}: {ratio:.2f} (target {target}; {ratios[0]:.2f} to {ratios[-1]:.2f}; {mine:.2f} s / {theirs:.2f} s)"
    )
    return ratio <= target


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        job = Path(folder, "job.py")
        job.write_text(BARE_JOB)
        torchrun = ("-m", "torch.distributed.run", "--nproc_per_node=2", f"--log_dir={folder}", str(job))
        met = [
            compare("doctor / torchrun", ("-m", "diagdist", "doctor"), torchrun, 1.5),
            compare("--help / import torch", ("-m", "diagdist", "--help"), ("-c", "import torch"), 0.1),
        ]
    if sys.platform != "win32":
        peak = float(python("-c", PEAK_MEMORY).splitlines()[-1])
        print(f"peak memory of the diagdist process: {peak:.0f} MB (target 100)")
        met.append(peak < 100)
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
