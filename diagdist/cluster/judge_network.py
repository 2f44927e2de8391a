"""Judge the links and the real launch together: a suspect address counts as a failure only if the job fails."""

import statistics
from collections.abc import Sequence
from dataclasses import replace

from diagdist.blame.decide import decide
from diagdist.blame.evidence import Evidence
from diagdist.blame.failures import is_victim
from diagdist.blame.results import with_culprits
from diagdist.cluster import transport
from diagdist.cluster.judge_nodes import describe_differences, names
from diagdist.cluster.links import LARGE_STALL
from diagdist.cluster.steps import FIX_TEXTS
from diagdist.cluster.transport import Launched, Link, Node
from diagdist.launch_config import LaunchConfig
from diagdist.model.report import Fix, RankState, Result, Status
from diagdist.report.wording import abbreviate

SLOW_SHARE, FAST_ENOUGH = 1 / 8, 100e6  # of the usual bandwidth; bytes a second
NODES_IN_EVIDENCE = 3
Launches = Sequence[Launched] | None


class Network:
    def __init__(self, config: LaunchConfig, nodes: Sequence[Node]) -> None:
        self._config, self._nodes = config, nodes
        links = [(node, link) for node in nodes for link in node.dialled.links if 0 <= link.to < len(nodes)]
        self._links = [(node, link) for node, link in links if link.address == nodes[link.to].address]
        self._broken = [(node, link) for node, link in self._links if link.problem]
        is_one_machine = len({node.address for node in nodes}) == 1
        unreached = {link.to for _, link in links if link.problem and link.address != nodes[link.to].address}
        unreached -= {link.to for _, link in self._broken}
        self._loopback = (
            [] if is_one_machine else [n for n in nodes if transport.is_loopback(n.description.advertised)]
        )
        self._misleading = self._loopback + [nodes[number] for number in sorted(unreached)]
        self._bad_names = list(dict.fromkeys(name for node in nodes for name in node.dialled.bad_names))
        self.has_no_host = config.backend == "c10d" and not any(
            node.description.hosts_rendezvous for node in nodes
        )
        wanted = {"is_host": self.has_no_host, "local_addr": self._bad_names, "interface": self._misleading}
        self.fixes = tuple(name for name, is_wanted in wanted.items() if is_wanted)

    @property
    def is_worth_launching(self) -> bool:
        """Gloo dials each pair one way only, so a job may survive a link that is closed in one direction."""
        pairs = {(id(node), id(self._nodes[link.to])) for node, link in self._broken}
        return not any(link.problem == LARGE_STALL for _, link in self._broken) and not any(
            pair[::-1] in pairs for pair in pairs
        )

    def results(self, launched: Launches, retried: Launches) -> list[Result]:
        """`retried` is the second launch, which had this network's fixes applied."""
        failure = first_failure(self._nodes, launched, "cluster.launcher") if launched else None
        status: Status = "warn" if launched and not failure else "fail"
        verified = None if retried is None else not any(each.failure or each.was_stopped for each in retried)
        fixes = tuple(Fix(self._fix_text(name), verified, id=name) for name in self.fixes)
        is_other_fault = self.has_no_host or verified is False or not launched
        results = [self._addresses("warn" if is_other_fault else status, fixes), self._link_result(status)]
        if not self._broken:
            results.append(self._speed())
        if failure:
            root = next((result for result in results if result.status == "fail"), None)
            return results + self._failed_launch(replace(failure, fixes=fixes), root, bool(verified))
        if launched:
            ranks = sum(node.description.nproc for node in self._nodes)
            formed = f"torchrun with {self._config.backend} rendezvous forms a group of {ranks}"
            results.append(Result(id="cluster.launcher", status="pass", summary=formed))
            results.append(
                Result(id="cluster.collectives", status="pass", summary=_reduced("gloo", launched))
            )
        return results

    def _failed_launch(self, failure: Result, root: Result | None, did_fixes_help: bool) -> list[Result]:
        """`root` is a fault in the addresses or links, which would explain the failure."""
        if root:
            cause = root.cause
        elif self.has_no_host:
            cause = "c10d-host-not-detected"
        elif self._bad_names and did_fixes_help:
            cause = "own-hostname-unresolvable"
        else:
            cause = failure.cause
        failure = replace(
            failure, cause=cause, due_to=root.id if root else None, summary=self._explained(failure, cause)
        )
        if not any(state.collective and state.collective.name == "all_reduce" for state in failure.evidence):
            return [failure]
        formed = "the launcher, its store and the process group work"
        return [
            Result(id="cluster.launcher", status="pass", summary=formed),
            replace(failure, id="cluster.collectives"),
        ]

    def _explained(self, failure: Result, cause: str | None) -> str:
        if cause == "c10d-host-not-detected":
            owner = names([node for node in self._nodes if node.hello.owns_master]) or "no node"
            return (
                f"{owner} has the address {self._config.host}, but its own name does not resolve to it. "
                f"Then {failure.summary}"
            )
        return (
            f"other nodes cannot resolve {abbreviate(self._bad_names)}. Then {failure.summary}"
            if cause == "own-hostname-unresolvable"
            else failure.summary
        )

    def _fix_text(self, name: str) -> str:
        if name == "interface":
            values = describe_differences(self._nodes, lambda node: node.description.interface or "?")
            values = values or f"{self._nodes[0].description.interface} on all"
            return f"{FIX_TEXTS[name]}: GLOO_SOCKET_IFNAME={values}"
        if name == "is_host":
            return f"{FIX_TEXTS[name]}: {names([node for node in self._nodes if node.hello.owns_master])}"
        return FIX_TEXTS[name]

    def _addresses(self, status: Status, fixes: tuple[Fix, ...]) -> Result:
        if not self._misleading:
            return Result(
                id="cluster.addresses",
                status="pass",
                summary="gloo would advertise "
                + abbreviate([n.description.advertised for n in self._nodes], 4),
            )
        who = abbreviate(
            [f"{node.name} advertises {node.description.advertised}" for node in self._misleading], 4
        )
        cause = "gloo-advertises-loopback" if self._loopback else "gloo-advertises-unreachable"
        own = tuple(fix for fix in fixes if status == "fail" or fix.id == "interface")
        return Result(
            id="cluster.addresses",
            status=status,
            summary=f"{who}, which the other nodes cannot reach",
            cause=cause,
            fixes=own,
            host=self._misleading[0].hello.host,
        )

    def _route(self, node: Node, link: Link) -> str:
        return f"{node.name} to {self._nodes[link.to].name}"

    def _link_result(self, status: Status) -> Result:
        if not self._broken:
            return Result(
                id="cluster.links",
                status="pass",
                summary=f"{len(self._links)} connections between neighbours, on ephemeral ports",
            )
        if stalled := [(node, link) for node, link in self._broken if link.problem == LARGE_STALL]:
            routes = abbreviate(
                [f"{self._route(node, link)} (MTU {node.description.mtu})" for node, link in stalled], 3
            )
            return Result(
                id="cluster.links",
                status="fail",
                summary=f"small packets arrive and large ones do not, from {routes}",
                cause="mtu-black-hole",
            )
        routes = abbreviate(
            [f"{link.problem} from {self._route(node, link)}" for node, link in self._broken], 3
        )
        return Result(
            id="cluster.links",
            status=status,
            summary=f"a connection to an ephemeral port is {routes}",
            cause="peer-ports-blocked",
        )

    def _speed(self) -> Result:
        if not self._links:
            return Result(id="cluster.speed", status="skip", summary="there is only one node")
        rates = sorted(link.bandwidth for _, link in self._links)
        usual = rates[len(rates) * 3 // 4]  # one slow node of three has most of the links
        latency = statistics.median(link.latency for _, link in self._links)
        summary = f"latency {latency * 1000:.2f} ms and {usual / 1e6:.0f} MB/s, over one TCP connection"
        if slow := [
            (n, link) for n, link in self._links if link.bandwidth < min(usual * SLOW_SHARE, FAST_ENOUGH)
        ]:
            routes = abbreviate(
                [f"{link.bandwidth / 1e6:.1f} MB/s from {self._route(node, link)}" for node, link in slow], 4
            )
            return Result(
                id="cluster.speed",
                status="warn",
                summary=f"only {routes}; elsewhere {summary}",
                cause="slow-link",
            )
        return Result(id="cluster.speed", status="pass", summary=summary)


def first_failure(nodes: Sequence[Node], launched: Sequence[Launched], check_id: str) -> Result | None:
    """The failure of the node that is at fault, with the evidence of a few others."""
    failures = [(node, each.failure) for node, each in zip(nodes, launched, strict=True) if each.failure]
    if not failures:
        return None
    states = [_as_seen_from_hub(node, failure) for node, failure in failures]
    diagnosis = decide(Evidence.of_states([state for own in states for state in own]))

    def order(number: int) -> tuple[bool, bool, bool]:
        is_at_fault = any(state is culprit for state in states[number] for culprit in diagnosis.culprits[:1])
        has_only_noticed = any(state.has_failed and is_victim(state) for state in states[number])
        return not is_at_fault, failures[number][1].cause is None, has_only_noticed

    chosen = min(range(len(failures)), key=order)
    node, failure = failures[chosen]
    shown = dict.fromkeys([chosen, *range(min(len(failures), NODES_IN_EVIDENCE))])
    result = replace(
        failure,
        id=check_id,
        status="fail",
        summary=f"on {node.name}: {failure.summary}",
        rank=None,
        host=node.hello.host,
        evidence=tuple(state for number in shown for state in states[number]),
    )
    return with_culprits(result, diagnosis)


def _as_seen_from_hub(node: Node, failure: Result) -> list[RankState]:
    return [
        replace(
            state,
            process=f"{state.process} on {node.name}",
            host=node.hello.host,
            at=None if state.at is None else state.at - node.clock_offset,
        )
        for state in failure.evidence
    ]


def why_no_nccl(nodes: Sequence[Node]) -> str:
    lacking = [
        node
        for node in nodes
        if not node.description.has_nccl or node.description.gpus < node.description.nproc
    ]
    if not any(node.description.gpus for node in nodes):
        return "no node has a GPU"
    return f"there is no NCCL, or not a GPU for each rank, on {names(lacking)}" if lacking else ""


def nccl(nodes: Sequence[Node], launched: Sequence[Launched]) -> Result:
    if not (failure := first_failure(nodes, launched, "cluster.nccl")):
        return Result(
            id="cluster.nccl",
            status="pass",
            summary=_reduced("NCCL", launched),
        )
    return (
        Result(id=failure.id, status="skip", summary=f"another job has filled a GPU on {failure.host}")
        if failure.cause == "gpu-busy"
        else failure
    )


def _reduced(backend: str, launched: Sequence[Launched]) -> str:
    slowest = max(each.seconds for each in launched)
    return f"{backend} all-reduces 4 bytes and 8 MB correctly, the latter in {slowest * 1000:.0f} ms"
