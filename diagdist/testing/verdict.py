"""Decide a distributed test's outcome from how each of its ranks ended."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NoReturn

import pytest

from diagdist.blame import exits, results, sentences
from diagdist.blame.decide import decide
from diagdist.blame.evidence import Evidence
from diagdist.blame.failures import is_victim
from diagdist.blame.waits import live_state, waiting_in
from diagdist.causes import matching
from diagdist.model import stacks
from diagdist.model.history import Histories
from diagdist.model.report import UNKNOWN, Environment, RankState
from diagdist.processes.outcome import Outcome
from diagdist.report import terminal
from diagdist.report.wording import name_ranks


@dataclass(frozen=True, kw_only=True)
class Ending:
    """What a rank reports when its test does not pass."""

    rank: int
    kind: Literal["fail", "skip", "xfail", "unexpected success"]
    time: float
    text: str  # pytest's own report, or the reason
    error: str
    place: tuple[str, int] | None  # the file and line of the failure


@dataclass(frozen=True, kw_only=True)
class Run:
    """What the ranks left of one test."""

    outcome: Outcome | None  # None if they live on
    endings: Sequence[Ending]
    notes: Sequence[dict[str, Any]]  # each rank's properties and warnings
    histories: Histories | None
    output: str


class RankFailed(pytest.fail.Exception):  # type: ignore[misc, name-defined]
    place: tuple[str, int] | None = None


def conclude(run: Run, timeout: float, dies: Collection[int] = ()) -> None:
    """Raise pytest's outcome for the test, unless it has passed. The ranks in `dies` must have died in it."""
    endings, outcome = sorted(run.endings, key=lambda ending: ending.time), run.outcome
    deaths = _deaths(outcome, endings) if outcome else []
    has_finished = {notes.get("rank") for notes in run.notes}
    dead = {state.rank for state in deaths if state.rank in dies and state.rank not in has_finished}
    deaths = [state for state in deaths if state.rank not in dead]
    states = [*deaths, *(_failure(ending) for ending in endings if ending.kind == "fail")]
    places = {ending.rank: ending.place for ending in endings}
    failure = decide(Evidence.of_states(states)).failure
    if failure and not is_victim(failure):
        _fail(failure, places)
    # A rank that skips leaves the group, and so makes its peers fail.
    for ending in endings:
        if ending.kind == "skip":
            pytest.skip(ending.text)
        if ending.kind == "xfail":
            pytest.xfail(ending.text)
    if states:
        _fail(failure or states[0], places)
    if outcome and (outcome.hung_after is not None if dies else not outcome.ok):
        _time_out(outcome, outcome.hung_after or timeout, run.histories)
    if alive := sorted(set(dies) - dead):
        pytest.fail(f"{name_ranks(alive)} had to die, and came to the end of the test", pytrace=False)
    if any(ending.kind == "unexpected success" for ending in endings):
        pytest.fail("Unexpected success on every rank", pytrace=False)


def _failure(ending: Ending) -> RankState:
    entry = matching.for_jobs().in_text(ending.error)
    return RankState(
        process=f"rank {ending.rank}",
        kind="raised",
        rank=ending.rank,
        at=ending.time,
        cause=entry.id if entry else None,
        error=ending.error,
        stack=ending.text,
    )


def _deaths(outcome: Outcome, endings: Sequence[Ending]) -> list[RankState]:
    """The ranks that ended without a word."""
    spoke = {ending.rank for ending in endings if ending.kind != "unexpected success"}
    records = {record.rank: record for record in outcome.ranks}
    deaths = []
    for rank, code in enumerate(outcome.exit_codes):
        record = records.get(rank)
        if rank in spoke or code is None or (code == 0 and record and record.finished):
            continue
        # pytest has taken over faulthandler, so a crash's stack is in the output.
        crash = stacks.CRASH_HEADING.search(outcome.output)
        stack = outcome.output[crash.start() :].partition("\n--- rank")[0] if crash else ""
        if record and not stack:
            stack = record.traceback or record.stack
        deaths.append(
            RankState(
                process=f"rank {rank}",
                kind=exits.kind_of(code),
                rank=rank,
                exit_code=code,
                stack=stacks.text_without_harness(stack),
            )
        )
    return deaths


def _fail(state: RankState, places: Mapping[int, tuple[str, int] | None]) -> NoReturn:
    if state.kind == "raised":
        first_line = state.error.partition("\n")[0]
        failure = RankFailed(f"{state.process} failed: {first_line}\n\n{state.stack}".rstrip(), pytrace=False)
        failure.place = places.get(state.rank or 0)
        raise failure
    ending = sentences.describe_exit(state.exit_code or 0)
    early = "" if state.exit_code else " before the test had ended"
    pytest.fail(f"{state.process} {ending}{early}\n{state.stack}", pytrace=False)


def _time_out(outcome: Outcome, seconds: float, histories: Histories | None) -> NoReturn:
    states = []
    for record in outcome.ranks:
        process, stack = RankState(process=record.name, rank=record.rank), stacks.parse(record.stack)
        if record.exit_code is not None:
            states.append(replace(process, kind="finished"))
        else:
            states.append(live_state(process, stack, waiting_in(stack), record.is_computing))
    heading = f"the test timed out after {seconds:g} s"
    evidence = Evidence.of_states(states, outcome.world_size, histories)
    diagnosis = decide(evidence)
    if not diagnosis.cause:
        details = [
            f"{record.name}:\n{stacks.text_without_harness(record.stack)}"
            for record in outcome.ranks
            if record.stack
        ]
        pytest.fail("\n\n".join([f"{heading}: {sentences.story(states)}", *details]), pytrace=False)
    hang = results.of_hang(diagnosis, evidence, "job")
    report = results.build_report("pytest", [hang], Environment(UNKNOWN, UNKNOWN, None), seconds)
    shown = "\n".join(line.plain for line in terminal.render(report))
    pytest.fail("\n\n".join([f"{heading}: {hang.summary}", shown]), pytrace=False)
