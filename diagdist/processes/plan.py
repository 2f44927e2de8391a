"""What a live check runs: a scenario, the way its ranks are started, and the variables that it must not follow."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

Scenario = Callable[[int, int], object]
Driver = Callable[[Callable[..., None], int], None]
# They would make a check's ranks join the user's job.
PLACEMENT = frozenset(
    """
    RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK GROUP_WORLD_SIZE ROLE_RANK ROLE_WORLD_SIZE
    MASTER_ADDR MASTER_PORT NCCL_COMM_ID TORCHELASTIC_ERROR_FILE TORCHELASTIC_RESTART_COUNT
    PET_NNODES PET_NODE_RANK PET_NPROC_PER_NODE PET_MASTER_ADDR PET_MASTER_PORT PET_STANDALONE
    PET_RDZV_BACKEND PET_RDZV_ENDPOINT PET_RDZV_ID PET_RDZV_CONF
    """.split()  # noqa: SIM905
)
# They describe the user's program and where its logs go.
PROGRAM = frozenset(
    ("PET_MODULE", "PET_NO_PYTHON", "PET_RUN_PATH", "PET_LOG_DIR", "PET_REDIRECTS", "PET_TEE")
)
FROM_AGENT = frozenset(("TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE", "TORCHELASTIC_MAX_RESTARTS"))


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
    dying: tuple[int, ...] = ()  # the ranks whose death is no failure
    is_queued: bool = True  # it waits its turn, so that few processes import torch at a time
    extra_seconds: float = 0
    # More seconds for a stage that the scenario announces, and that can be slow on a healthy machine.
    slow_stages: Mapping[str, float] = field(default_factory=dict)
    variables: Mapping[str, str] = field(default_factory=dict)


def torchrun(*flags: str, restarts: int = 0) -> tuple[str, ...]:
    """Flags that every torch from 1.9 takes: underscores, and no reliance on defaults."""
    return (*flags, f"--max_restarts={restarts}", "--monitor_interval=0.1")


def inside_launcher(variables: Mapping[str, str]) -> bool:
    return "TORCHELASTIC_RUN_ID" in variables


def for_local_job(variables: Mapping[str, str]) -> dict[str, str]:
    dropped = PLACEMENT | PROGRAM | (FROM_AGENT if inside_launcher(variables) else frozenset())
    return {name: value for name, value in variables.items() if name not in dropped}
