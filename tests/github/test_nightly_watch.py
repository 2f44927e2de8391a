"""`open-issue`, against the API on loopback."""

from dataclasses import replace

import pytest
from servers import TOKEN, GitHub

from diagdist.github import publishing
from diagdist.model.report import Cell, Environment, Report, Reproducer, Result
from diagdist.report import grid

PASSED = Result(id="launch.static", status="pass", summary="it runs")


def night(*tests, torch="2.13.0"):
    failures = [Result(id=f"matrix.test.{n}", status="fail", summary="assert 1 == 2", test=n) for n in tests]
    if "check" in tests:
        failures = [replace(PASSED, status="fail", reproducer=Reproducer("print('the reproducer')"))]
    cell = Cell("linux", "ubuntu-24.04", "3.12", "nightly")
    results = tuple(failures or [PASSED])
    merged = grid.merge(
        [Report(schema=1, environment=Environment("Linux", "3.12", torch), results=results, cell=cell)]
    )
    publishing.watch(merged, is_red=bool(tests))


@pytest.fixture
def github(monkeypatch):
    server = GitHub()
    server.login = None
    with server.serving() as url:
        settings = {"API_URL": url, "TOKEN": TOKEN, "REPOSITORY": "me/mine", "EVENT_NAME": "schedule"}
        for name, value in settings.items():
            monkeypatch.setenv(f"GITHUB_{name}", value)
        monkeypatch.setenv("DIAGDIST_INPUT_OPEN_ISSUE", "true")
        yield server


def states(github):
    return [issue["state"] for issue in github.issues]


def test_one_issue_is_opened_kept_up_to_date_closed_and_reopened(github):
    night()
    night("test_a")
    night("test_a", "test_b", torch="2.14.0")
    assert (states(github), "test_b" in github.issues[0]["body"]) == (["open"], True)
    night()
    assert (states(github), "green again" in github.comments[0]["body"]) == (["closed"], True)
    night("test_a", "test_b")
    assert states(github) == ["open"]


def test_a_failure_whose_issue_a_person_closed_is_not_raised_again(github):
    night("test_a")
    github.issues[0]["state"] = "closed"
    night("test_a")
    assert states(github) == ["closed"]
    night("check")
    assert (states(github), "the reproducer" in github.issues[1]["body"]) == (["closed", "open"], True)


def test_an_issue_that_it_did_not_open_is_left_alone(github):
    night("test_a")
    github.issues[0]["user"]["login"] = "somebody"
    theirs = dict(github.issues[0])
    night("test_b")
    night()
    assert (github.issues[0], states(github)) == (theirs, ["open", "closed"])


def test_nothing_is_opened_if_the_list_cannot_be_read_or_the_run_is_not_scheduled(
    github, monkeypatch, capsys
):
    github.canned = [("GET", 403, {}, {}), ("GET", 500, {}, {})]
    night("test_a")
    assert "::warning" in capsys.readouterr().out
    monkeypatch.setenv("GITHUB_EVENT_NAME", "pull_request")
    night("test_a")
    assert github.issues == []


def test_a_github_apps_token_keeps_one_issue_and_one_comment(github, monkeypatch):
    github.bot = "our-ci[bot]"
    night("test_a"), night("test_a"), night()
    assert states(github) == ["closed"]
    github.comments.clear()
    monkeypatch.setenv("DIAGDIST_INPUT_COMMENT_ON", "7")
    for _ in range(3):
        publishing.comment(grid.merge([]), "key")
    assert len(github.comments) == 1
