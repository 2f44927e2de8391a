"""Draw the ranks' timelines as SVG: a dot for each call, and a bar for as long as a rank waits."""

from html import escape

from diagdist.report.document.blocks import Calls, describe_call
from diagdist.report.model import Timeline
from diagdist.report.sanitize import one_line
from diagdist.report.wording import name_ranges

_WIDTH, _LEFT, _RIGHT, _LANE = 960, 150, 800, 64
_LABEL_WIDTH = 110


def svg(chart: Calls) -> str:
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
