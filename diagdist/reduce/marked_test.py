"""Turn one pytest test that has diagdist's marker into a command for torchrun."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from diagdist.model import stacks
from diagdist.reduce.runs import Ending, Runner, Unfit

FILE_VARIABLE = "DIAGDIST_DRIVER"  # for which the plugin describes its one test (see testing/driver.py)


@dataclass(frozen=True)
class MarkedTest:
    command: list[str]  # that runs it without pytest
    report: str  # pytest's, of its failure

    def has_failed_like(self, ending: Ending) -> bool:
        sites = (stacks.own_frame(state.frames) for state in ending.states)
        places = (rf"{re.escape(Path(site.file).name)}\W+(line )?{site.line}\b" for site in sites if site)
        return any(re.search(place, self.report) for place in places)


def is_pytest(command: Sequence[str]) -> bool:
    return any(os.path.basename(word) in ("pytest", "py.test") for word in command)


def run(runner: Runner, command: Sequence[str], variables: Mapping[str, str], deadline: float) -> MarkedTest:
    """Once, under pytest. Raises Unfit."""
    answer = runner.sandbox.records / "test.json"
    flags = runner.sandbox.with_all_files(os.getcwd())
    output = runner.output_of(flags, command, {**variables, FILE_VARIABLE: str(answer)}, deadline)
    if not answer.exists():
        raise Unfit("pytest ran no test with diagdist's marker", output)
    test = json.loads(answer.read_bytes())
    if "problem" in test:
        raise Unfit(test["problem"])
    settings = command[
        : next(place for place, word in enumerate(command) if word != "env" and "=" not in word)
    ]
    with_path = ["sh", "-c", 'export PYTHONPATH="$PYTHONPATH:$0"; exec "$@"', os.pathsep.join(test["path"])]
    torchrun = [
        test["python"],
        "-m",
        "torch.distributed.run",
        "--standalone",
        f"--nproc-per-node={test['size']}",
    ]
    return MarkedTest([*settings, *with_path, *torchrun, runner.save(test["source"])], test["report"])
