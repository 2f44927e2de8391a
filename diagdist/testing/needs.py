"""What a test asks for, and whether this machine has it. Decided before any rank or fixture."""

import importlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import pytest

from diagdist.report.wording import counted
from diagdist.testing import markers

MAX_RANKS = 128
_IF_YOURS = ". If the marker is your project's own, register it under `markers` in pytest's settings"
_BACKENDS = ("gloo", "nccl", "ucc", "xccl")
# These start ranks of their own, and in one of ours would run nothing.
_TORCHS_HARNESSES = ("MultiProcessTestCase", "MultiThreadedTestCase", "MultiProcContin")


@dataclass(frozen=True)
class Group:
    world_size: int = 2
    backend: str = "gloo"
    timeout: float = 60
    reuse: bool = False
    nodes: int | None = None
    dies: Sequence[int] = ()


def _original(item: pytest.Item) -> pytest.Item:
    original: pytest.Item = getattr(item, "stands_in_for", item)
    return original


def _meant_for_us(values: Mapping[str, object]) -> dict[str, Any]:
    """A parameter or attribute belongs to the project, unless its value is a world size or a backend of torch's."""
    size, backend = values.get("world_size"), values.get("backend")
    found: dict[str, Any] = {"world_size": size} if type(size) is int and size > 0 else {}
    if isinstance(backend, str) and backend.lower() in (*_BACKENDS, "mpi"):
        found["backend"] = backend
    return found


def timeout_of(item: pytest.Item, outer: float | None) -> float:
    """`outer` is pytest-timeout's limit. Its marker takes the place of our default, and the shorter limit holds."""
    item = _original(item)
    is_own = "timeout" in markers.arguments(markers.of(item, "distributed"))
    if outer and item.get_closest_marker("timeout") and not is_own:
        return outer
    return min(group_of(item).timeout, outer or math.inf)


def group_of(item: pytest.Item) -> Group:
    item = _original(item)
    owner, marks = getattr(item, "instance", None), markers.of(item, "distributed")
    attributes = {name: getattr(owner, name, None) for name in ("world_size", "backend")}
    parameters = getattr(getattr(item, "callspec", None), "params", {})
    chosen = (
        {"reuse": item.config.getini("diagdist_reuse")} | markers.arguments(marks) | _meant_for_us(attributes)
    )
    chosen |= markers.arguments(mark for mark in marks if any(mark is own for own in item.own_markers))
    for name in ("world_size", "backend"):
        if isinstance(chosen.get(name), list | tuple | range):  # our marker has made this parameter
            chosen[name] = parameters.get(name)
    chosen |= _meant_for_us(parameters)
    if unknown := chosen.keys() - set(markers.PARAMETERS):
        _refuse(
            f"@pytest.mark.distributed takes {', '.join(markers.PARAMETERS)}, not {min(unknown)}{_IF_YOURS}"
        )
    for base in type(owner).__mro__:
        if base.__name__.startswith(_TORCHS_HARNESSES) and base.__module__.startswith("torch."):
            _refuse(
                f"torch's {base.__name__} starts its own ranks. Take away either it, or @pytest.mark.distributed"
            )
    return _checked(Group(**chosen))


def _checked(group: Group) -> Group:
    size, nodes, dies = group.world_size, group.nodes, group.dies
    if not isinstance(group.reuse, bool):
        _refuse(f"reuse is {group.reuse!r}, not True or False")
    if type(size) is not int or not 1 <= size <= MAX_RANKS:
        _refuse(f"world_size is {size!r}, not a whole number from 1 to {MAX_RANKS}{_IF_YOURS}")
    if not isinstance(group.timeout, int | float) or not group.timeout > 0:
        _refuse(f"timeout is {group.timeout!r}, not a number of seconds")
    if str(group.backend).lower() not in _BACKENDS:
        _refuse(f"backend is {group.backend!r}, not gloo, nccl, ucc or xccl")
    if nodes is not None and (type(nodes) is not int or nodes < 1 or size % nodes):
        _refuse(f"nodes is {nodes!r}, not a whole number that divides the world_size of {size}")
    if not isinstance(dies, list | tuple | range) or any(
        type(rank) is not int or rank not in range(size) for rank in dies
    ):
        _refuse(f"dies is {dies!r}, not a list of ranks from 0 to {size - 1}")
    if len(set(dies)) == size:
        _refuse("dies has every rank, which leaves none to pass the test")
    return replace(
        group, backend=str(group.backend).lower(), reuse=group.reuse and not dies, dies=tuple(dies)
    )


def _refuse(problem: str) -> NoReturn:
    pytest.fail(problem, pytrace=False)


def unmet(item: pytest.Item) -> str | None:
    group = group_of(item) if markers.of(item, "distributed") else None
    gpus = [
        next(iter((*mark.args, *mark.kwargs.values())), group.world_size if group else 1)
        for mark in markers.of(item, "requires_gpus")
    ]
    if any(type(count) is not int or count < 0 for count in gpus):
        pytest.fail("@pytest.mark.requires_gpus takes a whole number", pytrace=False)
    if (group or gpus) and (reason := _torch_lacks(group, max(gpus, default=0))):
        return reason
    for mark in markers.of(item, "requires_check"):
        from diagdist.testing import checks

        for check_id in (*mark.args, *mark.kwargs.values()) or ("",):
            if reason := checks.why_not(str(check_id), item.config):
                return reason
    return None


def _torch_lacks(group: Group | None, gpus: int) -> str | None:
    try:
        torch = importlib.import_module("torch")
    except ImportError as error:
        return f"needs torch: {error}"
    have = torch.cuda.device_count() if gpus or (group and group.backend == "nccl") else 0
    there_are = "there is 1" if have == 1 else f"there are {have}"
    if have < gpus:
        return f"needs {counted(gpus, 'GPU')}, and {there_are}"
    if group and not (
        torch.distributed.is_available()
        and getattr(torch.distributed, f"is_{group.backend}_available", bool)()
    ):
        return f"needs the {group.backend} backend, which this torch lacks"
    if group and group.backend == "nccl" and have < group.world_size:
        return f"nccl needs a GPU for each of {group.world_size} ranks, and {there_are}"
    return None
