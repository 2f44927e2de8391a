"""The noxfile of the reusable workflow, so that its caller needs none."""

import os

from diagdist.github import inputs
from diagdist.matrix.plan import Plan
from diagdist.matrix.session import register


def plan_of_the_caller() -> Plan:
    os.chdir(os.environ["GITHUB_WORKSPACE"])  # nox starts each session in this file's folder
    return inputs.make_plan()


register(plan_of_the_caller)
