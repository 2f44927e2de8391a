"""Find the literal text that every match of a regular expression must contain, and search for many such at once."""

import functools
import re
from collections.abc import Iterator, Sequence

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
_BLOB_END = 5000  # bytes
_DIGITS = b"0123456789"
_MAX_WORDS, _MAX_WORD = 100_000, 200  # that are remembered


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


def shapes_of(data: bytes) -> bytes:
    """Its distinct lines, without their digits."""
    return b"\n".join(set(data.translate(None, _DIGITS).split(b"\n"))) + b"\n"


class LiteralSearch:
    """A log repeats itself but for its numbers. So the texts are first sought in its shapes, which have no digits."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._texts = [text.encode() for text in texts]
        self._shapes = [text.translate(None, _DIGITS) for text in self._texts]
        self._longest_words = [max(shape.split(), key=len, default=b"") for shape in self._shapes]
        self._known_words: set[bytes] = set()
        self._telling_words: dict[bytes, list[int]] = {}  # with the numbers of the texts
        self._in_shape = functools.lru_cache(maxsize=2048)(self._find_in_shape)

    def numbers_in(self, text: str) -> list[int]:
        """In order, the numbers of those that the text has."""
        data = text.encode(errors="replace")
        return [
            number for number in self._in_shape(data.translate(None, _DIGITS)) if self._texts[number] in data
        ]

    def positions_in(self, data: bytes) -> list[int]:
        """In order, where they begin in many lines."""
        positions: list[int] = []
        for text in self.candidates_in(shapes_of(data)):
            position = data.find(text)
            while position >= 0:
                positions.append(position)
                position = data.find(text, position + len(text))
        return sorted(positions)

    def candidates_in(self, shapes: bytes) -> list[bytes]:
        """The texts that lines of these shapes may have."""
        numbers = self._with_a_word_in({b"", *shapes.split()})
        return [self._texts[number] for number in numbers if self._shapes[number] in shapes]

    def _with_a_word_in(self, words: set[bytes]) -> set[int]:
        """The texts whose longest word is part of one of these. A log soon runs out of new words."""
        if len(self._known_words) > _MAX_WORDS:
            self._known_words, self._telling_words = set(), {}
        new = words - self._known_words
        # Of a blob with no space in it, only the ends can belong to a message.
        ends = {word: word[:_BLOB_END] + word[-_BLOB_END:] for word in new if len(word) > 2 * _BLOB_END}
        joined = b" ".join([*(new - ends.keys()), *ends.values()])
        for number, own in enumerate(self._longest_words):
            for word in new if own in joined else ():
                if own in ends.get(word, word):
                    self._telling_words.setdefault(word, []).append(number)
        self._known_words.update(word for word in new if len(word) <= _MAX_WORD)
        found = {
            number for word in words & self._telling_words.keys() for number in self._telling_words[word]
        }
        for word in new - self._known_words:
            self._telling_words.pop(word, None)
        return found

    def _find_in_shape(self, shape: bytes) -> list[int]:
        return [number for number, own in enumerate(self._shapes) if own in shape]
