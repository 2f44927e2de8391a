"""Forming a process group, by each init method and under each launcher, and using it."""

import contextlib
import os
import time
from typing import Any

PLANTED = "rank 1 fails on purpose"  # only the message matches this, not the source line in a traceback


def check_sum(rank: int, world_size: int) -> None:
    import torch
    import torch.distributed as dist

    assert dist.get_world_size() == world_size, f"world size {dist.get_world_size()}, not {world_size}"
    total = torch.tensor([rank + 1.0])
    dist.all_reduce(total)
    expected = world_size * (world_size + 1) / 2
    assert total.item() == expected, f"all_reduce gave {total.item()}, not {expected}"
    dist.destroy_process_group()


def join_by_file(rank: int, world_size: int) -> None:
    import torch.distributed as dist

    path = os.environ["STORE_FILE"]
    if set(path) & set("#?%\t\r\n"):  # a URL cannot hold these, and torch does not unquote one
        dist.init_process_group(
            "gloo", store=dist.FileStore(path, world_size), rank=rank, world_size=world_size
        )
    else:
        dist.init_process_group(
            "gloo", init_method=f"file:///{path.lstrip('/')}", rank=rank, world_size=world_size
        )


def gloo_alone(rank: int, world_size: int) -> None:
    import torch.distributed as dist

    in_memory = getattr(dist, "HashStore", None)  # Windows has none
    store = in_memory() if in_memory else dist.FileStore(os.environ["STORE_FILE"], 1)
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    check_sum(rank, world_size)


def init_env(rank: int, world_size: int) -> None:
    import torch.distributed as dist

    dist.init_process_group("gloo", init_method="env://")
    check_sum(rank, world_size)


def init_tcp(rank: int, world_size: int, port_variable: str = "MASTER_PORT") -> None:
    import torch.distributed as dist

    url = f"tcp://{os.environ['MASTER_ADDR']}:{os.environ[port_variable]}"
    dist.init_process_group("gloo", init_method=url, rank=rank, world_size=world_size)
    check_sum(rank, world_size)


def init_tcp_on_other_port(rank: int, world_size: int) -> None:
    init_tcp(rank, world_size, "OTHER_PORT")


def init_file(rank: int, world_size: int) -> None:
    join_by_file(rank, world_size)
    check_sum(rank, world_size)


def worker_variables(rank: int, world_size: int) -> object:
    import torch.distributed as dist

    expected = {"LOCAL_RANK": rank, "GROUP_RANK": 0, "WORLD_SIZE": world_size, "LOCAL_WORLD_SIZE": world_size}
    for name, value in expected.items():
        assert os.environ.get(name) == str(value), f"{name} is {os.environ.get(name)!r}, not {value}"
    for name in ["MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"]:
        assert os.environ.get(name), f"{name} is not set"
    can_tell = hasattr(dist, "is_torchelastic_launched")
    assert not can_tell or dist.is_torchelastic_launched(), "is_torchelastic_launched() is False"
    return can_tell


def restart(rank: int, world_size: int) -> None:
    """A key that survives a restart shows that the dead workers' addresses survive too."""
    import torch.distributed as dist

    store = next(dist.rendezvous("env://"))[0]
    attempts = store.add(f"attempts of rank {rank}", 1)
    assert attempts == 1, "the store still holds a key from before the restart"
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        dist.barrier()
        raise RuntimeError("failing once, on purpose, to be restarted")
    check_sum(rank, world_size)


def raise_on_one_rank(rank: int, world_size: int) -> None:
    import torch.distributed as dist

    join_by_file(rank, world_size)
    dist.barrier()
    if rank == 1:
        raise RuntimeError(f"rank {rank} fails on purpose")
    with contextlib.suppress(RuntimeError):
        dist.barrier()
    time.sleep(3600)  # NCCL would not notice that its peer has gone: the launcher must end this rank


def raise_on_one_xla_device(rank: int, world_size: int) -> None:
    import torch_xla.core.xla_model as xm

    if rank == 1:
        raise RuntimeError(f"rank {rank} fails on purpose")
    xm.rendezvous("waiting for rank 1")


