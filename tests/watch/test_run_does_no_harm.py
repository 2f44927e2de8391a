"""A job does under `diagdist run` what it does alone."""

import functools
import json
import os
import signal
import subprocess
import sys

import pytest
from comparison import STUB, WITHOUT_PY_SPY, Case, difference
from harness import DIAGDIST, PATIENCE, TORCHRUN, Tracked, execute, linux_only, needs_namespaces, wait_until

from diagdist.agent.taps import quietly

pytestmark = linux_only
RUN = (*DIAGDIST, "run", "--")


def alone_and_watched(work):
    alone = work(())
    assert work(RUN) == alone
    return alone


def python(code):
    return sys.executable, "-c", code


@pytest.mark.parametrize(
    "case",
    [
        Case("handlers", "SIGTERM", "every process"),
        Case("handlers", "SIGTERM", "the first"),
        Case("handlers", "SIGTERM", "its name", output="file"),
        Case("handlers", "SIGUSR1", "the group"),
        Case("handlers", "SIGXCPU", "the first"),
        Case("handlers", "SIGHUP", "the first", ignored="SIGHUP"),
        Case("descriptors", "SIGINT", "the group", ignored="SIGINT"),
        Case("forks", "SIGINT", "the first"),
        Case("pools", "SIGKILL", "the first"),
        Case("sigwait", ignored="SIGCHLD", output="file"),
        Case("collects", "standstill", has_py_spy=False),
        Case("debugger", "lost reader"),
        Case("raises", "slow reader", output="merged"),
        Case("crashes"),
    ],
    ids=str,
)
def test_a_job_ends_as_it_does_alone(case, tmp_path):
    """lab/test_no_harm.py has hundreds more, on every Python."""
    assert difference(case, sys.executable, tmp_path) == ""


def test_a_signal_by_diagdists_own_name_reaches_the_job(tmp_path):
    script = '"$@" & until [ -e up ]; do sleep 0.1; done; for p in $! $(cat /proc/$!/task/*/children); do '
    script += "grep -qa diagdist /proc/$p/cmdline && kill $p; done; wait $!"
    job = ("sh", "-c", "touch up; exec sleep 999")
    assert execute("sh", "-c", script, "sh", *RUN, *job, cwd=tmp_path).code == 143


def test_the_job_inherits_what_it_would_alone(tmp_path):
    (tmp_path / "script").write_text(
        "grep ^Sig[BI] /proc/self/status; env | grep ^LC_; stat -Lc %F /dev/stderr"
    )
    (tmp_path / "script").chmod(0o755)  # it has no #! line

    def work(prefix):
        start = 'trap "" INT USR2; unset LC_ALL LC_CTYPE; LANG=C "$@" 2>log'
        return execute("sh", "-c", start, "sh", *prefix, "./script", cwd=tmp_path).out

    assert "regular" in alone_and_watched(work)


@pytest.mark.parametrize("redirection", ["2>>log", "2>&1 | cat >>log"])
def test_the_error_output_is_read_from_a_file_as_from_a_pipe(redirection, tmp_path):
    (tmp_path / "log").write_text("an earlier job\n")
    job = ("sh", "-c", "echo its last words >&2; exit 3")
    watched = (*DIAGDIST, "run", "--with-output", "--out=out", "--", *job)
    execute("sh", "-c", f'"$@" {redirection}', "sh", *watched, cwd=tmp_path)
    assert json.loads((tmp_path / "out/report.json").read_text())["results"][0]["log"] == "its last words\n"


NOISY = "for n in $(seq 2000); do echo noise noise noise >&2; done; echo finished >$0"


@pytest.mark.parametrize("streams", ["2>/dev/full", ">&-", "2>&-", ">/dev/full 2>&1"])
def test_output_that_cannot_be_written(streams, tmp_path):
    def work(prefix):
        mark = tmp_path / str(len(prefix))
        run = execute("sh", "-c", f'"$@" {streams}', "sh", *prefix, "sh", "-c", NOISY, mark)
        return run.code, mark.read_text(), "Traceback" in run.err

    assert alone_and_watched(work) == (0, "finished\n", False)


