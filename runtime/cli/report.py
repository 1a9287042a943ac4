"""Write an HTML page, a trace or a Gantt chart from dumps, or from a new profile of a job."""

import argparse
from pathlib import Path

from runtime.cli.examples import job_path
from runtime.cli.options import add_timeout_option, natural
from runtime.cli.outputs import add_chart_options, check_outputs, report_paths, write_reports
from runtime.cli.profile import add_profile_options, make_profile


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", nargs="*", metavar="DUMP|JOB", help="by default the latest dump; a job is profiled first")
    add(
        "-o", "--out", dest="report", type=Path, metavar="FILE", help="the page (default report.html, if no other file)"
    )
    add_chart_options(parser)
    add("--seed", type=natural, default=0, help="for a job's random buffers (default 0)")
    add_timeout_option(parser)
    add_profile_options(parser)


def execute(args: argparse.Namespace) -> int:
    from runtime.report import dumps

    paths = list(map(job_path, args.sources)) or dumps.latest_dumps(1)
    args.report = args.report or (None if args.trace or args.svg else Path("report.html"))
    check_outputs(report_paths(args), paths)
    profiles = []
    for path, dump in [(path, dumps.dump_in(path)) for path in paths]:
        args.job = str(path)
        profiles.append(profile := dump or make_profile(args))
        if paths[1:]:
            profile.job += (mark := f" [{len(profiles)}]")
            profile.notes.insert(0, f"{mark.strip()} is {path}")
            for run in profile.runs:
                run.selector += mark
    print(*write_reports(args, profiles), sep="\n")
    return 0
