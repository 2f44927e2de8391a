"""Loopback, this machine's own names, and its interfaces."""

import socket
from dataclasses import replace

import psutil

from diagdist.model.report import Fix, Result
from diagdist.probes.check import Check, Context, Live, passed, verdict
from diagdist.processes.outcome import Outcome
from diagdist.processes.plan import Plan, Scenario
from diagdist.repro.scenarios import network

SLOW_LOOKUP_SECONDS = 4  # a resolver gives up on a server after 5
LOOKUPS = ("host.hostname", "host.reverse-dns")


def lookup_plan(scenario: Scenario) -> Plan:
    """With time for a resolver to give up on three dead servers, twice."""
    return Plan(scenario, ranks=1, imports_torch=False, extra_seconds=60)


def _no_loopback(context: Context, outcome: Outcome, result: Result) -> Result:
    summary = f"cannot connect to 127.0.0.1: {result.summary}"
    return replace(result, summary=summary, cause=result.cause or "loopback-down", rank=None)


def _timed(context: Context, seconds: float, what: str, summary: str) -> Result:
    if seconds < SLOW_LOOKUP_SECONDS:
        return passed(summary)
    context.facts.lookup_seconds = max(seconds, context.facts.lookup_seconds)
    return verdict("warn", f"looking up {what} takes {seconds:.0f} s", "reverse-dns-slow")


def _own_names(context: Context, outcome: Outcome) -> Result:
    summary = ", ".join(f"{name} is {address}" for name, address in outcome.value["names"].items())
    return _timed(context, outcome.value["seconds"], "this machine's name", summary)


def _no_own_name(context: Context, outcome: Outcome, result: Result) -> Result:
    """Tell a look-up that stalls from one that fails at once: only the first holds up every job."""
    if outcome.seconds < SLOW_LOOKUP_SECONDS or not _was_looking_up(outcome, result):
        return result
    context.facts.lookups_stall = True
    # After a short stall, gloo goes on with the loopback address. A long one is not worth waiting out.
    if outcome.seconds < 2 * context.options.timeout:
        context.facts.lookup_seconds = max(outcome.seconds, context.facts.lookup_seconds)
    if result.hung_after is None:
        summary = f"after a stall of {outcome.seconds:.0f} s, {result.summary}"
    else:
        summary = f"looking up this machine's name gave no answer in {outcome.seconds:.0f} s"
    error = "".join(record.error for record in outcome.records)
    is_multicast = ".local'" in error if error else socket.gethostname().endswith(".local")
    cause = "ci-macos-hostname" if is_multicast else "own-hostname-unresolvable"
    return replace(result, summary=summary, cause=cause, rank=None, fixes=_gloo_on_loopback())


def _was_looking_up(outcome: Outcome, result: Result) -> bool:
    if result.hung_after is not None:
        return any(record.step is not None for record in outcome.ranks)
    return result.cause == "own-hostname-unresolvable"


def _gloo_on_loopback() -> tuple[Fix, ...]:
    return tuple(
        Fix(f"GLOO_SOCKET_IFNAME={name} (for jobs on one machine)", variables={"GLOO_SOCKET_IFNAME": name})
        for name in usable_interfaces()
        if name in ("lo", "lo0")
    )


def _reverse(context: Context, outcome: Outcome) -> Result:
    return _timed(context, outcome.value, "the name of 127.0.0.1", "reverse look-ups answer promptly")


def usable_interfaces() -> list[str]:
    """Those with an IP address, loopback last."""
    addressed = {
        name: addresses
        for name, entries in psutil.net_if_addrs().items()
        if (
            addresses := [
                entry.address for entry in entries if entry.family in (socket.AF_INET, socket.AF_INET6)
            ]
        )
    }
    return sorted(addressed, key=lambda name: "127.0.0.1" in addressed[name])


async def _interfaces(context: Context) -> Result:
    usable, setting = usable_interfaces(), context.variables.get("GLOO_SOCKET_IFNAME", "")
    listing = "interfaces with an address: " + (", ".join(usable) or "none")
    # torch ignores a value of one character, and a comma at the end.
    wanted = setting.removesuffix(",").split(",") if len(setting) > 1 else []
    if missing := [name for name in wanted if name not in usable]:
        return verdict(
            "fail",
            f"GLOO_SOCKET_IFNAME names {', '.join(map(repr, missing))}; {listing}",
            "gloo-ifname-invalid",
            variables={"GLOO_SOCKET_IFNAME": setting},
            fixes=tuple(
                Fix(f"GLOO_SOCKET_IFNAME={n}", variables={"GLOO_SOCKET_IFNAME": n}) for n in usable[:1]
            ),
        )
    return passed(listing)


CHECKS = (
    Check(
        "host.loopback",
        "A TCP connection to 127.0.0.1 carries data",
        Live(
            Plan(network.loopback, ranks=1, imports_torch=False),
            "127.0.0.1 carries data",
            explain=_no_loopback,
        ),
        requires=("install.python", "host.connections"),
    ),
    Check(
        "host.hostname",
        "localhost and the name that c10d rendezvous hands out lead to this machine",
        Live(
            lookup_plan(network.own_names), _own_names, explain=_no_own_name, slow_after=SLOW_LOOKUP_SECONDS
        ),
        requires=("host.loopback",),
    ),
    Check(
        "host.reverse-dns",
        "Reverse look-ups of the loopback address are quick",
        Live(lookup_plan(network.reverse_lookup), _reverse, severity="warn", slow_after=SLOW_LOOKUP_SECONDS),
        requires=("host.loopback",),
    ),
    Check(
        "host.interfaces",
        "The interfaces in GLOO_SOCKET_IFNAME exist and have an address",
        _interfaces,
        requires=("host.loopback",),
    ),
)
