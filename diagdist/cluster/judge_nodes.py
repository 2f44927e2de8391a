"""Judge who has joined, and how the nodes differ."""

import itertools
import re
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from diagdist.cluster import transport
from diagdist.cluster.transport import Node
from diagdist.launch_config import LaunchConfig
from diagdist.model.report import Result
from diagdist.processes.plan import PLACEMENT
from diagdist.report.wording import abbreviate, counted

MAX_CLOCK_SECONDS, MAX_DIFFERENCES, MAX_LOCAL_PROBLEMS = 2, 20, 12
_DETAILS = ("Built for CUDA", "Built for ROCm", "NCCL", "NVIDIA driver", "GPUs")
# These are meant to differ from node to node.
_PER_NODE = re.compile(
    r".*(_IFNAME|_VISIBLE_DEVICES|_HCA|_ADDR|_FILE|_DIR|_PATH|PATH)|TORCHELASTIC_.*|PET_.*|OMP_.*|KMP_.*"
)


def names(nodes: Sequence[Node], shown: int = 4) -> str:
    return abbreviate([node.name for node in nodes], shown)


def describe_differences(nodes: Sequence[Node], value: Callable[[Node], object]) -> str:
    """Empty if they agree; otherwise who has what, the majority last."""
    groups: dict[object, list[Node]] = {}
    for node in nodes:
        groups.setdefault(value(node), []).append(node)
    if len(groups) < 2:
        return ""
    (usual, majority), *odd = sorted(groups.items(), key=lambda item: -len(item[1]))
    rest = names(majority) if len(majority) < 3 else f"the other {len(majority)}"
    return "; ".join([*(f"{found} on {names(group)}" for found, group in odd[:3]), f"{usual} on {rest}"])


def joined(config: LaunchConfig, nodes: Sequence[Node], strangers: Sequence[str]) -> Result:
    def failure(summary: str, cause: str) -> Result:
        return Result(id="cluster.join", status="fail", summary=summary, cause=cause)

    if differing := describe_differences(nodes, lambda node: node.hello.nnodes):
        return failure(f"--nnodes differs: {differing}", "world-size-mismatch")
    if differing := describe_differences(nodes, lambda node: node.hello.backend):
        return failure(f"--rdzv-backend differs: {differing}", "rendezvous-nodes-disjoint")
    ranks = Counter(node.hello.rank for node in nodes if node.hello.rank is not None)
    for rank in (rank for rank, count in ranks.items() if count > 1):
        hosts = abbreviate([node.hello.host for node in nodes if node.hello.rank == rank], 4)
        return failure(
            f"node rank {rank} is taken {'twice' if ranks[rank] == 2 else f'{ranks[rank]} times'}, by {hosts}",
            "node-rank-duplicate",
        )
    if beyond := [node for node in nodes if not 0 <= (node.hello.rank or 0) < config.most]:
        return failure(
            f"--nnodes is {config.nnodes}, which leaves no place for {names(beyond)}", "world-size-mismatch"
        )
    if len(nodes) < config.fewest:
        missing = (
            [f"node {rank}" for rank in range(config.most) if rank not in ranks]
            if ranks
            else [counted(config.fewest - len(nodes), "node")]
        )
        summary = f"missing: {abbreviate(missing)}. Joined: {names(nodes) or 'none'}"
        if strangers:
            return failure(
                f"{summary}. {abbreviate(list(dict.fromkeys(strangers)))} came with another --rdzv-id",
                "rendezvous-nodes-disjoint",
            )
        summary += ". A missing node was not started, or its own output says why it cannot connect"
        all_are_local = all(transport.is_loopback(node.address) for node in nodes)
        if all_are_local and config.host in ("localhost", "127.0.0.1"):
            summary += ". The master address is loopback, which other machines cannot reach"
        return failure(summary, "world-size-mismatch")
    if (
        ranks
        and not nodes[0].hello.owns_master
        and (owners := [node for node in nodes if node.hello.owns_master])
    ):
        return failure(
            f"the master address belongs to {names(owners)}, not to {nodes[0].name}", "master-unreachable"
        )
    return Result(
        id="cluster.join", status="pass", summary=f"{counted(len(nodes), 'node')} joined: {names(nodes)}"
    )


