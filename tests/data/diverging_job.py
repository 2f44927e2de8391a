"""Training jobs whose ranks part ways as the last argument says, and healthy ones that only look as if they did."""

import concurrent.futures
import os
import socket
import subprocess
import sys
import threading
import time

import torch
import torch.distributed as dist
from torch import nn

FAULT = sys.argv[-1]
RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def total(value, group=None):
    dist.all_reduce(value, group=group)
    return value


def report_progress():
    total(torch.ones(1))


def wait_for_storage():
    threading.Event().wait()


def shuffle_slowly():
    deadline = time.monotonic() + 1
    while time.monotonic() < deadline:
        pass


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 5 if FAULT == "uneven" and RANK == 0 else 20

    def __getitem__(self, index):
        if FAULT == "loader" and RANK == 0 and index == 4:
            wait_for_storage()
        if FAULT == "straggler" and RANK == 0:
            shuffle_slowly()
        return torch.ones(3)


def training():
    model = nn.parallel.DistributedDataParallel(nn.Linear(3, 3))
    for step, batch in enumerate(torch.utils.data.DataLoader(Samples(), num_workers=int(FAULT == "loader"))):
        if FAULT == "leaves" and RANK == 0 and step == 4:
            sys.exit(0)
        model(batch).sum().backward()
        if FAULT == "metric" and RANK == 0 and step == 4:
            report_progress()


def extra():
    for step in range(30):
        total(torch.ones(1))
        if RANK == 1 and step == 4:
            report_progress()


def dtype():
    total(torch.zeros(100, dtype=torch.float64 if RANK == 1 else torch.float32))


def messages():
    """The middle stage passes on one message too few."""
    for number in range(3):
        if RANK:
            dist.irecv(torch.ones(1), RANK - 1).wait()
        if RANK == 0 or (RANK == 1 and number < 2):
            dist.send(torch.ones(1), RANK + 1)


def groups():
    if RANK:
        dist.new_group([1, 2])
    dist.new_group([0, 1, 2])


def mesh():
    rows, columns = (
        [dist.new_group(ranks) for ranks in pair] for pair in (([0, 1], [2, 3]), ([0, 2], [1, 3]))
    )
    for step in range(5):
        total(torch.ones(1), columns[RANK % 2] if RANK == 1 and step == 3 else rows[RANK // 2])
        dist.barrier()


def experts():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
    for layer in layers:
        fully_shard(layer, mesh=init_device_mesh("cpu", (SIZE,)))
    for step in range(5):
        hidden = layers[0](torch.ones(4))
        tokens_for_expert = (RANK, step) != (0, 3)
        if tokens_for_expert:
            hidden = layers[1](hidden)
        hidden.sum().backward()


def functional():
    from torch.distributed import _functional_collectives

    if RANK == 0:
        wait_for_storage()
    print(_functional_collectives.all_reduce(torch.ones(1), "sum", dist.group.WORLD) + 1)


def handled():
    """An exception from before the last collective has nothing to do with the stall."""
    if RANK == 0:
        concurrent.futures.wait([concurrent.futures.ThreadPoolExecutor().submit(lambda: 1 / 0)])
    dist.barrier()
    if RANK == 0:
        wait_for_storage()


def thread():
    if RANK == 0:
        threading.Thread(target=lambda: 1 / 0).start()
        wait_for_storage()


def endless():
    while RANK == 0:
        shuffle_slowly()


def restart():
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and RANK == 1:
        raise OSError("the first attempt failed")
    if RANK == 0:
        wait_for_storage()


def download():
    """Healthy. The server is no part of the job, and its bytes never touch a file."""
    if RANK == 0:
        with socket.create_connection(("127.0.0.1", int(os.environ["SERVER_PORT"]))) as connection:
            while connection.recv(2**16):
                pass


def helper():
    """Healthy: a child process does the reading."""
    if RANK == 0:
        subprocess.run(
            "for n in $(seq 30); do head -c 100000 /dev/zero >/dev/null; sleep 0.5; done", shell=True
        )


def overlap():
    """Healthy: rank 0 computes with a call pending, while rank 1 waits for what it computes."""
    if RANK == 0:
        pending = dist.all_reduce(torch.ones(1), async_op=True)
        for _ in range(14):
            shuffle_slowly()
        dist.send(torch.ones(1), 1)
        pending.wait()
    else:
        dist.recv(torch.ones(1), 0)
        total(torch.ones(1))


dist.init_process_group("gloo")
dist.barrier()
globals().get(FAULT, training)()
dist.barrier()
dist.destroy_process_group()
