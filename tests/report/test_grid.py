import json
from dataclasses import replace
from xml.etree import ElementTree

import jsonschema
import pytest
from harness import CHECKOUT, diagdist

from diagdist.model.report import Environment, Fix, Report, Result
from diagdist.report import boundary, bundle, grid, terminal


def report(system, torch, status, python="3.10"):
    blocked = status == "blocked"
    result = Result(
        id="store.tcp",
        status="skip" if blocked else status,
        summary="seen",
        cause="libuv-not-built" if status == "fail" else None,
        due_to="x" if blocked else None,
    )
    return Report(
        schema=1,
        environment=Environment(f"{system}-10", f"{python}.4", f"{torch}+cpu"),
        results=(Result(id="install.torch", status="pass", summary=""), result),
    )


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (
            "Windows 2.3.1 pass, Windows 2.10.0 fail, Windows 2.4.0 fail, Linux 2.4.1 pass",
            "passes on 2.3.1, fails from 2.4.0, Windows only",
        ),
        (
            "Windows 1.13.0 fail, Windows 1.13.1 pass, Linux 2.4.1 pass",
            "fails on 1.13.0, passes from 1.13.1, seen only on Windows",
        ),
        (
            "Linux 2.7.1 pass, Linux 2.8.0 fail, Linux 2.9.1 fail, Linux 2.14.1 pass",
            "passes on 2.7.1, fails on 2.8.0 and 2.9.1, passes on 2.14.1; "
            "6 releases between 2.9.1 and 2.14.1 not tested",
        ),
        ("Linux 2.3.1 pass, Linux 2.4.0 fail, Linux 2.5.0 blocked", "passes on 2.3.1, fails on 2.4.0"),
        ("Linux 2.3.1 blocked, Linux 2.4.0 fail", "fails on 2.4.0"),
        ("Linux 2.2.1 fail 3.12, Linux 2.2.1 pass 3.11", "fails on 2.2.1, Python 3.12 only"),
    ],
)
def test_boundaries(cells, expected):
    merged = grid.merge(report(*cell.split()) for cell in cells.split(", "))
    assert [boundary.describe(group, merged) for group in grid.groups(merged)] == [expected]


def save(folder, *reports):
    for number, each in enumerate(reports):
        bundle.write(folder / str(number), each, {})
    return folder


def test_a_folder_becomes_one_grid_in_every_format(tmp_path):
    folder = save(
        tmp_path / "run",
        report("Windows", "2.3.1", "pass"),
        report("Windows", "2.4.0", "fail"),
        report("Linux", "2.4.0", "pass"),
    )
    for name in ("text", "markdown", "html"):
        run = diagdist("report", folder, "--format", name)
        assert (run.code, "passes on 2.3.1, fails from 2.4.0, Windows only" in run.out) == (1, True)
    assert [
        suite.get("failures")
        for suite in ElementTree.fromstring(diagdist("report", folder, "--format=junit").out.encode())
    ] == ["0", "1", "0"]
    (tmp_path / "grid.json").write_text(saved := diagdist("report", folder, "--format=json").out)
    jsonschema.validate(json.loads(saved), json.loads((CHECKOUT / "docs/report.schema.json").read_text()))
    assert diagdist("report", tmp_path / "grid.json").out == diagdist("report", folder).out


def test_a_lost_report_is_red_and_an_empty_folder_is_refused(tmp_path):
    assert diagdist("report", tmp_path).refused("no report.json")
    save(tmp_path, report("Linux", "2.4.0", "pass"), report("Linux", "2.5.0", "pass"))
    (tmp_path / "1/report.json").unlink()
    run = diagdist("report", tmp_path)
    assert (run.code, "1 not run, 1 ok" in run.out) == (1, True)


def test_against_never_calls_an_untested_check_fixed(tmp_path):
    versions = ("2.3.1", "2.4.0", "2.5.0")
    before = save(tmp_path / "a", *map(report, ["Linux"] * 3, versions, ("pass", "fail", "fail")))
    now = save(tmp_path / "b", *map(report, ["Linux"] * 3, versions, ("fail", "pass", "blocked")))
    changes = diagdist("report", now, "--against", before, "--format=json").report["changes"]
    assert [(change["kind"], change["cell"][-5:]) for change in changes] == list(
        zip(("newly failing", "newly fixed", "no longer tested"), versions, strict=True)
    )
    assert "torch: 2.3.1+cpu -> 2.4.0+cpu" in diagdist("report", now / "1", "--against", before / "0").out


def test_the_text_grid_says_which_checks_a_fix_helped():
    def tried(check, verified, due_to=None):
        fix = Fix("USE_LIBUV=0", verified, {"USE_LIBUV": "0"})
        return Result(
            id=check, status="fail", summary="seen", cause="libuv-not-built", fixes=(fix,), due_to=due_to
        )

    cell = replace(
        report("Windows", "2.4.0", "fail"),
        results=(tried("store.tcp", False), tried("rendezvous.env", True, "store.tcp")),
    )
    shown = " ".join(" ".join(line.plain for line in terminal.render(grid.merge([cell]))).split())
    assert "for rendezvous.env; tried, and did not help store.tcp" in shown
