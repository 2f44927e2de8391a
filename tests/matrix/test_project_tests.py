"""A cell's `test` commands, run by the real pytest in this environment."""

import os
import shutil
import sys
import time
from dataclasses import replace

import pytest
from cells import HEALTHY, PYTEST, failures, shown
from harness import CHECKOUT, posix_only

from diagdist.matrix import commands, recording
from diagdist.model.report import Cause, Result
from diagdist.report import compare, grid, markdown

TESTS = """
    import os, pytest
    def test_passes(): pass
    @pytest.mark.parametrize("backend", ["gloo", "mpi"])
    def test_join(backend):
        assert backend == "gloo"
    def test_last():
        assert not os.path.exists("regression"), "a new regression"
"""


@pytest.fixture
def time_is_up_when(monkeypatch):
    """Let the deadline pass once a condition holds, however slow the machine."""

    def arrange(condition):
        class Clock:
            @staticmethod
            def monotonic():
                return time.monotonic() + (10**6 if condition() else 0)

        monkeypatch.setattr(commands, "time", Clock)
        monkeypatch.setattr(recording, "time", Clock)

    return arrange


def seen_for_a_while(*paths):
    """A condition: the files have been there long enough for the events before them to be read."""
    looks = []

    def condition():
        if all(path.exists() for path in paths):
            looks.append(1)
        return len(looks) > 40

    return condition


@pytest.mark.parametrize("flags", ["", "-n 2", "-x --tb=no -q"])
def test_a_failing_test_is_named_with_its_line(cell, flags):
    report = cell(TESTS, command=f"{PYTEST} {flags}")
    [(name, result)] = failures(report).items()
    assert (name, result.file, grid.state(report)) == ("test_it.py::test_join[mpi]", "test_it.py", "FAIL")
    assert result.line == 5 or "--tb=no" in flags
    assert "assert 'mpi' == 'gloo'" in result.summary
    assert [group.finding.heading for group in grid.groups(grid.merge([report]))] == [f"Test failed: {name}"]


@pytest.mark.parametrize("pattern", ["test_it.py::test_join", "*::test_j*", "test_it.py::test_join[mpi]"])
def test_an_expected_test_hides_no_other_and_stops_nothing(cell, pattern, tmp_path):
    matrix = f'expect: {{test: "{pattern}"}}\ntest: |\n  {PYTEST} -x\n  echo done >later-line'
    assert grid.state(cell(TESTS, matrix)) == "expected"
    assert (tmp_path / "later-line").exists()
    (tmp_path / "regression").touch()
    red = cell(TESTS, matrix)
    assert grid.state(red) == "FAIL"
    assert [red.cell.expected] == [(failures(red)["test_it.py::test_join[mpi]"].id,)]


def test_an_expected_test_that_passes_is_fixed_and_one_that_is_skipped_is_not(cell):
    matrix = "expect: {test: test_it.py::test_a}"
    assert grid.state(cell("def test_a(): pass", matrix)) == "fixed"
    assert (
        grid.state(cell("import pytest\ndef test_a(): pytest.skip()\ndef test_b(): pass", matrix)) == "warn"
    )


def test_a_broad_rule_stays_green_and_says_what_it_hides(cell, tmp_path):
    (tmp_path / "regression").touch()
    report = cell(TESTS, "expect: {check: matrix.test}")
    assert grid.state(report) == "expected"
    assert "keeps 2 failures green: test_it.py::test_join[mpi], test_it.py::test_last" in shown(report)


def test_each_test_has_its_own_boundary_and_different_errors_stay_apart(cell):
    old = cell("def test_a(): pass\ndef test_b(): {}['key']\n", torch="2.7.1")
    middle = cell("def test_a(): assert 1 == 2\ndef test_b(): 1 / 0\n", torch="2.8.0")
    new = cell("def test_a(): assert 3 == 2\ndef test_b(): pass\n", torch="2.9.0")
    words = shown(old, middle, new)
    assert "test_it.py::test_a Where passes on 2.7.1, fails from 2.8.0" in words
    assert "test_it.py::test_b Where fails on 2.7.1, passes from 2.9.0" in words
    assert "test_it.py::test_b Where fails on 2.8.0, passes from 2.9.0" in words
    changes = {(change.kind, change.name) for change in compare.against(new, old).changes}
    assert changes == {("newly failing", "test_it.py::test_a"), ("newly fixed", "test_it.py::test_b")}


