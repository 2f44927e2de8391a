"""Every live check fails when the real torch under it is sabotaged."""

import asyncio
import os

import pytest
from harness import NO_LIBUV, doctor, posix_only, python_with, sabotaged_python

from diagdist.checking.schedule import timed
from diagdist.probes import CHECKS
from diagdist.probes.check import Context, Live, Options
from diagdist.probes.facts import Facts, PythonFacts
from diagdist.processes.runner import Runner
from diagdist.processes.supervisor import Supervisor

pytestmark = [posix_only, pytest.mark.torch]

NO_SUM = "dist.all_reduce = lambda *_, **__: None"
CRASH_AT_EXIT = "import atexit; os.environ.get('RANK') == '1' and atexit.register(os.kill, os.getpid(), 11)"
PHANTOM_GPU = """
    import types
    torch.version.cuda, torch.cuda.init = "12.8", lambda: None
    torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 1
    torch.cuda.get_arch_list = list
    torch.cuda.get_device_properties = lambda _: types.SimpleNamespace(name="Phantom")
    dist.is_nccl_available, torch.cuda.nccl.version = lambda: True, lambda: (2, 30, 7)
"""
WRONG_SUM = "all_reduce gave"
SABOTAGE = {  # check: what is done to torch, and what the summary must then say
    "install.distributed": ("dist.is_available = lambda: False", "is_available() is False"),
    "install.backends": (
        "for n in 'gloo nccl mpi ucc xccl'.split(): setattr(dist, f'is_{n}_available', bool)",
        "no distributed backend",
    ),
    "install.launcher": ("del signal.SIGKILL", "no attribute 'SIGKILL'"),
    "signals.available": ("import torch.distributed.run; del signal.SIGKILL", "no attribute 'SIGKILL'"),
    "signals.sigterm": ("signal.signal = lambda *_: None", "kept running"),
    "store.file": ("dist.FileStore.get = lambda *_: b'7'", "the store returned [7, 7]"),
    "store.tcp": (NO_LIBUV, "libuv"),
    "store.tcp-libuv": (NO_LIBUV, "libuv"),
    "store.tcp-no-libuv": ("dist.TCPStore.get = lambda *_: b'7'", "the store returned"),
    "rendezvous.file": ("dist.get_world_size = lambda: 1", "world size 1, not 2"),
    "rendezvous.env": (CRASH_AT_EXIT, "rank 1 was killed by SIGSEGV"),
    "rendezvous.tcp": (NO_SUM, WRONG_SUM),
    "collectives.gloo": ("os.environ['GLOO_SOCKET_IFNAME'] = 'eth9'", "eth9"),
    "collectives.common": ("dist.broadcast = lambda *_, **__: None", "broadcast gave [8]"),
    "collectives.ddp": (
        "torch.nn.parallel.DistributedDataParallel.forward = lambda s, x: s.module(x)",
        "gradient",
    ),
    "collectives.support": ("dist.all_to_all_single = lambda *_: None", "all_to_all_single gave"),
    "launch.static": (CRASH_AT_EXIT, "rank 1"),
    "launch.variables": ("dist.is_torchelastic_launched = bool", "is_torchelastic_launched() is False"),
    "launch.standalone": (NO_LIBUV, "libuv"),
    "launch.spawn": ("torch.multiprocessing.spawn = lambda *_, **__: None", "0 of 2 ranks finished"),
    "launch.tcp-agent-port": (
        "os.environ.pop('TORCHELASTIC_USE_AGENT_STORE', None)",
        "address already in use",
    ),
    "launch.c10d": (NO_LIBUV, "libuv"),
    "launch.legacy": (NO_LIBUV, "libuv"),
    "launch.two-agents": (NO_LIBUV, "libuv"),
    "launch.restart-static": ("", "still holds a key"),
    "launch.restart-c10d": ("", "still holds a key"),
    "launch.tcp-other-port": (NO_SUM + "; os.environ['TORCHELASTIC_USE_AGENT_STORE'] = 'False'", WRONG_SUM),
    "host.launcher-variables": ("os.environ['PET_MAX_RESTARTS'] = 'many'", "many"),
    "failure.pool": ("", "hung and never showed it"),
    "failure.torchrun": (
        "sys.excepthook = lambda *_: None; os.dup2(os.open(os.devnull, 1), 2)",
        "does not show its exception",
    ),
    "failure.spawn": (
        "torch.multiprocessing.ProcessContext.join = lambda s, *_: [s.processes[1].join(), s.processes[0].kill()]",
        "exited with code 0",
    ),
}
NO_NAMES = (
    "def fail(*_, **__): raise socket.gaierror(-2, 'Name or service not known')\nsocket.getaddrinfo = fail"
)
BROKEN_SOCKETS = {  # the same for the checks that import no torch
    "host.loopback": (
        "socket.create_connection = lambda *_, **__: socket.socket().send(b'!')",
        "Broken pipe",
    ),
    "host.hostname": (NO_NAMES, "does not resolve"),
    "host.reverse-dns": ("socket.getnameinfo = lambda *_: time.sleep(2.5)", "takes"),
}
LIBRARIES = {
    "libraries.accelerate": "accelerate",
    "libraries.lightning": "lightning",
    "libraries.transformers": "transformers",
    "failure.xla": "torch-xla",
}


def test_every_live_check_is_broken_here():
    with_own_test = {"install.python", "install.torch", "launch.etcd", "gpu.kernel", "gpu.all-reduce"}
    live = {check.id for check in CHECKS.values() if isinstance(check.how, Live)}
    assert live == {*SABOTAGE, *BROKEN_SOCKETS, *LIBRARIES, *with_own_test}


