"""Many nodes in one process: the real hub and the real exchange on loopback, with made-up answers."""

import asyncio
import time
from dataclasses import replace

from diagdist.cluster import transport
from diagdist.cluster.hub import Hub, completed
from diagdist.cluster.node import follow
from diagdist.cluster.transport import Description, Dialled, Hello, Launched, Link, Time
from diagdist.launch_config import LaunchConfig
from diagdist.model.report import Environment, Result

LAYOUT = LaunchConfig(2, 2, 0, 1, "static", "sim0", 0)
REACHED = [Result(id=f"cluster.master-{name}", status="pass", summary="fine") for name in ("name", "port")]


async def _node(
    port, layout, number, rank=None, dies=False, torch="2.13.0", offset=0, bandwidth=1e9, problems=()
):
    address = f"10.0.{number // 200}.{number % 200 + 1}"

    async def take(request):
        if dies:
            raise transport.Lost
        links = tuple(
            Link(target.number, target.addresses[0], "", 1e-4, bandwidth) for target in request.targets
        )
        answers = {
            "describe": Description(Environment("Linux", "3.11.7", torch), problems, advertised=address),
            "dial": Dialled(links),
        }
        return {**answers, "clock": Time(time.time() + offset), "launch": Launched(seconds=0.1)}[request.step]

    channel = transport.Channel(await transport.connect("127.0.0.1", port, 600))
    try:
        await channel.line(100)
        await channel.send(
            Hello(
                "",
                f"sim{number}",
                address,
                number if rank is None else rank,
                layout.nnodes,
                "static",
                not number,
            )
        )
        return await follow(channel, take)
    finally:
        channel.close()


async def simulate(count, odd=None, before=None, layout=None, deadline=None):
    """The report that node 0 ends with. `odd` changes node 2."""
    layout, listener = layout or replace(LAYOUT, fewest=count, most=count), transport.listen(0)
    port = listener.getsockname()[1]
    hub = asyncio.ensure_future(Hub(layout, deadline or time.monotonic() + 600).run(listener))
    if before:
        await before(port)
    nodes = (_node(port, layout, number, **(odd or {} if number == 2 else {})) for number in range(count))
    shared = (await asyncio.gather(*nodes, return_exceptions=True))[0].report
    await hub
    return completed([*REACHED, *shared.results], Environment("Linux", "3.11.7", "2.13.0"), shared.hosts, 0)
