"""Broken machines, and healthy ones that look odd."""

import os
import shutil
import socket
import sys

import pytest
from harness import (
    ALL_REDUCE_JOB,
    DIAGDIST,
    TORCHRUN,
    diagdist,
    doctor,
    execute,
    linux_only,
    needs_namespaces,
    python_with,
    replacing,
    variant,
)
from resolvers import SILENT_RESOLVER, check_stalling_look_ups

from diagdist.probes.host import resources
from diagdist.probes.host.variables import judge_variables


def torchrun_with_fixes(folder, **options):
    (folder / "job.py").write_text(ALL_REDUCE_JOB)
    script = f'. {folder}/fixes/apply.sh; exec "$@"'
    return execute(
        "sh", "-c", script, "sh", sys.executable, *TORCHRUN, folder / "job.py", leaves_files=True, **options
    )


@linux_only
@pytest.mark.torch
def test_a_wrong_gloo_interface_is_reported_once_and_its_fix_makes_torchrun_work(tmp_path):
    broken = {"GLOO_SOCKET_IFNAME": "eth9"}
    run = doctor("--out", tmp_path, variables=broken)
    assert run.code == 1
    assert [root for root in run.roots if root[0] == "fail"] == [("fail", "gloo-ifname-invalid")]
    assert run.results["launch.static"]["status"] == "skip"
    assert run.results["collectives.gloo"]["reproducer"]["reproduced"] is True
    assert torchrun_with_fixes(tmp_path, variables=broken).out.count("total=2") == 2


@needs_namespaces
@pytest.mark.torch
@pytest.mark.variant
def test_an_unresolvable_host_name_is_reported_once_and_its_fix_makes_torchrun_work(tmp_path):
    run = doctor(
        "--only=launch.standalone,host.hostname", "--timeout=6", "--out", tmp_path, host="hostname ghost-node"
    )
    assert (run.code, run.roots) == (1, [("fail", "own-hostname-unresolvable")])
    assert run.results["launch.standalone"]["summary"].startswith("hung")
    assert run.results["launch.standalone"]["reproducer"]["reproduced"] is True
    assert "ghost" not in run.out
    assert torchrun_with_fixes(tmp_path, host="hostname ghost-node").out.count("total=2") == 2


@needs_namespaces
@pytest.mark.parametrize(
    ("host", "only", "root"),
    [
        ("ip link set lo down", "rendezvous", ("fail", "loopback-down")),
        (
            "echo 40000 40001 >/proc/sys/net/ipv4/ip_local_port_range",
            "rendezvous",
            ("fail", "ports-exhausted"),
        ),
        ("export PET_MASTER_ADDR=192.0.2.1", "host.master-address", ("fail", "bad-variable")),
        ("ulimit -n 16", "launch.static,host.limits", ("fail", "fd-limit")),
        ("ulimit -v 400000", "install.torch,host.limits", ("fail", "memory-limit")),
        ("ulimit -f 0", "host", ("fail", "resource-limit")),
        ("mount -t tmpfs -o size=64m none /dev/shm", "host.shared-memory", ("warn", "dataloader-shm-sigbus")),
        ("export MASTER_ADDR=nowhere.invalid", "host.master-address", ("fail", "master-unreachable")),
        ("export MASTER_ADDR=' 127.0.0.1'", "host.master-address", ("fail", "master-unreachable")),
        (
            SILENT_RESOLVER + replacing("/etc/hosts", "127.0.0.1 localhost\n"),
            "host.reverse-dns",
            ("warn", "reverse-dns-slow"),
        ),
    ],
    ids=[
        "loopback",
        "ports",
        "remote master",
        "files",
        "memory",
        "file size",
        "shm",
        "master",
        "space",
        "resolver",
    ],
)
@pytest.mark.torch
def test_a_broken_host_gives_its_cause_once(host, only, root):
    run = doctor("--only", only, host=host)
    assert (run.code, run.roots) == (int(root[0] == "fail"), [root])


@needs_namespaces
def test_a_misspelt_interface_and_a_full_temporary_folder_fail_their_own_checks(tmp_path):
    assert doctor("--only=host.interfaces", host="export GLOO_SOCKET_IFNAME=^lo").roots == [
        ("fail", "gloo-ifname-invalid")
    ]
    tiny = f"mount -t tmpfs -o size=16k none {tmp_path}; export TMPDIR={tmp_path}"
    assert doctor("--only=host.tempdir", host=tiny).roots == [("fail", "tempdir-unusable")]


@needs_namespaces
@pytest.mark.torch
def test_oddities_that_break_nothing_raise_no_alarm():
    hold = "import os, socket, time; s = socket.create_server(('', 29500)); os.fork() or time.sleep(999)"
    host = (
        "echo 1 >/proc/sys/net/ipv6/conf/all/disable_ipv6 || true\n"
        + replacing("/etc/resolv.conf", "nameserver 192.0.2.1\n")
        + f'{sys.executable} -c "{hold}" >/dev/null 2>&1\nexport USE_LIBUV=0'
    )
    run = doctor(host=host)
    assert run.code == 0, run.out
    assert run.results["launch.standalone"]["status"] == "pass"


