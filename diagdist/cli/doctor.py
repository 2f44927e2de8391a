"""Run the real launcher, stores and collectives, and say what is broken."""

import argparse

from diagdist.cli.arguments import add_format, add_out, add_python, seconds, whole_number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_python(add)
    add("--full", action="store_true", help="run every check in fresh processes, and add the rarer ones")
    add("--only", metavar="GLOB", action="append", default=[], help="run only these checks; may be repeated")
    add("--skip", metavar="GLOB", action="append", default=[], help="leave these checks out; may be repeated")
    add("--list", action="store_true", help="list the checks instead of running them")
    add(
        "--nproc-per-node",
        "--nproc_per_node",
        metavar="N",
        type=whole_number(1, 128),
        help="ranks (default: 2)",
    )
    add("--gpus", metavar="N", type=whole_number(0, 128), default=0, help="fail unless N GPUs work together")
    add(
        "--master-addr", "--master_addr", metavar="HOST", help="check that your job's master address resolves"
    )
    add(
        "--master-port",
        "--master_port",
        metavar="P",
        type=whole_number(1, 65535),
        help="check that this port is free",
    )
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


def run(arguments: argparse.Namespace) -> int:
    from diagdist.cli import output
    from diagdist.doctor import diagnose, interpreter, selection
    from diagdist.probes import CHECKS
    from diagdist.probes.check import Options
    from diagdist.processes.interrupts import run_interruptibly

    checks, excluded = selection.select(arguments.only, arguments.skip, arguments.full)
    if arguments.list:
        listed = (
            checks if arguments.only else [check for check in CHECKS.values() if check.id not in excluded]
        )
        output.list_checks(listed, arguments.format)
        return 0
    options = Options(
        python=run_interruptibly(interpreter.resolve(arguments.python)),
        full=arguments.full,
        nproc_per_node=arguments.nproc_per_node,
        gpus=arguments.gpus,
        timeout=arguments.timeout,
        master_addr=arguments.master_addr,
        master_port=arguments.master_port,
        try_nccl_transports=arguments.try_nccl_transports,
        run_reproducers=bool(arguments.out) or arguments.format in ("markdown", "html"),
    )
    output.prepare(arguments.out)
    with output.LiveProgress() as progress:
        report = run_interruptibly(diagnose(options, checks, excluded, progress))
    output.show(report, arguments)
    output.save(report, arguments)
    return report.exit_code(arguments.strict)
