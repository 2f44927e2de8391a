"""`diagdist run` with many nodes, many forked workers and much output."""

import subprocess
import sys

from timing import compare, python, report

# Each simulated node has its own connection to a real TCPStore, and eight ranks with their histories.
NODES = """\
import resource, sys, threading, time
import torch.distributed as dist
from diagdist.model.history import Call, Channel, Entry, Group, History
from diagdist.recorder.live import Saved
from diagdist.model.report import Collective, Frame, NodeView, RankState
from diagdist.watch import exchange, nodes
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
count, odd, stack = int(sys.argv[1]), 43, (Frame("train.py", 9, "step"),)
call = Call(name="all_reduce", channel=Channel("0", "nccl"), shapes=((8,),), dtype="float32", stack=stack)
groups = {"0": Group("default_pg", tuple(range(8 * count)))}
def view(node):
    ranks, states, saved = tuple(range(8 * node, 8 * node + 8)), [], []
    for rank in ranks:
        kind, wait = ("idle", None) if rank == odd else ("waiting", Collective(name="all_reduce"))
        states.append(RankState(process=f"rank {rank}", rank=rank, kind=kind, collective=wait, frames=stack))
        entries = [Entry(call, n, n < 200, n) for n in range(1, 200 + (rank != odd))]
        saved.append(Saved(History(rank=rank, entries=entries, groups=groups), [], False))
    seen = NodeView(host=f"n{node}", ranks=ranks, world_size=8 * count, states=tuple(states), waited=60, quiet=60)
    return exchange.packed(seen, saved)
def connect(node):
    store = dist.TCPStore("127.0.0.1", server.port, -1, False)
    text = lambda answer: answer.decode() if isinstance(answer, bytes) else answer
    carry_out = lambda operations: [text(getattr(store, name)(*rest)) for name, *rest in operations]
    return exchange.Exchange(carry_out, NodeView(host=f"n{node}", ranks=views[node].ranks))
server = dist.TCPStore("127.0.0.1", 0, -1, True, wait_for_workers=False)
views, verdicts = list(map(view, range(count))), []
def take_part(node, link):
    verdicts.append(link.take_part(lambda: views[node], lambda *seen: nodes.judge(*seen, limit=30)))
threads = [threading.Thread(target=take_part, args=(node, connect(node))) for node in range(count)]
began = time.monotonic()
for step in (threading.Thread.start, threading.Thread.join):
    list(map(step, threads))
assert [verdict.results[0].culprits for verdict in verdicts] == [(odd,)] * count
print(time.monotonic() - began)
"""
# One worker in ten lives long enough to be sampled.
FORKS = """\
import os, time, psutil, torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
for total in (1000, 9000):
    for _ in range(total // 100):
        children = [os.fork() or (time.sleep(0.8 * (n < 10)), os._exit(n % 2)) for n in range(100)]
        [os.waitpid(pid, 0) for pid in children]
    time.sleep(6)
    files = list(os.scandir(os.environ["DIAGDIST_JOB"]))
    print(len(files), sum(file.stat().st_size for file in files), psutil.Process().parent().memory_info().rss)
"""
OUTPUT = "import sys\nfor step in range(2_000_000): sys.stderr.write(f'step {step:9} ' + 'x' * 84 + '\\n')"


def measure(folder):
    few, many = (float(python("-c", NODES, count)()) for count in (100, 1000))
    note = f"; {many:.1f} s / {few:.1f} s"
    yield report("the verdict of 1,000 nodes / of 100", many / few, at_most=12, note=note)
    counted = python("-m", "diagdist", "run", "--", sys.executable, "-c", FORKS)().splitlines()
    before, after = (list(map(int, line.split())) for line in counted)
    for name, early, late in zip(("files", "bytes in files", "memory"), before, after, strict=True):
        yield report(f"{name} after 10,000 forks / after 1,000", late / early, at_most=1.05, note=f"; {late}")

    def writing(script):
        job = (sys.executable, "-c", OUTPUT)
        return lambda: subprocess.run(["sh", "-c", script, sys.executable, *job], cwd=folder, check=True)

    watched, piped = writing('"$0" -m diagdist run -- "$@" 2>log'), writing('"$@" 2>&1 | cat >log')
    yield compare("200 MB of stderr under run / through cat", watched, piped, 5, at_most=2)
