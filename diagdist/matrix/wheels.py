"""Which torch releases have a wheel for which platform and Python."""

import base64
import http.client
import json
import re
import urllib.parse
import urllib.request
from pathlib import Path

from diagdist import files
from diagdist.errors import UsageError
from diagdist.matrix.values import release_of

NAME = "torch-wheels.json"
MARK = '{"from": "diagdist matrix refresh",'
MAX_INDEX_BYTES = 32 * 2**20
_RELEASE = r"\d{1,2}\.\d{1,2}\.\d{1,2}"
_WHEEL = re.compile(rf"torch-({_RELEASE})(?:\+[\w.]+)?(?:-\d+)?-cp3(\d+)-(\w+)-([\w.]+)\.whl")

Table = dict[str, dict[str, list[str]]]  # release, platform, Pythons


def load(folder: Path) -> Table:
    """The shipped table, updated by the one in `folder` if `matrix refresh` wrote one."""
    table: Table = json.loads((Path(__file__).parents[1] / "model" / NAME).read_text(encoding="ascii"))[
        "releases"
    ]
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
