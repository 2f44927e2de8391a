"""What holds a real process up, from the kernel and py-spy."""

import contextlib
import signal
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import psutil
import pytest
from harness import linux_only, wait_until

from diagdist.model import stacks
from diagdist.observe import memory, obstacles
from diagdist.processes import live_stacks, trees

pytestmark = linux_only
START = """import asyncio, atexit, fcntl, http.server, multiprocessing, os, signal, threading, time
def linger():
    threading.Event().wait()
class Store:
    get = staticmethod(lambda key: None)
"""
SERVER = "http.server.HTTPServer(('127.0.0.1', 0), None).serve_forever"


@pytest.fixture
def look(tmp_path):
    """Starts some code, and returns its obstacle and the function that is shown, once `until` holds of them."""
    started = []

    def look(code, until, **options):
        (script := tmp_path / "job.py").write_text(START + textwrap.dedent(code))
        started.append(psutil.Popen([sys.executable, script], cwd=tmp_path, stderr=subprocess.DEVNULL))

        def seen():
            threads = live_stacks.from_outside([started[-1].pid])[started[-1].pid]
            if isinstance(threads, str):
                return None
            subject = obstacles.Subject(
                process=started[-1], threads=threads, **{"rank_of": {}.get, **options}
            )
            obstacle = obstacles.find(subject)
            shown = stacks.shown_frame(obstacles.telling_stack(subject, obstacle))
            return (obstacle, shown) if until(obstacle, shown) else None

        return wait_until(seen)

    yield look
    for process in [*trees.descendants(started), *started]:
        with contextlib.suppress(psutil.Error):
            process.send_signal(signal.SIGKILL)
    for process in started:
        process.wait()


@pytest.mark.parametrize(
    ("code", "kind", "name", "function"),
    [
        ("os.kill(os.getpid(), signal.SIGSTOP)", "stopped", "process ", "<module>"),
        ("threading.Thread(target=linger).start()", "exit", "a thread", "linger"),
        ("multiprocessing.get_context('fork').Process(target=linger).start()", "exit", "a child", "linger"),
        ("q = multiprocessing.Queue(); q.put(bytes(10**6))", "exit", "queue", "_send"),
        ("atexit.register(linger)", "exit", "", "linger"),
        (f"{SERVER}()", "requests", "", "<module>"),
        (f"threading.Thread(target={SERVER}).start(); linger()", "requests", "", "linger"),
        ("asyncio.new_event_loop().run_forever()", "requests", "", "<module>"),
    ],
)
def test_what_holds_it_up(code, kind, name, function, look):
    obstacle, _ = look(code, lambda found, shown: found and found.kind == kind and shown.function == function)
    assert name in obstacle.name


def test_a_daemon_is_not_shown_in_the_place_of_the_thread_that_python_waits_for(look):
    code = """
        def beat(): time.sleep(9999)
        for target, daemon in ((beat, True), (linger, False), (beat, True)):
            threading.Thread(target=target, daemon=daemon).start()
    """
    _, shown = look(code, lambda found, _: found and found.name == "a thread", lingering=["linger"])
    assert shown.function == "linger"


@pytest.mark.parametrize("function", ["flock", "lockf"])
def test_a_locks_file_and_holder_are_named(function, look, tmp_path):
    import fcntl

    with (tmp_path / "cache.lock").open("w") as file:
        getattr(fcntl, function)(file, fcntl.LOCK_EX)
        code = f"file = open('cache.lock', 'w'); fcntl.{function}(file, fcntl.LOCK_EX)"
        own = psutil.Process().pid
        obstacle, _ = look(code, lambda found, _: found and found.kind == "lock", rank_of={own: 3}.get)
    assert (obstacle.name, obstacle.holder, obstacle.holder_pid) == (file.name, 3, own)


@pytest.mark.parametrize(
    ("argument", "key"),
    [
        ('"run-id"', "run-id"),
        ("name", "epoch"),
        ('f"{name}/{number}"', "epoch/7"),
        ("name.upper()", "{name.upper()}"),
    ],
)
def test_a_stores_key_is_read(argument, key, look):
    code = f"""
        def main(kv, name, number):
            kv.get({argument}) or time.sleep(9999)
        main(Store(), "epoch", 7)
    """
    obstacle, _ = look(code, lambda found, _: found and found.kind == "store-key")
    assert obstacle.name == key


@pytest.mark.parametrize(("line", "kind"), [("time.sleep(9999)", None), ("rest(9999)", "device")])
def test_with_a_gpu_only_a_known_wait_of_the_host_counts_as_doing_nothing(line, kind, look):
    code = f"def main(rest):\n    {line}\nmain(time.sleep)"
    obstacle, _ = look(code, lambda _, shown: shown.function == "main", uses_gpu=True)
    assert (obstacle and obstacle.kind) == kind


def test_a_wait_for_a_disk_on_recorded_facts():
    process = SimpleNamespace(pid=0, status=lambda: psutil.STATUS_DISK_SLEEP)
    assert obstacles.find(obstacles.Subject(process=process, threads=(), rank_of={}.get)).kind == "disk"


@pytest.mark.parametrize(
    ("limit", "events"), [("memory.max", "memory.events"), ("memory.limit_in_bytes", "memory.oom_control")]
)
def test_the_tightest_limit_and_the_kernels_kills_are_read(limit, events, tmp_path, monkeypatch):
    (group := tmp_path / "job/step").mkdir(parents=True)
    (group / limit).write_text("max\n")
    (group.parent / limit).write_text("1000000\n")
    (group / events).write_text("oom_kill_disable 0\noom_kill 2\n")
    monkeypatch.setattr(memory, "_cgroup_of", lambda _: group)
    gauge = memory.Gauge(psutil.Process())
    gauge.read()
    (group / events).write_text("oom_kill 3\n")
    found = gauge.at_death()
    assert (found.limit, found.oom_kills, found.used > 0) == (1_000_000, 1, True)
