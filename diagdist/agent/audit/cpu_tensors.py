"""--on-cpu: make on the CPU each tensor that was meant for the GPU, and remember those that were not.

A tensor counts as the GPU's unless the job has plainly made it on the CPU, so that no doubt ends in an error.
"""

from __future__ import annotations

import importlib
import sys
import weakref
from types import FrameType
from typing import Any, Iterable

from .tensors import torch

LIMIT = "diagdist cannot map this to the CPU"  # blame/decide.py knows these words
CPU = torch.device("cpu")
_FACTORIES = importlib.import_module("torch.utils._device")._device_constructors()
_RANDOM = (torch.rand, torch.randn, torch.randint, torch.randperm)


class Gpu:
    """The one that the job believes it has."""

    index = 0
    is_default = False  # for new tensors
    has_mesh = False  # whose device_type the job reads as "cpu", and passes on
    has_autocast = False
    generator = torch.Generator()  # a job may seed it apart from the CPU's


_on_cpu: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by id


def is_gpu(device: object) -> bool:
    if type(device) is int:
        return device >= 0
    return (device if isinstance(device, str) else getattr(device, "type", "")).startswith("cuda")


def is_on_cpu(tensor: object) -> bool:
    return _on_cpu.get(id(tensor)) is tensor


def is_torchs(frame: FrameType) -> bool:
    """Whether this is torch's own code, or the agent's. Only other code is told of the GPU."""
    return frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "diagdist_agent")


def tensors_among(values: Iterable[object]) -> list[Any]:
    flat = [item for value in values for item in (value if isinstance(value, (list, tuple)) else (value,))]
    return [item for item in flat if isinstance(item, torch.Tensor)]


class OnCpu(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, function: Any, _: object, arguments: Any = (), options: Any = None) -> Any:
        options, name = dict(options or {}), getattr(function, "__name__", "")
        is_outside = not is_torchs(sys._getframe(1))
        if name == "__get__":
            return _attribute(function, arguments[0], is_outside)
        if name == "__set__":  # of its data, as when a module is moved
            _on_cpu.pop(id(arguments[0]), None)
        if name in ("pin_memory", "record_stream"):
            return arguments[0] if name == "pin_memory" else None
        if name in ("device", "_parse_to") and arguments and type(arguments[0]) is int:
            return function(f"cuda:{arguments[0]}", *arguments[1:], **options)
        if name in ("device", "_parse_to"):
            return function(*arguments, **options)
        if name == "scaled_dot_product_attention" and arguments and hasattr(arguments[0], "placements"):
            return _attend_locally(function, arguments, options)
        if name == "cuda":
            function, name, arguments, options = torch.Tensor.to, "to", (arguments[0], "cuda"), {}
        target = options.get("device")
        if name == "to" and len(arguments) > 1 and isinstance(arguments[1], (str, int, torch.device)):
            target = arguments[1]
            arguments = (arguments[0], CPU if is_gpu(target) else target, *arguments[2:])
        if is_gpu(options.get("device")):
            options["device"] = CPU
            if function in _RANDOM and options.get("generator") is None:
                options["generator"] = Gpu.generator
        if "pin_memory" in options:
            options["pin_memory"] = False
        result = _call(function, arguments, options)
        if is_gpu(target) and name in ("empty", "empty_like"):
            # A GPU's fresh memory is mostly zeros, and jobs that leave a layer uninitialised get by on that.
            result.detach().zero_()
        if is_gpu(target):
            return result.clone() if is_on_cpu(result) else result  # a copy, as on a GPU
        inputs = tensors_among((*arguments, *options.values()))
        is_sent_to_cpu = name == "cpu" or (str(target) == "cpu" and not Gpu.has_mesh)
        if is_sent_to_cpu and is_outside:
            is_same = inputs and result is inputs[0] and not is_on_cpu(result)
            return _marked(result.clone() if is_same else result)
        if inputs:
            return _marked(result) if target is None and all(map(is_on_cpu, inputs)) else result
        is_made_on_cpu = function in _FACTORIES and target is None and not Gpu.is_default
        return _marked(result) if is_made_on_cpu and is_outside else result


def _marked(result: Any) -> Any:
    for tensor in tensors_among((result,)):
        _on_cpu[id(tensor)] = tensor
    return result


def _attribute(getter: Any, tensor: Any, is_outside: bool) -> Any:
    name = getattr(getter.__self__, "__name__", "")
    if is_outside and name in ("device", "is_cuda", "is_cpu") and not (is_on_cpu(tensor) or tensor.is_meta):
        return torch.device("cuda", Gpu.index) if name == "device" else name == "is_cuda"
    return getter(tensor)


def _call(function: Any, arguments: Any, options: dict[str, Any]) -> Any:
    """Half precision is very slow on most CPUs, so autocast is off. Types that it would have matched are widened."""
    try:
        return function(*arguments, **options)
    except RuntimeError as error:
        given = {
            each.dtype for each in tensors_among((*arguments, *options.values())) if each.is_floating_point()
        }
        if not (Gpu.has_autocast and len(given) > 1 and "type" in str(error)):
            raise
    return function(*map(_widened, arguments), **{name: _widened(each) for name, each in options.items()})


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, torch.Tensor) and value.is_floating_point() else value


def _attend_locally(attention: Any, arguments: Any, options: dict[str, Any]) -> Any:
    """DTensor has no rule for the CPU's attention. Each rank can do its own heads or samples."""
    query = arguments[0]
    for placement in query.placements:
        if placement.is_partial() or (placement.is_shard() and placement.dim % query.ndim >= query.ndim - 2):
            raise NotImplementedError(f"{LIMIT}: attention over a sharded sequence")
    local = [each.to_local() if hasattr(each, "placements") else each for each in arguments]
    return type(query).from_local(attention(*local, **options), query.device_mesh, query.placements)
