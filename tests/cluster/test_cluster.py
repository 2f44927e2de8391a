"""The doctor across nodes. The lab has the rest of the faults."""

import asyncio
import socket
import time
from dataclasses import replace

import pytest
from harness import diagdist, execute, needs_namespaces
from on_nodes import STATIC, failures, node, on_hosts
from simulated_nodes import LAYOUT, simulate

from diagdist import launch_config
from diagdist.cluster import judge_network, transport
from diagdist.cluster.transport import Description, Hello, Launched, Node
from diagdist.model.report import Environment, RankState, Result
from diagdist.report import terminal
from diagdist.report.redaction import redact


@needs_namespaces
@pytest.mark.torch
def test_two_hosts_pass_and_a_differing_nproc_is_a_warning():
    runs = on_hosts(
        node(0, *STATIC, "--join-timeout=300", "train.py", "--lr=1"),
        node(1, *STATIC, "--join-timeout=300", "--nproc-per-node=2"),
    )
    assert [(run.code, failures(run)) for run in runs] == [(0, []), (0, [])]
    assert runs[1].results["cluster.ranks-per-node"]["status"] == "warn"
    assert "group of 3" in runs[0].results["cluster.launcher"]["summary"]
    assert "train.py" in runs[0].err


@needs_namespaces
@pytest.mark.torch
@pytest.mark.variant
def test_names_that_map_to_loopback_are_named_and_each_node_gets_its_fix(tmp_path):
    flags = ("--master-addr=10.9.0.1", "--join-timeout=300", "--out", tmp_path)
    renamed = {1: "ip link set eth0 down; ip link set eth0 name ens5 up"}
    runs = on_hosts(
        node(0, *flags), node(1, *flags), hosts={n: f"127.0.1.1 node{n}" for n in (0, 1)}, setup=renamed
    )
    assert [(run.code, failures(run)) for run in runs] == [(1, ["gloo-advertises-loopback"])] * 2
    assert runs[0].results["cluster.addresses"]["fixes"][0]["verified"] is True
    assert "=eth0" in (tmp_path / "fixes/apply.sh").read_text()
    assert "=ens5" in (tmp_path / "node-1/fixes/apply.sh").read_text()
    compile((tmp_path / "repro/cluster.launcher.py").read_text(), "", "exec")
    assert "node1" not in (tmp_path / "report.md").read_text()


@needs_namespaces
@pytest.mark.torch
@pytest.mark.variant
def test_one_nodes_own_problem_says_where_its_fix_belongs(tmp_path):
    flags = (*STATIC, "--join-timeout=300", "--format=text", "--out", tmp_path)
    first, second = on_hosts(node(0, *flags), ["env", "GLOO_SOCKET_IFNAME=eth9", *node(1, *flags)])
    assert "On node1: GLOO_SOCKET_IFNAME=eth0 (verified on node1" in first.out
    assert ["export GLOO" in run.out for run in (first, second)] == [False, True]
    assert not (tmp_path / "fixes").exists()
    assert '"eth9"' in (tmp_path / "repro/collectives.gloo.py").read_text()
    assert "node1" not in (tmp_path / "report.md").read_text() + (tmp_path / "report.json").read_text()


@pytest.mark.torch
def test_a_node_that_reaches_nobody_gives_its_own_verdict():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        run = execute(
            *node(
                1, "--master-addr=127.0.0.1", f"--master-port={closed.getsockname()[1]}", "--join-timeout=1"
            )
        )
    assert (run.code, failures(run)) == (1, ["master-unreachable"])
    assert run.results["cluster.launcher"]["status"] == "skip"


@pytest.mark.torch
def test_nothing_is_sent_to_another_program_on_the_master_port():
    with socket.create_server(("127.0.0.1", 0)) as store:
        port = store.getsockname()[1]
        run = execute(*node(1, "--master-addr=127.0.0.1", f"--master-port={port}"))
        with store.accept()[0] as connection:
            assert connection.recv(1) == b""
    assert failures(run) == ["port-in-use"]


def causes_of(report):
    return {result.cause: result.summary for result in report.results if result.is_problem}


