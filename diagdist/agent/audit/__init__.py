"""What `diagdist audit` adds to the agent. `run` never loads this package.

It adds no collective: each rank writes down fingerprints, and diagdist compares them afterwards.
"""
