"""All that is known of a job, from whichever source, in the one form that the rules read."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from diagdist import causes
from diagdist.blame.failures import failures_in_order, is_abort, is_victim, most_telling, ranks_of
from diagdist.blame.wait_graph import WaitGraph
from diagdist.model.audit import RankAudit
from diagdist.model.history import Divergence, Histories
from diagdist.model.report import NodeView, RankState

_WATCHDOG_SECONDS = 4  # a rank that aborts after waiting this long has timed out
# Once the audit holds a rank, the job is given these seconds:
_FOR_WRITING, _FOR_WRITING_AT_MOST = 2, 60  # without work, so that a checkpoint is not cut short
_FOR_THE_OTHERS, _FOR_THE_OTHERS_AT_MOST = 10, 120  # for ranks that may be waiting for the one that is held


@dataclass(frozen=True, kw_only=True)
class Evidence:
    nodes: tuple[NodeView, ...]  # a log, a test or a check is one node
    histories: Histories = field(default_factory=dict)
    lost: tuple[NodeView, ...] = ()  # nodes that were there, and no longer answer
    has_store: bool = True  # if not, the lost node is only the one that held it
    are_waits_long: bool = True  # too long to be those of an ordinary step

    @classmethod
    def of_states(
        cls, states: Sequence[RankState], world_size: int = 0, histories: Histories | None = None
    ) -> "Evidence":
        """A rank may have several failures. Those without a time are taken in the order given."""
        node = NodeView(host="", states=tuple(states), world_size=world_size)
        return cls(nodes=(node,), histories=histories or {})

    @cached_property
    def world_size(self) -> int:
        """0 if no source has shown it."""
        return max(node.world_size for node in self.nodes)

    @cached_property
    def waited(self) -> float:
        """The seconds of the longest wait, or 0 if no source has timed it."""
        return max(node.waited for node in self.nodes)

    @cached_property
    def quiet(self) -> float:
        """The seconds since anything worked, or 0 if no source has timed that."""
        return min(node.quiet for node in self.nodes)

    @cached_property
    def conditions(self) -> set[str]:
        """The catalogue's `when` patterns that the job's output met."""
        return {text for node in self.nodes for text in node.conditions}

    @cached_property
    def all_failures(self) -> list[RankState]:
        """Every error and death, the earliest first."""
        return failures_in_order(state for node in self.nodes for state in _failures_of(node))

    @cached_property
    def is_stopped_hang(self) -> bool:
        """Whether the job hung, and what failed after that only came of stopping it."""
        first = most_telling(self.all_failures)
        if first is None or first.cause != "job-stopped" or not self.are_waits_long:
            return False
        states = [state for node in self.nodes for state in node.states]
        if any(state.is_held_by("requests") for state in states):
            return False
        return self.is_idle or any(state.kind == "waiting" for state in states)

    @cached_property
    def is_idle(self) -> bool:
        """Whether it has done nothing for long, with no rank waiting for another."""
        states = [state for node in self.nodes for state in node.states]
        is_any_active = any(state.kind in ("waiting", "running") for state in states)
        return (
            self.are_waits_long
            and self.quiet > 0
            and not is_any_active
            and any(s.kind == "idle" for s in states)
        )

    @cached_property
    def audits(self) -> dict[int, RankAudit]:
        return {each.rank: each for node in self.nodes for each in node.audits if each.rank is not None}

    @cached_property
    def is_audit_over(self) -> bool:
        """Whether the ranks have come as far as they will, and nothing has failed but a wait for one that is held."""
        found = [each for node in self.nodes for each in node.audits]
        held_for = [each.held_for for each in found if each.end == "held"]
        if self.first:
            return bool(held_for) and is_victim(self.first) and self.first.cause == "collective-timeout"
        have_all_ended = len(found) >= max(self.world_size, 1) and all(each.end != "none" for each in found)
        if not held_for:
            return have_all_ended
        if have_all_ended:
            return self.quiet >= _FOR_WRITING or min(held_for) >= _FOR_WRITING_AT_MOST
        return self.quiet >= _FOR_THE_OTHERS or min(held_for) >= _FOR_THE_OTHERS_AT_MOST

    def held_by(self, *kinds: str) -> tuple[RankState, ...]:
        """The processes that have not failed, and have an obstacle of one of these kinds."""
        return tuple(state for state in self.others if state.is_held_by(*kinds))

    @cached_property
    def failures(self) -> list[RankState]:
        """Those that may explain the job's end."""
        return [] if self.is_stopped_hang else self.all_failures

    @cached_property
    def first(self) -> RankState | None:
        """The failure that says most. It may only be a victim's."""
        return most_telling(self.failures)

    @cached_property
    def activities(self) -> list[RankState]:
        """What each rank was doing before anything failed."""
        if not (self.failures or self.are_waits_long):
            return []
        return [state for node in self.nodes for state in node.states if not state.has_failed]

    @cached_property
    def others(self) -> list[RankState]:
        """The states of the ranks that have not failed."""
        failed = ranks_of(self.failures)
        return [state for state in self.activities if state.rank not in failed]

    @cached_property
    def victims(self) -> tuple[RankState, ...]:
        """Those that wait for other ranks, have timed out, or have lost a peer."""
        waiting = [state for state in self.others if state.kind == "waiting"]
        return (*filter(is_victim, self.failures), *waiting)

    @cached_property
    def known_ranks(self) -> set[int]:
        """The ranks that some source has named."""
        return ranks_of(state for node in self.nodes for state in (*node.failures, *node.states))

    @cached_property
    def described(self) -> list[RankState]:
        """The others, as far as it is known what they do."""
        known = [state for state in self.others if state.kind != "unknown"]
        if self.histories:
            return known
        # That a rank has finished its calls in one group does not show that it is idle.
        return [state for state in known if state.kind != "idle" or not is_numbered(state)]

    @cached_property
    def silent(self) -> tuple[int, ...]:
        """The ranks that must exist, and of which nothing useful is known."""
        heard = ranks_of(self.victims) | ranks_of(state for state in self.others if state.kind != "unknown")
        if not heard:
            return ()
        existing = {*range(self.world_size), *self.known_ranks, *range(min(heard), max(heard))}
        return tuple(sorted(existing - heard))

    @cached_property
    def blockage(self) -> Divergence | None:
        """Where the waits lead, by the ranks' histories."""
        waiting = ranks_of(self.victims)
        return WaitGraph(self.histories, waiting, waiting | ranks_of(self.described)).divergence()


