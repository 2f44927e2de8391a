"""More real jobs whose ranks diverge: sharded ones, and some on a torch that has no flight recorder."""

import pytest
from diverging_jobs import assert_divergence, watched
from environments import linux_python


@pytest.mark.parametrize(
    ("fault", "ranks", "cause", "culprits", "words"),
    [
        (
            "metric",
            2,
            "rank-conditional-collective",
            [0],
            "only rank 0 called all_reduce() in total()",
        ),
        ("mesh", 4, "process-group-mismatch", [1], "rank 1 called all_reduce() on group"),
        ("experts", 2, "rank-conditional-collective", [0], "rank 0 skipped all_gather()"),
        ("functional", 2, "rank-stalled", [0], "wait_for_storage()"),
    ],
)
def test_a_divergence(fault, ranks, cause, culprits, words, tmp_path):
    assert_divergence(watched(tmp_path, fault, ranks)[1], cause, culprits, words)


@pytest.mark.parametrize("fault", ["helper", "overlap"])
def test_a_healthy_job_is_left_alone(fault, tmp_path):
    run, report = watched(tmp_path, fault)
    assert (run.code, [result["status"] for result in report["results"]]) == (0, ["pass"])


@pytest.mark.parametrize("torch", ["1.13.1", "2.4.1"])
@pytest.mark.parametrize(
    ("fault", "ranks", "cause", "culprits"),
    [
        ("messages", 3, "p2p-deadlock", [1]),
        ("groups", 3, "process-group-mismatch", [0]),
        ("extra", 3, "rank-conditional-collective", [1]),
        ("loader", 2, "dataloader-stalled", [0]),
    ],
)
def test_without_a_recorder(torch, fault, ranks, cause, culprits, tmp_path):
    if (torch, fault) == ("1.13.1", "groups"):
        pytest.skip("this gloo does not hang, but raises an error about the size of an address")
    assert_divergence(watched(tmp_path, fault, ranks, python=linux_python(torch))[1], cause, culprits, "")
