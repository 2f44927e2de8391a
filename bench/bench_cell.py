"""What a cell's recording adds to a project's tests."""

import asyncio
import os
import shlex
import subprocess
import sys

from timing import compare

from diagdist.matrix import commands
from diagdist.matrix.recording import Recording
from diagdist.processes.supervisor import Supervisor

TESTS = """\
import pytest, torch, torch.distributed as dist
@pytest.mark.parametrize("number", range(300))
def test_alone(number):
    torch.nn.Linear(1024, 1024)(torch.ones(512, 1024)).sum().backward()
def work(rank, path):
    dist.init_process_group("gloo", store=dist.FileStore(path, 2), rank=rank, world_size=2)
    for _ in range(100):
        dist.all_reduce(torch.ones(10_000))
    dist.destroy_process_group()
@pytest.mark.parametrize("number", range(5))
def test_on_two_ranks(number, tmp_path):
    torch.multiprocessing.spawn(work, (str(tmp_path / "store"),), nprocs=2)
"""


def measure(folder):
    (folder / "test_it.py").write_text(TESTS)
    command = shlex.join([sys.executable, "-m", "pytest", "-q", str(folder)])

    def recorded():
        with Supervisor() as supervisor:
            recording = Recording(supervisor.scratch(), [])
            script, variables = commands.Script(command, "sh"), recording.variables(os.environ)
            asyncio.run(commands.run(script, variables, 600, lambda _: None, recording.observe))
            recording.read_events()
        _, exchanged = recording.group_sizes()
        assert (len(recording.passed), len(exchanged)) == (305, 5)

    def alone():
        subprocess.run(command, shell=True, check=True, capture_output=True)

    yield compare("a suite in a cell / alone", recorded, alone, 7, at_most=1.03)
