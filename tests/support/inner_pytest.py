"""Reading the results of a pytest that a test has run."""

import textwrap

IMPORTS = "import os, sys, time, unittest\nimport pytest, torch, torch.distributed as dist\n"


def outcomes(pytester, source, *arguments):
    pytester.makepyfile(test_it=IMPORTS + textwrap.dedent(source))
    result = pytester.runpytest_subprocess("-v", "-rs", *arguments)
    words = [line.split() for line in result.outlines if line.startswith("test_it.py::")]
    words += [
        line.split()[::-1] for line in result.outlines if line.startswith("[gw") and "%]" in line
    ]  # xdist
    return result.stdout.str(), {
        line[0].rpartition("::")[2].removeprefix("test_"): line[1] for line in words if len(line) > 1
    }
