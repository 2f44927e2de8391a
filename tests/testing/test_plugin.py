"""The pytest plugin, through pytester."""

import re
import sys
import textwrap

import pytest
from harness import NO_LIBUV, execute, posix_only, sabotaged_python
from inner_pytest import IMPORTS, outcomes

pytest_plugins = ["pytester"]


@pytest.mark.torch
def test_a_distributed_test_is_an_ordinary_test(pytester):
    pytester.makeconftest("def pytest_addoption(parser): parser.addoption('--mine')")
    pytester.makepyfile(library="def f(rank):\n    if rank:\n        return 1\n    return 0\n")
    source = """
        import library
        pytestmark = pytest.mark.distributed
        STATE = []

        @pytest.fixture
        def mine(request, tmp_path):
            assert dist.is_initialized()
            return request.config.getoption("--mine")

        @pytest.mark.distributed(world_size=[1, 3])
        def test_sum(rank, world_size, mine, shared_tmp_path):
            assert (STATE, mine, dist.get_world_size()) == ([], "x", world_size)
            STATE.append(library.f(rank))
            (shared_tmp_path / str(rank)).touch()
            dist.barrier()
            assert len(list(shared_tmp_path.iterdir())) == world_size

        @pytest.mark.parametrize("value", [2])
        def test_fails(rank, value):
            print("printed by", rank)
            assert [rank, value] == [0, 2]
            dist.barrier()

        @pytest.mark.xfail(raises=KeyError)
        def test_xfail(rank):
            {0: 0}[rank]
            dist.barrier()

        @pytest.mark.xfail(strict=True)
        def test_xpass(): pass

        def test_skip(rank):
            if rank:
                pytest.skip("not today")
            dist.barrier()

        class TestCase(unittest.TestCase):
            world_size = 3
            def test_method(self):
                self.assertEqual(dist.get_world_size(), 3)
    """
    out, found = outcomes(pytester, source, "--mine=x", "--cov=library", "--junitxml=junit.xml")
    assert found == {
        "sum[1]": "PASSED",
        "sum[3]": "PASSED",
        "fails[2]": "FAILED",
        "xfail": "XFAIL",
        "xpass": "FAILED",
        "skip": "SKIPPED",
        "method": "PASSED",
    }
    assert all(
        words in out
        for words in (
            "rank 1 failed: AssertionError: assert [1, 2] == [0, 2]",
            "printed by 1",
            "not today",
            "100%\n---",
        )
    )
    assert out.count("test session starts") == 1
    assert 'tests="7"' in (pytester.path / "junit.xml").read_text()


@posix_only
@pytest.mark.torch
def test_every_ranks_exit_counts_and_a_timeout_shows_the_stacks(pytester):
    source = """
        import atexit, ctypes
        pytestmark = pytest.mark.distributed

        def test_segfault(rank):
            dist.barrier()
            if rank:
                ctypes.string_at(0)

        def test_at_exit(rank):
            if rank:
                atexit.register(ctypes.string_at, 0)

        @pytest.mark.parametrize("name", ["exit", "_exit"])
        def test_leaves(rank, name):
            if rank:
                getattr(os if name == "_exit" else sys, name)(0)

        @pytest.mark.distributed(timeout=4)
        def test_hangs(rank):
            time.sleep(9999) if rank else dist.barrier()

        @pytest.mark.distributed(timeout=9999)
        def test_peer_is_stopped(rank):
            assert rank == 0
            time.sleep(9999)

        def test_next(): pass
    """
    out, found = outcomes(pytester, source)
    assert [name for name, word in found.items() if word != "FAILED"] == ["next"]
    assert (len(found), found["next"], out.count("\nrank 1 was killed by SIGSEGV")) == (7, "PASSED", 2)
    timeout = out.partition("timed out after 4 s")[2].partition("____")[0]
    assert (len(re.findall(r":\d+ in test_hangs", timeout)), "in barrier" in timeout) == (2, True)
    assert not any(noise in out for noise in ("in _multicall", "Extension modules", "the check"))


