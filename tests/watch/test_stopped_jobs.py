"""A job that is stopped from outside gets the same verdict in whichever order its processes go."""

import signal

import pytest
from recorded_job import IN_BARRIER
from recorded_job import RecordedJob as AnyJob

PARENT, STALLED, WAITER = 100, 101, 102
STOPPED = "SignalException: Process 100 got signal: 15"
LOST_PEER = "RuntimeError: [gloo/transport/tcp/pair.cc:544] Connection closed by peer [127.0.0.1]:4000"


class RecordedJob(AnyJob):
    """A parent and two ranks, of which rank 1 has waited for `waited` seconds."""

    def __init__(self, folder, monkeypatch, waited):
        super().__init__(folder, monkeypatch, ranks=2, limit=300)
        if waited:
            self.ranks[1].stack = IN_BARRIER
        self.go_on(max(waited, 1))

    def verdict(self):
        root = self.end(143)
        return [(root.cause, root.culprits)] if root.cause else []


def reaped_after_a_look(job):
    job.look(gone=[STALLED, WAITER])
    job.reap(STALLED, -signal.SIGTERM)
    job.reap(WAITER, -signal.SIGTERM)
    job.raises(PARENT, STOPPED)


def never_reaped(job):
    job.stop()
    job.look(gone=[PARENT, STALLED])


def one_ends_quietly(job):
    """torch.multiprocessing's ranks do, when their parent dies."""
    job.stop()
    job.ends(STALLED)
    job.look(gone=[PARENT, STALLED])


def one_loses_its_peer(job):
    one_ends_quietly(job)
    job.raises(WAITER, LOST_PEER)


ENDINGS = [reaped_after_a_look, never_reaped, one_ends_quietly, one_loses_its_peer]


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_long_wait_stays_the_verdict(ending, tmp_path, monkeypatch):
    job = RecordedJob(tmp_path, monkeypatch, waited=30)
    ending(job)
    assert job.verdict() == [("rank-stalled", (0,))]


@pytest.mark.parametrize("ending", ENDINGS)
def test_no_rank_of_a_healthy_job_is_blamed(ending, tmp_path, monkeypatch):
    job = RecordedJob(tmp_path, monkeypatch, waited=0)
    ending(job)
    assert job.verdict() in ([], [("job-stopped", ())])


def test_an_error_on_the_way_out_still_counts(tmp_path, monkeypatch):
    job = RecordedJob(tmp_path, monkeypatch, waited=0)
    job.stop()
    job.raises(WAITER, "KeyError: 'optimizer'")
    assert job.verdict() == [("worker-exception", (1,))]


def test_a_stop_that_the_job_has_outlived_excuses_nothing(tmp_path, monkeypatch):
    job = RecordedJob(tmp_path, monkeypatch, waited=0)
    job.stop(seconds_ago=3600)
    job.look(gone=[STALLED])
    job.reap(WAITER, -signal.SIGTERM)
    assert job.verdict() == [("worker-exited", (0,))]
