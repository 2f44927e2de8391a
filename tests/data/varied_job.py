"""Jobs that print the same each time. Each does some work, waits for a line on a pipe, and does it again.

The arguments are the kind of job, and what happens to it meanwhile. For Python 3.8+.
"""

import asyncio
import concurrent.futures
import cProfile
import gc
import io
import multiprocessing
import os
import pdb
import pstats
import signal
import subprocess
import sys
import threading
import time
import traceback

import torch
import torch.distributed as dist

KIND, EVENT = sys.argv[1:3]
signals = []


class Client:
    """Like a storage client: state for each thread, and a cycle."""

    def __init__(self):
        self.local, self.itself = threading.local(), self


def churn(until):
    while not until.wait(0.002):
        Client()
        descend(20)


def descend(depth):
    return descend(depth - 1) if depth else Client()


def fail():
    raise KeyError("shard")


def collects():
    print(gc.isenabled(), threading.active_count())


def forks():
    sys.stdout.flush()
    child = os.fork() or os._exit(3)
    print(os.waitpid(child, 0)[1], subprocess.call([sys.executable, "-c", "import torch; exit(4)"]))


def coroutines():
    async def main():
        child = await asyncio.create_subprocess_exec("sh", "-c", "exit 5")
        loop = asyncio.get_running_loop()
        print(await asyncio.gather(child.wait(), loop.run_in_executor(None, fail), return_exceptions=True))

    asyncio.run(main())


def pools():
    with concurrent.futures.ThreadPoolExecutor() as pool:
        future = pool.submit(fail)
    try:
        future.result()
    except KeyError:
        traceback.print_exc()
    sys.stdout.flush()
    for worker in (threading.Thread(target=fail), multiprocessing.get_context("fork").Process(target=fail)):
        worker.start()
        worker.join()


def handlers():
    print(signals)


def sigwait():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGRTMIN + 1])
    os.kill(os.getpid(), signal.SIGRTMIN + 1)
    time.sleep(0.6)
    print(
        signal.sigwait([signal.SIGRTMIN + 1]), sorted(map(int, signal.pthread_sigmask(signal.SIG_BLOCK, [])))
    )


def descriptors():
    """As a daemon does, it closes what it does not know, and then gets those numbers for its own files."""
    os.closerange(PIPE + 1, 4096)
    with open("own", "a") as file:
        time.sleep(0.6)
        print(file.write("mine"), [str(signal.getsignal(number))[:20] for number in range(1, 32)])


def debugger():
    commands = io.StringIO("next\nnext\np total\nwhere\ncontinue\n")
    pdb.Pdb(stdin=commands, stdout=sys.stdout, nosigint=True, readrc=False).set_trace()
    total = sum(range(5))
    dist.barrier(0.6)
    print(total)


def profiler():
    lines = []

    def trace(frame, event, _):
        lines.append((frame.f_code.co_name, event))
        return trace

    sys.settrace(trace)
    dist.barrier(0.6)
    sys.settrace(None)
    with cProfile.Profile() as profile:
        descend(30)
    print(
        lines,
        [counts[:2] for (_, _, name), counts in pstats.Stats(profile).stats.items() if name == "descend"],
    )


def compiles():
    """Only on the real torch."""
    print(torch.compile(lambda x: x.sin().sum(), backend="eager")(torch.ones(3)), end=" ")
    print(dict(torch._dynamo.utils.counters["frames"]))


def main():
    work = globals().get(KIND, collects)
    if KIND == "handlers":
        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            signal.signal(number, lambda got, _: signals.append(got))
    if KIND == "single":  # with no group it has one thread, so Python does not warn of its forks
        work = forks
    elif hasattr(torch, "ones"):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    else:
        dist.init_process_group()
    done = threading.Event()
    for _ in range(16 * (KIND == "collects")):
        threading.Thread(target=churn, args=(done,), daemon=True).start()
    work()
    print("ready", flush=True)
    os.mkdir("ready")
    os.read(PIPE, 1)
    if EVENT == "standstill":
        dist.barrier(9)
    if KIND == "handlers" and EVENT.startswith("SIG"):
        while not signals:
            time.sleep(0.05)
        time.sleep(1.5)  # for a second one
    for line in range(6000 * EVENT.endswith("reader")):
        print("result", line, "x" * 30, file=sys.stderr, flush=True)
    work()
    done.set()
    with open("result", "w") as file:
        file.write("finished")
    sys.stdout.flush()
    if KIND == "raises":
        fail()
    if KIND == "crashes":
        os.abort()
    sys.exit(7 * (KIND == "exits"))


PIPE = os.open("../pipe", os.O_RDWR)
main()
