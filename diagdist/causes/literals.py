"""Find the literal text that every match of a regular expression must contain, and search for many such at once.

The library is written in Rust, which needs a system library that Wine 8 lacks. There, each text is searched for in turn.
"""

import functools
import re
from collections.abc import Iterable, Iterator, Sequence

_TOKEN = re.compile(
    r"""
      (?P<repeat> (?: [*+?] | \{ \d* ,? \d* \} ) [?+]? )
    | (?P<open> \( (?: \? (?: : | P<\w+> | <?[=!] | [^)]*?[:)] ) )? )
    | (?P<other> \[ \^? \]? (?: \\. | [^\]] )* \] | \\ (?: x\w\w | u\w{4} | U\w{8} | N\{.*?\} | \d+ | [A-Za-z] ) | [.^$] )
    | (?P<close> \) )
    | (?P<bar> \| )
    | \\? (?P<character> . )
    """,
    re.VERBOSE | re.DOTALL,
)
try:
    from ahocorasick_rs import BytesAhoCorasick, Implementation

    HAS_AUTOMATON = True
except ImportError:
    HAS_AUTOMATON = False


@functools.cache
def literals(pattern: re.Pattern[str]) -> list[str]:
    """Texts of which every match contains at least one."""
    return _of_group(_TOKEN.finditer(pattern.pattern))


def _of_group(tokens: Iterator[re.Match[str]]) -> list[str]:
    """Reads up to the group's end. Each of its branches gives its longest text."""
    found: list[str] = []
    items: list[str | list[str]] = []  # of this branch: characters, and the texts of everything else
    for token in tokens:
        if token["close"]:
            break
        if token["bar"]:
            found, items = found + _longest(items), []
        elif token["open"]:
            inner = [""] if token["open"].endswith(")") else _of_group(tokens)
            items.append([""] if token["open"].endswith(("=", "!")) else inner)
        elif token["repeat"]:
            items[-1] = [""]
        else:
            items.append(token["character"] or [""])
    return found + _longest(items)


def _longest(items: list[str | list[str]]) -> list[str]:
    options, run = [[""]], ""
    for item in items:
        run = run + item if isinstance(item, str) else ""
        options.append([run] if isinstance(item, str) else item)
    return max(options, key=lambda texts: min(map(len, texts)))


class LiteralSearch:
    def __init__(self, texts: Sequence[str], is_for_bulk: bool = False) -> None:
        """An automaton for bulk takes longer to build, and searches faster."""
        self._needles = [text.encode() for text in texts]
        self._automaton = None
        if HAS_AUTOMATON:
            self._automaton = BytesAhoCorasick(
                self._needles, implementation=Implementation.DFA if is_for_bulk else None
            )

    def numbers_in(self, text: str) -> list[int]:
        """In order, the numbers of those that the text has."""
        data = text.encode(errors="replace")
        if not self._automaton:
            return [number for number, needle in enumerate(self._needles) if needle in data]
        return sorted({found[0] for found in self._automaton.find_matches_as_indexes(data, overlapping=True)})

    def positions_in(self, data: bytes) -> Iterable[int]:
        """In order, where they begin. Of several that overlap, some may be left out."""
        if not self._automaton:
            present = (re.escape(needle) for needle in self._needles if needle in data)
            return sorted(found.start() for pattern in present for found in re.finditer(pattern, data))
        return (found[1] for found in self._automaton.find_matches_as_indexes(data))
