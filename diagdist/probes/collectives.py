"""Collectives and DDP on gloo."""

from diagdist.probes.check import Check, Context, Live, passed, skipped
from diagdist.probes.host.names import LOOKUPS
from diagdist.processes.outcome import Outcome
from diagdist.processes.plan import Plan
from diagdist.report.model import Result
from diagdist.repro.scenarios import groups

_COMMON = "broadcast, all_reduce, all_gather, scatter, gather, reduce and barrier"


def _support(context: Context, outcome: Outcome) -> Result:
    table = {name: "yes" if works else "no" for name, works in outcome.value.items()}
    works = sum(outcome.value.values())
    return passed(f"gloo supports {works} of {len(table)} optional collectives", details=table)


async def _needs_peers(context: Context, plan: Plan) -> Plan | Result:
    return plan if context.options.ranks > 1 else skipped("needs at least two ranks")


CHECKS = (
    Check(
        "collectives.gloo",
        "Gloo finds a network device and forms a group of one",
        Live(Plan(groups.gloo_alone, ranks=1), "gloo has a working device"),
        requires=("install.distributed", "host.loopback"),
        after=LOOKUPS,
    ),
    Check(
        "collectives.common",
        f"{_COMMON} give the right values",
        Live(Plan(groups.common_collectives), _COMMON + " are right on {ranks} ranks", shares="files"),
        requires=("rendezvous.file",),
    ),
    Check(
        "collectives.ddp",
        "One DistributedDataParallel step averages the gradients",
        Live(
            Plan(groups.ddp_step, also_imports="torch._dynamo"),
            "DDP's gradients are right on {ranks} ranks",
            shares="files",
        ),
        requires=("rendezvous.file",),
    ),
    Check(
        "collectives.support",
        "Which other collectives this gloo supports, each with checked values",
        Live(Plan(groups.optional_collectives), _support, _needs_peers, severity="warn", shares="files"),
        requires=("collectives.common",),
    ),
)
