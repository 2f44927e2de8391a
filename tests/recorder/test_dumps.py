"""`explain` on dumps of the flight recorder. Those in data/dumps are torch's own: see lab/record_dumps.py."""

import os
import pickle
import shutil

import pytest
from harness import CHECKOUT, diagdist
from made_up_dumps import STARTED, call, waits, write

from diagdist.logs.explain import explain
from diagdist.recorder.live import place_of
from diagdist.report import html, json_format, markdown, terminal

RECORDED = CHECKOUT / "tests/data/dumps"
STEPS = [call(), call("broadcast", 11)] * 3
BACKWARD = [call(thread="pt_autograd_0")] * 5
PAIRS = {"1": [0, 1], "2": [2, 3]}


def explained(*paths):
    return {result.id: result for result in explain([str(path) for path in paths]).results}


def verdict(*paths):
    first = next(iter(explained(*paths).values()))
    return (first.cause, first.culprits) if first.is_problem else None


# What most ranks did, what rank 1 did, the cause, and some words of the summary.
PARTINGS = {
    "stalled": ([*STEPS, waits()], STEPS, "rank-stalled", "which rank 1 never issued"),
    "shape": ([*STEPS, waits()], [*STEPS, waits(shape=(5,))], "collective-shape-mismatch", "float32 [5]"),
    "dtype": ([*STEPS, waits()], [*STEPS, waits(dtype="Int")], "collective-dtype-mismatch", "int32 [4]"),
    "extra": (
        [*STEPS, call(), waits("broadcast", 11)],
        [*STEPS, call(line=50), waits()],
        "rank-conditional-collective",
        "only rank 1 called all_reduce() in step() at train.py:50",
    ),
    "missing": (
        [*STEPS, waits()],
        [*STEPS, waits("broadcast", 11)],
        "rank-conditional-collective",
        "rank 1 skipped",
    ),
    "order": (
        [*STEPS, waits(), waits("broadcast", 11)],
        [*STEPS, waits("broadcast", 11), waits()],
        "rank-conditional-collective",
        "rank 1 called broadcast() in step() at train.py:11 first",
    ),
    "fewer steps": (
        [*BACKWARD, waits(thread="pt_autograd_0")],
        [*BACKWARD, waits("all_reduce_barrier", 90)],
        "uneven-inputs",
        "rank 1 ran 5 backward passes",
    ),
    "stuck device": (
        [*STEPS, call(), waits(line=11)],
        [*STEPS, waits()],
        "device-stalled",
        "on rank 1, all_reduce() in step() at train.py:10 never ended",
    ),
}


@pytest.mark.parametrize("size", [2, 5, 64])
@pytest.mark.parametrize("case", PARTINGS)
def test_the_odd_rank_is_named(case, size, tmp_path):
    usual, odd, cause, words = PARTINGS[case]
    write(tmp_path, [odd if rank == 1 else usual for rank in range(size)])
    result = explained(tmp_path)["log.hang"]
    assert (result.cause, result.culprits, words in result.summary) == (cause, (1,), True), result.summary


def test_a_rank_that_is_held_up_in_one_group_is_a_victim_in_the_others(tmp_path):
    write(tmp_path, [[call(group="1"), waits()]] * 2 + [[waits(group="2"), waits()], []], PAIRS)
    assert verdict(tmp_path) == ("rank-stalled", (3,))


def test_lines_that_differ_by_design_and_a_clash_that_passed_are_no_fault(tmp_path):
    write(tmp_path, [[call(shape=(9,)), call(line=20), waits(line=20)], [call(), call(line=30)]])
    assert verdict(tmp_path) == ("rank-stalled", (1,))


def test_two_ranks_with_nothing_to_choose_between_them_get_no_culprit(tmp_path):
    write(tmp_path, [[waits()], [waits("broadcast", 20)]])
    assert verdict(tmp_path) == ("rank-conditional-collective", ())


