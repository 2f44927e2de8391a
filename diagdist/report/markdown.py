"""The report as GitHub Markdown that fits one comment."""

import html
import re
from collections.abc import Sequence

from diagdist.model.report import Report
from diagdist.report import layout
from diagdist.report.blocks import (
    Block,
    Calls,
    Code,
    Field,
    Folded,
    Heading,
    Line,
    Link,
    Strong,
    Table,
    Verbatim,
    as_table,
    spans,
    unlabelled,
)
from diagdist.report.sanitize import one_line, plain

MAX_BYTES = 60_000  # GitHub takes 65,536 characters, and does not say how it counts them
_LOG_LIMITS = (None, 8000, 2000, 500, 0)
_CUT = "\n_{} to fit a GitHub comment. The JSON report holds everything._\n"


def render(report: Report, max_bytes: int = MAX_BYTES) -> str:
    for limit in _LOG_LIMITS:
        blocks = layout.document(report, limit)
        note = "" if limit is None else _CUT.format("Logs were shortened" if limit else "Logs were left out")
        if len((text := write(blocks) + note).encode()) <= max_bytes:
            return text
    note, kept = _CUT.format("Logs and some sections were left out"), []
    room = max_bytes - len(note)
    for text in map(_block, blocks):
        if (size := len(text.encode()) + 2) <= room:
            kept.append(text)
            room -= size
    return "\n\n".join(kept) + "\n" + note


def write(blocks: Sequence[Block]) -> str:
    return "\n\n".join(filter(None, map(_block, blocks))) + "\n"


def _block(block: Block) -> str:
    if isinstance(block, Field):
        return "\n\n".join(map(_block, unlabelled(block)))
    if isinstance(block, Calls):
        return _block(as_table(block))
    if isinstance(block, Heading):
        return f"{'#' * block.level} {_line(block.line)}"
    if isinstance(block, Verbatim):
        text = plain(block.text).rstrip("\n")
        fence = "`" * max(3, _longest_ticks(text) + 1)
        return f"{fence}{block.language}\n{text}\n{fence}"
    if isinstance(block, Table):
        rows = [[_line((title,)) for title in block.header], ["---"] * len(block.header)]
        rows += [[_line(cell) for cell in row] for row in block.rows]
        return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in rows)
    if isinstance(block, Folded):
        title = _unlinked(html.escape(one_line(block.title), quote=False))
        return f"<details><summary>{title}</summary>\n\n{write(block.blocks)}\n</details>"
    # What would start a list or a rule at the beginning of a line.
    return re.sub(r"^(\d*)([-+=]|(?<=\d)[.)](?= |$))", r"\1\\\2", _line(block.line))


def _line(line: Line) -> str:
    parts: list[str] = []
    for span in spans(line):
        if isinstance(span, Code):
            ticks = "`" * (_longest_ticks(span.text) + 1)
            padding = " " if "`" in span.text else ""
            apart = " " if parts and parts[-1].endswith("`") else ""
            parts.append(f"{apart}{ticks}{padding}{span.text}{padding}{ticks}")
        elif isinstance(span, Strong):
            parts.append(f"**{_prose(span.text)}**")
        else:
            parts.append(f"<{span.text}>" if isinstance(span, Link) else _prose(span))
    return "".join(parts).strip()


def _prose(text: str) -> str:
    text = re.sub(
        r"[\\`*\[\]~$]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])|^\s*#", lambda m: f"{m[0][:-1]}\\{m[0][-1]}", text
    )
    return _unlinked(html.escape(text, quote=False))


def _unlinked(text: str) -> str:
    """GitHub finds mentions, issue numbers and addresses after unescaping, so break them with a zero width."""
    return re.sub(r"@|#(?=\d)|(?<=\w):(?=//\w)|\bwww(?=\.)|\bGH-(?=\d)", r"\g<0>&#8203;", text)


def _longest_ticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
