"""`diagdist explain`. The logs in data/logs come from real jobs: see lab/record_logs.py."""

import gzip
import random
import re

import pytest
from harness import diagdist
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up_logs import BAD, CHAINED, LOGS, RAISED, STEPS, raised, read, root

from diagdist import causes
from diagdist.blame.results import build_report
from diagdist.causes import matching
from diagdist.logs.explain import explain
from diagdist.model.report import Environment, RankState, Result
from diagdist.report import markers, terminal

CAUSES = {
    "exception": "worker-exception",
    "spawn": "worker-exception",
    "kill": "worker-killed",
    "segfault": "worker-crashed",
    "timeout": "collective-timeout",
    "shape": "collective-shape-mismatch",
    "unused": "ddp-unused-parameters",
}
ORDINARY = "".join(f"epoch 1 step {step} loss 0.{step} error_rate 0.1\n" for step in range(50_000))


@pytest.mark.parametrize("path", sorted(LOGS.iterdir()), ids=lambda path: path.stem)
def test_real_logs_alone_and_buried(path):
    fault, _, torch = path.stem.partition("-")
    text = path.read_text(encoding="utf-8")
    found = root(text)
    assert root(ORDINARY + text + ORDINARY) == found
    if fault == "healthy":
        assert found is None
    elif fault == "exit":
        assert found == ("worker-exited", 1)
    else:
        assert found[0] == CAUSES[fault]
    if fault in ("kill", "segfault", "spawn", "exception"):
        assert found[1] == (None if (fault, torch[0]) == ("exception", "1") else 1)  # old torch does not say


@pytest.mark.parametrize(
    "disguise",
    [
        lambda text: re.sub(r"(?m)^", "2026-01-02T03:04:05.6789Z ", text),
        lambda text: re.sub(r"(?m)^", "trainer-1  | ", text),
        lambda text: re.sub(r"(?m)^", "0: ", text),
        lambda text: re.sub(r"(?m)^", " 40%|####  | 4/10\r", text).replace("\n", "\r\n"),
        lambda text: re.sub(r"(\w+Error|Traceback|File)", "\x1b[1;35m\\1\x1b[0m", text),
        lambda text: text.replace("\n[rank1]: Assert", "\nstep 3 done[rank1]: Assert"),
    ],
    ids=["timestamps", "docker", "srun", "progress", "colour", "shared line"],
)
def test_prefixes_change_nothing(disguise):
    plain, disguised = read(RAISED)[0], read(disguise(RAISED))[0]
    assert (disguised.cause, disguised.rank, disguised.summary, disguised.line) == (
        "worker-exception",
        1,
        plain.summary,
        plain.line,
    )
    assert "AssertionError" in RAISED.splitlines()[plain.line - 1]


def test_chunk_boundaries_change_nothing():
    assert [read(RAISED, chunk)[0] for chunk in (1, 7, 100)] == [read(RAISED)[0]] * 3


def test_gz_utf_16_standard_input_and_folders(tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(RAISED.encode("utf-16"))[:-6])
    assert explain([str(tmp_path / "a.gz")]).results[0].line == read(RAISED)[0].line
    assert diagdist("explain", "-", "--format=json", stdin=RAISED).report["results"][0]["rank"] == 1
    for rank, error in enumerate(["RuntimeError: Connection closed by peer", "custom.Trouble: no data"]):
        (folder := tmp_path / f"job/attempt_0/{rank}").mkdir(parents=True)
        (folder / "stderr.log").write_text(
            f'Traceback (most recent call last):\n  File "t.py", line 1, in <module>\n    f()\n{error}\n'
        )
    first, second, _ = explain([str(tmp_path / "job")]).results
    assert (first.summary, first.rank, second.due_to) == ("custom.Trouble: no data", 1, first.id)


HANDLED = 'Traceback (most recent call last):\n  File "data.py", line 9, in {}\n    get()\nOSError: Connection reset by peer\n'


