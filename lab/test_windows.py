"""diagdist on Windows Python and the official Windows wheels, under Wine."""

import functools
import shutil
from pathlib import Path

import wine
from environments import CHECKOUT, LAB, linux_python
from harness import ALL_REDUCE_JOB, TORCHRUN, Run, Tracked, diagdist, wait_until
from wine import windows_path, windows_python

REPORTS = LAB / "reports"
JOB = CHECKOUT / "tests/data/job.py"


def on_windows(*command, **options):
    done = wine.run(*(windows_path(word) if isinstance(word, Path) else word for word in command), **options)
    return Run(done.returncode, done.stdout, done.stderr)


@functools.cache
def diagnosed(torch):
    shutil.rmtree(REPORTS / torch, ignore_errors=True)
    return on_windows(
        windows_python(torch), "-m", "diagdist", "doctor", "--format=json", "--out", REPORTS / torch
    )


def in_cmd(folder, *command, first=""):
    """From a batch file, which has the line `first` before the command."""
    line = " ".join(windows_path(word) if isinstance(word, Path) else word for word in command)
    (folder / "job.cmd").write_text(f"{first}\r\n" + line.replace("/", "\\") + "\r\n")
    return on_windows("cmd", "/c", "job.cmd", cwd=folder)


def with_fixes(torch, folder, *arguments):
    """In cmd, with the line that the doctor printed."""
    load = diagnosed(torch).err.rpartition("in cmd: ")[2].strip()
    return in_cmd(folder, windows_python(torch), *arguments, first=load)


def test_1_13_0_lacks_sigkill_and_1_13_1_does_not_need_it():
    assert diagnosed("1.13.0").roots == [("fail", "windows-signal-missing")]
    assert diagnosed("1.13.0").results["install.launcher"]["reproducer"]["reproduced"] is True
    assert on_windows(windows_python("1.13.1"), REPORTS / "1.13.0/repro/install.launcher.py").code == 0
    assert diagnosed("1.13.1").code == 0, diagnosed("1.13.1").roots


def test_2_4_0_lacks_libuv_and_the_hook_lets_lightning_fit(tmp_path):
    run = diagnosed("2.4.0")
    assert run.roots == [("fail", "libuv-not-built")]
    tried = {
        check: {fix["text"]: fix["verified"] for fix in result["fixes"]}
        for check, result in run.results.items()
    }
    assert (tried["rendezvous.env"]["USE_LIBUV=0"], tried["launch.static"]["USE_LIBUV=0"]) == (True, False)
    assert all(result["reproducer"]["reproduced"] for result in run.results.values() if result["reproducer"])
    fit = Path(__file__).with_name("lightning_fit.py")
    assert "without libuv" in on_windows(windows_python("2.4.0"), fit, cwd=tmp_path).err
    assert "fitted on 2 ranks" in with_fixes("2.4.0", tmp_path, fit).out


def test_2_14_1_runs_torchrun_with_the_fixes(tmp_path):
    assert diagnosed("2.14.1").roots == [("fail", "libuv-not-built")]
    (tmp_path / "job.py").write_text(ALL_REDUCE_JOB)
    assert with_fixes("2.14.1", tmp_path, *TORCHRUN, "job.py").out.count("total=2") == 2


def test_2_8_0_has_no_gloo_device():
    assert diagnosed("2.8.0").roots.count(("fail", "gloo-unsupported-device")) == 1


def test_2_4_0_as_shipped_lacks_a_dll():
    run = on_windows(windows_python("2.4.0", as_shipped=True), "-m", "diagdist", "doctor", "--format=json")
    assert run.roots == [("fail", "windows-dll-missing")]


def test_a_deadline_shows_the_stacks_and_leaves_no_process():
    tracked = Tracked()
    arguments = (
        "-m",
        "diagdist",
        "doctor",
        "--format=json",
        "--only=failure.pool",
        "--skip=rendezvous.file,failure.spawn,failure.torchrun",
    )
    result = on_windows(windows_python("1.13.1"), *arguments, variables={"TEST_MARK": tracked.mark}).results[
        "failure.pool"
    ]
    assert result["cause"] == "pool-swallows-exception"
    assert "barrier" in result["evidence"][0]["stack"]
    assert wait_until(lambda: not [p for p in tracked.processes() if "python" in " ".join(p.cmdline())], 5)


def test_run_fixes_torchrun_and_finds_a_hang():
    python = windows_python("2.14.1")
    run = (
        python,
        "-m",
        "diagdist",
        "run",
        "--fix=libuv-not-built",
        "--hang-after=10",
        "--kill-on-hang",
        "--",
        python,
        *TORCHRUN,
        JOB,
    )
    assert on_windows(*run, "healthy").code == 0
    hung = on_windows(*run, "sleep")
    assert (hung.code, "[rank-stalled] Who rank 1" in " ".join(hung.err.split())) == (
        124,
        True,
    ), hung.err


def test_the_plugin_passes_fails_and_times_out_without_libuv(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import time, pytest, torch.distributed as dist\n"
        "pytestmark = pytest.mark.distributed(timeout=15)\n"
        "def test_passes(): dist.barrier()\n"
        "def test_fails(rank): assert rank == 0\n"
        "def test_hangs(rank): time.sleep(9999) if rank else dist.barrier()\n"
    )
    out = on_windows(windows_python("2.14.1"), "-m", "pytest", cwd=tmp_path).out
    assert all(
        words in out
        for words in ("2 failed, 1 passed", "rank 1 failed", "timed out after 15 s", "in test_hangs")
    ), out


def test_the_grid_shows_both_boundaries():
    for torch in ("1.13.0", "1.13.1", "2.3.1", "2.4.0", "2.8.0", "2.14.1"):
        diagnosed(torch)
    assert diagdist("doctor", "--python", linux_python("2.4.1"), "--out", REPORTS / "linux").code == 0
    grid = " ".join(diagdist("report", REPORTS).out.split())
    assert "fails on 1.13.0, passes from 1.13.1" in grid
    assert "passes on 2.3.1, fails from 2.4.0, Windows only" in grid


def test_the_launcher_of_2_3_1_crashes_on_python_3_12(tmp_path):
    python = windows_python("2.3.1", python="3.12")
    run = on_windows(python, "-m", "diagdist", "doctor", "--format=json", "--only=launch.standalone")
    assert run.roots == [("fail", "python312-c10d-segfault")]
    (tmp_path / "job.py").write_text(ALL_REDUCE_JOB)
    job = (*TORCHRUN, "--standalone", tmp_path / "job.py")
    (tmp_path / "job.log").write_text(on_windows(python, "-X", "faulthandler", *job).err)
    assert diagdist("explain", "--format=json", tmp_path / "job.log").roots == run.roots
    # On Windows, `run` reads standard error only from a file.
    in_cmd(tmp_path, python, "-m", "diagdist", "run", "--", python, *job, "2>", "run.log")
    assert "[python312-c10d-segfault]" in (tmp_path / "run.log").read_text()
