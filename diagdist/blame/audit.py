"""Compare what `audit` has recorded in the ranks. Each comparison finds at most one fault."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import Literal, TypeVar

from diagdist.model.audit import AuditedCall, Input, NonFinite, Pass, RankAudit, Replicas, Sample, Site
from diagdist.report.wording import counted, name_ranks

Audits = Mapping[int, RankAudit]  # by rank
Moment = Literal["before", "after"]
_Item = TypeVar("_Item")

_CHECKSUM = 8  # characters, before a fingerprint's two for each parameter
_LOOKAHEAD = 64  # calls within which two that were crossed are both made
_ROOTED = ("broadcast", "reduce", "gather")  # ranks take turns as the root, each on a line of its own
_TENSOR = "the tensor"  # among a call's keys, the name of its own variable
_FROM_ZERO = "steps are counted from 0"
_WHERE = {
    "input": "in the model's input",
    "module": "in the forward pass of {}",
    "loss": "in the loss, although the model's output was finite",
    "gradient": "in the gradient of {}, although the loss was finite",
    "step": "in the backward pass, the reduction of the gradients, or the optimizer's step",
}

_REASONS = {
    "late": "DDP reduces no gradient of a parameter that was added or unfrozen after it wrapped the model",
    "start": "they differed from the start, likely since each rank has its own seed",
    "load": "that happened outside the optimizer, likely by a later load or initialisation on some ranks",
    "rate": "the learning rate was {}",
    "skip": "they had made different numbers of forward passes since the step before, so some have skipped a step",
    "state": "the gradients and the learning rate were equal, so the optimizer's state or settings differ",
    "bypass": "there was no gradient reduction: the forward pass went around DDP, as through model.module",
    "no-sync": "there was no gradient reduction: the step's last forward pass ran under no_sync()",
    "no-ddp": "the gradients differed at the step, and the model is in no DDP that would reduce them",
    "gradients": "the gradients differed at the step: they were not reduced, or were changed afterwards",
}


@dataclass(frozen=True, kw_only=True)
class Fault:
    cause: str
    sentences: tuple[str, ...]
    culprits: tuple[int, ...] = ()
    site: Site | None = None
    is_likely: bool = False
    topic: str = ""  # for which the cause has advice of its own


def faults(audits: Audits) -> list[Fault]:
    """Those that may cause others come first."""
    comparisons = (splits, non_finite, crossed_calls, tensor_inputs, replicas, same_batches, repeated_order)
    return [fault for compare in comparisons if (fault := compare(audits))]


def _sides(values: Mapping[int, Hashable]) -> list[tuple[int, ...]]:
    """The ranks by their value, the largest side first."""
    sides: dict[Hashable, list[int]] = {}
    for rank, value in sorted(values.items()):
        sides.setdefault(value, []).append(rank)
    return sorted(map(tuple, sides.values()), key=len, reverse=True)


def _minority(sides: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    others = tuple(sorted(rank for side in sides[1:] for rank in side))
    return others if len(sides[0]) > len(others) else ()


def _series(
    audits: Audits, items: Callable[[RankAudit], Iterable[tuple[int, int, _Item]]]
) -> dict[int, list[dict[int, _Item]]]:
    """`items` gives each item's series and its place in it. Returns the places at which several ranks have one."""
    found: dict[int, dict[int, dict[int, _Item]]] = {}
    for rank, audit in sorted(audits.items()):
        for series, place, item in items(audit):
            found.setdefault(series, {}).setdefault(place, {})[rank] = item
    rows = {key: [row for _, row in sorted(each.items()) if len(row) > 1] for key, each in found.items()}
    return {key: each for key, each in rows.items() if each}


