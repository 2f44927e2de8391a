"""The code that runs inside a job's own processes: Python 3.8+, with only the standard library.

That interpreter need not have diagdist, so this package is loaded by its path, and its imports are relative.
docs/run.md lists everything that it does under `run`. Keep that list true.
"""
