"""Plain-torch functions of (rank, world_size), for Python 3.8+ and torch 1.9+.

A scenario asserts its values and may return facts as JSON data; `{"skip": reason}` means that there
was nothing to test. It imports torch inside the function, so diagdist can import these modules
without it. A module stands alone: it is run by its path, and pasted from.

Each scenario is given MASTER_ADDR, MASTER_PORT, a free OTHER_PORT and a new STORE_FILE.
"""
