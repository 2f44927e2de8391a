"""Write a scenario and a small launcher into one standalone script.

Every process arms faulthandler's watchdog, which prints its stack and ends it. That bounds a hang
and leaves nothing behind, on every system, with no supervisor.
"""

import ast
import inspect
import json
import re
import shlex
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from diagdist.model.report import Environment, Result
from diagdist.processes.plan import Plan
from diagdist.report.sanitize import one_line
from diagdist.repro.scenarios import cluster, drivers
from diagdist.repro.scenarios.groups import PLANTED

# The first two lines are fixed: Python would obey an encoding named in either.
MARK = "# A reproducer written by diagdist. It needs only torch and the standard library.\n#\n"
WATCHDOG_MARK = "Timeout ("
_WIDTH = 100

_WORKER = """\
def worker({parameter}):
    faulthandler.enable()
    faulthandler.dump_traceback_later(TIMEOUT, exit=True)
{body}"""
_FREE_PORT = """\
def free_port():
    with socket.create_server(("", 0)) as server:
        return str(server.getsockname()[1])"""
_OWN_TEMPORARY_FILES = 'os.environ["TMPDIR"] = tempfile.tempdir = folder'  # launchers leave some behind
_CLUSTER_MAIN = """\
if __name__ == "__main__":
    faulthandler.dump_traceback_later({seconds}, exit=True)
    os.environ.update(NODES_BACKEND="{backend}", NODES_WORLD_SIZE="{world_size}")
    all_reduce_across_nodes(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))"""
_ONE_LAUNCHER = "sys.exit(subprocess.call(command, timeout=2 * TIMEOUT))"
_AGENTS = """\
agents = [subprocess.Popen([*command[:3], f"--node_rank={node}", *command[3:]]) for node in (0, 1)]
try:
    sys.exit(any(agent.wait(2 * TIMEOUT) for agent in agents))
finally:
    for agent in agents:
        agent.terminate()
        agent.wait()"""
# A worker that outlives its launcher keeps the pipe open until its watchdog writes to it.
_START_PIPED = """\
launcher = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace")
limit = threading.Timer(2 * TIMEOUT, launcher.kill)
limit.daemon = True
limit.start()
"""
_RAISE = f"""{_START_PIPED}\
print(output := launcher.communicate()[0])
assert "{WATCHDOG_MARK}" not in output and limit.is_alive(), "the job hung after rank 1 raised"
assert launcher.returncode and "{PLANTED}" in output, "the launcher hid rank 1's exception\""""
_TERMINATE = f"""{_START_PIPED}\
output = ""
while output.count("waiting to be stopped") < WORLD_SIZE and (line := launcher.stdout.readline()):
    output += line
launcher.terminate()
print(output := output + launcher.stdout.read())
assert output.count("waiting to be stopped") >= WORLD_SIZE, "the workers did not start"
assert "{WATCHDOG_MARK}" not in output and limit.is_alive(), "the job outlived SIGTERM\""""


@dataclass(frozen=True)
class Request:
    plan: Plan
    world_size: int
    timeout: int
    header: Mapping[str, str]
    variables: Mapping[str, str]
    limits: Mapping[str, int]  # by their names in the resource module
    expects_failure: bool = False  # the launcher is to fail, and is judged on how


def generate(request: Request) -> str:
    plan = request.plan
    functions: list[Callable[..., object]] = [plan.scenario, *filter(None, [plan.launch.driver])]
    parts = [text for function in functions for text in definitions(function)]
    scenario = "\n".join(parts)
    main = _main(request, scenario)
    if "free_port" in main:
        parts.append(_FREE_PORT)
    parts += [_worker(request, scenario), main]
    code = "\n\n\n".join(parts)
    constants = (
        f"WORLD_SIZE = {request.world_size}\n"
        f"TIMEOUT = {request.timeout}  # seconds, after which a process prints its stack and exits"
    )
    imports = "\n".join(_imports(code, *functions))
    return f"{MARK}{_header(request.header)}\n{imports}\n\n{constants}\n\n\n{code}\n"


def for_cluster(result: Result, environment: Environment, flags: Sequence[str], world_size: int) -> str:
    """A script for torchrun, which the user starts on every node."""
    scenario, backend = cluster.all_reduce_across_nodes, "nccl" if result.id == "cluster.nccl" else "gloo"
    code = "\n\n\n".join(
        [
            *definitions(scenario),
            _CLUSTER_MAIN.format(
                backend=backend, world_size=int(world_size), seconds=300 if backend == "nccl" else 90
            ),
        ]
    )
    header = {
        "Check": result.id,
        "Environment": f"torch {environment.torch}, Python {environment.python}, {environment.os}",
        "Command": f"on each node, torchrun {shlex.join(flags)} {result.id}.py",
        "Expected": "Every node exits with 0.",
        "Seen": result.summary,
    }
    return f"{MARK}{_header(header)}\n" + "\n".join(_imports(code, scenario)) + f"\n\n\n{code}\n"


def _header(fields: Mapping[str, str]) -> str:
    lines = []
    for name, text in fields.items():
        safe = one_line(text, 1000).encode("ascii", "backslashreplace").decode()
        wrapper = textwrap.TextWrapper(_WIDTH, f"# {name + ':':<13}", "#" + " " * 14, break_on_hyphens=False)
        wrapper.max_lines = {"Seen": 3, "Command": 3, "Expected": 2}.get(name, 1)
        lines += wrapper.wrap(safe)
    return "\n".join(lines)


