"""What `audit` has recorded in one rank. Steps are counted from 0, as most training loops count them."""

from dataclasses import dataclass, field
from typing import Literal

End = Literal["none", "held", "exited"]  # a process is held after the last step that was asked for


@dataclass(frozen=True)
class Site:
    """A line of the job's own code."""

    file: str
    line: int
    function: str


@dataclass(frozen=True, kw_only=True)
class Replicas:
    """Parameters of one model that several ranks hold. All of those know them by the same `key`."""

    key: int
    declared_by: Literal["ddp", "sharding", "nothing"]
    names: tuple[str, ...] = ()
    site: Site | None = None  # where the model was wrapped, or first called
    is_fed_in_shares: bool = False  # by a DistributedSampler


@dataclass(frozen=True, kw_only=True)
class Sample:
    """Some replicas at one step. A fingerprint is eight hex digits for them all, and then two for each."""

    key: int
    step: int
    before: str
    after: str
    gradients: int = 0
    rates: str = ""
    unreduced: tuple[
        int, ...
    ] = ()  # the places of the parameters that need a gradient, and are unknown to DDP
    forwards: int = 1  # through the model, since its last step
    has_synced: bool = True  # the last of those was outside no_sync()
    site: Site | None = None


@dataclass(frozen=True, kw_only=True)
class Input:
    """What one forward pass was given. It should differ between data-parallel ranks, and between no others."""

    parallelism: Literal["data", "tensor"]
    group: int
    number: int
    step: int
    fingerprint: int
    site: Site | None = None


@dataclass(frozen=True, kw_only=True)
class Pass:
    """An epoch of training under a DistributedSampler that shuffles."""

    data: int  # the same for one model on the same data
    order: str  # the sampler's seed and epoch
    step: int
    site: Site | None = None


@dataclass(frozen=True, kw_only=True)
class NonFinite:
    """The first NaN or infinity of a step. `order` counts the tensors that were checked before it."""

    step: int
    kind: Literal["input", "module", "loss", "gradient", "step"]
    has_lasted: bool  # it has reached the parameters, or has kept the optimizer from stepping
    order: int = 0
    name: str = ""
    site: Site | None = None


@dataclass(frozen=True, kw_only=True)
class Splits:
    """Of an all_to_all, in elements, for each rank of its group."""

    place: int  # this rank's, in the group
    sends: tuple[int, ...]
    expects: tuple[int, ...]
    row: int = 1
    counts: tuple[int, ...] = ()  # its values, if it sent each rank one whole number


@dataclass(frozen=True, kw_only=True)
class AuditedCall:
    """A collective that the job's code has made."""

    name: str
    group: int
    step: int
    sites: tuple[Site, ...] = ()  # innermost first
    keys: dict[str, str] = field(default_factory=dict)  # the variables that may say what it is for
    splits: Splits | None = None


@dataclass(frozen=True, kw_only=True)
class RankAudit:
    """All that the audit has seen of one process."""

    rank: int | None = None
    steps: int = 0
    end: End = "none"
    held_for: float = 0.0  # seconds
    replicas: tuple[Replicas, ...] = ()
    samples: tuple[Sample, ...] = ()
    inputs: tuple[Input, ...] = ()
    passes: tuple[Pass, ...] = ()
    non_finite: tuple[NonFinite, ...] = ()
    calls: tuple[AuditedCall, ...] = ()
    notes: tuple[str, ...] = ()  # what could not be compared
