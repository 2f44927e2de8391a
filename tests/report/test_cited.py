"""A shared report holds only what its findings cite."""

import json
import shlex
import sys
import zipfile

import pytest
from harness import diagdist, posix_only
from made_up_logs import BAD, RAISED, raised

from diagdist.model.report import Environment, Report, Result
from diagdist.report import cited
from diagdist.report.redaction import Identity, redact


def shared(result, **environment):
    report = Report(schema=1, environment=Environment("", "", None, **environment), results=(result,))
    return redact(report, Identity())


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (
            "torchrun --rdzv-backend c10d --nnodes=1:4 /a/t.py --lr 3e-4 --amp true --data /x/acme cfg.py",
            "torchrun --rdzv-backend c10d --nnodes=1:4 t.py --lr 3e-4 --amp true --data ... ...",
        ),
        (
            "python -m pkg.train +db.user=ann steps=100000000 -m x",
            "python -m pkg.train +db.user=... steps=100000000 -m ...",
        ),
        (
            "env A=b python t.py --pin 1234 --phone 5551234567 -pHunter2",
            "env A=... python t.py --pin ... --phone ... ...",
        ),
        ("t.py --password --not-a-flag aGVsbG8= c2VjcmV0==", "t.py --password ... ... ..."),
        ("bash -c 'python t.py --name ann'", "bash -c python t.py --name ..."),
        ("python -c 'print(1)'", "python -c ..."),
    ],
)
def test_a_command_line(command, expected):
    short = cited.short_command(shlex.split(command))
    assert (" ".join(short), cited.short_command(short)) == (expected, short)


@pytest.mark.parametrize(
    "error",
    [
        "CalledProcessError: Command '['python', 't.py', '--for', 'acme']' returned non-zero exit status 1.",
        "CalledProcessError: Command 'python t.py --for acme' returned non-zero exit status 1.",
        "[ERROR] ['python', 't.py', '--for=acme'] exits with return code = 1",
        "t.py: error: unrecognized arguments: --for acme",
    ],
)
def test_a_command_line_inside_an_error(error):
    summary = shared(Result(id="log.a", status="fail", summary=error)).results[0].summary
    assert ("--for" in summary, "acme" in summary) == (True, False)


def test_only_known_lines_of_the_output_stay():
    text = f"config: acme\nacme n:1:2 [0] NCCL WARN no route\n{raised(1, 'OSError: acme')}> acme\n{RAISED}"
    result = shared(Result(id="job.a", status="fail", summary="", log=text)).results[0]
    assert "acme" not in result.log
    assert [
        words
        for words in ("NCCL WARN no route", '"t.py", line 1', "OSError", "exitcode")
        if words not in result.log
    ] == []
    assert shared(result).results[0] == result


def test_a_tests_error_stays_and_its_arguments_and_output_go():
    text = "name = 'acme'\n>       assert total == 2\nE       assert 1 == 2\ntest_a.py:4: AssertionError\nprinted acme"
    log = shared(Result(id="matrix.test.1", status="fail", summary="", test="a", log=text)).results[0].log
    assert log.splitlines()[1:4] == text.splitlines()[1:4]
    assert "acme" not in log


def test_a_variable_keeps_its_value_if_that_is_a_setting():
    variables = {"NCCL_DEBUG": "INFO", "NCCL_IB_HCA": "^mlx5_0:1", "TORCH_UNLOCK": "open9Sesame"}
    report = shared(Result(id="a.b", status="pass", summary=""), variables=variables)
    assert report.environment.variables == {**variables, "TORCH_UNLOCK": "..."}


def test_the_digest_has_only_the_type_of_an_error_that_was_outlived():
    text = "OSError: no row for acme\nstep 1 loss 0.1\n" + raised(1, BAD)
    assert "acme" in diagdist("explain", "-", stdin=text).out
    assert "acme" not in diagdist("explain", "-", "--format=markdown", stdin=text).out


@posix_only
def test_the_output_stays_on_this_machine_unless_it_is_asked_for(tmp_path):
    def zipped(name, *flags):
        diagdist("run", "--out", tmp_path / name, *flags, "--", "sh", "-c", "echo $0 >&2; exit 1", "acme")
        with zipfile.ZipFile(tmp_path / name / "report.zip") as archive:
            return b"".join(map(archive.read, archive.namelist()))

    assert (b"acme" in zipped("less"), b"acme" in zipped("more", "--with-output")) == (False, True)
    assert (tmp_path / "less/local/job.exit.log").read_text() == "acme\n"
    zipped("whole", "--no-redact")
    again = [
        diagdist("report", tmp_path / "whole", "--format=json", *flags).out for flags in ([], ["--no-redact"])
    ]
    assert ["acme" in text for text in again] == [False, True]


@posix_only
def test_known_secrets_are_hidden_on_the_terminal_and_from_the_hook(tmp_path):
    (tmp_path / "torch.py").touch()
    code = "import os, sys, torch; sys.excepthook = lambda *_: None; raise OSError(os.environ['A_TOKEN'], sys.argv[2])"
    flags = ("--on-verdict", f"cat >{tmp_path}/page")
    job = (sys.executable, "-c", code, "--api-key", "Blue-Heron")
    run = diagdist("run", *flags, "--", *job, variables={"A_TOKEN": "Red Fox 12", "RANK": 0}, cwd=tmp_path)
    assert "OSError: [Errno REDACTED] REDACTED" in run.err
    assert json.loads((tmp_path / "page").read_text())["seen"] == "OSError: [Errno REDACTED] REDACTED"
