"""Watching the user's own job: `diagdist run` and `diagdist explain --pid`."""
