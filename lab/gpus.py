"""GPUs for the lab: the machine's own if it has enough, or else the stand-in in gpu/."""

import re
import shutil
import subprocess
from pathlib import Path

from environments import LAB, call, cuda_python

SOURCES = Path(__file__).with_name("gpu")
_RUNTIME_FUNCTION = re.compile(r"(__cuda|cuda|cublas|nccl)[A-Z]\w+")
_DRIVER_FUNCTION = re.compile(r"cu[A-Z]\w+")
_LEFT_REAL = re.compile(r"Error(String|Name)|StatusString|ncclGet(Version|LastError)")


def real_gpus() -> int:
    if not shutil.which("nvidia-smi"):
        return 0
    return subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout.count("GPU ")


def variables_for(torch: str, ranks: int, scratch: Path) -> dict[str, str]:
    """The variables under which one job on this release of torch has a GPU for each rank."""
    return {} if real_gpus() >= ranks else stand_in_variables(torch, scratch)


def stand_in_variables(torch: str, scratch: Path) -> dict[str, str]:
    folder = _stand_in(torch)
    return {
        "LD_PRELOAD": str(folder / "stand_in.so"),
        "LD_LIBRARY_PATH": str(folder),
        "STAND_IN_FILE": str(scratch / "communicators"),
    }


def _stand_in(torch: str) -> Path:
    folder, site = LAB / f"stand-in-{torch}", next(cuda_python(torch).parents[1].glob("lib/*/site-packages"))
    library = folder / "stand_in.so"
    if library.exists() and library.stat().st_mtime > max(
        path.stat().st_mtime for path in SOURCES.rglob("*")
    ):
        return folder
    folder.mkdir(exist_ok=True)
    imported = _words("nm", "-Du", "--without-symbol-versions", *site.glob("torch/lib/*.so"))
    looked_up = _words("strings", site / "torch/lib/libc10_cuda.so")
    runtime = [name for name in imported if _RUNTIME_FUNCTION.fullmatch(name) and not _LEFT_REAL.search(name)]
    driver = [name for name in imported | looked_up if _DRIVER_FUNCTION.fullmatch(name)]
    headers = next(site.glob("nvidia/*/include/driver_types.h")).parent
    _compile(folder / "libcuda.so.1", ["driver.c"], driver, headers)
    _compile(library, ["cuda.c", "nccl.c", "slow_disk.c"], runtime, headers)
    return folder


def _words(*command: object) -> set[str]:
    return set(subprocess.run(list(map(str, command)), capture_output=True, text=True).stdout.split())


def _compile(library: Path, sources: list[str], functions: list[str], headers: Path) -> None:
    """Each of `functions` that the sources do not define reports success."""
    rest = library.with_name(f"{library.name}.c")
    rest.write_text(
        "".join(f"__attribute__((weak)) int {name}(void) {{ return 0; }}\n" for name in functions)
    )
    files = [*(SOURCES / name for name in sources), rest]
    call(
        "cc",
        "-w",
        "-O1",
        "-shared",
        "-fPIC",
        "-pthread",
        f"-I{SOURCES}",
        f"-I{headers}",
        "-o",
        library,
        *files,
    )
