"""Keep one comment with a report up to date, and one issue open for as long as a scheduled run is red."""

import hashlib
import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode, urlsplit

from diagdist.errors import UsageError
from diagdist.github.api import DEFAULT_URL, Api, Refused
from diagdist.model.report import Report
from diagdist.report import grid, markdown
from diagdist.report.findings import findings, system_line
from diagdist.report.redaction import redact
from diagdist.report.sanitize import one_line
from diagdist.report.wording import abbreviate

MAX_LINK_BYTES = 8000
_REPOSITORY = r"(?P<repository>[A-Za-z0-9][\w-]{0,99}/(?!\.+[/#])[\w.-]{1,100})"
_FORMS = (
    _REPOSITORY + r"#(?P<number>[1-9]\d{0,9})",
    r"https?://(?:www\.)?(?P<host>[\w.:-]+)/"
    + _REPOSITORY
    + r"/(?:issues|pull)/(?P<number>[1-9]\d{0,9})(?:[/?#].*)?",
)
_GREEN = "<!-- green again -->"
_CLOSED_ISSUES = 500
_ROOM = 500  # for the lines around the report


@dataclass(frozen=True)
class Issue:
    repository: str
    number: int
    api_url: str

    def __str__(self) -> str:
        return f"{self.repository}#{self.number}"


def find_issue(text: str, variables: Mapping[str, str]) -> Issue:
    found = next(filter(None, (re.fullmatch(form, text.strip(), re.ASCII) for form in _FORMS)), None)
    if not found:
        raise UsageError(f"{text!r} is neither OWNER/REPO#NUMBER nor the URL of an issue or a pull request")
    api_url = variables.get("GITHUB_API_URL", "").strip() or DEFAULT_URL
    host = found.groupdict().get("host", "").lower()
    is_proxied = host == "github.com" and api_url.startswith("http://")  # only loopback may be plain http
    if host and not is_proxied and host.partition(":")[0] != _host_of(api_url):
        raise UsageError(f"the issue is on {host}; set GITHUB_API_URL to that server's API")
    return Issue(found["repository"], int(found["number"]), api_url)


def _host_of(url: str) -> str:
    try:
        return (urlsplit(url).hostname or "").removeprefix("api.")
    except ValueError:
        return ""


def token(variables: Mapping[str, str]) -> str:
    return variables.get("GITHUB_TOKEN", "").strip() or variables.get("GH_TOKEN", "").strip()


def run_link(variables: Mapping[str, str]) -> str:
    """A line that leads to this workflow run's artifacts, inside GitHub Actions."""
    server, repository, run = (
        variables.get(f"GITHUB_{n}", "") for n in ("SERVER_URL", "REPOSITORY", "RUN_ID")
    )
    url = f"{server}/{repository}/actions/runs/{run}"
    is_plain = re.fullmatch(r"https?://[\w.:-]+/[\w.-]+/[\w.-]+/actions/runs/\d+", url)
    return f"\n[Artifacts, with every log and reproducer]({url}#artifacts)\n" if is_plain else ""


def body(report: Report, variables: Mapping[str, str], key: str = "report") -> str:
    """Always redacted. Comments with different keys are kept apart."""
    marker, footer = f"<!-- diagdist:{re.sub(r'[^A-Za-z0-9]+', '_', key)} -->\n", run_link(variables)
    return marker + markdown.render(redact(report), markdown.MAX_BYTES - len(marker + footer)) + footer


def post(issue: Issue, secret: str, text: str) -> str:
    """Update our earlier comment, or add one. Returns what was done."""
    api, marker = Api(issue.api_url, secret), text.partition("\n")[0]
    comments, text = (
        f"/repos/{issue.repository}/issues/{issue.number}/comments",
        text.replace(secret, "***") if len(secret) > 7 else text,
    )
    marked = [c for c in api.pages(f"{comments}?per_page=100") if str(_get(c, "body")).startswith(marker)]
    author = who_we_are(api) if marked else None  # anyone can paste the marker
    for comment in marked:
        if _is_by(comment, author) and isinstance(comment.get("id"), int):
            try:
                reply = api.call(
                    "PATCH", f"/repos/{issue.repository}/issues/comments/{comment['id']}", {"body": text}
                )
                return f"Updated {_get(reply, 'html_url') or f'the comment on {issue}'}"
            except Refused as refusal:
                if refusal.status not in (403, 404):  # it is another bot's, or has been deleted since
                    raise
    return f"Posted {_get(api.call('POST', comments, {'body': text}), 'html_url') or f'a comment on {issue}'}"


