"""A green cell proves what it tested."""

import shlex
import sys

import pytest
from cells import PYTEST, failures, shown
from harness import CHECKOUT, posix_only

from diagdist.matrix import hangs
from diagdist.report import boundary, grid, markdown

pytestmark = posix_only
PYTHON = "{}.{}".format(*sys.version_info)
UNITTEST = "python -m unittest test_it"
PASSES, FAILS = "def test_a(): pass", "def test_a(): assert False"


def problems(report):
    return {result.test or result.id: result.status for result in report.results if result.is_problem}


@pytest.fixture
def another_torch(tmp_path):
    (tmp_path / "other/torch").mkdir(parents=True)
    (tmp_path / "other/torch/__init__.py").write_text("__version__ = '2.4.1+cpu'")
    return "PYTHONPATH=$PYTHONPATH:other"


@pytest.mark.parametrize(
    "tests",
    [
        "import torch\ndef test_a(): pass",
        "import os\ndef test_a(): assert not os.system('python -c \"import torch\"')",
    ],
    ids=["the runner", "its child"],
)
def test_tests_that_import_another_torch_are_red(cell, another_torch, tests):
    report = cell(tests, command=f"{another_torch} {PYTEST}", own=(PYTHON, "2.13.0"))
    assert (grid.state(report), report.cell.tested.torch) == ("FAIL", "2.4.1+cpu")
    assert "imported torch 2.4.1+cpu in" in shown(report) and "`test: python -m pytest`" in shown(report)
    assert grid.state(cell(tests, command=f"{another_torch} {PYTEST}", own=(PYTHON, "2.4.1"))) == "warn"


def test_tests_on_another_python_are_red(cell):
    assert f"ran on Python {PYTHON} in" in shown(cell(PASSES, own=("3.99", "2.13.0")))


def test_tests_that_run_out_of_sight_are_red(cell):
    """As under tox, which passes on few variables."""
    report = cell(PASSES, command=f"env -i {shlex.quote(sys.executable)} -m pytest -q")
    assert problems(report) == {"matrix.torch": "fail"}


SKIPS = """
    import unittest
    class Tests(unittest.TestCase):
        @unittest.skip("needs two GPUs")
        def test_a(self): pass
"""


@pytest.mark.parametrize(
    ("tests", "command", "words"),
    [
        (SKIPS, PYTEST, "1 test skipped, and none ran: needs two GPUs"),
        (SKIPS, f"{UNITTEST} || true", "1 test skipped, and none ran: needs two GPUs"),
        ("import pytest\npytest.importorskip('absent')", f"{PYTEST} | cat", "could not import 'absent'"),
        ("", f"{PYTEST} | cat", "ran no test"),
        (PASSES, f"{PYTEST} --no-such-flag | cat", "ran no test"),
    ],
)
def test_a_cell_in_which_no_test_ran_is_red(cell, tests, command, words):
    report = cell(tests, command=command)
    assert (grid.state(report), words in shown(report)) == ("FAIL", True)


def test_a_test_that_one_release_skips_is_shown(cell):
    old = cell(f"{PASSES}\ndef test_b(): pass", torch="2.8.0")
    new = cell(f"import pytest\n{PASSES}\ndef test_b(): pytest.skip('no FSDP1')", torch="2.9.0")
    assert "Skipped on torch 2.9.0, and run on 2.8.0: test_it.py::test_b (no FSDP1)" in shown(old, new)
    assert "Skipped on" not in shown(new, new)


@pytest.mark.parametrize(
    ("tests", "command"),
    [
        (FAILS, f"{PYTEST} | tee log"),
        (FAILS, f"{PYTEST} || true"),
        (FAILS, f"{PYTEST} || {PYTEST} || true"),
        ("import os\ndef test_b(): pass\ndef test_a(): os._exit(0)", PYTEST),
        ("import os\ndef test_b(): pass\ndef test_a(): os.abort()", f"{PYTEST} | cat"),
        (
            "import os\ndef test_a(): assert not os.path.exists('x'); open('x', 'w')",
            f"{PYTEST}; {PYTEST} | cat",
        ),
    ],
)
def test_a_last_outcome_that_is_a_failure_is_red_whatever_the_exit_code(cell, tests, command):
    assert problems(cell(tests, command=command))["test_it.py::test_a"] == "fail"


