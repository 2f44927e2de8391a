"""What `run` says and does as a job goes from state to state. The jobs are recordings, and the clock is ours."""

import os
import signal
import time
from dataclasses import replace

import pytest
from harness import posix_only
from recorded_job import BUSY, IN_BARRIER, PARENT, Rank, RecordedJob

from diagdist.model.report import Frame, Obstacle
from diagdist.observe.usage import Usage
from diagdist.report import terminal
from diagdist.report.redaction import redact
from diagdist.watch.transitions import Action, Look, Memory, State, step

LATE = PARENT + 2  # rank 1, for which rank 0 waits
STALL = ("fail", "rank-stalled", (1,))


@pytest.fixture
def stalled(tmp_path, monkeypatch):
    def make(late=None, **options):
        ranks = [Rank(IN_BARRIER, issued=6, is_pending=True), late or Rank()]
        return RecordedJob(tmp_path, monkeypatch, ranks, **options)

    return make


def shown(job):
    return [(each.results[0].status, each.results[0].cause, each.results[0].culprits) for each in job.reports]


def resume(job):
    job.ranks[:] = [Rank(issued=7, calls_a_second=1, usage=BUSY) for _ in job.ranks]


def test_a_hang_is_reported_once_and_not_before_its_time(stalled):
    job = stalled()
    job.go_on(30)
    assert job.reports == []
    assert job.go_on(300) is None
    assert (shown(job), job.said) == ([STALL], ["the job seems hung, and is left running"])


def test_a_hang_is_ended_on_request(stalled):
    job = stalled(kill_on_hang=True)
    assert (job.go_on(50), job.reports) == (124, [])
    job.watcher.conclude(124)
    assert shown(job) == [STALL]


def test_a_wait_that_ends_is_taken_back_and_the_next_is_reported_too(stalled):
    job = stalled()
    job.go_on(50)
    resume(job)
    job.go_on(10)
    assert (job.watcher.state, job.said[-1]) == (State.WELL, "that wait has ended")
    job.ranks[:] = [Rank(issued=17), Rank(IN_BARRIER, issued=18, is_pending=True)]
    job.go_on(50)
    assert shown(job) == [STALL, ("fail", "rank-stalled", (0,))]


def test_a_slow_rank_gets_one_notice_and_is_ended_only_once_it_stands_still(stalled):
    job = stalled(Rank(usage=BUSY, runs_python=True), kill_on_hang=True)
    assert job.go_on(300) is None
    [notice] = job.said
    assert (job.reports, "rank 1 is working" in notice, notice.endswith("[slow-rank-timeout]")) == (
        [],
        True,
        True,
    )
    job.ranks[1] = Rank()
    assert job.go_on(28) is None
    assert job.go_on(10) == 124


@pytest.mark.parametrize("kill_on_hang", [False, True])
def test_a_proven_deadlock_is_reported_within_20_s_and_ended_only_after_the_limit(stalled, kill_on_hang):
    job = stalled(Rank(obstacle=Obstacle(kind="lock", holder=0)), limit=300, kill_on_hang=kill_on_hang)
    assert job.go_on(20) is None
    assert shown(job) == [("fail", "lock-deadlock", (0,))]
    assert (job.go_on(280), job.go_on(60), len(job.reports)) == (None, 124 if kill_on_hang else None, 1)


def test_a_server_gets_one_notice_however_often_it_rests(stalled):
    job = stalled(Rank(obstacle=Obstacle(kind="requests")), kill_on_hang=True)
    resting = [replace(rank, issued=99) for rank in job.ranks]
    assert job.go_on(200) is None
    resume(job)
    job.go_on(50)
    job.ranks[:] = resting
    assert (job.go_on(200), job.reports, [line[-13:] for line in job.said]) == (None, [], ["[server-idle]"])


def test_an_idle_job_that_is_stopped_shows_its_ranks_stacks(tmp_path, monkeypatch):
    job = RecordedJob(tmp_path, monkeypatch, 2, limit=300)
    job.go_on(30)
    job.stop()
    job.raises(PARENT, "SignalException: Process 100 got signal: 15")
    result = job.end(1)
    assert (result.cause, [state.frames[0].function for state in result.evidence]) == (
        "job-idle",
        ["step"] * 2,
    )


@posix_only
def test_a_killed_rank_has_its_memory_and_its_old_stack_is_marked(stalled):
    job = stalled(limit=300)
    job.go_on(10)
    job.look(gone=[LATE])
    job.reap(LATE, -signal.SIGKILL)
    result = job.end(1)
    assert "It last used 1.0 GB, of a shared limit of " in result.summary
    assert "this stack is from " in result.evidence[0].stage