def test_different_failures_of_a_command_without_pytest_stay_apart(cell):
    errors = {"2.7.1": "KeyError(1)", "2.8.0": "KeyError(2)", "2.9.0": "OSError(1)"}
    cells = [cell(f"raise {error}", command="python test_it.py", torch=v) for v, error in errors.items()]
    assert [len(group.cell_ids) for group in grid.groups(grid.merge(cells))] == [2, 1]


@pytest.mark.torch
def test_a_hang_is_named_with_every_ranks_stack_after_the_failures_before_it(cell, tmp_path, time_is_up_when):
    source = (CHECKOUT / "tests/data/project/tests/test_ddp.py").read_text()
    source = source.replace("    if rank == 1:", '    open(f"saving{rank}", "w").close()\n    if rank == 1:')
    time_is_up_when(seen_for_a_while(tmp_path / "saving0", tmp_path / "saving1"))
    report = cell(source, "expect: {test: '*::test_known_bug'}", f'{PYTEST} -k "not test_sum"')
    found = {name.partition("::")[2]: result for name, result in failures(report).items()}
    assert set(found) == {"test_average", "test_known_bug", "test_checkpoint"}
    assert found["test_average"].summary.startswith("in process 1: AssertionError: the sum was not divided")
    assert "mean == 1" in source.splitlines()[found["test_average"].line - 1]
    hang = found["test_checkpoint"]
    assert (hang.rank, [item.process for item in hang.evidence]) == (1, ["rank 0", "rank 1", "pytest"])
    assert "rank 0 waits in barrier(); rank 1 is in `time.sleep(100_000)`" in hang.summary
    comment = markdown.render(grid.merge([report]))
    assert "Test hung: `test_it.py::test_checkpoint`" in comment and "in save_checkpoint" in comment


def test_an_expected_hang_is_red_if_it_keeps_tests_from_running(cell, tmp_path, time_is_up_when):
    time_is_up_when(seen_for_a_while(tmp_path / "began"))
    tests = "import time\ndef test_a(): open('began', 'w').close(); time.sleep(9999)\ndef test_b(): pass"
    report = cell(tests, "expect: {test: test_it.py::test_a}")
    assert (grid.state(report), "1 test never began" in shown(report)) == ("FAIL", True)


@pytest.mark.parametrize("method", [pytest.param("signal", marks=posix_only), "thread"])
@pytest.mark.torch
def test_a_hang_that_pytest_timeout_ends_has_its_stack_too(cell, method):
    tests = "import time\ndef test_a():\n    time.sleep(9999)"
    report = cell(tests, command=f"{PYTEST} --timeout=8 --timeout-method={method}")
    assert "Test hung: test_it.py::test_a" in shown(report)
    assert "pytest is in `time.sleep(9999)`" in shown(report)


@pytest.mark.parametrize(
    ("tests", "name", "words"),
    [
        ("import os\ndef test_a(): os._exit(7)", "test_it.py::test_a", "exited with code 7"),
        ("import missing_module", "test_it.py", "could not be collected: ModuleNotFoundError"),
        (
            "def test_a(no_fixture): pass",
            "test_it.py::test_a",
            "in its set-up: fixture 'no_fixture' not found",
        ),
    ],
)
def test_other_ways_to_fail(cell, tests, name, words):
    assert words in failures(cell(tests))[name].summary


def test_a_pytest_inside_a_test_is_not_taken_for_the_projects(cell, tmp_path):
    (tmp_path / "inner.py").write_text("def test_inner(): assert False")
    tests = """
        import os, subprocess, sys
        def test_outer():
            assert "PYTEST_PLUGINS" not in os.environ
            assert subprocess.run([sys.executable, "-m", "pytest", "inner.py"]).returncode == 1
    """
    report = cell(tests, "env: {}", f"{PYTEST} test_it.py")
    assert (grid.state(report), failures(report)) == ("warn", {})


