"""Small training jobs that end well. Those named wrong_* compute something that their author did not mean.

torchrun --nproc-per-node N silent_job.py CASE
python silent_job.py FOLDER CASE:N ...    forks N ranks for each case, and prints their process ids
"""

import contextlib
import json
import os
import sys

import torch
import torch._dynamo  # which every optimizer imports
import torch.distributed as dist
import torch.distributed.fsdp
import torch.distributed.tensor.parallel as parallel
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler


class Net(nn.Module):
    def __init__(self, middle=torch.tanh):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(6, 8), middle, nn.Linear(8, 2)

    def forward(self, x, mask=None):
        hidden = self.middle(self.first(x))
        return self.last(hidden if mask is None else (hidden + mask).softmax(-1))


class Root(nn.Module):
    def forward(self, x):
        return (x + 50).sqrt()


def loader(is_shared=False):
    rows = torch.randn(12 * dist.get_world_size(), 6, generator=torch.Generator().manual_seed(1))
    return DataLoader(rows, batch_size=3, sampler=None if is_shared else DistributedSampler(rows))


def batches(data=None, sets_epoch=True):
    data = data or loader()
    for epoch in range(2):
        if sets_epoch and hasattr(data.sampler, "set_epoch"):
            data.sampler.set_epoch(epoch)
        yield from data


