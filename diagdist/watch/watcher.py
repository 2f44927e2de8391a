"""Look at a running job once a second, and decide when to report and what."""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from diagdist.blame.nodes import LONG_WAIT_SECONDS
from diagdist.blame.results import build_report
from diagdist.blame.sentences import describe_exit
from diagdist.observe.stragglers import Stragglers
from diagdist.observe.workers import Stop
from diagdist.report.markers import WAIT_ENDED
from diagdist.report.model import NodeView, Report, Result
from diagdist.watch import cautions, environment, judging
from diagdist.watch.across_nodes import AcrossNodes
from diagdist.watch.exchange import Verdict
from diagdist.watch.local import LocalJob
from diagdist.watch.output import Output

IDLE_AFTER_CTRL_C = 6  # a job that is saving a checkpoint is left to finish
SHUTDOWN_SECONDS = 60  # from a rank's timeout to the launcher's exit
HUNG, INTERRUPTED = 124, 130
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


class Watcher:
    def __init__(self, local: LocalJob, settings: Settings, output: Output) -> None:
        self.local = local
        self._settings, self._output = settings, output
        self._nodes = AcrossNodes(self.local, settings.variables, settings.hang_after)
        self._stragglers = Stragglers()
        self._began = time.monotonic()
        self._hang: list[Result] = []  # as last reported, while it lasts
        self._hang_view: NodeView | None = None
        self._shared: Verdict | None = None  # if the last report came from all nodes
        self._has_given_notice = False
        self._hung_at = 0.0
        self._was_interrupted = False
        self._before_ctrl_c: list[Result] = []
        self._quiet_at_ctrl_c = 0.0
        self._has_saved_quiet = False
        self._has_complained = False

    def guarded(self, step: Callable[[], _Answer]) -> _Answer | None:
        """A fault of ours must never end the job, or change its exit code."""
        try:
            return step()
        except Exception as error:
            if not self._has_complained:
                self._has_complained = True
                with contextlib.suppress(Exception):
                    self._settings.complain(
                        f"the job is not affected, but diagdist could not go on: {error!r}"
                    )
            return None

    def look(self, interrupts: int) -> int | None:
        """`interrupts` counts the recent Ctrl-Cs. Returns an exit code if the job is to be ended."""
        local = self.local
        local.refresh()
        self._was_interrupted = interrupts > 0
        if (interrupts or self._before_ctrl_c) and (ending := self._look_after_ctrl_c(interrupts)):
            return ending
        self._stragglers.observe(local.workers)
        local.remember()
        for verdict in self._nodes.look():
            if ending := self._take(verdict):
                return ending
        if not self._nodes.is_linked:
            self._save_if_quiet()
        if not local.hangs.waits or local.hangs.longest_wait < self._settings.hang_after:
            self._look_at_short_wait()
            return None
        self._hung_at = time.monotonic()
        if self._hang or self._before_ctrl_c or not local.has_histories():
            return None
        if self._nodes.is_linked:
            self._nodes.ask()
            return None
        return self._judge_alone()

    def before_stop(self, signal_number: int) -> None:
        """A scheduler follows SIGTERM with SIGKILL, which would leave nothing of what this node has seen."""
        self.local.workers.stop = Stop(signal_number, time.time())
        if self.local.workers.is_one_of_several:
            self._save_view("the job was told to stop")

    def last_look(self, code: int) -> int | None:
        """Another node may have ended a hung job a moment before this one would have."""
        self.local.refresh()
        verdicts = self._nodes.last_verdicts(has_failed=bool(code) and not self._hang)
        endings = [self._take(verdict) for verdict in verdicts if verdict.kind == "hung"]
        return next(filter(None, endings), None) if code else None

    def conclude(self, code: int) -> None:
        is_ours = code == HUNG and bool(self._hang) and self._settings.kill_on_hang
        if code and not is_ours and not self._was_interrupted:
            self._nodes.settle()
        self._nodes.leave(has_failed=bool(code))
        ended = Result(id="job.exit", status="skip", summary=f"the command {describe_exit(code)}")
        if is_ours:
            self._show(self._hang, has_failed=True)
        elif code and self._before_ctrl_c:
            self._show(self._before_ctrl_c, has_failed=True)
        elif code and (self._was_interrupted or self._output.has_lost_its_reader(code)):
            self._show([ended], has_failed=True)
        elif code:
            self._show(self._explain_failure(code), has_failed=True)
        else:
            self._end_wait()
            straggler, ended = self._stragglers.worst(), replace(ended, status="pass")
            self._show([cautions.for_straggler(straggler), ended] if straggler else [ended])

    def _look_at_short_wait(self) -> None:
        if not (self._hang or self._has_given_notice):
            if not (self.local.hangs.quiet_seconds or self.local.hangs.longest_wait):
                self.local.forget_request()
        elif self._shared and self._nodes.is_linked:
            # The wait was another node's, unless this one has waited too.
            if self._hung_at and self.local.is_whole:
                self._nodes.ask()
        elif self._shared and self.local.hangs.quiet_seconds:
            return
        elif self.local.is_whole or time.monotonic() - self._hung_at > SHUTDOWN_SECONDS:
            self._end_wait()  # a job that is going down has not recovered

    def _judge_alone(self) -> int | None:
        hangs, limit = self.local.hangs, self._settings.hang_after
        if hangs.quiet_seconds >= limit:
            if failure := self._nodes.failure:
                return self._take(replace(failure, kind="hung"))
            self._shared = None
            return self._report_hang(
                self._nodes.for_lost_store(self.local.view(has_failed=False)) or self.local.hang()
            )
        if judging.has_worked_meanwhile(hangs.longest_wait, hangs.quiet_seconds, limit):
            self._give_notice(lambda: [replace(self.local.hang()[0], status="warn")])
        return None

    def _take(self, verdict: Verdict) -> int | None:
        """Act on a verdict of all nodes. One on a failure is kept until the job ends, or turns out to hang."""
        hangs, limit = self.local.hangs, self._settings.hang_after
        if verdict.kind == "nothing":
            self._end_wait()
        elif verdict.kind == "notice":
            self._shared = verdict
            self._give_notice(lambda: judging.made_own(verdict.results))
        elif not self._hang and (
            verdict.kind == "hung" or min(hangs.quiet_seconds, hangs.longest_wait) >= limit
        ):
            self._shared = verdict if verdict.kind == "hung" else self._nodes.failure
            results = self._shared.results if self._shared else verdict.results
            return self._report_hang(self.local.with_earlier_attempts(judging.made_own(results)))
        return None

    def _look_after_ctrl_c(self, interrupts: int) -> int | None:
        """Only a job that has stalled is ended. Any other does with Ctrl-C what it would do alone."""
        hangs = self.local.hangs
        if not self._before_ctrl_c:
            if hangs.waits and hangs.quiet_seconds >= min(LONG_WAIT_SECONDS, self._settings.hang_after):
                self._before_ctrl_c, self._quiet_at_ctrl_c = (
                    self._hang or self.local.hang(),
                    hangs.quiet_seconds,
                )
            return None
        is_debugged = any(worker.is_in_debugger for worker in self.local.workers.alive)
        if is_debugged or not (interrupts or hangs.quiet_seconds):
            self._before_ctrl_c = []
            return None
        self._quiet_at_ctrl_c = min(self._quiet_at_ctrl_c, hangs.quiet_seconds)
        is_idle = hangs.quiet_seconds - self._quiet_at_ctrl_c >= IDLE_AFTER_CTRL_C
        return INTERRUPTED if is_idle or (interrupts > 1 and hangs.quiet_seconds) else None

    def _report_hang(self, results: list[Result]) -> int | None:
        self._hang = results
        self._hang_view = (
            self.local.view(has_failed=not self.local.is_whole)
            if self.local.workers.is_one_of_several
            else None
        )
        if self._settings.kill_on_hang:
            return HUNG
        self._settings.complain("the job seems hung, and is left running")
        self._show(results)
        return None

    def _give_notice(self, results: Callable[[], Sequence[Result]]) -> None:
        if not self._has_given_notice:
            self._has_given_notice = True
            self._settings.complain(
                "some ranks have waited for a long time, but the job may be working, and is left running"
            )
            self._show(results())

    def _end_wait(self) -> None:
        if self._hang or self._has_given_notice:
            self._settings.complain(WAIT_ENDED)
        self._hang, self._has_given_notice, self._shared, self._hung_at = [], False, None, 0.0
        self.local.forget_request()

    def _save_if_quiet(self) -> None:
        """With no store, this node cannot know whether the others wait for it, or have gone."""
        local = self.local
        is_quiet = local.hangs.quiet_seconds >= self._settings.hang_after and not local.hangs.waits
        if is_quiet and local.workers.is_one_of_several and not self._has_saved_quiet and not self._hang:
            self._save_view(f"nothing on this node has worked for {local.hangs.quiet_seconds:.0f} s")
        self._has_saved_quiet = is_quiet

    def _save_view(self, why: str) -> None:
        so_far = self._hang or [Result(id="job.exit", status="skip", summary=why)]
        self._settings.save(self._report(so_far, self.local.view(self.local.has_failed_rank)))

    def _explain_failure(self, code: int) -> list[Result]:
        if self._hang and self._shared:
            return self._hang
        if failure := self._nodes.failure:
            self._shared = failure
            found = self.local.with_earlier_attempts(judging.made_own(failure.results))
        else:
            self._shared = None
            found = self.local.failure(min(LONG_WAIT_SECONDS, self._settings.hang_after))
            if found and found[0].cause != "job-stopped" and self.local.workers.is_one_of_several:
                found = self._nodes.for_lost_store(self.local.view(has_failed=True)) or found
        says_more = found and (
            found[0].cause in ("worker-exception", "worker-crashed") or found[0].id == "job.hang"
        )
        if self._hang and not says_more:
            return self._hang  # it was ended from outside
        summary = f"the command {describe_exit(code)}, and no rank recorded an error"
        return found or [Result(id="job.exit", status="fail", summary=summary)]

    def _show(self, results: Sequence[Result], has_failed: bool = False) -> None:
        view = self._hang_view if results is self._hang else None
        if not view and self.local.workers.is_one_of_several:
            view = self.local.view(has_failed)
        self._settings.show(self._report(results, view))

    def _report(self, results: Sequence[Result], view: NodeView | None) -> Report:
        described = environment.describe(self._settings.command, self._settings.variables, self.local.workers)
        with_log = [replace(results[0], log=self._output.tail), *results[1:]]
        hosts = (view.host, *(self._shared.hosts if self._shared else ())) if view else ()
        report = build_report("run", with_log, described, time.monotonic() - self._began, sorted(set(hosts)))
        return replace(report, node=view and replace(view, has_shared_verdict=self._shared is not None))