def test_receives_that_wait_for_each_other(tmp_path):
    write(
        tmp_path,
        [[call()], [call()], [waits("recv 0<-1", group="2")], [waits("recv 1<-0", group="2")]],
        PAIRS,
    )
    assert verdict(tmp_path) == ("p2p-deadlock", (2, 3))


def test_the_same_call_everywhere_points_to_the_link_unless_a_rank_is_missing(tmp_path):
    write(tmp_path, [[*STEPS, waits()]] * 4)
    assert verdict(tmp_path) == ("link-stalled", ())
    (tmp_path / "trace_2").unlink()
    assert verdict(tmp_path) == ("collective-stalled", ())
    assert "no usable dump from rank 2" in explained(tmp_path)["dumps.missing"].summary


def test_a_batch_of_messages_has_ended_when_its_last_entry_has(tmp_path):
    write(tmp_path, [[waits("send 0->1"), waits("recv 0<-1"), call("coalesced")]] * 2)
    assert verdict(tmp_path) is None


@pytest.mark.parametrize(
    "earlier",
    [
        [
            waits("_broadcast_oop", shape=(1,)),
            waits("_broadcast_oop", shape=(2,)),
            call("ALLGATHER_coalesced"),
        ],
        [waits("_reduce_oop"), waits("_reduce_oop"), call("REDUCE_SCATTER_coalesced")],
        [waits("all_gather"), call()],
    ],
    ids=["uneven gather", "uneven scatter", "captured in a graph"],
)
def test_entries_that_nccl_never_updates_do_not_blame_a_healthy_gpu(earlier, tmp_path):
    write(tmp_path, [[*STEPS, *earlier, waits()], [*STEPS, *earlier]])
    assert verdict(tmp_path) == ("rank-stalled", (1,))


def test_gloo_counts_a_call_that_timed_out_as_finished(tmp_path):
    write(tmp_path, [[*STEPS, call()], STEPS], backend="gloo")
    assert verdict(tmp_path) == ("rank-stalled", (1,))
    os.utime(tmp_path / "trace_1", (STARTED, STARTED))  # so it may have made the call since
    assert verdict(tmp_path) is None


@pytest.mark.parametrize(
    "options",
    [
        {"name": "rank{}.pkl"},
        {"name": "trace_{}_20261225.json", "as_json": True},
        {"name": "node7_rank_{}_attempt0"},
        {"name": "{}/dump.bin"},
        {"first_record": 5000},
    ],
    ids=str,
)
def test_names_formats_and_a_wrapped_ring_change_no_verdict(options, tmp_path):
    write(tmp_path, [[*STEPS, waits()], [*STEPS, waits()], STEPS], **options)
    assert verdict(tmp_path) == ("rank-stalled", (2,))
    assert ("has wrapped" in explained(tmp_path)["dumps.read"].summary) == ("first_record" in options)


@pytest.mark.parametrize("earlier_size", [3, 6])
def test_an_earlier_jobs_files_are_left_out(earlier_size, tmp_path):
    write(tmp_path, [STEPS] * earlier_size, started=STARTED - 100)
    write(tmp_path, [[*STEPS, waits()], [*STEPS, waits()], None])
    assert verdict(tmp_path) == ("collective-stalled", ())
    assert "trace_2" in explained(tmp_path)["dumps.stale"].summary


class Command:
    def __reduce__(self):
        return os.mkdir, ("was-run",)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (pickle.dumps({"pg_config": Command()}), "asks for the class"),
        (pickle.dumps({"pg_config": {}, "entries": [1, 2]})[:-4], "cut short"),
        (b'{"pg_config": {}, "entries": [{"profiling', "cut short"),
        (pickle.dumps({"pg_config": {}, "entries": [{"a": 1}]}), "has an entry without"),
        (pickle.dumps({"pg_config": 7}), "wrong type"),
        (b'{"pg_config": ' + b"[" * 30 + b"]" * 30 + b"}", "nested deeper"),
        (b'{"pg_config": ' + b"[" * 10**6, "nested deeper"),
        (b"\x80\x02}U\x09pg_config)" + b"\x85" * 10**6 + b"\x86K\x01s.", "nested deeper"),
    ],
    ids=range(8),
)
def test_a_bad_file_gets_a_plain_statement_and_costs_no_other(content, words, tmp_path):
    (tmp_path / "trace_0").write_bytes(content)
    assert diagdist("explain", "trace_0", cwd=tmp_path).refused("trace_0", words)
    write(tmp_path, [None, [*STEPS, waits()], STEPS])
    results = explained(tmp_path)
    assert (results["log.hang"].culprits, words in results["dumps.unreadable"].summary) == ((2,), True)
    assert not (tmp_path / "was-run").exists()


