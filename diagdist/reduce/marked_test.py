"""Turn one pytest test that has diagdist's marker into a command for torchrun."""

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from diagdist.model import stacks
from diagdist.reduce.runs import Ending, Runner, Unfit
from diagdist.report.sanitize import one_line

FILE_VARIABLE = "DIAGDIST_DRIVER"


def is_pytest(command: Sequence[str]) -> bool:
    return any(os.path.basename(word) in ("pytest", "py.test") for word in command)


def as_job(
    runner: Runner, command: Sequence[str], variables: Mapping[str, str], deadline: float
) -> tuple[list[str], Callable[[Ending], None]]:
    """The command, and a check that its failure is the test's. This runs the test once. Raises Unfit."""
    answer = runner.sandbox.records / "test.json"
    flags = runner.sandbox.with_all_files(os.getcwd())
    output = runner.output_of(flags, command, {**variables, FILE_VARIABLE: str(answer)}, deadline)
    if not answer.exists():
        raise Unfit(
            f"pytest ran no test with diagdist's marker. It ended with: {one_line(output[-300:], 300)}"
        )
    test = json.loads(answer.read_bytes())
    if "problem" in test:
        raise Unfit(test["problem"])
    driver = runner.sandbox.records / "driver.py"
    driver.write_text(test["source"], encoding="utf-8")

    def check(ending: Ending) -> None:
        sites = [stacks.own_frame(state.frames) for state in ending.states if state.kind != "finished"]
        if not any(
            site and re.search(rf"{re.escape(Path(site.file).name)}\W+(line )?{site.line}\b", test["report"])
            for site in sites
        ):
            raise Unfit("without pytest, the test does not fail at the same line")

    torchrun = [test["python"], "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    path = f"PYTHONPATH={os.pathsep.join(test['path'])}"
    return [
        "sh",
        "-c",
        'export "$0:$PYTHONPATH"; exec "$@"',
        path,
        *torchrun,
        f"--nproc-per-node={test['size']}",
        str(driver),
    ], check
