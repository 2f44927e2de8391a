"""A two-rank job in which rank 1 does what the last argument says. `pool`, `threads` and `spawn` launch it too."""

import concurrent.futures
import ctypes
import datetime
import faulthandler
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time

import torch
import torch.distributed as dist

FAULT = sys.argv[-1]


def spin(seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        pass


def heartbeat():
    while True:
        print("still alive", flush=True)
        time.sleep(0.2)


def misbehave():
    if FAULT in ("exception", "pool", "spawn"):
        raise AssertionError("the loss is nan")
    if FAULT == "threads":
        pool = concurrent.futures.ThreadPoolExecutor()
        pool.submit(lambda: 1 / 0)
    if FAULT == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if FAULT == "recorded-segfault":
        faulthandler.enable()  # as torch's @record does
        threading.Thread(target=heartbeat, daemon=True).start()
        time.sleep(4)  # long enough to be looked at
    if FAULT in ("segfault", "recorded-segfault"):
        ctypes.string_at(0)
    if FAULT == "exit":
        sys.exit(7)
    if FAULT in ("sleep", "timeout", "threads", "backward", "async", "spin"):
        threading.Thread(target=heartbeat, daemon=True).start()
        time.sleep(9999)
    if FAULT == "compute":
        spin(12)
    if FAULT == "nap":
        time.sleep(15)
    if FAULT == "late":
        spin(9999)
    if FAULT == "shape":
        dist.all_reduce(torch.ones(9000))
    if FAULT == "twice":
        dist.init_process_group("gloo")


def work(rank, store=None):
    seconds = 10 if FAULT in ("timeout", "late") else 1800
    where = {"init_method": f"file:///{store.lstrip('/')}", "rank": rank, "world_size": 2} if store else {}
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=seconds), **where)
    if FAULT in ("backward", "unused"):
        layer = torch.nn.Linear(1, 1)
        if FAULT == "unused":
            layer.spare = torch.nn.Parameter(torch.ones(1))
        model = torch.nn.parallel.DistributedDataParallel(layer)
    dist.barrier()
    if rank == 1:
        misbehave()
    for _ in range(2 * (FAULT in ("backward", "unused"))):
        model(torch.ones(1)).backward()
    for _ in range(12 * (FAULT == "slow")):
        time.sleep(rank)
        dist.barrier()
    if FAULT == "shape":
        dist.all_reduce(torch.ones(4))
    if FAULT in ("async", "spin"):
        request = dist.barrier(async_op=True)
        while FAULT == "spin" and not request.is_completed():
            pass
        request.wait()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    path = os.path.join(os.environ.get("DIAGDIST_JOB", tempfile.gettempdir()), f"store{os.getpid()}").replace(
        os.sep, "/"
    )
    if FAULT == "pool":
        with concurrent.futures.ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as processes:
            list(processes.map(work, range(2), [path] * 2))
    elif FAULT == "spawn":
        torch.multiprocessing.spawn(work, (path,), nprocs=2)
    else:
        work(int(os.environ.get("RANK", 0)))