def test_a_pytest_that_breaks_off_behind_a_pipe_is_red(cell):
    report = cell(f"{PASSES}\nimport pytest", command=f"{PYTEST}; {PYTEST} no_such_file.py | cat")
    assert (grid.state(report), "pytest exited with code 4" in shown(report)) == ("FAIL", True)


@pytest.mark.parametrize("matrix", [f"test: {PYTEST} || {PYTEST}", f"test: ['{PYTEST} || true', '{PYTEST}']"])
def test_a_test_that_passes_when_it_is_run_again_is_a_warning(cell, matrix):
    report = cell("import os\ndef test_a(): assert os.path.exists('x') or open('x', 'w').close()", matrix)
    assert (grid.state(report), problems(report)["test_it.py::test_a"]) == ("warn", "warn")


def test_a_rule_that_names_its_error_accepts_no_other(cell):
    def state(error, rule):
        report = cell(f"def test_a(): raise {error}", f"expect: {{test: '*::test_a'{rule}}}")
        return grid.state(report), "accepts any error" in shown(report)

    assert state("KeyError('rank')", "") == ("expected", True)
    assert state("KeyError('rank')", ", error: KeyError") == ("expected", False)
    assert state("OSError('disk')", ", error: KeyError") == ("FAIL", False)


def test_a_rule_that_matches_no_test_is_reported(cell):
    report = cell(PASSES, "expect: {test: '*::test_renamed'}\nneeds-ranks: tests/gone")
    assert "no test matches *::test_renamed (" in shown(report) and "tests/gone (" in shown(report)


def test_unittest_has_a_result_for_each_test(cell):
    tests = """
        import subprocess, sys, unittest
        class Tests(unittest.TestCase):
            def test_passes(self):
                if "inner" not in sys.argv[-1]:
                    subprocess.run([sys.executable, "-m", "unittest", "-k", "inner", "test_it"])
            def test_fails(self):
                self.assertEqual(1, 2)
            def test_parts(self):
                with self.subTest(size=2):
                    raise KeyError("size")
            @unittest.skipUnless("inner" in sys.argv, "only inside")
            def test_inner(self):
                self.fail()
    """
    report = cell(tests, command=UNITTEST)
    found = {name: (result.line, result.summary) for name, result in failures(report).items()}
    assert found == {
        "test_it.py::Tests::test_fails": (7, "AssertionError: 1 != 2"),
        "test_it.py::Tests::test_parts": (10, "KeyError: 'size'"),
    }
    assert "1 passed, 2 failed, 1 skipped in" in shown(report)


@pytest.mark.parametrize("options", ["", ", capture_output=True"])
def test_a_launch_that_fails_shows_its_rank_and_error(cell, options):
    log = CHECKOUT / "tests/data/logs/exception-2.13.0.log"
    tests = f"import subprocess\ndef test_a(): subprocess.run('cat {log} >&2; exit 1', shell=True, check=True{options})"
    [result] = failures(cell(tests)).values()
    assert (result.rank, result.summary) == (1, "in rank 1 of its launch: AssertionError: the loss is nan")


def test_the_grid_bisects_a_test_with_its_commands_variables(cell):
    cells = [
        cell(text, command=f"RUN_SLOW=1 {PYTEST}", torch=torch)
        for text, torch in ((PASSES, "2.5.1"), (FAILS, "2.9.0"))
    ]
    merged = grid.merge(cells)
    [command] = boundary.bisect_commands(grid.groups(merged)[0], merged)
    assert command.endswith(f"--test test_it.py::test_a -- RUN_SLOW=1 {PYTEST}")


