"""The rules that no workflow linter checks, and the plan and gather steps."""

import json
import os
import re
import sys
from dataclasses import replace

import pytest
import yaml
from harness import CHECKOUT, execute, posix_only
from servers import TOKEN, GitHub

from diagdist.github import inputs, runner
from diagdist.model.report import Cell, Environment, Report, Result
from diagdist.report import bundle, loading
from diagdist.report.redaction import redact

WORKFLOW = yaml.safe_load((CHECKOUT / ".github/workflows/distributed.yml").read_text())
JOBS = WORKFLOW["jobs"]
ACTION = yaml.safe_load((CHECKOUT / "action.yml").read_text())


def test_it_starts_for_a_caller_that_grants_only_read():
    assert "permissions" not in WORKFLOW
    asked = {name: job.get("permissions") for name, job in JOBS.items()}
    assert asked == {"plan": {"contents": "read"}, "cell": {"contents": "read"}, "gather": None}


def test_the_token_and_the_callers_code_never_meet():
    for name, job in JOBS.items():
        checkouts = [step["with"] for step in job["steps"] if "actions/checkout" in step.get("uses", "")]
        assert all(checkout["persist-credentials"] is False for checkout in checkouts)
        # A checkout has that token by default, and keeps it to itself.
        steps = [step for step in job["steps"] if "actions/checkout" not in step.get("uses", "")]
        text = json.dumps([{**job, "steps": steps}, WORKFLOW["env"]])
        has_token = bool(re.search(r"github\.token|secrets\.(GITHUB|diagdist)", text))
        assert (has_token, any("repository" not in checkout for checkout in checkouts)) == (
            name == "gather",
            name != "gather",
        )


def test_every_checkout_of_diagdist_can_take_a_token_for_a_private_copy():
    own = [
        step["with"] for job in JOBS.values() for step in job["steps"] if "repository" in step.get("with", ())
    ]
    assert [checkout["token"] for checkout in own] == ["${{ secrets.diagdist-token || github.token }}"] * 3


def test_secrets_reach_the_tests_and_no_report(monkeypatch, capsys):
    monkeypatch.setattr(os, "environ", {"DIAGDIST_INPUT_TEST_ENV": "HUB=plain words\r\n\r\nEMPTY=\n"})
    inputs.take_secrets()
    assert (os.environ["HUB"], capsys.readouterr().out) == ("plain words", "::add-mask::plain words\n")
    failure = Result(id="matrix.test", status="fail", summary="no access with plain words")
    report = redact(Report(schema=1, environment=Environment("Linux", "3.12", None), results=(failure,)))
    assert report.results[0].summary == "no access with REDACTED"


def test_the_action_gives_the_token_only_to_the_step_that_comments():
    with_token = [step["name"] for step in ACTION["runs"]["steps"] if "token" in json.dumps(step).lower()]
    assert with_token == ["Comment"]


def test_actions_are_pinned_and_no_expression_is_pasted_into_a_script():
    for step in (step for job in (*JOBS.values(), ACTION["runs"]) for step in job["steps"]):
        if "uses" in step:
            assert re.fullmatch(r"(actions|astral-sh)/[\w-]+@[0-9a-f]{40}|\./\.diagdist-tool", step["uses"])
        else:
            assert "${{" not in step["run"]


def test_the_workflow_hands_each_input_of_a_cell_to_the_action():
    [handed] = [step["with"] for step in JOBS["cell"]["steps"] if step.get("uses") == "./.diagdist-tool"]
    shared = (
        WORKFLOW[True]["workflow_call"]["inputs"].keys() & ACTION["inputs"].keys()
    )  # YAML reads `on` as true
    assert handed.keys() <= ACTION["inputs"].keys()
    assert {name for name in shared if handed.get(name) != f"${{{{ inputs.{name} }}}}"} == {"comment-on"}


def test_a_cancelled_run_leaves_the_last_comment_alone():
    assert "!cancelled()" in JOBS["gather"]["if"]


