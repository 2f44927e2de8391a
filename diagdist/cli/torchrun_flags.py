"""torchrun's flags, so that `diagdist doctor` can take its place in a command."""

import argparse

_USED = {
    "nproc-per-node": ("N", "ranks on this machine (default: 2, and 1 across nodes)"),
    "nnodes": ("N", "more than 1 runs the doctor across nodes"),
    "node-rank": ("K", "this node's rank, with static rendezvous"),
    "master-addr": ("HOST", "on one machine, it is only checked to resolve"),
    "master-port": ("P", "on one machine, it is only checked to be free"),
    "rdzv-backend": ("NAME", "static or c10d"),
    "rdzv-endpoint": ("HOST:PORT", "in place of the master address and port"),
    "rdzv-id": ("ID", "nodes with another id are turned away"),
    "rdzv-conf": ("KEY=VALUE", "passed on to torchrun"),
    "local-addr": ("HOST", "passed on to torchrun"),
}
_IGNORED_VALUES = """
    -r -t max-restarts monitor-interval start-method role log-dir redirects tee local-ranks-filter logs-specs
    event-log-handler numa-binding signals-to-handle duplicate-stdout-filters duplicate-stderr-filters shutdown-timeout
"""
_IGNORED_SWITCHES = "-m module no-python run-path use-env virtual-local-rank"


def add(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "torchrun's flags", "In either spelling. Its other flags, and a script, are ignored."
    )
    for name, (metavar, text) in _USED.items():
        group.add_argument(f"--{name}", metavar=metavar, help=text)
        if "-" in name:
            group.add_argument(f"--{name.replace('-', '_')}", help=argparse.SUPPRESS)
    group.add_argument("--standalone", action="store_true", help=argparse.SUPPRESS)
    for names, action in ((_IGNORED_VALUES, "store"), (_IGNORED_SWITCHES, "store_true")):
        for name in names.split():
            spellings = (
                [name] if name[0] == "-" else dict.fromkeys([f"--{name}", f"--{name.replace('-', '_')}"])
            )
            group.add_argument(*spellings, action=action, dest="ignored", help=argparse.SUPPRESS)
    group.add_argument("script", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def given(arguments: argparse.Namespace) -> dict[str, str]:
    values = {name: getattr(arguments, name) for name in (name.replace("-", "_") for name in _USED)}
    return {name: value for name, value in values.items() if value is not None}
