"""`requires_check`: ask the doctor, once for the whole run, even across xdist's workers."""

import sys
import time
from pathlib import Path

import pytest

from diagdist import doctor, files
from diagdist.checking.schedule import NoProgress
from diagdist.doctor import diagnose
from diagdist.probes import CHECKS
from diagdist.probes.check import Options
from diagdist.processes.supervisor import run_interruptibly

_KNOWN = pytest.StashKey[dict[str, str]]()
_OTHER_WORKER_SECONDS = 600


def why_not(check_id: str, config: pytest.Config) -> str:
    """Empty if the check passes."""
    if check_id not in CHECKS:
        pytest.fail(
            f"requires_check: there is no check {check_id!r}; {doctor.suggestion(check_id)}", pytrace=False
        )
    known = config.stash.setdefault(_KNOWN, {})
    if check_id not in known:
        folder = getattr(config, "workerinput", {}).get("diagdist_answers")
        known[check_id] = (
            _shared(check_id, Path(folder)) if folder and Path(folder).is_dir() else _ask(check_id)
        )
    return known[check_id]


def _shared(check_id: str, folder: Path) -> str:
    answer = folder / check_id
    try:
        (folder / f"{check_id}.claim").touch(exist_ok=False)
        files.write(answer, _ask(check_id).encode(errors="replace"))
    except FileExistsError:
        deadline = time.monotonic() + _OTHER_WORKER_SECONDS
        while not answer.exists() and time.monotonic() < deadline:
            time.sleep(0.1)
    return answer.read_text(encoding="utf-8") if answer.exists() else _ask(check_id)


def _ask(check_id: str) -> str:
    report = run_interruptibly(
        diagnose(Options(sys.executable, try_fixes=False), [CHECKS[check_id]], set(), NoProgress())
    )
    results = {result.id: result for result in report.results}
    if (result := results[check_id]).status == "pass":
        return ""
    while result.due_to in results and result.status == "skip":
        result = results[result.due_to]
    return f"needs {check_id}, which does not pass here: {f'[{result.cause}] ' if result.cause else ''}{result.summary}"
