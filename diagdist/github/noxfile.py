"""The noxfile of the reusable workflow, so that its caller needs none."""

import os

from diagdist.github.inputs import make_plan
from diagdist.matrix.session import register

os.chdir(os.environ["GITHUB_WORKSPACE"])  # nox has moved to this file's folder
register(make_plan)
