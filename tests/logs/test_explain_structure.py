"""What `explain` makes of errors that no catalogue knows, of torch's numbers, and of very many ranks."""

import re

import pytest
from harness import CHECKOUT, diagdist
from made_up_logs import CHAINED, STEPS, raised, read, root, signal, timeout

from diagdist.causes import catalogue

TRAINING = "".join(f"step {step} loss 0.{step}\n" for step in range(20))


@pytest.mark.parametrize(
    "line",
    [
        "ValueError: the vocabulary is empty",
        "2026-01-02 03:04:05 ERROR train.py:40] mylib.errors.ConfigError: no such model",
        "(Trainer pid=41) KeyError: 7",
        "[rank2]: NotImplementedError",
        "ERROR:root:CUDA out of memory. Tried to allocate 2.00 GiB",
        "[Rank 2] Process group watchdog thread terminated with exception: CUDA error: a new kind",
        "[9.1] Memory cgroup out of memory: Killed process 41 (python)",
        "Killed",
        "FATAL: the licence server refused the job",
        "n:1:2 [0] NCCL WARN a new reason\nn:1:2 [0] NCCL INFO init.cc:864 -> 2",
        "slurmstepd: error: *** STEP 7.0 ON n1 CANCELLED AT 2026-01-02 DUE TO PREEMPTION ***",
        'Traceback (most recent call last):\n  File "t.py", line 1, in <module>\n    f()',
        '  File "t.py", line 1, in fit\n    f()\nmylib.Trouble: no data',
    ],
)
def test_a_job_that_ends_with_an_error_has_failed(line):
    assert read(f"{TRAINING}{line}\n")[0].status == "fail"


@pytest.mark.parametrize(
    "text",
    [
        "ValueError: one sample is broken\n" + TRAINING,
        "ERROR:root:CUDA out of memory. Tried to allocate 2.00 GiB\n" * 5 + TRAINING,
        "ERROR serving.py:9] ValueError: the prompt is too long\n"
        + 'INFO: "POST /v1/chat HTTP/1.1" 200 OK\n',
        "WARNING: OSError: [Errno 116] Stale file handle, retrying\n" + TRAINING,
        TRAINING + "Test Error: \n Accuracy: 64%\nMeanSquaredError: 0.2\nRelativeError: nan\n",
        TRAINING + "SystemExit: 0\n",
        TRAINING + "n1:7:7 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/IPC\n",
        "n1:7:7 [0] NCCL INFO comm 0x1 rank 0 nranks 2 - Init COMPLETE\n",
    ],
)
def test_a_job_that_went_on_has_not(text):
    assert root(text) is None


def test_an_optional_import_does_not_hide_the_real_error():
    text = "ImportError: there is no apex\n" + raised(None, "ValueError: bad")
    assert read(text)[0].summary == "ValueError: bad"


def test_a_traceback_that_is_cut_off_says_less_than_any_other_failure():
    cut = 'Traceback (most recent call last):\n  File "run.py", line 1, in <module>\n'
    warning = "n:1:2 [0] NCCL WARN Call to ibv_modify_qp failed with 110 Connection timed out\n"
    causes = [root(before + cut)[0] for before in ("", warning, "failed (exitcode: 1) local_rank: 1\n")]
    assert causes == ["traceback-cut-off", "nccl-rdma-setup-failed", "noise-child-failed-wrapper"]


def test_a_log_that_ends_while_nccl_starts_says_so():
    nccl = "n1:7:7 [0] NCCL INFO Bootstrap : Using eth0:10.0.0.2<0>\n"
    assert root("loading the model\n" + nccl) == ("nccl-start-unfinished", None)
    assert (root(nccl), read(nccl)[0].id) == (None, "log.ending")


@pytest.mark.parametrize("prefix", ["", "[rank3]: ", "2026-01-02T03:04:05Z "])
def test_nccls_own_words_are_shown(prefix, tmp_path):
    error = "torch.distributed.DistBackendError: NCCL error in: x.cpp:1, internal error"
    lines = ["n:1:2 [0] NCCL WARN a new warning", error, "ncclInternalError: Internal check failed."]
    text = "".join(f"{prefix}{line}\n" for line in [*lines, "Last error:", "a new reason"])
    details = read(text)[0].details
    assert (details["last warning"], details["last error"]) == ("a new warning", "a new reason")
    if not prefix:
        assert "last error: a new reason" in diagdist("explain", "-", stdin=text).out


def test_the_first_exception_of_a_chain_is_shown():
    first = read(
        raised(1, "KeyError: 'a'", "get") + "[rank1]: " + CHAINED.strip() + "\n" + raised(1, "OSError: b")
    )[0]
    assert (first.summary, first.details["first exception"]) == ("OSError: b", "KeyError: 'a'")


INNER = "  File \"data.py\", line 9, in __getitem__\n    f()\nKeyError: 'label'\n"


