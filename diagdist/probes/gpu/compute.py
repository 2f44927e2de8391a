"""The checks that put the GPUs to work: a kernel on each, and an all-reduce between them."""

import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

from diagdist.model.report import Result
from diagdist.probes.check import Check, Context, Live, passed, skipped, verdict
from diagdist.probes.facts import Survey
from diagdist.probes.gpu.settings import why_none
from diagdist.probes.gpu.survey import survey
from diagdist.processes.outcome import Outcome
from diagdist.processes.plan import Plan
from diagdist.report.wording import counted
from diagdist.repro.scenarios import gpus as scenarios

_COMMUNICATOR, _ALL_REDUCING = "creating NCCL's communicator", "all-reducing"
# Eight B200s have needed more than a minute, nearly all of it to load NCCL's kernels.
SLOW_STAGES = {"starting CUDA": 90, _COMMUNICATOR: 240}
_BOILERPLATE = re.compile(r" (Search for `|CUDA kernel errors might).*")
_BUSY = ("gpu-busy", "gpu-unavailable")
Pair = tuple[int, int]


def on_gpus(plan: Plan, indexes: Sequence[int]) -> Plan:
    return replace(plan, ranks=len(indexes), variables={"GPU_INDEXES": ",".join(map(str, indexes))})


def _free(context: Context, gpus: Survey) -> list[int] | Result:
    if not gpus.usable:
        return skipped(why_none(gpus, context.variables))
    free = [index for index in gpus.free if index not in context.facts.busy_gpus]
    if len(free) < max(context.options.gpus, 1):
        return _busy(context, f"other jobs have {len(gpus.usable) - len(free)} of {len(gpus.usable)} GPUs")
    return free


def _busy(context: Context, summary: str) -> Result:
    wanted = context.options.gpus
    return verdict("fail", f"--gpus {wanted}, but {summary}", "gpu-busy") if wanted else skipped(summary)


async def _plan_kernels(context: Context, plan: Plan) -> Plan | Result:
    free = _free(context, await survey(context))
    return free if isinstance(free, Result) else on_gpus(plan, free)


def _computed(context: Context, outcome: Outcome) -> Result:
    gpus = context.facts.gpus or Survey()
    answers = [record.values[0] for record in outcome.ranks]
    offered = [index for index in gpus.free if index not in context.facts.busy_gpus]
    context.facts.busy_gpus |= {
        index for index, answer in zip(offered, answers, strict=False) if answer == "busy"
    }
    tested, untested = answers.count("ok"), len(gpus.usable) - answers.count("ok")
    if tested < max(context.options.gpus, 1):
        return _busy(context, f"other jobs have {untested} of {len(gpus.usable)} GPUs")
    left_out = f"; other jobs have {untested} more, which were not tested" if untested > 0 else ""
    return passed(f"kernels give the right values on {counted(tested, 'GPU')}{left_out}")


def explain_kernels(context: Context, outcome: Outcome, result: Result) -> Result:
    gpus = context.facts.gpus or Survey()
    if result.cause in _BUSY:
        return _busy(context, "another job has filled a GPU")
    context.facts.gpus_compute_wrongly = True
    if result.rank is None or result.rank >= len(gpus.free):
        return result
    index = gpus.free[result.rank]
    gpu = gpus.usable[index]
    summary = f"on GPU {index} ({gpu.name}), {_BOILERPLATE.sub('', result.summary)}"
    if result.cause == "gpu-not-supported" or not (result.cause or gpus.has_code_for(gpu)):
        code = f"This GPU is {gpu.architecture}, and this torch has code for {', '.join(gpus.architectures)}"
        return replace(result, summary=f"{summary}. {code}", cause="gpu-not-supported")
    return replace(result, summary=summary)


async def _plan_all_reduce(context: Context, plan: Plan) -> Plan | Result:
    gpus = await survey(context)
    if gpus.usable and not gpus.nccl:
        return skipped("this torch has no NCCL")
    free, options = _free(context, gpus), context.options
    return free if isinstance(free, Result) else on_gpus(plan, free[: options.gpus or options.nproc_per_node])


def explain_all_reduce(context: Context, outcome: Outcome, result: Result) -> Result:
    if result.cause in _BUSY:
        return _busy(context, "another job has filled a GPU")
    stages = {record.stage for record in outcome.ranks if not record.finished}
    if result.hung_after is None or result.cause:
        return result
    if stages == {_ALL_REDUCING} and outcome.world_size > 1:
        summary = f"the communicator was created, and the all-reduce then made no progress for {result.hung_after:.0f} s"
        return replace(result, summary=summary, cause="nccl-p2p-broken")
    if _COMMUNICATOR in stages:
        summary = f"NCCL had not created its communicator after {result.hung_after:.0f} s"
        return replace(result, summary=summary, cause="nccl-start-stalled")
    return result


