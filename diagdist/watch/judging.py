"""What one node sends to the others, and the verdict on all that they have sent."""

from collections.abc import Sequence
from dataclasses import replace

from diagdist import causes
from diagdist.blame import nodes
from diagdist.blame.results import with_cause
from diagdist.observe.hangs import WINDOW_SECONDS
from diagdist.recorder import packing
from diagdist.recorder.live import Saved
from diagdist.report.model import NodeView, RankState, Result
from diagdist.watch.exchange import MAX_BYTES, Verdict, encode


def packed(view: NodeView, saved: Sequence[Saved]) -> NodeView:
    """The view with its histories, cut down until it is within the limit of a value."""
    for entries, characters, states in ((packing.KEPT_ENTRIES, 8000, 256), (16, 1500, 128), (0, 300, 32)):

        def cut(
            all_states: Sequence[RankState], kept: int = characters, most: int = states
        ) -> tuple[RankState, ...]:
            return tuple(
                replace(
                    state,
                    stack=state.stack[-kept:],
                    error=state.error[:kept],
                    frames=state.frames[: kept // 100],
                )
                for state in all_states[:most]
            )

        smaller = replace(
            view,
            states=cut(view.states),
            failures=cut(view.failures),
            held=cut(view.held),
            loaders=cut(view.loaders),
            histories=packing.pack(saved if entries else (), entries),
        )
        if len(encode(smaller)) <= MAX_BYTES:
            break
    return smaller


def has_worked_meanwhile(waited: float, quiet: float, limit: float) -> bool:
    """Work that ended as the wait began is no sign of life, and such a job will soon count as hung."""
    return quiet < min(limit / 2, waited - WINDOW_SECONDS)


def judge(views: Sequence[NodeView], lost: Sequence[NodeView], limit: float) -> Verdict:
    """`limit` is --hang-after."""
    views = [nodes.with_known_causes(view) for view in views if view.ranks]
    waited, quiet = max(view.waited for view in views), min(view.quiet for view in views)
    has_failed = any(view.failures for view in views)
    if not has_failed and (
        waited < limit or (quiet < limit and not has_worked_meanwhile(waited, quiet, limit))
    ):
        return Verdict(kind="nothing")
    histories = packing.unpack(view.histories for view in views)
    if lost and not nodes.has_own_failure(views):
        found = nodes.for_lost(lost, views, has_store=True)
    elif has_failed:
        found = nodes.for_failure(views, histories, min(nodes.LONG_WAIT_SECONDS, limit))
    else:
        found = nodes.for_hang(views, histories)
    named = {result.host for result in found} | {state.host for result in found for state in result.evidence}
    hosts = tuple(sorted(filter(None, named | {node.host for node in lost[:100]})))
    if has_failed:
        return Verdict(kind="failed", results=tuple(found), hosts=hosts)
    if quiet >= limit:
        return Verdict(kind="hung", results=tuple(found), hosts=hosts)
    return Verdict(kind="notice", results=(replace(found[0], status="warn"),), hosts=hosts)


def made_own(results: Sequence[Result]) -> list[Result]:
    """Only the words of another node's results are taken. The fixes come from this node's catalogue."""
    return [
        with_cause(
            replace(result, reproducer=None), result.cause if result.cause in causes.catalogue() else None
        )
        if result.is_problem
        else replace(result, fixes=(), reproducer=None)
        for result in results
    ]
