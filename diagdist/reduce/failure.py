"""What makes two runs fail in the same way: the cause, and each rank's message, line and call."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from diagdist.blame.decide import decide
from diagdist.blame.failures import is_victim
from diagdist.blame.waits import waiting_in
from diagdist.model import stacks
from diagdist.model.report import Frame, RankState
from diagdist.reduce.runs import Ending

Locate = Callable[[Frame], int | None]  # the key of the statement that a frame is in

# Addresses, paths, the script's own name, and figures that made-up data cannot match.
_VARYING = re.compile(
    r"0x[0-9a-f]+|(?:/[\w.@+-]+)+/|\d+\.\d{3,}(e[+-]\d+)?|\bpid.{0,5}\d+|\b(?:\w+\.)+(?=[A-Z])"
)


@dataclass(frozen=True)
class Outcome:
    """Of one rank."""

    kind: str
    message: str = ""
    line: int | None = None  # the key of its innermost statement
    values: str = ""


@dataclass(frozen=True)
class Failure:
    cause: str | None
    outcomes: tuple[Outcome, ...]
    culprits: frozenset[int]

    @property
    def is_hang(self) -> bool:
        return not any(each.kind in ("raised", "crashed", "killed", "exited") for each in self.outcomes)

    def is_like(self, original: "Failure") -> bool:
        """On fewer ranks, it must have each of the original's outcomes, and no other."""
        own = (
            self.outcomes
            if any(each.values for each in original.outcomes)
            else self.without_values().outcomes
        )
        if len(own) == len(original.outcomes):
            return (self.cause, own, self.culprits) == (original.cause, original.outcomes, original.culprits)
        return self.cause == original.cause and set(own) == set(original.outcomes)

    def without_values(self) -> "Failure":
        return replace(self, outcomes=tuple(replace(each, values="") for each in self.outcomes))


@dataclass(frozen=True)
class Run:
    """Of one program."""

    ending: Ending
    locate: Locate

    def stacks(self) -> list[list[int]]:
        return [_stack_of(state, self.locate) for state in self.ending.states]

    def is_like(self, original: Failure) -> bool:
        return self.ending.is_whole and of(self.ending, self.locate).is_like(original)


def of(ending: Ending, locate: Locate) -> Failure:
    diagnosis = decide(ending.evidence)
    pairs = zip(ending.states, ending.standings, strict=True)
    outcomes = tuple(_outcome(state, standing.values, locate) for state, standing in pairs)
    return Failure(diagnosis.cause, outcomes, frozenset(diagnosis.ranks_at_fault))


def _stack_of(state: RankState, locate: Locate) -> list[int]:
    """The keys of the statements that the rank is in, the innermost first."""
    in_worker = stacks.parse(state.error) if "Original Traceback" in state.error else ()  # of a data loader
    return [key for frame in (*in_worker, *state.frames) if (key := locate(frame)) is not None]


def _outcome(state: RankState, values: str, locate: Locate) -> Outcome:
    line = next(iter(_stack_of(state, locate)), None)
    if state.kind == "waiting" or is_victim(state):  # whether its peer has gone yet is a matter of time
        wait = waiting_in(state.frames)
        return Outcome("waiting", wait.call.name if wait else "", line)
    if state.kind == "raised":
        # An error from a loader's worker quotes that worker's traceback.
        lines = [each for each in state.error.splitlines() if not each.startswith("  ")]
        message = re.sub(rf"\b([Rr]ank:? ?){state.rank}\b", r"\1", "\n".join(lines))  # its own number
        return Outcome("raised", _VARYING.sub("", message), line, _VARYING.sub("", values))
    return Outcome(state.kind, str(state.exit_code) if state.has_failed else "", line)
