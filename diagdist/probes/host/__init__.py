"""The machine and the settings that a job would inherit."""

from diagdist.probes.host import addresses, names, resources, variables

CHECKS = (
    *resources.CHECKS,
    *names.CHECKS,
    *addresses.CHECKS,
    *variables.CHECKS,
)
