"""The node that has the master address collects the others, leads them through the layers and merges the report."""

import asyncio
import contextlib
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from diagdist import causes
from diagdist.blame.results import build_report
from diagdist.cluster import judge_network, judge_nodes, transport
from diagdist.cluster.transport import (
    Channel,
    Description,
    Dialled,
    Hello,
    Launched,
    Lost,
    Node,
    Request,
    Target,
    Time,
)
from diagdist.launch_config import MAX_NODES, LaunchConfig
from diagdist.model.report import SCHEMA, UNKNOWN, Environment, Report, Result

T = TypeVar("T")

HELLO_SECONDS, STEP_SECONDS = 10, 600
LAST_CALL_SECONDS = 8  # once there are enough nodes, but there may be more
PEER_GRACE_SECONDS = 2
LAYERS = tuple(
    f"cluster.{name}"
    for name in (
        "master-name",
        "master-port",
        "join",
        "nodes",
        "ranks-per-node",
        "alike",
        "clocks",
        "addresses",
        "links",
        "speed",
        "launcher",
        "collectives",
        "nccl",
    )
)


class NodeLost(Exception):
    pass


class Hub:
    def __init__(self, config: LaunchConfig, deadline: float) -> None:
        self._config, self._deadline = config, deadline
        self._nodes: list[Node] = []
        self._channels: list[Channel] = []
        self._strangers: list[str] = []
        self._last_arrival, self._own_address = time.monotonic(), ""

    async def run(self, listener: socket.socket) -> None:
        try:
            await self._collect(listener)
            results: list[Result] = []
            try:
                await self._diagnose(results)
            except NodeLost as lost:
                results = [r for r in results if r.id != "cluster.join"] + [
                    Result(id="cluster.join", status="fail", summary=str(lost), cause="node-lost")
                ]
            await self._finish(results)
        finally:
            for channel in self._channels:
                channel.close()

    async def _collect(self, listener: socket.socket) -> None:
        serving = asyncio.ensure_future(transport.serve(listener, self._admit))
        try:
            while time.monotonic() < self._deadline and not self._has_enough():
                await asyncio.sleep(0.02)
        finally:
            serving.cancel()  # and so the port is free for torch
            await asyncio.wait([serving])
        joined = sorted(
            zip(self._nodes, self._channels, strict=True),
            key=lambda pair: (pair[0].hello.rank or 0, not pair[0].hello.owns_master),
        )
        self._nodes, self._channels = [node for node, _ in joined], [channel for _, channel in joined]
        for node in self._nodes:
            node.address = (
                self._own_address
                if transport.is_loopback(node.address) and self._own_address
                else node.address
            )

    def _has_enough(self) -> bool:
        for number in reversed(range(len(self._nodes))):
            if self._channels[number].has_closed():  # its doctor may have been started again
                self._channels.pop(number).close()
                del self._nodes[number]
        count, agree = len(self._nodes), all(node.hello.nnodes == self._config.nnodes for node in self._nodes)
        if agree and count >= self._config.most:
            return True
        return (
            count >= self._config.fewest or not agree
        ) and time.monotonic() - self._last_arrival > LAST_CALL_SECONDS

    async def _admit(self, connection: socket.socket) -> None:
        channel, is_kept = Channel(connection), False
        try:
            await channel.send_bytes(transport.BANNER)
            hello = await asyncio.wait_for(channel.receive(Hello, transport.MAX_HELLO_BYTES), HELLO_SECONDS)
            if hello.job != self._config.job:
                self._strangers = [*self._strangers[:5], hello.host]
                await channel.send(Request("other-job"))
            elif is_kept := len(self._nodes) <= MAX_NODES:
                if not transport.is_loopback(here := connection.getsockname()[0]):
                    self._own_address = transport.plain_address(here)
                self._nodes.append(Node(hello, hello.address))
                self._channels.append(channel)
                self._last_arrival = time.monotonic()
                channel.start_heartbeat()
        except (Lost, OSError, asyncio.TimeoutError):
            pass  # a port scan, a health check or some other stray
        finally:
            if not is_kept:
                channel.close()

    async def _diagnose(self, results: list[Result]) -> None:
        """Each layer runs only if those under it hold."""
        nodes = self._nodes
        results.append(judge_nodes.joined(self._config, nodes, self._strangers))
        if results[-1].status == "fail":
            return
        described = await self._ask_all(
            Description, lambda number: Request("describe", address=nodes[number].address)
        )
        for node, description in zip(nodes, described, strict=True):
            node.description = description
        await asyncio.gather(*map(self._read_clock, range(len(nodes))))
        results += judge_nodes.compared(nodes)
        if any(result.status in ("fail", "error") for result in results):
            return
        for node, dialled in zip(nodes, await self._ask_all(Dialled, self._dial_request), strict=True):
            node.dialled = dialled
        network = judge_network.Network(self._config, nodes)
        if not network.is_worth_launching:
            results += network.results(None, None)
            return
        launch = Request("launch", nodes=len(nodes), world_size=sum(node.description.nproc for node in nodes))
        launched = await self._launch(replace(launch, is_hurried=network.has_no_host))
        has_failed = any(each.failure for each in launched)
        retried = (
            await self._launch(replace(launch, fixes=network.fixes)) if network.fixes and has_failed else None
        )
        results += network.results(launched, retried)
        if not has_failed:
            reason = judge_network.why_no_nccl(nodes)
            results.append(
                Result(id="cluster.nccl", status="skip", summary=reason)
                if reason
                else judge_network.nccl(nodes, await self._launch(replace(launch, backend="nccl")))
            )

    def _dial_request(self, number: int) -> Request:
        """Round a ring in both directions, so that the work grows with the number of nodes."""
        targets = []
        for other in sorted({(number + step) % len(self._nodes) for step in (1, -1)} - {number}):
            node = self._nodes[other]
            addresses = dict.fromkeys(
                [node.address, *(a for a in [node.description.advertised] if not transport.is_loopback(a))]
            )
            targets.append(Target(other, node.description.port, tuple(addresses), node.description.name))
        return Request("dial", targets=tuple(targets))

    async def _read_clock(self, number: int) -> None:
        asked = time.time()
        theirs = (await self._ask(number, Time, Request("clock"))).now
        # Only what the round trip cannot account for.
        self._nodes[number].clock_offset = min(theirs - asked, 0) + max(theirs - time.time(), 0)

    async def _launch(self, request: Request) -> list[Launched]:
        asks = [
            asyncio.ensure_future(self._ask(number, Launched, request)) for number in range(len(self._nodes))
        ]
        try:
            for ask in asyncio.as_completed(asks):
                if (await ask).failure:  # the others would only wait for it
                    await asyncio.wait(asks, timeout=PEER_GRACE_SECONDS)
                    for channel in (
                        channel for channel, each in zip(self._channels, asks, strict=True) if not each.done()
                    ):
                        with contextlib.suppress(Lost):
                            await channel.send(Request("stop"))
                    break
            return await asyncio.gather(*asks)
        finally:
            await _cancel(asks)

    async def _ask_all(self, kind: type[T], request: Callable[[int], Request]) -> Sequence[T]:
        asks = [asyncio.ensure_future(self._ask(n, kind, request(n))) for n in range(len(self._nodes))]
        try:
            return await asyncio.gather(*asks)
        finally:
            await _cancel(asks)

    async def _ask(self, number: int, kind: type[T], request: Request) -> T:
        try:
            await self._channels[number].send(request)
            return await asyncio.wait_for(self._channels[number].receive(kind), STEP_SECONDS)
        except (Lost, asyncio.TimeoutError) as lost:
            raise NodeLost(
                f"{self._nodes[number].name} was lost in the step `{request.step}`: {str(lost) or 'it took too long'}"
            ) from None

    async def _finish(self, results: list[Result]) -> None:
        report = merged(results, self._nodes)
        first, rest = (
            transport.encode(Request("finish", report=report, is_writer=is_writer))
            for is_writer in (True, False)
        )

        async def tell(number: int, channel: Channel) -> None:
            with contextlib.suppress(Lost, asyncio.TimeoutError):
                await channel.send_bytes(rest if number else first)
                # Closing with its heartbeats unread would reset the connection, and could lose the report.
                await asyncio.wait_for(channel.line(transport.MAX_BYTES), HELLO_SECONDS)

        await asyncio.gather(*(tell(number, channel) for number, channel in enumerate(self._channels)))


