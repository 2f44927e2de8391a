"""The launchers."""

import shutil
from dataclasses import replace

from diagdist.model.report import Result
from diagdist.probes.check import Check, Context, Live, passed, skipped
from diagdist.probes.judging import broken
from diagdist.processes.outcome import Outcome
from diagdist.processes.plan import Launch, Plan, torchrun
from diagdist.repro.scenarios import drivers, groups

_RANKS = "--nproc_per_node={ranks}"
# Without a port, recent torchrun would choose c10d rendezvous instead.
_STATIC = ("--master_addr=127.0.0.1", "--master_port={port}")
_C10D = ("--rdzv_backend=c10d", "--rdzv_endpoint=localhost:{port}", "--rdzv_id=check")

STATIC = Launch((torchrun(_RANKS, *_STATIC),), fork_workers=True)
# The launch that a default run makes in full: the launcher starts a new Python for each worker.
REAL_STATIC = replace(STATIC, fork_workers=False)
STANDALONE = Launch((torchrun(_RANKS, "--standalone"),), fork_workers=True)
C10D = Launch((torchrun(_RANKS, *_C10D),), fork_workers=True)
TWO_AGENTS = Launch(
    tuple(torchrun("--nnodes=2", "--nproc_per_node=1", f"--node_rank={node}", *_STATIC) for node in range(2))
)
SPAWN = Launch(driver=drivers.torch_spawn)

_LAUNCHER = ("install.launcher", "collectives.gloo")


def _variables(context: Context, outcome: Outcome) -> Result:
    tail = "is true" if outcome.value else "is not in this torch"
    return passed(f"each worker's variables are right; is_torchelastic_launched() {tail}")


async def _own_port(context: Context, plan: Plan) -> Plan:
    """Older torch spells --standalone as c10d on port 29400, where a live job may be listening."""
    fixed = context.facts.launcher.standalone_port_is_fixed
    return replace(plan, launch=C10D) if fixed else plan


def _agent_port(context: Context, outcome: Outcome, result: Result) -> Result:
    by_a_worker = result.cause == "port-in-use" and result.rank is not None
    return replace(result, cause="tcp-init-agent-port") if by_a_worker else result


def _other_port(context: Context, outcome: Outcome, result: Result) -> Result:
    waited = outcome.hung_after is not None and outcome.all_ranks_ran
    return replace(result, cause="tcp-init-other-port") if waited else result


def _restarted(context: Context, outcome: Outcome) -> Result:
    if outcome.ok and all(record.attempt == 1 for record in outcome.ranks):
        return passed("restarted workers get a clean store and all-reduce")
    if (
        all(record.attempt == 0 and "on purpose" in record.error for record in outcome.ranks)
        and outcome.ranks
    ):
        ending = outcome.records[-1].error or "it gave no error"
        return broken(outcome, "warn", f"jobs with --max-restarts are not restarted: {ending}".strip())
    return broken(outcome, "warn")


async def _needs_etcd(context: Context, plan: Plan) -> Plan | Result:
    if not shutil.which("etcd", path=context.variables.get("PATH")):
        return skipped("etcd is not on PATH")
    if "python-etcd" not in context.facts.packages:
        return skipped("python-etcd is not installed")
    return plan


def _restart(name: str, flags: tuple[str, ...], requires: str) -> Check:
    plan = Plan(groups.restart, Launch((torchrun(_RANKS, *flags, restarts=1),)), raises_on_purpose=True)
    title = f"After a restart under {name} rendezvous, the store holds no old keys"
    return Check(
        f"launch.restart-{name}", title, Live(plan, _restarted, fresh=True), (requires,), tier="full"
    )


CHECKS = (
    Check(
        "launch.static",
        "torchrun with static rendezvous runs an all-reduce",
        Live(Plan(groups.init_env, REAL_STATIC), "static torchrun runs {ranks} ranks", shares="torchrun"),
        requires=_LAUNCHER,
    ),
    Check(
        "launch.variables",
        "torchrun's workers get the right variables, and is_torchelastic_launched() is true",
        Live(Plan(groups.worker_variables, REAL_STATIC), _variables, shares="torchrun"),
        requires=("launch.static",),
    ),
    Check(
        "launch.standalone",
        "torchrun --standalone runs an all-reduce",
        Live(Plan(groups.init_env, STANDALONE), "standalone torchrun runs {ranks} ranks", _own_port),
        requires=_LAUNCHER,
        suspects=("host.hostname", "launch.static"),
    ),
    Check(
        "launch.spawn",
        "torch.multiprocessing.spawn runs an all-reduce",
        Live(
            Plan(groups.init_file, replace(SPAWN, fork_workers=True)),
            "torch.multiprocessing starts {ranks} ranks",
        ),
        requires=("rendezvous.file",),
    ),
    Check(
        "launch.tcp-agent-port",
        "Under torchrun, tcp:// works on the launcher's own port",
        Live(Plan(groups.init_tcp, STATIC), "tcp:// works on the launcher's port", explain=_agent_port),
        requires=("launch.static",),
    ),
    Check(
        "launch.tcp-other-port",
        "Under torchrun, tcp:// works on another port",
        Live(
            Plan(groups.init_tcp_on_other_port, STATIC),
            "tcp:// works on another port",
            explain=_other_port,
            severity="warn",
            fresh=True,
        ),
        requires=("launch.static",),
        tier="full",
    ),
    Check(
        "launch.c10d",
        "torchrun with c10d rendezvous and an endpoint runs an all-reduce",
        Live(Plan(groups.init_env, C10D), "c10d rendezvous runs {ranks} ranks"),
        requires=("launch.standalone",),
        tier="full",
    ),
    Check(
        "launch.legacy",
        "torch.distributed.launch runs an all-reduce",
        Live(
            Plan(groups.init_env, replace(REAL_STATIC, module="torch.distributed.launch")),
            "torch.distributed.launch runs {ranks} ranks",
        ),
        requires=("launch.static",),
        tier="full",
    ),
    Check(
        "launch.two-agents",
        "Two torchrun agents on this machine form one job",
        Live(Plan(groups.init_env, TWO_AGENTS, ranks=2), "two agents form one job"),
        requires=("launch.static",),
        tier="full",
    ),
    _restart("static", _STATIC, "launch.static"),
    _restart("c10d", _C10D, "launch.c10d"),
    Check(
        "launch.etcd",
        "The launcher's etcd rendezvous runs an all-reduce, against a private etcd",
        Live(
            Plan(groups.init_env, Launch(driver=drivers.etcd_launch), extra_seconds=30),
            "etcd rendezvous runs {ranks} ranks",
            _needs_etcd,
            severity="warn",
            fresh=True,
        ),
        requires=("launch.standalone",),
        tier="full",
    ),
)