@posix_only
def test_a_hang_that_somebody_ends_stays_the_verdict(stalled):
    job = stalled()
    job.go_on(50)
    job.look(gone=[LATE])
    job.reap(LATE, -signal.SIGKILL)
    job.go_on(10)
    assert (job.end(1).cause, len(job.said)) == ("rank-stalled", 1)


@pytest.mark.parametrize(("code", "cause"), [(-9, "worker-killed"), (-15, "rank-left-early")])
@posix_only
def test_ranks_that_wait_on_for_one_that_has_gone_are_hung(code, cause, stalled):
    job = stalled(kill_on_hang=True)
    job.go_on(2)
    job.look(gone=[LATE])
    job.reap(LATE, code)
    assert job.go_on(50) == 124
    job.watcher.conclude(124)
    assert set(shown(job)) == {("fail", cause, (1,))}


def test_ctrl_c_ends_a_job_that_goes_on_standing_still(stalled):
    job = stalled(limit=300)
    job.go_on(20)
    assert job.go_on(4, interrupts=1) is None
    assert job.go_on(6, interrupts=1) == 130
    job.watcher.conclude(130)
    assert shown(job) == [STALL]


def test_ctrl_c_leaves_a_job_to_save_its_checkpoint(stalled):
    job = stalled(limit=300)
    job.go_on(20)
    job.go_on(1, interrupts=1)
    job.ranks[1].usage = Usage(uses_files=True, has_main_run=True)
    assert job.go_on(60, interrupts=1) is None
    job.go_on(2)
    assert job.watcher.state is State.WELL


def test_a_node_that_is_cut_off_saves_its_view_once(tmp_path, monkeypatch):
    job = RecordedJob(tmp_path, monkeypatch, 2, world_size=4)
    job.go_on(100)
    assert ([report.node.ranks for report in job.saved], job.reports) == ([(0, 1)], [])


def test_a_finding_leads_with_who_where_and_what_to_do(stalled, tmp_path):
    script = tmp_path / "train.py"
    script.write_text("def step():\n    token = 'private'\n    queue.get()\n    barrier()\n")
    job = stalled(Rank((Frame(str(script), 3, "step"),)))
    job.go_on(50)
    lines = [line.plain for line in terminal.render(job.reports[0], width=1000)]
    assert [line[:15].strip() for line in lines if line[6:7].isalpha() and line[0] == " "][:5] == [
        "Who",
        "Where",
        "Next",
        "When",
        "Seen",
    ]
    assert [line.strip() for line in lines[3:7]] == [
        "1  def step():",
        "2      token = 'private'",
        "> 3      queue.get()",
        "4      barrier()",
    ]
    assert "private" not in repr(redact(job.reports[0]))


def test_source_that_was_edited_while_the_job_ran_is_not_shown_around_the_line(stalled, tmp_path):
    script = tmp_path / "train.py"
    job = stalled(Rank((Frame(str(script), 1, "step"),)))
    script.write_text("something_else()\n")
    os.utime(script, (time.time() + 5,) * 2)
    job.go_on(50)
    assert job.reports[0].results[0].context is None


WAITING, STILL = Look(waited=100, quiet=0), Look(waited=100, quiet=100)


@pytest.mark.parametrize(
    ("state", "look", "then", "action"),
    [
        (State.WELL, Look(quiet=100), State.WELL, Action.ASK),
        (State.WELL, Look(quiet=100, verdict="hung"), State.HUNG, Action.REPORT_HANG),
        (State.WELL, Look(verdict="notice"), State.NOTICED, Action.GIVE_NOTICE),
        (State.WELL, replace(WAITING, verdict="failed"), State.WELL, Action.NONE),
        (State.WELL, replace(STILL, verdict="failed"), State.HUNG, Action.REPORT_HANG),
        (State.NOTICED, WAITING, State.NOTICED, Action.NONE),
        (State.NOTICED, STILL, State.NOTICED, Action.ASK),
        (State.HUNG, Look(quiet=100), State.HUNG, Action.NONE),
        (State.HUNG, Look(), State.HUNG, Action.ASK),
        (State.HUNG, Look(verdict="nothing"), State.WELL, Action.TAKE_BACK),
        (State.HUNG, replace(STILL, verdict="hung"), State.HUNG, Action.NONE),
        (State.INTERRUPTED, replace(STILL, interrupts=2, is_debugged=True), State.WELL, Action.NONE),
    ],
)
def test_one_step_also_with_the_verdicts_of_other_nodes(state, look, then, action):
    memory, done = step(Memory(limit=30, state=state), look, now=1000)
    assert (memory.state, done) == (then, action)
