"""The interpreter, torch and its launcher, and the libraries that break when that launcher does."""

import os
import shutil
from dataclasses import replace

from diagdist.blame.sentences import describe_exit
from diagdist.model.report import Result
from diagdist.probes.check import Check, Context, Live, passed, skipped, verdict
from diagdist.probes.facts import LauncherFacts, PythonFacts, TorchFacts
from diagdist.processes.outcome import Outcome
from diagdist.processes.plan import Plan, Scenario, for_local_job
from diagdist.report.sanitize import one_line
from diagdist.repro.scenarios import install

# torchrun may be a script, a shim or an .exe. This makes whatever Python it starts own up and stop.
_WHO_ARE_YOU = """\
import os, sys
os.write(1, b"\\nprefix=" + sys.prefix.encode("utf-8", "replace") + b"\\n")
os._exit(0)
"""


def _python(context: Context, outcome: Outcome) -> Result:
    context.facts.python = PythonFacts(**outcome.value)
    return passed(f"Python {context.facts.python.python} starts")


def _torch(context: Context, outcome: Outcome) -> Result:
    context.facts.torch = TorchFacts(**outcome.value)
    return passed(f"torch {context.facts.torch.version} imports and computes")


def _why_no_torch(context: Context, outcome: Outcome, result: Result) -> Result:
    if not outcome.records or result.cause not in (None, "worker-crashed"):
        return replace(result, rank=None)
    if outcome.hung_after is not None:
        cause = "torch-import-hang"
    elif any(record.error for record in outcome.records):
        cause = "torch-import-error"
    else:
        cause = "torch-import-crash"
    return replace(result, cause=cause, rank=None)


def _backends(context: Context, outcome: Outcome) -> Result:
    context.facts.backends = tuple(outcome.value)
    return passed("built with " + ", ".join(outcome.value))


def _launcher(context: Context, outcome: Outcome) -> Result:
    context.facts.launcher = LauncherFacts(**outcome.value)
    return passed("the launcher's modules import")


async def _torchrun(context: Context) -> Result:
    path = shutil.which("torchrun", path=context.variables.get("PATH"))
    if path is None or context.facts.python is None:
        return skipped("no torchrun on PATH; the checks use python -m torch.distributed.run")
    with context.runner.supervisor.job() as job:
        (job.folder / "sitecustomize.py").write_text(_WHO_ARE_YOU)
        variables = for_local_job(context.variables) | {"PYTHONPATH": str(job.folder)}
        try:
            run = await context.runner.command([path, "--help"], variables, context.options.timeout)
        except OSError as error:
            return _wrong_torchrun(f"{path} cannot start its interpreter: {error.strerror}")
    _, found, prefix = run.output.rpartition("\nprefix=")
    if found and _same_folder(prefix.strip(), context.facts.python.prefix):
        return passed("the torchrun on PATH runs this interpreter")
    if found:
        return _wrong_torchrun(
            f"{path} runs the Python in {prefix.strip()}, not in {context.facts.python.prefix}"
        )
    if run.exit_code:
        return _wrong_torchrun(f"{path} {describe_exit(run.exit_code)}: {one_line(run.output, 200)}")
    return skipped(f"could not tell which interpreter {path} runs")


def _wrong_torchrun(summary: str) -> Result:
    return verdict("warn", summary, "torchrun-wrong-interpreter")


def _same_folder(one: str, other: str) -> bool:
    return os.path.normcase(os.path.realpath(one)) == os.path.normcase(os.path.realpath(other))


CHECKS = (
    Check(
        "install.python",
        "The interpreter starts in this environment",
        Live(Plan(install.describe_python, ranks=1, imports_torch=False), _python),
        requires=("host.tempdir",),
    ),
    Check(
        "install.torch",
        "torch imports, is the real package, and exits cleanly",
        Live(Plan(install.import_torch, ranks=1, checks_exit=True), _torch, explain=_why_no_torch),
        requires=("host.tempdir",),
    ),
    Check(
        "install.distributed",
        "torch.distributed is built in",
        Live(Plan(install.distributed_is_built, ranks=1), "torch.distributed is built in", shares="install"),
        requires=("install.torch",),
    ),
    Check(
        "install.backends",
        "Which backends are built in",
        Live(Plan(install.backends, ranks=1), _backends, shares="install"),
        requires=("install.distributed",),
    ),
    Check(
        "install.launcher",
        "The launcher's modules import",
        Live(Plan(install.import_launcher, ranks=1), _launcher, shares="install"),
        requires=("install.distributed",),
    ),
    Check(
        "install.torchrun",
        "The torchrun on PATH belongs to this interpreter",
        _torchrun,
        requires=("install.python", "install.torch"),
    ),
)


def _imports(name: str, what: str, scenario: Scenario, *needs: set[str]) -> Check:
    """Each of `needs` lists packages of which one must be installed."""

    async def installed(context: Context, plan: Plan) -> Plan | Result:
        packages = context.facts.packages
        missing = [min(options) for options in needs if not options & packages.keys()]
        return skipped(f"{missing[0]} is not installed") if missing else plan

    live = Live(Plan(scenario, ranks=1, extra_seconds=15), f"{what} imports", installed, severity="warn")
    return Check(
        f"libraries.{name}",
        f"{what} imports, if installed",
        live,
        ("install.python", "install.torch"),
        tier="full",
    )


LIBRARY_CHECKS = (
    _imports("accelerate", "accelerate", install.import_accelerate, {"accelerate"}),
    _imports(
        "lightning", "Lightning's Trainer", install.import_lightning, {"lightning", "pytorch-lightning"}
    ),
    _imports("transformers", "transformers' Trainer", install.import_trainer, {"transformers"}),
)
