"""--on-cpu: let a job that was written for CUDA and NCCL run on the CPU, over gloo.

Code outside torch is told that there are GPUs. torch itself is told the truth, and so keeps to its CPU paths.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import importlib
import inspect
import os
import sys
import threading
import time
import types
from typing import Any, Callable, Dict

from .cpu_tensors import CPU, LIMIT, Gpu, OnCpu, is_gpu, is_on_cpu, is_torchs, tensors_among
from .tensors import torch

Arguments = Dict[str, Any]  # of a call, by name

_GPU_BYTES = 80 * 2**30
# Not isend and irecv, which P2POp knows by their identity.
_COLLECTIVES = """all_reduce broadcast reduce all_gather all_gather_into_tensor gather scatter reduce_scatter
    reduce_scatter_tensor all_to_all all_to_all_single send recv"""
_DOING_NOTHING = """init synchronize empty_cache ipc_collect set_stream set_per_process_memory_fraction
    reset_peak_memory_stats reset_max_memory_allocated reset_accumulated_memory_stats set_rng_state_all"""
_ZERO = """memory_allocated max_memory_allocated memory_reserved max_memory_reserved memory_cached
    max_memory_cached utilization"""


class _Stream(contextlib.nullcontext):  # type: ignore[type-arg]
    """And an event. On the CPU, all is done by the time that it is asked for."""

    def __init__(self, *_: object, **__: object) -> None:
        super().__init__(self)
        self._at = 0.0

    def record(self, *_: object) -> None:
        self._at = time.monotonic()

    def elapsed_time(self, later: _Stream) -> float:
        return 1000 * (later._at - self._at)

    def query(self) -> bool:
        return True

    def record_event(self, event: _Stream | None = None) -> _Stream:
        return event or _Stream()

    def synchronize(self, *_: object) -> None:
        pass

    wait = wait_stream = wait_event = synchronize


def install() -> None:
    Gpu.generator.seed()
    _answer_as_gpu()
    _map_groups()
    _map_constructors()
    OnCpu().__enter__()
    _keep_mode_in(threading.Thread, "_bootstrap_inner")
    # While the mode handles backward() it is off, and the job's own code runs in there too.
    _keep_mode_in(torch.autograd, "_engine_run_backward")


def _keep_mode_in(owner: object, name: str) -> None:
    original = getattr(owner, name)

    def within(*arguments: Any, **options: Any) -> Any:
        with OnCpu():
            return original(*arguments, **options)

    setattr(owner, name, within)


def _answer_as_gpu() -> None:
    properties = types.SimpleNamespace(
        name="CPU", major=8, minor=0, total_memory=_GPU_BYTES, multi_processor_count=os.cpu_count()
    )
    constants = {
        **dict.fromkeys(_DOING_NOTHING.split()),
        **dict.fromkeys(_ZERO.split(), 0),
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": int(os.environ.get("LOCAL_WORLD_SIZE") or 2),
        "current_accelerator": torch.device("cuda"),
        "get_device_name": "CPU",
        "get_device_capability": (8, 0),
        "get_device_properties": properties,
        "mem_get_info": (_GPU_BYTES, _GPU_BYTES),
        "memory_stats": collections.defaultdict(int),
        "memory_summary": "",
    }
    answers: dict[str, Any] = {name: _constant(value) for name, value in constants.items()}
    answers.update(dict.fromkeys(("set_device", "set_device_index", "set_device_idx"), _choose))
    answers.update(
        dict.fromkeys(("current_device", "current_device_index", "current_device_idx"), lambda: Gpu.index)
    )
    answers.update(dict.fromkeys(("current_stream", "default_stream", "stream"), _Stream))
    answers["get_rng_state"] = lambda *_, **__: Gpu.generator.get_state()
    answers["get_rng_state_all"] = lambda: [Gpu.generator.get_state()]
    answers["set_rng_state"] = lambda state, *_, **__: len(state) > 16 and Gpu.generator.set_state(state)
    answers["make_graphed_callables"] = _refusal("CUDA graphs")
    for module in (torch.cuda, torch.cuda.random, getattr(torch, "accelerator", None)):
        for name, answer in answers.items():
            _answer_outside(module, name, answer)
    for kind in (torch.cuda.Stream, torch.cuda.Event, torch.cuda.device):
        _construct_outside(kind, _Stream)
    _construct_outside(torch.cuda.CUDAGraph, _refusal("CUDA graphs"))
    torch.cuda.manual_seed = torch.cuda.manual_seed_all = lambda seed: Gpu.generator.manual_seed(int(seed))
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = torch.cuda.nvtx.mark = _constant(0)
    for kind in ("Float", "Double", "Half", "Long", "Int", "Byte", "Bool"):
        setattr(torch.cuda, f"{kind}Tensor", getattr(torch, f"{kind}Tensor"))


def _choose(device: Any) -> None:
    Gpu.index = device if type(device) is int else torch.device(device).index or 0


def _constant(value: object) -> Callable[..., object]:
    return lambda *_, **__: value


def _refusal(what: str) -> Callable[..., None]:
    def refuse(*_: object, **__: object) -> None:
        raise NotImplementedError(f"{LIMIT}: {what}")

    return refuse


def _answer_outside(module: object, name: str, answer: Callable[..., Any]) -> None:
    original: Any = getattr(module, name, None)

    def choose(*arguments: Any, **options: Any) -> Any:
        return (original if is_torchs(sys._getframe(1)) else answer)(*arguments, **options)

    if original:
        setattr(module, name, functools.update_wrapper(choose, original))


def _construct_outside(kind: Any, stand_in: Callable[..., Any]) -> None:
    """The class itself stays, for annotations and isinstance()."""
    original = kind.__new__

    def new(cls: Any, *arguments: Any, **options: Any) -> Any:
        if not is_torchs(sys._getframe(1)):
            return stand_in(*arguments, **options)
        return original(cls) if original is object.__new__ else original(cls, *arguments, **options)

    kind.__new__ = staticmethod(new)


def _change_arguments(owners: list[Any], name: str, change: Callable[[Arguments], Any]) -> None:
    """`change` edits a call's arguments. If it returns a function, that gets the call's result."""
    original = getattr(owners[0], name)
    signature = inspect.signature(original)

    def changed(*arguments: Any, **options: Any) -> Any:
        bound = signature.bind(*arguments, **options)
        bound.apply_defaults()
        afterwards = change(bound.arguments)
        result = original(*bound.args, **bound.kwargs)
        if afterwards:
            afterwards(result)
        return result

    for owner in owners:
        setattr(owner, name, functools.wraps(original)(changed))


def _clear(*names: str) -> Callable[[Arguments], None]:
    return lambda arguments: arguments.update(dict.fromkeys(arguments.keys() & names))


def _map_groups() -> None:
    dist = torch.distributed
    both = [dist, dist.distributed_c10d]
    were_nccl: set[int] = set()  # by id

    def is_nccl(group: object) -> bool:
        return id(group or dist.group.WORLD) in were_nccl

    def to_gloo(arguments: Arguments) -> Callable[[object], None]:
        backend = str(arguments["backend"] or "").lower()
        was_nccl = backend in ("nccl", "cuda:nccl") or (
            not backend and dist.is_initialized() and is_nccl(None)
        )
        if "nccl" in backend or not (backend or dist.is_initialized()):
            arguments.update(backend="gloo", pg_options=None)
        _clear("device_id")(arguments)

        def remember(group: object) -> None:
            (were_nccl.add if was_nccl else were_nccl.discard)(id(group or dist.group.WORLD))
            _map_first_fsdp()

        return remember

    def as_nccl(arguments: Arguments) -> Callable[[Any], None] | None:
        if is_nccl(arguments["group"]) and any(map(is_on_cpu, tensors_among(arguments.values()))):
            raise RuntimeError("No backend type associated with device type cpu")
        return _average_whole_numbers(arguments)

    _change_arguments(both, "init_process_group", to_gloo)
    _change_arguments(both, "new_group", to_gloo)
    _change_arguments(both, "barrier", _clear("device_ids"))
    for name in _COLLECTIVES.split():
        _change_arguments([dist], name, as_nccl)
    get_backend = dist.get_backend
    _answer_outside(dist, "get_backend", lambda group=None: "nccl" if is_nccl(group) else get_backend(group))
    _answer_outside(dist, "is_nccl_available", lambda: True)
    _answer_outside(
        dist, "get_default_backend_for_device", lambda device: "nccl" if is_gpu(device) else "gloo"
    )


def _average_whole_numbers(arguments: Arguments) -> Callable[[Any], None] | None:
    """gloo averages only floats."""
    dist, tensor = torch.distributed, arguments.get("tensor")
    if (
        tensor is None
        or tensor.is_floating_point()
        or "op" not in arguments
        or arguments["op"] != dist.ReduceOp.AVG
    ):
        return None
    arguments["op"] = dist.ReduceOp.SUM

    def divide(work: Any) -> None:
        if work:
            work.wait()
        tensor.div_(dist.get_world_size(arguments["group"]), rounding_mode="trunc")

    return divide


@functools.lru_cache(maxsize=None)
def _map_first_fsdp() -> None:
    """Only in a rank, since importing it takes a second."""
    wrapper = importlib.import_module("torch.distributed.fsdp").FullyShardedDataParallel
    _change_arguments([wrapper], "__init__", lambda arguments: arguments.update(device_id=CPU))


def _map_constructors() -> None:
    def mesh(arguments: Arguments) -> None:
        if is_gpu(arguments["device_type"]):
            arguments["device_type"], Gpu.has_mesh = "cpu", True

    def default_device(arguments: Arguments) -> None:
        if is_gpu(arguments["device"]):
            arguments["device"], Gpu.is_default = CPU, True

    def default_type(kind: Any) -> None:
        Gpu.is_default = True  # torch.cuda.FloatTensor is now torch.FloatTensor
        set_type(kind.replace(".cuda", "") if isinstance(kind, str) else kind)

    def autocast(arguments: Arguments) -> None:
        if is_gpu(arguments["device_type"]) and arguments["enabled"]:
            arguments["enabled"], Gpu.has_autocast = False, True

    def load(arguments: Arguments) -> None:
        place = arguments["map_location"]
        if place is None or isinstance(place, dict) or is_gpu(place):
            arguments["map_location"] = "cpu"

    meshes = importlib.import_module("torch.distributed.device_mesh")
    _change_arguments([meshes, torch.distributed], "init_device_mesh", mesh)
    _change_arguments([meshes.DeviceMesh], "__init__", mesh)
    _change_arguments(
        [torch.nn.parallel.DistributedDataParallel], "__init__", _clear("device_ids", "output_device")
    )
    _change_arguments([sys.modules["torch.utils._device"].DeviceContext], "__init__", default_device)
    _change_arguments([torch.autocast], "__init__", autocast)
    _change_arguments([torch], "load", load)
    set_type, torch.set_default_tensor_type = torch.set_default_tensor_type, default_type
    torch.nn.SyncBatchNorm.forward = torch.nn.modules.batchnorm._BatchNorm.forward
    torch.nn.parallel.DistributedDataParallel._passing_sync_batchnorm_handle = _constant(None)
    torch.compile = lambda model=None, **_: (lambda function: function) if model is None else model
    torch.nn.Module.compile = _constant(None)
    torch.Generator = _AnyGenerator("Generator", (), {"__module__": "torch"})


class _AnyGenerator(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch._C.Generator)

    def __call__(cls, device: object = "cpu") -> Any:
        return torch._C.Generator("cpu" if is_gpu(device) else device)
