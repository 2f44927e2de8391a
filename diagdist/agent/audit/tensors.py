"""Fingerprints of tensors. Each stays on its tensor's device until `fetch` is called."""

from __future__ import annotations

import sys
import zlib
from typing import Any, Iterator, Sequence

from .. import calls

torch: Any = sys.modules["torch"]

_MAX_DEPTH, _MAX_ITEMS = 4, 64  # of the containers in a module's input or output
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def within(value: Any, depth: int = 0) -> Iterator[Any]:
    """The tensors in a batch, which may be a tuple, a mapping or a dataclass."""
    if isinstance(value, torch.Tensor):
        yield value
        return
    if depth == _MAX_DEPTH:
        return
    if isinstance(value, (list, tuple)):
        items = value
    elif hasattr(type(value), "keys") and hasattr(type(value), "values"):
        items = list(value.values())
    elif hasattr(type(value), "__dataclass_fields__"):
        items = [getattr(value, name, None) for name in type(value).__dataclass_fields__]
    else:
        return
    for item in items[:_MAX_ITEMS]:
        yield from within(item, depth + 1)


def local(tensor: Any) -> Any:
    """This rank's part of it, or None for one that cannot be read as an array."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) and type(tensor).__name__ != "FlatParameter":
        return None
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        return None
    if not tensor.numel() or not tensor.untyped_storage().size():  # FSDP frees the storage
        return None
    return tensor.detach()


def fingerprint(tensor: Any, elements: int) -> Any:
    """The sum of the bits of about so many of its elements, or None."""
    values = local(tensor)
    if values is None or values.is_complex():
        return None
    # An odd stride does not keep to one column.
    sample = values.reshape(-1)[:: values.numel() // elements | 1].clone()
    return sample.view(_INTEGERS[sample.element_size()]).sum()


def total(tensor: Any) -> Any:
    """Its sum, which is finite only if all of its elements are. None if it can hold no NaN."""
    values = local(tensor)
    if values is None or not values.is_floating_point() or values.element_size() == 1:
        return None
    return values.sum(dtype=torch.float32) if values.dtype == torch.float16 else values.sum()


def fetch(scalars: Sequence[Any]) -> list[Any]:
    """Their values, with one copy for each device and type. None stays None."""
    values: list[Any] = [None] * len(scalars)
    places: dict[object, list[int]] = {}
    for place, scalar in enumerate(scalars):
        if scalar is not None:
            places.setdefault((scalar.device, scalar.dtype), []).append(place)
    for alike in places.values():
        for place, value in zip(alike, torch.stack([scalars[place] for place in alike]).tolist()):
            values[place] = value
    return values


def checksum(value: object) -> int:
    return zlib.crc32(repr(value).encode())


def ranks_of(group: Any) -> tuple[int, ...]:
    return tuple(sorted(calls.table("pg_group_ranks").get(group) or range(group.size())))


def replica_ranks(tensor: Any) -> tuple[int, ...]:
    """The ranks that hold the same part of a DTensor as this one."""
    mesh = tensor.device_mesh
    own = mesh.get_coordinate()
    if own is None:
        return ()
    index = tuple(slice(None) if each.is_replicate() else at for each, at in zip(tensor.placements, own))
    return tuple(sorted(mesh.mesh[index].flatten().tolist()))
