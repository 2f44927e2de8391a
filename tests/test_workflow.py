"""The rules that no workflow linter checks, and the plan and gather steps."""

import json
import re
import sys
from dataclasses import replace

import pytest
import yaml
from harness import CHECKOUT, execute
from servers import TOKEN, GitHub

from diagdist.report import bundle, loading
from diagdist.report.model import Cell

WORKFLOW = yaml.safe_load((CHECKOUT / ".github/workflows/distributed.yml").read_text())
JOBS = WORKFLOW["jobs"]


def test_it_starts_for_a_caller_that_grants_only_read():
    assert "permissions" not in WORKFLOW
    asked = {name: job.get("permissions") for name, job in JOBS.items()}
    assert asked == {"plan": {"contents": "read"}, "cell": {"contents": "read"}, "gather": None}


def test_the_token_and_the_callers_code_never_meet():
    for name, job in JOBS.items():
        checkouts = [step["with"] for step in job["steps"] if "actions/checkout" in step.get("uses", "")]
        assert all(checkout["persist-credentials"] is False for checkout in checkouts)
        has_token = bool(re.search(r"github\.token|secrets\.GITHUB", json.dumps([job, WORKFLOW["env"]])))
        assert (has_token, any("repository" not in checkout for checkout in checkouts)) == (
            name == "gather",
            name != "gather",
        )


def test_actions_are_pinned_and_no_expression_is_pasted_into_a_script():
    for step in (step for job in JOBS.values() for step in job["steps"]):
        assert (
            re.fullmatch(r"actions/[\w-]+@[0-9a-f]{40}", step["uses"])
            if "uses" in step
            else "${{" not in step["run"]
        )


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
            {"python": "3.10", "torch": '["2.4", 2.10]'},
            ["ubuntu-24.04-py3.10-torch2.4.1", "ubuntu-24.04-py3.10-torch2.10.0"],
        ),
    ],
)
def test_plan_without_a_matrix_file(inputs, ids, tmp_path):
    assert [
        cell["id"] for cell in json.loads(step(tmp_path, "plan", **inputs)[1]["matrix"])["include"]
    ] == ids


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
