"""Starts the agent in each Python process that has this folder on its path, then steps out of the way."""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
try:
    if "diagdist_agent" not in sys.modules:
        _package = sys.modules["diagdist_agent"] = type(sys)("diagdist_agent")
        _package.__path__ = [os.path.dirname(_here)]
        __import__("diagdist_agent.startup").startup.install()
except Exception:  # any Python may run this, and the job comes first
    pass

sys.path[:] = [
    entry for entry in sys.path if os.path.normcase(os.path.abspath(entry)) != os.path.normcase(_here)
]
_this = sys.modules.pop(__name__)
try:
    __import__(__name__)  # the one that this file hides
except ImportError as error:
    sys.modules[__name__] = _this
    if getattr(error, "name", __name__) != __name__:
        raise
