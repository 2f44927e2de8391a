"""What a check is, what it can see, and the verdicts that it can give."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from diagdist.model.report import Result, Status
from diagdist.probes.facts import Facts
from diagdist.processes.monitor import Deadlines
from diagdist.processes.outcome import Outcome
from diagdist.processes.plan import Plan
from diagdist.processes.runner import Runner

DEFAULT_RANKS = 2
DEFAULT_TIMEOUT = 15.0
STARTUP_EXTRA_SECONDS = 10
HURRIED_SHARE = 1 / 4


@dataclass(frozen=True)
class Options:
    python: str
    full: bool = False
    nproc_per_node: int | None = None
    gpus: int = 0
    timeout: float = DEFAULT_TIMEOUT
    master_addr: str | None = None
    master_port: int | None = None
    try_nccl_transports: bool = False
    try_fixes: bool = True
    run_reproducers: bool = False
    is_one_of_several: bool = False  # nodes, which all run the doctor

    @property
    def ranks(self) -> int:
        return self.nproc_per_node or DEFAULT_RANKS


@dataclass(frozen=True)
class Context:
    """The machine as a check sees it. Trying a fix makes a copy with other variables or flags."""

    options: Options
    runner: Runner
    variables: Mapping[str, str]
    launcher_flags: tuple[str, ...] = ()
    facts: Facts = field(default_factory=Facts)
    is_hurried: bool = False  # a hang is expected, and already explained
    may_fork: bool = False  # a failure is foreseen, so a forked run may confirm it

    def world_size(self, plan: Plan) -> int:
        return plan.ranks or self.options.ranks

    def deadlines(self, plan: Plan, share: float = 1) -> Deadlines:
        # Each connection can wait for a name look-up or two; that is slow, but no hang.
        lookups = 4 * self.facts.lookup_seconds
        timeout = self.options.timeout
        if self.is_hurried:
            hurried = HURRIED_SHARE * timeout + plan.extra_seconds + lookups
            return Deadlines(hurried, hurried)
        seconds = timeout + plan.extra_seconds + lookups
        return Deadlines(share * seconds, share * (seconds + STARTUP_EXTRA_SECONDS))

    async def run(self, plan: Plan) -> Outcome:
        """Run a plan alone, in fresh processes."""
        agents = tuple(flags + self.launcher_flags for flags in plan.launch.agents)
        plan = replace(plan, launch=replace(plan.launch, agents=agents))
        return await self.runner.run(
            [plan], self.world_size(plan), self.variables, self.deadlines(plan), self.may_fork
        )


Judge = Callable[[Context, Outcome], Result]


@dataclass(frozen=True)
class Live:
    """A check that runs a scenario."""

    plan: Plan
    # The summary of a pass, or a function. Either sees only clean runs, unless the plan fails on purpose.
    judge: str | Judge
    # Decides before any rank starts: the plan as it should run here, or a verdict.
    prepare: Callable[[Context, Plan], Awaitable[Plan | Result]] | None = None
    # Rewrites the verdict on a run that broke, given the cause that the catalogue matched.
    explain: Callable[[Context, Outcome, Result], Result] | None = None
    # Runs more to find where the fault lies, after a run of this plan that broke.
    narrow: Callable[[Context, Plan, Result], Awaitable[Result]] | None = None
    severity: Status = "fail"
    shares: str | None = None  # checks with the same word here can use one launch
    fresh: bool = False  # never forked or shared
    slow_after: float | None = None  # the judge warns of a run that takes this many seconds


@dataclass(frozen=True)
class Check:
    id: str
    title: str
    how: Live | Callable[[Context], Awaitable[Result]]
    requires: tuple[str, ...] = ()  # if one of these fails, this is skipped
    after: tuple[str, ...] = ()  # these only run first
    suspects: tuple[str, ...] = ()  # these run first, and a problem in one explains a hang here
    tier: Literal["default", "full", "named"] = "default"

    @property
    def waits_for(self) -> tuple[str, ...]:
        return self.requires + self.after + self.suspects


def verdict(status: Status, summary: str, cause: str | None = None, **fields: Any) -> Result:
    """A result that does not know its check's id yet."""
    return Result(id="", status=status, summary=summary, cause=cause, **fields)


def passed(summary: str, **fields: Any) -> Result:
    return verdict("pass", summary, **fields)


def skipped(reason: str) -> Result:
    return verdict("skip", reason)