@pytest.mark.parametrize(
    ("text", "rank"),
    [
        (
            raised(None, "KeyError: Caught KeyError in DataLoader worker process 0.")
            + f"Original Traceback (most recent call last):\n{INNER}",
            None,
        ),
        (
            "(Trainer pid=4) - (ip=10.0.0.8, pid=61) world_rank=2, local_rank=0, node_rank=1\n"
            + raised(
                None, "ray.exceptions.RayTaskError(KeyError): ray::Worker.run() (pid=61, ip=10.0.0.8, repr=x)"
            )
            + INNER,
            2,
        ),
        (
            re.sub(
                "(?m)^(?=.)",
                "(Worker_TP3 pid=9) ERROR 01-02 03:04:05 [executor.py:5] ",
                f"WorkerProc failed to start.\nTraceback (most recent call last):\n{INNER}",
            )
            + raised(None, "RuntimeError: Engine core initialization failed. See root cause above."),
            3,
        ),
        (
            f"[2026-01-02 03:04:05 TP1] Scheduler hit an exception: Traceback (most recent call last):\n{INNER}"
            "[2026-01-02 03:04:06] Received sigquit from a child process.\nKilled\n",
            1,
        ),
    ],
    ids=["loader", "ray", "vllm", "sglang"],
)
def test_the_exception_inside_a_wrapper_is_the_cause(text, rank):
    first = read(text)[0]
    assert (first.cause, first.summary, first.rank) == ("worker-exception", "KeyError: 'label'", rank)


def fingerprints(*calls):
    told = [
        f"Rank {rank} is running collective: CollectiveFingerPrint(SequenceNumber=5, OpType={name}, "
        f"TensorShape=[{size}], TensorDtypes={dtype})"
        for rank, name, size, dtype in calls
    ]
    return raised(
        calls[0][0], f"RuntimeError: Detected mismatch between collectives on ranks. {', but '.join(told)}."
    )


def three(**odd):
    return timeout(0) + timeout(1, **odd) + timeout(2)


USUAL = ("ALLREDUCE", 8, "Float")
BAR = "Map:  40%|####      | 4000/10000 [{}<15:00, 6.67 examples/s]\n"
NUMBERS = {
    "size": (three(size=99), "collective-shape-mismatch", (1,), False),
    "a tie": (timeout(0) + timeout(1, size=99), "collective-shape-mismatch", (), False),
    "operation": (three(operation="BROADCAST"), "rank-conditional-collective", (1,), False),
    "barrier": (three(size=1), "rank-conditional-collective", (1,), True),
    "two groups": (three(size=99, group="7"), "collective-timeout", (), False),
    "all-to-all": (
        timeout(0, 5, "ALLTOALL_BASE", 1) + timeout(1, 5, "ALLTOALL_BASE", 2),
        "collective-timeout",
        (),
        False,
    ),
    "a pipeline": (timeout(0, 5, "SEND") + timeout(1, 5, "RECV"), "collective-timeout", (), False),
    "behind": (three(sequence=49), "device-stalled", (1,), True),
    "dump signals": (signal(0, 9, 8) + signal(1, 9, 8) + signal(2, 8, 8), "rank-stalled", (2,), False),
    "waits in another group": (
        timeout(0, 9, group="7") + signal(0, 8, 8) + signal(1, 8, 8),
        "collective-timeout",
        (),
        False,
    ),
    "desync": (
        timeout(0, 6)
        + "    [3] finished collective #5, but didn't join collective #6 (count from 1)\n"
        + "    [0, 1, 2] joined but didn't finish collective #6 (count from 1)\n",
        "rank-stalled",
        (3,),
        False,
    ),
    "monitored": (
        raised(0, "RuntimeError: [Rank 0]: Ranks 1, 3 failed to pass monitoredBarrier in 9 ms"),
        "rank-stalled",
        (1, 3),
        False,
    ),
    "detail": (
        fingerprints((0, *USUAL), (2, "ALLREDUCE", 8, "Long"))
        + fingerprints((1, *USUAL), (2, "ALLREDUCE", 8, "Long")),
        "collective-dtype-mismatch",
        (2,),
        False,
    ),
    "a bar that ran": (BAR.format("09:58") + timeout(1) + timeout(2), "slow-rank-timeout", (0,), True),
    "a bar that stood": (BAR.format("02:10") + timeout(1) + timeout(2), "collective-timeout", (), False),
    "one is silent": ("".join(map(timeout, (0, 1, 3))), "collective-timeout", (2,), True),
    "a node is silent": ("".join(map(timeout, (*range(8), *range(16, 64)))), "collective-timeout", (), False),
    "an excerpt": ("".join(map(timeout, (2, 3, 4, 6))), "collective-timeout", (), False),
    "a subgroup": ("".join(timeout(rank, group="3") for rank in (0, 1, 3)), "collective-timeout", (), False),
}


@pytest.mark.parametrize("name", NUMBERS)
def test_torchs_numbers(name):
    text, *expected = NUMBERS[name]
    first = read(text)[0]
    culprits = first.culprits or ((first.rank,) if first.rank is not None else ())
    assert [first.cause, culprits, first.is_likely] == expected


