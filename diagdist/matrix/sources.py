"""Where a cell's torch, and its copy of diagdist, come from."""

import functools
import http.client
import importlib.metadata
import re
import ssl
import urllib.error
import urllib.parse
import urllib.request
import zipfile
from collections.abc import Mapping
from pathlib import Path

import diagdist
from diagdist.errors import UsageError
from diagdist.matrix import values
from diagdist.matrix.plan import Cell

VARIABLE = "DIAGDIST_TORCH_SOURCE"
ADVICE = f"Set {VARIABLE} to cpu, pypi, conda or the URL of an index"
CPU_INDEX = "https://download.pytorch.org/whl/cpu"
NIGHTLY_INDEX = "https://download.pytorch.org/whl/nightly/cpu"
PACKAGE = Path(diagdist.__file__).parent


def chosen(cell: Cell, variables: Mapping[str, str]) -> str:
    """pypi, conda or the URL of an index."""
    setting = variables.get(VARIABLE, "").strip()
    if setting and not values.source(setting):
        raise UsageError(f"{VARIABLE} is none of cpu, pypi, conda or the URL of an index")
    source = cell.source or values.source(setting) or ("pypi" if cell.gpus else "cpu")
    if source == "cpu":
        return NIGHTLY_INDEX if cell.torch == "nightly" else CPU_INDEX
    return source


@functools.cache
def why_unreachable(index: str, package: str = "torch") -> str | None:
    """An installer would retry for minutes, or quietly take torch from somewhere else."""
    if not index.startswith("http"):
        return None
    public = re.sub(r"://[^/]*@", "://", index)
    try:
        urllib.request.urlopen(f"{public.rstrip('/')}/{package}/", timeout=15).close()
    except urllib.error.HTTPError as error:
        error.close()
        if error.code not in (401, 403):  # the installer may have credentials
            return f"the torch index {public} answers {error.code}. {ADVICE}"
    except (OSError, ValueError, http.client.HTTPException) as error:
        reason = getattr(error, "reason", error)
        if not isinstance(reason, ssl.SSLCertVerificationError):  # it may have certificates too
            return f"the torch index {public} cannot be reached ({reason}). {ADVICE}"
    return None


def page_of(source: str, package: str) -> str | None:
    """The page that lists a package's files, if the source is an index that has one."""
    if source.startswith("file:"):
        folder = Path(urllib.request.url2pathname(urllib.parse.urlsplit(source).path), package)
        listing = folder / "index.html"
        if listing.is_file():
            return listing.as_uri()
        return folder.as_uri() if folder.is_dir() else None
    if source.startswith("http") and not why_unreachable(source, package):
        return f"{source.rstrip('/')}/{package}/"
    return None


def own_copy(folder: Path) -> Path:
    """Something that pip can install this very diagdist from. The name on PyPI is not ours."""
    try:
        installed = importlib.metadata.distribution("diagdist")
    except importlib.metadata.PackageNotFoundError:
        return PACKAGE.parent  # a checkout on the module path
    stem = f"diagdist-{diagdist.__version__}"
    path = folder / f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w", strict_timestamps=False) as wheel:
        for file in PACKAGE.rglob("*"):
            if file.is_file() and file.suffix != ".pyc":
                wheel.write(file, file.relative_to(PACKAGE.parent))
        for name in ("METADATA", "WHEEL", "entry_points.txt"):
            wheel.writestr(f"{stem}.dist-info/{name}", installed.read_text(name) or "")
        names = [*wheel.namelist(), f"{stem}.dist-info/RECORD"]
        wheel.writestr(names[-1], "".join(f"{name},,\n" for name in names))
    return path