def non_finite(audits: Audits, has_failed_over_it: bool = False) -> Fault | None:
    """One that has lasted, or the last one before a rank failed over one."""
    facts = [(rank, fact) for rank, audit in audits.items() for fact in audit.non_finite]
    steps = [fact.step for _, fact in facts if fact.has_lasted]
    if not steps and has_failed_over_it:
        steps = [fact.step for rank, fact in facts if fact.step >= audits[rank].steps - 1][-1:]
    if not steps:
        return None

    def order(fact: NonFinite) -> tuple[bool, bool, bool, int]:
        return fact.kind == "step", fact.kind == "gradient", fact.kind != "input", fact.order

    in_step = {rank: fact for rank, fact in facts if fact.step == min(steps)}
    first = min(in_step.values(), key=order)
    ranks = tuple(sorted(rank for rank, fact in in_step.items() if order(fact) == order(first)))
    where = _WHERE[first.kind].format(first.name or "a part of the model")
    said = [f"at step {first.step}, the first NaN or infinity arose on {name_ranks(ranks)}, {where}"]
    if others := {rank for rank, fact in facts if fact.has_lasted} - set(ranks):
        said.append(f"from there it reached {name_ranks(others)}")
    is_everywhere = first.kind == "step" or len(ranks) == len(audits) > 1
    culprits = () if is_everywhere else ranks
    return Fault(cause="non-finite-origin", culprits=culprits, site=first.site, sentences=(*said, _FROM_ZERO))


def sample_series(audits: Audits) -> list[tuple[Replicas, list[dict[int, Sample]]]]:
    """Each set of replicas, with the ranks' samples at each step."""
    described: dict[int, Replicas] = {}
    for each in (each for audit in audits.values() for each in audit.replicas):
        if each.names or each.key not in described:
            described[each.key] = each
    series = _series(audits, lambda audit: ((each.key, each.step, each) for each in audit.samples))
    return [(described[key], rows) for key, rows in series.items() if key in described]


def differences(rows: Sequence[Mapping[int, Sample]]) -> list[bool]:
    """Whether the ranks differ, before and after each step."""
    found = []
    for row in rows:
        found.append(len({each.before[:_CHECKSUM] for each in row.values()}) > 1)
        found.append(len({each.after[:_CHECKSUM] for each in row.values()}) > 1)
    return found


