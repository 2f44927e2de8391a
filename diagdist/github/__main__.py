"""The steps of action.yml and .github/workflows/distributed.yml. Not a public interface."""

import sys
from pathlib import Path

from diagdist.github import steps


def main(step: str, *arguments: str) -> int:
    if step == "plan":
        return steps.plan()
    if step == "gather":
        return steps.gather(Path(arguments[0]))
    if step == "run":
        return steps.run(Path(arguments[0]))
    return steps.comment(Path(arguments[0]))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
