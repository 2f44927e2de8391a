"""Put together the bundles that `diagdist run` saved on the nodes of one job."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from diagdist.blame import verdicts
from diagdist.blame.evidence import Evidence
from diagdist.errors import UsageError
from diagdist.model.report import NodeView, RankState, Report, Result
from diagdist.recorder import packing
from diagdist.report import bundle, loading
from diagdist.report.wording import counted, name_ranks

_MAX_DEPTH = 3


def find(paths: Sequence[str]) -> dict[Path, Report]:
    """The reports among these paths that hold a node's view, by the file that each is in."""
    files: list[Path] = []
    for path in map(Path, paths):
        if path.is_dir():
            for depth in range(_MAX_DEPTH):
                found_here = path.glob("*/" * depth + loading.REPORT)
                files += [file for file in found_here if bundle.EARLIER not in file.relative_to(path).parts]
            files += path.glob("*.zip")
        elif path.suffix in (".json", ".zip"):
            files.append(path)
    found = {}
    for file in sorted(files):
        try:
            report = loading.read(file)
        except UsageError:  # it may be a log or a dump
            continue
        if report.node and report.node.ranks:
            found[file] = report
    return found


def judge(reports: dict[Path, Report]) -> list[Result]:
    views = {
        report.node.ranks: _own_host(report.node, file) for file, report in reports.items() if report.node
    }
    ordered = tuple(views[ranks] for ranks in sorted(views))
    heard = [rank for view in ordered for rank in view.ranks]
    if len(set(heard)) < len(heard) or len({view.world_size for view in ordered}) > 1:
        raise UsageError(
            "these bundles are from different jobs: their ranks or world sizes do not fit together"
        )
    missing = sorted(set(range(min(ordered[0].world_size, 10**6))) - set(heard))
    evidence = Evidence(nodes=ordered, histories=packing.unpack(view.histories for view in ordered))
    shared = next((each for each in reports.values() if each.node and each.node.has_shared_verdict), None)
    agreed = [result for result in shared.results if result.is_problem] if shared else []
    failed = [result for report in reports.values() for result in report.results if result.status == "fail"]
    found = verdicts.of_bundles(evidence, agreed, has_all_nodes=not missing) or failed[:1]
    summary = f"read the bundles of {counted(len(ordered), 'node')}"
    if missing:
        summary += f". There is none from {name_ranks(missing)}"
    return [*found, Result(id="log.bundles", status="skip" if missing else "pass", summary=summary)]


def _own_host(view: NodeView, file: Path) -> NodeView:
    """Each bundle was redacted by itself, so the same stand-in can mean different hosts."""
    if not re.fullmatch(r"host-\d+", view.host):
        return view
    host = f"the host of {file}"

    def placed(states: Sequence[RankState]) -> tuple[RankState, ...]:
        return tuple(replace(state, host=host) if state.host else state for state in states)

    return replace(
        view, host=host, states=placed(view.states), failures=placed(view.failures), held=placed(view.held)
    )


def only_report(paths: Sequence[str]) -> Report | None:
    """The saved report that is all that was named. Read as a log, it would lose its own verdict."""
    path = Path(paths[0])
    if len(paths) > 1 or not (path.is_dir() or path.suffix in (".json", ".zip")):
        return None
    try:
        report = loading.read(path)
    except UsageError:
        return None
    has_verdict = report.cells or any(result.is_problem for result in report.results)
    return report if has_verdict or not path.is_dir() else None  # a folder may have logs too