def run_alone(check_id, python, packages=(), variables=None):
    """Without its prerequisites, and without trying fixes."""
    with Supervisor() as supervisor:
        facts = Facts(
            python=PythonFacts(python="", executable="", prefix="", packages=dict.fromkeys(packages, "1"))
        )
        context = Context(
            Options(str(python)),
            Runner(supervisor, str(python)),
            {**os.environ, **(variables or {})},
            facts=facts,
        )
        return asyncio.run(timed(CHECKS[check_id], context))


@pytest.mark.parametrize("check_id", SABOTAGE)
def test_sabotage_is_noticed(check_id, tmp_path):
    code, words = SABOTAGE[check_id]
    result = run_alone(check_id, sabotaged_python(tmp_path, code or "pass"))
    assert result.status in ("fail", "warn"), result
    assert words in result.summary
    assert check_id == "launch.spawn" or result.evidence


@pytest.mark.parametrize("check_id", BROKEN_SOCKETS)
def test_broken_sockets_are_noticed(check_id, tmp_path):
    code, words = BROKEN_SOCKETS[check_id]
    result = run_alone(check_id, python_with(tmp_path, {"sitecustomize.py": f"import socket, time\n{code}"}))
    assert (result.is_problem, words in result.summary) == (True, True), result


@pytest.mark.parametrize("check_id", ["gpu.kernel", "gpu.all-reduce"])
def test_a_gpu_that_torch_cannot_use_fails(check_id, tmp_path):
    python = sabotaged_python(tmp_path, PHANTOM_GPU)
    result = run_alone(check_id, python, variables={"CUDA_VISIBLE_DEVICES": ""})
    assert (result.status, result.evidence[0].kind) == ("fail", "raised"), result


@pytest.mark.parametrize(("check_id", "package"), LIBRARIES.items())
def test_a_library_that_cannot_be_imported_is_a_warning(check_id, package, tmp_path):
    python = python_with(
        tmp_path, {f"{package.replace('-', '_')}/__init__.py": "import signal; signal.SIGNONE"}
    )
    result = run_alone(check_id, python, [package])
    assert (result.status, result.cause) == ("warn", "windows-signal-missing")


def test_a_broken_etcd_client_is_a_warning(tmp_path):
    python = python_with(tmp_path, {"etcd.py": "raise OSError('the client is damaged')"})
    (tmp_path / "etcd").symlink_to(python)
    result = run_alone("launch.etcd", python, ["python-etcd"], {"PATH": str(tmp_path)})
    assert (result.status, result.summary) == ("warn", "OSError: the client is damaged")


@pytest.mark.parametrize(
    ("files", "cause", "in_evidence"),
    [
        ({"torch/__init__.py": "import ctypes; ctypes.string_at(0)"}, "torch-import-crash", "string_at"),
        (
            {"torch/__init__.py": "import time\ntime.sleep(999)"},
            "torch-import-hang",
            'torch/__init__.py", line 2',
        ),
        ({"torch/__init__.py": "import no_such_dependency"}, "torch-import-error", "no_such_dependency"),
        ({"torch.py": "x = 1"}, "torch-shadowed", "not the real torch"),
    ],
)
def test_a_torch_that_does_not_import_blocks_the_rest(files, cause, in_evidence, tmp_path):
    run = doctor(
        "--python", python_with(tmp_path, files), "--timeout=2", "--skip=host.limits,host.shared-memory"
    )
    assert (run.code, run.roots, run.report["environment"]["torch"]) == (1, [("fail", cause)], None)
    assert in_evidence in run.results["install.torch"]["evidence"][0]["stack"]
    assert run.results["launch.static"]["due_to"] == "install.torch"


def test_an_interpreter_that_cannot_start_is_a_finding(tmp_path):
    run = doctor("--only=install.python", "--python", python_with(tmp_path, {}, "export PYTHONHOME=/nowhere"))
    assert run.code == 1
    assert "Fatal Python error" in run.results["install.python"]["summary"]


def test_a_hang_with_no_known_cause_shows_each_ranks_stack(tmp_path):
    python = sabotaged_python(
        tmp_path, "if os.environ.get('RANK') == '1': dist.all_reduce = lambda _: time.sleep(999)"
    )
    run = doctor(
        "--python", python, "--only=rendezvous.env", "--skip=collectives.gloo", "--timeout=3", "--full"
    )
    result = run.results["rendezvous.env"]
    assert (result["status"], result["cause"]) == ("fail", None)
    assert ["all_reduce" in item["stage"] and "line" in item["stack"] for item in result["evidence"]] == [
        True,
        True,
    ]


def test_a_fault_in_one_check_is_an_error_and_not_a_crash():
    result = run_alone("host.loopback", "/no/such/python")
    assert (result.status, "Traceback" in result.log) == ("error", True)


def test_a_failure_that_does_not_repeat_is_a_warning_and_blames_no_variable(tmp_path):
    seen = str(tmp_path / "seen")
    once = f"if not os.path.exists({seen!r}): os.mkdir({seen!r}); raise OSError('by chance')"
    run = doctor(
        "--python",
        sabotaged_python(tmp_path, once),
        "--only=install.torch",
        "--full",
        variables={"OMP_NUM_THREADS": 1},
    )
    assert (run.code, run.roots, run.results["install.torch"]["variables"]) == (
        0,
        [("warn", "intermittent-failure")],
        {},
    )