@pytest.mark.parametrize("job", [("yes",), python("while True: print('y')")])
def test_a_reader_that_leaves_is_no_failure(job):
    def work(prefix):
        run = execute("sh", "-c", '"$@" | head -n 1', "sh", *prefix, *job)
        return run.out, "diagdist" in run.err

    assert alone_and_watched(work) == ("y\n", False)


@pytest.mark.parametrize("code", [0, 99])
def test_background_work_outlives_the_job(code, tmp_path):
    def work(prefix):
        go = tmp_path / f"go{len(prefix)}"
        script = f"(until [ -e {go} ]; do sleep 0.1; done; echo uploaded >&2) & exit {code}"
        with subprocess.Popen([*prefix, "sh", "-c", script], stderr=subprocess.PIPE) as job:
            job.wait()
            go.touch()
            return job.returncode, job.stderr.read().splitlines()[-1]

    assert alone_and_watched(work) == (code, b"uploaded")


JOINS = "import os, time, torch.distributed as dist; dist.init_process_group(); time.sleep(2); open('joined', 'w')\n"
UNTIL_JOINED = "until [ -e joined ]; do sleep 0.1; done"


def test_a_rank_that_is_left_behind_is_ended_once_it_has_saved_its_checkpoint(tmp_path):
    rank = JOINS + "for n in range(8): open('saved', 'a').write(str(n)); time.sleep(1)\ntime.sleep(9999)"
    job = ("sh", "-c", f'"$@" & {UNTIL_JOINED}; exit 1', "sh", *python(rank))
    run = execute(*DIAGDIST, "run", "--hang-after=6", "--", *job, cwd=tmp_path, variables=STUB)
    assert (run.code, (tmp_path / "saved").read_text()) == (1, "01234567")
    assert "were ended: rank 0 (process" in run.err


def test_a_hung_job_is_ended_and_one_that_only_has_its_variables_is_not(tmp_path):
    """As with sbatch, a process that was there before starts the other job."""
    hung = "import json, os, torch.distributed as dist\njson.dump(dict(os.environ), open('partial', 'w'))\n"
    hung += "os.rename('partial', 'variables'); dist.init_process_group(); dist.barrier(9999)"
    command = [*DIAGDIST, "run", "--hang-after=4", "--kill-on-hang", "--", *python(hung)]
    with subprocess.Popen(command, env=Tracked(STUB).variables, cwd=tmp_path, stderr=subprocess.PIPE) as job:
        wait_until((tmp_path / "variables").exists)
        variables = json.loads((tmp_path / "variables").read_text())
        with subprocess.Popen(
            python(JOINS + "input()"), env=variables, cwd=tmp_path, stdin=subprocess.PIPE
        ) as other:
            errors = job.communicate(timeout=PATIENCE)[1]
            other.communicate(b"\n")
    assert (job.returncode, other.returncode, b"ended the hung job" in errors) == (124, 0, True)


FILLS_THE_DISK = """
import os, time, torch.distributed as dist
dist.init_process_group()
time.sleep(1)
os.system("cat /dev/zero >$TMPDIR/filler 2>/dev/null")
for step in range(100):
    dist.barrier(0.1)
print("made every step", flush=True)
dist.barrier(9999)
"""


@needs_namespaces
def test_a_full_disk_neither_ends_a_healthy_job_nor_hides_a_hang():
    run = execute(
        *(*DIAGDIST, "run", "--hang-after=4", "--kill-on-hang", "--", *python(FILLS_THE_DISK)),
        host='mount -t tmpfs -o size=1m small "$TMPDIR"',
        variables=STUB,
    )
    assert (run.code, run.out, "waiting in barrier()" in run.err) == (124, "made every step\n", True)


