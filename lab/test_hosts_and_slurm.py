"""Faults between real hosts in network namespaces, and a real Slurm. Run with -s to see how long each takes."""

import shlex
import sys

import pytest
from environments import debian
from harness import DIAGDIST, needs_namespaces
from on_nodes import JOB, STATIC, failures, node, on_hosts
from resolvers import check_stalling_look_ups
from test_run_on_nodes import CAUSES

from diagdist.report import markers

pytestmark = needs_namespaces
C10D = ("--rdzv-backend=c10d", "--rdzv_endpoint=10.9.0.1:29400")
SOON = (*STATIC, "--join-timeout=10")


@pytest.fixture(autouse=True)
def tools():
    debian("nft", "nftables")


def firewall(*rules):
    chain = 'nft add table inet f; nft "add chain inet f input { type filter hook input priority 0; }"'
    return "; ".join([chain, *(f"nft add rule inet f input iifname eth0 {rule}" for rule in rules)])


def summary(run, layer):
    return run.results[f"cluster.{layer}"]["summary"]


@pytest.mark.parametrize(("count", "flags"), [(2, C10D), (4, STATIC)])
def test_healthy_clusters_pass(count, flags):
    runs = on_hosts(*(node(rank, *flags, nnodes=count) for rank in range(count)))
    assert [(run.code, run.roots) for run in runs] == [(0, [])] * count


def test_one_node_that_advertises_loopback_is_named():
    runs = on_hosts(node(0), node(1), hosts={1: "127.0.1.1 node1"})
    assert [cause for _, cause in runs[0].roots] == ["gloo-advertises-loopback"]
    assert runs[0].code == (runs[0].results["cluster.launcher"]["status"] == "fail")
    assert summary(runs[0], "addresses").startswith("node 1")


def test_only_the_master_port_is_open():
    closed = firewall("tcp dport 29500 accept", '"tcp flags & (syn|ack) == syn" drop')
    runs = on_hosts(node(0), node(1), setup={0: closed, 1: closed})
    assert [failures(run) for run in runs] == [["peer-ports-blocked"]] * 2


@pytest.mark.parametrize(
    ("setup", "word"),
    [
        ({0: firewall("tcp dport 29500 drop")}, "dropped"),
        ({0: firewall("tcp dport 29500 reject")}, "refused"),
        ({1: "ip address flush dev eth0"}, "unroutable"),
    ],
)
def test_the_ways_of_not_reaching_the_master_are_told_apart(setup, word):
    first, second = on_hosts(node(0, *SOON), node(1, *SOON), setup=setup)
    assert (failures(second), f"is {word}" in summary(second, "master-port")) == (
        ["master-unreachable"],
        True,
    )
    assert "missing: node 1" in summary(first, "join")


def test_a_node_never_starts():
    runs = on_hosts(node(0, nnodes=3), None, node(2, nnodes=3))
    assert [(run.code, summary(run, "join")[:15]) for run in runs[::2]] == [(1, "missing: node 1")] * 2


@pytest.mark.parametrize(
    ("commands", "cause"),
    [
        ((node(0), node(1, nnodes=3)), "world-size-mismatch"),
        ((node(0, nnodes=3), node(1)), "world-size-mismatch"),
        ((node(0), node(0)), "node-rank-duplicate"),
        ((node(1), node(1)), "node-rank-duplicate"),
        ((node(1), node(0)), "master-unreachable"),
        ((node(0, "--master-addr=nowhere"), node(1, "--master-addr=nowhere")), "master-unreachable"),
        ((node(0), ["env", "GLOO_SOCKET_IFNAME=eth9", *node(1)]), "gloo-ifname-invalid"),
    ],
)
def test_flags_that_cannot_work(commands, cause):
    assert [(run.code, failures(run)) for run in on_hosts(*commands)] == [(1, [cause])] * 2


def test_large_packets_are_dropped():
    jumbo = "ip link set eth0 mtu 9000; " + firewall("meta length gt 1500 drop")
    assert [failures(run) for run in on_hosts(node(0), node(1), setup={0: jumbo, 1: jumbo})] == [
        ["mtu-black-hole"]
    ] * 2


def test_a_c10d_endpoint_that_the_hosts_name_does_not_resolve_to():
    flags = ("--rdzv-backend=c10d", "--rdzv-endpoint=10.9.0.50")
    runs = on_hosts(node(0, *flags), node(1, *flags), setup={0: "ip address add 10.9.0.50/24 dev eth0"})
    assert [failures(run) for run in runs] == [["c10d-host-not-detected"]] * 2
    assert [(fix["verified"], fix["flags"]) for fix in runs[0].results["cluster.launcher"]["fixes"]] == [
        (True, ["--rdzv_conf=is_host=1"])
    ]


