from .distributed_c10d import barrier, init_process_group  # noqa: F401, I001
from . import later  # noqa: F401
