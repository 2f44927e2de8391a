"""Find diagdist's own reports in a log by their marker lines, so that what they quote is not taken for new errors."""

from collections.abc import Callable

from diagdist import causes
from diagdist.logs.events import Event, Fate
from diagdist.logs.launches import Launch
from diagdist.report import markers

STRUCTURE = (markers.BEGIN, markers.END, f"diagdist: {markers.WAIT_ENDED}")
_MAX_REPORT_LINES = 1000


class OwnReports:
    def __init__(
        self, name: str, launch: Callable[[], Launch], take_other: Callable[[str, int], None]
    ) -> None:
        """`launch` gives the present one. `take_other` gets each line that is not part of a report, with its number."""
        self._name, self._launch, self._take_other = name, launch, take_other
        self._held: list[tuple[str, int]] = []  # since a report began

    def take(self, line: str, number: int) -> None:
        if not self._held and "diagdist" not in line:
            self._take_other(line, number)
        elif markers.END in line:
            if verdict := markers.read_verdict(line):
                self._held.clear()
                self._add(verdict, number)
            elif line.rstrip().endswith(markers.END):
                self._held.clear()
            self.release()
        elif line.rstrip().endswith(markers.BEGIN):
            self.release()
            self._held.append((line, number))
        elif f"diagdist: {markers.WAIT_ENDED}" in line:  # if the job now fails, a new report follows
            for event in [event for event in self._launch().events if event.is_diagnosis]:
                self._launch().events.discard(event)
        elif self._held and number - self._held[0][1] < _MAX_REPORT_LINES:
            self._held.append((line, number))
        else:
            self.release()
            self._take_other(line, number)

    def release(self) -> None:
        """Hand on the lines of a report whose end is missing or unreadable."""
        held, self._held = self._held, []
        for line, number in held:
            self._take_other(line, number)

    def _add(self, verdict: markers.Verdict, number: int) -> None:
        if verdict.cause not in causes.catalogue():
            return
        is_from_run = verdict.command in ("run", "audit")
        for place, rank in enumerate(verdict.culprits or (None,)):
            event = Event(
                cause=verdict.cause,
                text=verdict.seen or f"diagdist {verdict.command} reported this",
                # The doctor's ranks are not the job's.
                rank=rank if is_from_run else None,
                host=verdict.host if place == 0 else None,
                file=self._name,
                line=number,
                last_line=number,
                is_diagnosis=is_from_run,
                # A job can outlive what the doctor found before it.
                fate=Fate.FATAL if is_from_run else Fate.LOGGED,
                steps=self._launch().steps,
                output=self._launch().output,
            )
            self._launch().events.add(event)
