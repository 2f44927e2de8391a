"""The script that the diagnosed interpreter runs. It need not have diagdist installed."""

import gc
import importlib
import os
import sys
import types

HERE = os.path.dirname(os.path.abspath(__file__))
WORKER = "diagdist_target.processes.target.worker"

# At import, not under the guard: multiprocessing's children import this file to find the worker.
if "diagdist_target" not in sys.modules:
    package = sys.modules["diagdist_target"] = types.ModuleType("diagdist_target")
    package.__path__ = [os.path.dirname(os.path.dirname(HERE))]
    dont_write, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    importlib.import_module(WORKER)
    sys.dont_write_bytecode = dont_write
    if sys.path and os.path.realpath(sys.path[0]) == os.path.realpath(HERE):
        sys.path[0] = ""  # as for the user's own script, a torch.py in this folder comes first

if __name__ == "__mp_main__":
    gc.disable()  # torch is about to be imported: see worker.import_quickly, which turns it on again
elif __name__ == "__main__":
    sys.modules[WORKER].main(sys.argv[1:])
