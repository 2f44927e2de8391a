"""The one place where a report is made fit to share: it is cut down to what it cites, and then names and secrets go.

Names come from this machine and from the report's own text, such as /home/NAME in a stack. Each gets
a stand-in (user-1, host-2, ip-3) that is the same throughout the report.
"""

import builtins
import contextlib
import dataclasses
import functools
import getpass
import ipaddress
import itertools
import os
import re
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from diagdist.model.report import Change, Report
from diagdist.report import cited, secrets
from diagdist.report.sanitize import plain

HIDDEN = "REDACTED"
SECRET_PREFIX = "DIAGDIST_SECRET_"  # the value of such a variable is hidden, whatever it looks like
_COMMENT_OR_STRING = re.compile(r'#.*|"[^"\n]*"')
# Fields that hold ids and catalogue text, never anything from the machine.
_KEPT = (
    "id",
    "status",
    "cause",
    "due_to",
    "hook",
    "causes",
    "diagdist",
    "command",
    "expected",
    "fixed",
    "kind",
    "action",
    "hidden",
    "any_error",
    "passed_tests",
    "conditions",
    "condition",
)
_VERSIONS = ("packages", "torch", "python", "os")


@dataclass(frozen=True)
class Identity:
    users: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()
    homes: tuple[str, ...] = ()
    secrets: tuple[str, ...] = ()


def this_machine() -> Identity:
    """Without a name look-up, which can hang."""

    def values(names: str) -> list[str]:
        return [value.strip() for name in names.split() if (value := os.environ.get(name))]

    users = values("USER LOGNAME USERNAME SUDO_USER SLURM_JOB_USER")
    with contextlib.suppress(KeyError, OSError, ImportError):
        users.append(getpass.getuser())
    hosts = values("HOSTNAME COMPUTERNAME USERDOMAIN USERDNSDOMAIN SLURMD_NODENAME SLURM_SUBMIT_HOST")
    hosts += [
        value.partition(":")[0]
        for value in values("MASTER_ADDR PET_MASTER_ADDR PET_RDZV_ENDPOINT PET_LOCAL_ADDR")
    ]
    homes = [os.path.expanduser("~"), *values("HOME USERPROFILE")]
    return Identity(tuple(users), (socket.gethostname(), *hosts), tuple(homes), tuple(_secret_variables()))


def _secret_variables() -> Iterator[str]:
    for name, value in os.environ.items():
        is_declared = name.startswith(SECRET_PREFIX) and len(value) > 3
        if is_declared or (secrets.SECRET_NAME.search(name.upper()) and _could_be_secret(value)):
            yield value
        yield from filter(_could_be_secret, re.findall(r"://[^\s/:]*:(\S+)@", value))


def _could_be_secret(value: str) -> bool:
    """To hide a setting such as `1` or `disabled` wherever it stands would only destroy evidence."""
    is_setting = re.fullmatch(r"[\d.]{,7}|[a-z]{,8}|\S{,5}", value)
    return not is_setting and not (os.path.isabs(value) and os.path.exists(value))


def _known_secrets(identity: Identity, command: Sequence[str]) -> list[str]:
    """Also as they look in a URL, in Python's quotes, and on one line."""
    values = [*identity.secrets, *filter(_could_be_secret, cited.secret_values(command))]
    forms = [
        (value, quote(value, safe="", errors="replace"), repr(value)[1:-1], " ".join(value.split()))
        for value in values
    ]
    lines = [line for value in values for line in value.splitlines() if len(line) > 15]
    return [form for form in (*itertools.chain(*forms), *lines) if form]


def secret_hider(command: Sequence[str] = ()) -> Callable[[str], str]:
    """For text on a terminal, which may be a public log. Names and addresses stay."""
    return Redactor(Identity(secrets=tuple(_known_secrets(this_machine(), command))), "").without_secrets


def without_secrets(report: Report) -> Report:
    hide = functools.cache(secret_hider(cited.command_of(report)))
    hidden: Report = _rewrite(report, lambda text, _: hide(text), kept=(*_KEPT, "fixes", "reproducer"))
    return hidden


