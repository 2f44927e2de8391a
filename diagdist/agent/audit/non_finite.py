"""Where in a step the first NaN or infinity arose on this rank.

Masks and gradient scalers make some on purpose, so a fact also says whether it has lasted.
"""

from __future__ import annotations

import math
import weakref
from typing import Any, Callable, NamedTuple

from . import tensors
from .journal import Journal, Site, is_own, own_site, site

_MAX_CHECKS = 50_000  # between two looks
_MAX_PASSING = 50  # facts about those that have not lasted
_STUCK_PASSES = 10  # with a loss that is NaN, and no step between them


class _Place(NamedTuple):
    kind: str
    key: int = 0  # the id of the module or the parameter


class NonFinite:
    def __init__(self, journal: Journal, models: Callable[[], list[Any]]) -> None:
        self._journal, self._models = journal, models
        self._checks: list[tuple[_Place, Any]] = []
        self._sites: dict[str, Site] = {}  # of the input and of the loss
        self._last_checked: weakref.ref[Any] | None = None
        self._hooked: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._by_design: set[_Place] = set()
        self._first: dict[str, Any] | None = None  # in the last pass of this step that had one
        self._bad_passes = self._written = 0
        self.has_lasted = False

    @property
    def is_stuck(self) -> bool:
        """Whether the loss has long been NaN, and no step has followed."""
        return self._bad_passes >= _STUCK_PASSES

    def on_input(self, given: list[Any], where: Site) -> None:
        self._sites["input"] = where
        self._check(_Place("input"), given)

    def on_module(self, module: Any, given: list[Any]) -> None:
        """These tensors are the module's result, or have been made in it for a child."""
        self._check(_Place("module", id(module)), given)

    def hook_gradients(self, parameters: Any) -> None:
        """A tensor's hook runs before DDP's reduction, so it sees this rank's own gradient."""
        for parameter in parameters:
            if parameter.requires_grad and parameter.is_leaf and id(parameter) not in self._hooked:
                self._hooked[id(parameter)] = parameter
                parameter.register_hook(self._gradient_hook(_Place("gradient", id(parameter))))

    def on_backward(self, loss: Any) -> None:
        self._sites["loss"], self._last_checked = own_site(), None
        self._check(_Place("loss"), [loss])
        # This rank may be ended before its step is. On the CPU, looking now costs no wait.
        is_bad = loss.device.type == "cpu" and self._checks and not math.isfinite(self._checks[-1][1])
        if is_bad or len(self._checks) > _MAX_CHECKS:
            self.look()

    def look(self, has_failed: bool = False) -> None:
        checks, self._checks = self._checks, []
        values = tensors.fetch([total for _, total in checks])
        bad = [number for number, value in enumerate(values) if not math.isfinite(value)]
        bad = [number for number in bad if checks[number][0] not in self._by_design]
        spread = [number for number in bad if checks[number][0].kind in ("loss", "gradient")]
        if not (spread or (bad and has_failed)):
            self._by_design.update(checks[number][0] for number in bad)
            return
        if not self._journal.step:  # no step has shown yet which infinities belong to a mask
            bad = [number for number in bad if math.isnan(values[number])] or bad
        place, order = checks[bad[0]][0], bad[0]
        self._bad_passes += sum(checks[n][0].kind == "loss" and math.isnan(values[n]) for n in spread)
        if self._first is None or place.kind != "gradient":  # or else it comes of the loss just before
            self._first = {
                "step": self._journal.step,
                "kind": place.kind,
                "order": order,
                **self._describe(place),
            }
            self._write(self._first, has_lasted=self.is_stuck)

    def after_step(self, parameters: list[Any]) -> None:
        self.look()
        first, self._first, self._bad_passes = self._first, None, 0
        if self.has_lasted:
            return
        if first is None:  # reading them all would take a tenth of a short step
            parameters = [
                values.reshape(-1)[:1024]
                for each in parameters
                if (values := tensors.local(each)) is not None
            ]
        totals = tensors.fetch([tensors.total(each) for each in parameters])
        bad = [value for value in totals if value is not None and not math.isfinite(value)]
        if any(first or math.isnan(value) for value in bad):  # a parameter may be a mask, with infinities
            self._write(first or {"step": self._journal.step, "kind": "step"}, has_lasted=True)

    def _write(self, fact: dict[str, Any], has_lasted: bool) -> None:
        self._written += 1
        if has_lasted or self._written <= _MAX_PASSING:
            self._journal.write("non_finite", {**fact, "has_lasted": has_lasted})
        self.has_lasted |= has_lasted

    def _gradient_hook(self, place: _Place) -> Any:
        hook: Any = self._journal.guarded(lambda gradient: self._check(place, [gradient]))
        hook.__torch_unserializable__ = True  # or saving the parameter would warn of it
        return hook

    def _check(self, place: _Place, given: list[Any]) -> None:
        if self.has_lasted or len(self._checks) > 2 * _MAX_CHECKS:
            return
        for tensor in given:
            is_new = self._last_checked is None or self._last_checked() is not tensor
            if is_new and (total := tensors.total(tensor)) is not None:
                self._checks.append((place, total))
                self._last_checked = weakref.ref(tensor)

    def _describe(self, place: _Place) -> dict[str, Any]:
        if place.kind in self._sites:
            return {"site": self._sites[place.kind]}
        for model in self._models():
            for name, parameter in model.named_parameters() if place.kind == "gradient" else ():
                if id(parameter) == place.key:
                    return {"name": _short(name), "site": self._sites.get("loss")}
            for name, module in model.named_modules():
                if id(module) == place.key:
                    return _of_module(_short(name), module)
        return {"site": self._sites.get("loss")}


def _short(name: str) -> str:
    """Without what DDP and torch.compile put before it."""
    while name.partition(".")[0] in ("module", "_orig_mod"):
        name = name.partition(".")[2]
    return name


def _of_module(name: str, module: Any) -> dict[str, Any]:
    kind = type(module).__name__
    code = getattr(getattr(type(module), "forward", None), "__code__", None)
    where = site(code, code.co_firstlineno) if code and is_own(code.co_filename) else None
    return {"name": f"{name} ({kind})" if name else kind, "site": where}
