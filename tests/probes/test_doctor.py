"""The doctor on a healthy machine, and its command line."""

import asyncio
import json
import subprocess
import sys

import jsonschema
import pytest
from harness import CHECKOUT, DIAGDIST, Tracked, diagdist, doctor, execute, linux_only, posix_only

from diagdist.checking import environment
from diagdist.doctor import select
from diagdist.probes import CHECKS


@linux_only
@pytest.mark.torch
def test_a_healthy_torch_passes_and_the_report_fits_the_published_schema():
    run = doctor()
    assert run.code == 0, run.out
    assert sum(result["status"] == "pass" for result in run.results.values()) >= 25
    assert not [root for root in run.roots if root[0] != "warn"]
    jsonschema.validate(run.report, json.loads((CHECKOUT / "docs/report.schema.json").read_text()))


@linux_only
@pytest.mark.torch
@pytest.mark.variant
def test_full_warns_of_the_two_torch_defects_and_verifies_their_fixes():
    run = doctor("--full", "--only=launch.restart-c10d,launch.tcp-other-port")
    assert run.code == 0
    assert sorted(run.roots) == [("warn", "restart-stale-store"), ("warn", "tcp-init-other-port")]
    assert run.results["launch.restart-c10d"]["fixes"][0]["verified"] is True


@pytest.mark.torch
@pytest.mark.variant
def test_a_process_pool_swallows_the_exception_and_both_stacks_are_shown():
    run = doctor("--only=failure.pool", "--timeout=5")
    result = run.results["failure.pool"]
    assert (run.code, result["cause"], result["rank"]) == (1, "pool-swallows-exception", 1)
    stacks = {item["rank"]: item["stack"] for item in result["evidence"]}
    assert "barrier" in stacks[0]
    assert "rank 1 fails on purpose" in stacks[1]


@pytest.mark.torch
def test_asking_for_gpus_that_are_hidden_fails_and_not_asking_skips():
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    assert doctor("--only=gpu", "--gpus=2", variables=hidden).roots == [("fail", "nccl-no-gpus")]
    run = doctor("--only=gpu", variables=hidden)
    assert (run.code, {result["status"] for result in run.results.values()}) == (0, {"skip"})


def test_strict_turns_a_warning_into_exit_1():
    odd = {"NCCL_DEBUG": "loud"}
    assert [doctor("--only=host.variables", *flag, variables=odd).code for flag in ([], ["--strict"])] == [
        0,
        1,
    ]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--python", "/no/such/python"], ["no such file"]),
        (["--python", CHECKOUT / "LICENSE"], ["LICENSE"]),
        (["--python", CHECKOUT / "docs"], ["no Python environment"]),
        (["--only", "lanch.static"], ["matches no check", "launch.static"]),
        (["--skip", "*"], ["no check to run"]),
        (["--timeout", "nan"], ["--timeout"]),
        (["--nproc-per-node", "0"], ["from 1 to 128"]),
        (["--gpus", "two"], ["--gpus"]),
        (["--format", "pdf"], ["--format"]),
    ],
)
def test_bad_usage_gives_one_line(arguments, words):
    assert diagdist("doctor", *arguments).refused(*words)


@posix_only
def test_a_program_that_is_not_python_is_refused():
    assert diagdist("doctor", "--python", "true").refused("not a working Python")


def test_selection_reaches_rarer_checks_only_by_name():
    def ids(only, full=False):
        return {check.id for check in select(only, [], full)[0]}

    assert ids(["failure.*"]) == {"failure.torchrun"}
    assert "failure.pool" not in ids([], full=True)
    assert ids(["Failure.Pool"]) == {"failure.pool"}


def test_list_names_every_check():
    assert [check["id"] for check in json.loads(doctor("--list").out)] == list(CHECKS)


def test_the_diagdist_process_never_imports_torch():
    code = "import sys, diagdist.cli as c; c.main(['doctor', '--only=install.torch']); print('torch' in sys.modules)"
    assert execute(sys.executable, "-c", code).out.endswith("False\n")


def test_a_legacy_code_page_cannot_break_the_output():
    run = diagdist(
        "doctor", "--only=host.variables", variables={"PYTHONIOENCODING": "cp437", "RANK": "\u4e00"}
    )
    assert (run.code, run.err) == (1, "")
    assert "\\u4e00" in run.out


@posix_only
@pytest.mark.parametrize(("variables", "coloured"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_a_terminal_gets_colour_unless_told_otherwise(variables, coloured):
    import os
    import pty

    ours, theirs = pty.openpty()
    tracked = Tracked({"TERM": "xterm", "NO_COLOR": "", **variables})
    subprocess.run(
        [*DIAGDIST, "doctor", "--only=host.variables"], stdout=theirs, env=tracked.variables, check=True
    )
    assert (b"\x1b[" in os.read(ours, 9999)) == coloured
    tracked.assert_clean()


@posix_only
def test_a_diagdist_that_has_no_torch_examines_the_active_environment(tmp_path, monkeypatch):
    """As under uvx or pipx."""
    (tmp_path / "lib/python3.12/site-packages/torch").mkdir(parents=True)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python").symlink_to(sys.executable)
    monkeypatch.setenv("VIRTUAL_ENV", str(tmp_path))
    for own_torch, expected in ((None, str(tmp_path / "bin/python")), (object(), sys.executable)):
        monkeypatch.setattr(environment.importlib.util, "find_spec", lambda _, found=own_torch: found)
        assert asyncio.run(environment.resolve(None)) == expected


@pytest.mark.torch
def test_a_temporary_folder_whose_path_cannot_stand_in_a_url(tmp_path):
    (folder := tmp_path / ("a#b%20" if sys.platform == "win32" else "a#b?c%20")).mkdir()
    run = doctor("--only", "collectives.common", variables={"TMPDIR": folder})
    assert (run.code, run.results["collectives.common"]["status"]) == (0, "pass")
    assert [path.name for path in tmp_path.rglob("*")] == [folder.name]


@pytest.mark.parametrize(
    "later", ["--brand-new", "--brand-new 5", "--brand-new=5", "--exit-barrier-timeout 5"]
)
def test_a_later_torchruns_flag_is_passed_over(later):
    run = diagdist("doctor", *later.split(), "--node-rank", "1", *later.split(), "train.py", "--lr", "1")
    assert (run.code, "--node-rank 1 needs an --nnodes" in run.err) == (2, True)


@pytest.mark.parametrize("words", ["--brand-new", "--nnode 2 train.py"])
def test_a_flag_that_is_mistyped_or_comes_alone_is_refused(words):
    assert diagdist("doctor", *words.split()).refused("unrecognized arguments")