def who_we_are(api: Api) -> str | None:
    """None for a workflow's token or an App's. Those write as a bot, and cannot ask for its name."""
    try:
        return str(_get(api.call("GET", "/user"), "login"))
    except Refused as refusal:
        if refusal.status in (403, 404):
            return None
        raise


def _is_by(item: Any, author: str | None) -> bool:
    """No person can have a name that ends in [bot]."""
    login = str(_get(_get(item, "user"), "login"))
    return login == author if author else login.endswith("[bot]")


def _get(data: Any, key: str) -> Any:
    return data.get(key) if isinstance(data, dict) else None


def new_issue_link(issue: Issue, report: Report) -> str:
    report = redact(report)
    title = one_line(
        next((finding.heading for finding in findings(report)), "diagdist report")
        + f" ({system_line(report)})",
        200,
    )
    server = _host_of(issue.api_url) if issue.api_url.startswith("https") else "github.com"
    for size in (5000, 3000, 1500, 500):
        query = urlencode({"title": title, "body": markdown.render(report, size)})
        if len(link := f"https://{server}/{issue.repository}/issues/new?{query}") < MAX_LINK_BYTES:
            break
    return link


def update(
    api: Api, repository: str, key: str, report: Report, is_red: bool, variables: Mapping[str, str]
) -> str:
    """Open, update or close the issue with this key. Returns what was done."""
    issues, marker = (
        f"/repos/{repository}/issues",
        f"<!-- diagdist:watch:{re.sub(r'[^A-Za-z0-9]+', '_', key)} -->\n",
    )
    author = who_we_are(api)
    # A bot's issues cannot be asked for, so of the closed ones only the latest are looked at.
    query = urlencode({"sort": "updated", "per_page": 100} | ({"creator": author} if author else {}))
    listed = list(api.pages(f"{issues}?{query}&state=open"))
    if is_red:
        listed += itertools.islice(api.pages(f"{issues}?{query}&state=closed"), _CLOSED_ISSUES)
    own = sorted(
        (each for each in listed if _is_ours(each, author, marker)), key=lambda each: -each["number"]
    )
    still_open = [each for each in own if each.get("state") == "open"]
    if not is_red:
        for each in still_open:
            closed = {"state": "closed", "state_reason": "completed", "body": f"{each['body']}\n{_GREEN}"}
            api.call("PATCH", f"{issues}/{each['number']}", closed)
            api.call(
                "POST",
                f"{issues}/{each['number']}/comments",
                {"body": f"The run is green again.\n{run_link(variables)}"},
            )
        return (
            f"Closed issue #{still_open[0]['number']}"
            if still_open
            else "The run is green, and no issue is open"
        )
    report = redact(report)
    names = _failures(report)
    fingerprint = f"<!-- failures:{hashlib.sha256(ascii(sorted(names)).encode()).hexdigest()[:16]} -->\n"
    content = {
        "title": one_line(f"The scheduled diagdist run fails: {abbreviate(names, 2)}", 200),
        "body": marker
        + fingerprint
        + markdown.render(report, markdown.MAX_BYTES - 2 * _ROOM)
        + run_link(variables),
    }
    same = next(
        (each for each in own if each["body"].replace("\r\n", "\n").startswith(marker + fingerprint)), None
    )
    if not (earlier := still_open[0] if still_open else same):
        created = api.call("POST", issues, content)
        return f"Opened issue #{created.get('number') if isinstance(created, dict) else '?'}"
    if not still_open and not earlier["body"].rstrip().endswith(_GREEN):
        return f"Issue #{earlier['number']} is about this failure, and a person has closed it"
    api.call("PATCH", f"{issues}/{earlier['number']}", content | {"state": "open"})
    return f"{'Updated' if still_open else 'Reopened'} issue #{earlier['number']}"


def _is_ours(issue: Any, author: str | None, marker: str) -> bool:
    """Anyone can paste the marker, and the list also has pull requests."""
    if not (
        isinstance(issue, dict)
        and isinstance(issue.get("number"), int)
        and isinstance(issue.get("user"), dict)
    ):
        return False
    is_marked = str(issue.get("body")).replace("\r\n", "\n").startswith(marker)
    return is_marked and _is_by(issue, author) and "pull_request" not in issue


def _failures(report: Report) -> list[str]:
    """Without the releases, which change from night to night."""
    roots = (group.finding.root for group in grid.groups(report) if not group.is_expected)
    names = [root.test or root.cause or root.id for root in roots if root.status != "warn"]
    has_lost_cell = any(grid.state(cell) == "NOT RUN" for cell in report.cells)
    return list(dict.fromkeys(names)) + (
        ["a cell did not run to its end"] if has_lost_cell or not names else []
    )
