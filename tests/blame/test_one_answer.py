"""One fault gives one answer, whichever source reports it.

Rank 0 gives up on the store first. Only then does rank 1 fail, on an interface that does not exist.
"""

import json

import pytest
from harness import TORCHRUN, diagdist, doctor, posix_only, sabotaged_python

from diagdist.cluster import judge_network
from diagdist.cluster.steps import shortened
from diagdist.cluster.transport import Hello, Launched, Node
from diagdist.probes.judging import broken
from diagdist.processes.outcome import Outcome, Record
from diagdist.testing.verdict import Ending, Run, conclude

ERRORS = ("RuntimeError: Socket Timeout", "RuntimeError: ifa != nullptr. Unable to find address for: eth9")
ANSWER = ("gloo-ifname-invalid", 1, [1], "fix-environment")
FAULT = """
def fail(*_, real=dist.init_process_group, **options):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    marks = os.path.join(os.environ["DIAGDIST_JOB"], "rank")
    rank, other = os.environ["RANK"], str(1 - int(os.environ["RANK"]))
    open(marks + rank, "w").close()
    while not os.path.exists(marks + other):
        time.sleep(0.01)
    if rank == "0":
        raise RuntimeError("Socket Timeout")
    time.sleep(0.02)
    dist.ProcessGroupGloo.create_device(interface="eth9")
dist.init_process_group = fail
"""


def answer(result):
    return result["cause"], result["rank"], result["culprits"], result["action"]


def outcome_of(*ranks):
    records = tuple(Record(rank=rank, error=ERRORS[rank], failed_at=1 + rank) for rank in ranks)
    return Outcome(len(ranks), records, (1,), "\n".join(ERRORS[rank] for rank in ranks))


@posix_only
@pytest.mark.torch
def test_the_doctor_run_and_explain_on_a_real_job(tmp_path):
    python = sabotaged_python(tmp_path, FAULT)
    checked = doctor("--python", python, "--only=rendezvous.env", "--skip=collectives.gloo", "--full")
    assert answer(checked.results["rendezvous.env"]) == ANSWER
    (tmp_path / "job.py").write_text("import torch; torch.distributed.init_process_group('gloo')")
    job = (python, *TORCHRUN, "--tee=3", tmp_path / "job.py")
    run = diagdist("run", "--out", tmp_path / "out", "--", *job, leaves_files=True)
    assert answer(json.loads((tmp_path / "out/report.json").read_text())["results"][0]) == ANSWER
    for log in (run.err, run.err.partition("--- diagdist report")[0]):
        assert answer(diagdist("explain", "-", "--format=json", stdin=log).report["results"][0]) == ANSWER


def test_a_log():
    log = "".join(f"[rank{rank}]: {error}\n" for rank, error in enumerate(ERRORS))
    assert answer(diagdist("explain", "-", "--format=json", stdin=log).report["results"][0]) == ANSWER


def test_a_check():
    result = broken(outcome_of(0, 1))
    assert (result.cause, result.rank, "eth9" in result.summary) == ("gloo-ifname-invalid", 1, True)


def test_a_cluster():
    nodes = [Node(Hello("", f"n{rank}", "", rank, "2", "static", not rank), "") for rank in (0, 1)]
    launched = [Launched(shortened(broken(outcome_of(rank)))) for rank in (0, 1)]
    result = judge_network.first_failure(nodes, launched, "cluster.launcher")
    assert (result.cause, result.culprits, result.host) == ("gloo-ifname-invalid", (1,), "n1")


def test_the_plugin():
    endings = [
        Ending(rank=n, kind="fail", time=1 + n, text="", error=error, place=None)
        for n, error in enumerate(ERRORS)
    ]
    with pytest.raises(pytest.fail.Exception, match=r"rank 1 failed: .*eth9"):
        conclude(Run(outcome=outcome_of(0, 1), endings=endings, notes=(), histories=None, output=""), 60)


def test_a_check_does_not_give_one_ranks_cause_to_another():
    own = Record(rank=0, error="KeyError: 'x'", failed_at=0.5)
    result = broken(Outcome(2, (own, *outcome_of(1).records), (1,), ERRORS[1]))
    assert (result.cause, result.rank) == (None, 0)


def test_a_hang_with_only_a_warning_about_a_port_has_no_cause():
    warning = (
        "[W] [c10d] The server socket has failed to bind to [::]:1 (errno: 98 - Address already in use)."
    )
    result = broken(Outcome(2, (Record(rank=0), Record(rank=1)), (None,), warning, hung_after=15))
    assert (result.cause, result.hung_after) == (None, 15)
