"""Use the flight recorder's dumps together with a job's logs, or say where they are."""

import re
from collections.abc import Sequence
from dataclasses import replace

from diagdist.blame.failures import is_victim
from diagdist.logs.events import Event
from diagdist.logs.launches import Launch
from diagdist.model.report import Fix, RankState, Result
from diagdist.recorder.dumps import Dumps
from diagdist.report.wording import abbreviate, name_ranks

_SEQUENCE = re.compile(r"SeqNum=([0-9]{1,15})")
_NCCL = re.compile(r"NCCL|\[TC\]")
_DEFAULT_PLACE = (
    "~/.cache/torch/comm_lib_trace_rank_N on each node (/tmp/nccl_trace_rank_N up to torch 2.8), "
    "unless TORCH_FR_DUMP_TEMP_FILE names another prefix"
)


def of_same_job(dumps: Dumps, events: Sequence[Event]) -> Dumps:
    """No dumps at all, if the collective that timed out in the log is unfinished in none of them."""
    timed_out = [
        found for event in events if (found := _SEQUENCE.search(event.text)) and event.rank in dumps.histories
    ]
    open_calls = [entry for history in dumps.histories.values() for entry in history.unfinished]
    # The watchdog numbers sends and receives in another way.
    if not timed_out or any(entry.call.is_p2p for entry in open_calls):
        return dumps
    if {int(found[1]) for found in timed_out} & {entry.sequence for entry in open_calls}:
        return dumps
    stale = f"left out the dumps as another job's: the log's collective {timed_out[0][1]} is not unfinished in them"
    return Dumps(unreadable=dumps.unreadable, stale=stale)


def joined(from_logs: Sequence[RankState], dumps: Dumps) -> list[RankState]:
    """The states from both. A rank that the launcher stopped has not failed, if its dump shows what it did."""
    if not any(history.unfinished for history in dumps.histories.values()):
        return list(from_logs)
    in_dumps = {state.rank: state for state in dumps.states}
    kept = []
    for state in from_logs:
        own = in_dumps.get(state.rank)
        has_only_passed_it_on = own is not None and own.kind != "waiting" and is_victim(state)
        is_stopped = state.cause == "noise-child-failed-wrapper" or (own and state.cause == "job-stopped")
        if not (has_only_passed_it_on or is_stopped):
            kept.append(state)
    return [*kept, *in_dumps.values()]


def with_pointer(root: Result, launches: Sequence[Launch], events: Sequence[Event]) -> Result:
    """After a timeout in NCCL, the dumps are the best next step."""
    is_timeout = root.cause == "collective-timeout" or root.id == "log.hang"
    if not is_timeout or not any(_NCCL.search(event.text) for event in events):
        return root
    written = sorted({path for launch in launches for path in launch.launcher.dumps})
    place = abbreviate(written, 2) if written else _DEFAULT_PLACE
    text = (
        f"torch 2.6 and later dump each rank's last collectives at a timeout, to {place}. "
        "Gather those files, and give their folder to `diagdist explain`."
    )
    pointer = Fix(text, id="explain-dumps")
    has_lead = root.id == "log.hang" or not root.fixes[0].id.startswith(f"{root.cause}.")
    return replace(root, fixes=(*root.fixes, pointer) if has_lead else (pointer, *root.fixes))


def statements(dumps: Dumps) -> list[Result]:
    """What was read, and what was not."""
    found = []
    if dumps.missing:
        summary = (
            f"there is no usable dump from {name_ranks(dumps.missing)}, so nothing is known of what was called "
            "there. A rank that has died writes none, and with nccl2 only a rank that times out does"
        )
        found.append(Result(id="dumps.missing", status="skip", summary=summary))
    if dumps.unreadable:
        found.append(Result(id="dumps.unreadable", status="skip", summary=abbreviate(dumps.unreadable, 3)))
    if dumps.stale:
        found.append(Result(id="dumps.stale", status="skip", summary=dumps.stale))
    if dumps.histories:
        has_open_calls = any(history.unfinished for history in dumps.histories.values())
        summary = dumps.summary if has_open_calls else f"{dumps.summary}. No call in it is unfinished"
        found.append(Result(id="dumps.read", status="pass", summary=summary))
    return found
