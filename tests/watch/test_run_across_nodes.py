"""`diagdist run` on every node of a job. The lab has more faults, four hosts and Slurm."""

import json
import sys
import threading
from dataclasses import replace

import pytest
from harness import DIAGDIST, needs_namespaces
from on_nodes import JOB, explained, on_hosts, verdict, watched

from diagdist.blame.results import build_report
from diagdist.model.report import Collective, Environment, Frame, NodeView, RankState
from diagdist.report import json_format
from diagdist.report.bundle import SharedFolder
from diagdist.watch import exchange, nodes


@needs_namespaces
@pytest.mark.torch
def test_a_stall_on_another_node_is_named_on_both_and_both_are_ended(tmp_path):
    runs = watched(tmp_path, 2, "stall", 1)
    expected = ("rank-stalled", (1,), "node1")
    assert [(run.code, verdict(run), "in upload_logs" in run.err) for run in runs] == [
        (124, expected, True)
    ] * 2
    assert len(list((tmp_path / "out").rglob("report.json"))) == 2
    assert explained(tmp_path / "out") == expected


@needs_namespaces
@pytest.mark.torch
def test_an_exception_on_the_node_that_holds_the_store_is_named_on_both(tmp_path):
    runs = watched(tmp_path, 2, "raise", 0)
    assert [(run.code, verdict(run)) for run in runs] == [(1, ("worker-exception", (0,), "node0"))] * 2


@needs_namespaces
@pytest.mark.torch
@pytest.mark.variant
def test_status_shows_the_other_nodes_ranks(tmp_path):
    script = """
        "$@" >&2 & job=$!
        until "$0" -m diagdist status --pid $job --format json 2>&- >"$TMPDIR/$job" &&
            grep -q upload_logs "$TMPDIR/$job" && grep -q all_reduce "$TMPDIR/$job"
        do sleep 1; done
        cat "$TMPDIR/$job"; sleep 8; kill $job; wait
    """
    commands = []
    for node in range(2):
        torchrun = ("-m", "torch.distributed.run", "--nnodes=2", f"--node_rank={node}", "--master_addr=node0")
        watching = (*DIAGDIST, "run", "--", sys.executable, *torchrun, JOB, "stall", 1)
        commands.append(
            list(map(str, ("env", f"TMPDIR={tmp_path}", "sh", "-c", script, sys.executable, *watching)))
        )
    for run in on_hosts(*commands):
        assert sorted(row["rank"] for row in json.loads(run.out)[0]["rows"]) == [0, 1]


class MemoryStore(dict):
    lock = threading.Lock()

    def __call__(self, operations):
        with self.lock:
            return [getattr(self, f"_{name}")(*arguments) for name, *arguments in operations]

    def _add(self, key, amount):
        self[key] = self.get(key, 0) + amount
        return self[key]

    _set, _get = dict.__setitem__, dict.__getitem__

    def _delete_key(self, key):
        self.pop(key, None)


def view(rank, kind, quiet=60):
    call = Collective(name="barrier") if kind == "waiting" else None
    frames = (Frame("train.py", 3, "main"),)
    state = RankState(
        process=f"rank {rank}", kind=kind, rank=rank, host=f"n{rank}", collective=call, frames=frames
    )
    waited = 60 if kind == "waiting" else 0
    return NodeView(host=f"n{rank}", ranks=(rank,), world_size=8, states=(state,), waited=waited, quiet=quiet)


@pytest.mark.parametrize(
    ("odd", "kind", "cause"),
    [
        (view(5, "idle"), "hung", "rank-stalled"),
        (view(5, "running", quiet=0), "notice", "slow-rank-timeout"),
        (None, "hung", "node-lost"),
        ("not a view", "hung", "node-lost"),
    ],
)
def test_every_node_gets_the_one_verdict(odd, kind, cause, monkeypatch):
    monkeypatch.setattr(exchange, "ANSWER_SECONDS", 2)
    store, verdicts = MemoryStore(), []
    links = [exchange.Exchange(store, NodeView(host=f"n{rank}", ranks=(rank,))) for rank in range(8)]

    def take_part(rank):
        own = odd if rank == 5 else view(rank, "waiting")
        verdicts.append(links[rank].take_part(lambda: own, lambda *seen: nodes.judge(*seen, limit=30)))

    threads = [threading.Thread(target=take_part, args=(rank,)) for rank in range(8) if odd or rank != 5]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    found = [
        (each.kind, each.results[0].cause, each.results[0].culprits, each.results[0].host)
        for each in verdicts
    ]
    assert found == [(kind, cause, (5,), "n5")] * len(threads)
    assert all(key.startswith("diagdist/") and "/view/" not in key for key in store)


def test_a_view_keeps_within_the_limit():
    huge = RankState(process="rank 0", kind="raised", error="x" * 10**6, stack="y" * 10**6)
    packed = exchange.packed(NodeView(host="n", failures=(huge,) * 500), [])
    assert 1000 < len(json.dumps(exchange.encode(packed))) < 1.2 * exchange.MAX_BYTES


def test_nodes_that_share_a_folder_get_their_own_places_in_each_job(tmp_path):
    for first, second in ((8, 0), (0, 8)):
        one, other = SharedFolder(tmp_path), SharedFolder(tmp_path)
        assert [one.place_for(first), other.place_for(second)] == [
            tmp_path,
            tmp_path / f"node-of-rank-{second}",
        ]


def test_bundles_keep_the_shared_verdict_when_ending_the_hang_cost_a_rank_its_peer(tmp_path):
    """The first node to end its ranks may do so before another has saved its view."""
    views = [replace(view(0, "waiting"), world_size=2), replace(view(1, "idle"), world_size=2)]
    shared = nodes.judge(views, [], limit=30)
    lost_peer = RankState(
        process="rank 0", kind="raised", rank=0, cause="peer-exited", error="closed by peer"
    )
    report = build_report(
        "run", shared.results, Environment(os="Linux", python="3.11", torch=None), seconds=1
    )
    for node in (replace(views[0], failures=(lost_peer,)), views[1]):
        saved = replace(report, node=replace(node, has_shared_verdict=True))
        (tmp_path / node.host).mkdir()
        (tmp_path / node.host / "report.json").write_text(json_format.render(saved))
    assert explained(tmp_path) == ("rank-stalled", (1,), "n1")
