"""The steps that one node takes when the hub asks. It builds every command from its own flags."""

import asyncio
import contextlib
import ipaddress
import socket
import time
from dataclasses import replace

import psutil

from diagdist import doctor
from diagdist.checking.schedule import NoProgress
from diagdist.cluster import links, transport
from diagdist.cluster.transport import Description, Dialled, Launched, Request, Time
from diagdist.doctor import diagnose
from diagdist.launch_config import LaunchConfig
from diagdist.model.report import Fix, Report, Result
from diagdist.probes.check import Context
from diagdist.probes.gpu.compute import SLOW_STAGES
from diagdist.probes.judging import broken
from diagdist.processes.plan import Launch, Plan, torchrun
from diagdist.repro.scenarios import cluster

# What must work on each node by itself.
LOCAL_CHECKS = (
    "install.torch,install.launcher,collectives.gloo,gpu,"
    "host.limits,host.connections,host.shared-memory,host.variables,host.interfaces"
)
KEPT_CHARACTERS, KEPT_FRAMES, KEPT_STATES = 3000, 12, 4
FIX_TEXTS = {
    "interface": "Set GLOO_SOCKET_IFNAME on each node to its interface towards the others",
    "is_host": "Pass --rdzv-conf is_host=1 on the node that has the endpoint's address",
    "local_addr": "Pass --local-addr on each node, with its own address",
}


