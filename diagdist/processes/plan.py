"""What a live check runs: a scenario, and the way its ranks are started."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

Scenario = Callable[[int, int], object]
Driver = Callable[[Callable[..., None], int], None]


@dataclass(frozen=True)
class Launch:
    """With neither `agents` nor a `driver`, the ranks are started directly."""

    # Each launcher process's flags. {port} and {ranks} are filled in.
    agents: tuple[tuple[str, ...], ...] = ()
    module: str = "torch.distributed.run"
    driver: Driver | None = None
    # Whether a screening run may have the launcher fork its workers instead of starting Python.
    fork_workers: bool = False

    @property
    def is_direct(self) -> bool:
        return not self.agents and self.driver is None


@dataclass(frozen=True)
class Plan:
    scenario: Scenario
    launch: Launch = Launch()
    ranks: int | None = None  # None: as many as --nproc-per-node
    imports_torch: bool = True
    also_imports: str | None = None  # a slow import, which forked ranks can share
    checks_exit: bool = False  # even a forked rank goes through the interpreter's slow shutdown
    counts_calls: bool = False  # the agent's thread would disturb a check, so only a test has it
    raises_on_purpose: bool = False
    terminate_launcher: bool = False
    is_queued: bool = True  # it waits its turn, so that few processes import torch at a time
    extra_seconds: float = 0
    # More seconds for a stage that the scenario announces, and that can be slow on a healthy machine.
    slow_stages: Mapping[str, float] = field(default_factory=dict)
    variables: Mapping[str, str] = field(default_factory=dict)


def torchrun(*flags: str, restarts: int = 0) -> tuple[str, ...]:
    """Flags that every torch from 1.9 takes: underscores, and no reliance on defaults."""
    return (*flags, f"--max_restarts={restarts}", "--monitor_interval=0.1")
