import time
from dataclasses import replace

import pytest
from harness import CHECKOUT, diagdist
from servers import TOKEN, GitHub

from diagdist.report import bundle, loading

MARKER = "<!-- diagdist:report -->\n"
REPORT = loading.read(CHECKOUT / "tests/data/report-schema-1.json")


@pytest.fixture
def github(tmp_path):
    """Whatever happens, the token stays unprinted and the local report intact."""
    github = GitHub()
    private = replace(
        REPORT.results[0], status="fail", summary="in /home/zelda/env", log="long line\n" * 50000
    )
    bundle.write(tmp_path, replace(REPORT, results=(private, *REPORT.results[1:])), {})
    saved = (tmp_path / "report.json").read_bytes()
    with github.serving() as url:

        def post(*flags, to="o/r#7", token=TOKEN, stdin=""):
            variables = {"GITHUB_API_URL": url, "GH_TOKEN": token}
            run = diagdist("report", tmp_path, "--post", to, *flags, variables=variables, stdin=stdin)
            assert TOKEN not in run.out + run.err
            assert "Traceback" not in run.err
            return run

        github.post = post
        yield github
    assert (tmp_path / "report.json").read_bytes() == saved


def test_it_shows_the_text_asks_and_posts_an_oversized_report_cut_and_redacted(github):
    assert "--yes" in github.post().err
    assert "Nothing was posted" in github.post(stdin="n\n").err
    assert not github.requests
    run = github.post("--no-redact", to="https://github.com/o/r/pull/7#issuecomment-1", stdin="y\n")
    assert [comment["body"] for comment in github.comments] == [run.out]
    assert "zelda" not in run.out
    assert "```python" in run.out


@pytest.mark.parametrize(("login", "author"), [("me", "me"), (None, "github-actions[bot]")])
def test_our_comment_on_the_third_page_is_updated_and_a_forgery_is_not(github, login, author):
    github.login = login
    forged = github.add("someone", MARKER + "forged")
    quoted = github.add(author, f"> {MARKER}quoted")
    for _ in range(220):
        github.add("someone", "me too")
    ours = github.add(author, MARKER + "old")
    assert "Updated" in github.post("--yes").err
    assert (len(github.comments), forged["body"][-6:], quoted["body"][-6:]) == (223, "forged", "quoted")
    assert "libuv" in ours["body"]


@pytest.mark.parametrize(
    ("status", "words"),
    [
        (401, "expired"),
        (403, "write access"),
        (404, "no such issue"),
        (410, "turned off"),
        (422, "rejected"),
        (502, "try again"),
    ],
)
def test_each_refusal_is_explained(github, status, words):
    github.canned = [("POST", status, {"message": f"no, {TOKEN}"}, {})]
    run = github.post("--yes")
    assert (run.code, github.comments) == (2, [])
    assert str(status) in run.err and words in run.err and "report.zip" in run.err


def test_a_short_rate_limit_is_waited_for_and_a_long_one_is_not(github):
    github.canned = [("POST", 429, {}, {"Retry-After": "1"})]
    assert "Posted" in github.post("--yes").err
    github.canned = [
        ("GET", 403, {}, {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": str(int(time.time()) + 3000)})
    ]
    assert "rate limit" in github.post("--yes").err


@pytest.mark.parametrize(
    "reply",
    [lambda url: (307, {}, {"Location": url}), lambda url: (200, [], {"Link": f'<{url}>; rel="next"'})],
)
def test_the_token_never_follows_to_another_host(github, reply):
    other = GitHub()
    with other.serving() as url:
        github.canned = [("GET", *reply(url))]
        assert "another host" in github.post("--yes").err
    assert not other.requests


def test_a_renamed_repository_is_followed(github):
    github.canned = [("POST", 307, {}, {"Location": "/repositories/1/issues/7/comments"})]
    assert "Posted" in github.post("--yes").err


def test_without_a_token_it_says_how_to_post_by_hand(github):
    run = github.post("--yes", token="")
    assert (run.code, github.requests) == (2, [])
    assert "report.md" in run.err and "report.zip" in run.err
    link = next(
        line for line in run.err.splitlines() if line.startswith("https://github.com/o/r/issues/new?")
    )
    assert len(link) < 8192
    assert "zelda" not in link


@pytest.mark.parametrize("target", ["o/r", "o/..#7", "https://elsewhere.example/o/r/issues/7"])
def test_a_bad_target_is_refused(github, target):
    assert github.post("--yes", to=target).refused()
