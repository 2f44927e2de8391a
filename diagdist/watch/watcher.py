"""Look at a running job once a second, and do what its state calls for."""

import contextlib
import functools
import os
import shlex
import socket
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from diagdist.agent.record import Request
from diagdist.blame import coverage, results, verdicts
from diagdist.blame.sentences import describe_exit
from diagdist.blame.verdicts import Verdict
from diagdist.model import overview
from diagdist.model.overview import Overview, Row
from diagdist.model.report import NodeView, Report, Result
from diagdist.observe.overview import rows
from diagdist.observe.stragglers import Stragglers
from diagdist.observe.workers import Stop
from diagdist.report.markers import WAIT_ENDED
from diagdist.report.sanitize import one_line
from diagdist.report.wording import counted
from diagdist.watch import exchange
from diagdist.watch.local import AuditOptions, LocalJob
from diagdist.watch.nodes import Nodes
from diagdist.watch.transitions import Action, Look, Memory, State, step

AUDITED, HUNG, INTERRUPTED = 0, 124, 130  # the exit codes of a job that diagdist has ended
# With these the job may well be healthy, so a notice takes one line, and is not repeated.
_BRIEF = ("slow-rank-timeout", "server-idle", "job-idle", "process-stopped")
_Answer = TypeVar("_Answer")


@dataclass(frozen=True)
class Settings:
    command: Sequence[str]
    variables: Mapping[str, str]
    hang_after: float
    kill_on_hang: bool
    show: Callable[[Report], None]
    save: Callable[[Report], None]  # without a word
    complain: Callable[[str], None]
    on_verdict: Callable[[Report, Mapping[str, object]], None] | None = None
    audit: AuditOptions | None = None


@dataclass(frozen=True)
class _Judged:
    """A verdict, with what this node saw at the time if the job has others."""

    verdict: Verdict
    view: NodeView | None


