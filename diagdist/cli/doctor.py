"""Run the real launcher, stores and collectives, and say what is broken."""

import argparse
import contextlib
import difflib
import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from diagdist.cli.arguments import add_format, add_out, add_python, seconds, whole_number
from diagdist.errors import UsageError

if TYPE_CHECKING:
    from diagdist.probes.check import Options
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
    log-line-prefix-template exit-barrier-timeout
"""
_IGNORED_SWITCHES = "-m module no-python run-path use-env virtual-local-rank"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_python(add)
    add("--full", action="store_true", help="run every check in fresh processes, and add the rarer ones")
    add("--only", metavar="GLOB", action="append", default=[], help="run only these checks; may be repeated")
    add("--skip", metavar="GLOB", action="append", default=[], help="leave these checks out; may be repeated")
    add("--list", action="store_true", help="list the checks instead of running them")
    add("--gpus", metavar="N", type=whole_number(0, 128), default=0, help="fail unless N GPUs work together")
    add(
        "--timeout",
        metavar="S",
        type=seconds,
        default=15.0,
        help="a check that stalls this long hangs (default: 15)",
    )
    add("--strict", action="store_true", help="exit with 1 on warnings too")
    add(
        "--try-nccl-transports",
        action="store_true",
        help="also try fixes such as NCCL_P2P_DISABLE=1, which has frozen a machine",
    )
    add_format(parser)
    add_out(parser)
    add("--cluster", action="store_true", help="take the node flags from Slurm, Kubeflow or torchrun")
    add(
        "--join-timeout",
        metavar="S",
        type=seconds,
        default=45.0,
        help="how long to wait for the other nodes (default: 45)",
    )
    _add_torchrun_flags(parser)


def add_later_flags(parser: argparse.ArgumentParser, words: Sequence[str]) -> None:
    """Make room for those that a later torchrun may have, unless they look like one of ours, mistyped."""
    own = re.findall(r"--[\w-]+", parser.format_help())
    for word, following in zip(words, [*words[1:], "-"], strict=False):
        name, has_value, _ = word.partition("=")
        if re.fullmatch(r"--\w[\w-]+", name) and not difflib.get_close_matches(name, own, cutoff=0.85):
            is_switch = not has_value and (
                following.startswith("--") or following == "-" or following.endswith(".py")
            )
            with contextlib.suppress(argparse.ArgumentError):  # it is known
                parser.add_argument(
                    name, action=_Later, nargs=0 if is_switch else None, help=argparse.SUPPRESS
                )


class _Later(argparse.Action):
    def __call__(self, _: object, namespace: argparse.Namespace, __: object, name: str | None = None) -> None:
        namespace.later_flags = [*namespace.later_flags, name]


def run(arguments: argparse.Namespace) -> int:
    from diagdist import launch_config
    from diagdist.cli import output

    flags = given(arguments)
    if later := " ".join(arguments.later_flags):
        if not (flags or arguments.standalone or arguments.script):
            raise UsageError(f"unrecognized arguments: {later} (see `diagdist doctor --help`)")
        output.note(f"diagdist: ignored, as flags of torchrun's that are not known here: {later}")
    if arguments.script:
        if not (flags or arguments.standalone or arguments.cluster or arguments.script[0].endswith(".py")):
            raise UsageError(f"unrecognized argument {arguments.script[0]!r}; to choose checks, use --only")
        output.note(
            f"diagdist: {arguments.script[0]} and what follows it are ignored; the doctor runs its own job"
        )
    if arguments.cluster:
        flags = launch_config.from_launcher(os.environ) | flags
        if flags.get("local_rank", "0") != "0":
            return 0  # the node's first task speaks for it
    if launch_config.node_counts(flags.get("nnodes", "1"))[1] > 1 and not arguments.list:
        return _across_nodes(arguments, flags)
    if flags.get("node_rank", "0").strip() != "0":
        raise UsageError(f"--node-rank {flags['node_rank']} needs an --nnodes above it")
    return _on_this_machine(arguments, flags)


def _options(arguments: argparse.Namespace, flags: dict[str, str]) -> "Options":
    from diagdist import launch_config
    from diagdist.checking import environment
    from diagdist.probes.check import Options
    from diagdist.processes.supervisor import run_interruptibly

    port = (
        launch_config.whole_number("--master-port", flags["master_port"], 0, 65535)
        if "master_port" in flags
        else None
    )
    return Options(
        nproc_per_node=launch_config.processes(flags.get("nproc_per_node")),
        python=run_interruptibly(environment.resolve(arguments.python)),
        full=arguments.full,
        gpus=arguments.gpus,
        timeout=arguments.timeout,
        master_addr=launch_config.split_endpoint(flags.get("rdzv_endpoint", ""))[0]
        or flags.get("master_addr"),
        master_port=port,
        is_one_of_several=arguments.cluster,
        try_nccl_transports=arguments.try_nccl_transports,
        run_reproducers=bool(arguments.out) or arguments.format in ("markdown", "html"),
    )


def _on_this_machine(arguments: argparse.Namespace, flags: dict[str, str]) -> int:
    from diagdist import doctor
    from diagdist.cli import output
    from diagdist.doctor import diagnose
    from diagdist.probes import CHECKS
    from diagdist.processes.supervisor import run_interruptibly

    checks, excluded = doctor.select(arguments.only, arguments.skip, arguments.full)
    if arguments.list:
        listed = (
            checks if arguments.only else [check for check in CHECKS.values() if check.id not in excluded]
        )
        output.list_checks(listed, arguments.format)
        return 0
    options = _options(arguments, flags)
    output.prepare(arguments.out)
    with output.LiveProgress() as progress:
        report = run_interruptibly(diagnose(options, checks, excluded, progress))
    output.show(report, arguments)
    output.save(report, arguments)
    return report.exit_code(arguments.strict)


def _across_nodes(arguments: argparse.Namespace, flags: dict[str, str]) -> int:
    import socket

    from diagdist import launch_config
    from diagdist.cli import output
    from diagdist.cluster import node
    from diagdist.processes.supervisor import run_interruptibly

    if arguments.standalone:
        raise UsageError(
            "with --standalone each node waits in a rendezvous of its own; drop it, or use one node"
        )
    if arguments.only or arguments.skip or arguments.full:
        raise UsageError("--only, --skip and --full are for one machine; across nodes every layer is checked")
    job, options = launch_config.build(flags), _options(arguments, flags)
    output.prepare(arguments.out)
    with output.LiveProgress() as progress:
        verdict = run_interruptibly(node.diagnose(job, options, arguments.join_timeout, progress))
    output.show(verdict.report, arguments)
    if arguments.out and not verdict.is_writer:  # the folder may be shared, and each node has its own fixes
        arguments.out /= re.sub(
            r"[^\w.-]", "-", f"node-{socket.gethostname() if job.rank is None else job.rank}"
        )
    output.save(verdict.report, arguments)
    return verdict.report.exit_code(arguments.strict)


def _add_torchrun_flags(parser: argparse.ArgumentParser) -> None:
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
    parser.set_defaults(later_flags=[])
    group.add_argument("script", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def given(arguments: argparse.Namespace) -> dict[str, str]:
    values = {name: getattr(arguments, name) for name in (name.replace("-", "_") for name in _USED)}
    return {name: value for name, value in values.items() if value is not None}
