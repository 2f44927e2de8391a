"""What `diagdist run` adds to a job that keeps both ranks busy for about 30 s."""

import sys

from timing import compare, python, seconds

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


def measure(folder):
    (folder / "job.py").write_text(JOB)
    torchrun = ("-m", "torch.distributed.run", "--nproc_per_node=2", f"--log_dir={folder}", folder / "job.py")
    idle, busy = seconds(python(*torchrun, 0)), seconds(python(*torchrun, 400))
    steps = int(400 * (30 - idle) / (busy - idle))
    watched = python("-m", "diagdist", "run", "--", sys.executable, *torchrun, steps)
    yield compare("a job under run / alone", watched, python(*torchrun, steps), 4, at_most=1.05)
