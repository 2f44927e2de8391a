"""The doctor and its reproducers on real Linux builds of torch."""

import collections
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from environments import CHECKOUT, call, linux_python, programs
from harness import DIAGDIST, TORCHRUN, diagdist, doctor, execute, needs_namespaces
from resolvers import SILENT_RESOLVER

from diagdist.checking import reproducers
from diagdist.probes import CHECKS
from diagdist.probes.check import Live
from diagdist.report import loading


def causes(run, status):
    return {cause for found, cause in run.roots if found == status} - {"torchrun-wrong-interpreter"}


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_without_torch_it_diagnoses_other_interpreters(origin, tmp_path):
    call(sys.executable, "-m", "venv", tmp_path / "venv")
    pip = (tmp_path / "venv/bin/python", "-m", "pip", "--quiet")
    call(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, CHECKOUT)
    call(*pip, "install", next(tmp_path.glob("*.whl")) if origin == "wheel" else f"git+{CHECKOUT.as_uri()}")
    installed = (tmp_path / "venv/bin/diagdist", "doctor", "--format=json", "--python")
    new = execute(*installed, linux_python("2.13.0"), cwd=tmp_path)
    assert new.code == 0
    assert sum(result["status"] == "pass" for result in new.results.values()) >= 25
    old = execute(*installed, linux_python("1.9.0"), cwd=tmp_path)
    assert (old.code, causes(old, "fail")) == (1, {"tcp-init-agent-port"})


def test_the_reproducer_of_1_9_0_fails_there_and_passes_on_2_13_0(tmp_path):
    script = tmp_path / "repro.py"
    diagdist("repro", "launch.tcp-agent-port", "--python", linux_python("1.9.0"), "--out", script)
    old = execute(linux_python("1.9.0"), script, cwd=tmp_path)
    assert old.code
    assert "Address already in use" in old.err
    assert execute(linux_python("2.13.0"), script, cwd=tmp_path).code == 0


def test_the_launcher_of_2_3_1_crashes_on_python_3_12():
    run = doctor("--only=launch.standalone", "--python", linux_python("2.3.1"))
    assert causes(run, "fail") == {"python312-c10d-segfault"}


@pytest.mark.parametrize(
    ("torch", "warned"),
    [("1.13.1", {"tcp-init-other-port"}), ("2.13.0", {"restart-stale-store", "tcp-init-other-port"})],
)
def test_every_reproducer_agrees_with_its_check(torch, warned, tmp_path):
    """1.13.1 also has Python 3.8 and etcd."""
    python, variables = linux_python(torch), {}
    if torch == "1.13.1":
        variables["PATH"] = f"{programs('etcd', 'etcd=3.4.16')}:{os.environ['PATH']}"
    run = doctor("--full", "--python", python, "--out", tmp_path, variables=variables)
    assert (run.code, causes(run, "warn")) == (0, warned)
    assert run.results["launch.etcd"]["status"] == ("pass" if variables else "skip")
    report = loading.read(tmp_path)
    results = {result.id: result for result in report.results}
    disagree = [r.id for r in report.results if r.reproducer and not r.reproducer.reproduced]
    for result in report.results:
        if result.status == "pass" and isinstance(CHECKS[result.id].how, Live):
            (tmp_path / "repro.py").write_text(reproducers.source(result, results, report.environment))
            disagree += [result.id] * bool(execute(python, tmp_path / "repro.py", variables=variables).code)
    assert not disagree


def test_run_leaves_a_lightning_fit_alone_and_names_its_faulty_rank(tmp_path):
    fit = ("run", "--", linux_python("2.13.0"), CHECKOUT / "lab/lightning_fit.py")
    healthy = diagdist(*fit, cwd=tmp_path, leaves_files=True)
    assert (healthy.code, "fitted on 2 ranks" in healthy.out, "diagdist run:" in healthy.err) == (
        0,
        True,
        False,
    )
    faulty = diagdist(*fit, cwd=tmp_path, leaves_files=True, variables={"FAULTY_RANK": 1})
    assert faulty.code
    assert re.search(r"(?s)Who +rank 1 .*Seen +ValueError: a bad batch", faulty.err), faulty.err


@pytest.mark.parametrize(
    ("fault", "words"), [("pool", "the loss is nan"), ("kill", "rank 1 was killed by SIGKILL")]
)
def test_run_on_python_3_8_and_old_torch(fault, words):
    launcher = () if fault == "pool" else TORCHRUN
    job = (linux_python("1.13.1"), *launcher, CHECKOUT / "tests/data/job.py", fault)
    run = diagdist("run", "--hang-after=10", "--kill-on-hang", "--", *job, leaves_files=True)
    assert words in run.err.partition("diagdist run:")[2]


def test_twenty_runs_and_four_at_once_agree():
    def verdicts(_):
        return tuple((result["id"], result["status"]) for result in doctor().report["results"])

    with ThreadPoolExecutor(4) as pool:
        seen = collections.Counter([*map(verdicts, range(20)), *pool.map(verdicts, range(4))])
    assert list(seen.values()) == [24]


def test_busy_cores_raise_no_alarm():
    spinners = [
        subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(3 * os.cpu_count())
    ]
    try:
        assert doctor().code == 0
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


@needs_namespaces
def test_a_silent_resolver_fails_nothing():
    assert execute(*DIAGDIST, "doctor", host=SILENT_RESOLVER).code == 0
