"""Whether a rank that the others wait for is slow or has stalled."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pytest
from harness import linux_only, wait_until

from diagdist.observe import usage
from diagdist.observe.hangs import WINDOW_SECONDS
from diagdist.observe.usage import Activity


def answers(windows, is_awaited_here=True):
    """After each window of a wait, whether the rank counts as working.

    In a window "M" its main thread computes, in "o" it does other work, and in "." it rests.
    """
    activity, found = Activity(), []
    for count, window in enumerate(windows, 1):
        if window == ".":
            activity.add_rest(WINDOW_SECONDS)
        else:
            activity.add_work(WINDOW_SECONDS, is_sure=window == "M")
        found.append(activity.is_working(count * WINDOW_SECONDS if is_awaited_here else 0))
    return found


@pytest.mark.parametrize("is_awaited_here", [True, False])
@pytest.mark.parametrize(
    "windows",
    [
        # As seen on torch 2.14.1, with a timeout of 12 s and an abort 20 s later.
        ".....oo........",
        "......oo........",
        "......ooo.......",
        "." * 30 + "oo" + "." * 30,
        "." * 300 + "o" * 10 + "." * 20,
    ],
    ids=len,
)
def test_the_dump_at_a_timeout_never_makes_a_stalled_rank_a_slow_one(windows, is_awaited_here):
    assert not any(answers(windows, is_awaited_here))


@pytest.mark.parametrize(
    "windows",
    [
        pytest.param("o" * 20, id="a download or a child process"),
        pytest.param("o...." * 8, id="the same in bursts"),
        pytest.param("o...o....o.....o......o", id="with growing pauses"),
        pytest.param("M....M....M....", id="the main thread in bursts"),
        pytest.param("." * 100 + "M", id="the main thread after a long sleep"),
        pytest.param("." * 100 + "o" * 15, id="a download after a long sleep"),
    ],
)
def test_a_rank_that_works_is_slow(windows):
    assert answers(windows)[-1]


def test_a_rank_that_another_node_waits_for_is_slow_once_it_has_made_up_for_a_pause():
    assert answers("o..ooo", is_awaited_here=False) == [True, False, False, False, True, True]


@pytest.mark.parametrize("windows", ["MM....", "oo....", "M" * 100 + "." * 15], ids=len)
def test_a_rank_that_worked_and_then_stopped_has_stalled(windows):
    assert not answers(windows)[-1]


@linux_only
def test_traffic_with_the_store_is_no_work():
    """Every NCCL rank polls the store, also when the job hangs."""
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as client,
    ):
        client.sendall(bytes(5000))
        inode = os.fstat(client.fileno()).st_ino
        wait_until(lambda: usage.traffic(but_for_ports=()).get(inode, 0) >= 5000)
        assert inode not in usage.traffic(but_for_ports=[server.getsockname()[1]])


@linux_only
def test_a_process_that_gets_no_turn_on_a_processor_is_working():
    pinned = "import os, time; os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})\n"
    humble = pinned + "os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))\n"
    spin, sleep = "print(flush=True)\nwhile True: pass", "print(flush=True)\ntime.sleep(999)"
    no_workers = SimpleNamespace(ranks=[], get=lambda _: None, rank_of=lambda _: None)
    with contextlib.ExitStack() as stack:
        processes = []
        for code in (pinned + sleep, humble + spin, pinned + spin):
            process = stack.enter_context(psutil.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE))
            stack.callback(process.kill)
            process.stdout.readline()
            processes.append(process)
        meter = usage.Meter()

        def working():
            meter.measure(processes, no_workers, 1, with_network=False)
            time.sleep(1)
            return [each.is_working for each in meter.measure(processes, no_workers, 1, False).values()]

        wait_until(lambda: working() == [False, True, True])
