"""Launches, errors that a job outlives, chains, and the digest."""

import gzip
import io
import json
import re
import tarfile

import pytest
from harness import diagdist
from made_up_logs import BAD, CHAINED, raised, read, root, timeout

from diagdist.causes import catalogue
from diagdist.logs.explain import explain

FAILED = "failed (exitcode: 1) local_rank: 1 (pid: 9) of binary: python\n"
CANCELLED = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-02 ***\n"
LOGGED = raised(None, "KeyError: 'move'", "parse")
CHATTER = "a line that says nothing of steps\n" * 2000
THREAD = raised(None, "OSError: handle is closed", "_bootstrap_inner").replace(
    "t.py", "/lib/python3/threading.py"
)


def steps(first, last):
    return "".join(f"step {step} loss 0.{step}\n" for step in range(first, last))


def explained(tmp_path, data, name="job.log"):
    (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return explain([str(tmp_path / name)])


def test_each_launch_has_its_own_end_and_none_is_due_to_another(tmp_path):
    text = raised(1, BAD) + FAILED + steps(1, 9) + "Training completed\n" + steps(1, 4) + CANCELLED
    report = explained(tmp_path, text)
    roots = [
        (each.cause, each.details["launch"]) for each in report.results if each.is_problem and not each.due_to
    ]
    assert roots == [("worker-exception", "1 of 3"), ("job-stopped", "3 of 3")]
    assert report.digest[3] == "Launch 2, from line 6, completed. Last progress: step 8 loss 0.8 (line 13)."


def test_a_script_that_is_run_twice_with_no_launcher_has_two_launches():
    first, second, *_ = read(raised(None, BAD) + steps(1, 9) + raised(None, "OSError: later"))
    assert (first.summary, second.summary, second.due_to) == (BAD, "OSError: later", None)


@pytest.mark.parametrize(
    ("text", "summary", "is_likely"),
    [
        (LOGGED + steps(1, 3) + raised(None, BAD), BAD, False),
        (LOGGED + CHATTER + raised(None, BAD), BAD, False),
        (LOGGED + CHATTER[:3400] + raised(None, "EOFError"), "KeyError: 'move'", True),
        (raised(None, BAD) + steps(1, 50), BAD, True),  # its standard output was flushed as it died
        ("Error executing job with overrides: []\n" + LOGGED + steps(1, 9), "KeyError: 'move'", False),
        (THREAD + raised(None, BAD), BAD, False),
        (raised(None, "RuntimeError: the actor could not start:") + "\n" + LOGGED, "KeyError: 'move'", False),
        (
            raised(None, "ValueError: it is smaller than the\nnumber of devices"),
            "ValueError: it is smaller than the number of devices",
            False,
        ),
        (
            raised(1, BAD, "load") + "[rank1]: " + CHAINED.strip() + "\n" + raised(1, "OSError: in clean-up"),
            BAD,
            False,
        ),
        (
            "usage: tool [-h]\ntool: error: argument --lr: invalid float value\n",
            "tool: error: argument --lr: invalid float value",
            False,
        ),
        ("E 7 run.cc:11] Check failed: cores.size() == 8\n", "Check failed: cores.size() == 8", False),
        (" 4%|#   | 4/99 [00:01<00:09, 4.0it/s]Killed\n", "4%|# | 4/99 [00:01<00:09, 4.0it/s]Killed", False),
        (raised(None, "KeyboardInterrupt") + timeout(1), "KeyboardInterrupt", False),
    ],
    ids=range(13),
)
def test_the_earliest_error_that_was_not_outlived_leads(text, summary, is_likely):
    first = read(text)[0]
    assert (first.status, first.summary, first.is_likely) == ("fail", summary, is_likely)


def test_an_error_that_recurs_while_the_steps_go_on_is_a_warning():
    first = read("".join(steps(step, step + 1) + LOGGED for step in range(5)))[0]
    assert (first.status, first.cause, "5 times" in first.summary) == ("warn", "error-recurs", True)


@pytest.mark.parametrize(
    "text",
    [steps(1, 9) + THREAD, LOGGED + "".join(f"\r {n}%|#  | {n}/99 [00:01<00:09, 4.0it/s]" for n in range(9))],
)
def test_a_job_that_has_outlived_its_error_passes(text):
    assert root(text) is None


def test_another_error_is_listed_and_not_said_to_have_followed():
    text = diagdist("explain", "-", stdin=raised(0, BAD) + raised(1, "OSError: other") + FAILED).out
    assert re.search(r"Followed .*failed \(exitcode(.|\n)*Also +rank 1.*OSError: other", text)
    assert "This is not a known cause" in text


def test_the_users_frame_is_kept_from_a_deep_traceback_and_from_the_first_of_a_chain():
    deep = '  File "/site-packages/a.py", line 1, in f\n' * 99
    inner = raised(None, "StopIteration", "rows").replace("t.py", "data.py").replace("    f()\n", deep)
    first = read(inner + CHAINED + raised(None, "RuntimeError: generator raised StopIteration"))[0]
    assert (first.site.file, first.details["first exception"]) == ("data.py", "StopIteration")


def test_a_digest_stays_short(tmp_path):
    words = [a + b for a in "abcdefghij" for b in "abcdefghij"]
    digest = explained(
        tmp_path, "".join(raised(1, f"OSError: {word}") + FAILED + steps(1, 3) for word in words)
    ).digest
    assert (digest[1], len(digest) <= 40) == ("The log holds 101 launches.", True)


def in_tar(data):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        (member := tarfile.TarInfo("a.log")).size = len(data)
        archive.addfile(member, io.BytesIO(data))
    return file.getvalue()


@pytest.mark.parametrize("pack", [gzip.compress, in_tar, lambda data: gzip.compress(in_tar(data))])
def test_a_file_that_is_cut_short_never_passes(pack, tmp_path):
    data = pack(steps(1, 9000).encode())
    assert explained(tmp_path, data).exit_code() == 0
    report = explained(tmp_path, data[: len(data) // 2])
    assert (report.exit_code(), report.results[0].cause) == (1, "log-cut-short")


def test_json_that_is_cut_short_is_refused():
    text = json.dumps([{"message": line} for line in steps(1, 99).splitlines()], indent=1)
    assert diagdist("explain", "-", stdin=text[:900]).refused("cut short")


@pytest.mark.parametrize("name", ["Fuë Bôbö-Diçgütô", "Žofie", "é" * 40, "数据"])
def test_utf_8_is_read_as_utf_8(name, tmp_path):
    assert explained(tmp_path, raised(1, f"OSError: {name}")).results[0].summary == f"OSError: {name}"


def test_a_launchers_own_tag_does_not_hide_torchruns_rank():
    summary = (
        "  host      : n1\n  rank      : 11 (local_rank: 3)\n  exitcode  : 1 (pid: 5)\nChildFailedError: \n"
    )
    text = re.sub("(?m)^(?=.)", "[1,mpirank:1,algo-2]<stderr>:", raised(None, BAD) + summary)
    assert root(text) == ("worker-exception", 11)


@pytest.mark.parametrize(
    ("xid", "action"),
    [
        ("145, RLW_CTRL Nonfatal XC0", None),
        ("38, pid=7", None),
        ("154, GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)", None),
        ("94, pid=7, Contained", "retry"),
        ("149, NETIR_LINK_EVT Fatal XC0", "replace-node"),
        *((f"{number}, pid=7", "replace-node") for number in (109, 110, 136, 156, 158)),
    ],
)
def test_an_xid_has_nvidias_action(xid, action):
    found = root(f"NVRM: Xid (PCI:0000:04:00): {xid}\n{CHATTER}")
    assert (found and catalogue()[found[0]].action) == action
