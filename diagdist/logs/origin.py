"""Which rank and host a line or a file belongs to."""

import re

_HOST = r"([A-Za-z][\w.-]{0,80})"
# What launchers put in front of a line. The last one before the text counts: ranks can share a line.
_RANK_TAG = re.compile(r"\[rank ?(\d{1,6})\]:|\[\d+,(\d{1,6})\]<std|\(\w+ rank=(\d{1,6}) ", re.IGNORECASE)
_LOCAL_TAG = re.compile(r"\[(?:default|trainer)(\d{1,6})\]:|^ {0,5}(\d{1,6}): ")
_RANK_IN_TEXT = re.compile(
    r"\[(?:PG .{0,60})?Rank (\d{1,6})\]"
    r"|\b(?:local_rank: |rank=|for rank |on rank: |[Pp]rocess (?=\d+ terminated))(\d{1,6})\b|\[(\d{1,6})\] is setting up"
)
_RANK_IN_PATH = re.compile(
    r"(?:rank|worker|task)[-_.]?(\d{1,6})(?!\d)|attempt_\d+[\\/](\d{1,6})[\\/]", re.IGNORECASE
)
_HOST_IN_LINE = re.compile(
    rf"(?<![\w.-]){_HOST}:\d+:\d+ \[\d+\] |srun: error: {_HOST}: task"
    rf"|^{_HOST} +\| |^\[pod/{_HOST}/|^([a-z][a-z.-]*\d[\w.-]*): |\bip=([\d.]+)\)"
)


def _last(pattern: re.Pattern[str], text: str) -> str | None:
    found = [group for match in pattern.finditer(text) for group in match.groups() if group]
    return found[-1] if found else None


def tagged_rank(prefix: str) -> int | None:
    found = _last(_RANK_TAG, prefix) or _last(_LOCAL_TAG, prefix)
    return int(found) if found else None


def is_uncaught(prefix: str) -> bool:
    """torch adds this tag only in its hook for uncaught exceptions."""
    return bool(re.search(r"\[rank\d+\]: $", prefix))


def named_rank(text: str) -> int | None:
    found = _RANK_IN_TEXT.search(text)
    return int(next(filter(None, found.groups()))) if found else None


def rank_of_file(name: str) -> int | None:
    found = _last(_RANK_IN_PATH, "/".join(re.split(r"[\\/]", name)[-3:]))
    return int(found) if found else None


def host(line: str) -> str | None:
    return _last(_HOST_IN_LINE, line[:300])
