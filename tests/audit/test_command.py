"""`diagdist audit` on whole jobs."""

import json
import sys
import zipfile

import pytest
from harness import CHECKOUT, DIAGDIST, diagdist, linux_only, needs_namespaces, variant
from on_nodes import on_hosts

pytestmark = pytest.mark.torch

TORCHRUN = (sys.executable, "-m", "torch.distributed.run")
SILENT_JOB = CHECKOUT / "tests/data/silent_job.py"


def audit(*flags, job, cwd):
    command = (*TORCHRUN, "--standalone", "--nproc-per-node=2", *job)
    return diagdist("audit", *flags, "--", *command, cwd=cwd, variables={"TMPDIR": cwd})


@linux_only
def test_the_manuals_example_is_stopped_and_its_fault_named(tmp_path):
    run = audit("--on-cpu", "--out=out", job=[CHECKOUT / "example/finetune.py"], cwd=tmp_path)
    assert run.code == 1
    assert run.err.startswith("diagdist: the job really runs for 20 optimizer steps, on the CPU, and writes")
    for words in ("[replicas-diverged]", "optimizer.step()", "over 20 steps", "No GPU was tested"):
        assert words in run.out
    with zipfile.ZipFile(tmp_path / "out/report.zip") as bundle:
        assert "No GPU was tested" in bundle.read("report.md").decode()


@pytest.mark.parametrize(
    ("last", "roots", "culprits"),
    [
        ("cpu-tensor", [("fail", "cpu-tensor-on-nccl")], {0, 1}),
        variant("graph", [("fail", "on-cpu-limit")], set()),
        variant("nothing", [], set()),
    ],
)
@linux_only
def test_a_job_for_gpus_runs_on_the_cpu(tmp_path, last, roots, culprits):
    run = audit("--on-cpu", "--format=json", job=[CHECKOUT / "tests/data/cuda_job.py", last], cwd=tmp_path)
    assert (run.code, run.roots) == (len(roots), roots)
    assert set(run.report["results"][0]["culprits"]) <= culprits
    assert last != "cpu-tensor" or "* 2" in run.report["results"][0]["site"]["code"]


def test_a_command_with_no_ranks_is_no_pass():
    run = diagdist("audit", "--format=json", "--", sys.executable, "-c", "print('its own output')")
    assert (run.code, run.roots) == (1, [("fail", "nothing-audited")])
    assert "its own output" in run.err


@needs_namespaces
@pytest.mark.parametrize("steps", [6, variant(0)])
def test_two_nodes_come_to_one_verdict(tmp_path, steps):
    commands = []
    for node in range(2):
        launcher = (*TORCHRUN, "--nnodes=2", f"--node_rank={node}", "--master_addr=node0")
        flags = ("audit", f"--steps={steps}", "--format=json", "--no-redact", "--")
        words = ("env", f"TMPDIR={tmp_path}", *DIAGDIST, *flags, *launcher, SILENT_JOB, "wrong_nan_input")
        commands.append(list(map(str, words)))
    for run in on_hosts(*commands):
        root = json.loads(run.out)["results"][0]
        assert (run.code, root["cause"], root["culprits"], root["host"]) == (
            1,
            "non-finite-origin",
            [1],
            "node1",
        )
        assert ("the job has come to its end" in run.err) == (not steps)
