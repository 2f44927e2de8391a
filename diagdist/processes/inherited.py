"""The inherited variables that a local check must not follow. Each has a check of its own."""

from collections.abc import Mapping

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


def inside_launcher(variables: Mapping[str, str]) -> bool:
    return "TORCHELASTIC_RUN_ID" in variables


def for_local_job(variables: Mapping[str, str]) -> dict[str, str]:
    dropped = PLACEMENT | PROGRAM | (FROM_AGENT if inside_launcher(variables) else frozenset())
    return {name: value for name, value in variables.items() if name not in dropped}