def test_an_expected_test_does_not_excuse_what_else_fails_the_command(cell):
    report = cell(TESTS, "expect: {test: '*::test_join'}", f'{PYTEST} && python -c "exit(5)"')
    assert (grid.state(report), "exited with code 5" in shown(report)) == ("FAIL", True)


def test_pytest_may_be_started_below_its_root_folder(cell, tmp_path):
    (tmp_path / "pytest.ini").touch()
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/test_inner.py").write_text("def test_a(): assert False")
    found = failures(cell("", command=f"cd inner && {PYTEST} test_inner.py"))
    assert found["test_inner.py::test_a"].file == "inner/test_inner.py"


@pytest.mark.parametrize("command", [PYTEST, 'python -c "import test_it; test_it.test_a()"'])
def test_a_cause_that_also_breaks_the_tests_is_one_finding(cell, command):
    broken = Result(id="store.tcp", status="fail", summary="no libuv", cause="libuv-not-built")
    doctor = replace(HEALTHY, results=(broken,), causes=(Cause("libuv-not-built", "No libuv"),))
    error = "use_libuv was requested but PyTorch was built without libuv support"
    report = cell(f"def test_a(): raise RuntimeError({error!r})", command=command, doctor=doctor)
    [group] = grid.groups(grid.merge([report]))
    assert (group.finding.root.id, "test_a" in group.broken_tests[0]) == ("store.tcp", True)


def test_thousands_of_failures_still_fit_a_comment(cell):
    tests = "import pytest\n@pytest.mark.parametrize('n', range(600))\ndef test_a(n): assert n < 0"
    comment = markdown.render(grid.merge([cell(tests, command=f"{PYTEST} --tb=line")]))
    assert len(comment.encode()) <= markdown.MAX_BYTES
    assert "`test_it.py::test_a[0]`" in comment and "480 more failing tests" in comment


def test_the_users_commands_keep_their_own_temporary_folder(cell, tmp_path):
    """A longer one would take a data loader's socket over the limit on a path, which on macOS is 104 bytes."""
    cell("import os\nopen('seen', 'w').write(os.environ['TMPDIR'])", command="python test_it.py")
    assert os.path.basename((tmp_path / "seen").read_text()).startswith("t-")


@pytest.mark.skipif(sys.platform != "win32", reason="needs cmd")
def test_a_batch_file_does_not_end_the_script(cell, tmp_path):
    (tmp_path / "prepare.bat").write_text("@set READY=3\n")
    report = cell("", "test: |\n  prepare.bat\n  python -c exit(%READY%)")
    assert "exited with code 3" in shown(report)


@pytest.mark.parametrize("shell", ["bash", "pwsh"])
def test_a_shell_stops_at_the_first_line_that_fails(cell, shell):
    if not shutil.which(shell):
        pytest.skip(f"needs {shell}")
    report = cell("exit(3)", f"shell: {shell}\ntest: |\n  python test_it.py\n  python --version")
    assert grid.state(report) == "FAIL"


@pytest.mark.torch
@pytest.mark.variant
def test_a_hang_shows_the_calls_at_which_the_ranks_parted(cell, tmp_path, time_is_up_when):
    tests = """
        import threading, torch, torch.distributed as dist, torch.multiprocessing as mp
        def work(rank, store):
            dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
            threading.Timer(5, lambda: open(f"waiting{rank}", "w").close()).start()
            dist.recv(torch.ones(1), 1 - rank)
        def test_exchange(tmp_path):
            mp.spawn(work, (str(tmp_path / "store"),), 2)
    """
    time_is_up_when(seen_for_a_while(tmp_path / "waiting0", tmp_path / "waiting1"))
    report = cell(tests)
    result = failures(report)["test_it.py::test_exchange"]
    assert (result.details["diagnosis"], result.culprits) == ("p2p-deadlock", (0, 1))
    assert "recv from 1" in shown(report)
