"""An audited step against a plain one, for a model of 100 million parameters on two CPU ranks."""

import re
import statistics
import sys

from timing import python, report

JOB = """\
import statistics, time, torch, torch.distributed as dist
from torch import nn
dist.init_process_group("gloo")
layers = [nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True) for _ in range(8)]
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
optimizer, times = torch.optim.AdamW(model.parameters()), []
for step in range(6):
    began = time.perf_counter()
    model(torch.randn(2, 64, 1024)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    times.append(time.perf_counter() - began)
if dist.get_rank() == 0:
    print("a step takes", statistics.median(times[2:]))
del model, optimizer
dist.barrier()
dist.destroy_process_group()
"""


def step_seconds(*arguments):
    return float(re.search(r"a step takes (\S+)", python(*arguments)())[1])


def measure(folder):
    (folder / "job.py").write_text(JOB)
    torchrun = ("-m", "torch.distributed.run", "--nproc_per_node=2", f"--log_dir={folder}", folder / "job.py")
    audited = ("-m", "diagdist", "audit", "--", sys.executable, *torchrun)
    ratios = sorted(step_seconds(*audited) / step_seconds(*torchrun) for _ in range(3))
    note = f"; {ratios[0]:.2f} to {ratios[-1]:.2f} over 3"
    yield report("an audited step / a plain one", statistics.median(ratios), at_most=1.1, note=note)
