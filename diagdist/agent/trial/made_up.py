"""Source code for a value that is like a given one: the same settings, and made-up data of the same shape."""

from __future__ import annotations

import argparse
import dataclasses
import math
import os
import sys
import types
from typing import Any

_MAX_ITEMS, _MAX_FIELDS, _MAX_TEXT, _MAX_DEPTH = 8, 200, 200, 6
_MAX_RANDOM = 10**7  # elements. Zeros take no memory until they are used.
_MAX_READ = 10**6  # elements, for their range


def is_scalar(value: object) -> bool:
    return (
        value is None or type(value) in (bool, int, float) or (type(value) is str and len(value) <= _MAX_TEXT)
    )


def source_for(value: Any, depth: int = 0) -> str:
    """Raises ValueError for a value that cannot be made up."""
    if depth > _MAX_DEPTH:
        raise ValueError("it is nested too deeply")
    if type(value) is float and not math.isfinite(value):
        return f"float('{value}')"
    if type(value) is str and (len(value) > _MAX_TEXT or (depth and " " in value.strip())):  # prose is data
        letters = len(set(value))
        return f"(''.join(map(chr, range(48, {48 + letters}))) * {len(value) // letters + 1})[:{len(value)}]"
    if is_scalar(value):
        return repr(value)
    if type(value) is bytes:
        return f"bytes({len(value)})"
    if isinstance(value, os.PathLike):
        return f"pathlib.Path({os.fspath(value)!r})"
    return _of_container(value, depth + 1) or _of_array(value, depth + 1)


def _of_container(value: Any, depth: int) -> str:
    def fields(values: dict[str, Any]) -> str:
        return ", ".join(f"{name}={source_for(each, depth)}" for name, each in values.items())

    if type(value) in (list, tuple):
        if len(value) > _MAX_ITEMS:
            items = f"[{source_for(value[0], depth)} for _ in range({len(value)})]"
        else:
            items = f"[{', '.join(source_for(each, depth) for each in value)}]"
        if type(value) is list:
            return items
        return f"tuple({items})" if not 1 < len(value) <= _MAX_ITEMS else f"({items[1:-1]})"
    if isinstance(value, dict) and len(value) <= _MAX_FIELDS:
        return (
            "{" + ", ".join(f"{source_for(k, depth)}: {source_for(v, depth)}" for k, v in value.items()) + "}"
        )
    if type(value) in (argparse.Namespace, types.SimpleNamespace):
        return f"argparse.Namespace({fields(vars(value))})"
    if type(value).__module__.startswith("omegaconf"):
        plain = sys.modules["omegaconf"].OmegaConf.to_container(value, resolve=True)
        return f"omegaconf.OmegaConf.create({source_for(plain, depth)})"
    if dataclasses.is_dataclass(value) and type(value).__module__ == "__main__":
        given = {each.name: getattr(value, each.name) for each in dataclasses.fields(value) if each.init}
        return f"{type(value).__name__}({fields(given)})"
    return ""


def _of_array(value: Any, depth: int) -> str:
    torch: Any = sys.modules.get("torch")
    numpy: Any = sys.modules.get("numpy")
    if torch and type(value) is torch.Tensor:
        return _of_tensor(value.detach(), value.requires_grad)
    if torch and isinstance(value, (torch.device, torch.dtype)):
        return f"torch.{value!r}" if isinstance(value, torch.device) else str(value)
    if numpy and isinstance(value, numpy.ndarray) and value.dtype.kind in "biuf":
        shape, kind = tuple(value.shape), str(value.dtype)
        if not 0 < value.size <= _MAX_RANDOM:
            return f"numpy.zeros({shape}, '{kind}')"
        if value.dtype.kind == "f":
            return f"numpy.random.random({shape}).astype('{kind}')"
        some = value.reshape(-1)[:_MAX_READ]
        return f"numpy.random.randint({int(some.min())}, {int(some.max()) + 1}, {shape}).astype('{kind}')"
    # One of the job's own datasets stays, since the bug may be in it.
    is_dataset = (
        torch and isinstance(value, torch.utils.data.Dataset) and type(value).__module__ != "__main__"
    )
    if is_dataset:
        return f"[{source_for(value[0], depth)}] * {len(value)}"
    raise ValueError(f"there is no way to make up a {type(value).__name__}")


def _of_tensor(tensor: Any, needs_gradient: bool) -> str:
    shape = str(tuple(tensor.shape))
    if tensor.is_floating_point():
        # Labels and probabilities must stay within their range.
        is_share = tensor.numel() and tensor.min() >= 0 and tensor.max() <= 1
        parts, usual = [f"torch.{'rand' if is_share else 'randn'}({shape}"], "torch.float32"
    else:
        low, high = (int(tensor.min()), int(tensor.max())) if tensor.numel() else (0, 0)
        parts, usual = [f"torch.randint({low}, {high + 1}, {shape}"], "torch.int64"
    if str(tensor.dtype) != usual:
        parts.append(f"dtype={tensor.dtype}")
    if tensor.device.type != "cpu":
        parts.append(f"device='{tensor.device.type}'")
    if needs_gradient:
        parts.append("requires_grad=True")
    return ", ".join(parts) + ")"
