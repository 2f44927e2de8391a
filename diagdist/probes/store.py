"""TCPStore and FileStore."""

from diagdist.probes.check import Check, Context, Live, passed, skipped
from diagdist.probes.host.names import LOOKUPS
from diagdist.processes.outcome import Outcome
from diagdist.processes.plan import Plan
from diagdist.report.model import Result
from diagdist.repro.scenarios import stores

_TCP = ("install.distributed", "host.loopback")


def _default_server(context: Context, outcome: Outcome) -> Result:
    server = {True: "; libuv is the default", False: "; libuv is not the default", None: ""}[
        outcome.value["libuv"]
    ]
    return passed(f"{outcome.world_size} ranks exchange keys through a TCPStore{server}")


def _libuv_server(context: Context, outcome: Outcome) -> Result:
    if outcome.value["libuv"] is False:
        return skipped("a start-up hook turns libuv off")
    return passed("the libuv server works")


CHECKS = (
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
