"""Find each device's best work-group size, coarsening, defines and rewritten kernels for a job."""

import argparse
import sys
from pathlib import Path

from runtime.cli.options import (
    add_device_options,
    add_job_options,
    add_run_options,
    make_folder,
    positive,
    read_setup,
    seconds,
)


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_run_options(parser)
    add("--budget", type=seconds, default=60, metavar="SECONDS", help="stop after about this long (default 60)")
    add("--trials", type=positive, metavar="N", help="for each kernel and device (default a fifth of the candidates)")
    add("--exhaustive", action="store_true", help="try every candidate")
    add("--fresh", action="store_true", help="start again, instead of resuming")
    add("--export", type=Path, metavar="FILE", help="also write the results here, for --tuning FILE")
    add_device_options(parser)
    add_job_options(parser)
    add("--json", action="store_true", help="print JSON, with every trial")


def execute(args: argparse.Namespace) -> int:
    from runtime.cli.progress import show_progress
    from runtime.files import to_json
    from runtime.report import measurements, tables
    from runtime.tune import results
    from runtime.tune.search import usual_trials
    from runtime.tune.session import Session

    setup = read_setup(args)
    setup.job()
    if args.export:
        make_folder(args.export.parent, "--export")
        results.add(args.export, [])
    trials = (lambda size: size) if args.exhaustive else (lambda _: args.trials) if args.trials else usual_trials
    session = Session(setup, args.budget, trials, args.fresh)
    with show_progress(session.progress):
        outcomes, rewrites = list(session.run()), session.rewrite()
    if args.export:
        results.add(args.export, [outcome.result for outcome in outcomes if outcome.result.default_s])
    if args.json:
        rows = [{"kernels": each.kernels, "device": each.device, "description": each.description} for each in rewrites]
        found = {"results": list(map(measurements.describe_outcome, outcomes)), "rewrites": rows}
        sys.stdout.buffer.write(to_json(found))
    else:
        tables.show(*measurements.describe_tuning(outcomes), *map(str, rewrites))
    return 0
