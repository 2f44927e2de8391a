"""Put the place where the ranks part ways into words."""

from diagdist.blame.history import NEW_GROUP, Call, Histories, Parting, Side
from diagdist.blame.sentences import describe_site
from diagdist.blame.timelines import group_name, site_of
from diagdist.report.wording import counted, name_ranks


def describe(parting: Parting, histories: Histories) -> list[str]:
    """In short sentences."""
    said = _Words(parting, histories).sentences()
    if parting.noticed_at and parting.usual.entry:
        later = counted(parting.noticed_at - parting.usual.entry.sequence, "call")
        said.append(f"from there on the ranks were out of step, and {later} later they could not go on")
    if parting.is_likely:
        said.append(f"the fault is likely with {name_ranks(parting.culprits)}")
    return said


class _Words:
    def __init__(self, parting: Parting, histories: Histories) -> None:
        self._parting, self._histories = parting, histories
        self._odd, self._usual = parting.odd, parting.usual

    def sentences(self) -> list[str]:
        odd, usual = self._odd, self._usual
        these, those = name_ranks(odd.ranks), name_ranks(usual.ranks)
        match self._parting.kind:
            case "extra":
                return [
                    f"only {these} called {self._call(odd)}",
                    f"there, {those} called {self._call(usual)}",
                ]
            case "missing":
                skipped = f"{these} skipped {self._call(usual)}, which {those} called"
                return [skipped, f"{these} went on to {self._call(odd)}"]
            case "fewer-steps":
                return self._uneven(fewer=odd, more=usual)
            case "more-steps":
                return self._uneven(fewer=usual, more=odd)
            case "order":
                return [
                    f"{these} called {self._call(odd)} first",
                    f"{those} called {self._call(usual)} first",
                ]
            case "different" | "wrong-group":
                return [f"{these} called {self._call(odd)}", f"there, {those} called {self._call(usual)}"]
            case "shape" | "dtype":
                return [f"{these} passed {_tensor(odd)} and {those} {_tensor(usual)} to {self._call(odd)}"]
            case "group-skipped":
                return [self._skipped_group(), *(self._waits(side) for side in (odd, usual) if side.entry)]
            case "circle":
                return ["the ranks wait for each other", self._waits(odd), self._waits(usual)]
            case "unmatched":
                return self._unmatched()
            case "absent":
                return [f"{self._waits(usual)}, which {these} never issued"]
            case "stuck-device":
                stuck = f"on {these}, {self._call(odd)} never ended"
                return [stuck, "the other members of the group got past it"]
            case "stuck-link":
                return [f"{those} have all issued the same {self._call(usual)}", "it ends on none of them"]
            case "unseen":
                return [self._waits(usual), f"nothing shows whether {these} issued it"]

    def _call(self, side: Side) -> str:
        if side.entry is None:
            return "no collective"
        call, history = side.entry.call, self._histories[side.ranks[0]]
        opposite = self._usual.entry if side is self._odd else self._odd.entry
        words = [f"{call.name}()"]
        if call.peer is not None:
            words.append(f"{'to' if call.name == 'send' else 'from'} rank {call.peer}")
        if call.name == NEW_GROUP:
            words.append(f"for {name_ranks(history.groups[call.channel.group].ranks or ())}")
        elif group := group_name(call, history):
            words.append(f"on {group}")
        if call.is_backward:
            words.append("of a backward pass")
        elif call.is_buffer_sync:
            words.append("of DDP's buffers")
        if site := site_of(call, opposite.call if opposite else None):
            words.append(f"in {describe_site(site)}")
        return " ".join(words)

    def _waits(self, side: Side) -> str:
        return f"{name_ranks(side.ranks)} {'waits' if len(side.ranks) == 1 else 'wait'} in {self._call(side)}"

    def _uneven(self, fewer: Side, more: Side) -> list[str]:
        assert more.entry
        steps = self._count(fewer, more.entry.call, more.entry.sequence)
        if steps is None:
            ran = "ran fewer steps"
        elif more.entry.call.is_backward:
            ran = f"ran {steps} backward {'pass' if steps == 1 else 'passes'}"
        else:
            ran = f"ran {counted(steps, 'step')}"
        return [
            f"{name_ranks(fewer.ranks)} {ran} and went on to {self._call(fewer)}",
            f"{name_ranks(more.ranks)} began one more, with {self._call(more)}",
        ]

    def _count(self, side: Side, call: Call, before: int) -> int | None:
        """How many steps made this call, if each made it once and the history has them all."""
        history = self._histories[side.ranks[0]]
        entries = history.collectives[call.channel].values()
        earlier = [
            entry.call for entry in entries if entry.sequence < before and entry.call.site == call.site
        ]
        # DDP begins with one bucket for all gradients, and may then split it.
        is_once_a_step = not call.is_backward or all(each.elements == call.elements for each in earlier)
        return len(earlier) if history.is_whole and is_once_a_step else None

    def _skipped_group(self) -> str:
        culprits = self._parting.culprits
        usual_count = max((len(self._histories[rank].groups) for rank in self._usual.ranks), default=0)
        if not culprits or len(self._histories[culprits[0]].groups) > usual_count:
            return "the ranks did not make the same calls of new_group()"
        return f"{name_ranks(culprits)} skipped a new_group() that the others called"

    def _unmatched(self) -> list[str]:
        odd, usual = self._odd, self._usual
        if odd.entry and odd.entry.call.is_p2p:
            return ["each waits for another", self._waits(usual), self._waits(Side(odd.ranks[:1], odd.entry))]
        other_half = "send" if usual.entry and usual.entry.call.name == "recv" else "recv"
        never = f"{name_ranks(odd.ranks)} never made that {other_half}, and went on to {self._call(odd)}"
        return [self._waits(usual), never]


def _tensor(side: Side) -> str:
    assert side.entry
    call = side.entry.call
    shapes = [str(list(shape)) if shape else "scalar" for shape in (call.shapes or ())[:3]]
    return f"{call.dtype} {', '.join(shapes)}"
