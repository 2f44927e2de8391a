"""What is checked, and how each result is judged. One module per family."""

from diagdist.probes import failure, groups, host, install, launch, signals
from diagdist.probes.check import Check
from diagdist.probes.gpu import checks as gpu
from diagdist.probes.gpu import compute, health

_IN_ORDER = (
    *install.CHECKS,
    *host.CHECKS,
    *signals.CHECKS,
    *groups.STORE_CHECKS,
    *groups.RENDEZVOUS_CHECKS,
    *groups.COLLECTIVE_CHECKS,
    *launch.CHECKS,
    *failure.CHECKS,
    *gpu.CHECKS,
    *compute.CHECKS,
    *health.CHECKS,
    *install.LIBRARY_CHECKS,
)
CHECKS: dict[str, Check] = {check.id: check for check in _IN_ORDER}
