"""`diagdist reduce` on real jobs. Each result is run as its reader would run it, with its bug and without."""

import sys
import zipfile

import pytest
from harness import diagdist, execute, needs_sandbox, variant

pytestmark = [pytest.mark.torch, needs_sandbox]

TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=3")
TRAIN = """\
import os, shutil, sys
import torch
import torch.distributed as dist
from tools.data import load

dist.init_process_group("gloo")
rows, password = load(sys.argv[1]), "hunter-two-2"
shutil.rmtree(os.path.join({folder!r}, "checkpoint"), ignore_errors=True)
step = 0
while True:
    total = rows.sum(0) + len(password)
    if step == 2 and dist.get_rank() == 1:
        {bug}
    dist.all_reduce(total)
    step += 1
    if step == 1000:
        break
"""
DATA = """\
import torch

def unused():
    return "never called"

def load(name):
    with open(name) as file:
        return torch.tensor([[float(word) for word in line.split()] for line in file])
"""


def reduced(folder, *command, flags=()):
    variables = {"PYTHONDONTWRITEBYTECODE": 1}
    return diagdist("reduce", "--out=out", *flags, "--", *command, cwd=folder, variables=variables)


def with_bug(folder, bug):
    (folder / "tools").mkdir()
    (folder / "checkpoint").mkdir()
    (folder / "tools/data.py").write_text(DATA)
    (folder / "rows.txt").write_text("3.25 4.75\n" * 20)
    (folder / "train.py").write_text(TRAIN.format(folder=str(folder), bug=bug))
    return *TORCHRUN, "train.py", "rows.txt"


def run_alone(source, tmp_path):
    folder = tmp_path / f"reader-{len(source)}"
    folder.mkdir()
    (folder / "job.py").write_text(source.replace("later(30,", "later(20,"))
    run = execute(sys.executable, "job.py", cwd=folder)
    assert [path.name for path in folder.iterdir()] == ["job.py"]
    return run


@pytest.mark.parametrize(
    ("bug", "shows"),
    [("total = total + torch.ones(7)", "size of tensor b (7)"), variant("dist.barrier()", "Timeout (")],
)
def test_a_project_becomes_one_file_with_its_bug_and_nothing_private(tmp_path, bug, shows):
    run = reduced(tmp_path, *with_bug(tmp_path, bug))
    assert (run.code, "read it before you share it" in run.err) == (0, True), run
    source = (tmp_path / "out/repro/job.py").read_text()
    assert bug in source and "--nproc-per-node=2" in source and '"torch==2.' in source
    assert not [
        word
        for word in ("3.25", "hunter", "rmtree", "never called", "while", str(tmp_path))
        if word in source
    ]
    assert (tmp_path / "checkpoint").exists()
    assert not [
        name for name in zipfile.ZipFile(tmp_path / "out/report.zip").namelist() if name.endswith(".py")
    ]
    failed = run_alone(source, tmp_path)
    assert (failed.code, shows in failed.err) == (1, True)
    assert run_alone(source.replace(bug, "pass"), tmp_path).code == 0


@pytest.mark.parametrize(
    ("bug", "reason"),
    [
        variant("sys.exit(0) if False else None", "the job did not fail"),
        variant("raise KeyError(int.from_bytes(os.urandom(8), 'big'))", "not fail in the same way each time"),
        variant("assert rows[0, 0] != 3.25", "it needs the project's files"),
    ],
)
def test_a_job_that_cannot_be_reduced_gets_the_reason(tmp_path, bug, reason):
    run = reduced(tmp_path, *with_bug(tmp_path, bug))
    assert (run.code, reason in " ".join(run.out.split())) == (1, True), run
    assert not (tmp_path / "out/repro/job.py").exists()


def test_a_command_with_no_ranks_gets_the_reason(tmp_path):
    run = reduced(tmp_path, "sh", "-c", "echo no such launcher; exit 2")
    assert (run.code, "started no rank" in run.out, "no such launcher" in run.err) == (
        1,
        True,
        True,
    )


TEST = """\
import pytest, torch
import torch.distributed as dist

@pytest.fixture
def ones(size):
    yield torch.ones(size)

@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.distributed(world_size=2)
def test_sum(ones, rank, world_size, tmp_path):
    (tmp_path / "log").write_text("started")
    dist.all_reduce(ones, dist.ReduceOp.MAX)
    assert ones.tolist() == [world_size] * len(ones)
"""


@pytest.mark.variant
def test_a_test_with_the_marker(tmp_path):
    (tmp_path / "test_sum.py").write_text(TEST)
    run = reduced(
        tmp_path, sys.executable, "-m", "pytest", "test_sum.py::test_sum[3]", flags=["--with-script"]
    )
    assert run.code == 0, run
    source = (tmp_path / "out/repro/job.py").read_text()
    assert "ReduceOp.MAX" in source and "pytest" not in source and "started" not in source
    assert "torch.ones" in (tmp_path / "out/report.md").read_text()
    assert "AssertionError" in run_alone(source, tmp_path).err
