"""The rules for who is at fault, on made-up states."""

import pytest

from diagdist.blame import decide as rules
from diagdist.blame import results
from diagdist.blame.evidence import Evidence
from diagdist.model.report import Collective, Environment, NodeView, Obstacle, RankRange, RankState
from diagdist.report import json_format

BARRIER = Collective(name="barrier")
WAITS = {"kind": "waiting", "collective": BARRIER}
TIMED_OUT = {"kind": "raised", "cause": "collective-timeout", "at": 1, "error": "timed out"}
LOST_PEER = {"kind": "raised", "cause": "peer-exited", "at": 1, "error": "closed by peer"}
OWN_ERROR = {"kind": "raised", "at": 2, "error": "ValueError: bad"}
KILLED = {"kind": "killed", "cause": "worker-killed", "exit_code": -9}
ABORTED = {"kind": "crashed", "cause": "worker-crashed", "at": 3, "is_doubtful": True}

# What most ranks did, what the odd one did, the cause, and whether the odd one is at fault.
CASES = {
    "a later error of its own beats timeouts": ([TIMED_OUT], [OWN_ERROR], "worker-exception", True),
    "and lost peers": ([LOST_PEER], [{**OWN_ERROR, "cause": "fd-limit"}], "fd-limit", True),
    "the earliest error wins": (
        [{**OWN_ERROR, "error": "KeyError", "at": 5}],
        [OWN_ERROR],
        "worker-exception",
        True,
    ),
    "a silent death comes before errors": ([OWN_ERROR], [KILLED], "worker-killed", True),
    "an error while the others wait": ([WAITS], [OWN_ERROR], "worker-exception", True),
    "an idle rank": ([WAITS], [{"kind": "idle"}], "rank-stalled", True),
    "a busy rank": ([TIMED_OUT], [{"kind": "running"}], "slow-rank-timeout", True),
    "victims that abort stay victims": ([TIMED_OUT, ABORTED], [{"kind": "idle"}], "rank-stalled", True),
    "a rank that has left": ([LOST_PEER], [{"kind": "finished"}], "rank-left-early", True),
    "a lost peer is not an idle rank's fault": ([LOST_PEER], [{"kind": "idle"}], "peer-exited", False),
    "it timed out itself": ([TIMED_OUT], [{"kind": "running"}, TIMED_OUT], "collective-timeout", False),
    "all wait alike": ([WAITS], [WAITS], "collective-stalled", False),
    "nothing is known of it": ([TIMED_OUT], [{"kind": "unknown"}], "collective-timeout", True),
    "a wait on some line is no other collective": (
        [WAITS],
        [{"kind": "waiting", "collective": Collective()}],
        "collective-stalled",
        False,
    ),
    "nobody waits": ([{"kind": "running"}], [{"kind": "idle"}], None, False),
}


def decide(seen, world_size=0):
    return rules.decide(Evidence.of_states(seen, world_size))


def states(size, odd_rank, usual, odd):
    return [
        RankState(process=f"rank {rank}", rank=rank, **fields)
        for rank in range(size)
        for fields in (odd if rank == odd_rank else usual)
    ]


@pytest.mark.parametrize(("size", "odd_rank"), [(2, 0), (2, 1), (32, 20), (4096, 4000)])
@pytest.mark.parametrize("case", CASES)
def test_the_rule(case, size, odd_rank):
    usual, odd, cause, is_at_fault = CASES[case]
    diagnosis = decide(states(size, odd_rank, usual, odd), size)
    assert (diagnosis.cause, diagnosis.ranks_at_fault) == (cause, (odd_rank,) if is_at_fault else ())
    assert diagnosis.silent == ((odd_rank,) if case == "nothing is known of it" else ())


@pytest.mark.parametrize(("size", "culprits"), [(2, ()), (32, (1,)), (4096, (1,))])
def test_another_collective_is_blamed_only_on_a_minority(size, culprits):
    diagnosis = decide(states(size, 1, [WAITS], [{**WAITS, "collective": Collective(name="broadcast")}]))
    assert (diagnosis.cause, diagnosis.ranks_at_fault) == ("rank-conditional-collective", culprits)


