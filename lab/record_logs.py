"""Record tests/data/logs: the output of real jobs on several torch releases, with this machine's paths replaced."""

import socket
import subprocess
import tempfile

from environments import CHECKOUT, linux_python

FAULTS = ("healthy", "exception", "kill", "segfault", "exit", "timeout", "shape", "unused", "spawn")
JOB = CHECKOUT / "tests/data/job.py"

if __name__ == "__main__":
    for torch in ("1.9.0", "1.13.1", "2.4.1", "2.13.0"):
        python = linux_python(torch)
        for fault in FAULTS:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                port = probe.getsockname()[1]
            launcher = [
                "-m",
                "torch.distributed.run",
                "--nproc_per_node=2",
                "--max_restarts=0",
                f"--master_port={port}",
            ]
            with tempfile.TemporaryDirectory() as folder:
                command = [python, *(launcher if fault != "spawn" else ()), JOB, fault]
                done = subprocess.run(
                    command,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.PIPE,
                    text=True,
                    env={"TMPDIR": folder},
                )
            text = done.stderr.replace(str(python.parents[1]), "/env").replace(str(JOB.parent), "/project")
            text = text.replace(socket.getfqdn(), "node0").replace(folder, "/tmp")
            (JOB.parent / "logs").mkdir(exist_ok=True)
            (JOB.parent / f"logs/{fault}-{torch}.log").write_text(text)
