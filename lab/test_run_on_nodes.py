"""`diagdist run` across two and four hosts, with and without torchrun."""

import sys

import pytest
from on_nodes import explained, verdict, watched

CAUSES = {"stall": "rank-stalled", "raise": "worker-exception", "kill": "worker-killed", "lose": "node-lost"}


def by_variables(count, *more):
    """Rank 0's own process holds the store."""
    place = ("MASTER_ADDR=node0", "MASTER_PORT=29500", f"WORLD_SIZE={count}", *more)
    return lambda node: ("env", *place, f"RANK={node}", sys.executable)


@pytest.mark.parametrize("fault", CAUSES)
@pytest.mark.parametrize(("count", "odd"), [(2, 1), (2, 0), (4, 2)])
def test_every_node_that_is_left_gives_the_verdict(count, odd, fault, tmp_path):
    runs = watched(tmp_path, count, fault, odd)
    left = [run for node, run in enumerate(runs) if (fault, node) != ("lose", odd)]
    assert [verdict(run) for run in left] == [(CAUSES[fault], (odd,), f"node{odd}")] * len(left)
    assert all(run.code for run in runs)


@pytest.mark.parametrize(("fault", "odd"), [("stall", 1), ("raise", 0), ("kill", 1)])
def test_without_torchrun(fault, odd, tmp_path):
    runs = watched(tmp_path, 2, fault, odd, by_variables(2))
    assert [verdict(run) for run in runs] == [(CAUSES[fault], (odd,), f"node{odd}")] * 2


def test_the_histories_of_all_nodes_are_lined_up(tmp_path):
    runs = watched(tmp_path, 3, "extra", 2)
    assert [verdict(run) for run in runs] == [("rank-conditional-collective", (2,), "node2")] * 3


def test_a_node_that_computes_keeps_the_job_alive(tmp_path):
    runs = watched(tmp_path, 2, "compute", 1)
    assert [(run.code, "FAIL" in run.err, "[slow-rank-timeout]" in run.err) for run in runs] == [
        (0, False, True)
    ] * 2


def test_with_no_store_the_bundles_give_the_verdict(tmp_path):
    """The stalled node is ended from outside, as by a scheduler."""
    start = by_variables(2, f"FILE_STORE={tmp_path}/store")
    watched(tmp_path, 2, "stall", 1, start, before=("timeout", "40"))
    assert explained(tmp_path / "out") == ("rank-stalled", (1,), "node1")