CROSSING = """
    import multiprocessing, os, subprocess, sys, pytest, torch, torch.distributed as dist
    fork = multiprocessing.get_context("fork")

    def join(rank, size, store):
        dist.init_process_group("gloo", store=dist.FileStore(str(store), size), rank=rank, world_size=size)

    def on_ranks(work, sizes, folder):
        def run(rank, size):
            join(rank % size, size, folder / f"store{rank // size}")
            work()
        ranks = [fork.Process(target=run, args=pair) for pair in enumerate(sizes)]
        [rank.start() for rank in ranks], [rank.join() for rank in ranks]
        assert not any(rank.exitcode for rank in ranks)

    def reduce():
        dist.all_reduce(torch.ones(1))

    def test_three(tmp_path): on_ranks(reduce, [3] * 3, tmp_path)
    def test_two_jobs_of_one(tmp_path): on_ranks(reduce, [1, 1], tmp_path)
    def test_no_call(tmp_path): on_ranks(lambda: __import__("time").sleep(1), [2, 2], tmp_path)
    def test_from_native_code(tmp_path):
        ops = torch.ops._c10d_functional
        on_ranks(lambda: ops.wait_tensor(ops.all_reduce(torch.ones(1), "sum", "0")), [2, 2], tmp_path)
    def test_no_group(): pass
    def test_ranks_that_never_meet():
        rank = fork.Process(target=os.environ.update, kwargs={"RANK": "0", "WORLD_SIZE": "2"})
        rank.start(), rank.join()

    @pytest.fixture(scope="module")
    def pool(tmp_path_factory):
        store, meeting = tmp_path_factory.mktemp("pool") / "store", fork.SimpleQueue()
        [meeting.put(rank) for rank in (0, 1)]
        with fork.Pool(2, lambda: join(meeting.get(), 2, store)) as workers:
            yield workers
    def work(_): reduce()
    def test_pool_starts(pool): pool.map(work, range(2), 1)
    def test_pool_rests(pool): pass
    def test_pool_again(pool): pool.map(work, range(2), 1)

    @pytest.mark.distributed(reuse=True)
    def test_marked(): reduce()
    @pytest.mark.distributed(reuse=True)
    def test_marked_and_alone(): pass
"""


@pytest.mark.torch
def test_each_test_has_the_most_ranks_that_exchanged_data(cell):
    report = cell(CROSSING, "needs-ranks: ['*::test_three', '*::test_no_*']")
    ranks = {
        name.partition("::test_")[2]: count for name, count in report.cell.tested.ranks.items() if count > 1
    }
    assert ranks == {"three": 3, "from_native_code": 2, "pool_starts": 2, "pool_again": 2, "marked": 2}
    assert problems(report) == {
        "test_it.py::test_no_call": "fail",
        "test_it.py::test_no_group": "fail",
        "matrix.groups": "warn",
    }
    [alone] = [result.log.split() for result in report.results if result.id == "matrix.groups"]
    assert alone == ["test_it.py::test_ranks_that_never_meet", "test_it.py::test_two_jobs_of_one"]
    assert "5 tests crossed ranks" in markdown.render(grid.merge([report]))


@pytest.mark.torch
def test_the_grid_offers_to_reduce_only_a_test_that_has_the_marker(cell):
    tests = """
        import pytest
        @pytest.mark.distributed(world_size=2)
        def test_marked(): raise KeyError
        def test_plain(): raise ValueError
    """
    merged = grid.merge([cell(tests, command=f"RUN_SLOW=1 {PYTEST}")])
    commands = [command for group in grid.groups(merged) for command in boundary.reduce_commands(group)]
    assert commands == [
        "diagdist reduce --out reduced -- env RUN_SLOW=1 python -m pytest test_it.py::test_marked"
    ]


def test_a_cell_in_which_no_test_crossed_ranks_warns(cell, another_torch):
    report = cell(f"import torch\n{PASSES}", command=f"{another_torch} {PYTEST}", own=(PYTHON, "2.4.1"))
    assert (problems(report), "0 tests crossed ranks" in shown(report)) == ({"matrix.ranks": "warn"}, True)


DEADLOCKS = (
    CROSSING.partition("    def test_three")[0]
    + """
    def test_deadlock(tmp_path):
        on_ranks(lambda: dist.recv(torch.ones(1), 1 - dist.get_rank()), [2, 2], tmp_path)
    def test_late_rank(tmp_path):
        on_ranks(lambda: (__import__("time").sleep(22 * dist.get_rank()), reduce()), [2, 2], tmp_path)
"""
)


@pytest.mark.torch
@pytest.mark.parametrize("flags", [pytest.param("", marks=pytest.mark.variant), "-n 2"])
def test_a_deadlock_is_ended_and_the_suite_goes_on(cell, monkeypatch, flags):
    monkeypatch.setattr(hangs, "DEADLOCK_SECONDS", 4)
    report = cell(DEADLOCKS, command=f"{PYTEST} {flags}")
    [(name, result)] = failures(report).items()
    assert (name, result.details["diagnosis"]) == ("test_it.py::test_deadlock", "p2p-deadlock")
    assert (report.cell.tested.passed, "Test hung" in shown(report)) == (1, True)
