"""What an entry of the catalogue holds. docs/reference.md explains the fields."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

from diagdist.model.report import Action, Cause, Fix

Patterns = tuple[re.Pattern[str], ...]
Role = Literal["cause", "vague", "last-resort", "follows", "noise"]


@dataclass(frozen=True)
class Candidate:
    """A fix that may help. With nothing to apply and no `instead`, it is advice."""

    fix: Fix
    checks: tuple[str, ...] = ("*",)  # the checks that it is meant for
    instead: str | None = None  # the check that does the job the recommended way

    def suits(self, check_id: str) -> bool:
        return any(fnmatchcase(check_id, pattern) for pattern in self.checks)


@dataclass(frozen=True, kw_only=True)
class Alternative:
    """Another cause that looks the same in a log."""

    cause: str
    when: Patterns  # the log must have all of these
    says: str  # and the error itself this text


@dataclass(frozen=True, kw_only=True)
class Entry:
    cause: Cause
    action: Action | None
    role: Role
    signatures: Patterns
    examples: tuple[str, ...]
    candidates: tuple[Candidate, ...]
    variables: tuple[str, ...]  # settings that are part of this cause, rather than another cause
    maybe: tuple[Alternative, ...]
    refines: str | None  # it takes that cause's place if the log has every pattern of `when`
    when: Patterns
    check: str  # how to confirm it
    is_reported_by_victims: bool  # the rank that prints it was only waiting for another
    is_catch_all: bool  # any other entry with the same role says more
    in_warnings: bool
    doctor_only: bool
    generic: bool  # other programs print the same words
    is_survivable: bool  # programs catch it, print it and go on
    is_wrapper: bool  # it carries another process's exception, which is the one that matters
    frames: re.Pattern[str] | None  # what a traceback must pass through

    @property
    def id(self) -> str:
        return self.cause.id

    def fixes(self, check_id: str) -> tuple[Fix, ...]:
        return tuple(candidate.fix for candidate in self.candidates if candidate.suits(check_id))
