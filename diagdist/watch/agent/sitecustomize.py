"""Starts diagdist's agent in each Python process of a watched job, then steps out of the way."""

import os
import sys

try:
    import diagdist_agent

    diagdist_agent.install()
except Exception:  # any Python may run this, and the job comes first
    pass

_here = os.path.normcase(os.path.dirname(os.path.abspath(__file__)))
sys.path[:] = [entry for entry in sys.path if os.path.normcase(os.path.abspath(entry)) != _here]
_this = sys.modules.pop(__name__)
try:
    __import__(__name__)  # the one that this file hides
except ImportError as error:
    sys.modules[__name__] = _this
    if getattr(error, "name", __name__) != __name__:
        raise