def replicas(audits: Audits) -> Fault | None:
    # A NaN makes replicas differ by itself, in its bits.
    spoilt = [fact.step for audit in audits.values() for fact in audit.non_finite if fact.has_lasted]
    found = []
    for described, rows in sample_series(audits):
        differs = differences(rows)
        if True not in differs:
            continue
        first = differs.index(True)
        row, moment = rows[first // 2], _moment(first)
        step = next(iter(row.values())).step
        # Replicas that come together again were meant to differ, as in local SGD.
        if not all(differs[first:]) or any(step >= each for each in spoilt):
            continue
        if described.declared_by != "nothing" or _seem_meant_to_be_equal(described, rows[: first // 2 + 1]):
            found.append((step, _of_replicas(described, row, moment)))
    return min(found, key=lambda pair: pair[0])[1] if found else None


def _moment(place: int) -> Moment:
    return "after" if place % 2 else "before"


def _seem_meant_to_be_equal(described: Replicas, rows: Sequence[Mapping[int, Sample]]) -> bool:
    """For a model in no DDP, of which the last of these steps has parted the ranks or found them apart."""
    one, other = list(rows[-1].values())[:2]
    if len(rows) == 1 and one.before != other.before:
        return False
    parted = set(_differing(one.after, other.after))
    earlier = (sample for row in rows[:-1] for sample in row.values())
    if any(parted.intersection(_differing(each.before, each.after)) for each in earlier):
        return True  # they have been trained together until now
    # Something keeps the rest of the model together, or the ranks have shares of one dataset.
    kept_equal = set(_differing(one.before, one.after)) - parted
    return bool(parted) and (10 * len(kept_equal) > len(parted) or described.is_fed_in_shares)


def _differing(one: str, other: str) -> list[int]:
    """The places of the parameters in which two fingerprints differ. One in 256 is missed."""
    starts = range(_CHECKSUM, min(len(one), len(other)), 2)
    return [place for place, at in enumerate(starts) if one[at : at + 2] != other[at : at + 2]]


def _of_replicas(described: Replicas, row: Mapping[int, Sample], moment: Moment) -> Fault:
    sides = _sides({rank: getattr(each, moment)[:_CHECKSUM] for rank, each in row.items()})
    one, other = row[sides[0][0]], row[sides[1][0]]
    places = [
        place
        for place in _differing(getattr(one, moment), getattr(other, moment))
        if place < len(described.names)
    ]
    which = described.names[places[0]] if places else "a parameter"
    if len(places) > 1:
        which += f" and {counted(len(places) - 1, 'more parameter')}"
    others = name_ranks(rank for side in sides[1:] for rank in side)
    said = f"{moment} step {one.step}, {which} came to differ between {name_ranks(sides[0])} and {others}"
    is_late = bool(places) and set(places) <= set(one.unreduced)
    topic = "late" if is_late else _reason(described, list(row.values()), moment)
    by_rate = _sides({rank: each.rates for rank, each in row.items()})[:3]
    rates = " and ".join(f"{row[side[0]].rates} on {name_ranks(side)}" for side in by_rate)
    return Fault(
        cause="replicas-diverged",
        culprits=_minority(sides),
        site=described.site if topic in ("late", "start") else one.site,
        sentences=(said, _REASONS[topic].format(rates), _FROM_ZERO),
        topic=topic,
        is_likely=described.declared_by == "nothing",
    )


def _reason(described: Replicas, samples: Sequence[Sample], moment: Moment) -> str:
    """A key of _REASONS."""
    is_ddp = described.declared_by == "ddp"
    if moment == "before":
        return "load" if is_ddp or samples[0].step else "start"
    if len({each.rates for each in samples}) > 1:
        return "rate"
    if len({each.forwards for each in samples}) > 1:
        return "skip"
    if len({each.gradients for each in samples}) == 1:
        return "state"
    if is_ddp and not any(each.forwards for each in samples):
        return "bypass"
    if is_ddp and not all(each.has_synced for each in samples):
        return "no-sync"
    return "no-ddp" if described.declared_by == "nothing" else "gradients"


def input_series(audits: Audits, parallelism: str) -> list[list[dict[int, Input]]]:
    """For each group of ranks, what they were given at each forward pass."""

    def inputs(audit: RankAudit) -> Iterator[tuple[int, int, Input]]:
        return ((each.group, each.number, each) for each in audit.inputs if each.parallelism == parallelism)

    return list(_series(audits, inputs).values())


def same_batches(audits: Audits) -> Fault | None:
    for rows in input_series(audits, "data"):
        ranks = set.intersection(*map(set, rows))
        given = {rank: tuple(row[rank].fingerprint for row in rows) for rank in ranks}
        # An input that never changes is made up, as in a benchmark.
        alike = [side for side in _sides(given) if len(side) > 1 and len(set(given[side[0]])) > 1]
        if alike:
            said = [
                f"{name_ranks(side)} got the same input in all {len(rows)} forward passes"
                for side in alike[:3]
            ]
            return Fault(
                cause="same-batches",
                culprits=tuple(sorted(rank for side in alike for rank in side)),
                site=rows[0][alike[0][0]].site,
                sentences=tuple(said),
                is_likely=len(alike[0]) < len(ranks),  # a model may split one input between a few ranks
            )
    return None


def tensor_inputs(audits: Audits) -> Fault | None:
    for row in (row for rows in input_series(audits, "tensor") for row in rows):
        sides = _sides({rank: each.fingerprint for rank, each in row.items()})
        if len(sides) > 1:
            first = row[sides[0][0]]
            said = f"{name_ranks(row)} are one tensor-parallel group, and got different inputs at step {first.step}"
            cause = "tensor-parallel-inputs-differ"
            return Fault(
                cause=cause, culprits=_minority(sides), site=first.site, sentences=(said, _FROM_ZERO)
            )
    return None


def epochs(audit: RankAudit) -> list[list[Pass]]:
    """The passes over each dataset that was trained on more than once."""
    by_data: dict[int, list[Pass]] = {}
    for each in audit.passes:
        by_data.setdefault(each.data, []).append(each)
    return [passes for passes in by_data.values() if len(passes) > 1]


def repeated_order(audits: Audits) -> Fault | None:
    found: dict[int, list[Pass]] = {}
    for rank, audit in sorted(audits.items()):
        for passes in epochs(audit):
            if len({each.order for each in passes}) == 1:
                found.setdefault(rank, passes)
    if not found:
        return None
    passes = next(iter(found.values()))
    said = f"{name_ranks(found)} went through the data in the same order in all {len(passes)} epochs"
    return Fault(cause="sampler-epoch-not-set", culprits=tuple(found), site=passes[0].site, sentences=(said,))


def call_series(audits: Audits) -> list[list[dict[int, AuditedCall]]]:
    """For each group, the calls that went together."""

    def numbered(audit: RankAudit) -> Iterator[tuple[int, int, AuditedCall]]:
        counts: dict[int, int] = {}
        for call in audit.calls:
            counts[call.group] = counts.get(call.group, 0) + 1
            yield call.group, counts[call.group], call

    return list(_series(audits, numbered).values())


def _trait(call: AuditedCall, key: str) -> Hashable:
    """What tells it from other calls: its lines, its tensor's name, or its lines and one variable's value."""
    lines = tuple((site.function, site.line) for site in call.sites)  # each node may keep the files elsewhere
    if key not in ("", _TENSOR):
        return (lines, call.keys[key]) if key in call.keys else None
    if call.name in _ROOTED:
        return None
    return call.keys.get(key) if key else lines


def crossed_calls(audits: Audits) -> Fault | None:
    """Each of two ranks has made the other's call later in the same step. Different lines alone are usual."""
    for rows in call_series(audits):
        for place, row in enumerate(rows):
            for key in ("", *next(iter(row.values())).keys):
                sides = _sides({rank: _trait(call, key) for rank, call in row.items()})
                if len(sides) > 1 and _are_crossed(
                    rows[place : place + _LOOKAHEAD], sides[0][0], sides[1][0], key
                ):
                    return _of_crossing(row, sides, key)
    return None


def _are_crossed(rows: Sequence[Mapping[int, AuditedCall]], one: int, other: int, key: str) -> bool:
    now = rows[0]
    if now[one].name != now[other].name:
        return False
    for rank, peer in ((one, other), (other, one)):
        later = [row[rank] for row in rows[1:] if rank in row and row[rank].step == now[rank].step]
        wanted = _trait(now[peer], key)
        if wanted is None or wanted not in (_trait(call, key) for call in later):
            return False
    return True


def _of_crossing(row: Mapping[int, AuditedCall], sides: Sequence[tuple[int, ...]], key: str) -> Fault:
    calls = row[sides[0][0]], row[sides[1][0]]
    pairs = list(zip(calls[0].sites, calls[1].sites, strict=False))
    sites = next(
        (pair for pair in pairs if pair[0].line != pair[1].line), pairs[0] if pairs else (None, None)
    )
    made = []
    for side, call, site in zip(sides, calls, sites, strict=False):
        what = (
            f" on `{call.keys[key]}`" if key == _TENSOR else f" for {key} = {call.keys[key]!r}" if key else ""
        )
        where = f" at {PureWindowsPath(site.file).name}:{site.line}" if site else ""
        made.append(f"{name_ranks(side)} called {call.name}(){what}{where}")
    said = (
        f"before step {calls[0].step}, {made[0]}, while {made[1]}",
        "each then made the other's call, so values that do not belong together were combined",
        _FROM_ZERO,
    )
    return Fault(cause="collectives-crossed", culprits=_minority(sides), site=sites[1], sentences=said)


def splits(audits: Audits) -> Fault | None:
    for rows in call_series(audits):
        exchanges = [row for row in rows if all(call.splits for call in row.values())]
        for before, row in zip([{}, *exchanges], exchanges, strict=False):
            for sender, receiver in ((one, other) for one in row for other in row):
                if fault := _of_splits(row, before.get(sender), sender, receiver):
                    return fault
    return None


def _of_splits(
    row: Mapping[int, AuditedCall], before: AuditedCall | None, sender: int, receiver: int
) -> Fault | None:
    """`before` is the sender's all_to_all before this one, which has usually announced its counts."""
    giver, taker = row[sender].splits, row[receiver].splits
    if not (giver and taker and taker.place < len(giver.sends) and giver.place < len(taker.expects)):
        return None
    sent, expected = giver.sends[taker.place], taker.expects[giver.place]
    if sent == expected:
        return None
    said = [
        f"before step {row[sender].step}, rank {sender} sent {counted(sent, 'element')} to rank "
        f"{receiver} in an all_to_all, and rank {receiver} expected {expected}"
    ]
    culprits: tuple[int, ...] = ()
    for count in before.splits.counts[taker.place : taker.place + 1] if before and before.splits else ():
        culprits = {expected: (sender,), sent: (receiver,)}.get(count * giver.row, ())
        if culprits:
            said.append(f"rank {sender} had announced {counted(count, 'row')} of {giver.row}")
    sites = row[culprits[0] if culprits else sender].sites
    site = sites[0] if sites else None
    return Fault(
        cause="collective-shape-mismatch", culprits=culprits, site=site, sentences=(*said, _FROM_ZERO)
    )