async def _try_pairs(context: Context, plan: Plan, result: Result) -> Result:
    indexes = [int(index) for index in plan.variables["GPU_INDEXES"].split(",")]
    has_hung, facts = result.hung_after is not None, context.facts
    is_explained = result.cause not in (None, "nccl-p2p-broken") or (
        facts.gpus_compute_wrongly and not has_hung
    )
    if len(indexes) < 3 or is_explained or facts.has_tried_pairs:
        return result
    facts.has_tried_pairs = True

    async def works(pair: Pair) -> bool:
        context.runner.tell(f"the all-reduce failed; trying GPUs {pair[0]} and {pair[1]} alone")
        outcome = await replace(context, is_hurried=True).run(on_gpus(plan, pair))
        # A wrong sum is another fault than the hang that is being looked for.
        has_summed = any(record.error.startswith("AssertionError") for record in outcome.ranks)
        return outcome.ok or (has_hung and has_summed and outcome.hung_after is None)

    found = await search(indexes, works)
    return replace(
        result,
        summary=f"{result.summary}. {describe(found)}",
        cause="gpu-fails-in-pairs" if found.gpus or found.links else result.cause,
        rank=None,
        culprits=(),
    )


def _all_reduced(context: Context, outcome: Outcome) -> Result:
    count = outcome.world_size
    if count == 1:
        return passed("an NCCL all-reduce is right on 1 GPU, which tests no link")
    # As nccl-tests gives it: what each link has carried.
    bandwidth = f"{outcome.value * 2 * (count - 1) / count / 1e9:.1f} GB/s"
    summary = f"an NCCL all-reduce is right on {count} GPUs, with a bus bandwidth of {bandwidth} at 32 MB"
    return passed(summary, details={"bus bandwidth": bandwidth})


CHECKS = (
    Check(
        "gpu.kernel",
        "An addition and a matrix product give the right values on each free GPU",
        Live(
            Plan(scenarios.run_kernels, ranks=1, slow_stages=SLOW_STAGES),
            _computed,
            _plan_kernels,
            explain_kernels,
            fresh=True,
        ),
        requires=("gpu.count",),
    ),
    Check(
        "gpu.all-reduce",
        "An NCCL all-reduce with one rank for each free GPU gives the right values, and how fast",
        Live(
            Plan(scenarios.nccl_all_reduce, ranks=1, extra_seconds=10, slow_stages=SLOW_STAGES),
            _all_reduced,
            _plan_all_reduce,
            explain_all_reduce,
            narrow=_try_pairs,
            fresh=True,
        ),
        requires=("gpu.count", "gpu.nccl", "gpu.nccl-interface"),
        after=("host.hostname", "host.reverse-dns", "gpu.kernel"),
    ),
)


@dataclass(frozen=True)
class Found:
    working: tuple[Pair, ...]
    failing: tuple[Pair, ...]
    gpus: tuple[int, ...] = ()  # each fails even with a partner that works with another
    links: tuple[Pair, ...] = ()  # each end works with another partner


async def search(indexes: Sequence[int], works: Callable[[Pair], Awaitable[bool]]) -> Found:
    """Try neighbours, and then each GPU of a failing pair with one that is known to work."""
    tried: dict[Pair, bool] = {}

    async def tries(one: int, other: int) -> bool:
        pair = min(one, other), max(one, other)
        if pair not in tried:
            tried[pair] = await works(pair)
        return tried[pair]

    ring = list(zip(indexes, [*indexes[1:], indexes[0]], strict=True))
    for half in (ring[::2], ring[1::2]):
        for pair in half:
            await tries(*pair)
        if len(set(tried.values())) == 2 or (len(tried) > 2 and not any(tried.values())):
            break
    failing = [pair for pair in tried if not tried[pair]]
    gpus: set[int] = set()
    links = []
    for pair in failing:
        good = [index for other in tried if tried[other] for index in other]
        if partner := [index for index in good if index not in pair][:1]:
            bad = {index for index in pair if index not in good and not await tries(index, *partner)}
            gpus |= bad
            if not bad:
                links.append(pair)
    return Found(
        working=tuple(pair for pair in tried if tried[pair]),
        failing=tuple(pair for pair in tried if not tried[pair]),
        gpus=tuple(sorted(gpus)),
        links=tuple(links),
    )


def describe(found: Found) -> str:
    if not found.failing:
        return f"Each of {len(found.working)} pairs of neighbours works by itself"
    if not found.working:
        return f"Each of {len(found.failing)} pairs fails too, so no single GPU is at fault"
    parts = [f"GPU {index} fails with each partner tried" for index in found.gpus]
    parts += [f"GPUs {one} and {other} fail together, and work with others" for one, other in found.links]
    return (
        f"In pairs, {'; '.join(parts)} (working: {_listed(found.working)}; failing: {_listed(found.failing)})"
    )


def _listed(pairs: Sequence[Pair]) -> str:
    return ", ".join(f"{one}-{other}" for one, other in pairs)
