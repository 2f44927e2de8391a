"""Reproducers for results: what is carried into one, and whether it reproduces."""

import asyncio
import math
import re
from collections.abc import Mapping
from dataclasses import replace

from diagdist.checking.attribution import Results
from diagdist.checking.schedule import Progress
from diagdist.fixes import culprits
from diagdist.model.report import Environment, Reproducer, Result
from diagdist.probes import CHECKS
from diagdist.probes.check import DEFAULT_RANKS, DEFAULT_TIMEOUT, Context, Live
from diagdist.probes.host.resources import LIMITS
from diagdist.processes.plan import for_local_job
from diagdist.report.wording import counted
from diagdist.repro.generate import WATCHDOG_MARK, Request, generate
from diagdist.repro.scenarios.groups import PLANTED

MAX_VARIABLES, MAX_RANKS = 3, 128
MIN_TIMEOUT, MAX_TIMEOUT = 30, 600  # seconds, which include importing torch
# A setting is never carried if it can name code to load, a file to write or a machine to contact.
_UNSAFE_NAME = re.compile(
    "PLUGIN|PATH|DIR|FILE|LIB(?!UV)|EXEC|MODULE|PYTHON|INJECT|TOOL|SPECS|HANDLER|HOME|CACHE|PREFIX|CONF"
    "|ENDPOINT|ADDR|COMM_ID|HOST|URL|LOGS|REGISTR|CMD|COMMAND"
)
_PLAIN_VALUE = re.compile(r"[A-Za-z0-9_ ,.:=^+-]{0,60}")


def source(
    result: Result, results: Results, environment: Environment, timeout: float = DEFAULT_TIMEOUT
) -> str:
    """Takes only validated data, since `result` may come from a stranger's report."""
    check = CHECKS[result.id]
    live = check.how
    assert isinstance(live, Live)
    chain = [result]
    while chain[-1].due_to in results and len(chain) < 4:
        chain.append(results[chain[-1].due_to])
    at_fault = {name: value for link in chain for name, value in link.variables.items()}
    variables = dict([item for item in at_fault.items() if _can_carry(*item)][:MAX_VARIABLES])
    header = {
        "Check": result.id,
        "Environment": f"torch {environment.torch or 'unusable'}, Python {environment.python}, {environment.os}",
        "Command": f"python {result.id}.py",
        "Expected": f"{check.title}.",
        "Seen": _seen(result, chain[-1]),
    }
    if left_out := len(at_fault) - len(variables):
        header["Not set"] = (
            f"{counted(left_out, 'variable')} that may not be safe to carry over; see the report."
        )
    extra = live.plan.extra_seconds + sum(live.plan.slow_stages.values())
    seconds = min(max(2 * timeout, MIN_TIMEOUT) + extra, MAX_TIMEOUT)
    if live.slow_after and result.status != "fail":
        seconds = live.slow_after
    ranks = result.world_size if result.world_size in range(1, MAX_RANKS + 1) else None
    world_size = ranks or live.plan.ranks or DEFAULT_RANKS
    limits = _limits({name: value for link in chain for name, value in link.limits.items()})
    expects_failure = result.family == "failure"
    return generate(
        Request(live.plan, world_size, math.ceil(seconds), header, variables, limits, expects_failure)
    )


def _seen(result: Result, root: Result) -> str:
    if result.status == "pass":
        return "It passed."
    return f"Not run, because of {root.id}: {root.summary}" if result.status == "skip" else result.summary


def _can_carry(name: str, value: str) -> bool:
    is_setting = name.isascii() and len(name) < 60 and culprits.SETTINGS.fullmatch(name)
    is_risky = _UNSAFE_NAME.search(name.upper()) or culprits.NCCL_TRANSPORT.fullmatch(name)
    return bool(is_setting and not is_risky and _PLAIN_VALUE.fullmatch(value))


def _limits(limits: Mapping[str, int]) -> dict[str, int]:
    known = [
        limit
        for limit in LIMITS
        if limit.source.isupper() and 0 <= limits.get(limit.source, -1) < limit.enough
    ]
    return {limit.source: limits[limit.source] for limit in known[:2]}


async def attach(results: Results, environment: Environment, context: Context, progress: Progress) -> Results:
    """Give each live check that failed or warned its reproducer, and run it if the options say so."""

    async def with_reproducer(result: Result) -> Result:
        if result.status not in ("fail", "warn") or not isinstance(CHECKS[result.id].how, Live):
            return result
        script = source(result, results, environment, context.options.timeout)
        reproduced = None
        if context.options.run_reproducers:
            progress.started(f"reproducer of {result.id}")
            reproduced = await _reproduces(script, result, context)
            progress.finished(f"reproducer of {result.id}")
        return replace(result, reproducer=Reproducer(script, reproduced))

    return {result.id: result for result in await asyncio.gather(*map(with_reproducer, results.values()))}


async def _reproduces(script: str, result: Result, context: Context) -> bool | None:
    own_limit = int(re.findall(r"^TIMEOUT = (\d+)", script, re.MULTILINE)[0])
    try:
        with context.runner.supervisor.job() as job:
            path = job.folder / f"{result.id}.py"
            path.write_text(script, encoding="utf-8")
            command, variables = (
                [context.options.python, str(path)],
                for_local_job(context.variables),
            )
            run = await context.runner.command(command, variables, 2 * own_limit + 15, imports_torch=True)
    except OSError:
        return None
    return bool(run.exit_code) and _fails_alike(result, run.output)


def _fails_alike(result: Result, output: str) -> bool:
    if result.hung_after is not None:
        return WATCHDOG_MARK in output or "TimeoutExpired" in output
    errors = [item.error for item in result.evidence if item.error and PLANTED not in item.error]
    messages = [
        error.partition(": ")[2] for error in errors if not error.startswith(("SystemExit", "ChildFailed"))
    ]
    return not messages or any(_gist(message)[:50] in _gist(output) for message in messages)


def _gist(text: str) -> str:
    """Without what differs from run to run: ports, process ids and paths."""
    return re.sub(r"\S*[/\\]\S*|[\d\s]+", "", text)