@linux_only
@pytest.mark.parametrize("source", ["--master-port", "MASTER_PORT", "PET_MASTER_PORT"])
def test_a_held_port_names_its_holder(source):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        flags, variables = ([source, port], {}) if source.startswith("-") else ([], {source: port})
        run = doctor("--only=host.port", "--skip=install.launcher", *flags, variables=variables)
    assert run.roots == [("fail", "port-in-use")]
    assert f"process {os.getpid()}" in run.results["host.port"]["summary"]


@linux_only
@pytest.mark.parametrize(
    ("name", "value", "check"),
    [
        ("TORCH_DISTRIBUTED_DEBUG", "loud", "install.torch"),
        variant("PET_MAX_RESTARTS", "x", "host.launcher-variables"),
        ("MASTER_PORT", "70000", "host.variables"),
    ],
)
@pytest.mark.torch
def test_the_variable_at_fault_is_singled_out(name, value, check):
    run = doctor("--only", check, variables={name: value, "OMP_NUM_THREADS": "1"})
    assert run.roots == [("fail", "bad-variable")]
    assert run.results[check]["variables"] == {name: value}
    assert (run.results[check]["fixes"][0]["text"], run.results[check]["fixes"][0]["verified"]) == (
        f"Unset {name}.",
        True,
    )


@linux_only
@pytest.mark.torch
def test_a_torchrun_of_another_environment_is_a_warning(tmp_path):
    execute(sys.executable, "-m", "venv", "--without-pip", tmp_path)
    (tmp_path / "bin/torchrun").write_text(f"#!{tmp_path}/bin/python\n")
    (tmp_path / "bin/torchrun").chmod(0o755)
    run = execute(
        *DIAGDIST,
        "doctor",
        "--format=json",
        "--only=install.torchrun",
        "--skip=launch.static",
        variables={"PATH": tmp_path / "bin"},
    )
    assert run.roots == [("warn", "torchrun-wrong-interpreter")]
    assert diagdist("doctor", "--format=json", "--only=install.torch", "--python", tmp_path).roots == [
        ("fail", "torch-missing")
    ]


@linux_only
@pytest.mark.parametrize(
    ("kilobytes", "cause"), [(900_000, "memory-limit"), (3_000_000, "torch-import-crash")]
)
@pytest.mark.torch
def test_a_silent_crash_is_laid_at_the_memory_limit_only_if_torch_cannot_fit(kilobytes, cause, tmp_path):
    python = python_with(tmp_path, {"torch/__init__.py": "import ctypes; ctypes.string_at(0)"})
    run = doctor("--only=install.torch,host.limits", "--python", python, shell=f"ulimit -v {kilobytes}")
    assert [found for status, found in run.roots if status == "fail"] == [cause]


@linux_only
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.torch
@pytest.mark.variant
def test_look_ups_that_stall_and_fail_are_named_and_nothing_is_just_hung(tmp_path):
    check_stalling_look_ups("Mac-17.local", "ci-macos-hostname", tmp_path)


@pytest.mark.parametrize(
    ("settings", "status"),
    [
        ("PET_NNODES=2", "fail"),
        ("PET_NNODES=2 PET_MASTER_ADDR=n0", "fail"),
        ("PET_NNODES=2 PET_MASTER_ADDR=n0 KUBERNETES_SERVICE_HOST=k", "pass"),
        ("PET_NODE_RANK=1", "fail"),
        ("PET_MODULE=1", "fail"),
        ("PET_RDZV_CONF=is_host=0", "fail"),
        ("PET_STANDALONE=1", "warn"),
        ("PET_NPROC_PER_NODE=8", "warn"),
        ("PET_NNODES=1 PET_NODE_RANK=0 PET_MODULE=0 PET_LOCAL_ADDR=127.0.0.1", "pass"),
    ],
)
def test_settings_that_change_a_plain_torchrun(settings, status):
    assert judge_variables(dict(item.split("=", 1) for item in settings.split())).status == status


def test_a_full_table_of_connections_is_a_warning():
    assert [bool(resources.judge_table(used, 1000)) for used in (500, 999)] == [False, True]


@needs_namespaces
def test_nccl_passes_over_an_interface_that_does_not_run_or_lacks_its_family():
    host = "ip link add a0 type veth peer name b0; ip addr add 10.9.0.1/24 dev a0; ip link set a0 up"
    code = "import os; from diagdist.probes.gpu.settings import *; print(interfaces_for_nccl(os.environ))"
    assert execute(sys.executable, "-c", code, host=host).out == "['lo']\n"
    assert execute(sys.executable, "-c", code, host="export NCCL_SOCKET_FAMILY=AF_INET6").out == "[]\n"
