"""The default doctor against a bare two-rank torchrun all-reduce."""

import statistics

import psutil
from timing import compare, peak_megabytes, python, report

BARE_JOB = """\
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
total = torch.ones(1)
dist.all_reduce(total)
assert total.item() == 2
dist.destroy_process_group()
"""


def machine_seconds(work):
    """Of the whole machine, since the doctor's own figure leaves out the processes that it does not reap."""

    def busy():
        times = psutil.cpu_times()
        return times.user + times.system

    before = busy()
    work()
    return busy() - before


def measure(folder):
    (folder / "job.py").write_text(BARE_JOB)
    torchrun = python(
        "-m", "torch.distributed.run", "--nproc_per_node=2", f"--log_dir={folder}", folder / "job.py"
    )
    yield report(
        "peak memory of the doctor, MB", peak_megabytes("doctor"), at_most=100
    )  # and it warms the disk cache
    doctor = python("-m", "diagdist", "doctor")
    yield compare("doctor / torchrun", doctor, torchrun, 9, at_most=1.3)
    ratios = [machine_seconds(doctor) / machine_seconds(torchrun) for _ in range(5)]
    yield report("the same in processor time", statistics.median(ratios), at_most=1.5)
    yield compare(
        "--help / import torch",
        python("-m", "diagdist", "--help"),
        python("-c", "import torch"),
        5,
        at_most=0.1,
    )
