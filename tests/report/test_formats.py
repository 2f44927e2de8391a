"""Rendering, saving and loading reports."""

import json
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from harness import CHECKOUT, diagdist
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from diagdist.errors import UsageError
from diagdist.model.report import Cause, Environment, Fix, Frame, RankState, Report, Reproducer, Result
from diagdist.report import bundle, html, json_format, junit, loading, markdown, terminal

SAVED = CHECKOUT / "tests/data/report-schema-1.json"
ATTACK = "````\n</details><script>x</script> ` @octocat #12 | [red]a[/red] ![i](http://e.example)"
ATTACK += " \x1b[31m\x1b]0;t\x07\x00\ud800 ]]>"


def report_of(words):
    fix = Fix(words, True, {"X": words})
    evidence = (
        RankState(
            process=words,
            rank=0,
            stage=words,
            error=words,
            stack=words,
            frames=(Frame(words, 1, words, words),),
        ),
    )
    result = Result(
        id=words,
        status="fail",
        summary=words,
        cause=words,
        rank=0,
        seconds=1.0,
        fixes=(fix,),
        variables={words: words},
        details={words: words},
        evidence=evidence,
        log=words,
        reproducer=Reproducer(words),
    )
    environment = Environment(words, words, words, {words: words}, {words: words}, {words: words})
    return Report(
        schema=1,
        environment=environment,
        results=(result,),
        causes=(Cause(words, words, words, words),),
        diagdist=words,
        command=words,
    )


class Page(HTMLParser):
    def __init__(self, document):
        super().__init__()
        self.tags, self.prose, self.code, self._depth = [], "", "", 0
        self.feed(document)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self._depth += tag in ("code", "pre")

    def handle_endtag(self, tag):
        self._depth -= tag in ("code", "pre")

    def handle_data(self, data):
        if self._depth:
            self.code += data
        else:
            self.prose += data


def as_github_shows(report):
    return Page(MarkdownIt().enable("table").render(markdown.render(report)))


def test_hostile_text_stays_text_in_markdown_and_html():
    for render in (as_github_shows, lambda report: Page(html.render(report))):
        hostile, harmless = render(report_of(ATTACK)), render(report_of("x"))
        assert [tag for tag in hostile.tags if tag not in ("code", "pre")] == [
            tag for tag in harmless.tags if tag not in ("code", "pre")
        ]
        assert "<script>x</script>" in hostile.code
        assert "\x1b" not in hostile.code + hostile.prose
    assert not [
        word for word in ("@octocat", "#12", "http://e") if word in as_github_shows(report_of(ATTACK)).prose
    ]


def test_hostile_text_stays_text_in_junit_and_the_terminal():
    suite = ElementTree.fromstring(junit.render(report_of(ATTACK)).encode())[0]
    assert (suite.get("failures"), "<script>" in suite.find("testcase/failure").text) == ("1", True)
    shown = "\n".join(line.plain for line in terminal.render(report_of(ATTACK)))
    assert "[red]a[/red]" in shown
    assert not set(shown) & set("\x1b\x07\x00\ud800")


def test_markdown_cuts_logs_first_and_says_so():
    report = loading.read(SAVED)
    long_logs = replace(
        report, results=tuple(replace(r, log="\u4e00 line\n" * 20000) for r in report.results)
    )
    shown = markdown.render(long_logs)
    assert len(shown.encode()) <= 60000
    assert "Logs were shortened" in shown
    assert "```python" in shown
    crowd = replace(
        report, results=tuple(Result(id=f"a.{n}", status="fail", summary="word " * 500) for n in range(500))
    )
    assert len(markdown.render(crowd).encode()) <= 60000


st.register_type_strategy(float, st.floats(-1e9, 1e9))
st.register_type_strategy(int, st.integers(-(2**40), 2**40))


@settings(
    derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
@given(st.builds(Report, schema=st.just(1), environment=..., results=..., causes=...))
def test_any_report_survives_json_and_renders(report):
    assert json_format.parse(json_format.render(report), "") == report
    assert ElementTree.fromstring(junit.render(report).encode()).tag == "testsuites"
    assert all(module.render(report) for module in (markdown, html, terminal))


def test_a_saved_report_opens_whole():
    def within(saved, now):
        if isinstance(saved, dict):
            return all(within(value, now[key]) for key, value in saved.items())
        return (
            all(within(*pair) for pair in zip(saved, now, strict=True))
            if isinstance(saved, list)
            else saved == now
        )

    assert within(
        json.loads(SAVED.read_text()), diagdist("report", SAVED, "--format=json", "--no-redact").report
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_report_saved_on_windows_is_the_same_report(encoding, tmp_path):
    (tmp_path / "report.json").write_bytes(SAVED.read_text().replace("\n", "\r\n").encode(encoding))
    assert loading.read(tmp_path) == loading.read(SAVED)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda saved: saved[:900], "cut short"),
        (lambda saved: "", "empty"),
        (lambda saved: "[1]", "not a diagdist report"),
        (lambda saved: '{"name": "x"}', "no schema number"),
        (lambda saved: '{"schema": 1}', "has no 'environment'"),
        (lambda saved: saved.replace('"schema": 1', '"schema": 2'), "upgrade diagdist"),
        (lambda saved: saved.replace('"pass"', "7"), "results[0].status"),
        (lambda saved: saved + " " * 2**25, "limit of 32 MB"),
        (lambda saved: '{"a":' * 10**6, "nested deeper"),
    ],
)
def test_a_bad_report_is_refused_with_the_reason(change, reason, tmp_path):
    (tmp_path / "bad.json").write_text(change(SAVED.read_text()))
    assert diagdist("report", tmp_path / "bad.json").refused("bad.json", reason)


def test_a_bundle_replaces_its_own_files_and_no_others(tmp_path):
    report = loading.read(SAVED)
    bundle.write(tmp_path, report, {"apply.sh": "x"})
    assert loading.read(tmp_path / "report.zip") == report
    (tmp_path / "logs/notes.txt").write_text("mine")
    bundle.write(tmp_path, replace(report, results=()), {})
    names = {path.name for path in tmp_path.rglob("*")}
    assert names == {
        bundle.MANIFEST,
        "report.json",
        "report.md",
        "report.html",
        "report.zip",
        "logs",
        "notes.txt",
    }
    (tmp_path / "report.html").write_text("my page")
    bundle.write(tmp_path, report, {})
    assert (tmp_path / "report.html").read_text() == "my page"
    (tmp_path / "report.md").write_text("my edits")
    with pytest.raises(UsageError, match="edited"):
        bundle.write(tmp_path, report, {})
    assert diagdist("doctor", "--out", tmp_path).refused("report.md")
    assert (tmp_path / "report.md").read_text() == "my edits"


@pytest.mark.parametrize("render", [markdown.render, html.render])
def test_a_traceback_is_printed_once(render):
    stack = (
        'Traceback (most recent call last):\n  File "job.py", line 7, in work\n    the_call()\nOSError: bad'
    )
    state = RankState(process="rank 0", rank=0, kind="raised", error="OSError: bad", stack=stack)
    log = "".join(f"[rank{rank}]: {line}\n" for rank in (0, 1) for line in stack.splitlines())
    results = [
        Result(id=i, status="fail", summary="bad", evidence=(state,), log=log)
        for i in ("store.tcp", "launch.static")
    ]
    report = Report(schema=1, environment=Environment("Linux", "3.11", "2.13.0"), results=tuple(results))
    assert render(report).count("the_call()") == 1
