"""What earlier checks have found out, for those that come later and for the report."""

import asyncio
import re
from dataclasses import dataclass, field

from diagdist.model.report import Result

ENOUGH_FREE_MB = 1024  # a CUDA context and NCCL's buffers


@dataclass(frozen=True)
class Gpu:
    uuid: str
    name: str
    free_mb: int | None = None
    architecture: str = ""  # such as sm_90 or gfx942


@dataclass(frozen=True)
class Survey:
    build: str | None = None  # the CUDA or ROCm version that torch was built for
    usable: tuple[Gpu, ...] = ()  # as torch numbers them
    error: str = ""  # why torch could not initialise CUDA
    nccl: str | None = None  # the version that torch was compiled with
    attached: tuple[Gpu, ...] = ()  # as nvidia-smi numbers them
    driver: str | None = None
    smi_error: str = ""
    breakdown: Result | None = None  # the survey itself crashed or hung
    loaded_nccl: str | None = None
    nccl_file: str | None = None
    architectures: tuple[str, ...] = ()  # that torch has code for
    is_rocm: bool = False
    is_windows: bool = False
    is_on_bus: bool | None = None  # whether the system itself shows such a GPU; None if it cannot tell

    def has_code_for(self, gpu: Gpu) -> bool:
        """Code runs on later GPUs of its generation, and PTX on all later ones. True if nothing is known."""
        if not (self.architectures and gpu.architecture):
            return True
        if self.is_rocm:
            return gpu.architecture in self.architectures
        own = int(re.sub(r"\D", "", gpu.architecture))
        built = ((name.startswith("compute"), int(re.sub(r"\D", "", name))) for name in self.architectures)
        return any(number <= own and (is_ptx or number // 10 == own // 10) for is_ptx, number in built)

    @property
    def free(self) -> list[int]:
        return [
            n for n, gpu in enumerate(self.usable) if gpu.free_mb is None or gpu.free_mb >= ENOUGH_FREE_MB
        ]


@dataclass(frozen=True, kw_only=True)
class PythonFacts:
    python: str
    executable: str
    prefix: str
    packages: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class TorchFacts:
    version: str
    location: str
    commit: str
    debug: bool
    cuda: str | None
    hip: str | None


@dataclass(frozen=True, kw_only=True)
class LauncherFacts:
    standalone_port_is_fixed: bool = False
    default_port: int | None = None


@dataclass(kw_only=True)
class Facts:
    python: PythonFacts | None = None
    torch: TorchFacts | None = None
    import_seconds: float = 0.0  # of torch
    backends: tuple[str, ...] = ()
    launcher: LauncherFacts = field(default_factory=LauncherFacts)
    lookup_seconds: float = 0.0  # of the slowest name look-up
    lookups_stall: bool = False  # this machine's own name was slow to fail
    master_is_elsewhere: bool = False
    gpus: Survey | None = None  # with the variables as the user has them
    busy_gpus: frozenset[int] = frozenset()  # those that refused a context, since another job has them
    gpus_compute_wrongly: bool = False
    has_tried_pairs: bool = False
    # By the variables, because trying a fix can change what CUDA sees.
    gpu_surveys: dict[frozenset[tuple[str, str]], asyncio.Future[Survey]] = field(default_factory=dict)

    @property
    def packages(self) -> dict[str, str]:
        return self.python.packages if self.python else {}
