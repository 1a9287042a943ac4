"""Time a job's kernels on each device, by size and partition class; or compare two dumps."""

import argparse
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from runtime.cli import options
from runtime.cli.outputs import stdout_to_stderr
from runtime.errors import InputError

if TYPE_CHECKING:
    from runtime.report.dumps import Profile

_SELECTORS = "eft,dynamic,lookahead,adbias,baseline"


def add_options(parser: argparse.ArgumentParser) -> None:
    options.add_run_options(parser, "?")
    add_profile_options(parser)
    parser.add_argument("--compare", type=Path, nargs="*", metavar="DUMP", help="OLD NEW; by default the latest two")
    parser.add_argument("--json", action="store_true", help="print JSON, and nothing else, on standard output")


def add_profile_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    either = parser.add_mutually_exclusive_group().add_argument
    either(
        "--sizes",
        type=options.assignment,
        action="append",
        metavar="K=A,B",
        help="also with these values of a param (default: with the params that are sizes halved, and quartered)",
    )
    either("--one-size", action="store_true", help="at the job's own size only")
    add("--select", default=_SELECTORS, metavar="LIST", help=f"run the whole job under these (default {_SELECTORS})")
    add("--runs", type=options.positive, default=20, metavar="N", help="of each launch, at most (default 20)")
    add("--all", action="store_true", help="also run what looks hopelessly slow")
    add("--new-peaks", action="store_true", help="measure the devices' peaks again")
    options.add_device_options(parser)
    options.add_job_options(parser)
    options.add_tuning_options(parser)


def make_profile(args: argparse.Namespace) -> "Profile":
    """And dump it."""
    from runtime.cli.progress import show_progress
    from runtime.profile.profiler import Profiler
    from runtime.profile.sizes import listed_sizes
    from runtime.report.dumps import FOLDER, write_dump

    sys.path.append(os.getcwd())
    sizes = listed_sizes(args.sizes or ()) if args.sizes or args.one_size else None
    selectors = list(dict.fromkeys(filter(None, map(str.strip, args.select.split(",")))))
    profiler = Profiler(options.read_setup(args), sizes, selectors, args.runs, args.all)
    options.make_folder(FOLDER, "the dumps")
    with stdout_to_stderr(), show_progress(profiler.progress):
        profile = profiler.run(args.new_peaks)
    profile.notes.append(f"timings are in {write_dump(profile)}, and as CSV beside it")
    return profile


def execute(args: argparse.Namespace) -> int:
    from runtime.files import to_json
    from runtime.report import compare, dumps, measurements, tables

    if (args.job is None) == (args.compare is None) or len(args.compare or "  ") != 2:
        raise InputError("give either a JOB, or --compare with two dumps or none")
    if args.job:
        profile = make_profile(args)
        document, shown = to_json(profile), measurements.describe_profile(profile)
    else:
        comparison = compare.compare(*map(dumps.read_dump, args.compare or dumps.latest_dumps(2)))
        document, shown = to_json(comparison), compare.describe_comparison(comparison)
    if args.json:
        sys.stdout.buffer.write(document)
    else:
        tables.show(*shown)
    return 0