async def _cancel(asks: Sequence[asyncio.Future[T]]) -> None:
    for ask in asks:
        ask.cancel()
    await asyncio.gather(*asks, return_exceptions=True)


def merged(results: Sequence[Result], nodes: Sequence[Node]) -> Report:
    """What the hub sends to every node. Its size does not grow with theirs, but for the list of hosts."""
    hosts = tuple(dict.fromkeys(node.hello.host[:255] for node in nodes))
    # For the reproducer of a problem that one node has by itself.
    broken = (
        n.description.environment for n in nodes if any(r.status != "warn" for r in n.description.problems)
    )
    found = next(broken, Environment(UNKNOWN, UNKNOWN, None))
    return Report(
        schema=SCHEMA,
        environment=Environment(found.os, found.python, found.torch),
        results=tuple(results),
        hosts=hosts,
    )


def completed(
    results: Sequence[Result], environment: Environment, hosts: Sequence[str], seconds: float
) -> Report:
    """The report, with every layer that did not run, and the catalogue's advice."""
    by_id = {result.id: _advised(result) for result in results}
    failed = next((result for result in by_id.values() if result.status in ("fail", "error")), None)
    blocker = (failed.due_to or failed.id) if failed else None
    for layer in LAYERS:
        by_id.setdefault(
            layer, Result(id=layer, status="skip", summary=f"blocked by {blocker}", due_to=blocker)
        )
    ordered = [by_id.pop(layer) for layer in LAYERS] + list(by_id.values())
    return build_report("doctor", ordered, environment, seconds, hosts)


def _advised(result: Result) -> Result:
    if result.fixes or result.family != "cluster" or result.cause not in causes.catalogue():
        return result
    return replace(result, fixes=causes.catalogue()[result.cause].fixes(result.id))