def _worker(request: Request, scenario: str) -> str:
    launch, body = request.plan.launch, []
    if launch.is_direct and "env://" in scenario:
        body.append("os.environ.update(RANK=str(rank), WORLD_SIZE=str(WORLD_SIZE))")
    from_launcher = launch.driver is drivers.etcd_launch  # which passes no rank
    rank = 'int(os.environ["RANK"])' if from_launcher else "rank"
    body.append(f"{request.plan.scenario.__name__}({rank}, WORLD_SIZE)")
    return _WORKER.format(parameter="" if from_launcher else "rank", body=_indent("\n".join(body)))


def _main(request: Request, scenario: str) -> str:
    launch = request.plan.launch
    setup = [
        f"os.environ[{json.dumps(name)}] = {json.dumps(value)}" for name, value in request.variables.items()
    ]
    setup += [
        f"resource.setrlimit(resource.{name}, ({value}, {value}))" for name, value in request.limits.items()
    ]
    if (
        not launch.agents
        and re.search("MASTER_PORT|env://", scenario)
        and launch.driver is not drivers.etcd_launch
    ):
        setup.append('os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port())')
    if "OTHER_PORT" in scenario:
        setup.append('os.environ["OTHER_PORT"] = free_port()')
    child, start = _launching(request, bool(setup))
    in_folder = [_OWN_TEMPORARY_FILES] if request.plan.imports_torch or launch.agents else []
    if "STORE_FILE" in scenario:
        in_folder.append('os.environ["STORE_FILE"] = folder.replace(os.sep, "/") + "/store"')
    if in_folder:
        start = "with tempfile.TemporaryDirectory() as folder:\n" + _indent("\n".join([*in_folder, start]))
    body = _indent("\n".join([*setup, start]))
    if child:
        return f'if __name__ == "__main__" and "child" in sys.argv:\n    {child}\nelif __name__ == "__main__":\n{body}'
    return f'if __name__ == "__main__":\n{body}'


def _launching(request: Request, has_setup: bool) -> tuple[str, str]:
    """What the script does when it is its own child, if it ever is, and how the job starts."""
    plan, launch = request.plan, request.plan.launch
    itself = 'command = [sys.executable, __file__, "child"]\n'
    if launch.agents:
        if len(launch.agents) > 1:
            ending = _AGENTS
        elif request.expects_failure:
            ending = _RAISE
        elif plan.terminate_launcher:
            ending = _TERMINATE
        else:
            ending = _ONE_LAUNCHER
        return 'worker(int(os.environ["RANK"]))', _torchrun(plan) + ending
    if launch.driver and request.expects_failure:
        return f"{launch.driver.__name__}(worker, WORLD_SIZE)", itself + _RAISE
    if not launch.driver and request.world_size == 1:
        # Some settings and limits act only on a new process.
        return ("worker(0)", itself + _ONE_LAUNCHER) if has_setup else ("", "worker(0)")
    start = "import torch.multiprocessing\n\ntorch.multiprocessing.spawn(worker, nprocs=WORLD_SIZE)"
    if launch.driver:
        start = f"{launch.driver.__name__}(worker, WORLD_SIZE)"
    return "", f"faulthandler.dump_traceback_later(2 * TIMEOUT, exit=True)\n{start}"


def _torchrun(plan: Plan) -> str:
    flags = [flag for flag in plan.launch.agents[0] if not flag.startswith(("--node_rank", "--monitor"))]
    words = [flag.replace("{port}", "{free_port()}").replace("{ranks}", "{WORLD_SIZE}") for flag in flags]
    literals = [f'f"{word}"' if "{" in word else f'"{word}"' for word in words]
    return f'command = [sys.executable, "-m", "{plan.launch.module}", {literals[0]}]\n' + "".join(
        f"command += [{line.removesuffix(',')}]\n"
        for line in textwrap.wrap(
            ", ".join([*literals[1:], "__file__", '"child"']), 76, break_on_hyphens=False
        )
    )


def _indent(text: str) -> str:
    return textwrap.indent(text, "    ")


def definitions(function: Callable[..., object]) -> list[str]:
    text = Path(inspect.getfile(function)).read_text(encoding="utf-8")
    defined = {node.name: node for node in ast.parse(text).body if isinstance(node, ast.FunctionDef)}
    needed = {function.__name__}
    while more := {name for own in needed for name in _names(defined[own])} & defined.keys() - needed:
        needed |= more
    return [ast.get_source_segment(text, node) or "" for name, node in defined.items() if name in needed]


def _imports(code: str, *functions: Callable[..., object]) -> list[str]:
    """The imports that `code` needs, out of those in the modules of `functions` and the launchers' own."""
    available = {
        f"import {name}"
        for name in ("faulthandler", "os", "resource", "socket", "subprocess", "sys", "tempfile", "threading")
    }
    for function in functions:
        for node in ast.parse(Path(inspect.getfile(function)).read_text(encoding="utf-8")).body:
            if isinstance(node, ast.Import):
                available |= {f"import {alias.name}" for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                available |= {f"from {node.module} import {alias.name}" for alias in node.names}
    tree = ast.parse(code)
    used = _names(tree) | {ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    needed = [line for line in available if line.split()[-1] in used]
    return sorted(needed, key=lambda line: (line.startswith("from"), line))


def _names(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