def test_a_slow_link_is_named():
    shaped = {2: "tc qdisc add dev eth0 root tbf rate 40mbit burst 32kb latency 400ms"}
    run = on_hosts(*(node(rank, nnodes=3) for rank in range(3)), setup=shaped)[0]
    assert (run.code, run.roots, "from node 2" in summary(run, "speed")) == (0, [("warn", "slow-link")], True)


def test_node_0_dies():
    assert failures(on_hosts(["timeout", "-s", "KILL", "4", *node(0)], node(1))[1]) == ["node-lost"]


def under_slurm(tmp_path, script):
    """Run the script on the first of two nodes."""
    debian("slurmctld", "slurm-wlm", "munge")
    settings = """
        ClusterName=lab SlurmctldHost=node0 SlurmUser=root ProctrackType=proctrack/linuxproc
        StateSaveLocation=/run/slurm SlurmdSpoolDir=/run/slurmd-%n SlurmdPidFile=/run/slurmd-%n.pid
        AuthInfo=socket=/run/munge.socket SlurmdParameters=config_overrides ReturnToService=2
    """
    lines = [
        *settings.split(),
        "NodeName=node[0-1] CPUs=1",
        "PartitionName=all Nodes=ALL Default=YES State=UP",
    ]
    (tmp_path / "slurm.conf").write_text("\n".join(lines) + "\n")
    start = f"export SLURM_CONF={tmp_path}/slurm.conf; cd {tmp_path}"
    first = f"""{start}; mkdir /run/slurm /run/slurmd-node0 /run/slurmd-node1; mungekey --keyfile=/run/munge.key
        munged --force --key-file=/run/munge.key --socket=/run/munge.socket \\
            --pid-file=/run/m.pid --log-file=/run/m.log --seed-file=/run/m.seed
        slurmctld -D >&2 & slurmd -D >&2 &
        trap "touch done" EXIT
        for _ in $(seq 40); do [ "$(sinfo -h -t idle -o %D)" = 2 ] && break; sleep 1; done
        {script}"""
    second = f"{start}; until [ -e /run/munge.socket ]; do sleep 1; done\n"
    second += "slurmd -D >&2 & until [ -e done ]; do sleep 1; done"
    return on_hosts(["sh", "-ec", first], ["sh", "-ec", second])[0]


@pytest.mark.parametrize("fault", CAUSES)
def test_srun_diagdist_run(fault, tmp_path):
    watch = shlex.join(
        [*DIAGDIST, "run", "--hang-after=6", "--kill-on-hang", "--", sys.executable, str(JOB), fault, "1"]
    )
    place = f"MASTER_ADDR=node0 MASTER_PORT=29500 TMPDIR={tmp_path}"
    # With a node lost, srun never hears the end of its task.
    under_slurm(
        tmp_path,
        f"{place} timeout -k 5 100 srun -N2 --output=%n.log {watch} || true",
    )
    logs = [(tmp_path / f"{node}.log").read_text() for node in ((0,) if fault == "lose" else (0, 1))]
    ends = [markers.read_verdict(log) for log in logs]
    assert [(end.cause, end.culprits, end.host) for end in ends] == [(CAUSES[fault], (1,), "node1")] * len(
        logs
    )


def test_srun(tmp_path):
    doctor = shlex.join([*DIAGDIST, "doctor", "--cluster", "--format=json"])
    script = f"""timeout 60 sbatch -N2 --wait --output=batch.log --wrap {shlex.quote(doctor)} >&2 || true
        timeout 120 srun -N2 --output=%n.json {doctor}; cat 0.json"""
    run = under_slurm(tmp_path, script)
    assert (run.code, run.results["cluster.collectives"]["status"]) == (0, "pass")
    assert "use `srun diagdist doctor --cluster`" in (tmp_path / "batch.log").read_text()


def test_the_reproducer_fails_on_the_faulty_hosts_and_passes_on_healthy_ones(tmp_path):
    flags = ("--master-addr=10.9.0.1", "--out", tmp_path)
    faulty = {n: f"127.0.1.1 node{n}" for n in (0, 1)}
    on_hosts(node(0, *flags), node(1, *flags), hosts=faulty)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master_addr=10.9.0.1"]
    script = str(tmp_path / "repro/cluster.launcher.py")
    commands = [["env", f"TMPDIR={tmp_path}", *torchrun, f"--node_rank={rank}", script] for rank in (0, 1)]
    assert [run.code for run in on_hosts(*commands)] == [0, 0]
    assert all(run.code for run in on_hosts(*commands, hosts=faulty))


def test_look_ups_that_stall_and_fail_on_a_machine_that_is_no_mac(tmp_path):
    check_stalling_look_ups("node17", "own-hostname-unresolvable", tmp_path)
