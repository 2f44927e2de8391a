"""The reusable workflow and the action under act. Cells with torch 2.13.0 are real; torch 3.0.1 is an empty package."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import yaml
from environments import CHECKOUT, built, call, programs
from harness import execute
from servers import add_wheel

BROKEN = "os: ubuntu-24.04\npython: 3.11\ntorch: 3.0.1\n"


@pytest.fixture
def act(tmp_path):
    python = programs("python-3.11", "python=3.11") / "python"

    def fill(folder):
        packages = ("torch==2.13.0", "numpy", "hatchling", "pytest", "packaging", "psutil", "PyYAML", "rich")
        packages += ("backports.zstd", "py-spy", "charset-normalizer")
        call(python, "-m", "pip", "download", "--quiet", "--dest", folder, *packages)
        add_wheel(folder, "torch", "3.0.1")
        shutil.move(next(folder.glob("torch/*")), folder)

    def act(matrix, through="workflow", event="push", **inputs):
        inputs |= {"torch-source": "pypi"} | ({"comment-on": "7"} if event == "push" else {})
        if through == "audit":
            manual = (CHECKOUT / "docs/audit.md").read_text()
            job = yaml.safe_load(manual.partition("```yaml")[2].partition("```")[0])["jobs"]["audit"]
        elif through == "workflow":
            inputs |= {"diagdist-repository": "OWNER/diagdist", "diagdist-ref": "main"}
            job = {"uses": "OWNER/diagdist/.github/workflows/distributed.yml@main", "with": inputs}
        else:
            steps = [{"uses": "actions/checkout@v7"}, {"uses": "OWNER/diagdist@main", "with": inputs}]
            job = {"runs-on": "ubuntu-24.04", "steps": steps}
        caller = tmp_path / "caller"
        shutil.rmtree(caller, ignore_errors=True)
        project = caller / inputs.get("working-directory", "")
        shutil.copytree(CHECKOUT / "tests/data/project", project)
        (caller / ".github/workflows").mkdir(parents=True)
        workflow = {
            "on": {"push": {}, "schedule": [{"cron": "0 4 * * *"}]},
            "permissions": {"contents": "read", "issues": "write"},
            "jobs": {"call": job},
        }
        (caller / ".github/workflows/ci.yml").write_text(json.dumps(workflow))
        shutil.copy(CHECKOUT / "example/finetune.py", project / "train.py")
        (project / "matrix.yaml").write_text(matrix)
        for words in ("init -q", "add .", "-c user.name=lab -c user.email=lab@localhost commit -qm start"):
            call("git", *words.split(), cwd=caller)
        tools = (
            programs("actions", "act", "actionlint", "shellcheck") / "act",
            built("wheelhouse", fill),
            python,
            programs("uv", "uv"),
        )
        run = execute(
            sys.executable,
            Path(__file__).with_name("act.py"),
            tmp_path,
            *tools,
            event,
            host="",
            patience=3600,
        )
        outcome = run.report
        if event == "push" and through != "audit":
            assert len(outcome["comments"]) == 1, (tmp_path / "act.log").read_text()[-5000:]
            assert outcome["comments"][0].splitlines()[1] in outcome["summary"]
        (tmp_path / "outcome.json").write_text(json.dumps(outcome, indent=2))
        return outcome

    return act


def test_all_green_on_real_torch_and_a_child_cannot_issue_commands(act):
    outcome = act(
        "os: ubuntu-24.04\npython: 3.11\ntorch: 2.13\nchecks: default\n",
        test='python -c "import diagdist, torch"; echo ::error::forged; test -z "$GITHUB_TOKEN"',
    )
    assert (outcome["code"], outcome["reports"], outcome["errors"]) == (0, 1, [])
    assert "Green: 1 cell" in outcome["summary"]


@pytest.mark.parametrize("through", ["workflow", "action"])
def test_a_passing_a_failing_an_expected_and_a_hanging_test(act, through):
    matrix = """
        os: ubuntu-24.04
        python: 3.11
        torch: 2.13
        checks: [collectives.common]
        install: pytest
        test: pytest tests
        test-timeout: 120
        expect: {test: "tests/test_ddp.py::test_known*"}
    """
    outcome = act(matrix, through, **{"working-directory": "library"})
    assert (outcome["code"], outcome["reports"], len(outcome["errors"])) == (1, 1, 2)
    assert all("file=library/tests/test_ddp.py,line=" in error for error in outcome["errors"])
    assert "Running pytest tests" in outcome["groups"]
    for text in (outcome["summary"], outcome["comments"][0]):
        assert "Test failed: `tests/test_ddp.py::test_average`" in text
        assert "Test hung: `tests/test_ddp.py::test_checkpoint`" in text
        assert "rank 0 waits in barrier(); rank 1 is in" in text


def test_the_action_examines_the_jobs_own_python(act):
    outcome = act("", "action", command="doctor")  # that Python has no torch
    assert (outcome["code"], outcome["reports"], len(outcome["errors"])) == (1, 1, 1)
    assert "torch-missing" in outcome["comments"][0]


def test_the_manuals_audit_step(act):
    outcome = act("", "audit")
    assert outcome["code"] == 1
    assert "replicas-diverged" in outcome["summary"] and "No GPU was tested" in outcome["summary"]


def test_a_failing_cell(act):
    outcome = act(BROKEN)
    assert (outcome["code"], outcome["reports"], len(outcome["errors"])) == (1, 1, 1)
    assert "Red: 1 cell, 1 failed" in outcome["summary"]
    assert "def import_torch" in outcome["comments"][0]


def test_an_expected_failure_on_a_self_hosted_runner(act):
    outcome = act(
        "include: {os: ubuntu-24.04, python: 3.11, torch: 3.0.1, runs-on: [self-hosted]}\nexpect: {cause: torch-shadowed}"
    )
    assert (outcome["code"], outcome["reports"]) == (0, 1)
    assert "1 failed as expected" in outcome["summary"]


def test_a_cell_that_dies_without_a_report(act, tmp_path):
    outcome = act(
        BROKEN + "expect: {cause: torch-shadowed}",
        test='touch "$SCRATCH/ran"; rm -r diagdist-reports; kill -9 $PPID',
    )
    assert (tmp_path / "ran").exists()
    assert (outcome["code"], outcome["reports"]) == (1, 0)
    assert "its job left no report" in outcome["summary"]


def test_an_empty_plan(act):
    outcome = act(BROKEN + "exclude: {os: ubuntu-*}")
    assert (outcome["code"], outcome["reports"]) == (1, 0)
    assert "no cell is left to run" in outcome["summary"]


def test_a_scheduled_run_opens_one_issue_and_closes_it(act):
    watched = {"event": "schedule", "open-issue": True}
    for _ in range(2):
        [issue] = act(BROKEN, **watched)["issues"]
        assert (issue["state"], "def import_torch" in issue["body"]) == ("open", True)
    outcome = act(BROKEN + "allow-failure: [{torch: 3.0.1}]", **watched)
    assert (outcome["code"], [issue["state"] for issue in outcome["issues"]]) == (0, ["closed"])
