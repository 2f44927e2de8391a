"""Dumps of the flight recorder, in torch's format, for jobs that are written down as lists of calls."""

import json
import pickle

STARTED = 1_700_000_000
_TORCH = {
    "name": "all_reduce",
    "filename": "/env/site-packages/torch/distributed/distributed_c10d.py",
    "line": 9,
}


def call(name="all_reduce", line=10, group="0", shape=(4,), dtype="Float", done=True, thread="python"):
    return {
        "name": name,
        "line": line,
        "group": group,
        "shape": shape,
        "dtype": dtype,
        "done": done,
        "thread": thread,
    }


def waits(*arguments, **options):
    return call(*arguments, **options, done=False)


def dump(calls, groups, backend="nccl", started=STARTED, first_record=0, depth=1):
    """`groups` has each group's ranks by its name."""
    entries, counts, frames = [], {}, {}
    outer = [
        {"name": f"level{number}", "filename": "/job/loop.py", "line": number} for number in range(depth - 1)
    ]
    for number, each in enumerate(calls):
        is_p2p, group = each["name"].startswith(("send", "recv", "coalesced")), each["group"]
        is_in_batch = number > 0 and calls[number - 1]["name"].endswith("_oop")
        counts[group] = counts.get(group, first_record) + (not is_p2p and not is_in_batch)
        own = frames.setdefault(
            each["line"], {"name": "step", "filename": "/job/train.py", "line": each["line"]}
        )
        entries.append(
            {
                "record_id": first_record + number,
                "pg_id": int(group),
                "process_group": (group, "default_pg" if group == "0" else "undefined"),
                "collective_seq_id": counts[group],
                "p2p_seq_id": 0,
                "op_id": number + 1,
                "is_p2p": is_p2p,
                "profiling_name": f"{backend}:{each['name']}",
                "input_sizes": [list(each["shape"])],
                "input_dtypes": [each["dtype"]],
                "output_sizes": [list(each["shape"])],
                "output_dtypes": [each["dtype"]],
                "state": "completed" if each["done"] and backend != "gloo" else "scheduled",
                "retired": each["done"],
                "timeout_ms": 600_000,
                "time_created_ns": int((started + number / 100) * 1e9),
                "time_discovered_started_ns": None,
                "time_discovered_completed_ns": None,
                "thread_id": "1",
                "thread_name": each["thread"],
                "frames": [_TORCH, own, *outer] if each["thread"] == "python" else [],
            }
        )
    config = {
        name: {"name": name, "desc": "default_pg" if name == "0" else "undefined", "ranks": str(list(ranks))}
        for name, ranks in groups.items()
    }
    blank = {"": {"name": "", "desc": "", "ranks": "[]"}}
    return {
        "version": "2.10",
        "pg_config": blank if backend == "gloo" else config,
        "pg_status": {},
        "entries": entries,
    }


def write(folder, ranks, groups=None, name="trace_{}", as_json=False, **options):
    """Write a file for each rank whose calls are not None."""
    groups = {"0": range(len(ranks)), **(groups or {})}
    for rank, calls in enumerate(ranks):
        if calls is not None:
            content = dump(calls, {n: members for n, members in groups.items() if rank in members}, **options)
            path = folder / name.format(rank)
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(json.dumps(content).encode() if as_json else pickle.dumps(content, protocol=2))