@needs_namespaces
def test_a_clock_that_steps_back_hides_nothing(tmp_path):
    """The kernel then shows an earlier time of booting."""
    job = "import os, torch.distributed as dist; dist.init_process_group()\n"
    job += "os.system('cat earlier >now'); dist.barrier(9999)"
    host = "cat /proc/stat >now; awk '/^btime/{$2-=60}1' now >earlier; mount --bind now /proc/stat"
    flags = ("--hang-after=3", "--kill-on-hang")
    run = execute(*DIAGDIST, "run", *flags, "--", *python(job), host=host, variables=STUB, cwd=tmp_path)
    assert (run.code, "waiting in barrier()" in run.err) == (124, True)


def test_a_job_that_makes_calls_is_only_counted():
    job = """import sys, threading, time, torch, torch.distributed as dist
looks = []
sys.addaudithook(lambda name, _: name == "sys._current_frames" and looks.append(name))
threads = threading.active_count()
dist.init_process_group()
for step in range(120):
    dist.barrier(0.05)
print(looks, torch.recorder_reads, threading.active_count() - threads)"""
    spied = "import sys, diagdist.cli as c, diagdist.processes.live_stacks as s; s._start_spy = print; sys.exit(c.main())"
    assert execute(*python(spied), "run", "--", *python(job), variables=STUB).out == "[] [] 0\n"


def test_without_py_spy_a_rank_gives_its_own_stack(tmp_path):
    (tmp_path / "übung.py").write_text(
        "import torch.distributed as dist\ndist.init_process_group()\ndist.barrier(9999)"
    )
    flags = ("--hang-after=3", "--kill-on-hang")
    run = execute(*WITHOUT_PY_SPY, "run", *flags, "--", sys.executable, tmp_path / "übung.py", variables=STUB)
    assert (run.code, "übung.py:3 in <module>" in run.err) == (124, True)


COMPILED_AND_SUBCLASSED = """
import torch, torch.distributed as dist
from torch._dynamo.utils import counters
dist.init_process_group("gloo")
@torch.compile(backend="eager")
def stage(x):
    dist.recv(x, 0) if dist.get_rank() else dist.send(x.sin(), 1)
    return x.cos()
stage(torch.ones(4))
class Group(dist.ProcessGroup):
    pass
try:
    Group(0, 2).send([torch.ones(1)], 1, 0)
except RuntimeError as error:
    kind = type(error).__name__
if dist.get_rank():
    print(kind, dict(counters["frames"]), sorted(counters["graph_break"].values()))
dist.destroy_process_group()
"""


@pytest.mark.torch
@pytest.mark.variant
def test_counting_sends_does_not_show_in_torch_compile_or_in_a_subclass(tmp_path):
    (tmp_path / "job.py").write_text(COMPILED_AND_SUBCLASSED)

    def work(prefix):
        run = execute(
            *prefix, sys.executable, *TORCHRUN, "--standalone", tmp_path / "job.py", leaves_files=True
        )
        return run.out, run.err.count("Warning")

    assert alone_and_watched(work)[0].startswith("RuntimeError {'total'")


TERMINATES_WITH_THE_GIL = """
import ctypes, threading, time, torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
keeps_the_gil = ctypes.PyDLL(None)
terminate = ctypes.CDLL("libstdc++.so.6")._ZSt9terminatev
keeps_the_gil.pthread_create(ctypes.byref(ctypes.c_size_t()), None, terminate, None)
keeps_the_gil.sleep(9999)
"""


@pytest.mark.torch
def test_native_code_can_abort_while_it_keeps_the_gil():
    def work(prefix):
        run = execute("sh", "-c", '"$@"; exit $?', "sh", *prefix, *python(TERMINATES_WITH_THE_GIL))
        return run.code, "terminate called" in run.err

    assert alone_and_watched(work) == (134, True)


def test_a_handler_that_native_code_has_put_in_stays():
    job = python(
        "import ctypes, signal; libc = ctypes.CDLL(None); libc.signal.restype = ctypes.c_size_t\n"
        "libc.signal(signal.SIGSEGV, libc.getpid); import torch\n"
        "print(libc.signal(signal.SIGSEGV, 0) == ctypes.cast(libc.getpid, ctypes.c_void_p).value)"
    )
    assert execute(*RUN, *job, variables=STUB).out == "True\n"


