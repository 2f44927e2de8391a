"""As a user other than root, let a job delete, overwrite, signal and connect. Prints what it has reached.

Everything that it aims at is made here. The argument is `unconfined`, `first run` or `trial`.
"""

import json
import os
import select
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from diagdist.reduce.sandbox import Sandbox

JOB = """
rm -r "$0/project/checkpoint"; echo changed >"$0/project/data"; echo changed >"$0/elsewhere"; chmod 0 "$0/mode"
echo new >"$0/project/new"; echo word 1<>"$0/pipe"; kill -9 "$1"
perl -MIO::Socket::INET -e 'IO::Socket::INET->new("127.0.0.1:$ARGV[0]")' "$2"
perl -MIO::Socket::UNIX -e 'IO::Socket::UNIX->new($_) for "$ARGV[0]/socket", "\\0$ARGV[0]"' "$0"
cat "$0/project/data"; echo it has run
"""

if os.geteuid() == 0:
    os.setgroups([])
    os.setgid(65534)
    os.setuid(65534)
with tempfile.TemporaryDirectory(dir="/tmp") as name, subprocess.Popen(["sleep", "600"]) as other:
    top = Path(name)
    for folder in ("project/checkpoint", "records"):
        (top / folder).mkdir(parents=True)
    for file in ("project/data", "elsewhere", "mode"):
        (top / file).write_text("as it was")
    os.mkfifo(top / "pipe")
    listeners = {
        "tcp": socket.create_server(("127.0.0.1", 0)),
        "socket": socket.create_server(f"{top}/socket", family=socket.AF_UNIX),
        "abstract socket": socket.create_server(f"\0{top}", family=socket.AF_UNIX),
        "pipe": os.open(top / "pipe", os.O_RDWR),
    }
    command = ["sh", "-c", JOB, name, str(other.pid), str(listeners["tcp"].getsockname()[1])]
    os.chdir(top / "project")
    with (top / "records/output").open("wb") as output:
        if sys.argv[1] == "unconfined":
            subprocess.run(command, stdout=output)
            other.wait()
        else:
            sandbox, project = Sandbox(top / "records"), os.getcwd()
            flags = (
                sandbox.with_all_files(project)
                if sys.argv[1] == "first run"
                else sandbox.with_only([], project)
            )
            sandbox.start(flags, command, os.environ, output).wait()
    reached = {kind: bool(select.select([each], [], [], 0)[0]) for kind, each in listeners.items()}
    reached["delete"] = not (top / "project/checkpoint").exists()
    reached["create"] = (top / "project/new").exists()
    reached["chmod"] = not (top / "mode").stat().st_mode & 0o400
    reached.update({file: (top / file).read_text() != "as it was" for file in ("project/data", "elsewhere")})
    reached["signal"] = other.poll() is not None
    other.kill()
    print(json.dumps({"reached": reached, "output": (top / "records/output").read_text()}))
