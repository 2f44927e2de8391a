"""Which torch releases have a wheel for which platform and Python, and where a cell's packages come from."""

import base64
import functools
import http.client
import importlib.metadata
import json
import re
import ssl
import urllib.error
import urllib.parse
import urllib.request
import zipfile
from collections.abc import Mapping
from pathlib import Path

import diagdist
from diagdist import files
from diagdist.errors import UsageError
from diagdist.matrix import values
from diagdist.matrix.plan import Cell
from diagdist.matrix.values import release_of

NAME = "torch-wheels.json"
MARK = '{"from": "diagdist matrix refresh",'
MAX_INDEX_BYTES = 32 * 2**20
_RELEASE = r"\d{1,2}\.\d{1,2}\.\d{1,2}"
_WHEEL = re.compile(rf"torch-({_RELEASE})(?:\+[\w.]+)?(?:-\d+)?-cp3(\d+)-(\w+)-([\w.]+)\.whl")

Table = dict[str, dict[str, list[str]]]  # release, platform, Pythons
VARIABLE = "DIAGDIST_TORCH_SOURCE"
ADVICE = f"Set {VARIABLE} to cpu, pypi, conda or the URL of an index"
CPU_INDEX = "https://download.pytorch.org/whl/cpu"
NIGHTLY_INDEX = "https://download.pytorch.org/whl/nightly/cpu"
PACKAGE = Path(diagdist.__file__).parent


def load(folder: Path) -> Table:
    """The shipped table, updated by the one in `folder` if `matrix refresh` wrote one."""
    table: Table = json.loads((PACKAGE / "model" / NAME).read_text(encoding="ascii"))["releases"]
    if (folder / NAME).is_file() and (text := files.read_text(folder / NAME, 2**20)).startswith(MARK):
        try:
            for release, platforms in json.loads(text)["releases"].items():
                if re.fullmatch(_RELEASE, release):
                    table[release] = {name: _pythons(listed) for name, listed in platforms.items()}
        except (ValueError, KeyError, AttributeError, TypeError, RecursionError):
            raise UsageError(f"{folder / NAME}: is damaged; run `diagdist matrix refresh` again") from None
    return dict(sorted(table.items(), key=lambda item: release_of(item[0])))


def read_page(url: str) -> str:
    """An index's page, or the names in a folder that stands for one."""
    try:
        if (
            url.startswith("file:")
            and (folder := Path(urllib.request.url2pathname(urllib.parse.urlsplit(url).path))).is_dir()
        ):
            return "\n".join(path.name for path in folder.iterdir())
        with urllib.request.urlopen(_with_credentials(url), timeout=30) as reply:
            return urllib.parse.unquote(reply.read(MAX_INDEX_BYTES).decode(errors="replace"))
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise UsageError(
            f"cannot read the torch page of the index: {getattr(error, 'reason', error)}"
        ) from None


def _with_credentials(url: str) -> urllib.request.Request:
    """Those in the URL, which pip takes too. They do not follow a redirect."""
    request = urllib.request.Request(re.sub(r"://[^/]*@", "://", url, count=1))
    if found := re.match(r"https?://([^/]*)@", url):
        secret = base64.b64encode(urllib.parse.unquote_to_bytes(found[1])).decode()
        request.add_unredirected_header("Authorization", f"Basic {secret}")
    return request


def fetch(index: str) -> Table:
    listing = read_page(f"{index.rstrip('/')}/torch/")
    table: Table = {}
    wheels = sorted(
        set(_WHEEL.findall(listing)), key=lambda each: (release_of(each[0]), int(each[1]), each[2:])
    )
    for release, minor, abi, tag in wheels:
        if (platform := platform_of_tag(tag)) and release_of(release) >= (1, 9):
            pythons = table.setdefault(release, {}).setdefault(platform, [])
            python = f"3.{minor}t" if abi.endswith("t") else f"3.{minor}"
            if python not in pythons:
                pythons.append(python)
    if not table:
        raise UsageError("the index lists no torch wheel")
    return table


def _pythons(listed: list[object]) -> list[str]:
    """Raises ValueError for anything but versions."""
    return sorted(map(str, listed), key=release_of)


def platform_of_tag(tag: str) -> str | None:
    machine = re.search("x86_64|amd64|aarch64|arm64", tag)
    if not machine:
        return None
    if "macos" in tag:
        system = "macos"
    elif tag.startswith("win"):
        system = "windows"
    else:
        system = "linux"
    return f"{system}-{machine[0].replace('amd64', 'x86_64')}"


def render(table: Table) -> str:
    lines = [f'"{release}": {json.dumps(platforms, sort_keys=True)}' for release, platforms in table.items()]
    return f'{MARK} "releases": {{\n' + ",\n".join(lines) + "\n}}\n"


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