@posix_only
@pytest.mark.parametrize(
    ("system", "environment", "is_renamed"),
    [("macOS", "github-hosted", True), ("macOS", "self-hosted", False), ("Linux", "github-hosted", False)],
)
def test_only_a_hosted_mac_is_renamed(system, environment, is_renamed, tmp_path):
    programs = {"hostname": "echo Mac-17.local", "sudo": 'echo "$*" >>calls; [ "$2" != tee ] || cat >>calls'}
    for name, script in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "calls").touch()
    variables = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "RUNNER_OS": system,
        "RUNNER_ENVIRONMENT": environment,
    }
    assert (
        execute("bash", CHECKOUT / ".github/repair-mac-hostname.sh", variables=variables, cwd=tmp_path).code
        == 0
    )
    renaming = "-n scutil --set HostName Mac-17\n-n tee -a /etc/hosts\n\n127.0.0.1 Mac-17\n"
    assert (tmp_path / "calls").read_text() == (renaming if is_renamed else "")


def step(folder, *arguments, **inputs):
    files = {"GITHUB_OUTPUT": folder / "output", "GITHUB_STEP_SUMMARY": folder / "summary"}
    variables = {
        name if name.isupper() else f"DIAGDIST_INPUT_{name.upper()}": value for name, value in inputs.items()
    }
    run = execute(
        sys.executable, "-m", "diagdist.github", *arguments, variables=files | variables, cwd=folder
    )
    assert not run.err
    return run, {
        name: value for name, _, value in re.findall(r"(.+)<<(.+)\n(.*)\n\2", (folder / "output").read_text())
    }


@pytest.mark.parametrize(
    ("inputs", "ids"),
    [
        ({}, [f"{os}-py3.12-torch-latest" for os in ("ubuntu-24.04", "windows-latest", "macos-latest")]),
        (
            {"os": "ubuntu-24.04", "python": "3.10", "torch": '["2.4", 2.10]'},
            ["ubuntu-24.04-py3.10-torch2.4.1", "ubuntu-24.04-py3.10-torch2.10.0"],
        ),
    ],
)
def test_plan_without_a_matrix_file(inputs, ids, tmp_path):
    assert [
        cell["id"] for cell in json.loads(step(tmp_path, "plan", **inputs)[1]["matrix"])["include"]
    ] == ids


