"""A stall, a mismatch, a silent rank and a stop each get one answer, whichever source tells of them.

Each job has four ranks, of which rank 1 is the odd one.
"""

from dataclasses import replace

import made_up_dumps
import pytest
from made_up_logs import read, signal, timeout
from recorded_job import IN_BARRIER, IN_STEP, PARENT, Rank, RecordedJob

from diagdist.blame.results import build_report
from diagdist.logs.explain import explain
from diagdist.matrix import suite
from diagdist.matrix.recording import ProcessStack
from diagdist.model import stacks
from diagdist.model.report import Environment, Result
from diagdist.processes.outcome import Outcome, Record
from diagdist.report import json_format
from diagdist.testing.verdict import Run, conclude
from diagdist.watch import nodes

ANSWERS = {
    "stall": ("rank-stalled", (1,)),
    "mismatch": ("rank-conditional-collective", (1,)),
    "silent": ("collective-timeout", (1,)),
    "stop": ("job-stopped", ()),
}
ODD_STACKS = {"stall": IN_STEP, "mismatch": (replace(IN_BARRIER[0], function="broadcast"), *IN_STEP)}
TIMED_OUT = "RuntimeError: Timed out waiting 8000ms for recv operation to complete"
STOPPED = "SignalException: Process 100 got signal: 15"


def answer(result):
    return result.cause, result.culprits


def stacks_of(fault):
    return [ODD_STACKS[fault] if rank == 1 else IN_BARRIER for rank in range(4)]


@pytest.fixture(params=ANSWERS)
def fault(request):
    return request.param


@pytest.fixture
def job(fault, tmp_path, monkeypatch):
    """Watched until its fault shows."""
    if fault in ODD_STACKS:
        recorded = RecordedJob(tmp_path, monkeypatch, [Rank(stack) for stack in stacks_of(fault)])
        recorded.go_on(50)
        return recorded
    recorded = RecordedJob(tmp_path, monkeypatch, 4)
    if fault == "stop":
        recorded.raises(PARENT, STOPPED)
    else:
        recorded.local.workers.records.remove(PARENT + 2)
        for rank in (0, 2, 3):
            recorded.raises(PARENT + 1 + rank, TIMED_OUT)
    recorded.look()
    return recorded


def on_two_nodes(job, fault):
    whole = job.local.packed_view(has_failed=fault not in ODD_STACKS)
    for host, ranks in (("n0", (0, 1, None)), ("n1", (2, 3))):
        states = tuple(state for state in whole.states if state.rank in ranks)
        failures = tuple(state for state in whole.failures if state.rank in ranks)
        yield replace(whole, host=host, ranks=ranks[:2], states=states, failures=failures)


def test_run(job, fault):
    assert answer(job.end(1)) == ANSWERS[fault]


def test_run_on_two_nodes(job, fault):
    assert answer(nodes.judge(list(on_two_nodes(job, fault)), [], limit=30).results[0]) == ANSWERS[fault]


def test_the_bundles_of_two_nodes(job, fault, tmp_path):
    for view in on_two_nodes(job, fault):
        report = build_report("run", [], Environment("Linux", "3.11", None), seconds=1)
        (tmp_path / view.host).mkdir()
        (tmp_path / view.host / "report.json").write_text(json_format.render(replace(report, node=view)))
    assert answer(explain([str(tmp_path)]).results[0]) == ANSWERS[fault]


def test_a_log(fault):
    odd = {"stall": signal(1, 49, 49), "mismatch": timeout(1, operation="BROADCAST"), "silent": ""}
    log = f"{STOPPED}\n" if fault == "stop" else "".join(map(timeout, (0, 2, 3))) + odd[fault]
    assert answer(read(log)[0]) == ANSWERS[fault]


@pytest.mark.parametrize("fault", ["stall", "mismatch", "silent"])
def test_dumps(fault, tmp_path):
    steps = [made_up_dumps.call()] * 49
    usual = [*steps, made_up_dumps.waits()]
    odd = {"stall": steps, "mismatch": [*steps, made_up_dumps.waits("broadcast", 11)], "silent": None}
    made_up_dumps.write(tmp_path, [usual, odd[fault], usual, usual])
    (tmp_path / "job.log").write_text("".join(map(timeout, (0, 2, 3))))
    assert answer(explain([str(tmp_path)]).results[0]) == ANSWERS[fault]


@pytest.mark.parametrize("fault", ODD_STACKS)
def test_the_plugin(fault):
    records = (Record(rank=rank, stack=stacks.as_text(stack)) for rank, stack in enumerate(stacks_of(fault)))
    outcome = Outcome(4, tuple(records), (None,) * 4, "", hung_after=60)
    with pytest.raises(pytest.fail.Exception, match=rf"\[{ANSWERS[fault][0]}\]\s+Who +rank 1\n"):
        conclude(Run(outcome=outcome, endings=(), notes=(), histories=None, output=""), 60)


@pytest.mark.parametrize("fault", ODD_STACKS)
def test_a_cells_test(fault):
    found = [ProcessStack(pid=rank, stack=stack, rank=rank) for rank, stack in enumerate(stacks_of(fault))]
    result = suite._with_stacks(Result(id="matrix.test", status="fail", summary=""), found, "")
    assert (result.details["diagnosis"], result.culprits) == ANSWERS[fault]
