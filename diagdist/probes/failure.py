"""One rank raises while another waits for it. The launcher must exit, show why, and leave nothing."""

from dataclasses import replace

from diagdist.model.report import Result
from diagdist.probes.check import Check, Context, Judge, Live, passed, skipped
from diagdist.probes.judging import broken
from diagdist.probes.launch import REAL_STATIC, SPAWN
from diagdist.probes.signals import LAUNCHER_GRACE_SECONDS
from diagdist.processes.outcome import Outcome
from diagdist.processes.plan import Launch, Plan
from diagdist.repro.scenarios import devices, drivers, groups
from diagdist.repro.scenarios.groups import PLANTED

_POOLS = (drivers.process_pool, drivers.xla_spawn)


def _judge_for(launch: Launch) -> Judge:
    def judge(context: Context, outcome: Outcome) -> Result:
        if not any(PLANTED in record.error for record in outcome.ranks):
            return broken(outcome)  # it never got that far
        shown = PLANTED in outcome.output
        if outcome.hung_after is not None and shown and "signal CTRL_C_EVENT" in outcome.output:
            summary = "rank 1's exception is shown, but Ctrl-C did not stop the rank that waits for it"
            return replace(broken(outcome, "warn", summary), cause="windows-launcher-cannot-kill")
        if outcome.hung_after is not None:
            summary = "rank 1 raised, but the launcher " + (
                "did not exit" if shown else "hung and never showed it"
            )
            cause = "pool-swallows-exception" if launch.driver in _POOLS else "launcher-leaves-workers"
        elif outcome.survivors:
            summary, cause = (
                f"ranks {list(outcome.survivors)} outlived the launcher",
                "launcher-leaves-workers",
            )
        elif not any(outcome.exit_codes):
            summary, cause = "rank 1 raised, but the launcher exited with code 0", None
        elif not shown:
            summary, cause = "rank 1 raised, but the launcher's output does not show its exception", None
        else:
            return passed("the launcher exits, shows the rank's exception and leaves no process")
        return replace(broken(outcome, summary=summary), cause=cause)

    return judge


async def _at_least_two_ranks(context: Context, plan: Plan) -> Plan:
    return plan if context.options.ranks > 1 else replace(plan, ranks=2)


async def _needs_xla(context: Context, plan: Plan) -> Plan | Result:
    if "torch-xla" not in context.facts.packages:
        return skipped("torch_xla is not installed")
    outcome = await context.run(Plan(devices.xla_devices, ranks=1, extra_seconds=60))
    if not outcome.ok:
        return broken(outcome, "warn")
    if outcome.value["kind"] in (None, "CPU") or outcome.value["count"] < 2:
        return skipped("torch_xla has fewer than two accelerator devices")
    return replace(plan, ranks=outcome.value["count"])


def _plan(launch: Launch, extra_seconds: float = 0) -> Plan:
    return Plan(groups.raise_on_one_rank, launch, raises_on_purpose=True, extra_seconds=extra_seconds)


def _live(plan: Plan) -> Live:
    return Live(plan, _judge_for(plan.launch), _at_least_two_ranks, fresh=True)


CHECKS = (
    Check(
        "failure.torchrun",
        "When a rank raises, torchrun exits, shows the exception and leaves no process",
        replace(_live(_plan(REAL_STATIC, LAUNCHER_GRACE_SECONDS)), shares="torchrun", fresh=False),
        requires=("launch.static", "rendezvous.file"),
    ),
    Check(
        "failure.spawn",
        "The same for torch.multiprocessing.spawn",
        _live(_plan(SPAWN, LAUNCHER_GRACE_SECONDS)),
        requires=("launch.spawn",),
        tier="full",
    ),
    Check(
        "failure.xla",
        "The same for xmp.spawn, where torch_xla has devices",
        replace(
            _live(
                replace(_plan(Launch(driver=drivers.xla_spawn), 60), scenario=groups.raise_on_one_xla_device)
            ),
            prepare=_needs_xla,
        ),
        requires=("install.distributed",),
        tier="full",
    ),
    Check(
        "failure.pool",
        "The same for a ProcessPoolExecutor, which fails everywhere",
        _live(_plan(Launch(driver=drivers.process_pool))),
        requires=("rendezvous.file",),
        tier="named",
    ),
)
