"""The report as one HTML file, with no script and nothing to fetch."""

from collections.abc import Iterable
from html import escape

from diagdist.model.report import Report, Timeline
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
    describe_call,
    spans,
    unlabelled,
)
from diagdist.report.sanitize import one_line, plain
from diagdist.report.wording import name_ranges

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
_WIDTH, _LEFT, _RIGHT, _LANE = 960, 150, 800, 64
_LABEL_WIDTH = 110


def render(report: Report) -> str:
    return f"{_HEAD}<body>\n{_blocks(layout.document(report))}\n</body>\n</html>\n"


def _blocks(blocks: Iterable[Block]) -> str:
    return "\n".join(map(_block, blocks))


def _block(block: Block) -> str:
    if isinstance(block, Field):
        return _blocks(unlabelled(block))
    if isinstance(block, Calls):
        return f"{_block(as_table(block))}\n{_chart(block)}"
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


def _chart(chart: Calls) -> str:
    """The calls keep their order in time, and are spaced evenly: a hang's last calls are microseconds apart."""
    rows = sorted({call.row for timeline in chart.timelines for call in timeline.calls})
    step = (_RIGHT - _LEFT) / max(len(rows) - 1, 1)
    places = {row: _LEFT + 50 + number * min(step, 2 * _LABEL_WIDTH) * 0.9 for number, row in enumerate(rows)}
    start = min((call.at for timeline in chart.timelines for call in timeline.calls if call.at), default=0)
    height = _LANE * len(chart.timelines) + 10
    parts = [
        f'<svg viewBox="0 0 {_WIDTH} {height}" fill="currentColor" role="img" aria-label="Timelines of the ranks">'
    ]
    if chart.first_difference in places:
        x = places[chart.first_difference] - _LABEL_WIDTH / 2
        parts.append(
            f'<rect class="fail" x="{x:.0f}" width="{_LABEL_WIDTH}" height="{height}" opacity=".12"/>'
        )
    for number, timeline in enumerate(chart.timelines):
        parts += _lane(timeline, _LANE * number + 36, places, start)
    return "\n".join([*parts, "</svg>"])


def _lane(timeline: Timeline, y: int, places: dict[int, float], start: float) -> list[str]:
    parts = [
        f'<text y="{y + 4}" font-weight="600">{escape(one_line(name_ranges(timeline.ranks), 24))}</text>',
        f'<rect x="{_LEFT}" y="{y}" width="{_WIDTH - _LEFT}" height="1" opacity=".3"/>',
    ]
    for call in timeline.calls:
        x, tone = round(places[call.row]), "pass" if call.is_finished else "warn"
        if not call.is_finished:
            parts.append(
                f'<rect class="warn" x="{x}" y="{y - 3}" width="{_WIDTH - x}" height="7" opacity=".5"/>'
            )
        title = escape(one_line(describe_call(call)))
        parts.append(f'<circle class="{tone}" cx="{x}" cy="{y}" r="6"><title>{title}</title></circle>')
        parts.append(
            f'<text x="{x}" y="{y - 12}" text-anchor="middle">{escape(one_line(call.name, 20))}</text>'
        )
        if call.at:
            parts.append(
                f'<text class="skip" x="{x}" y="{y + 21}" text-anchor="middle">+{call.at - start:.3f} s</text>'
            )
    return parts