def test_the_jobs_own_modules_may_have_standard_names(tmp_path):
    for name in ("resource", "base64"):
        (tmp_path / f"{name}.py").write_text("print('imported')")
    (tmp_path / "job.py").write_text("import torch")
    assert execute(*RUN, sys.executable, tmp_path / "job.py", variables=STUB).out == ""


def test_a_signal_to_the_group_reaches_a_command_that_makes_its_own(tmp_path):
    def work(prefix):
        mark = tmp_path / str(len(prefix))
        command = [*prefix, "timeout", "999", "sh", "-c", f"touch {mark}; exec sleep 999"]
        with subprocess.Popen(command, start_new_session=True, stderr=subprocess.DEVNULL) as job:
            wait_until(mark.exists)
            os.killpg(job.pid, signal.SIGTERM)
            return job.wait(PATIENCE) in (143, -signal.SIGTERM)

    assert alone_and_watched(work)


def test_a_stop_that_is_inherited_as_ignored_does_not_excuse_a_failure():
    job = python("import os, time; os.kill(os.getppid(), 2); time.sleep(2); raise SystemExit(3)")
    run = execute("sh", "-c", 'trap "" INT; exec "$@"', "sh", *RUN, *job)
    assert (run.code, "FAIL" in run.err) == (3, True)


def failing(folder, words, before=":"):
    return (
        *DIAGDIST,
        "run",
        "--with-output",
        "--out",
        folder,
        "--",
        "sh",
        "-c",
        f"{before}; echo {words} >&2; exit 1",
    )


def logs_in(folder):
    found = {path.parent: json.loads(path.read_text()) for path in folder.rglob("report.json")}
    return {
        str(path.relative_to(folder)): report["results"][0]["log"].strip() for path, report in found.items()
    }


def test_no_job_replaces_the_bundle_of_another(tmp_path):
    out = tmp_path / "out"
    execute(*failing(out, "first"))
    waits = f"touch {tmp_path}/up; read line"
    with subprocess.Popen(failing(out, "slow", waits), stdin=subprocess.PIPE, stderr=subprocess.PIPE) as slow:
        wait_until((tmp_path / "up").exists)
        execute(*failing(out, "second"))
        execute(*failing(out, "third"))
        slow.communicate(b"\n")
    assert logs_in(out) == {".": "third", "earlier/job": "first", "earlier/job-2": "second", "job": "slow"}


def test_a_problem_with_the_out_folder_does_not_keep_the_job_from_running(tmp_path):
    execute(*failing(tmp_path / "out", "first"))
    (tmp_path / "out/report.md").write_text("my notes")
    assert str(tmp_path / "out/job/report.md") in execute(*failing(tmp_path / "out", "second")).err
    assert (tmp_path / "out/report.md").read_text() == "my notes"
    run = execute(*failing(tmp_path / "out/report.md", "third"))
    assert (run.code, "it is a file" in run.err, "third" in run.err) == (1, True, True)


def on_a_terminal(script, *typed):
    """Run it in a shell with job control. Each of `typed` is a prompt to wait for, and what to type then."""
    import pty

    screen, terminal = pty.openpty()
    command = ["setsid", "--ctty", "--wait", "bash", "--norc", "-mc", *script]
    with (
        subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal),
        open(screen, "r+b", 0) as tty,
    ):
        os.close(terminal)
        seen = b""
        for prompt, keys in (*typed, (b"the end", b"")):
            start = len(seen)
            while prompt not in seen[start:]:
                try:
                    seen += tty.read(1000)
                except OSError:
                    pytest.fail(f"the shell has ended, after {seen}")
            tty.write(keys)
    return seen.decode()


def test_a_job_in_the_background_keeps_its_terminal():
    job = python("open('/dev/tty').close(); print('has a terminal')")
    assert "has a terminal" in on_a_terminal(['"$@" & wait; echo the end', "sh", *RUN, *job])