def redact(report: Report, identity: Identity | None = None, with_output: bool = False) -> Report:
    identity = identity or this_machine()
    identity = dataclasses.replace(
        identity, secrets=tuple(_known_secrets(identity, cited.command_of(report)))
    )
    texts: list[str] = []
    _rewrite(report, lambda text, _: texts.append(plain(text)) or text)  # type: ignore[func-returns-value]
    redactor = Redactor(identity, "\n".join(texts), _named_hosts(report))

    @functools.cache
    def clean(text: str, field: str) -> str:
        if field == "source":  # a name may also be one of the script's own
            return _COMMENT_OR_STRING.sub(lambda found: redactor.clean(found[0]), plain(text))
        return redactor.clean(cited.without_arguments(text), addresses=field not in _VERSIONS)

    redacted: Report = _rewrite(cited.only_cited(report, with_output), clean)
    return dataclasses.replace(redacted, redactions=(report.redactions or 0) + redactor.count)


def _named_hosts(report: Report) -> Iterator[str]:
    for cell in report.cells:
        yield from _named_hosts(cell)
    yield from report.hosts
    yield from (result.host for result in report.results if result.host)
    yield from (state.host for result in report.results for state in result.evidence if state.host)
    changed = [
        {change.name: value} for change in report.changes or () for value in (change.before, change.after)
    ]
    for variables in (
        *changed,
        report.environment.variables,
        *(result.variables for result in report.results),
    ):
        for name, value in variables.items():
            if name.endswith(("_ADDR", "_ENDPOINT", "_COMM_ID")):
                yield value.strip().rpartition("/")[2].partition(":")[0]


def _rewrite(
    value: Any, change: Callable[[str, str], str], field: str = "", kept: Sequence[str] = _KEPT
) -> Any:
    """A copy in which `change(text, field name)` has replaced every string."""
    if field in kept:
        return value
    if isinstance(value, Change) and value.kind == "package":
        return value
    if (
        isinstance(value, Change)
        and value.kind == "environment"
        and secrets.SECRET_NAME.search(value.name.upper())
    ):
        value = dataclasses.replace(value, before=HIDDEN, after=HIDDEN)
    if isinstance(value, str):
        return change(value, field)
    if isinstance(value, tuple):
        if value and isinstance(value[0], int):  # there can be a million ranks
            return value
        return tuple(_rewrite(item, change, field, kept) for item in value)
    if isinstance(value, dict):
        return {
            change(key, field): HIDDEN
            if field == "variables" and item and secrets.SECRET_NAME.search(key.upper())
            else _rewrite(item, change, field, kept)
            for key, item in value.items()
        }
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {
            f.name: _rewrite(getattr(value, f.name), change, f.name, kept) for f in dataclasses.fields(value)
        }
        return dataclasses.replace(value, **fields)
    return value