def compared(nodes: Sequence[Node]) -> Iterator[Result]:
    problems = list(_local_problems(nodes))[:MAX_LOCAL_PROBLEMS]
    yield from problems
    if blocker := next((problem for problem in problems if problem.status != "warn"), None):
        if blocker.id != "cluster.nodes":
            yield Result(
                id="cluster.nodes",
                status="skip",
                summary=f"blocked by {blocker.id}",
                due_to=blocker.due_to or blocker.id,
            )
        return
    yield Result(id="cluster.nodes", status="pass", summary="torch, its launcher and gloo work on each node")
    if differing := describe_differences(nodes, lambda node: node.description.nproc):
        yield Result(
            id="cluster.ranks-per-node",
            status="warn",
            summary=f"--nproc-per-node differs: {differing}",
            cause="nproc-per-node-differs",
        )
    else:
        yield Result(
            id="cluster.ranks-per-node", status="pass", summary=f"{nodes[0].description.nproc} on each node"
        )
    yield _alike(nodes)
    usual = statistics.median_low(node.clock_offset for node in nodes) if len(nodes) > 2 else 0
    if wrong := [node for node in nodes if abs(node.clock_offset - usual) > MAX_CLOCK_SECONDS]:
        offsets = [f"{node.name} by {node.clock_offset - usual:+.0f} s" for node in wrong]
        yield Result(
            id="cluster.clocks",
            status="warn",
            summary=f"the clock is off on {abbreviate(offsets, 4)}",
            cause="clock-skew",
        )
    else:
        yield Result(
            id="cluster.clocks", status="pass", summary=f"within {MAX_CLOCK_SECONDS} s of each other"
        )


def _local_problems(nodes: Sequence[Node]) -> Iterator[Result]:
    """Each check once, at its worst, with the nodes on which it went wrong."""
    found: dict[str, list[tuple[Node, Result]]] = {}
    for node in nodes:
        for problem in node.description.problems:
            found.setdefault(problem.id, []).append((node, problem))
    for cases in sorted(
        found.values(), key=lambda cases: all(problem.status == "warn" for _, problem in cases)
    ):
        first, worst = min(cases, key=lambda case: case[1].status == "warn")
        hit = [node for node, problem in cases if problem.status == worst.status]
        evidence = tuple(
            replace(item, process=f"on {first.name}, local {item.process}") for item in worst.evidence
        )
        yield replace(
            worst, summary=f"on {names(hit)}: {worst.summary}", host=first.hello.host, evidence=evidence
        )


def _alike(nodes: Sequence[Node]) -> Result:
    facts = {id(node): _facts(node) for node in nodes}

    def story(name: str) -> str:
        return describe_differences(nodes, lambda node: facts[id(node)].get(name, "none"))

    known = dict.fromkeys(name for each in facts.values() for name in each)
    differences = dict(
        itertools.islice(((name, told) for name in known if (told := story(name))), MAX_DIFFERENCES)
    )
    if not differences:
        return Result(
            id="cluster.alike",
            status="pass",
            summary="the same torch, Python, CUDA, NCCL, driver, GPUs and variables",
        )
    summary = abbreviate([f"{name}: {told}" for name, told in differences.items()], 3)
    return Result(
        id="cluster.alike", status="warn", summary=summary, cause="nodes-differ", details=differences
    )


def _facts(node: Node) -> dict[str, str]:
    found = node.description.environment
    variables = {
        n: v[:100]
        for n, v in list(found.variables.items())[:200]
        if n not in PLACEMENT and not _PER_NODE.fullmatch(n)
    }
    details = {
        name: ", ".join(dict.fromkeys(found.details[name].split(", ")))[:100]
        for name in _DETAILS
        if name in found.details
    }
    return {
        "torch": str(found.torch),
        "Python": found.python,
        "GPU count": str(node.description.gpus),
        **details,
        **variables,
    }
