"""Fingerprints of the parameters that should be equal on several ranks, before and after a step."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from typing import Any, Iterator

from .. import calls
from . import tensors
from .journal import Journal, Site, own_site
from .tensors import torch

_ELEMENTS = 1024  # of each parameter
_MAX_RATES = 8


@dataclass
class Model:
    """A DDP, or a module that the job calls from outside any other."""

    site: Site
    reduced: set[int] | None = None  # the ids of the parameters whose gradients DDP reduces
    forwards: int = 0  # since its last step
    has_synced: bool = True  # the last of those was outside no_sync()
    is_fed_in_shares: bool = False  # by a DistributedSampler


@dataclass
class _Set:
    """Parameters of one model that are held by the same ranks."""

    names: list[str] = field(default_factory=list)
    parameters: list[Any] = field(default_factory=list)


class Replicas:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._models: dict[int, tuple[weakref.ref[Any], Model]] = {}  # by id, since a module may have no hash
        self._optimizers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._described: set[int] = set()
        self._before: dict[int, Any] = {}  # by the parameter's id

    def model_of(self, module: Any) -> Model:
        known = self._models.get(id(module))
        if known is None or known[0]() is not module:
            self._models = {key: each for key, each in self._models.items() if each[0]() is not None}
            known = self._models[id(module)] = weakref.ref(module), Model(own_site())
        return known[1]

    def modules(self) -> list[Any]:
        """Each DDP comes before any module that the job calls around it."""
        alive = [module for reference, _ in self._models.values() if (module := reference()) is not None]
        return sorted(alive, key=lambda module: not is_ddp(module))

    def on_wrap(self, ddp: Any, _: object) -> None:
        self.model_of(ddp).reduced = {id(each) for each in ddp.module.parameters() if each.requires_grad}

    def before_step(self, optimizer: Any) -> None:
        self._before = {id(each): tensors.fingerprint(each, _ELEMENTS) for each in parameters_of(optimizer)}

    def after_step(self, optimizer: Any, step: int) -> None:
        """The gradients are read only now, since a closure computes them inside the step."""
        if optimizer not in self._optimizers:
            self._optimizers[optimizer] = max(self._optimizers.values(), default=0) + 1
        seen: set[int] = set()
        for module in self.modules():
            if self._before.keys().isdisjoint(map(id, module.parameters())):
                continue
            sets: dict[tuple[str, tuple[int, ...]], _Set] = {}
            for name, parameter, kind, ranks in self._replicated(module):
                is_concerned = id(parameter) in self._before or not parameter.requires_grad
                if is_concerned and id(parameter) not in seen and len(ranks) > 1:
                    found = sets.setdefault((kind, ranks), _Set())
                    found.names.append(name)
                    found.parameters.append(parameter)
            seen.update(map(id, module.parameters()))
            model = self.model_of(module)
            for (kind, ranks), found in sets.items():
                key = self._describe(model, found, kind, ranks, self._optimizers[optimizer])
                self._write_sample(key, step, model, found.parameters, optimizer)
            model.forwards = 0
        if not seen:
            self._journal.note(
                "the parameters of an optimizer that trains no module directly, as in DeepSpeed"
            )

    def _replicated(self, module: Any) -> Iterator[tuple[str, Any, str, tuple[int, ...]]]:
        """Each parameter's name, the parameter, what says that it is replicated, and on which ranks."""
        if is_ddp(module):
            yield from self._of_ddp(module)
            return
        wrappers = [(name, each) for name, each in module.named_modules() if is_first_fsdp(each)]
        for name, each in wrappers:
            if vars(each).get("_inter_node_pg") is not None and each._flat_param is not None:
                ranks = tensors.ranks_of(each._inter_node_pg)
                yield f"the shard of {name or 'the root'}", each._flat_param, "sharding", ranks
        world = calls.default_group()
        for name, parameter in module.named_parameters() if world and not wrappers else ():
            if hasattr(parameter, "placements"):
                yield name, parameter, "sharding", tensors.replica_ranks(parameter)
            else:
                yield name, parameter, "nothing", tensors.ranks_of(world)

    def _of_ddp(self, ddp: Any) -> Iterator[tuple[str, Any, str, tuple[int, ...]]]:
        if any("localSGD" in getattr(hook, "__name__", "") for hook, _ in getattr(ddp, "_comm_hooks", ())):
            self._journal.note("replicas under local SGD, which differ by design")
            return
        if ddp._join_config.enable:
            self._journal.note("replicas under join(), in which the ranks take different numbers of steps")
            return
        ranks = tensors.ranks_of(ddp.process_group)
        for name, parameter in ddp.module.named_parameters():
            if name not in ddp.parameters_to_ignore:
                yield name, parameter, "ddp", ranks

    def _describe(self, model: Model, found: _Set, kind: str, ranks: tuple[int, ...], optimizer: int) -> int:
        """Returns the key by which all ranks know this set."""
        shapes = [tuple(each.shape) for each in found.parameters]
        key = tensors.checksum((ranks, found.names, shapes, optimizer))
        if key not in self._described:
            self._described.add(key)
            facts = {"key": key, "declared_by": kind, "names": found.names, "site": model.site}
            self._journal.write("replicas", {**facts, "is_fed_in_shares": model.is_fed_in_shares})
        return key

    def _write_sample(self, key: int, step: int, model: Model, parameters: list[Any], optimizer: Any) -> None:
        after = [tensors.fingerprint(each, _ELEMENTS) for each in parameters]
        before = [self._before.get(id(each), now) for each, now in zip(parameters, after)]
        gradients = [tensors.fingerprint(each.grad, _ELEMENTS) for each in parameters]
        rates = [float(group["lr"]) for group in optimizer.param_groups if group.get("lr") is not None]
        unreduced = []
        for place, each in enumerate(parameters):
            if model.reduced is not None and each.requires_grad and id(each) not in model.reduced:
                unreduced.append(place)
        sample = {
            "key": key,
            "step": step,
            "before": _encoded(tensors.fetch(before)),
            "after": _encoded(tensors.fetch(after)),
            "gradients": tensors.checksum(tensors.fetch(gradients)),
            "rates": ", ".join(dict.fromkeys(f"{rate:.9g}" for rate in rates[:_MAX_RATES])),
            "unreduced": unreduced,
            "forwards": model.forwards,
            "has_synced": model.has_synced,
            "site": own_site(),
        }
        self._journal.write("samples", sample)


def parameters_of(optimizer: Any) -> list[Any]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def is_ddp(module: Any) -> bool:
    return isinstance(module, torch.nn.parallel.DistributedDataParallel)


def is_first_fsdp(module: Any) -> bool:
    return any(each.__name__ == "FullyShardedDataParallel" for each in type(module).__mro__)


def _encoded(values: list[int | None]) -> str:
    """A checksum of them all, and then a byte for each."""
    each = bytes(tensors.checksum(value) & 255 for value in values)
    return f"{tensors.checksum(values):08x}{each.hex()}"
