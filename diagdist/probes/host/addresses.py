"""The address and port that the user's own job is set up to use."""

import contextlib
import errno
import os
from dataclasses import replace

import psutil

from diagdist.launch_config import split_endpoint
from diagdist.model.report import Fix, Result
from diagdist.probes.check import Check, Context, passed, skipped, verdict
from diagdist.probes.host.names import lookup_plan
from diagdist.probes.host.variables import is_scheduled, node_counts
from diagdist.probes.judging import broken
from diagdist.processes.plan import inside_launcher
from diagdist.processes.runner import Ports, bind_error
from diagdist.repro.scenarios import network


def _endpoint(context: Context) -> tuple[str, str]:
    return split_endpoint(context.variables.get("PET_RDZV_ENDPOINT", ""))


def _hosts(context: Context) -> dict[str, str]:
    hosts = {
        "--master-addr": context.options.master_addr,
        "PET_MASTER_ADDR": context.variables.get("PET_MASTER_ADDR"),
        "MASTER_ADDR": context.variables.get("MASTER_ADDR"),
        "PET_RDZV_ENDPOINT": _endpoint(context)[0],
    }
    return {source: host for source, host in hosts.items() if host}


def _at_fault(context: Context, sources: list[str]) -> dict[str, str]:
    return {source: context.variables[source] for source in sources if source in context.variables}


async def _master_address(context: Context) -> Result:
    if not (hosts := _hosts(context)):
        return skipped("none is set")
    outcome = await context.run(
        replace(lookup_plan(network.look_up), variables={"NAMES": "\t".join(hosts.values())})
    )
    if not outcome.ok:
        return broken(outcome)
    found = {source: outcome.value.get(host, {"error": "not a host name"}) for source, host in hosts.items()}
    if bad := [source for source in hosts if "error" in found[source]]:
        summary = "; ".join(f"{s} is {hosts[s]!r}, which does not resolve: {found[s]['error']}" for s in bad)
        return verdict("fail", summary, "master-unreachable", variables=_at_fault(context, bad))
    context.facts.master_is_elsewhere = not any(entry["own"] for entry in found.values())
    if remote := [
        source for source in hosts if _makes_torchrun_wait(context, source) and not found[source]["own"]
    ]:
        summary = f"{remote[0]} is {hosts[remote[0]]!r}, another machine, for which a plain torchrun waits"
        unset = Fix(f"Unset {', '.join(remote)}.", variables=dict.fromkeys(remote))
        return verdict("fail", summary, "bad-variable", variables=_at_fault(context, remote), fixes=(unset,))
    places = {
        s: "this machine" if found[s]["own"] else "another machine, which was not contacted" for s in hosts
    }
    return passed("; ".join(f"{source} resolves to {place}" for source, place in places.items()))


def _makes_torchrun_wait(context: Context, source: str) -> bool:
    """With several nodes, host.variables has said so already."""
    is_alone = not context.options.is_one_of_several and not is_scheduled(context.variables)
    return source.startswith("PET_") and is_alone and node_counts(context.variables)[1] == 1


def _ports(context: Context) -> dict[str, int]:
    """By where each is set. host.variables reports those that are not ports."""
    variables = context.variables
    ports = {
        "--master-port": str(context.options.master_port or ""),
        "PET_MASTER_PORT": variables.get("PET_MASTER_PORT", ""),
        "MASTER_PORT": variables.get("MASTER_PORT", ""),
    }
    if variables.get("PET_RDZV_BACKEND", "static") == "static":  # the others may join a running store
        ports["PET_RDZV_ENDPOINT"] = _endpoint(context)[1]
    return {s: int(port) for s, port in ports.items() if port.strip().isdecimal() and 0 < int(port) < 2**16}


async def _port(context: Context) -> Result:
    if inside_launcher(context.variables):
        return skipped("the configured port belongs to the launcher that started diagdist")
    ranks = (context.variables.get(name, "0") for name in ("RANK", "NODE_RANK", "PET_NODE_RANK"))
    if context.facts.master_is_elsewhere or any(rank.isdecimal() and int(rank) for rank in ranks):
        return skipped("the configured port is served by the first node")
    ports = _ports(context)
    if not ports and (default := context.facts.launcher.default_port):
        ports = {"torchrun's default": default}
    if not ports:
        return skipped("none is set; give one with --master-port")
    for source, port in ports.items():
        if error := bind_error(port):
            problem = (
                f"is held by {holder(port)}"
                if error.errno == errno.EADDRINUSE
                else "is not open to this user"
            )
            return verdict(
                "fail",
                f"port {port} ({source}) {problem}",
                "port-in-use",
                variables=_at_fault(context, [source]),
                fixes=_another_port([other for other in ports if ports[other] == port]),
            )
    return passed("; ".join(f"port {port} ({source}) is free" for source, port in ports.items()))


def _another_port(sources: list[str]) -> tuple[Fix, ...]:
    if {"--master-port", "PET_RDZV_ENDPOINT"} & set(sources):
        return ()
    port = str(Ports().take())
    names = [source if source.isupper() else "PET_MASTER_PORT" for source in sources]
    return (Fix(" ".join(f"{name}={port}" for name in names), variables=dict.fromkeys(names, port)),)


def holder(port: int) -> str:
    with contextlib.suppress(psutil.Error, OSError):
        on_port = [c for c in psutil.net_connections("tcp") if c.laddr and c.laddr.port == port and c.pid]
        for connection in sorted(on_port, key=lambda c: c.status != psutil.CONN_LISTEN):
            with contextlib.suppress(psutil.Error, OSError):
                # Not the whole command line, which may hold secrets.
                program, *arguments = psutil.Process(connection.pid).cmdline() or ["?"]
                words = [program.split()[0], *[word for word in arguments if word.endswith(".py")][:1]]
                return f"process {connection.pid} ({' '.join(map(os.path.basename, words))})"
            return f"process {connection.pid}"
    return "a process that this user cannot see"


CHECKS = (
    Check(
        "host.master-address",
        "The configured master address or rendezvous endpoint resolves",
        _master_address,
        requires=("host.loopback",),
    ),
    Check(
        "host.port",
        "The port that the job would listen on is free",
        _port,
        after=("host.master-address", "install.launcher"),
    ),
)
