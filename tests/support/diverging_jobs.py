"""Running the jobs of data/diverging_job.py, and checking their reports."""

import json
import sys

from harness import CHECKOUT, diagdist

JOB = CHECKOUT / "tests/data/diverging_job.py"


def watched(folder, fault, ranks=2, *flags, python=sys.executable, variables=None):
    launcher = ("-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}", *flags)
    options = ("--hang-after=5", "--kill-on-hang", "--out", folder / "out")
    run = diagdist(
        "run", *options, "--", python, *launcher, JOB, fault, variables=variables, leaves_files=True
    )
    print(run.err)
    return run, json.loads((folder / "out/report.json").read_text())


def assert_divergence(report, cause, culprits, words):
    result = report["results"][0]
    assert (result["cause"], result["culprits"]) == (cause, culprits)
    assert words in result["summary"]
