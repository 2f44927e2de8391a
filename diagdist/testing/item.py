"""The item that stands in for a distributed test in the main process."""

import builtins
import os
import types
import warnings
from typing import Any

import pytest

from diagdist.model import stacks
from diagdist.report.sanitize import plain
from diagdist.testing import launching, needs
from diagdist.testing.verdict import RankFailed, Run, conclude


class StandIn(pytest.Item):
    stands_in_for: pytest.Item
    next_item: pytest.Item | None = None
    outer_timeout: float | None = None  # pytest-timeout's

    @classmethod
    def replacing(cls, item: pytest.Item) -> "StandIn":
        assert item.parent
        new = cls.from_parent(item.parent, name=item.name, nodeid=item.nodeid)
        new.stands_in_for, new.own_markers, new.user_properties = item, item.own_markers, item.user_properties
        new.keywords.update(item.keywords)
        # skipif's conditions in text need the test's globals. Given the test itself, plugins would try to run it.
        if names := getattr(getattr(item, "obj", None), "__globals__", None):
            vars(new)["obj"] = types.FunctionType((lambda: None).__code__, names)
        return new

    def reportinfo(self) -> tuple[os.PathLike[str] | str, int | None, str]:
        return self.stands_in_for.reportinfo()

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if not excinfo.errisinstance(pytest.fail.Exception):
            return super().repr_failure(excinfo, style)
        shown = excinfo.getrepr(style="value", chain=False)
        if crash := shown.reprcrash:  # which --tb=line and the summary print
            place = excinfo.value.place if isinstance(excinfo.value, RankFailed) else None
            crash.path, crash.lineno = place or (str(self.path), (self.reportinfo()[1] or 0) + 1)
            crash.message = str(excinfo.value).partition("\n")[0]
        return shown

    def runtest(self) -> None:
        if reason := needs.unmet(self):
            pytest.fail(f"{reason} (--diagdist-no-skips)", pytrace=False)
        group, timeout = needs.group_of(self), needs.timeout_of(self, self.outer_timeout)
        if group.reuse:
            run = launching.of(self.config).run(self, self.next_item, group, timeout)
        else:
            run = launching.on_new_ranks(self, group, timeout)
        if run.output:
            print(plain(stacks.text_without_harness(run.output)))
        self._take_notes(run)
        conclude(run, timeout, group.dies)

    def _take_notes(self, run: Run) -> None:
        """What several ranks have recorded alike counts once."""
        for name, value in (pair for notes in run.notes for pair in notes["properties"]):
            if (name, value) not in self.user_properties:
                self.user_properties.append((name, value))
        for text, name, file, line in dict.fromkeys(
            tuple(each) for notes in run.notes for each in notes["warnings"]
        ):
            known = getattr(builtins, name, None)
            if isinstance(known, type) and issubclass(known, Warning):
                category = known
            else:  # its module need not be importable here
                category, text = UserWarning, f"{name}: {text}"
            # The rank has applied the filters already.
            warning = warnings.WarningMessage(category(text), category, file, line)
            self.ihook.pytest_warning_recorded.call_historic(
                kwargs={
                    "warning_message": warning,
                    "when": "runtest",
                    "nodeid": self.nodeid,
                    "location": None,
                }
            )
