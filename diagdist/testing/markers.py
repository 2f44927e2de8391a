"""Tell diagdist's markers from a project's own that have the same names. This works on any pytest."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import pytest

PARAMETERS = ("world_size", "backend", "timeout", "reuse", "nodes", "dies")
DESCRIPTIONS = {
    "distributed": 'distributed(world_size=2, backend="gloo", timeout=60, reuse=False, nodes=1, dies=()): '
    "run the test on every rank",
    "requires_gpus": "requires_gpus(n): skip unless there are n GPUs; by default, one for each rank",
    "requires_check": "requires_check(id): skip unless this check of `diagdist doctor` passes here",
}
IN_A_RANK = "diagdist-rank"  # the plugin that a rank's session has


def register(config: pytest.Config) -> None:
    for description in DESCRIPTIONS.values():
        config.addinivalue_line("markers", description)


def of(item: pytest.Item, name: str) -> list[pytest.Mark]:
    """The item's marks of this name, the outermost first, if they are ours."""
    marks = [mark for node in item.listchain() for mark in node.own_markers if mark.name == name]
    config = item.config
    if not marks or config.getini("diagdist_markers") or config.pluginmanager.has_plugin(IN_A_RANK):
        return marks
    registered = (line for line in config.getini("markers") if line != DESCRIPTIONS[name])
    if any(line.partition(":")[0].partition("(")[0].strip() == name for line in registered):
        return []
    return marks


def has_any(item: pytest.Item) -> bool:
    return any(of(item, name) for name in DESCRIPTIONS)


def arguments(marks: Iterable[pytest.Mark]) -> dict[str, Any]:
    """Of `distributed`. A later mark overrides an earlier one."""
    found: dict[str, Any] = {}
    for mark in marks:
        found |= dict(zip((*PARAMETERS, "a further argument"), mark.args, strict=False)) | dict(mark.kwargs)
    return found
