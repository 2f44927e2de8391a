"""The signals that the launcher relies on."""

import sys
from dataclasses import replace

from diagdist.model.report import Result
from diagdist.probes.check import Check, Context, Live, passed, skipped
from diagdist.probes.judging import broken
from diagdist.probes.launch import REAL_STATIC
from diagdist.processes.outcome import Outcome
from diagdist.processes.plan import Plan
from diagdist.repro.scenarios import groups, install

# torchrun waits this long for a worker before it kills it.
LAUNCHER_GRACE_SECONDS = 30


def _available(context: Context, outcome: Outcome) -> Result:
    facts = outcome.value
    summary = "the launcher's signals exist"
    if facts["absent"]:
        summary = f"the launcher does without {', '.join(facts['absent'])}, which this system lacks"
    return passed(summary, details={name: ", ".join(signals) for name, signals in facts.items() if signals})


async def _needs_sigterm(context: Context, plan: Plan) -> Plan | Result:
    return skipped("Windows cannot deliver SIGTERM to a handler") if sys.platform == "win32" else plan


def _workers_ended(context: Context, outcome: Outcome) -> Result:
    if not outcome.all_ranks_ran or any(record.step is None for record in outcome.ranks):
        return broken(outcome)
    if outcome.hung_after is None and not outcome.survivors:
        return passed(f"SIGTERM ends the launcher and its {outcome.world_size} workers")
    what = (
        f"ranks {list(outcome.survivors)} kept running" if outcome.survivors else "the launcher did not exit"
    )
    return replace(
        broken(outcome, "warn", f"after SIGTERM to the launcher, {what}"), cause="launcher-leaves-workers"
    )


CHECKS = (
    Check(
        "signals.available",
        "The signals that this torch's launcher uses exist here",
        Live(Plan(install.launcher_signals, ranks=1), _available, shares="install"),
        requires=("install.launcher",),
    ),
    Check(
        "signals.sigterm",
        "SIGTERM to the launcher ends its workers",
        Live(
            Plan(
                groups.wait_to_be_stopped,
                REAL_STATIC,
                imports_torch=False,
                terminate_launcher=True,
                extra_seconds=LAUNCHER_GRACE_SECONDS,
            ),
            _workers_ended,
            prepare=_needs_sigterm,
        ),
        requires=("launch.static",),
    ),
)
