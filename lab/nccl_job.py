"""NCCL jobs in which the last rank does what the last argument says. They check no values, so the stand-in can run them."""

import datetime
import os
import sys
import time

import torch
import torch.distributed as dist

FAULT = sys.argv[-1]
RANK, WORLD_SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
IS_ODD = RANK == WORLD_SIZE - 1


def on_gpu(size=1):
    return torch.empty(size, device="cuda")


def fetch(step):
    if IS_ODD and step == 3:
        while FAULT == "watchdog-polling":
            time.sleep(0.1)
        time.sleep(9999)


def stall():
    """The others queue the all_reduce and go on, until they next need the GPU."""
    loss = on_gpu()
    for step in range(6):
        fetch(step)
        dist.all_reduce(loss)
        if FAULT == "format":
            print(f"loss {loss.sum()}")
        elif FAULT == "kernels":
            for _ in range(2000):
                loss.neg_()
        else:
            loss.item()


def stall_behind_another_group():
    pairs = [dist.new_group([0, 1]), dist.new_group([2, 3])]
    for step in range(6):
        fetch(step)
        dist.all_reduce(on_gpu(), group=pairs[RANK // 2])
        dist.all_reduce(loss := on_gpu(2))
        loss.tolist()


def report(value):
    dist.all_reduce(value)


def train():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4).cuda(), init_sync=False)
    for step in range(4 if FAULT == "uneven" and IS_ODD else 6):
        model(on_gpu(4)).sum().backward()
        if FAULT == "extra" and RANK == WORLD_SIZE - 1 and step == 3:
            report(on_gpu())
        torch.cuda.synchronize()
    dist.barrier()


def swapped_groups():
    groups = [dist.new_group(list(range(WORLD_SIZE))) for _ in range(2)]
    for step in range(6):
        first, second = groups[::-1] if IS_ODD and step == 3 else groups
        dist.all_reduce(on_gpu(), group=first)
        dist.all_reduce(on_gpu(), group=second)
        torch.cuda.synchronize()


def steps():
    for step in range(6):
        dist.all_reduce(on_gpu(8 if FAULT == "shape" and IS_ODD and step == 3 else 4))
        torch.cuda.synchronize()


def pipeline():
    """Healthy, though rank 0 spends nearly all of its time waiting, and there is no collective."""
    for _ in range(10):
        if RANK == 0:
            dist.recv(message := on_gpu(), 1)
            message.item()
        else:
            time.sleep(1)
            dist.send(on_gpu(), 0)


def overlap():
    """Healthy: each rank has a receive posted while it computes."""
    dist.send(on_gpu(), 1) if RANK == 0 else dist.recv(on_gpu(), 0)
    request = dist.irecv(on_gpu(), 1) if RANK == 0 else None
    deadline = time.monotonic() + 12
    while time.monotonic() < deadline:
        sum(range(1000))
        sorted(range(1000))
    request.wait() if RANK == 0 else dist.send(on_gpu(), 0)


def captured(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph


def exchange():
    message = on_gpu()
    dist.send(message, 1) if RANK == 0 else dist.recv(message, 0)


def capture():
    """Healthy: one rank takes long over a capture, with calls in its recorder that torch never retires."""

    def slowly():
        exchange()
        time.sleep(8 * IS_ODD)

    exchange()
    graphs = [captured(exchange), captured(slowly)]
    dist.barrier()
    graphs[0].replay()


def stall_after_capture():
    exchange()
    graph = captured(exchange)
    graph.replay()
    stall()


def replays():
    """No counter moves. It is healthy, unless the odd rank stalls."""
    loss = on_gpu()
    graph = captured(lambda: dist.all_reduce(loss))
    os.environ["STAND_IN_GRAPH_MILLISECONDS"] = "200"
    for step in range(100):
        if FAULT == "replays-pause" and IS_ODD and step == 3:
            time.sleep(25)
        graph.replay()
        loss.item()
        if FAULT == "replays-pause" and step == 5:
            break


def long_queue():
    """Healthy: the host waits in one call, while the GPU works through its queue."""
    graph = captured(lambda: on_gpu().neg_())
    os.environ["STAND_IN_GRAPH_MILLISECONDS"] = "200"
    for _ in range(100):
        graph.replay()
    on_gpu().item()


def load_checkpoint():
    """Healthy: the odd rank's disk is slow."""
    import torch.distributed.checkpoint as dcp

    group, folder = dist.new_group(backend="gloo"), os.path.dirname(os.environ["TORCH_FR_DUMP_TEMP_FILE"])
    state = {"weights": torch.zeros(2**24 + 2**22)}
    dcp.save(state, checkpoint_id=folder, process_group=group)
    if IS_ODD:
        os.environ["STAND_IN_SLOW_FILES"] = ".distcp"
    dcp.load(state, checkpoint_id=folder, process_group=group)


def stall_after_uneven_gather():
    dist.all_gather([on_gpu(size + 1) for size in range(WORLD_SIZE)], on_gpu(RANK + 1))
    dist.reduce_scatter(on_gpu(RANK + 1), [on_gpu(size + 1) for size in range(WORLD_SIZE)])
    stall()


if FAULT == "link" or (FAULT == "device" and IS_ODD):
    os.environ[f"STAND_IN_BROKEN_{FAULT.upper()}"] = "5"
torch.cuda.set_device(RANK)
seconds = 12 if FAULT.startswith("watchdog") or os.environ.get("SHORT_TIMEOUT") else 600
dist.init_process_group(None if FAULT == "unnamed" else "nccl", timeout=datetime.timedelta(seconds=seconds))
dist.all_reduce(on_gpu())
torch.cuda.synchronize()
jobs = {
    "chain": stall_behind_another_group,
    "swapped": swapped_groups,
    "pipeline": pipeline,
    "overlap": overlap,
    "capture": capture,
    "after-capture": stall_after_capture,
    "replays": replays,
    "replays-pause": replays,
    "long-queue": long_queue,
    "checkpoint": load_checkpoint,
    "after-uneven-gather": stall_after_uneven_gather,
}
jobs |= dict.fromkeys(("uneven", "extra"), train) | dict.fromkeys(("shape", "link", "device"), steps)
jobs.get(FAULT, stall)()
torch.cuda.synchronize()
dist.destroy_process_group()
