"""Follow a rank's forward passes and optimizer steps, and hold it after the last one that was asked for."""

from __future__ import annotations

import functools
import gc
import io
import os
import sys
import threading
import time
import weakref
from typing import Any

from .. import taps
from ..startup import STEPS_VARIABLE
from . import tensors
from .collectives import Collectives
from .inputs import Inputs
from .journal import Journal, outer_frames
from .non_finite import NonFinite
from .replicas import Replicas, is_ddp, parameters_of
from .tensors import torch

EVERY_STEP_UNTIL = 64  # after that, replicas are compared at the powers of two and at the last


class _Thread(threading.local):
    def __init__(self) -> None:
        self.modules: list[Any] = []  # those that are running, the outermost first
        self.has_made_dtensor = False  # during this call of the outermost


class Audit:
    def __init__(self, folder: str) -> None:
        """Call this once torch is imported."""
        self._journal = journal = Journal(folder)
        self._limit = int(os.environ[STEPS_VARIABLE])
        self._replicas, self._inputs = Replicas(journal), Inputs(journal)
        self._non_finite = NonFinite(journal, self._replicas.modules)
        self._steps: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # by optimizer
        self._thread, self._has_tapped_dtensor = _Thread(), False
        if not hasattr(getattr(torch, "compiler", None), "is_compiling"):
            journal.note("anything, since that takes torch 2.3 or later")
            return
        optimizers, loaders = sys.modules["torch.optim.optimizer"], torch.utils.data.dataloader
        optimizers.register_optimizer_step_pre_hook(journal.guarded(self._before_step))
        optimizers.register_optimizer_step_post_hook(journal.guarded(self._after_step))
        for owner, method, listener in (
            (torch.nn.parallel.DistributedDataParallel, "_ddp_init_helper", self._replicas.on_wrap),
            (torch.Tensor, "backward", self._on_backward),
            (loaders.DataLoader, "__iter__", self._inputs.on_pass),
            (loaders._BaseDataLoaderIter, "__next__", self._inputs.on_batch),
        ):
            taps.on_method(owner, method, journal.guarded(listener))
        self._wrap_modules()
        self._wrap_loaders(loaders.DataLoader)
        if torch.distributed.is_available():
            Collectives(journal).tap()

    def on_join(self) -> None:
        """A fork that joins a group is a rank."""
        if not self._journal.is_active:
            self._journal.begin()

    def on_exit(self, has_failed: bool) -> None:
        self._journal.guarded(self._end)(has_failed)

    def _end(self, has_failed: bool) -> None:
        self._inputs.flush()
        self._non_finite.look(has_failed)
        self._journal.write("steps", self._journal.step)
        self._journal.write("end", "exited")

    def _wrap_loaders(self, loader_class: Any) -> None:
        """Not a tap, which Lightning would take away with its own wrapper."""
        make, note = loader_class.__init__, self._journal.guarded(self._inputs.on_loader)

        @functools.wraps(make)
        def __init__(loader: Any, /, *arguments: Any, **options: Any) -> None:
            make(loader, *arguments, **options)
            note(loader, sys._getframe(1))

        loader_class.__init__ = __init__

    def _wrap_modules(self) -> None:
        """A global hook would not see keyword arguments, and would change what torch.compile traces."""
        call, thread, is_compiling = torch.nn.Module._call_impl, self._thread, self._journal.is_compiling
        before, after = self._journal.guarded(self._before_module), self._journal.guarded(self._after_module)

        def _call_impl(module: Any, /, *arguments: Any, **options: Any) -> Any:
            if is_compiling() or not torch.is_grad_enabled():
                return call(module, *arguments, **options)
            before(module, (arguments, options))
            thread.modules.append(module)
            try:
                result = call(module, *arguments, **options)
            finally:
                thread.modules.pop()
            after(module, result)
            return result

        torch.nn.Module._call_impl = _call_impl

    def _before_module(self, module: Any, inputs: object) -> None:
        given, running = list(tensors.within(inputs)), self._thread.modules
        if "_orig_mod" in module._modules:
            self._journal.note("the modules inside torch.compile, for NaNs")
            module = module._orig_mod
        if is_ddp(module) or not running:
            self._before_model(module, given)
        else:
            self._non_finite.on_module(running[-1], given)
            # FSDP puts other parameters in place for the time of a call.
            self._non_finite.hook_gradients(module.parameters(recurse=False))

    def _before_model(self, module: Any, given: list[Any]) -> None:
        if not any(each.requires_grad for each in module.parameters()):  # a loss, or a teacher
            return
        self._tap_dtensor()
        self._thread.has_made_dtensor = False
        model = self._replicas.model_of(module)
        model.forwards += 1
        model.has_synced = vars(module).get("require_backward_grad_sync", True)
        model.is_fed_in_shares |= self._inputs.is_in_shares
        self._inputs.on_model(module, given)
        self._non_finite.on_input(given, self._inputs.site)
        self._non_finite.hook_gradients(module.parameters())

    def _after_module(self, module: Any, result: object) -> None:
        if self._thread.modules or any(module is each for each in self._replicas.modules()):
            self._non_finite.on_module(module, list(tensors.within(result)))

    def _tap_dtensor(self) -> None:
        tensor_class = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
        if tensor_class is None or self._has_tapped_dtensor:
            return
        self._has_tapped_dtensor = True
        original, note = tensor_class.from_local, self._journal.guarded(self._on_dtensor)

        def from_local(*arguments: Any, **options: Any) -> Any:
            made = original(*arguments, **options)
            note(made)
            return made

        tensor_class.from_local = staticmethod(from_local)

    def _on_dtensor(self, tensor: Any) -> None:
        """Only the first of a forward pass. Later ones differ wherever that does, or by dropout."""
        if self._thread.modules and not self._thread.has_made_dtensor:
            self._thread.has_made_dtensor = True
            self._inputs.on_replica(tensor)

    def _on_backward(self, loss: Any, _: object) -> None:
        self._non_finite.on_backward(loss)
        # A gradient scaler skips every step of a job whose loss stays NaN.
        if self._non_finite.is_stuck and self._limit:
            self._hold()

    def _before_step(self, optimizer: Any, *_: object) -> None:
        if not _is_inner_step() and self._is_compared(self._steps.get(optimizer, 0) + 1):
            self._replicas.before_step(optimizer)

    def _after_step(self, optimizer: Any, *_: object) -> None:
        if _is_inner_step():
            return
        journal = self._journal
        count = self._steps[optimizer] = self._steps.get(optimizer, 0) + 1
        journal.step = count - 1  # another optimizer may have taken its step already
        try:
            if self._is_compared(count):
                self._replicas.after_step(optimizer, journal.step)
            self._inputs.after_step()
            self._non_finite.after_step(parameters_of(optimizer))
        finally:
            journal.step = count
            if self._is_compared(count):
                journal.write("steps", count)
            if count == self._limit:
                self._hold()

    def _is_compared(self, count: int) -> bool:
        return count <= EVERY_STEP_UNTIL or count & (count - 1) == 0 or count == self._limit

    def _hold(self) -> None:
        """Wait here to be ended. Whatever came next could save a model that has hardly been trained."""
        for each in gc.get_objects():
            if type(each) in (io.TextIOWrapper, io.BufferedWriter):
                with taps.quietly():
                    each.flush()
        self._journal.write("end", "held")
        while os.path.exists(self._journal.folder):
            time.sleep(0.2)
        os._exit(1)


def _is_inner_step() -> bool:
    """Whether another optimizer's step has called this one, as ZeRO's does before its broadcast."""
    file = sys.modules["torch.optim.optimizer"].__file__
    codes = (frame.f_code for frame in outer_frames(sys._getframe()))
    return sum(code.co_name == "wrapper" and code.co_filename == file for code in codes) > 1
