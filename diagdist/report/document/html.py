"""The report as one HTML file, with no script and nothing to fetch."""

from collections.abc import Iterable
from html import escape

from diagdist.report.document import build, chart
from diagdist.report.document.blocks import (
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
from diagdist.report.model import Report
from diagdist.report.sanitize import one_line, plain

_HEAD = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>diagdist report</title>
<style>
:root { color-scheme: light dark; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem; }
h2 { margin-top: 2rem; font-size: 1.2rem; }
code, pre { font: 13px/1.45 ui-monospace, Consolas, monospace; }
code { overflow-wrap: anywhere; }
td:first-child code { overflow-wrap: normal; white-space: nowrap; }
pre { background: #8881; border: 1px solid #8884; border-radius: 6px; padding: .7rem; overflow-x: auto; }
pre.text { white-space: pre-wrap; overflow-wrap: anywhere; }
table { border-collapse: collapse; margin: .8rem 0; }
th, td { border: 1px solid #8884; padding: .25rem .6rem; text-align: left; vertical-align: top; }
details { border-top: 1px solid #8884; padding: .5rem 0; }
summary { cursor: pointer; font-weight: 600; }
.pass { color: light-dark(#176f2c, #56d364); }
.warn { color: light-dark(#8a5a00, #e3b341); }
.fail, .error { color: light-dark(#c21f2b, #ff7b72); }
.skip { color: #888; }
svg { width: 100%; font: 12px system-ui, sans-serif; }
</style>
"""


def render(report: Report) -> str:
    return f"{_HEAD}<body>\n{_blocks(build.layout(report))}\n</body>\n</html>\n"


def _blocks(blocks: Iterable[Block]) -> str:
    return "\n".join(map(_block, blocks))


def _block(block: Block) -> str:
    if isinstance(block, Field):
        return _blocks(unlabelled(block))
    if isinstance(block, Calls):
        return f"{_block(as_table(block))}\n{chart.svg(block)}"
    if isinstance(block, Heading):
        return f"<h{block.level - 1}>{_line(block.line)}</h{block.level - 1}>"
    if isinstance(block, Verbatim):
        return f'<pre class="{block.language}">{escape(plain(block.text))}</pre>'
    if isinstance(block, Table):
        rows = ["".join(f"<th>{_line((title,))}</th>" for title in block.header)]
        rows += ["".join(f"<td>{_line(cell)}</td>" for cell in row) for row in block.rows]
        return "<table>\n" + "".join(f"<tr>{row}</tr>\n" for row in rows) + "</table>"
    if isinstance(block, Folded):
        return f"<details><summary>{escape(one_line(block.title))}</summary>\n{_blocks(block.blocks)}\n</details>"
    return f"<p>{_line(block.line)}</p>"


def _line(line: Line) -> str:
    parts = []
    for span in spans(line):
        if isinstance(span, Code):
            parts.append(f"<code>{escape(span.text)}</code>")
        elif isinstance(span, Strong):
            parts.append(f'<strong class="{escape(span.tone)}">{escape(span.text)}</strong>')
        elif isinstance(span, Link):
            parts.append(f'<a href="{escape(span.text)}">{escape(span.text)}</a>')
        else:
            parts.append(escape(span))
    return "".join(parts)