@pytest.mark.parametrize(
    "text",
    [
        "[W socket.cpp:426] [c10d] The server socket has failed to bind to [::]:29400 (errno: 98 - Address already in use).\n",
        "[W socket.cpp:601] [c10d] The client socket has failed to connect to [pc]:1 (system error: 10049 - Adresse ung\u00fcltig).\n",
        "[W1 10:00:01.1 socket.cpp:200] [c10d] The hostname of the client socket cannot be retrieved. err=-3\n"
        * 9,
        "WARNING download failed, retrying\n" + HANDLED.format("<module>"),
        "ERROR:root:could not fetch\n" + HANDLED.format("fetch"),
        "Exception ignored in: <function f>\n" + HANDLED.format("__del__"),
        "Validation Error: 0.31\nMeanAbsoluteError: 0.2\nINFO no MemoryError so far\n",
    ],
)
def test_a_job_that_went_on_has_no_cause(text):
    assert root(text + "step 2\nstep 3\nfinished\n") is None


SIGNS = {cause: entry.examples[-1] for cause, entry in causes.catalogue().items() if entry.examples}
SIGNS["store-timeout"] = "RuntimeError: Socket Timeout"


@pytest.mark.parametrize("entry", [e for e in causes.catalogue().values() if e.examples], ids=lambda e: e.id)
def test_each_example_in_the_catalogue_gives_its_cause(entry):
    for example in entry.examples:
        if entry.doctor_only:
            assert matching.definite_cause(example) == entry.id
        else:
            assert read(f"starting\n{example}\n")[0].cause == entry.id, example


def test_what_only_the_whole_log_shows():
    assert root("Initializing distributed: GLOBAL_RANK: 0, MEMBER: 1/4\n")[0] == "world-size-mismatch"
    lookups = (f"[W 10:00:{s}0.1] The hostname of the client socket cannot be retrieved\n" for s in range(4))
    assert root("".join(lookups))[0] == "reverse-dns-slow"


def test_what_a_log_cannot_decide_is_left_open_with_a_way_to_decide():
    first, *rest = read(
        "[Rank 3] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=1, OpType=ALLREDUCE)\n"
    )
    assert (first.cause, first.rank) == ("collective-timeout", None)
    assert "--only gpu.all-reduce" in {result.cause: result.summary for result in rest}["nccl-p2p-broken"]


def test_a_timeout_names_the_ranks_that_do_not_report_it():
    assert read((LOGS / "timeout-2.13.0.log").read_text())[0].details["not reported by"] == "1"
    lines = (f"[Rank {rank}] Watchdog caught collective operation timeout\n" for rank in (8, 9, 11))
    assert read("".join(lines))[0].details == {"reported by": "8, 9, 11", "not reported by": "10"}


def test_the_wrong_interpreter_is_suspected_only_when_the_import_is_the_error():
    warned = "UserWarning: Failed to initialize NumPy: No module named 'numpy'\n" + RAISED
    missing = re.sub("AssertionError: .*", "ModuleNotFoundError: No module named 'timm'", RAISED)
    suspected = ["maybe.torchrun-wrong-interpreter" in {r.id for r in read(log)} for log in (warned, missing)]
    assert suspected == [False, True]


@pytest.mark.parametrize("prefix", ["", "2026-01-02T03:04:05.6789Z ", "0: "])
@pytest.mark.parametrize("status", ["warn", "fail"])
def test_what_the_doctor_printed_is_not_taken_for_the_jobs_errors(status, prefix):
    quoted = RankState(
        process="rank 0", rank=0, stage="running the check", error="RuntimeError: Socket Timeout"
    )
    for cause, entry in causes.catalogue().items():
        result = Result(
            id="launch.static",
            status=status,
            summary=SIGNS["store-timeout"],
            cause=cause,
            fixes=entry.fixes("launch.static"),
            evidence=(quoted,),
        )
        report = build_report("doctor", [result], Environment("Linux", "3.11", "2.13.0"), 1)
        printed = "".join(
            f"{prefix}{line.plain}\n" for line in terminal.marked(report, terminal.render(report))
        )
        assert root(printed + STEPS) is None, cause
        assert root(printed + STEPS + RAISED) == ("worker-exception", 1), cause
        if entry.role == "cause":
            assert root(printed) == ((cause, None) if status == "fail" else None)


