"""See that a function is about to be called, without standing in its way.

A wrapper would show in the job's tracebacks, shift the line that a warning names, and be traced by
torch.compile. A tap does its work while Python looks the function up, and then hands out the original.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from types import FrameType
from typing import Any, Callable, Iterator

Listener = Callable[[Any, FrameType], None]  # gets the instance, and the caller's frame


class _Tap:
    def __init__(self, original: Any, listener: Listener) -> None:
        self._original, self._listener = original, listener

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is not None:
            try:
                caller = sys._getframe(1)
                while caller.f_code.co_name == "__get__" and caller.f_back:  # another agent's tap
                    caller = caller.f_back
                self._listener(instance, caller)
            except Exception as error:
                if _is_from_signal_handler(error):
                    raise
        return self._original.__get__(instance, owner)


def on_method(owner: type, name: str, listener: Listener) -> None:
    if name in vars(owner):
        setattr(owner, name, _Tap(vars(owner)[name], listener))


def on_function(module: object, name: str, listener: Listener) -> None:
    original = getattr(module, name)
    tapped = type(name, (), {"__call__": _Tap(staticmethod(original), listener)})()
    setattr(module, name, functools.update_wrapper(tapped, original))


def hide_from_dynamo(listener: Callable[..., None]) -> None:
    """Inside a compiled function, torch.compile would try to compile the tap and its listener too."""
    native: Any = getattr(getattr(sys.modules["torch._C"], "_dynamo", None), "eval_frame", None)
    for code in (_Tap.__get__.__code__, listener.__code__):
        if hasattr(native, "set_code_exec_strategy"):
            skip = native._FrameAction.SKIP
            native.set_code_exec_strategy(code, native._FrameExecStrategy(skip, skip))
        elif hasattr(native, "skip_code"):
            native.skip_code(code)


@contextlib.contextmanager
def quietly(on_error: Callable[[Exception], None] | None = None) -> Iterator[None]:
    """Keep the agent's own errors from the job, and let those of the job's signal handlers through."""
    try:
        yield
    except Exception as error:
        if _is_from_signal_handler(error):
            raise
        if on_error:
            on_error(error)


def _is_from_signal_handler(error: Exception) -> bool:
    """Whether a signal handler raised the error.

    Python passes a handler the frame that it interrupts, so look in the traceback for a function that holds
    its caller's frame. This misses a handler that deletes that argument. signal.getsignal() would miss more:
    a handler may be wrapped, or may have removed itself.
    """
    caller = error.__traceback__
    while caller is not None and caller.tb_next is not None:
        for value in list(caller.tb_next.tb_frame.f_locals.values()):
            arguments = value if type(value) is tuple else (value,)  # a handler may take *arguments
            if any(argument is caller.tb_frame for argument in arguments):
                return True
        caller = caller.tb_next
    return False
