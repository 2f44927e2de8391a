"""Say in a word what each rank does now, and how it has fared lately."""

import re
import socket

from diagdist.blame import frameworks, sentences
from diagdist.blame.waits import is_in_data_loader, waiting_in
from diagdist.model import stacks
from diagdist.model.overview import Row
from diagdist.observe.hangs import Hangs
from diagdist.observe.stragglers import Stragglers
from diagdist.observe.workers import Worker, Workers

STUCK_SECONDS = 10  # without any work. A shorter rest is only called idle.
_COMPILER = re.compile(
    r"/torch/(_dynamo/(convert_frame|symbolic_convert)|_inductor/(compile_fx|codecache|async_compile)"
    r"|utils/cpp_extension)\.py$|/triton/compiler/"
)


def rows(workers: Workers, hangs: Hangs, stragglers: Stragglers) -> tuple[Row, ...]:
    shown = list(dict.fromkeys(worker.pid for worker in (*workers.ranks, *hangs.followed)))
    hangs.take_stacks([workers[pid] for pid in shown if workers[pid].gone_at is None])
    found = []
    for worker in (workers[pid] for pid in shown):
        is_alive = worker.gone_at is None
        state, detail = _state(worker, hangs)
        rate, share = stragglers.pace_of(worker.pid) if is_alive else (None, None)
        stack = stacks.without_harness(worker.telling_stack) if is_alive else ()
        row = Row(
            process=worker.name,
            rank=worker.rank,
            host=socket.gethostname(),
            pid=worker.pid,
            state=state,
            detail=detail,
            still_for=hangs.still_seconds(worker.pid),
            site=stacks.shown_frame(stack) if stack else None,
            calls_a_second=rate,
            waiting_share=share,
            memory=worker.gauge.used if worker.gauge and is_alive else None,
        )
        found.append(row)
    return tuple(found)


def _state(worker: Worker, hangs: Hangs) -> tuple[str, str]:
    """The word, and what there is to add."""
    if worker.has_raised:
        return "failed", sentences.describe_error(worker.errors[-1].error)
    if worker.gone_at is not None:
        return ("failed", sentences.describe_exit(worker.exit_code)) if worker.exit_code else ("exited", "")
    obstacle, rested = worker.obstacle, hangs.rested_seconds(worker.pid)
    if worker.is_in_debugger:
        return "debugged", ""
    if obstacle and obstacle.kind == "stopped":
        return "stopped", "by a signal"
    if wait := hangs.waits.get(worker.pid):
        is_for_key = obstacle and obstacle.kind == "store-key"
        detail = sentences.describe_obstacle(obstacle) if is_for_key and obstacle else ""
        return "waiting", detail or f"in {sentences.describe_call(wait.call)}"
    if obstacle and obstacle.kind == "requests":
        return "serving", ""
    if obstacle and obstacle.kind == "device" and waiting_in(worker.stack):
        return ("waiting", "for its GPU") if rested else ("working", "")
    if rested:
        detail = sentences.describe_obstacle(obstacle) if obstacle and obstacle.kind != "device" else ""
        return "stuck" if rested >= STUCK_SECONDS else "idle", detail
    if not hangs.still_seconds(worker.pid) and worker.counters and worker.counters.issued:
        return "working", ""  # it makes calls, and its stack changes from one moment to the next
    if any(_COMPILER.search(frame.file.replace("\\", "/")) for frame in worker.stack):
        return "compiling", ""
    if frameworks.is_saving(worker.telling_stack):
        return "saving", ""
    if is_in_data_loader(worker.stack):
        return "loading", "a batch"
    return "working" if worker.identity.rank is not None else "starting", ""