NEEDS = """
    torch.cuda.device_count = lambda: 2
    dist.is_nccl_available = lambda: True
    dist.is_ucc_available = lambda: False
    open("imports", "a").write(".")

    @pytest.fixture(autouse=True)
    def never():
        open("fixture", "w").close()

    @pytest.mark.requires_gpus(3)
    def test_plain(): pass

    @pytest.mark.distributed(backend="ucc")
    def test_backend(): pass

    @pytest.mark.distributed(backend="nccl")
    @pytest.mark.parametrize("world_size", [4])
    def test_parameter(world_size): pass

    class Base:
        @pytest.mark.distributed(backend="nccl")
        def test_inherited(self): pass

    class TestLarge(Base):
        world_size = 8
"""


@pytest.mark.parametrize(("flags", "word"), [([], "SKIPPED"), (["--diagdist-no-skips"], "FAILED")])
@pytest.mark.torch
def test_an_unmet_need_starts_no_rank_and_no_fixture(pytester, flags, word):
    out, found = outcomes(pytester, NEEDS, *flags)
    assert list(found.values()) == [word] * 4
    assert all(
        reason in out for reason in ("needs 3 GPUs", "ucc backend", "each of 4 ranks", "each of 8 ranks")
    )
    assert ((pytester.path / "imports").read_text(), (pytester.path / "fixture").exists()) == (".", False)


@posix_only
@pytest.mark.torch
@pytest.mark.variant
def test_under_xdist_without_libuv_tests_run_and_a_check_is_asked_once(pytester):
    doctors = str(pytester.path / "doctors")
    counted = (
        NO_LIBUV
        + f"    if sys.argv[1:2] == ['serve'] and 'pytest' not in sys.argv: open({doctors!r}, 'a').write('.')"
    )
    python = sabotaged_python(pytester.mkdir("wheel"), counted)
    source = """
        @pytest.mark.distributed
        @pytest.mark.parametrize("n", range(2))
        def test_runs(n): dist.barrier()

        @pytest.mark.requires_check("store.tcp")
        @pytest.mark.parametrize("n", range(4))
        def test_needs_tcp(n): pass
    """
    pytester.makepyfile(test_it=IMPORTS + textwrap.dedent(source))
    run = execute(python, "-m", "pytest", "-n2", "-rs", "--basetemp=base", "test_it.py", cwd=pytester.path)
    assert "2 passed, 4 skipped" in run.out
    assert "libuv-not-built" in run.out
    assert (pytester.path / "doctors").read_text() == "."


def test_a_run_that_does_not_use_it_imports_neither_torch_nor_rich(pytester):
    pytester.makepyfile(
        "from sys import modules\n"
        "def test(): assert 'diagdist.testing.plugin' in modules and not {'torch', 'rich', 'psutil'} & set(modules)"
    )
    pytester.runpytest_subprocess().assert_outcomes(passed=1)


@pytest.mark.torch
def test_the_example_project_passes(request, tmp_path):
    example = request.config.rootpath / "example"
    run = execute(
        sys.executable,
        "-m",
        "pytest",
        "-k",
        "gloo",
        "-p",
        "no:cacheprovider",
        f"--basetemp={tmp_path}",
        cwd=example,
        leaves_files=True,
    )
    assert (run.code, "1 passed" in run.out) == (0, True), run.out
    assert "2 cells" in execute(sys.executable, "-m", "diagdist", "matrix", "plan", cwd=example).out


@pytest.mark.torch
def test_ranks_keep_the_users_choice_to_write_no_bytecode(pytester, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    source = """
        @pytest.mark.distributed
        def test_it(): assert (sys.dont_write_bytecode, sys.pycache_prefix) == (True, None)
    """
    assert outcomes(pytester, source)[1] == {"it": "PASSED"}
    assert not list(pytester.path.rglob("*.pyc"))


@pytest.mark.torch
@pytest.mark.variant
def test_a_timeout_says_where_the_ranks_parted(pytester):
    pytester.makepyfile(
        """
        import pytest, torch, torch.distributed as dist
        @pytest.mark.distributed(timeout=10)
        def test_it(rank):
            for step in range(4 + rank):
                dist.all_reduce(torch.ones(1))
            dist.barrier()
        """
    )
    shown = " ".join(pytester.runpytest_subprocess().stdout.str().split())
    assert ("rank 0 ran 4 steps" in shown, "[uneven-inputs]" in shown, "> #5 barrier" in shown) == (True,) * 3
