import pytest
import torch


@pytest.mark.distributed(world_size=2, backend=["gloo", "nccl"])
def test_ddp_averages_the_gradients(rank, world_size, backend):
    device = "cuda" if backend == "nccl" else "cpu"
    layer = torch.nn.Linear(1, 1, bias=False).to(device)
    model = torch.nn.parallel.DistributedDataParallel(layer)
    model(torch.tensor([float(rank)], device=device)).backward()
    assert layer.weight.grad.item() == sum(range(world_size)) / world_size
