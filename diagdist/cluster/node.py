"""The doctor across nodes. Every node runs `diagnose`; the one with the master address also runs the hub."""

import asyncio
import os
import socket
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from diagdist.checking import reproducers
from diagdist.checking.schedule import Progress
from diagdist.cluster import links, transport
from diagdist.cluster.hub import Hub, completed
from diagdist.cluster.steps import FIX_TEXTS, Steps
from diagdist.cluster.transport import Channel, Hello, Launched, Lost, Request
from diagdist.launch_config import LaunchConfig
from diagdist.model.report import Fix, Report, Reproducer, Result
from diagdist.probes import CHECKS
from diagdist.probes.check import Context, Live, Options
from diagdist.probes.host.resources import is_constrained
from diagdist.processes.runner import Runner
from diagdist.processes.supervisor import Supervisor
from diagdist.repro import generate

MAX_SECONDS = 1800  # after the join timeout, whatever the hub does
_STEPS = ("describe", "clock", "dial", "launch")


@dataclass(frozen=True)
class Verdict:
    report: Report
    is_writer: bool  # one node writes the merged report


async def diagnose(
    config: LaunchConfig, options: Options, join_timeout: float, progress: Progress
) -> Verdict:
    began, hubs = time.monotonic(), list[asyncio.Future[None]]()

    def host_hub(listener: socket.socket) -> None:
        # It outwaits this node's own first attempts to connect.
        hubs.append(
            asyncio.ensure_future(Hub(config, max(began + join_timeout, time.monotonic() + 1)).run(listener))
        )

    with Supervisor() as supervisor:
        context = Context(options, Runner(supervisor, options.python, is_constrained()), dict(os.environ))
        context.runner.tell = progress.waiting
        with Steps(config, context) as steps:
            try:
                results, finish = await _take_part(config, steps, began + join_timeout, host_hub, progress)
                if finish and finish.report and hubs:
                    await asyncio.wait(hubs, timeout=15 if steps.owns_master or config.rank == 0 else 0)
                local = await steps.local
            finally:
                steps.local.cancel()
                for hub in hubs:
                    hub.cancel()
                faults = [
                    each
                    for each in await asyncio.gather(*hubs, steps.local, return_exceptions=True)
                    if isinstance(each, Exception)
                ]
            if faults:
                raise faults[0]
            shared = finish.report if finish else None
            results += [_made_own(r, steps, local, shared) for r in shared.results] if shared else []
            results += [
                r for r in local.results if r.is_problem and all(r.id != other.id for other in results)
            ]
            hosts = [socket.gethostname(), config.host, *(shared.hosts if shared else ())]
            report = completed(
                _with_reproducer(results, steps, config, local),
                local.environment,
                hosts,
                time.monotonic() - began,
            )
    return Verdict(report, finish.is_writer if finish and shared else steps.owns_master and not config.rank)


async def _take_part(
    config: LaunchConfig,
    steps: Steps,
    deadline: float,
    host_hub: Callable[[socket.socket], None],
    progress: Progress,
) -> tuple[list[Result], Request | None]:
    me = socket.gethostname() if config.rank is None else f"node {config.rank} ({socket.gethostname()})"

    def seen_here(result: Result) -> Result:
        return replace(result, summary=f"from {me}, {result.summary}", host=socket.gethostname())

    progress.started(f"joining {config.endpoint}")
    addresses, named = await links.find_master(config, deadline)
    if not addresses:
        return [seen_here(named)], None
    steps.owns_master = any(map(links.is_own, addresses))
    if isinstance(channel := await links.reach(config, addresses, deadline, host_hub), Result):
        return [named, seen_here(channel)], None
    results = [named, Result(id="cluster.master-port", status="pass", summary=f"{config.endpoint} answers")]
    try:
        address = transport.plain_address(channel.connection.getsockname()[0])
        await channel.send(
            Hello(
                config.job,
                socket.gethostname(),
                address,
                config.rank,
                config.nnodes,
                config.backend,
                steps.owns_master,
            )
        )
        finish = await asyncio.wait_for(
            follow(channel, steps.take), deadline - time.monotonic() + MAX_SECONDS
        )
    except (Lost, OSError, asyncio.TimeoutError) as lost:
        summary = f"the doctor on the master was lost: {str(lost) or 'it never finished'}"
        return [*results, seen_here(_not_joined(summary, "node-lost"))], None
    finally:
        channel.close()
    if not finish.report:
        summary = f"the doctor at {config.endpoint} has another --rdzv-id"
        return [*results, seen_here(_not_joined(summary, "rendezvous-nodes-disjoint"))], None
    return results, finish


def _not_joined(summary: str, cause: str) -> Result:
    return Result(id="cluster.join", status="fail", summary=summary, cause=cause)


async def follow(channel: Channel, take: Callable[[Request], Awaitable[object]]) -> Request:
    """Take the hub's steps until it sends its last word. It may stop a step half way."""
    channel.start_heartbeat()
    listening = asyncio.ensure_future(channel.receive(Request))
    working: asyncio.Future[object] | None = None
    try:
        while (request := await listening).step in (*_STEPS, "stop"):
            listening = asyncio.ensure_future(channel.receive(Request))
            if request.step != "stop":
                working = asyncio.ensure_future(take(request))
                await asyncio.wait([working, listening], return_when=asyncio.FIRST_COMPLETED)
                working.cancel()
                await asyncio.wait([working])
                if not working.cancelled() or (await listening).step == "stop":
                    await channel.send(
                        Launched(was_stopped=True) if working.cancelled() else working.result()
                    )
        return request
    finally:
        tasks = [task for task in (listening, working) if task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _made_own(result: Result, steps: Steps, local: Report, shared: Report) -> Result:
    """A fix that can be applied, or a script, is never taken from another node. Only the words are."""
    if own := next((each for each in local.results if each.id == result.id and each.is_problem), None):
        return replace(result, fixes=own.fixes, reproducer=own.reproducer, host=socket.gethostname())
    fixes, script = [], None
    for fix in result.fixes:
        here = steps.own_fix(fix.id) if fix.id in FIX_TEXTS else Fix(fix.text, id=fix.id)
        where = f"On {result.host}: " if result.id in CHECKS else ""
        fixes.append(replace(here, text=where + fix.text, verified=fix.verified))
    if result.status == "fail" and result.id in CHECKS and isinstance(CHECKS[result.id].how, Live):
        script = Reproducer(reproducers.source(result, {r.id: r for r in shared.results}, shared.environment))
    return replace(result, fixes=tuple(fixes), reproducer=script)


def _with_reproducer(
    results: list[Result], steps: Steps, config: LaunchConfig, local: Report
) -> list[Result]:
    problems = [result for result in results if result.family == "cluster" and result.status == "fail"]
    if not problems:
        return results
    last, launch = problems[-1], steps.last_launch
    flags = [
        flag.replace(f"--node_rank={config.rank}", "--node_rank=RANK")
        for flag in steps.flags(launch.nodes if launch else config.fewest)
    ]
    world_size = launch.world_size if launch else config.fewest * (config.nproc or 1)
    script = generate.for_cluster(last, local.environment, flags, world_size)
    return [
        replace(result, reproducer=Reproducer(script)) if result is last else result for result in results
    ]