@pytest.mark.parametrize("with_log", [False, True])
@pytest.mark.parametrize(
    ("name", "expected"), [("nccl-chain", ("rank-stalled", (3,))), ("nccl-uneven", ("uneven-inputs", (1,)))]
)
def test_torchs_own_dumps(name, expected, with_log):
    assert verdict(*([RECORDED / name] if with_log else (RECORDED / name).glob("rank_*"))) == expected


def test_with_nccl2_only_the_rank_that_timed_out_writes_a_dump():
    assert verdict(RECORDED / "nccl2-stall") == ("collective-timeout", (1,))
    assert verdict(RECORDED / "nccl2-stall/job.log") == ("collective-timeout", (1,))


@pytest.mark.parametrize("name", ["nccl-chain", "nccl2-stall"])
def test_a_timeout_in_a_log_says_where_the_dumps_are(name):
    root = explained(RECORDED / name / "job.log")
    assert any(
        "give their folder to `diagdist explain`" in fix.text for fix in next(iter(root.values())).fixes
    )


def test_dumps_that_do_not_fit_the_log_are_left_out(tmp_path):
    write(tmp_path, [[*STEPS * 9, waits()], STEPS * 9])
    shutil.copy(RECORDED / "nccl-chain/job.log", tmp_path)
    results = explained(tmp_path)
    assert ("dumps.read" in results, "another job" in results["dumps.stale"].summary) == (False, True)


def test_every_format_shows_the_calls_and_a_name_in_a_dump_stays_text(tmp_path):
    write(tmp_path, [[*STEPS, waits()], [*STEPS, waits("<script>|`")], [*STEPS, waits()]])
    report = json_format.parse(json_format.render(explain([str(tmp_path)])), "report")
    [row] = [line.plain.split() for line in terminal.render(report) if "> #7" in line.plain]
    assert (row[2], row[5]) == ("<script>|`", "all_reduce")
    assert "| **#7, first difference** |" in markdown.render(report).replace("\\#", "#").replace(
        "&#8203;", ""
    )
    page = html.render(report)
    assert (page.count("<circle"), "<script>" in page) == (6, False)


SOURCE = """\
def save(rank):
    if rank != 0:
        return
    gather()
for step in steps:
    reduce()
    if loss.isnan():
        [reduce() for _ in parts]
        reduce()
    elif trainer.is_global_zero:
        reduce()
"""


@pytest.mark.parametrize(
    ("line", "loops", "condition"),
    [(4, (), "rank"), (6, (5,), "none"), (8, (8, 5), "none"), (9, (5,), "other"), (11, (5,), "rank")],
)
def test_what_surrounds_a_call(line, loops, condition, tmp_path):
    (tmp_path / "job.py").write_text(SOURCE)
    place = place_of(str(tmp_path / "job.py"), line)
    assert (place.loops, place.condition) == (loops, condition)


def test_files_that_several_children_read_keep_their_ranks(tmp_path):
    write(tmp_path, [STEPS if rank == 22 else [*STEPS, waits()] for rank in range(41)])
    (tmp_path / "trace_7").write_bytes((tmp_path / "trace_7").read_bytes()[:-50])
    results = explained(tmp_path)
    assert (results["log.hang"].culprits, "trace_7:" in results["dumps.unreadable"].summary) == ((22,), True)
