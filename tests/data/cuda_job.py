"""A job that was written for CUDA and NCCL. Its argument says what it does last."""

import os
import sys
import threading

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

assert torch.cuda.is_available() and torch.cuda.device_count() == 2
local = int(os.environ["LOCAL_RANK"])
device = torch.device(local)
dist.init_process_group("nccl", device_id=device)
torch.cuda.set_device(device)
torch.manual_seed(0)
torch.cuda.manual_seed(local)  # so the batches differ

net = nn.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
net.register_buffer("seen", torch.zeros(1))
model = nn.parallel.DistributedDataParallel(torch.compile(net.to(local)), device_ids=[local])
sharded = FullyShardedDataParallel(nn.Linear(4, 4), device_id=local)
optimizer = torch.optim.AdamW([*model.parameters(), *sharded.parameters()], fused=True)
scaler = torch.amp.GradScaler("cuda")
for _ in range(3):
    with torch.cuda.stream(torch.cuda.Stream()), torch.autocast("cuda"):
        loss = sharded(model(torch.randn(8, 4, device=device).half())).sum()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
assert loss.is_cuda and loss.device == device and not loss.cpu().is_cuda

made = []
thread = threading.Thread(target=lambda: made.append(torch.tensor([2 * local]).pin_memory().cuda()))
thread.start()
thread.join()
dist.all_reduce(made[0], dist.ReduceOp.AVG)
assert made[0].item() == 1
dist.all_reduce(net.seen)
dist.all_reduce(torch.ones(1), group=dist.new_group(backend="gloo"))
dist.barrier(device_ids=[local])
if sys.argv[1] == "cpu-tensor":
    dist.all_reduce(torch.ones(1) * 2)
if sys.argv[1] == "graph":
    torch.cuda.CUDAGraph()
dist.destroy_process_group()
