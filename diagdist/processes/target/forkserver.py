"""Fork a process for each request on standard input, and write down how it exits."""

# These calls are unknown on Windows, where this file is never used.
# mypy: disable-error-code="attr-defined"
from __future__ import annotations

import json
import os
import select
import tempfile
from pathlib import Path


def serve(folder: str) -> list[str]:
    """Returns only in a child, with the arguments that it was requested with."""
    Path(folder, "ready").touch()
    running: dict[int, Path] = {}
    unread = b""
    while True:
        if select.select([0], [], [], 0.03 if running else None)[0]:
            data = os.read(0, 65536)
            if not data:
                os._exit(0)
            *lines, unread = (unread + data).split(b"\n")
            for line in lines:
                request = Path(json.loads(line))
                pid = os.fork()
                if not pid:
                    return _become(request)
                running[pid] = request
        for pid in list(running):
            done, status = os.waitpid(pid, os.WNOHANG)
            if done:
                code = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
                running.pop(pid).with_suffix(".exit").write_text(str(code))


def _become(request: Path) -> list[str]:
    body = json.loads(request.read_text())
    os.setsid()
    null = os.open(os.devnull, os.O_RDONLY)
    log = os.open(body["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for source, target in ((null, 0), (log, 1), (log, 2)):
        os.dup2(source, target)
    os.close(null)
    os.close(log)
    os.environ.update(body["set"])
    for name in body["unset"]:
        os.environ.pop(name, None)
    tempfile.tempdir = None
    return list(body["arguments"])