class Steps(contextlib.ExitStack):
    def __init__(self, config: LaunchConfig, context: Context) -> None:
        super().__init__()
        self._config, self._context = config, context
        checks = doctor.select([LOCAL_CHECKS], ["gpu.all-reduce"], full=False)
        # These take a few seconds, so they run while the other nodes are still coming.
        self.local = asyncio.ensure_future(
            diagnose(
                replace(context.options, run_reproducers=False, is_one_of_several=True), *checks, NoProgress()
            )
        )
        self.owns_master = False
        self.last_launch: Request | None = None
        self._address, self._interface, self._nproc = "", "", config.nproc or 1

    async def take(self, request: Request) -> object:
        if request.step == "describe":
            return await self._describe(request.address)
        if request.step == "dial":
            return await self._dial(request)
        return await self._launch(request) if request.step == "launch" else Time(time.time())

    async def _describe(self, address: str) -> Description:
        report: Report = await self.local
        found = Description(
            report.environment, tuple(shortened(r) for r in report.results if r.is_problem)[:20]
        )
        if report.exit_code():
            return found
        outcome = await self._context.run(
            Plan(
                cluster.node_facts, ranks=1, extra_seconds=60, variables={"ENDPOINT_HOST": self._config.host}
            )
        )
        if not outcome.ok:
            return replace(
                found, problems=(*found.problems, shortened(replace(broken(outcome), id="cluster.nodes")))
            )
        listener, facts, interfaces = transport.listen(0), outcome.value, _interfaces()
        port = listener.getsockname()[1]
        self.callback(asyncio.ensure_future(transport.serve(listener, links.answer)).cancel)
        self._interface = next((name for name, own in interfaces.items() if address in own), "")
        self._address = address if self._interface else ""
        self._nproc = self._config.nproc or facts["gpus"] or 1
        return replace(
            found,
            nproc=self._nproc,
            gpus=facts["gpus"],
            has_nccl=facts["has_nccl"],
            advertised=await self._advertised(interfaces),
            interface=self._interface,
            mtu=getattr(psutil.net_if_stats().get(self._interface), "mtu", 0),
            port=port,
            name=self._config.local_addr or facts["name"],
            hosts_rendezvous=self._config.says_is_host
            or (facts["is_endpoint"] and "is_host" not in self._config.conf),
        )

    async def _advertised(self, interfaces: dict[str, list[str]]) -> str:
        """By gloo's rule: the named interface, or else what the host's name resolves to, or else loopback."""
        if named := interfaces.get(self._context.variables.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]):
            return named[0]
        found = await transport.resolve(socket.gethostname(), 20)
        return next(filter(links.is_own, [] if isinstance(found, str) else found), "127.0.0.1")

    async def _dial(self, request: Request) -> Dialled:
        targets = [target for target in request.targets[:2] if 0 < target.port < 2**16]
        dials = [
            links.dial(t.number, address, t.port)
            for t in targets
            for address in t.addresses[:2]
            if _is_address(address)
        ]
        named = [
            t
            for t in targets
            if self._config.backend == "c10d" and not all(map(transport.is_loopback, t.addresses))
        ]
        answers = asyncio.gather(*(transport.resolve(target.name, 10) for target in named))
        found = await asyncio.gather(*dials)
        bad = [
            t.name
            for t, answer in zip(named, await answers, strict=True)
            if isinstance(answer, str)
            or (all(map(transport.is_loopback, answer)) and not links.is_own(t.addresses[0]))
        ]
        return Dialled(tuple(found), tuple(bad))

    async def _launch(self, request: Request) -> Launched:
        if not request.fixes and request.backend == "gloo":
            self.last_launch = request
        variables = {
            "NODES_BACKEND": "nccl" if request.backend == "nccl" else "gloo",
            "NODES_WORLD_SIZE": str(request.world_size),
        }
        fixes = [self.own_fix(name) for name in request.fixes if name in FIX_TEXTS]
        variables |= {name: value for fix in fixes for name, value in fix.variables.items() if value}
        flags = [*self.flags(request.nodes), *(flag for fix in fixes for flag in fix.flags)]
        launch = Launch((torchrun(*(flag.replace("{", "{{").replace("}", "}}") for flag in flags)),))
        extra = min(request.nodes, 1000) / 10
        plan = Plan(
            cluster.all_reduce_across_nodes,
            launch,
            self._nproc,
            extra_seconds=extra,
            variables=variables,
            slow_stages=SLOW_STAGES,
        )
        deadlines = self._context.deadlines(plan, 0.4 if request.is_hurried else 1)
        outcome = await self._context.runner.run([plan], self._nproc, self._context.variables, deadlines)
        return Launched(seconds=outcome.value) if outcome.ok else Launched(shortened(broken(outcome)))

    def flags(self, nodes: int) -> list[str]:
        config = self._config
        if config.backend == "static":
            where = [
                f"--node_rank={config.rank}",
                f"--master_addr={config.host}",
                f"--master_port={config.port}",
            ]
        else:
            where = ["--rdzv_backend=c10d", f"--rdzv_endpoint={config.endpoint}", "--rdzv_id=diagdist"]
        optional = {"rdzv_conf": config.conf, "local_addr": config.local_addr}
        return [
            f"--nnodes={nodes}",
            f"--nproc_per_node={self._nproc}",
            *where,
            *(f"--{n}={v}" for n, v in optional.items() if v),
        ]

    def own_fix(self, name: str) -> Fix:
        """What a fix comes to on this node."""
        fix = Fix(FIX_TEXTS[name], id=name)
        if name == "interface" and self._interface:
            return replace(fix, variables={"GLOO_SOCKET_IFNAME": self._interface})
        if name == "is_host" and self.owns_master:
            settings = ",".join(filter(None, [self._config.conf, "is_host=1"]))
            return replace(fix, flags=(f"--rdzv_conf={settings}",))
        if name == "local_addr" and self._address:
            return replace(fix, flags=(f"--local_addr={self._address}",))
        return fix


def shortened(result: Result) -> Result:
    """The result in a size that the hub can take from thousands of nodes."""

    def tail(text: str) -> str:
        return text if len(text) <= KEPT_CHARACTERS else text[-KEPT_CHARACTERS:].partition("\n")[2]

    culprit_first = sorted(result.evidence, key=lambda state: state.rank is None or state.rank != result.rank)
    evidence = tuple(
        replace(
            state,
            stack=tail(state.stack),
            error=state.error[:KEPT_CHARACTERS],
            frames=state.frames[:KEPT_FRAMES],
        )
        for state in culprit_first[:KEPT_STATES]
    )
    return replace(result, log=tail(result.log), evidence=evidence, reproducer=None)


def _interfaces() -> dict[str, list[str]]:
    families = (socket.AF_INET, socket.AF_INET6)
    return {
        name: [e.address for family in families for e in entries if e.family == family]
        for name, entries in psutil.net_if_addrs().items()
    }


def _is_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True