def test_a_timeout_of_the_first_collective_points_to_the_transport():
    advice = [read(timeout(0, number) + timeout(1, number))[0].fixes[0].variables for number in (1, 50)]
    assert advice == [{"NCCL_P2P_DISABLE": "1"}, {}]


NEW_FORM = (
    "Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 80.00 GiB of which 1.00 GiB is free. {} Of the "
    "allocated memory {} GiB is allocated by PyTorch, and {} GiB is reserved by PyTorch but unallocated."
)
OLD_FORM = (
    "Tried to allocate 2.00 GiB (GPU 0; 80.00 GiB total capacity; {} GiB already allocated; 1.00 GiB free; "
    "{} GiB reserved in total by PyTorch)"
)


@pytest.mark.parametrize(
    ("numbers", "cause"),
    [
        (NEW_FORM.format("Process 7 has 79.00 GiB memory in use.", 76, 1), "gpu-out-of-memory"),
        (NEW_FORM.format("Process 7 has 79.00 GiB memory in use.", 55, 22), "gpu-memory-fragmented"),
        (
            NEW_FORM.format("Including non-PyTorch memory, this process has 9.00 GiB memory in use.", 8, 0),
            "gpu-busy",
        ),
        (
            NEW_FORM.format("Including non-PyTorch memory, this process has 79.00 GiB memory in use.", 8, 0),
            "gpu-out-of-memory",
        ),
        (OLD_FORM.format(76, 77), "gpu-out-of-memory"),
        (OLD_FORM.format(50, 77), "gpu-memory-fragmented"),
        (OLD_FORM.format(5, 6), "gpu-busy"),
    ],
)
def test_an_out_of_memory_message_is_read(numbers, cause):
    assert root(raised(1, f"torch.OutOfMemoryError: CUDA out of memory. {numbers}")) == (cause, 1)


def test_hardware_outranks_what_it_broke_and_is_never_the_codes_fault():
    text = raised(0, "RuntimeError: CUDA error: an illegal memory access was encountered")
    first = read(text + raised(5, "RuntimeError: CUDA error: uncorrectable ECC error encountered"))[0]
    assert (first.rank, catalogue()[first.cause].action) == (5, "replace-node")


def test_a_local_rank_is_not_a_rank():
    error = re.sub("(?m)^(?=.)", "[default3]:", raised(None, "ValueError: bad"))
    assert (read(error)[0].rank, read(error)[0].details["local rank"]) == (None, "3")
    assert root(error + "[default1]:" + timeout(9)) == ("worker-exception", 11)


def test_a_line_outranks_its_files_name(tmp_path):
    (tmp_path / "rank0.log").write_text(STEPS + raised(5, "ValueError: bad"))
    assert diagdist("explain", tmp_path, "--format=json").report["results"][0]["rank"] == 5


@pytest.mark.parametrize("guilty", [0, 9000, 16_382])
def test_the_silent_rank_among_16384(guilty):
    first = read("".join(timeout(rank) for rank in range(16_384) if rank != guilty))[0]
    assert first.culprits == (guilty,)


@pytest.mark.parametrize("ranks", [range(15), range(18, 24), range(16_383)])
def test_no_rank_is_blamed_that_the_log_does_not_show_to_exist(ranks):
    first = read("".join(map(timeout, ranks)))[0]
    assert (first.cause, first.culprits, first.silent) == ("collective-timeout", (), ())


def test_the_failing_rank_among_16384_whose_lines_are_mixed():
    lost, guilty = "RuntimeError: Connection closed by peer", 11_111
    tracebacks = [raised(rank, "ValueError: bad" if rank == guilty else lost) for rank in range(16_384)]
    by_line = zip(*(text.splitlines(keepends=True) for text in tracebacks), strict=True)
    first = read("".join(line for lines in by_line for line in lines))[0]
    assert (first.culprits, first.evidence[0].frames[0].file) == ((guilty,), "t.py")


def test_the_rank_that_reports_a_mismatch_is_not_blamed_for_that():
    line = "[rank1]: RuntimeError: Detected mismatch between collectives on ranks. Rank 1 is running collective: "
    result = read(
        "-- Process 1 terminated with the following error:\n"
        + line
        + "CollectiveFingerPrint(OpType=ALLREDUCE, TensorShape=[8])"
    )[0]
    assert (result.cause, result.rank, result.details) == (
        "rank-conditional-collective",
        None,
        {"reported by": "1"},
    )


def test_a_bundle_keeps_its_own_verdict(tmp_path):
    dumps = CHECKOUT / "tests/data/dumps/nccl-uneven"
    assert diagdist("explain", dumps, "--out", tmp_path).code == 1
    for saved in (tmp_path, tmp_path / "report.zip", tmp_path / "report.json"):
        assert diagdist("explain", "--format=json", saved).roots == [("fail", "uneven-inputs")]