def wait_to_be_stopped(rank: int, world_size: int) -> None:
    print("waiting to be stopped", flush=True)
    time.sleep(3600)


def expect(name: str, tensor: Any, values: object) -> None:
    assert tensor.tolist() == values, f"{name} gave {tensor.tolist()}, not {values}"


def common_collectives(rank: int, world_size: int) -> None:
    import torch
    import torch.distributed as dist

    join_by_file(rank, world_size)
    ranks = list(range(world_size))
    dist.broadcast(value := torch.tensor([rank + 7]), src=0)
    expect("broadcast", value, [7])
    dist.all_reduce(large := torch.full([2**20], float(rank)), dist.ReduceOp.MAX)
    expect("all_reduce of 4 MB", torch.stack([large.min(), large.max()]), [ranks[-1]] * 2)
    parts = [torch.tensor([-1]) for _ in ranks]
    dist.all_gather(parts, torch.tensor([rank]))
    expect("all_gather", torch.cat(parts), ranks)
    dist.scatter(value, [part + 3 for part in parts] if rank == 0 else None)
    expect("scatter", value, [rank + 3])
    dist.gather(value, parts if rank == 0 else None)
    dist.reduce(total := torch.tensor([rank + 1]), dst=0)
    if rank == 0:
        expect("gather", torch.cat(parts), [other + 3 for other in ranks])
        expect("reduce", total, [sum(ranks) + world_size])
    dist.barrier()
    check_sum(rank, world_size)


def optional_collectives(rank: int, world_size: int) -> object:
    import torch
    import torch.distributed as dist

    join_by_file(rank, world_size)
    n, ranks, after = world_size, list(range(world_size)), (rank + 1) % world_size
    mine, row = torch.tensor([float(rank)]), torch.full([n], float(rank))

    def ring(out: Any) -> None:
        for request in [dist.isend(mine, (rank - 1) % n), dist.irecv(out, after)]:
            request.wait()

    operations = {  # name: what it writes into its argument, and the right answer
        "send/recv": (ring, [after]),
        "all_reduce AVG": (lambda out: dist.all_reduce(out.fill_(2 * rank), dist.ReduceOp.AVG), [n - 1]),
        "all_gather_into_tensor": (lambda out: dist.all_gather_into_tensor(out, mine), ranks),
        "reduce_scatter": (lambda out: dist.reduce_scatter(out, list(row.split(1))), [sum(ranks)]),
        "reduce_scatter_tensor": (lambda out: dist.reduce_scatter_tensor(out, row), [sum(ranks)]),
        "all_to_all": (lambda out: dist.all_to_all(list(out.split(1)), list(row.split(1))), ranks),
        "all_to_all_single": (lambda out: dist.all_to_all_single(out, row), ranks),
    }
    supported = dict.fromkeys(operations, True)
    for name, (operation, values) in operations.items():
        try:
            operation(out := torch.full([len(values)], -1.0))
            expect(name, out, values)
        except (RuntimeError, AttributeError, ValueError):
            supported[name] = False
    check_sum(rank, world_size)  # a broken connection must not pass for missing support
    return supported


def ddp_step(rank: int, world_size: int) -> None:
    import torch

    join_by_file(rank, world_size)
    layer = torch.nn.Linear(2, 1, bias=False)
    torch.nn.init.constant_(layer.weight, rank + 1.0)
    model = torch.nn.parallel.DistributedDataParallel(layer)
    expect("DDP's copy of rank 0's weights", layer.weight, [[1.0, 1.0]])
    model(torch.tensor([[rank + 1.0, 2.0]]) * world_size).sum().backward()
    mean = [[world_size * (world_size + 1) / 2, 2.0 * world_size]]
    assert torch.allclose(layer.weight.grad, torch.tensor(mean)), f"gradient {layer.weight.grad}, not {mean}"
    del model
    check_sum(rank, world_size)