def report_of(seen):
    found = results.of_job(Evidence.of_states(seen), "job")
    report = results.build_report("run", found, Environment("Linux", "3.11", "2.13"), 1)
    return json_format.parse(json_format.render(report), "report")


def test_every_rank_with_the_error_is_a_culprit_and_the_earliest_is_first():
    root = report_of(states(16_384, 20, [OWN_ERROR], [{**OWN_ERROR, "at": 1}])).results[0]
    assert (root.rank, root.culprits[:3], len(root.culprits), root.action) == (
        20,
        (20, 0, 1),
        16_384,
        "fix-code",
    )


def test_a_crowd_of_waiting_ranks_is_one_line():
    root = report_of(states(4096, 20, [WAITS], [{"kind": "finished"}])).results[0]
    assert root.summary == "ranks 0-19, 21-4095 wait in barrier(); rank 20 has exited with code 0"
    assert [state.process for state in root.evidence] == ["rank 20", "ranks 0-19, 21-4095"]


def test_victims_are_listed_in_full_and_have_no_action():
    root = report_of(states(32, 20, [TIMED_OUT], [])).results[0]
    assert (root.reported_by, root.silent) == ((RankRange(0, 19), RankRange(21, 31)), (RankRange(20, 20),))
    assert (root.culprits, root.is_likely, root.action) == ((20,), True, None)


def test_a_rank_that_times_out_and_then_aborts_is_one_victim():
    timeout = RankState(process="rank 0", rank=0, kind="raised", cause="collective-timeout")
    abort = RankState(process="rank 0", rank=0, kind="crashed", cause="collective-timeout", at=1)
    diagnosis = decide([timeout, abort, RankState(process="rank 1", rank=1, kind="idle")])
    assert (diagnosis.ranks_at_fault, diagnosis.victims) == ((1,), (timeout,))


def evidence(*seen, size=None, lost=(), **node):
    """One state for each rank, in order. None leaves a rank out."""
    made = [RankState(process=f"rank {rank}", rank=rank, **each) for rank, each in enumerate(seen) if each]
    view = NodeView(host="", states=tuple(made), world_size=len(seen) if size is None else size, **node)
    return Evidence(nodes=(view,), lost=lost)


def timed_out_in(name, sequence=7):
    return {**TIMED_OUT, "collective": Collective(name=name, sequence=sequence, group="0")}


IDLE, JOINS = {"kind": "idle"}, {"kind": "waiting", "collective": Collective(name="init_process_group")}
MISMATCH = {"kind": "raised", "cause": "rank-conditional-collective", "error": "Detected mismatch"}
OTHER_NODE = (NodeView(host="n1", ranks=(2, 3)),)
HELD = (RankState(process="rank 1", rank=1, **OWN_ERROR),)
DONE, BUSY = {"kind": "finished"}, {"kind": "running"}


def held(kind, **facts):
    return {**IDLE, "obstacle": Obstacle(kind=kind, **facts)}


