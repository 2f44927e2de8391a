"""Start the ranks of distributed tests, and gather what they leave."""

import contextlib
import json
import os
import random
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pytest

from diagdist.processes.interrupts import run_interruptibly
from diagdist.processes.journal import read_log
from diagdist.processes.monitor import Deadlines
from diagdist.processes.outcome import Outcome
from diagdist.processes.plan import Plan
from diagdist.processes.runner import Runner
from diagdist.processes.supervisor import Supervisor
from diagdist.recorder import live
from diagdist.testing.needs import Group
from diagdist.testing.ranks.session import run_tests
from diagdist.testing.verdict import Ending, Run

STARTUP_SECONDS = 60
_RUNNER = pytest.StashKey[Runner]()


def runner_of(config: pytest.Config) -> Runner:
    if _RUNNER not in config.stash:
        supervisor = Supervisor()
        config.add_cleanup(supervisor.close)
        config.stash[_RUNNER] = Runner(supervisor, sys.executable)
        config.stash[_RUNNER].warm_up(os.environ, "torch", "pytest")
    return config.stash[_RUNNER]


def on_new_ranks(item: pytest.Item, group: Group, timeout: float) -> Run:
    runner = runner_of(item.config)
    with tempfile.TemporaryDirectory(dir=runner.supervisor.scratch(), ignore_cleanup_errors=True) as name:
        folder = Path(name)
        test = request(folder, 1, item, None)
        plan, deadlines = (
            plan_for(item.config, group, folder, [item.path]),
            Deadlines(timeout, STARTUP_SECONDS),
        )
        outcome = run_interruptibly(runner.run([plan], group.world_size, os.environ, deadlines, fork=True))
        merge_coverage(folder)
        return gather(test, outcome)


def request(folder: Path, number: int, item: pytest.Item, then: object) -> Path:
    """Ask the ranks for a test, and return its folder. `then` is the test after it, "unknown", or None."""
    test = folder / str(number)
    (test / "shared").mkdir(parents=True)
    (test / "partial").write_text(
        json.dumps({"test": address(item), "then": then, "seed": random.SystemRandom().getrandbits(64)})
    )
    (test / "partial").replace(test / "request.json")
    return test


def address(item: pytest.Item) -> list[str]:
    return [str(item.path), item.nodeid.partition("::")[2].partition("@")[0]]  # xdist adds @group


def plan_for(config: pytest.Config, group: Group, folder: Path, files: Sequence[Path]) -> Plan:
    current = _coverage()
    measured = current and {
        name: current.get_option(f"run:{name}") for name in ("source", "branch", "omit", "include")
    }
    instructions = {
        "files": list(map(str, files)),
        "arguments": [word for word in config.invocation_params.args if word != "--"],
        "more": ["--no-cov"] if hasattr(config.option, "no_cov") else [],
        "invoked_in": str(config.invocation_params.dir),
        "path": sys.path,
        "modules": str(Path(__file__).with_name("ranks")),
        "bytecode": str(folder.with_name("bytecode")),
        "coverage": measured,
    }
    (folder / "instructions.json").write_text(json.dumps(instructions))
    variables = {
        "DIAGDIST_TEST": str(folder),
        "DIAGDIST_BACKEND": group.backend,
        "DIAGDIST_REUSE": "1" if group.reuse else "",
    }
    return Plan(run_tests, checks_exit=True, counts_calls=True, variables=variables, is_queued=False)


def gather(test: Path, outcome: Outcome | None) -> Run:
    """`outcome` is None while the ranks live on."""
    logs = {
        path.stem: read_log(path).strip()
        for path in sorted(test.glob("*.log"), key=lambda path: int(path.stem))
    }
    output = [f"--- rank {rank}\n{text}" for rank, text in logs.items() if text]
    ranks = outcome.ranks if outcome else []
    return Run(
        outcome=outcome,
        endings=[Ending(**json.loads(path.read_text())) for path in test.glob("*.ending")],
        notes=[json.loads(path.read_text()) for path in sorted(test.glob("*.notes"))],
        histories=live.combine(live.read(each.history) for each in ranks if each.history),
        output="\n".join(filter(None, [*output, outcome.output if outcome else ""])),
    )


def _coverage() -> Any:
    return sys.modules["coverage"].Coverage.current() if "coverage" in sys.modules else None


def merge_coverage(folder: Path) -> None:
    for path in folder.glob("rank*/coverage") if _coverage() else ():
        with contextlib.suppress(Exception):  # a rank that was stopped may have left half a file
            data = sys.modules["coverage"].CoverageData(str(path))
            data.read()
            _coverage().get_data().update(data)
