"""Jobs that stand still outside an ordinary collective, as the last argument says."""

import contextlib
import fcntl
import os
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

CASE, FOLDER = sys.argv[-1], Path(tempfile.gettempdir())


def lock(rank):
    with (FOLDER / "cache.lock").open("w") as file:
        if rank == 1:
            fcntl.flock(file, fcntl.LOCK_EX)
        dist.barrier()
        fcntl.flock(file, fcntl.LOCK_EX)
        dist.barrier()


def polled_lock(rank):
    import filelock

    held = filelock.FileLock(FOLDER / "cache.lock")
    with held if rank == 1 else contextlib.nullcontext():
        dist.barrier()
        with held:
            dist.barrier()


def root(rank):
    dist.broadcast(torch.ones(3), src=rank if rank == 2 else 0)
    dist.barrier()


def threads(rank):
    def report():
        time.sleep(rank)
        dist.barrier()

    threading.Thread(target=report).start()
    time.sleep(1 - rank)
    dist.all_reduce(torch.ones(3))


def clean_up(rank):
    try:
        dist.all_reduce(torch.ones([3][rank]))
    finally:
        dist.barrier()


def key(rank):
    store = dist.distributed_c10d._get_default_store()
    if rank:
        store.get(f"port/{rank}")
    dist.barrier()


def build(_):
    from torch.utils.cpp_extension import load_inline

    (FOLDER / "lock").touch()
    load_inline("op", "int one() { return 1; }", functions=["one"], build_directory=str(FOLDER))


def stop(rank):
    if rank:
        os.kill(os.getpid(), signal.SIGSTOP)
    dist.barrier()


def poll(_):
    while not (FOLDER / "ready").exists():
        time.sleep(0.2)


def linger(rank):
    def write_metrics():
        threading.Event().wait()

    def beat():
        time.sleep(9999)

    if rank:
        threading.Thread(target=write_metrics).start()
        threading.Thread(target=beat, daemon=True).start()


def join(rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    with model.join():
        for _ in range(2 if rank else 25):
            time.sleep(0.9)
            model(torch.ones(2)).backward()


def save(rank):
    def save_checkpoint():
        time.sleep(1.4)

    for _ in range(16):
        if rank == 0:
            save_checkpoint()
        dist.barrier()


def restart(rank):
    assert os.environ["TORCHELASTIC_RESTART_COUNT"] == "1", "the first attempt"


def absent(rank, port):
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=3)


if __name__ == "__main__":
    if CASE.isdecimal():
        torch.multiprocessing.spawn(absent, (CASE,), nprocs=2)
    else:
        dist.init_process_group("gloo")
        globals()[CASE](dist.get_rank())
