"""Running diagdist on several hosts at once."""

import json
import sys

from harness import CHECKOUT, DIAGDIST, Run, diagdist, execute

from diagdist.report import markers

STATIC = ("--master_addr=node0", "--master-port=29500")


def node(rank, *flags, nnodes=2):
    return [
        *DIAGDIST,
        "doctor",
        "--format=json",
        f"--nnodes={nnodes}",
        f"--node_rank={rank}",
        *map(str, flags or STATIC),
    ]


def on_hosts(*commands, **faults):
    run = execute(
        sys.executable,
        CHECKOUT / "tests/support/hosts.py",
        host="",
        stdin=json.dumps({"commands": commands, **faults}),
    )
    print(f"{run.report['seconds']:.0f} s", *(each[2] for each in run.report["runs"]))
    return [Run(*each) for each in run.report["runs"]]


def failures(run):
    return [cause for status, cause in run.roots if status == "fail"]


JOB = CHECKOUT / "tests/data/nodes_job.py"


def watched(folder, count, fault, odd, launcher=None, before=()):
    """The runs of all nodes, which share one --out folder."""
    flags = ("run", "--hang-after=6", "--kill-on-hang", "--no-redact", "--out", folder / "out", "--")
    commands = []
    for node in range(count):
        torchrun = (
            "-m",
            "torch.distributed.run",
            f"--nnodes={count}",
            f"--node_rank={node}",
            "--master_addr=node0",
        )
        start = launcher(node) if launcher else (sys.executable, *torchrun, "--master_port=29500")
        commands.append(
            list(map(str, ("env", f"TMPDIR={folder}", *before, *DIAGDIST, *flags, *start, JOB, fault, odd)))
        )
    return on_hosts(*commands)


def verdict(run):
    found = markers.read_verdict(run.err.rstrip().rpartition("\n")[2])
    return found and (found.cause, found.culprits, found.host)


def explained(*paths):
    first = diagdist("explain", "--format=json", "--no-redact", *paths).report["results"][0]
    return first["cause"], tuple(first["culprits"]), first["host"]