def test_strays_and_other_jobs_do_not_disturb_the_exchange():
    async def strays(port):
        other_job = transport.encode(Hello("other", "stranger", "127.0.0.1", 0, "3", "static", True))
        for data in (
            b"",
            b"GET / HTTP/1.1\r\n\r\n",
            b"x" * 100000,
            b"[" * 3000 + b"\n",
            b'{"job": 1}\n',
            other_job,
        ):
            connection = await transport.connect("127.0.0.1", port, 60)
            await transport.send_small(connection, data)
            held.append(connection)

    held = []
    assert causes_of(asyncio.run(simulate(3, before=strays))) == {}
    for connection in held:
        connection.close()


@pytest.mark.parametrize(
    ("odd", "cause", "words"),
    [
        ({"rank": 1}, "node-rank-duplicate", "node rank 1 is taken twice, by sim1, sim2"),
        ({"dies": True}, "node-lost", "node 2 (sim2) was lost"),
        ({"torch": "2.4.1"}, "nodes-differ", "torch: 2.4.1 on node 2 (sim2); 2.13.0 on the other 249"),
        ({"offset": 600}, "clock-skew", "node 2 (sim2) by +"),
        ({"bandwidth": 1e6}, "slow-link", "from node 2 (sim2) to node 1"),
        (
            {"problems": (Result(id="install.torch", status="fail", summary="gone", cause="torch-missing"),)},
            "torch-missing",
            "on node 2 (sim2): gone",
        ),
    ],
)
def test_the_odd_one_of_250_is_named_on_one_screen(odd, cause, words):
    report = asyncio.run(simulate(250, odd))
    assert words in causes_of(report)[cause]
    assert len(terminal.render(report)) <= 40
    assert "sim2" not in repr(redact(report))


@pytest.mark.torch
def test_a_missing_node_is_named():
    report = asyncio.run(simulate(2, layout=replace(LAYOUT, fewest=3, most=3), deadline=time.monotonic() + 5))
    assert "missing: node 2." in causes_of(report)["world-size-mismatch"]


def test_nccl_across_nodes_on_recorded_facts():
    with_gpus = Description(Environment("", "", None), (), gpus=1, has_nccl=True)
    nodes = [Node(Hello("", f"n{rank}", "", rank, "2", "static", False), "", with_gpus) for rank in (0, 1)]
    victim, culprit = (
        Launched(Result(id="", status="fail", summary=error, cause=cause, evidence=(state,)))
        for rank, error, cause in (
            (0, "ncclRemoteError", "peer-exited"),
            (1, "no interface", "nccl-ifname-not-found"),
        )
        for state in [RankState(process=f"rank {rank}", kind="raised", rank=rank, at=rank, cause=cause)]
    )
    assert not judge_network.why_no_nccl(nodes)
    result = judge_network.nccl(nodes, [victim, culprit])
    assert (result.status, result.cause, result.host) == ("fail", "nccl-ifname-not-found", "n1")


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (
            "SLURM_STEP_NODELIST=g[07-08,11],c1 SLURM_NNODES=4 SLURM_NODEID=2 SLURM_STEP_TASKS_PER_NODE=8(x4)",
            (4, 2, 8, "g07:29500"),
        ),
        (
            "PET_NNODES=2 WORLD_SIZE=16 RANK=1 PET_NPROC_PER_NODE=auto MASTER_ADDR=m MASTER_PORT=23456",
            (2, 1, None, "m:23456"),
        ),
        (
            "PET_NNODES=1:3 PET_RDZV_BACKEND=c10d PET_RDZV_ENDPOINT=[fd00::1]",
            (3, None, None, "[fd00::1]:29400"),
        ),
        (
            "TORCHELASTIC_RUN_ID=x GROUP_WORLD_SIZE=2 GROUP_RANK=1 LOCAL_WORLD_SIZE=4 MASTER_ADDR=m MASTER_PORT=7",
            (2, 1, 4, "m:8"),
        ),
    ],
)
def test_cluster_reads_the_launchers_variables(variables, expected):
    found = launch_config.build(
        launch_config.from_launcher(dict(item.split("=") for item in variables.split()))
    )
    assert (found.most, found.rank, found.nproc, found.endpoint) == expected


def test_bad_usage():
    assert diagdist("doctor", "--cluster", variables={"SLURM_JOB_ID": 1, "SLURM_PROCID": 0}).refused(
        "srun diagdist"
    )
    assert diagdist("doctor", "--cluster").refused("no variables")
    assert diagdist("doctor", "--nnodes=2").refused("--master-addr")
    assert diagdist("doctor", "--nnodes=2", "--standalone", "train.py").code == 2
    assert diagdist("doctor", "launch.static").refused("--only")
