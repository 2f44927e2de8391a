"""The plugin in projects that never asked for it, and beside other plugins."""

import pytest
from harness import posix_only, variant
from inner_pytest import outcomes

pytest_plugins = ["pytester"]
THEIRS = "import os, pytest\n@pytest.mark.distributed{}\ndef test_{}(): assert 'RANK' not in os.environ\n"


@pytest.mark.parametrize("how", ["ini", "conftest"])
def test_a_projects_own_marker_is_left_alone(pytester, how):
    pytester.makepyfile(THEIRS.format("", "bare") + THEIRS.format("(nproc=2)", "other"))
    if how == "ini":
        pytester.makeini("[pytest]\nmarkers =\n    distributed: run on several processes")
    if how == "conftest":
        pytester.makeconftest(
            "def pytest_configure(config): config.addinivalue_line('markers', 'distributed')"
        )
    pytester.runpytest_subprocess("--strict-markers").assert_outcomes(passed=2)


@pytest.mark.torch
def test_what_would_pass_without_running_on_ranks_is_an_error(pytester):
    source = """
        # torch's own module needs expecttest, which it does not install.
        MultiProcessTestCase = type("MultiProcessTestCase", (unittest.TestCase,), {"__module__": "torch.testing"})
        @pytest.mark.distributed(worldsize=2)
        def test_misspelt(): pass
        @pytest.mark.distributed("ddp")
        def test_positional(): pass
        @pytest.mark.distributed
        def test_bare(): assert dist.get_world_size() == 2
        @pytest.mark.distributed
        class Torchs(MultiProcessTestCase):
            def test_harness(self): assert False
    """
    text, found = outcomes(pytester, source)
    assert found == {"misspelt": "ERROR", "positional": "ERROR", "bare": "PASSED", "harness": "ERROR"}
    assert "not worldsize. If the marker is your project's own" in text and "starts its own ranks" in text


@pytest.mark.torch
@posix_only
def test_nodes_and_dies(pytester):
    source = """
        @pytest.mark.distributed(world_size=4, nodes=2)
        def test_nodes(rank):
            names = "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE", "RANK", "WORLD_SIZE"
            assert [int(os.environ[name]) for name in names] == [rank % 2, 2, rank // 2, 2, rank, 4]
        @pytest.mark.distributed(world_size=3, nodes=2)
        def test_uneven_nodes(): pass
        @pytest.mark.distributed(dies=[1], reuse=True)
        @pytest.mark.parametrize("die", [lambda: os.kill(os.getpid(), 9), sys.exit], ids=["killed", "exits"])
        def test_survives(rank, die):
            if rank == 1:
                die()
            time.sleep(1.5)
            with pytest.raises(RuntimeError):
                dist.barrier()
        @pytest.mark.distributed(dies=[1])
        def test_survivor_fails(rank):
            os._exit(3) if rank else dist.barrier()
        @pytest.mark.distributed(dies=[1])
        def test_nobody_dies(): pass
        @pytest.mark.distributed(dies=[1])
        def test_fails_instead(rank): assert rank == 0
    """
    text, found = outcomes(pytester, source)
    assert [name for name in found if found[name] == "PASSED"] == [
        "nodes",
        "survives[killed]",
        "survives[exits]",
    ]
    assert len(found) == 7 and "rank 1 had to die" in text and "divides the world_size of 3" in text


def test_on_an_old_pytest_only_a_test_that_uses_it_hears_of_it(pytester):
    """The lab has a real one."""
    pytester.makepyfile(old="import pytest; pytest.__version__ = '7.2.0'")
    pytester.makepyfile(test_it=THEIRS.format("", "ours") + "def test_plain(): pass")
    pytester.syspathinsert()
    result = pytester.runpytest_subprocess("-p", "old", "--diagdist-no-skips")
    result.assert_outcomes(passed=1, errors=1)
    assert "need pytest 8 or later" in result.stdout.str()


@pytest.mark.torch
@pytest.mark.parametrize(
    "flags", [[], variant(["-n2", "-o", "diagdist_reuse=true"])], ids=["plain", "xdist and reuse"]
)
def test_with_other_plugins(pytester, flags):
    pytester.makeini(
        "[pytest]\ndiagdist_markers = true\njunit_family = xunit1\nmarkers = distributed: theirs"
    )
    source = """
        import warnings
        from hypothesis import given, settings, strategies as st
        pytestmark = pytest.mark.distributed

        @pytest.mark.parametrize(("backend", "rank", "world_size"), [("pycocotools", 16, "all")])
        def test_own_parameters(backend, rank, world_size):
            assert (backend, rank, world_size, dist.get_backend()) == ("pycocotools", 16, "all", "gloo")

        @settings(max_examples=20)
        @given(st.integers(0, 10**6))
        def test_same_examples(number):
            dist.all_reduce(total := torch.tensor(number))
            assert total == 2 * number

        @given(st.integers())
        def test_falsified(rank, number):
            assert not rank or number < 5
            dist.barrier()

        @pytest.mark.timeout(4)
        def test_hangs(rank):
            time.sleep(9999) if rank else dist.barrier()

        def test_notes(rank, record_property):
            record_property("seen", rank)
            warnings.warn("mind the gap", FutureWarning)

        class TestExpected(unittest.TestCase):
            @unittest.expectedFailure
            def test_on_one_rank(self):
                time.sleep(2 * dist.get_rank())
                self.assertEqual(dist.get_rank(), 0)

            @unittest.expectedFailure
            def test_on_none(self): pass
    """
    out, found = outcomes(pytester, source, "--junitxml=junit.xml", "--tb=line", *flags)
    assert found == {
        "own_parameters[pycocotools-16-all]": "PASSED",
        "same_examples": "PASSED",
        "falsified": "FAILED",
        "hangs": "FAILED",
        "notes": "PASSED",
        "on_one_rank": "XFAIL",
        "on_none": "FAILED",
    }
    xml = (pytester.path / "junit.xml").read_text()
    assert [f'name="seen" value="{rank}"' in xml for rank in (0, 1)] == [True, True]
    assert xml.count(" in test_hangs") >= 2
    assert "timed out after 4 s" in out
    assert out.count("FutureWarning: mind the gap") == 1
    assert "test_it.py:20: rank 1 failed: AssertionError" in out
    assert "testing/verdict.py" not in out
