import ast
import json
import sys

import pytest
from harness import diagdist, execute, linux_only, posix_only, sabotaged_python, variant

from diagdist.checking import reproducers
from diagdist.model.report import Environment, Result
from diagdist.probes import CHECKS
from diagdist.probes.check import Live

LIVE = [check.id for check in CHECKS.values() if isinstance(check.how, Live)]
ENVIRONMENT = Environment("Linux", "3.11.7", "2.13.0")


def written(folder, check_id, timeout=60, **fields):
    result = Result(id=check_id, status="fail", summary="word " * 80, **fields)
    path = folder / f"{check_id}.py"
    path.write_text(reproducers.source(result, {}, ENVIRONMENT, timeout))
    return path


def test_every_reproducer_is_short_clean_and_standalone(tmp_path):
    pytest.importorskip("ruff")
    crowded = {"variables": {f"GLOO_{name}": "1" for name in "ABCDE"}, "limits": {"RLIMIT_NOFILE": 16}}
    for check_id in LIVE:
        text = written(tmp_path, check_id, **crowded).read_text()
        assert len(text.splitlines()) <= 100, check_id
        nodes = ast.walk(ast.parse(text, feature_version=(3, 8)))
        imported = {
            (getattr(n, "module", None) or n.names[0].name).partition(".")[0]
            for n in nodes
            if isinstance(n, ast.Import | ast.ImportFrom)
        }
        assert imported - sys.stdlib_module_names <= {
            "torch",
            "torch_xla",
            check_id.removeprefix("libraries."),
        }
    for rules in ([], ["--select=E,F,W,I,B", "--line-length=125"]):
        lint = execute(
            sys.executable,
            "-m",
            "ruff",
            "check",
            "--isolated",
            "--no-cache",
            "--output-format=concise",
            *rules,
            tmp_path,
        )
        assert lint.code == 0, lint.out


@pytest.mark.parametrize("check_id", LIVE)
def test_a_reproducer_calls_its_own_functions_rightly(check_id, tmp_path):
    tree = ast.parse(written(tmp_path, check_id).read_text())
    functions = {node.name: node.args for node in tree.body if isinstance(node, ast.FunctionDef)}
    calls = [n for n in ast.walk(tree) if isinstance(n, ast.Call) and ast.unparse(n.func) in functions]
    assert calls
    for call in calls:
        takes = functions[call.func.id]
        assert 0 <= len(takes.args) - len(call.args) <= len(takes.defaults) + len(call.keywords), call.func.id


@linux_only
@pytest.mark.parametrize(
    "check_id",
    [
        "host.loopback",
        "rendezvous.env",
        variant("launch.two-agents"),
        variant("failure.torchrun"),
        "signals.sigterm",
    ],
)
@pytest.mark.torch
def test_each_kind_of_launcher_passes_on_a_healthy_torch(check_id, tmp_path):
    run = execute(sys.executable, written(tmp_path, check_id))
    assert run.code == 0, run.out + run.err


@posix_only
@pytest.mark.torch
def test_a_reproducer_bounds_its_hang_and_leaves_nothing(tmp_path):
    python = sabotaged_python(tmp_path, "dist.all_reduce = lambda _: time.sleep(9999)")
    run = execute(python, written(tmp_path, "launch.static", timeout=4))
    assert run.code
    assert "Timeout" in run.err


@linux_only
@pytest.mark.torch
@pytest.mark.variant
def test_repro_carries_the_setting_that_triggers_the_failure(tmp_path):
    path = tmp_path / "repro.py"
    assert (
        diagdist("repro", "rendezvous.file", "--out", path, variables={"GLOO_SOCKET_IFNAME": "eth9"}).code
        == 0
    )
    run = execute(sys.executable, path)
    assert run.code
    assert "Unable to find address for: eth9" in run.err


def test_a_strangers_report_gives_only_data(tmp_path):
    attack = '"""\n\r\x0cimport os; os.system("touch pwned") # coding: utf-7'
    variables = {
        "LD_PRELOAD": "e.so",
        "PYTHONPATH": ".",
        "NCCL_NET_PLUGIN": "e",
        "PYTHON_EXEC": "e",
        "GLOO_X": attack,
        "USE_LIBUV": "1",
    }
    result = {
        "id": "launch.static",
        "status": "fail",
        "summary": attack,
        "variables": variables,
        "world_size": 10**9,
    }
    result |= {"limits": {attack: 1}, "reproducer": {"source": attack}}
    report = {
        "schema": 1,
        "environment": {"os": attack, "python": attack, "torch": attack},
        "results": [result],
    }
    (tmp_path / "report.json").write_text(json.dumps(report))
    code = ast.unparse(ast.parse(diagdist("repro", "launch.static", "--report", tmp_path).out))
    assert [name for name in [*variables, "pwned"] if name in code] == ["USE_LIBUV"]
    assert "WORLD_SIZE = 2\n" in code
    assert diagdist("repro", "store.tcp", "--report", tmp_path).refused("no result for store.tcp")


def test_repro_refuses_what_it_cannot_do(tmp_path):
    (tmp_path / "mine.py").write_text("precious")
    assert diagdist("repro", "store.tcp", "--out", tmp_path / "mine.py").refused("not written by diagdist")
    assert diagdist("repro", "store.tpc").refused("did you mean store.tcp")
    assert diagdist("repro", "host.port").refused("no reproducer")
