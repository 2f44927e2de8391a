"""A running job's overview as a table, with like ranks in one line."""

import statistics
from collections.abc import Hashable, Sequence
from pathlib import PureWindowsPath  # which splits at either kind of slash

from rich.text import Text

from diagdist.model.overview import Overview, Row
from diagdist.report.sanitize import one_line
from diagdist.report.wording import abbreviate, counted, name_ranks, size_of

_HEADER = ("", "State", "Line", "Calls/s", "Waiting", "Memory")
_STYLES = {
    "stuck": "bold red",
    "stopped": "bold red",
    "failed": "bold red",
    "waiting": "yellow",
    "exited": "dim",
}
_MAX_LINES = 30


def render(overview: Overview, width: int) -> list[Text]:
    hosts = {row.host for row in overview.rows}
    facts = [f"running for {_duration(overview.seconds)}"]
    if overview.world_size:
        facts.append(f"{counted(overview.world_size, 'rank')}")
    if len(hosts) > 1:
        facts.append(counted(len(hosts), "host"))
    if overview.restarts:
        facts.append(counted(overview.restarts, "restart"))
    title = f"Job {overview.pid}: {', '.join(facts)}"
    lines = [Text(title, "bold"), Text(one_line(overview.command, width), "dim")]
    lines += _table(_alike(overview.rows), width, with_hosts=len(hosts) > 1)
    if unseen := set(range(overview.world_size)) - {row.rank for row in overview.rows}:
        lines.append(
            Text(f"Nothing is known here of {name_ranks(rank for rank in unseen if rank is not None)}.")
        )
    if overview.verdict:
        lines.append(Text(f"Reported: {one_line(overview.verdict)}", "bold red"))
    return lines


def _alike(rows: Sequence[Row]) -> list[list[Row]]:
    """Ranks at work are each somewhere else at any moment, so they are told apart by how much they wait."""
    groups: dict[Hashable, list[Row]] = {}
    for row in sorted(rows, key=lambda row: (row.rank is None, row.rank)):
        is_stepping = row.state == "working" and not row.still_for
        key = (row.waiting_share or 0) >= 0.3 if is_stepping else _line(row)
        groups.setdefault((row.rank is None, row.state, row.detail, key), []).append(row)
    found = list(groups.values())
    return found if len(found) <= _MAX_LINES else sorted(found, key=len)[:_MAX_LINES]


def _table(groups: Sequence[Sequence[Row]], width: int, with_hosts: bool) -> list[Text]:
    if not groups:
        return [Text("No process of the job has imported torch yet.")]
    table = [_HEADER, *(_cells(rows) for rows in groups)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    widths[2] = max(min(widths[2], width - sum(widths) + widths[2] - 2 * len(widths)), 12)
    lines = []
    for cells, rows in zip(table, [(), *groups], strict=True):
        line = Text()
        for column, (cell, room) in enumerate(zip(cells, widths, strict=True)):
            text = cell[:room].ljust(room) if column < 3 else cell.rjust(room)
            line.append(f"{text}  ", _STYLES.get(rows[0].state, "") if rows and column == 1 else "")
        line.rstrip()
        line.stylize("" if rows else "bold")
        lines.append(line)
        hosts = f"on {abbreviate(list(dict.fromkeys(row.host for row in rows)), 3)}" if with_hosts else ""
        if rows and (note := ", ".join(filter(None, [one_line(rows[0].detail), hosts]))):
            lines.append(Text(" " * (widths[0] + 2) + one_line(note, max(width - widths[0] - 2, 30)), "dim"))
    return lines


def _cells(rows: Sequence[Row]) -> tuple[str, ...]:
    ranks = [row.rank for row in rows if row.rank is not None]
    who = name_ranks(ranks) if ranks else abbreviate([row.process for row in rows], 2)
    state, still_for = rows[0].state, min(row.still_for for row in rows)
    if still_for >= 2 and state not in ("exited", "failed"):
        state += f" {_duration(still_for)}"
    rates = [row.calls_a_second for row in rows if row.calls_a_second is not None]
    shares = [row.waiting_share for row in rows if row.waiting_share is not None]
    memory = [row.memory for row in rows if row.memory]
    cells = (
        who,
        state,
        statistics.mode(map(_line, rows)),
        f"{statistics.mean(rates):.1f}" if rates else "-",
        f"{statistics.mean(shares):.0%}" if shares else "-",
        size_of(max(memory)) if memory else "-",
    )
    return tuple(one_line(cell, 80) for cell in cells)


def _line(row: Row) -> str:
    site = row.site
    return f"{PureWindowsPath(site.file).name}:{site.line} {site.function}" if site else "-"


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
