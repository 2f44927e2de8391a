"""The three init methods, without a launcher."""

from diagdist.probes.check import Check, Live
from diagdist.processes.plan import Plan
from diagdist.repro.scenarios import groups

CHECKS = tuple(
    Check(
        f"rendezvous.{method}",
        f"Ranks form a group through {method}:// and all-reduce",
        Live(Plan(scenario), f"{{ranks}} ranks meet through {method}://", shares=shares),
        requires=("collectives.gloo",),
    )
    for method, scenario, shares in (
        ("file", groups.init_file, "files"),
        ("env", groups.init_env, "tcp"),
        ("tcp", groups.init_tcp, "tcp"),
    )
)