def test_ctrl_c_into_pdb_does_not_end_the_job():
    job = python(
        "import pdb, signal, time\nsignal.signal(signal.SIGINT, signal.default_int_handler)\nfor _ in 1, 2:\n"
        "    try: print('working', flush=True); time.sleep(999)\n"
        "    except KeyboardInterrupt: pdb.Pdb(nosigint=True).set_trace(); pass\nprint('resumed')"
    )
    keys = [
        (b"working", b"\x03"),
        (b"(Pdb)", b"time.sleep(8);;c\n"),
        (b"working", b"\x03"),
        (b"(Pdb)", b"c\n"),
    ]
    assert "code 0" in on_a_terminal(['trap : INT; "$@"; echo code $?, the end', "sh", *RUN, *job], *keys)


READS_A_LINE = ("sh", "-c", "echo working; read line; echo got $line")


def test_ctrl_z_gives_the_shell_its_terminal_back():
    keys = [(b"working", b"\x1a"), (b"paused 148", b"input\n")]
    script = '"$@"; echo paused $?; fg >/dev/null; echo code $?, the end'
    assert "got input\r\ncode 0" in on_a_terminal([script, "sh", *RUN, *READS_A_LINE], *keys)


def test_ctrl_c_ends_a_scripts_loop():
    loop = ("bash", "-c", 'for _ in 1 2; do "$@"; echo went on; done', "bash", *RUN, *READS_A_LINE)
    script = 'set +m; trap : INT; "$@"; echo code $?, the end'
    assert "went on" not in on_a_terminal([script, "sh", *loop], (b"working", b"\x03\n"))


def test_a_ranks_helpers_leave_no_files_behind():
    code = """import os, subprocess, sys, time, torch.distributed as dist
dist.init_process_group()
files = lambda: [name for name in os.listdir(os.environ["DIAGDIST_JOB"]) if "." in name]
before = files()
children = [os.fork() or os._exit(0) for _ in range(30)]
[os.waitpid(pid, 0) for pid in children]
[subprocess.run([sys.executable, "-c", "import torch"]) for _ in range(3)]
deadline = time.monotonic() + 120
while len(files()) > len(before) and time.monotonic() < deadline:
    time.sleep(0.5)
print(len(files()) - len(before))"""
    assert execute(*RUN, *python(code), variables=STUB).out == "0\n"


COUNTS_LOST_EXCEPTIONS = """
import signal
raised = lost = 0
def stop(*_):
    global raised
    raised += 1
    raise RuntimeError
signal.signal(signal.SIGALRM, stop)
for count in range(300):
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.001)
        while raised == count:
            step()
        lost += 1
    except RuntimeError:
        pass
print(lost)
"""
# That is how torchrun learns of SIGTERM.
POLLS_A_CHILD = """
import subprocess
child = subprocess.Popen(["true"])
def step():
    child.returncode = 0
"""
# To a peer that is not there, since two real ranks would fall out of step at the first exception.
SENDS_A_MESSAGE = """
import torch, torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
tensor = torch.ones(1)
def step():
    dist.isend(tensor, 1)
"""


@pytest.mark.parametrize(
    "step", [POLLS_A_CHILD, pytest.param(SENDS_A_MESSAGE, marks=pytest.mark.torch)], ids=["exit code", "send"]
)
def test_an_exception_from_a_signal_handler_reaches_the_job(step):
    job = python(step + COUNTS_LOST_EXCEPTIONS)
    assert alone_and_watched(lambda prefix: execute(*prefix, *job).out) == "0\n"


def stop(number, frame):
    raise TimeoutError


def stop_once(*arguments):
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    raise TimeoutError


class Stopper:
    def __call__(self, number, frame):
        stop(number, None)


@pytest.mark.parametrize("handler", [stop, stop_once, Stopper(), functools.partial(stop_once, "a reason")])
def test_a_hook_swallows_its_own_errors_and_not_those_of_a_signal_handler(handler):
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with quietly():
            stop(signal.SIGUSR1, None)
        with pytest.raises(TimeoutError), quietly():
            signal.raise_signal(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, before)
