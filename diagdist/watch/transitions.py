"""The states of a watched job, and what takes it from one to the next.

`step` reads no clock and touches no process, so a whole job can be played through it in a moment.
"""

import enum
from dataclasses import dataclass, replace

from diagdist.blame.verdicts import DEADLOCK_SECONDS, LONG_WAIT_SECONDS, VerdictKind, kind_of_wait

IDLE_AFTER_CTRL_C = 6  # a job that is saving a checkpoint is left to finish
SHUTDOWN_SECONDS = 60  # from a rank's timeout to the launcher's exit


class State(enum.Enum):
    WELL = enum.auto()
    CUT_OFF = enum.auto()  # this node does nothing, and cannot ask the others whether they wait for it
    NOTICED = enum.auto()  # a long wait has been reported, during which the job may be working
    DEADLOCKED = enum.auto()  # a deadlock has been reported, before --hang-after
    HUNG = enum.auto()  # a hang has been reported
    INTERRUPTED = enum.auto()  # Ctrl-C has come while the job stood still
    AUDITED = enum.auto()  # the ranks have been compared


REPORTED = (State.NOTICED, State.DEADLOCKED, State.HUNG)


class Action(enum.Enum):
    NONE = enum.auto()
    ASK = enum.auto()  # for a verdict, which comes with a later look
    SAVE_VIEW = enum.auto()
    GIVE_NOTICE = enum.auto()
    REPORT_DEADLOCK = enum.auto()
    REPORT_HANG = enum.auto()
    TAKE_BACK = enum.auto()
    JUDGE_NOW = enum.auto()  # before Ctrl-C takes the evidence away
    END_JOB = enum.auto()
    END_AUDIT = enum.auto()


@dataclass(frozen=True, kw_only=True)
class Look:
    """What this node sees at one moment."""

    waited: float = 0.0  # seconds, of the longest wait
    quiet: float = 0.0  # seconds since anything worked
    has_waits: bool = False
    has_failed_rank: bool = False
    has_live_rank: bool = True
    is_cut_off: bool = False  # the job has other nodes, and there is no link to them
    is_debugged: bool = False
    may_audit_be_over: bool = False
    interrupts: int = 0  # the recent Ctrl-Cs
    verdict: VerdictKind | None = None  # one that has just come


@dataclass(frozen=True, kw_only=True)
class Memory:
    """What is kept from one look to the next."""

    limit: float  # --hang-after
    state: State = State.WELL
    judged_at: float | None = None  # when the last verdict came
    judged_as: VerdictKind = "nothing"  # how this node alone looked then
    waited_at: float = 0.0  # when it last had a long wait
    before_ctrl_c: State = State.WELL
    quiet_at_ctrl_c: float = 0.0


def step(memory: Memory, look: Look, now: float) -> tuple[Memory, Action]:
    """`now` is by a monotonic clock."""
    if look.waited >= memory.limit or _own_kind(memory, look) != "nothing":
        memory = replace(memory, waited_at=now)
    if memory.state is State.AUDITED:
        return memory, Action.NONE
    if look.verdict == "audited":
        return replace(memory, state=State.AUDITED), Action.END_AUDIT
    if look.may_audit_be_over and not look.verdict:
        return memory, Action.ASK
    if memory.state is State.INTERRUPTED:
        return _after_ctrl_c(memory, look)
    if look.interrupts and look.has_waits and look.quiet >= min(LONG_WAIT_SECONDS, memory.limit):
        memory = replace(memory, before_ctrl_c=memory.state, quiet_at_ctrl_c=look.quiet)
        return replace(memory, state=State.INTERRUPTED), Action.JUDGE_NOW
    if look.verdict:
        memory = replace(memory, judged_at=now, judged_as=_own_kind(memory, look))
        return _at_verdict(memory, look)
    if memory.state in REPORTED:
        return _after_report(memory, look, now)
    return _before_report(memory, look, now)


def _before_report(memory: Memory, look: Look, now: float) -> tuple[Memory, Action]:
    if look.is_cut_off and look.quiet >= memory.limit and not look.has_waits:
        action = Action.SAVE_VIEW if memory.state is State.WELL else Action.NONE
        return replace(memory, state=State.CUT_OFF), action
    memory = replace(memory, state=State.WELL)
    if look.waited >= memory.limit or _own_kind(memory, look) != "nothing":
        return memory, _ask_if_due(memory, look, now)
    return memory, Action.NONE


def _after_report(memory: Memory, look: Look, now: float) -> tuple[Memory, Action]:
    if look.quiet >= memory.limit:
        return memory, Action.NONE if memory.state is State.HUNG else _ask_if_due(memory, look, now)
    if look.waited >= (DEADLOCK_SECONDS if memory.state is State.DEADLOCKED else memory.limit):
        return memory, Action.NONE
    if not look.has_failed_rank:
        return memory, _ask_if_due(memory, look, now)
    if memory.waited_at and now - memory.waited_at > SHUTDOWN_SECONDS:
        return replace(memory, state=State.WELL), Action.TAKE_BACK
    return memory, Action.NONE  # a job that is going down has not recovered


def _at_verdict(memory: Memory, look: Look) -> tuple[Memory, Action]:
    was_reported = memory.state in REPORTED
    is_as_before = memory.state is State.DEADLOCKED and look.waited >= DEADLOCK_SECONDS
    if look.verdict == "nothing" and was_reported and not is_as_before:
        return replace(memory, state=State.WELL), Action.TAKE_BACK
    if look.verdict == "deadlock" and memory.state not in (State.DEADLOCKED, State.HUNG):
        return replace(memory, state=State.DEADLOCKED), Action.REPORT_DEADLOCK
    if look.verdict == "notice" and not was_reported:
        return replace(memory, state=State.NOTICED), Action.GIVE_NOTICE
    # A failure is reported when the job ends, unless what is left of the job hangs.
    is_rest_hung = memory.judged_as == "hung" and (look.has_waits or look.has_live_rank)
    is_hung = look.verdict == "hung" or (look.verdict == "failed" and is_rest_hung)
    if is_hung and memory.state is not State.HUNG:
        return replace(memory, state=State.HUNG), Action.REPORT_HANG
    return memory, Action.NONE


def _after_ctrl_c(memory: Memory, look: Look) -> tuple[Memory, Action]:
    """Only a job that goes on standing still is ended. Any other does with Ctrl-C what it would do alone."""
    if look.is_debugged or not (look.interrupts or look.quiet):
        return replace(memory, state=memory.before_ctrl_c), Action.NONE
    memory = replace(memory, quiet_at_ctrl_c=min(memory.quiet_at_ctrl_c, look.quiet))
    is_idle = look.quiet - memory.quiet_at_ctrl_c >= IDLE_AFTER_CTRL_C
    if is_idle or (look.interrupts > 1 and look.quiet):
        return memory, Action.END_JOB
    return memory, Action.NONE


def _ask_if_due(memory: Memory, look: Look, now: float) -> Action:
    if memory.judged_at is None or memory.judged_as != _own_kind(memory, look):
        return Action.ASK
    pause = min(max(memory.limit / 5, 2), 30)
    return Action.ASK if now >= memory.judged_at + pause else Action.NONE


def _own_kind(memory: Memory, look: Look) -> VerdictKind:
    return kind_of_wait(look.waited, look.quiet, memory.limit)