class Redactor:
    def __init__(self, identity: Identity, everything: str, more_hosts: Iterable[str] = ()) -> None:
        """`everything` is all of the text that will be cleaned."""
        self._taken = set(re.findall(r"\b(?:user|host|ip)-\d+", everything))
        self._stand_ins: dict[tuple[str, str], str] = {}
        self._numbers = {kind: itertools.count(1) for kind in ("user", "host", "ip")}
        homes = [home.rstrip("/\\") for home in identity.homes]
        homes = [home for home in homes if len(re.findall(r"[\\/]", home)) > 1]  # not /root
        users = [
            *identity.users,
            *(re.split(r"[\\/]", home)[-1] for home in homes),
            *_found(secrets.USERS, everything),
        ]
        hosts = [
            host
            for host in (*identity.hosts, *more_hosts, *_found(secrets.NODES, everything))
            if _is_personal(host)
        ]
        self._hidden: set[str] = set()
        self._secrets = _any_of(identity.secrets, "{}")
        self._homes = _any_of([*homes, *(home.replace("\\", "/") for home in homes)], r"(?:{})(?![\w-])")
        # A domain goes with its host, and a host's first label is enough to know it by.
        labels = (
            host.partition(".")[0]
            for host in hosts
            if re.search(r"\d|-", host.partition(".")[0]) or host in identity.hosts
        )
        self._hosts = _any_of(
            [*hosts, *filter(_is_personal, labels)], r"(?<![^\W_])(?:{})(?![^\W_])(?:\.[a-z][a-z0-9-]*)*"
        )
        personal = list(filter(_is_personal, (user.rstrip(".") for user in users)))
        words = _words_of_code(everything)
        of_code = [user for user in personal if user.lower() in words]
        self._users_in_paths = _any_of(of_code, r"(?<=[\\/])(?<!-packages.)(?:{})(?=[\\/])")
        self._users = _any_of(
            (user for user in personal if user.lower() not in words), r"(?<![^\W_])(?:{})(?![^\W_])"
        )

    @property
    def count(self) -> int:
        """Of the different things that have been hidden."""
        return len(self._stand_ins) + len(self._hidden)

    def clean(self, text: str, addresses: bool = True) -> str:
        text = self.without_secrets(plain(text))
        text = self._homes.sub(self._home, text)
        text = self._without_users_in_context(text)
        text = self._hosts.sub(lambda found: self._stand_in("host", found[0].partition(".")[0]), text)
        text = secrets.URL_HOST.sub(self._server, text)
        text = self._users.sub(lambda found: self._stand_in("user", found[0]), text)
        text = self._users_in_paths.sub(lambda found: self._stand_in("user", found[0]), text)
        return secrets.ADDRESS.sub(self._address, text) if addresses else text

    def without_secrets(self, text: str) -> str:
        pieces, done = [], 0
        for start, end in sorted(
            [*(found.span() for found in self._secrets.finditer(text)), *secrets.find(text)]
        ):
            if start >= done:
                pieces += [text[done:start], HIDDEN]
                self._hidden |= {text[start:end]} - {HIDDEN}
            done = max(done, end)
        return "".join([*pieces, text[done:]])

    def _home(self, found: re.Match[str]) -> str:
        self._hidden.add("~")
        return "~"

    def _without_users_in_context(self, text: str) -> str:
        matches = (found for pattern in secrets.USERS for found in pattern.finditer(text))
        pieces, done = [], 0
        for start, name in sorted((found.start(1), found[1].rstrip(".")) for found in matches):
            if start >= done and _is_personal(name):
                pieces += [text[done:start], self._stand_in("user", name)]
                done = start + len(name)
        return "".join([*pieces, text[done:]])

    def _server(self, found: re.Match[str]) -> str:
        return (found[1] or "") + self._stand_in("host", found[2]) if _is_personal(found[2]) else found[0]

    def _address(self, found: re.Match[str]) -> str:
        text, (start, end) = found.string, found.span()
        before = text[max(start - 100, 0) : start].rpartition("\n")[2]
        is_version = secrets.BEFORE_A_VERSION.search(before) or secrets.AFTER_A_VERSION.match(text, end)
        if is_version and not re.match(r":\d|<\d", text[end : end + 2]):
            return found[0]
        try:
            address = ipaddress.ip_address(found[0])
        except ValueError:
            return found[0]
        return (
            found[0] if address.is_loopback or address.is_unspecified else self._stand_in("ip", str(address))
        )

    def _stand_in(self, kind: str, name: str) -> str:
        key = kind, name.lower()
        if key not in self._stand_ins:
            free = (text for number in self._numbers[kind] if (text := f"{kind}-{number}") not in self._taken)
            self._stand_ins[key] = next(free)
        return self._stand_ins[key]


def _found(patterns: Iterable[re.Pattern[str]], text: str) -> list[str]:
    matches = (found for pattern in patterns for found in pattern.finditer(text))
    return list(dict.fromkeys(name for found in matches for name in found.groups() if name))


def _words_of_code(text: str) -> set[str]:
    """The names of packages, modules and functions. A user who has such a name is hidden only in paths."""
    found = re.findall(r"-packages[\\/](\w+)|(?<!\w)(\w+)\.py\b|, line \d+,? in (\w+)|\bimport (\w+)", text)
    found += re.findall(r"(?<![\w./\\@-])(?:torch|np|self|[a-z]{1,4})\.(\w+)\(|\s([a-z]{2,4})_[a-z]", text)
    return {*dir(builtins), *(word.lower() for words in found for word in words if word)}


def _is_personal(name: str) -> bool:
    return bool(name) and not secrets.GENERIC.fullmatch(name)


def _any_of(words: Iterable[str], template: str) -> re.Pattern[str]:
    longest_first = sorted(set(words), key=lambda word: (-len(word), word))
    return re.compile(
        template.format("|".join(map(re.escape, longest_first))) if longest_first else "(?!)", re.IGNORECASE
    )
