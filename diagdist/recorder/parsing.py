"""Reduce one dump of the flight recorder to the few facts that are needed, as flat JSON data.

A dump may come from a stranger. Even without classes, a pickle can exhaust memory or crash Python, so
this file is also a script, for a child process that the reader can afford to lose.
"""

import contextlib
import faulthandler
import gc
import io
import json
import pickle
import sys
from collections.abc import Callable
from typing import Any, NoReturn

MAX_BYTES = 256 * 2**20
MAX_DEPTH = 20
MAX_MEMORY = 4 * 2**30
_MAX_FRAMES, _MAX_TENSORS = 100, 16
_TIMES_KEPT = 200
_SUCCESSORS = 8
_CALL_FIELDS = (
    *("profiling_name", "process_group", "input_sizes", "output_sizes", "input_dtypes", "output_dtypes"),
    *("thread_name", "frames"),
)


class Unreadable(Exception):
    """Its message says what is wrong with the file."""


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise Unreadable(f"is a pickle that asks for the class {module[:60]}.{name[:60]}, which no dump does")


def reduce(data: bytes) -> dict[str, Any]:
    """Raises Unreadable."""
    dump = _load(data)
    if not isinstance(dump, dict) or not {"entries", "pg_config", "pg_status"} & dump.keys():
        raise Unreadable("is not a dump of torch's flight recorder")
    entries = dump.get("entries")
    # To look into each of thousands of entries would take longer than all else. Their fields are checked as they are read.
    _check_nesting({**dump, "entries": [*entries[:1], *entries[-1:]]} if isinstance(entries, list) else dump)
    try:
        return _facts(dump)
    except KeyError as error:
        raise Unreadable(
            f"has an entry without {error}, so it is not in a format that diagdist knows"
        ) from None
    except (TypeError, ValueError, AttributeError, IndexError, OverflowError, RecursionError):
        raise Unreadable(
            "has a field of the wrong type, so it is not in a format that diagdist knows"
        ) from None


def _load(data: bytes) -> object:
    if len(data) > MAX_BYTES:
        raise Unreadable(f"is larger than the limit of {MAX_BYTES // 2**20} MB")
    try:
        if data.startswith(b"\x80"):  # without a buffer to peek into, it would read opcode by opcode
            return _PlainUnpickler(io.BufferedReader(io.BytesIO(data), 2**20)).load()
        return json.loads(data)
    except Unreadable:
        raise
    except RecursionError:
        raise Unreadable(f"is nested deeper than the limit of {MAX_DEPTH} levels") from None
    except MemoryError:
        raise Unreadable(f"needs more than the limit of {MAX_MEMORY // 2**30} GB of memory") from None
    except Exception:  # pickle documents no complete list
        raise Unreadable("is cut short or damaged") from None


def _check_nesting(dump: object) -> None:
    level = [dump]
    for _ in range(MAX_DEPTH):
        distinct = dict(zip(map(id, level), level, strict=True))  # a pickle can use one object many times
        level = gc.get_referents(*distinct.values())
        if not level:
            return
    raise Unreadable(f"is nested deeper than the limit of {MAX_DEPTH} levels")


def _facts(dump: dict[str, Any]) -> dict[str, Any]:
    """The entries become columns. Of their times only those of the first, the last few and the open ones are kept."""
    groups = {
        _text(name): [_text(group.get("desc", "")), _ranks(group.get("ranks"))]
        for name, group in (dump.get("pg_config") or {}).items()
        if name != ""
    }
    entries = dump.get("entries") or []
    calls: dict[Any, int] = {}
    stacks: dict[Any, int] = {}
    numbers = _call_numbers(entries, lambda entry: calls.setdefault(_call(entry, groups, stacks), len(calls)))
    counter = (
        "seq_id"
        if entries and "collective_seq_id" not in entries[0] and "seq_id" in entries[0]
        else "collective_seq_id"
    )
    incomplete = [place for place, entry in enumerate(entries) if entry.get("state") != "completed"]
    unretired = [place for place in incomplete if not entries[place].get("retired")]
    timed = sorted({*unretired, *range(len(entries))[:1], *range(len(entries))[-_TIMES_KEPT:]})
    return {
        "groups": groups,
        "stacks": list(stacks),
        "calls": list(calls),
        "numbers": numbers,
        "sequences": [int(entry[counter]) for entry in entries],
        "incomplete": incomplete,
        "unretired": unretired,
        "times": [(place, int(entries[place].get("time_created_ns") or 0) / 1e9) for place in timed],
        "first_record": int(entries[0].get("record_id", 0)) if entries else None,
        "timeout": int(entries[-1].get("timeout_ms") or 0) / 1000 if entries else 0,
    }


def _call_numbers(entries: list[dict[str, Any]], number_of: Callable[[dict[str, Any]], int]) -> list[int]:
    """A job repeats its steps, so each entry is first compared with those that have followed the last call before."""
    successors: dict[int, list[tuple[object, int]]] = {}
    numbers, number = [], -1
    for entry in entries:
        fields, known = tuple(map(entry.get, _CALL_FIELDS)), successors.setdefault(number, [])
        for earlier, number in known:  # noqa: B007
            if earlier == fields:
                break
        else:
            number = number_of(entry)
            known[:] = [(fields, number), *known[:_SUCCESSORS]]
        numbers.append(number)
    return numbers


def _call(entry: dict[str, Any], groups: dict[str, Any], stacks: dict[Any, int]) -> tuple[Any, ...]:
    """Its group and its stack are added to those that are known."""
    frames = (entry.get("frames") or ())[:_MAX_FRAMES]
    stack = tuple((_text(frame["filename"]), int(frame["line"]), _text(frame["name"])) for frame in frames)
    name, description = entry["process_group"]
    groups.setdefault(_text(name), [_text(description), None])
    inputs, outputs = (
        tuple(tuple(map(int, shape[:20])) for shape in (entry.get(key) or ())[:_MAX_TENSORS])
        for key in ("input_sizes", "output_sizes")
    )
    dtype = (entry.get("input_dtypes") or entry.get("output_dtypes") or [""])[0]
    texts = _text(entry["profiling_name"]), _text(name), _text(dtype), _text(entry.get("thread_name", ""))
    return *texts, inputs, outputs, stacks.setdefault(stack, len(stacks))


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value[:500]


def _ranks(listed: object) -> str | None:
    """Left as JSON text, since thousands of dumps hold the same long list."""
    text = listed if isinstance(listed, str) else json.dumps(listed or [])
    ranks = json.loads(text) if text.count("[") == 1 else None
    if not isinstance(ranks, list) or not all(type(rank) is int and 0 <= rank < 2**20 for rank in ranks):
        raise TypeError
    return text if ranks else None


def main() -> None:
    """Read a list of paths from stdin, and write a line of JSON for each: its facts, or what is wrong with it."""
    if sys.platform == "linux":
        import resource

        with contextlib.suppress(ValueError):  # the limit is lower already
            resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY, MAX_MEMORY))
    gc.disable()  # it would walk each dump's objects again and again while they are being made
    for path in json.load(sys.stdin):
        try:
            with open(path, "rb") as file:
                data = file.read(MAX_BYTES + 1)
            faulthandler.dump_traceback_later(10 + len(data) / 2**20, exit=True)
            answer: object = reduce(data)
        except OSError as error:
            answer = f"cannot be read: {error.strerror}"
        except Unreadable as problem:
            answer = str(problem)
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
