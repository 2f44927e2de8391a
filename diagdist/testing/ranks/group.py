"""Find out whether a test has left the process group fit for the next one."""

import contextlib
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

from diagdist.agent.calls import table


class Guard:
    def __init__(self, calls: Any) -> None:
        """`calls` is the part of the agent that counts this rank's sends and receives."""
        import torch.distributed as dist

        self._dist, self._calls = dist, calls
        self._world = weakref.ref(dist.group.WORLD)  # a group that outlives Python can make torch abort

    def describe(self) -> dict[str, Any]:
        if not self._dist.is_initialized() or self._dist.group.WORLD is not self._world():
            return {"is_same": False}
        messages, by_group = Counter[str](), Counter[int]()
        for (group_id, kind, _), sent in self._calls.messages.items():
            messages[kind] += sent.count
            by_group[group_id] += sent.count
        calls = {}
        for group, name in table("pg_names").items():
            with contextlib.suppress(Exception):  # not every backend counts
                number = group._get_sequence_number_for_group()
                # Some backends count sends and receives too, which differ from rank to rank.
                calls[name] = [number, number - by_group[id(group)]]
        world = getattr(self._dist.distributed_c10d, "_world", None)
        return {
            "is_same": True,
            "calls": calls,
            "messages": messages,
            "groups": getattr(world, "group_count", 0),
        }

    def fault(self, ranks: Sequence[dict[str, Any]]) -> str:
        """From what every rank has described. Empty if there is none."""
        if changed := [number for number, rank in enumerate(ranks) if not rank["is_same"]]:
            return f"the test destroyed or replaced the default process group on rank {changed[0]}"
        if len({rank["groups"] for rank in ranks}) > 1:
            return "the test did not call new_group() equally often on every rank"
        for name in ranks[0]["calls"].keys() | {name for rank in ranks for name in rank["calls"]}:
            counts = {
                number: rank["calls"][name] for number, rank in enumerate(ranks) if name in rank["calls"]
            }
            if all(len({count[way] for count in counts.values()}) > 1 for way in (0, 1)):
                ahead = max(counts, key=lambda number: counts[number][1])
                return (
                    f"the test left a collective unfinished: rank {ahead} has issued more than another rank"
                )
        sent, received = (sum(rank["messages"].get(kind, 0) for rank in ranks) for kind in ("send", "recv"))
        return "the test left a send or a receive without its other half" if sent != received else ""

    def flush(self) -> None:
        """Calls that every rank has issued, and none has waited for, end or fail here."""
        self._dist.barrier()
