"""The stores, the three init methods, and collectives and DDP on gloo, all without a launcher."""

import re
import tempfile

from diagdist.model.report import Result
from diagdist.probes.check import Check, Context, Live, passed, skipped
from diagdist.probes.host.names import LOOKUPS
from diagdist.processes.outcome import Outcome
from diagdist.processes.plan import Plan
from diagdist.repro.scenarios import groups, stores

_TCP = ("install.distributed", "host.loopback")


async def _needs_plain_path(context: Context, plan: Plan) -> Plan | Result:
    if plan.scenario is groups.init_file and re.search(r"[#?%\t\r\n]", tempfile.gettempdir()):
        return skipped("the temporary folder's path cannot stand in a file:// URL")
    return plan


RENDEZVOUS_CHECKS = tuple(
    Check(
        f"rendezvous.{method}",
        f"Ranks form a group through {method}:// and all-reduce",
        Live(Plan(scenario), f"{{ranks}} ranks meet through {method}://", _needs_plain_path, shares=shares),
        requires=("collectives.gloo",),
    )
    for method, scenario, shares in (
        ("file", groups.init_file, "files"),
        ("env", groups.init_env, "tcp"),
        ("tcp", groups.init_tcp, "tcp"),
    )
)
_COMMON = "broadcast, all_reduce, all_gather, scatter, gather, reduce and barrier"


def _default_server(context: Context, outcome: Outcome) -> Result:
    server = {True: "; libuv is the default", False: "; libuv is not the default", None: ""}[
        outcome.value["libuv"]
    ]
    return passed(f"{outcome.world_size} ranks exchange keys through a TCPStore{server}")


def _libuv_server(context: Context, outcome: Outcome) -> Result:
    if outcome.value["libuv"] is False:
        return skipped("a start-up hook turns libuv off")
    return passed("the libuv server works")


STORE_CHECKS = (
    Check(
        "store.file",
        "Ranks exchange keys through a FileStore",
        Live(Plan(stores.file_store), "{ranks} ranks exchange keys through a FileStore", shares="files"),
        requires=("install.distributed",),
    ),
    Check(
        "store.tcp",
        "Ranks exchange keys through the default TCPStore",
        Live(Plan(stores.tcp_store), _default_server, shares="tcp"),
        requires=_TCP,
        after=LOOKUPS,
    ),
    Check(
        "store.tcp-libuv",
        "The same with use_libuv=True",
        Live(Plan(stores.tcp_store_with_libuv), _libuv_server, severity="warn", shares="tcp"),
        requires=_TCP,
        after=LOOKUPS,
    ),
    Check(
        "store.tcp-no-libuv",
        "The same with use_libuv=False",
        Live(
            Plan(stores.tcp_store_without_libuv),
            "the server without libuv works",
            severity="warn",
            shares="tcp",
        ),
        requires=_TCP,
        after=LOOKUPS,
    ),
)


def _support(context: Context, outcome: Outcome) -> Result:
    table = {name: "yes" if works else "no" for name, works in outcome.value.items()}
    works = sum(outcome.value.values())
    return passed(f"gloo supports {works} of {len(table)} optional collectives", details=table)


async def _needs_peers(context: Context, plan: Plan) -> Plan | Result:
    return plan if context.options.ranks > 1 else skipped("needs at least two ranks")


COLLECTIVE_CHECKS = (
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
