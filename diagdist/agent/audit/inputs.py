"""Fingerprints of what the model is given, and the order in which a loader goes through its data."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from types import FrameType
from typing import Any

from . import tensors
from .journal import Journal, Site, is_own, own_site
from .replicas import is_ddp, is_first_fsdp
from .tensors import torch

MAX_INPUTS = 64  # of each kind, for each group of ranks
_MAX_PASSES = 64
_ELEMENTS = 4096  # of each tensor


@dataclass
class _Pass:
    """One of a loader over its data."""

    site: Site  # where the loader was made
    is_in_shares: bool  # its sampler gives each rank its own
    order: str = ""  # the seed and the epoch, if set_epoch() is what reshuffles it
    data: str = ""  # the same for passes over the same data
    length: int = 0
    batches: int = 0
    steps: int = 0
    is_written: bool = False


class Inputs:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._sites: weakref.WeakKeyDictionary[Any, Site] = weakref.WeakKeyDictionary()  # by loader
        self._sites_by_data: dict[int, Site] = {}  # by the dataset's id
        self._passes: dict[int, _Pass] = {}  # by the id of the sampler
        self._drawn: _Pass | None = None  # the one that gave the last batch
        self._trained: tuple[_Pass, int] | None = None  # the one that this step trains on, and the model's id
        self._pending: list[tuple[dict[str, Any], list[Any]]] = []
        self._counts: dict[object, int] = {}

    @property
    def site(self) -> Site:
        """The loader's line, or else the one that is running."""
        return self._drawn.site if self._drawn else own_site()

    @property
    def is_in_shares(self) -> bool:
        return self._drawn is not None and self._drawn.is_in_shares

    def on_loader(self, loader: Any, caller: FrameType) -> None:
        """A framework makes a loader anew, with its own sampler. That one has the line of the job's."""
        known = None if is_own(caller.f_code.co_filename) else self._sites_by_data.get(id(loader.dataset))
        self._sites[loader] = self._sites_by_data[id(loader.dataset)] = known or own_site()

    def on_pass(self, loader: Any, _: object) -> None:
        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        distributed = torch.utils.data.DistributedSampler
        new = _Pass(self._sites.get(loader) or own_site(), isinstance(sampler, distributed))
        if getattr(type(sampler), "__iter__", None) is distributed.__iter__ and sampler.shuffle:
            new.order, new.length = f"{sampler.seed} {sampler.epoch}", len(loader)
            new.data = f"{id(sampler.dataset)} {len(sampler)}"
        self._passes.pop(id(loader._index_sampler), None)
        self._passes = dict(list(self._passes.items())[-_MAX_PASSES:])
        self._passes[id(loader._index_sampler)] = new

    def on_batch(self, iterator: Any, _: object) -> None:
        self._drawn = self._passes.get(id(iterator._index_sampler))
        if self._drawn:
            self._drawn.batches += 1

    def on_model(self, module: Any, given: list[Any]) -> None:
        """At a forward pass that may be trained on."""
        if self._drawn:
            self._trained = self._drawn, id(module)
        self._note("data", self._data_parallel_ranks(module), given)

    def on_replica(self, tensor: Any) -> None:
        """A plain tensor has become a DTensor, which claims that some ranks have the same one."""
        self._note("tensor", tensors.replica_ranks(tensor), [tensor])

    def after_step(self) -> None:
        self.flush()
        if self._trained is None:
            return
        (current, model), self._trained = self._trained, None
        current.steps += 1
        # A script may take one batch to look at, or to warm up.
        is_epoch = current.steps > 1 or current.batches >= current.length
        if current.order and is_epoch and not current.is_written and self._count("passes") <= _MAX_PASSES:
            current.is_written = True
            data, step = tensors.checksum((current.data, model)), self._journal.step + 1 - current.steps
            self._journal.write(
                "passes", {"data": data, "order": current.order, "step": step, "site": current.site}
            )

    def flush(self) -> None:
        pending, self._pending = self._pending, []
        for facts, fingerprints in pending:
            self._journal.write(
                "inputs", {**facts, "fingerprint": tensors.checksum(tensors.fetch(fingerprints))}
            )

    def _data_parallel_ranks(self, module: Any) -> tuple[int, ...]:
        if is_ddp(module):
            return tensors.ranks_of(module.process_group)
        # Under FSDP, made-up data is often the same on purpose, as in torch's own examples.
        for each in module.modules() if self._drawn else ():
            if is_first_fsdp(each):
                return tensors.ranks_of(each.process_group)
            if hasattr(each, "_get_fsdp_state") and (group := each._get_fsdp_state()._fsdp_param_group):
                return tuple(sorted(group.mesh_info.mesh.mesh.flatten().tolist()))
        return ()

    def _note(self, parallelism: str, ranks: tuple[int, ...], given: list[Any]) -> None:
        if len(ranks) < 2:
            return
        number = self._count((parallelism, ranks))
        if number > MAX_INPUTS:
            return
        fingerprints = [tensors.fingerprint(each, _ELEMENTS) for each in given]
        if any(each is not None for each in fingerprints):
            facts = {"parallelism": parallelism, "group": tensors.checksum(ranks), "number": number}
            self._pending.append(({**facts, "step": self._journal.step, "site": self.site}, fingerprints))

    def _count(self, key: object) -> int:
        self._counts[key] = self._counts.get(key, 0) + 1
        return self._counts[key]
