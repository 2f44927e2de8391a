import itertools
import json
import sys

import pytest
from harness import CHECKOUT, diagdist, execute
from servers import add_wheel, serving_folder

from diagdist.errors import UsageError
from diagdist.matrix import plan

CLEAN = 'os: [ubuntu-24.04]\npython: ["3.10"]\ntorch: ["2.10"]\n'
BOMB = "os: &a0 [x, x, x]\n" + "".join(f"k{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "matrix.yaml").write_bytes(text.encode(encoding))
        return plan.load(tmp_path / "matrix.yaml")

    return load


def test_axes_exclusions_inclusions_and_missing_wheels(load):
    matrix = load("""
os: [ubuntu-24.04, macos-15-intel]
python: [3.9, 3.12]
torch: [2.2, latest, nightly, 2.40]
exclude: [{os: macos-*, python: 3.9, reason: too old}, {torch: ">=2.30,<3", python: 3.9}, {os: windows-*}]
include: {os: ubuntu-24.04, python: 3.12, torch: latest, runs-on: [self-hosted, GPU], gpus: 2}
""")
    assert [cell.id.removeprefix("ubuntu-24.04-") for cell in matrix.cells] == [
        *("py3.9-torch2.2.2", "py3.9-torch-latest"),
        *("py3.12-torch2.2.2", "py3.12-torch-latest", "py3.12-torch-nightly", "py3.12-torch2.40"),
        *(f"macos-15-intel-py3.12-torch{torch}" for torch in ("2.2.2", "-latest", "2.40")),
        "py3.12-torch-latest-2gpu-self-hosted-gpu",
    ]
    assert matrix.dropped["macos-15-intel-py3.9-torch2.2.2"] == "excluded: too old"
    assert "no wheel for Python 3.9" in matrix.dropped["ubuntu-24.04-py3.9-torch-nightly"]
    assert [warning.partition(", ")[2] for warning in matrix.warnings] == [
        "line 5: this rule matches no cell"
    ]
    assert matrix.cells[-1].as_json()["runs-on"] == ["self-hosted", "GPU"]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("OS: Ubuntu-24.04\npython: 3.10\ntorch: 2.10\n", "utf-8"),
        (CLEAN.replace("\n", "\r\n"), "utf-8-sig"),
        (CLEAN, "utf-16"),
        (f"---\n# caf\u00e9\n{CLEAN}exclude:\n", "cp1252"),
    ],
)
def test_an_ordinary_file_gives_the_same_plan(load, text, encoding):
    assert load(text, encoding) == load(CLEAN) == plan.Matrix([plan.Cell("ubuntu-24.04", "3.10", "2.10.0")])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "exlude: []", "line 4: unknown key 'exlude'; did you mean exclude"),
        (CLEAN + "Python: 3.11", "line 4: the key 'python' is repeated"),
        (CLEAN.replace("3.10", "3.1"), "line 2: .* did you mean 3.10"),
        (CLEAN.replace("2.10", "lastest"), "line 3: .* did you mean latest"),
        (CLEAN.replace("2.10", "2.4.7"), "line 3: there is no torch 2.4.7; did you mean 2.4.1"),
        (CLEAN.replace("ubuntu", "ubunto"), "line 1: .* did you mean ubuntu-24.04"),
        (CLEAN.replace("2.10", "1.9.0"), "line 1: no cell is left .* no wheel"),
        (CLEAN + "expect: {cause: libuv-not-build}", "line 4: .* did you mean libuv-not-built"),
        (CLEAN + "exclude:\n- torch: >=2.4", "line 5: .* quote a value"),
        (CLEAN + "include: [{os: macos-15}]", "line 4: no python is given"),
        (
            CLEAN.replace('"2.10"', ", ".join(f"3.{n}.{m}" for n in range(20) for m in range(20))),
            "more than 256 cells",
        ),
        (BOMB, r"line \d: expands, with its aliases"),
        ("os: " + "[" * 5000, "line 1: is nested deeper"),
        ("os: &a [*a]\npython: 3.12\ntorch: latest", "line 1: one value is wanted"),
        ("", "is empty"),
        (CLEAN + "checks: ful", "line 4: .* did you mean full"),
        (CLEAN + "checks:\n- store\n- launch.statik", "line 6: .* did you mean launch.static"),
        (CLEAN + "checks: [default, store]", "line 4: default cannot be part of a list"),
        (CLEAN + "checks: []", "line 4: .* write full, default, none"),
        (CLEAN + "shell: bsah", "line 4: .* did you mean bash"),
        (CLEAN + "shell: powershell", "line 4: .* did you mean pwsh"),
        (CLEAN + "env: A=1", "line 4: `NAME: value` pairs are wanted"),
        (CLEAN + "env:\n  A: 1\n  B-C: 2", "line 6: 'B-C' is not the name of a variable"),
        (CLEAN + "env: {A: {b: 1}}", "line 4: A takes a value or a list"),
        (CLEAN + "setup: echo note: this", "line 4: not valid YAML: .* quote"),
        (CLEAN + "setup:\n- run: make", "line 5: one value is wanted here; quote"),
        (CLEAN + "expect: {tests: a.py}", "line 4: .* did you mean test"),
        (CLEAN + "expect: {test: test_join}", r'line 4: .* did you mean "\*::test_join"'),
        (CLEAN + "expect: {test: 'a.py:test_b'}", "line 4: .* did you mean a.py::test_b"),
        ("\0\0\0\0\1", "not a text file"),
    ],
    ids=itertools.count(),
)
def test_a_mistake_is_named_with_its_line(load, text, message):
    with pytest.raises(UsageError, match=message):
        load(text)


def test_a_range_takes_a_series_as_a_whole(load):
    matrix = load(CLEAN.replace('"2.10"', "2.3, 2.4, 2.5") + 'exclude: [{torch: ">2.4"}, {torch: "<=2.3"}]')
    assert [cell.torch for cell in matrix.cells] == ["2.4.1"]


def test_init_writes_a_working_matrix_and_overwrites_nothing(tmp_path):
    assert diagdist("matrix", "init", cwd=tmp_path).code == 0
    assert (tmp_path / ".github/workflows/diagdist.yml").exists()
    run = diagdist("matrix", "plan", "--format=json", cwd=tmp_path)
    assert (run.err, list(json.loads(run.out)["include"][0])) == ("", ["id", "os", "python", "torch"])
    assert diagdist("matrix", "init", cwd=tmp_path).refused("already exists")
    assert "distributed" in execute(sys.executable, "-m", "nox", "--list", cwd=tmp_path).out
    (tmp_path / "matrix.yaml").unlink()
    (tmp_path / "noxfile.py").write_text("mine")
    assert "add_nox_sessions()" in diagdist("matrix", "init", cwd=tmp_path).out
    assert (tmp_path / "noxfile.py").read_text() == "mine"


def test_our_own_matrix_has_no_dead_rule():
    matrix = plan.load(CHECKOUT / "matrix.yaml")
    assert (matrix.warnings, matrix.dropped) == ([], {})


def test_refresh_teaches_the_plan_a_new_release(load, tmp_path):
    add_wheel(tmp_path / "index", "torch", "2.40.1+cpu", "cp310-cp310-manylinux_2_28_x86_64")
    with serving_folder(tmp_path / "index") as url:
        assert diagdist("matrix", "refresh", "--index", url, cwd=tmp_path).code == 0
    assert load(CLEAN.replace("2.10", "2.40")).cells[0].torch == "2.40.1"
