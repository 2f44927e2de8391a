import sys

import pytest
from harness import CHECKOUT, diagdist, execute, linux_only, needs_sandbox


@needs_sandbox
@pytest.mark.parametrize("how", ["unconfined", "first run", "trial"])
def test_a_job_reaches_nothing_outside(how):
    seen = execute(sys.executable, CHECKOUT / "tests/data/accidents.py", how).report
    assert "it has run" in seen["output"]
    assert set(seen["reached"].values()) == {how == "unconfined"}, seen
    assert ("changed\n" in seen["output"]) == (how != "trial")  # which does not see the project at all


@linux_only
def test_without_a_guard_nothing_runs(tmp_path):
    job = (sys.executable, "-c", "open('ran', 'w')")
    run = diagdist("reduce", "--out=out", "--", *job, cwd=tmp_path, variables={"PATH": tmp_path})
    assert run.refused("bubblewrap") and not list(tmp_path.iterdir())


@needs_sandbox
def test_a_script_of_the_users_own_is_not_replaced(tmp_path):
    (tmp_path / "repro").mkdir()
    (tmp_path / "repro/job.py").write_text("mine")
    assert diagdist("reduce", "--out", tmp_path, "--", "true").refused("job.py", "not written by diagdist")