def train(model, optimizer=None, data=None, loss=None, before_step=None, after_step=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for step, x in enumerate(data or batches()):
        (loss(step, x) if loss else model(x).square().mean()).backward()
        if before_step:
            before_step(step, optimizer)
        optimizer.step()
        optimizer.zero_grad()
        if after_step:
            after_step(step, optimizer)


def is_last(step=None, at=None):
    return dist.get_rank() == dist.get_world_size() - 1 and step == at


def average(tensors):
    for tensor in tensors:
        dist.all_reduce(tensor)
        tensor /= dist.get_world_size()


def split_by_tensor():
    plan = {"first": parallel.ColwiseParallel(), "last": parallel.RowwiseParallel()}
    return parallel.parallelize_module(Net(), dist.init_device_mesh("cpu", (dist.get_world_size(),)), plan)


def hybrid():
    mesh = dist.init_device_mesh("cpu", (2, dist.get_world_size() // 2), mesh_dim_names=("replica", "shard"))
    return torch.distributed.fsdp.fully_shard(Net(), mesh=mesh)


def right_batch_norm_frozen_layer_and_compression():
    net = Net(nn.BatchNorm1d(8))
    net.first.requires_grad_(False)
    model = DDP(net)
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    train(model)


def right_accumulation_and_scaler():
    model, scaler = DDP(Net()), torch.amp.GradScaler("cpu", init_scale=2.0**19, backoff_factor=0.01)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for number, x in enumerate(batches()):
        with (
            contextlib.nullcontext() if number % 2 else model.no_sync(),
            torch.autocast("cpu", torch.float16),
        ):
            scaler.scale(model(x).float().square().sum()).backward()
        if number % 2:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert scaler.get_scale() < 2.0**19


def right_zero():
    model = DDP(Net())
    train(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam))


def right_local_sgd():
    model = DDP(Net())
    with model.no_sync():
        train(
            model,
            after_step=lambda step, _: step % 3 == 2 and average(each.data for each in model.parameters()),
        )


def right_experts():
    net = Net(nn.Linear(8, 8))
    DDP._set_params_and_buffers_to_ignore_for_model(net, ["middle.weight", "middle.bias"])
    train(DDP(net))


def right_two_optimizers_and_a_closure():
    model = DDP(Net())
    one, other = (torch.optim.Adam(part.parameters()) for part in (model.module.first, model.module.last))
    for x in batches():
        one.step(lambda x=x: model(x).sum().backward())
        other.step()
        model.zero_grad()


def right_mask():
    model, mask = DDP(Net()), torch.tensor([0.0] * 7 + [-torch.inf])
    train(model, loss=lambda _, x: model(x, mask=mask).sum())


def right_by_hand():
    net = Net()
    train(net, before_step=lambda *_: average(each.grad for each in net.parameters()))


def right_skipping_a_bad_batch():
    model = DDP(Net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step, x in enumerate(batches()):
        model(x * torch.nan if is_last(step, 2) else x).sum().backward()
        if nn.utils.clip_grad_norm_(model.parameters(), 1).isfinite():
            optimizer.step()
        optimizer.zero_grad()


def right_checkpointed_and_compiled():
    net = Net(torch.compile(nn.Linear(8, 8), backend="eager", fullgraph=True))
    model = torch.compile(DDP(net), backend="eager")
    train(model, loss=lambda _, x: checkpoint(torch.tanh, model(x), use_reentrant=False).sum())


def right_turns_as_root():
    def exchange(*_):
        if is_last():
            dist.broadcast(torch.ones(1), 0)
        dist.broadcast(torch.ones(1), dist.get_rank())
        if not is_last():
            dist.broadcast(torch.ones(1), 1)

    train(DDP(Net()), after_step=exchange)


def right_join():
    model = DDP(Net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        with model.join():
            train(model, optimizer, torch.randn(3 + dist.get_rank(), 2, 6).add(dist.get_rank()).unbind())


def right_stages_of_one_shape_with_a_warm_up():
    net = Net()
    net.mask = nn.Parameter(torch.tensor([-torch.inf]), requires_grad=False)
    optimizer = torch.optim.SGD(net.parameters(), lr=0)
    data = torch.randn(4, 3, 6).add(dist.get_rank()).unbind()
    train(net, optimizer, data, after_step=lambda *_: optimizer.param_groups[0].update(lr=0.1))


def right_ensemble():
    torch.manual_seed(dist.get_rank())
    train(Net())


def right_tensor_parallel():
    train(split_by_tensor(), data=batches(loader(is_shared=True)))


def right_hybrid():
    train(hybrid())


def wrong_bypass():
    model = DDP(Net())
    train(model.module)


def wrong_no_sync():
    model = DDP(Net())
    with model.no_sync():
        train(model)


def wrong_no_ddp():
    train(Net())


def wrong_by_hand():
    net = Net()
    train(
        net,
        before_step=lambda *_: average(each.grad for each in net.parameters() if each is not net.last.bias),
    )


def wrong_rate():
    train(
        DDP(Net()),
        after_step=lambda step, optimizer: is_last(step, 3) and optimizer.param_groups[0].update(lr=0.05),
    )


def wrong_load():
    model = DDP(Net())
    train(model, after_step=lambda step, _: is_last(step, 1) and model.module.last.reset_parameters())


def wrong_unfrozen():
    net = Net()
    net.first.requires_grad_(False)
    train(DDP(net), after_step=lambda step, _: net.first.requires_grad_(step >= 2))


def wrong_skip():
    train(DDP(Net()), before_step=lambda step, optimizer: is_last(step, 4) and optimizer.zero_grad())


def wrong_hybrid():
    torch.manual_seed(dist.get_rank())
    train(hybrid())


def wrong_batches():
    train(DDP(Net()), data=batches(loader(is_shared=True)))


def wrong_tensor_parallel():
    train(split_by_tensor())


def wrong_epoch():
    train(DDP(Net()), data=batches(sets_epoch=False))


def wrong_nan_input():
    model = DDP(Net())
    train(model, loss=lambda step, x: model(x / 0 if is_last(step, 5) else x).sum())


def wrong_nan_module():
    model = DDP(Net(Root()))
    train(model, loss=lambda step, x: model(x * 1000 if is_last(step, 1) else x).mean() / 100)


def wrong_nan_gradient():
    model = DDP(Net())
    train(model, loss=lambda step, x: (model(x).square() * (not is_last(step, 3))).sum().sqrt())


def wrong_nan_noticed_elsewhere():
    model = DDP(Net())

    def check(*_):
        assert is_last() or model.module.last.weight.grad.isfinite().all(), "a gradient is not finite"

    train(model, loss=lambda step, x: model(x / 0 if is_last(step, 2) else x).sum(), before_step=check)


def wrong_lines():
    def swapped(*_):
        for is_loss in (is_last(), not is_last()):
            if is_loss:
                dist.all_reduce(torch.ones(1))
            else:
                dist.all_reduce(torch.zeros(1))

    train(DDP(Net()), after_step=swapped)


def wrong_variables():
    def report(*_):
        loss, accuracy = torch.ones(1), torch.zeros(1)
        if is_last():
            dist.all_reduce(accuracy)
            dist.all_reduce(loss)
        else:
            dist.all_reduce(loss)
            dist.all_reduce(accuracy)

    train(DDP(Net()), after_step=report)


def wrong_skipped_step():
    model = DDP(Net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step, x in enumerate(batches()):
        optimizer.zero_grad()
        model(x).sum().backward()
        if not is_last(step, 2):
            optimizer.step()


def wrong_keys():
    def report(*_):
        for name in sorted(["loss", "accuracy"], reverse=is_last()):
            dist.all_reduce(torch.tensor(len(name)))

    train(DDP(Net()), after_step=report)


def wrong_splits():
    def dispatch(step, _):
        counts, theirs = torch.tensor([2, 3]), torch.zeros(2, dtype=torch.long)
        dist.all_to_all_single(theirs, counts)
        counts[0] -= int(is_last(step, 2))
        out = torch.zeros(int(theirs.sum()), 4)
        dist.all_to_all_single(out, torch.ones(int(counts.sum()), 4), theirs.tolist(), counts.tolist())

    train(DDP(Net()), after_step=dispatch)


def as_rank(case, **options):
    dist.init_process_group("gloo", **options)
    torch.manual_seed(0)
    globals()[case]()
    dist.barrier()


def fork_each(folder, cases):
    context, found = torch.multiprocessing.get_context("fork"), {}
    for case, size in (word.split(":") for word in cases):
        store = dist.FileStore(os.path.join(folder, f"store-{case}"), int(size))
        ranks = [
            context.Process(
                target=as_rank, args=(case,), kwargs={"store": store, "rank": rank, "world_size": int(size)}
            )
            for rank in range(int(size))
        ]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
        found[case] = {process.pid: process.exitcode for process in ranks}
    print(json.dumps(found))


if "RANK" in os.environ:
    as_rank(sys.argv[1])
    print("the job has come to its end")
else:
    fork_each(sys.argv[1], sys.argv[2:])
