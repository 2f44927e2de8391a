"""What `diagdist run` adds to a job that keeps both ranks busy, and to a tight loop of small collectives."""

import json
import resource
import sys

from timing import compare, python, report, seconds

JOB = """\
import sys, torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(512, 512))
for step in range(int(sys.argv[1])):
    model(torch.ones(1024, 512)).sum().backward()
    print("step", step, file=sys.stderr)
del model  # or the group outlives Python, and torch may abort at exit
dist.barrier()
dist.destroy_process_group()
"""
TIGHT_LOOP = """\
import time, torch, torch.distributed as dist
dist.init_process_group("gloo")
one, stop, began = torch.ones(1), torch.zeros(1), time.monotonic()
while not stop:
    for _ in range(1000):
        dist.all_reduce(one.zero_())
    dist.all_reduce(stop.fill_(time.monotonic() - began > 60))
dist.destroy_process_group()
"""
# The processor time of diagdist's own process and its helpers, and of the agent's thread in each rank.
ACCOUNTED = """\
import contextlib, json, os, sys, time
from diagdist.cli import main
from diagdist.watch.watcher import Watcher
tasks, look = {}, Watcher.look
def read(task):
    with contextlib.suppress(OSError):
        tasks[task] = int(open(f"{task}/schedstat").read().split()[0]) / 1e9
def counting(self, interrupts):
    workers = self.local.workers
    for worker in workers.ranks:
        read(f"/proc/{worker.pid}/task/{worker.identity.thread}")
    for pid in open(f"/proc/self/task/{os.getpid()}/children").read().split():
        if workers.all and not workers.get(int(pid)):
            for thread in os.listdir(f"/proc/{pid}/task"):
                read(f"/proc/{pid}/task/{thread}")
    return look(self, interrupts)
Watcher.look = counting
main(sys.argv[1:])
print(json.dumps(time.process_time() + sum(tasks.values())))
"""


def share_of_processor_time(folder):
    """Counted directly, since two runs of such a loop differ by far more than diagdist costs."""
    (folder / "tight.py").write_text(TIGHT_LOOP)
    job = (sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", folder / "tight.py")
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    ours = json.loads(python("-c", ACCOUNTED, "run", "--", *job)())
    return ours / (sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before - ours)


def measure(folder):
    yield report(
        "percent of a tight loop's processor time", 100 * share_of_processor_time(folder), at_most=0.5
    )
    (folder / "job.py").write_text(JOB)
    torchrun = ("-m", "torch.distributed.run", "--nproc_per_node=2", f"--log_dir={folder}", folder / "job.py")
    idle, busy = seconds(python(*torchrun, 0)), seconds(python(*torchrun, 400))
    steps = int(400 * (30 - idle) / (busy - idle))
    watched = python("-m", "diagdist", "run", "--", sys.executable, *torchrun, steps)
    yield compare("a job under run / alone", watched, python(*torchrun, steps), 8, at_most=1.02)
