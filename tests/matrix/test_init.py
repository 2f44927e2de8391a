"""`diagdist matrix init` reads the project."""

import shutil
import subprocess
import sys

import pytest
from harness import diagdist, execute

from diagdist.matrix import plan, project

USES_IT = "import torch.distributed as dist"
PEP_621 = """
[project]
name = "mine"
requires-python = ">=3.11,<3.13"
dependencies = ["torchvision", "torch >=2.2,<2.8"]
optional-dependencies = {docs = [], dev = [], test = []}
"""
GROUPS = """
[project]
name = "mine"
[dependency-groups]
base = ["pytest>=8", "torch"]
test = ["hypothesis", {include-group = "base"}]
"""
POETRY = """
[tool.poetry.dependencies]
python = "^3.12"
torch = {version = "^2.6", source = "cpu"}
[tool.poetry.group.dev.dependencies]
expecttest = "*"
"""
SETUP_PY = """
raise SystemExit("it must not be run")
extras["testing"] = []
setup(python_requires=">=3.10.0", install_requires=["torch>=2.0.0"], extras_require=extras)
"""
SETUP_CFG = "[metadata]\nname = mine\n[options]\ninstall_requires =\n  torch~=2.5.0\n[options.extras_require]\ntests = a"


def write(folder, texts):
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        ({"pyproject.toml": PEP_621}, (">=3.11,<3.13", "<2.8,>=2.2", [".[test]", "pytest"])),
        ({"pyproject.toml": GROUPS}, ("", "", [".", "hypothesis", "pytest>=8"])),
        ({"pyproject.toml": POETRY}, (">=3.12,<4", "<3,>=2.6", [".", "expecttest", "pytest"])),
        ({"setup.py": SETUP_PY}, (">=3.10.0", ">=2.0.0", [".[testing]", "pytest"])),
        ({"setup.cfg": SETUP_CFG}, ("", "~=2.5.0", [".[tests]", "pytest"])),
        (
            {"requirements.txt": "torch==2.4.1+cpu  # pinned", "requirements-dev.txt": ""},
            ("", "==2.4.1", ["-r requirements.txt", "-r requirements-dev.txt", "pytest"]),
        ),
        ({"pyproject.toml": "[project", "setup.py": "print 1"}, ("", "", [".", "pytest"])),
    ],
)
def test_what_a_project_declares(texts, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, texts)
    assert tuple(vars(project.read()).values()) == expected


def test_the_first_matrix_runs_the_distributed_tests_on_the_ends_of_the_ranges(tmp_path):
    tests = {
        "tests/ddp/test_a.py": USES_IT,
        "tests/test_b.py": "Trainer(strategy='ddp')",
        "tests/test_c.py": "",
    }
    write(tmp_path, {"pyproject.toml": PEP_621, "src/mine/test_script.py": USES_IT, **tests})
    run = diagdist("matrix", "init", cwd=tmp_path)
    assert "3.11, 3.12 (the ends of >=3.11,<3.13)" in run.out and "2 of 3 test files use" in run.out
    matrix = plan.load(tmp_path / "matrix.yaml")
    assert (matrix.test, matrix.checks.level) == (["python -m pytest tests/test_b.py tests/ddp"], "default")
    assert ({cell.torch for cell in matrix.cells}, matrix.warnings) == ({"2.2.2", "2.7.1"}, [])


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_git_ignores_the_reports(tmp_path):
    diagdist("matrix", "init", cwd=tmp_path)
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    assert subprocess.run(["git", "check-ignore", "-q", "diagdist-reports/a"], cwd=tmp_path).returncode == 0


def test_two_test_files_may_have_one_name(tmp_path):
    write(tmp_path, dict.fromkeys(["cpu/a_test.py", "gpu/a_test.py"], f"# {USES_IT}\ndef test_a(): pass"))
    diagdist("matrix", "init", cwd=tmp_path)
    [command] = plan.load(tmp_path / "matrix.yaml").test
    assert "2 passed" in execute(sys.executable, *command.split()[1:], cwd=tmp_path).out


@pytest.mark.parametrize(
    ("python", "torch", "kept"),
    [("3.12", "2.7", 1), ("3.12", "latest", 1), ("3.12", "2.6", 0), ("3.10", "2.9", 0)],
)
def test_windows_on_arm_has_wheels_in_pytorchs_own_index(python, torch, kept, tmp_path):
    write(tmp_path, {"matrix.yaml": f"os: [windows-11-arm, ubuntu-24.04]\npython: {python}\ntorch: {torch}"})
    assert len(plan.load(tmp_path / "matrix.yaml").cells) == 1 + kept