class Watcher:
    def __init__(self, local: LocalJob, settings: Settings) -> None:
        self.local, self._settings = local, settings
        self._nodes = Nodes(local, settings.variables, settings.hang_after)
        self._stragglers = Stragglers()
        self._began = local.clock()
        self._memory = Memory(limit=settings.hang_after)
        self._hang: _Judged | None = None  # what the states HUNG and INTERRUPTED are about
        self._audited: _Judged | None = None
        self._noticed: set[Hashable] = set()
        self._shown: Result | None = None  # the finding of the last full report, while it stands
        self._overviews = 0  # the last request that has been answered
        with contextlib.suppress(OSError):
            (local.folder / overview.FILE).touch()
        self._interrupts = 0
        self._has_complained = False

    @property
    def state(self) -> State:
        return self._memory.state

    def guarded(self, work: Callable[[], _Answer]) -> _Answer | None:
        """A fault of ours must never end the job, or change its exit code."""
        try:
            return work()
        except Exception as error:
            if not self._has_complained:
                self._has_complained = True
                complaint = f"the job is not affected, but diagdist could not go on: {error!r}"
                with contextlib.suppress(Exception):
                    self._settings.complain(complaint)
            return None

    def look(self, interrupts: int = 0) -> int | None:
        """`interrupts` counts the recent Ctrl-Cs. Returns an exit code if the job is to be ended."""
        self._interrupts = interrupts
        self.local.refresh()
        self._stragglers.observe(self.local.workers, self.local.hangs.waits)
        self.local.remember()
        return self._step(self._nodes.look())

    def answer_status(self) -> None:
        """If `diagdist status` has asked, here or on another node."""
        self._nodes.give_rows(self._rows)
        local = self.local
        request = Request.OVERVIEW.number(str(local.folder))
        if request == self._overviews:
            return
        self._overviews = request
        found = self._nodes.all_rows(self._rows)
        answer = Overview(
            request=request,
            pid=os.getpid(),
            command=shlex.join(self._settings.command),
            seconds=local.clock() - self._began,
            world_size=local.workers.world_size,
            restarts=local.workers.attempt,
            verdict=f"{self._shown.summary} [{self._shown.cause}]" if self._shown else "",
            rows=found,
        )
        with contextlib.suppress(OSError):
            (local.folder / overview.FILE).write_text(exchange.encode(self._hidden(answer)), encoding="ascii")

    def _hidden(self, answer: Overview) -> Overview:
        from diagdist.report.redaction import secret_hider  # which a job that nobody asks has no need of

        hide = functools.cache(secret_hider(self._settings.command))
        found = tuple(replace(row, detail=hide(row.detail)) for row in answer.rows)
        return replace(answer, command=hide(answer.command), verdict=hide(answer.verdict), rows=found)

    def _rows(self) -> tuple[Row, ...]:
        self.local.workers.refresh()
        return rows(self.local.workers, self.local.hangs, self._stragglers)

    def before_stop(self, signal_number: int) -> None:
        """A scheduler follows SIGTERM with SIGKILL, which would leave nothing of what this node has seen."""
        self.local.workers.stop = Stop(signal_number, time.time())
        if self.local.workers.is_one_of_several:
            self._save_view("the job was told to stop")

    def last_look(self, code: int) -> int | None:
        """Another node may have ended a hung job a moment before this one would have."""
        self.local.refresh()
        verdict = self._nodes.last_look(has_failed=bool(code) and self.state is not State.HUNG)
        if code and verdict and verdict.kind == "hung" and self.state is not State.INTERRUPTED:
            return self._step(verdict)
        return None

    def conclude(self, code: int) -> None:
        """Show the last report, once the command has ended."""
        if not code:
            self._take_back()
        if self._audited:
            ending = self._audited
        elif code:
            ending = self._explain_failure(code)
        elif self._settings.audit:
            ending = self._judged(self._nodes.settle_audit(), has_failed=False)
        else:
            ending = self._explain_success()
        self._nodes.leave(has_failed=bool(code))
        report = self._report(ending)
        self._settings.show(report)
        if not code and (restarts := self.local.workers.attempt):
            self._settings.complain(f"the job succeeded, after {counted(restarts, 'restart')}")
        if report.count("fail"):
            self._call_hook(report, code)

    def _step(self, verdict: Verdict | None) -> int | None:
        local, hangs = self.local, self.local.hangs
        look = Look(
            waited=hangs.longest_wait,
            quiet=hangs.quiet_seconds,
            has_waits=bool(hangs.waits),
            has_failed_rank=local.has_failed_rank,
            has_live_rank=any(worker.gone_at is None for worker in local.workers.ranks),
            is_cut_off=local.workers.is_one_of_several and not self._nodes.is_linked,
            is_debugged=any(worker.is_in_debugger for worker in local.workers.alive),
            may_audit_be_over=local.may_audit_be_over,
            interrupts=self._interrupts,
            verdict=verdict.kind if verdict else None,
        )
        # The state changes only once its action has worked, so that it never stands for a report that failed.
        memory, action = step(self._memory, look, local.clock())
        code = self._act(action, verdict or Verdict(kind="nothing"))
        self._memory = memory
        return code

    def _act(self, action: Action, verdict: Verdict) -> int | None:
        settings = self._settings
        match action:
            case Action.ASK:
                self._nodes.ask()
            case Action.SAVE_VIEW:
                self._save_view(f"nothing on this node has worked for {self.local.hangs.quiet_seconds:.0f} s")
            case Action.GIVE_NOTICE:
                self._give_notice(self._report(self._judged(verdict, has_failed=False)))
            case Action.REPORT_DEADLOCK:
                self._hang = self._judged(verdict, has_failed=False)
                if settings.audit:
                    return HUNG
                then = (
                    f"will be ended after {settings.hang_after:.0f} s of that"
                    if settings.kill_on_hang
                    else "is left running"
                )
                self._report_hang(self._hang, f"the job is deadlocked, and {then}")
            case Action.REPORT_HANG:
                self._hang = self._judged(verdict, self.local.has_failed_rank)
                if settings.kill_on_hang:
                    return HUNG
                self._report_hang(self._hang, "the job seems hung, and is left running")
            case Action.TAKE_BACK:
                self._take_back()
            case Action.JUDGE_NOW if self.state is not State.HUNG:
                self._hang = self._judged(self._nodes.judge_alone(limit=0), has_failed=False)
            case Action.END_JOB:
                return INTERRUPTED
            case Action.END_AUDIT:
                self._audited = self._judged(verdict, has_failed=False)
                if self.local.holds_a_rank:
                    return AUDITED
        return None

    def _give_notice(self, report: Report) -> None:
        settings, root = self._settings, report.results[0]
        if root.cause not in _BRIEF:
            settings.complain(
                "some ranks have waited for a long time, but the job may be working, and is left running"
            )
            settings.show(report)
            self._shown = root
            return
        settings.save(report)
        key = root.cause, root.culprits, root.site and root.site.function
        if key not in self._noticed:
            self._noticed.add(key)
            settings.complain(f"{one_line(root.summary, 300)}. The job is left running. [{root.cause}]")

    def _report_hang(self, hang: _Judged, headline: str) -> None:
        report, before = self._report(hang), self._shown
        root = self._shown = report.results[0]
        if before and (before.status, before.cause, before.culprits) == (
            root.status,
            root.cause,
            root.culprits,
        ):
            return
        self._settings.complain(headline)
        self._settings.show(report)
        self._call_hook(report, code=None)

    def _take_back(self) -> None:
        if self._shown:
            self._shown = None
            self._settings.complain(WAIT_ENDED)

    def _call_hook(self, report: Report, code: int | None) -> None:
        workers = self.local.workers
        is_first = not workers.is_one_of_several or any(worker.rank == 0 for worker in workers.ranks)
        if self._settings.on_verdict:
            self._settings.on_verdict(report, {"exit_code": code, "is_first_node": is_first})

    def _explain_success(self) -> _Judged:
        found = [Result(id="job.exit", status="pass", summary=f"the command {describe_exit(0)}")]
        if slow := self._stragglers.worst():
            straggler = results.of_straggler(slow.ranks, slow.share, slow.waits, slow.places, slow.is_saving)
            found.insert(0, self.local.with_source(replace(straggler, host=socket.gethostname())))
        return self._unjudged([*found, *self.local.earlier_attempts()], has_failed=False)

    def _explain_failure(self, code: int) -> _Judged:
        hang = self._hang if self.state in (State.DEADLOCKED, State.HUNG, State.INTERRUPTED) else None
        is_ours = code == HUNG and self._settings.kill_on_hang
        if hang and hang.verdict.results and (is_ours or self.state is State.INTERRUPTED):
            return hang
        ended = Result(id="job.exit", status="skip", summary=f"the command {describe_exit(code)}")
        if self._interrupts or self.local.output.has_lost_its_reader(code):
            return self._unjudged([ended], has_failed=True)
        verdict = self._nodes.settle()
        if hang and verdicts.does_hang_stand(hang.verdict, verdict):
            return hang
        if verdict.results:
            return self._judged(verdict, has_failed=True)
        unexplained = replace(ended, status="fail", summary=f"{ended.summary}, and no rank recorded an error")
        return self._unjudged([unexplained], has_failed=True)

    def _save_view(self, why: str) -> None:
        so_far = self._unjudged(
            [Result(id="job.exit", status="skip", summary=why)], self.local.has_failed_rank
        )
        if self._hang and self.state in (State.DEADLOCKED, State.HUNG):
            so_far = replace(so_far, verdict=self._hang.verdict)
        self._settings.save(self._report(so_far))

    def _judged(self, verdict: Verdict, has_failed: bool) -> _Judged:
        """The verdict, with what only this node can add to it."""
        view, found = self._view(has_failed), list(verdict.results)
        if verdict.is_shared:
            found = [results.from_another_node(result) for result in found]
        for place, result in enumerate(found):
            if not result.due_to and (not verdict.is_shared or _is_in_own_stacks(result, view)):
                found[place] = self.local.with_source(result)
        if found and verdict.kind != "notice":
            found += self.local.earlier_attempts()
        return _Judged(replace(verdict, results=tuple(found)), view)

    def _unjudged(self, found: Sequence[Result], has_failed: bool) -> _Judged:
        return _Judged(Verdict(kind="nothing", results=tuple(found)), self._view(has_failed))

    def _view(self, has_failed: bool) -> NodeView | None:
        return self.local.packed_view(has_failed) if self.local.workers.is_one_of_several else None

    def _report(self, judged: _Judged) -> Report:
        verdict, view = judged.verdict, judged.view
        first, *rest = verdict.results
        audit = self._settings.audit
        if audit and audit.is_on_cpu:
            rest.append(coverage.of_no_gpu())
        report = results.build_report(
            "audit" if audit else "run",
            [replace(first, log=self.local.output.tail), *rest],
            self.local.environment(self._settings.command, self._settings.variables),
            seconds=self.local.clock() - self._began,
            hosts=sorted({view.host, *verdict.hosts}) if view else (),
        )
        return replace(report, node=view and replace(view, has_shared_verdict=verdict.is_shared, audits=()))


def _is_in_own_stacks(result: Result, view: NodeView | None) -> bool:
    """Whether this node's ranks run the file at fault. A path that only another node has named is never opened."""
    if not (result.site and view):
        return False
    frames = [frame for state in (*view.states, *view.failures) for frame in state.frames]
    frames += [packed.frame for packed in view.histories.frames]
    files = {frame.file for frame in frames}
    files.update(each.site.file for audit in view.audits for each in audit.samples if each.site)
    return result.site.file in files
