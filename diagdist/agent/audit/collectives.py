"""What the flight recorder does not keep of a collective: its loop's key, and an all_to_all's splits."""

from __future__ import annotations

import itertools
import os
import re
from types import FrameType
from typing import Any

from .. import calls, taps
from . import tensors
from .journal import Journal, outer_frames, own_sites

MAX_CALLS = 2000
_FRAMES, _FRAMES_WITH_KEYS = 4, 12  # a framework has many between its `log` and the call
_NAMES = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "_allgather_base": "all_gather",
    "all_gather_single": "all_gather",
    "all_to_all_single": "all_to_all",
    "alltoall": "all_to_all",
    "alltoall_base": "all_to_all",
    "broadcast": "broadcast",
    "reduce": "reduce",
    "gather": "gather",
}
_KEY_VARIABLE = re.compile(r"[kmn]|(\w+_)?(key|name)|metric|stat|tag|field|task|label")
_NOT_THE_JOBS = re.compile(r"[\\/](torch|diagdist[\\/]agent)[\\/]")
_SHARDING = re.compile(r"torch[\\/]distributed[\\/](fsdp|tensor|optim|algorithms|_composable)")


class Collectives:
    def __init__(self, journal: Journal) -> None:
        self._journal, self._count = journal, 0

    def tap(self) -> None:
        for method, name in _NAMES.items():
            taps.on_method(calls.group_class(), method, self._listener(name))

    def _listener(self, name: str) -> taps.Listener:
        return self._journal.guarded(lambda group, caller: self._note(name, group, caller))

    def _note(self, name: str, group: Any, caller: FrameType) -> None:
        if self._count == MAX_CALLS:
            self._journal.note(f"collectives after the first {MAX_CALLS}")
            return
        frames = list(outer_frames(caller))
        is_c10d = os.path.basename(caller.f_code.co_filename) == "distributed_c10d.py"
        if not is_c10d or group.size() < 2 or any(_SHARDING.search(f.f_code.co_filename) for f in frames[:4]):
            return
        self._count += 1
        ranks = tensors.ranks_of(group)
        call = {
            "name": name,
            "group": tensors.checksum((calls.table("pg_names").get(group), ranks)),
            "step": self._journal.step,
            "sites": own_sites(caller)[:_FRAMES],
            "keys": _keys_in(frames, caller.f_locals.get("tensor")),
        }
        if name == "all_to_all":
            call["splits"] = {"place": group.rank(), **_splits(caller.f_locals, group.size())}
        self._journal.write("calls", call)


def _keys_in(frames: list[FrameType], tensor: object) -> dict[str, str]:
    """One line in a loop may reduce many things, and the loop's variable says which. So may the tensor's name."""
    keys: dict[str, str] = {}
    outside = (each for each in frames if not _NOT_THE_JOBS.search(each.f_code.co_filename))
    for frame in itertools.islice(outside, _FRAMES_WITH_KEYS):
        variables = list(frame.f_locals.items())
        for name, value in variables:
            if type(value) is str and len(value) < 60 and _KEY_VARIABLE.fullmatch(name):
                keys.setdefault(name, value)
        names = [name for name, value in variables if value is tensor is not None]
        if len(names) == 1:  # the outermost, since a helper has one name for all
            keys["the tensor"] = names[0]
    return keys


def _splits(values: Any, size: int) -> dict[str, object]:
    """How many elements an all_to_all sends to each rank, and expects of each."""
    if "input_tensor_list" in values:
        sent, received = values["input_tensor_list"], values["output_tensor_list"]
        return {
            "sends": [each.numel() for each in sent],
            "expects": [each.numel() for each in received],
            "row": sent[0].shape[1:].numel(),
        }
    sent = values["input"]
    facts = {
        "sends": _elements(sent, values["input_split_sizes"], size),
        "expects": _elements(values["output"], values["output_split_sizes"], size),
        "row": sent.shape[1:].numel(),
    }
    if sent.device.type == "cpu" and not sent.is_floating_point() and sent.numel() == size:
        facts["counts"] = [int(count) for count in sent.flatten().tolist()]
    return facts


def _elements(tensor: Any, rows: Any, size: int) -> list[int]:
    if not rows:
        return [tensor.numel() // size] * size
    return [int(count) * tensor.shape[1:].numel() for count in rows]
