"""Pass use_libuv=False to every torch.distributed.TCPStore, in a launcher and in its workers.

Python runs this file at start-up when its folder is on PYTHONPATH. It imports nothing and changes
nothing until torch.distributed is imported. Written by diagdist, for Python 3.8 and later.
"""

import os
import sys


def _turn_libuv_off(distributed: object) -> None:
    import functools

    store = getattr(distributed, "TCPStore", None)
    if store is None or "use_libuv" not in (store.__init__.__doc__ or ""):
        return
    original = store.__init__

    @functools.wraps(original)
    def __init__(self: object, *arguments: object, **options: object) -> None:
        original(self, *arguments[:8], **{**options, "use_libuv": False})  # it is the ninth

    store.__init__ = __init__


class _WaitForTorch:
    _searching = False

    def find_spec(self, name: str, *_: object) -> object:
        if name != "torch.distributed" or self._searching:
            return None
        import importlib.util

        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: object) -> None:
                execute(module)  # type: ignore[arg-type]
                _turn_libuv_off(module)

            vars(spec.loader)["exec_module"] = exec_module
        return spec


def _run_the_sitecustomize_that_this_one_hides() -> None:
    folders = [os.path.normcase(os.path.abspath(entry)) for entry in sys.path]
    here = os.path.normcase(os.path.dirname(os.path.abspath(__file__)))
    later = sys.path[folders.index(here) + 1 :] if here in folders else []
    for finder in sys.meta_path:
        spec = finder.find_spec(__name__, later) if getattr(finder, "__name__", "") == "PathFinder" else None
        if spec and spec.loader:
            import importlib.util

            sys.modules[__name__] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[__name__])
            return


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _WaitForTorch())  # type: ignore[arg-type]
    _run_the_sitecustomize_that_this_one_hides()
