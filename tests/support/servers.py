"""HTTP servers on loopback: a package index, and GitHub's API for issues and comments as its documentation describes it."""

import contextlib
import functools
import json
import os
import re
import socketserver
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, urlsplit

TOKEN = "dummy-token-for-tests"


class Server(ThreadingHTTPServer):
    def server_bind(self):
        """Without HTTPServer's look-up of its own name, which takes a hosted Mac over 30 s."""
        socketserver.TCPServer.server_bind(self)
        self.server_name, self.server_port = self.server_address


@contextlib.contextmanager
def serving(handler):
    with Server(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def serving_folder(folder):
    return serving(functools.partial(SimpleHTTPRequestHandler, directory=folder))


def add_wheel(index, name, version, tag="py3-none-any", requires="", code=""):
    """A wheel with one module. Commas separate what it requires."""
    folder, stem = index / name.lower().replace("_", "-"), f"{name}-{version}"
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(folder / f"{stem}-{tag}.whl", "w") as wheel:
        info = f"{stem}.dist-info"
        wheel.writestr(f"{name}/__init__.py", code)
        needs = "".join(f"Requires-Dist: {need}\n" for need in requires.split(",") if need)
        wheel.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}"
        )
        wheel.writestr(f"{info}/WHEEL", f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n")
        wheel.writestr(f"{info}/RECORD", "")


def write_pages(index):
    """Give each package a page like those of PyTorch's indexes, which announce a metadata file for each wheel."""
    for folder in index.iterdir():
        links = []
        for path in folder.glob("*.whl"):
            with zipfile.ZipFile(path) as wheel:
                metadata = next(name for name in wheel.namelist() if name.endswith(".dist-info/METADATA"))
                path.with_name(f"{path.name}.metadata").write_bytes(wheel.read(metadata))
            attributes = 'data-dist-info-metadata="true" data-core-metadata="true"'
            links.append(f'<a href="{quote(path.name)}" {attributes}>{path.name}</a><br>')
        (folder / "index.html").write_text(f"<!DOCTYPE html><html><body>{''.join(links)}</body></html>")


def add_indexes(folder, torch="3.0.1", torchvision="0.31.1"):
    """PyPI in folder/pypi, and PyTorch's CPU index in folder/cpu. All of their packages are empty."""
    for name in (
        "numpy",
        "packaging",
        "psutil",
        "py_spy",
        "pyyaml",
        "rich",
        "tomli",
        "backports_zstd",
        "charset_normalizer",
        "mine",
    ):
        add_wheel(folder / "pypi", name, "99.0")
    add_wheel(folder / "pypi", "vision_user", "1.0", requires="torchvision")
    add_wheel(folder / "pypi", "torchvision", "0.31.1", requires="torch==3.0.1")
    add_wheel(folder / "pypi", "torchvision", "0.50.0", requires="torch==3.20.0")
    add_wheel(folder / "cpu", "torch", f"{torch}+cpu", requires="typing-extensions,jinja2")
    add_wheel(folder / "cpu", "torchvision", f"{torchvision}+cpu", requires=f"torch=={torch}")
    add_wheel(folder / "cpu", "torchvision", "0.50.0+cpu", requires="torch==3.20.0")
    add_wheel(folder / "cpu", "typing_extensions", "99.0")
    add_wheel(folder / "cpu", "Jinja2", "99.0")
    write_pages(folder / "cpu")


class GitHub:
    """Set `login` to None for a workflow's token. Replies in `canned` are sent first."""

    def __init__(self):
        self.comments, self.requests, self.canned, self.login = [], [], [], "me"
        self.issues, self.bot = [], "github-actions[bot]"

    def add_issue(self, login, content):
        self.issues.append(
            {"number": 100 + len(self.issues), "user": {"login": login}, "state": "open", **content}
        )
        return self.issues[-1]

    def answer_about_issues(self, method, path, query, body):
        """It ignores `creator`, which a client must not rely on."""
        if method == "GET":
            return (
                200,
                [
                    issue
                    for issue in self.issues
                    if query.get("state", ["open"])[0] in ("all", issue["state"])
                ],
                {},
            )
        if path.endswith("/comments"):
            return 201, self.add(self.login or self.bot, body["body"]), {}
        if method == "POST":
            return 201, self.add_issue(self.login or self.bot, body), {}
        (issue := self.issues[int(path.rpartition("/")[2]) - 100]).update(body)
        return 200, issue, {}

    def add(self, login, body):
        self.comments.append({"id": len(self.comments) + 1, "user": {"login": login}, "body": body})
        return self.comments[-1]

    def answer(self, method, url, headers, body):
        self.requests.append((method, url))
        path, query = urlsplit(url).path, parse_qs(urlsplit(url).query)
        if self.canned and self.canned[0][0] == method:
            return self.canned.pop(0)[1:]
        if headers["Authorization"] != f"Bearer {TOKEN}" or not headers["User-Agent"]:
            return 401, {"message": "Bad credentials"}, {}
        if path == "/user":
            return (
                (200, {"login": self.login}, {})
                if self.login
                else (403, {"message": "Resource not accessible by integration"}, {})
            )
        if body and len(body["body"]) > 65536:
            return 422, {"message": "Validation Failed"}, {}
        if re.fullmatch(r"/repos/[\w-]+/[\w-]+/issues(/1\d\d(/comments)?)?", path):
            return self.answer_about_issues(method, path, query, body)
        if method == "PATCH":
            (comment := self.comments[int(path.rpartition("/")[2]) - 1]).update(body)
            return 200, comment, {}
        if not re.fullmatch(r"/(repos/\w+/\w+|repositories/1)/issues/7/comments", path):
            return 404, {"message": "Not Found"}, {}
        if method == "POST":
            return 201, self.add(self.login or self.bot, body["body"]), {}
        page, size = int(query.get("page", [1])[0]), min(int(query.get("per_page", [30])[0]), 100)
        following = (
            f"<http://{headers['Host']}/repositories/1/issues/7/comments?per_page={size}"
            f'&page={page + 1}>; rel="next"'
        )
        return (
            200,
            self.comments[(page - 1) * size : page * size],
            {"Link": following} if page * size < len(self.comments) else {},
        )

    def serving(self):
        github = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                sent = self.rfile.read(int(self.headers["Content-Length"] or 0))
                status, data, headers = github.answer(
                    self.command, self.path, self.headers, sent and json.loads(sent)
                )
                self.send_response(status)
                for header in headers.items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(json.dumps(data).encode())

            do_POST = do_PATCH = do_GET

        return serving(Handler)


def only_from(index):
    """Variables under which pip knows no other index."""
    return {
        "PIP_INDEX_URL": index,
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_FIND_LINKS": "",
        "PIP_EXTRA_INDEX_URL": "",
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    }