def is_numbered(state: RankState) -> bool:
    """Whether its collective is known by its sequence number, as it is from a log."""
    return state.collective is not None and state.collective.sequence is not None


def _failures_of(node: NodeView) -> list[RankState]:
    """The node's failures, each read in the light of what its rank was doing."""
    waiters = {state.rank: state for state in node.states if state.kind == "waiting" and not state.file}
    # A source that has not timed the wait shows one only if a timeout has come.
    has_timed_out = node.has_watchdog and (not node.waited or node.waited >= _WATCHDOG_SECONDS)
    found = []
    for failure in (*node.failures, *node.states):
        if not failure.has_failed:
            continue
        if (
            failure.cause not in causes.catalogue()
        ):  # another node may have a later release, or its own causes
            failure = replace(failure, cause=None)
        # A restarted rank that cannot connect has dialled the address that its predecessor left in the store.
        if failure.attempt and "connectFullMesh" in failure.error:
            failure = replace(failure, cause="restart-stale-store")
        waiter = waiters.get(failure.rank)
        # NCCL's watchdog aborts a rank that has waited too long, and says so only on stderr.
        if waiter and has_timed_out and is_abort(failure):
            failure = replace(failure, cause="collective-timeout", is_doubtful=False)
        if waiter and is_victim(failure):
            failure = replace(failure, collective=waiter.collective, frames=failure.frames or waiter.frames)
        found.append(failure)
    return found