@pytest.mark.parametrize("ending", ["", markers.END + ': {"cause": "rank-st', markers.END + ': {"cause": 7}'])
def test_a_report_that_was_cut_short_hides_no_later_error(ending):
    assert root(f"{markers.BEGIN}\n{RAISED}{ending}\n") == ("worker-exception", 1)


def test_exceptions_that_begin_alike_stay_apart():
    opening = "ValueError: the configuration of this experiment could not be read: "
    results = read(raised(0, opening + "no file") + raised(1, opening + "bad key"))
    assert [result.rank for result in results if result.is_problem] == [0, 1]


def test_an_enormous_line_is_read():
    assert root("x" * 10_000_000 + " RuntimeError: Socket Timeout " + "y" * 10_000_000)[0] == "store-timeout"


def test_what_is_no_log_is_refused(tmp_path):
    (tmp_path / "weights").write_bytes(random.Random(0).randbytes(3_000_000))
    (tmp_path / "empty").touch()
    (tmp_path / "bad.gz").write_bytes(b"\x1f\x8b" + bytes(range(200)))
    for name, words in (
        ("weights", "not a text log"),
        ("empty", "is empty"),
        ("bad.gz", "cannot be read"),
        ("none", "cannot be read"),
    ):
        assert diagdist("explain", tmp_path / name).refused(words)


PIECES = [
    *RAISED.splitlines(keepends=True),
    *SIGNS.values(),
    "\n",
    "\r",
    "9" * 5000,
    "Fatal Python error: Aborted\n",
    "\u0663",
]


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=9), max_size=25), st.integers(50, 5000))
def test_any_mixture_gives_a_report(pieces, chunk):
    results = read("".join(pieces), chunk)
    assert len({result.id for result in results}) == len(results)


SUMMARY = "  host      : n1\n  rank      : 9 (local_rank: 1)\n  exitcode  : 1 (pid: 5)\nChildFailedError: \n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (SIGNS["own-hostname-unresolvable"] + "\n" + STEPS, None),
        ("metrics: Address already in use\n" + STEPS, None),
        (raised(None, "ModuleNotFoundError: No module named 'apex'") + STEPS, None),
        (SIGNS["master-unreachable"] + "\n" + STEPS + raised(1, BAD), ("worker-exception", 1)),
        (raised(0, "RuntimeError: Socket Timeout") + raised(1, BAD), ("worker-exception", 1)),
        (
            raised(None, "KeyError: 1", "get") + CHAINED + raised(None, SIGNS["gloo-op-unsupported"]),
            ("gloo-op-unsupported", None),
        ),
        (
            SIGNS["job-stopped"] + "\n" + raised(0, BAD) + "srun: error: a: task 0: Killed\n",
            ("job-stopped", None),
        ),
        (re.sub("(?m)^(?=.)", "[default1]:", raised(None, BAD)) + SUMMARY, ("worker-exception", 9)),
        (re.sub("(?m)^(?=.)", "1: ", raised(None, BAD) + SUMMARY), ("worker-exception", 9)),
        (
            "\u256d\u2500 Traceback (most recent call last) \u2500\u256e\n\u2502 t.py:9 in f \u2502\n"
            + BAD
            + "\n",
            ("worker-exception", None),
        ),
        (
            "mpirun noticed that process rank 3 with PID 0 on node a1 exited on signal 9 (Killed).\n",
            ("worker-killed", 3),
        ),
    ],
    ids=range(11),
)
def test_order_and_context_decide(text, expected):
    assert root(text) == expected


def test_a_crash_keeps_only_the_stack_of_the_thread_that_crashed():
    log = """\
Fatal Python error: Segmentation fault

Thread 0x00007f02 (most recent call first):
  File "/job/upload.py", line 3 in upload

Current thread 0x00007f01 (most recent call first):
  File "/job/data.py", line 6 in decode
  File "/job/data.py", line 9 in prefetch
[rank0]: Traceback (most recent call last):
[rank0]:   File "/job/train.py", line 14, in <module>

Thread 0x00007f00 (most recent call first):
  File "/job/train.py", line 12 in main
"""
    (state,) = read(log)[0].evidence
    assert [frame.function for frame in state.frames] == ["decode", "prefetch"]