def test_an_inline_axis_keeps_the_rest_of_the_default_matrix(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DIAGDIST_INPUT_TORCH", "2.8")
    matrix = inputs.make_plan()
    assert [cell.os for cell in matrix.cells] == ["ubuntu-24.04", "windows-latest", "macos-latest"]
    assert [rule.cause for rule in matrix.expect if rule.picks("windows-latest", "3.12", "2.8.0")] == [
        "libuv-not-built"
    ]
    monkeypatch.setenv("DIAGDIST_INPUT_OS", "ubuntu-24.04")
    assert inputs.make_plan().warnings == []


@pytest.mark.parametrize(
    ("torch", "python", "level"),
    [("2.1", "3.11", "::warning"), ("2.1", "3.12", "::error"), ("1.1", "3.9", "::error")],
)
def test_a_zero_that_yaml_may_have_dropped_is_remarked(torch, python, level, tmp_path):
    first_line = step(tmp_path, "plan", torch=torch, python=python)[0].out.splitlines()[0]
    assert first_line.startswith(level) and f'write "{torch}0" in quotes' in first_line
    assert "::warning" not in step(tmp_path, "plan", torch="2.1.x", python="3.11")[0].out


def test_the_plan_comes_from_the_working_directory(tmp_path):
    (tmp_path / "library").mkdir()
    (tmp_path / "library/matrix.yaml").write_text("os: macos-15\npython: 3.11\ntorch: 2.8")
    assert "macos-15-py3.11-torch2.8.0" in step(tmp_path, "plan", working_directory="library")[1]["matrix"]
    assert "working-directory is 'typo'" in step(tmp_path, "plan", working_directory="typo")[1]["problem"]


def gather(folder, results_by_attempt):
    cell = {"id": "cell", "os": "ubuntu-24.04", "python": "3.12", "torch": "2.9.0"}
    for attempt, result in results_by_attempt.items():
        report = Report(
            schema=1,
            environment=Environment("Linux", "3.12.0", "2.9.0"),
            results=(result,),
            cell=Cell(**cell),
        )
        bundle.write(folder / "reports" / runner.name("diagdist", "cell", str(attempt)), report, {})
    return step(folder, "gather", "reports", plan=json.dumps({"include": [cell]}), cells_result="success")


@pytest.mark.parametrize("last", ["pass", "fail"])
def test_gather_takes_the_last_attempt(last, tmp_path):
    other = Result(id="store.tcp", status="fail" if last == "pass" else "pass", summary="")
    outputs = gather(tmp_path, {1: other, 9: other, 10: Result(id="store.tcp", status=last, summary="")})[1]
    assert outputs["verdict"] == last


def test_a_failing_test_is_annotated_at_its_line(tmp_path):
    failure = Result(
        id="matrix.test.0",
        status="fail",
        summary="100% wrong",
        test="a.py::test[x,y]",
        file="lib/a.py",
        line=7,
    )
    assert gather(tmp_path, {1: failure})[0].out.splitlines() == [
        "::error title=a.py%3A%3Atest[x%2Cy],file=lib/a.py,line=7::"
        "Test failed: a.py::test[x,y]: 100%25 wrong. It fails on 2.9.0. In cell"
    ]


def test_the_action_runs_the_doctor_in_the_callers_environment(tmp_path):
    run, outputs = step(
        tmp_path,
        "run",
        tmp_path,
        command="doctor",
        checks="host.variables",
        attempt=2,
        MASTER_PORT="70000",
        GITHUB_ACTIONS="true",
    )
    assert (run.code, outputs["verdict"]) == (1, "fail")
    assert re.fullmatch(r"diagdist--doctor-[\w.-]+--attempt-2", outputs["artifact-name"])
    commands = [line.split()[0] for line in run.out.splitlines() if line.startswith("::")]
    assert commands == ["::group::Running", "::endgroup::", "::error"]
    assert "MASTER_PORT" in (tmp_path / "summary").read_text(encoding="utf-8")


def test_a_named_matrix_file_must_exist(tmp_path):
    run, outputs = step(tmp_path, "plan", matrix="typo.yaml")
    assert (run.code, "typo.yaml: no such file" in outputs["problem"]) == (1, True)


def test_gather_fails_a_missing_cell_keeps_logs_inert_and_survives_a_fork(tmp_path):
    cells = [
        {"id": name, "os": "windows-latest", "python": "3.10", "torch": "2.4.0"} for name in ("ran", "died")
    ]
    report = loading.read(CHECKOUT / "tests/data/report-schema-1.json")
    hostile = tuple(replace(cause, title="x\n::error::forged ##[error]forged") for cause in report.causes)
    label = Cell(**cells[0], expected=tuple(result.id for result in report.results))
    bundle.write(tmp_path / "reports", replace(report, cell=label, causes=hostile), {})
    github = GitHub()
    github.canned = [("POST", 403, {"message": "Resource not accessible by integration"}, {})]
    with github.serving() as url:
        posting = {
            "GITHUB_API_URL": url,
            "GITHUB_TOKEN": TOKEN,
            "GITHUB_REPOSITORY": "o/r",
            "comment_on": 7,
            "cells_result": "success",
        }
        green, outputs = step(
            tmp_path, "gather", "reports", plan=json.dumps({"include": cells[:1]}), **posting
        )
        assert (green.code, outputs["verdict"]) == (0, "pass")
        assert [line.split()[0] for line in green.out.splitlines()] == ["::notice", "::warning"]
        assert "##[" not in green.out
        red, outputs = step(tmp_path, "gather", "reports", plan=json.dumps({"include": cells}), **posting)
    assert (red.code, outputs["verdict"], outputs["failing-cells"]) == (1, "fail", '["died"]')
    assert "left no report" in github.comments[0]["body"]
    assert "```python" in (tmp_path / "summary").read_text(encoding="utf-8")
