"""Distributed tests that share their ranks."""

import pytest
from harness import posix_only
from inner_pytest import outcomes

pytest_plugins = ["pytester"]
pytestmark = pytest.mark.torch
NOTING = """
        pytestmark = pytest.mark.distributed(reuse=True)

        def note(what):
            if not dist.is_initialized() or dist.get_rank() == 0:
                with open("notes", "a") as notes:
                    print(what, os.getpid(), file=notes)

        @pytest.fixture(scope="module", autouse=True)
        def wide():
            note("setup")
            yield
            note("teardown")
"""


def notes(pytester):
    """What rank 0 noted, for each process in turn."""
    by_process = {}
    for line in (pytester.path / "notes").read_text().splitlines():
        by_process.setdefault(line.split()[1], []).append(line.split()[0])
    return [" ".join(words) for words in by_process.values()]


def test_tests_of_one_size_share_ranks_and_wider_fixtures(pytester):
    source = """
        @pytest.mark.distributed(world_size=[2, 3])
        @pytest.mark.parametrize("number", range(2))
        def test_shared(number, rank, world_size, shared_tmp_path):
            note(world_size)
            assert not (shared_tmp_path / str(rank)).exists()
            (shared_tmp_path / str(rank)).touch()
            if rank < 2:
                (dist.send if rank else dist.recv)(torch.ones(1), 1 - rank)
            dist.all_reduce(torch.ones(1), async_op=True)

        def test_skips():
            pytest.skip("on every rank")

        @pytest.mark.requires_gpus(99)
        def test_needs():
            note("never")

        @pytest.mark.distributed(reuse=False)
        def test_apart():
            note("apart")

        def test_last():
            note("last")
    """
    _, found = outcomes(pytester, NOTING + source)
    assert sorted(found.values()) == ["PASSED"] * 6 + ["SKIPPED"] * 2
    assert notes(pytester) == ["setup 2 2 last teardown", "setup 3 3 teardown", "setup apart teardown"]


FAULTS = {
    "asserts": ("assert not rank", "rank 1 failed"),
    "crashes": ("rank and os.kill(os.getpid(), 9)", "rank 1 was killed by SIGKILL"),
    "hangs": ("time.sleep(9999 * rank)", "timed out after 4 s"),
    "leaves": ("rank and dist.all_reduce(torch.ones(1), async_op=True)", "left a collective unfinished"),
    "sends": ("rank and KEPT.append(dist.isend(torch.ones(1), 0))", "without its other half"),
    "destroys": ("dist.barrier(); dist.destroy_process_group()", "destroyed or replaced"),
}


@posix_only
def test_a_test_that_spoils_the_ranks_fails_itself_and_the_next_gets_new_ones(pytester):
    source = "        KEPT = []\n"
    for name, (code, _) in FAULTS.items():
        source += f"""
        @pytest.mark.distributed(timeout={4 if name == "hangs" else 600})
        def test_{name}(rank): {code}

        def test_after_{name}(rank):
            print("printed after {name}")
            dist.all_reduce(total := torch.ones(1))
            assert total == 2
        """
    out, found = outcomes(pytester, NOTING + source)
    assert found == dict.fromkeys(FAULTS, "FAILED") | {f"after_{name}": "PASSED" for name in FAULTS}
    assert [words for _, words in FAULTS.values() if words not in out] == []
    assert "printed after" not in out.partition("= FAILURES =")[2].replace('print("printed after', "")


@posix_only
@pytest.mark.variant
def test_a_crash_at_the_ranks_exit_fails_the_run_and_x_and_lf_work(pytester):
    source = """
        def test_first(): note("first")
        def test_second(): assert os.path.exists("mended")
        def test_third(rank):
            import atexit
            note("third")
            if rank: atexit.register(os.kill, os.getpid(), 9)
    """
    assert outcomes(pytester, NOTING + source, "-x")[1] == {"first": "PASSED", "second": "FAILED"}
    (pytester.path / "mended").touch()
    assert outcomes(pytester, NOTING + source, "--lf")[1] == {"second": "PASSED"}
    assert "rank 1 was killed by SIGKILL" in outcomes(pytester, NOTING + source, "-k", "third")[0]