# The rule that must answer, its evidence, the cause and the culprits. Those on histories are in test_dumps.py.
RULE_TABLE = [
    ("lost_node", evidence(WAITS, LOST_PEER, lost=OTHER_NODE), "node-lost", (2, 3)),
    ("own_failure", evidence(WAITS, OWN_ERROR, lost=OTHER_NODE), "worker-exception", (1,)),
    (
        "last_calls_differ",
        evidence(*map(timed_out_in, ["allreduce", "broadcast", "allreduce"])),
        "rank-conditional-collective",
        (1,),
    ),
    ("reported_mismatch", evidence(WAITS, MISMATCH), "rank-conditional-collective", ()),
    ("own_failure", evidence(WAITS, {**ABORTED, "is_doubtful": False}), "worker-crashed", (1,)),
    ("own_failure", evidence(WAITS, {**OWN_ERROR, "error": "ValueError: no room"}), "worker-exception", (1,)),
    ("stale_store", evidence(JOINS, JOINS, attempt=1), "restart-stale-store", ()),
    ("all_wait", evidence(JOINS, JOINS), "rendezvous-stalled", ()),
    ("held_exception", evidence(WAITS, IDLE, held=HELD), "worker-exception", (1,)),
    ("absent_rank", evidence(WAITS, {"kind": "running"}, held=HELD), "slow-rank-timeout", (1,)),
    ("stacks_differ", evidence(WAITS, WAITS, JOINS), "rank-conditional-collective", (2,)),
    ("silent_ranks", evidence(*[TIMED_OUT] * 15, None), "collective-timeout", (15,)),
    ("victims_error", evidence(*[TIMED_OUT] * 15), "collective-timeout", ()),
    ("victims_error", evidence(*[TIMED_OUT] * 15, size=0), "collective-timeout", ()),
    ("victims_error", evidence(*[None] * 18, *[TIMED_OUT] * 6, size=0), "collective-timeout", ()),
    ("victims_error", evidence(*[TIMED_OUT] * 8, *[None] * 8), "collective-timeout", ()),
    ("", evidence(IDLE, IDLE), None, ()),
    ("stopped_process", evidence(WAITS, held("stopped"), IDLE), "process-stopped", (1,)),
    ("stopped_process", evidence(TIMED_OUT, held("stopped")), "process-stopped", (1,)),
    ("stopped_process", evidence(held("stopped"), held("stopped")), "process-stopped", ()),
    ("own_failure", evidence(OWN_ERROR, held("stopped")), "worker-exception", (0,)),
    ("never_joined", evidence(JOINS, JOINS, None, has_all_callers=True), "rank-never-joined", (2,)),
    ("all_wait", evidence(JOINS, JOINS, None), "rendezvous-stalled", ()),
    ("held_lock", evidence(held("lock", holder=2), held("lock", holder=2), WAITS), "lock-deadlock", (2,)),
    ("held_lock", evidence(held("lock", holder=1), held("lock", holder=0), WAITS), "lock-deadlock", (0, 1)),
    ("absent_rank", evidence(held("lock", holder=1), BUSY, WAITS), "slow-rank-timeout", (1,)),
    ("absent_rank", evidence(held("lock", holder_pid=9), WAITS), "rank-stalled", (0,)),
    ("stale_build_lock", evidence(held("build-lock"), WAITS), "build-lock-stale", ()),
    ("absent_rank", evidence(held("build-lock"), BUSY, WAITS), "slow-rank-timeout", (1,)),
    ("missing_key", evidence(DONE, held("store-key")), "store-key-missing", ()),
    ("absent_rank", evidence(IDLE, {**held("store-key"), **WAITS}), "rank-stalled", (0,)),
    ("waits_for_requests", evidence(held("requests"), WAITS), "server-idle", ()),
    ("absent_rank", evidence(held("requests"), BUSY, WAITS), "slow-rank-timeout", (1,)),
    ("absent_rank", evidence(WAITS, held("disk")), "disk-stalled", (1,)),
    ("absent_rank", evidence(WAITS, held("exit")), "rank-left-early", (1,)),
    ("stalled_exit", evidence(DONE, held("exit"), quiet=99), "exit-stalled", (1,)),
    ("idle_job", evidence(IDLE, IDLE, quiet=99), "job-idle", ()),
    ("idle_job", evidence(DONE, IDLE, quiet=99), "job-idle", (1,)),
    ("idle_job", evidence(IDLE, held("disk"), quiet=99), "disk-stalled", (1,)),
]


@pytest.mark.parametrize(("rule", "seen", "cause", "culprits"), RULE_TABLE)
def test_each_rule(rule, seen, cause, culprits):
    diagnosis = rules.decide(seen)
    assert (diagnosis.rule, diagnosis.cause, diagnosis.ranks_at_fault) == (rule, cause, culprits)
