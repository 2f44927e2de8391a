"""Machines whose name look-ups stall."""

import sys

from harness import (
    CHECKOUT,
    doctor,
    execute,
    replacing,
)

SILENT_RESOLVER = (
    replacing("/etc/resolv.conf", "nameserver 127.0.0.1\noptions timeout:5 attempts:1\n")
    + f"""{sys.executable} -c 'import os, socket, time
s = socket.socket(type=socket.SOCK_DGRAM); s.bind(("127.0.0.1", 53)); os.fork() or time.sleep(999)' >/dev/null 2>&1\n"""
)


def check_stalling_look_ups(name, cause, tmp_path):
    library = tmp_path / "stall.so"
    source = CHECKOUT / "tests/data/stalling_lookups.c"
    assert execute("cc", "-shared", "-fPIC", source, "-o", library, "-ldl").code == 0
    stalling = {"LD_PRELOAD": library, "STALLING_NAME": name, "STALLING_SECONDS": 9}
    run = doctor("--only=host.hostname,collectives.gloo", "--timeout=4", variables=stalling)
    assert run.roots == [("fail", cause)]
    assert "after a stall of" in run.results["host.hostname"]["summary"]
    gloo = run.results["collectives.gloo"]
    assert (gloo["due_to"], "hung" in gloo["summary"]) == ("host.hostname", False)
    assert [fix["variables"] for fix in gloo["fixes"] if fix["verified"]] == [{"GLOO_SOCKET_IFNAME": "lo"}]
