"""Run a job."""

import argparse
import contextlib
import gc
import os
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runtime.cli import options, outputs
from runtime.files import replacing, to_json

if TYPE_CHECKING:
    from numpy.typing import NDArray


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    options.add_run_options(parser)
    add(
        "--select",
        metavar="NAME",
        help="eft (the default), dynamic, baseline, lookahead, adbias, fcfs, sjf, edf, headroom, "
        "a plug-in, module:attr or file.py:attr",
    )
    options.add_selector_options(parser, "an option of the selector")
    options.add_device_options(parser)
    options.add_job_options(parser)
    options.add_tuning_options(parser)
    add("--out", type=Path, metavar="DIR", help="write each output buffer as DIR/NAME.npy")
    add("--verify", action="store_true", help="also run whole on one device and compare")
    add("--reproducible", action="store_true", help="the same placement and local sizes on every run")
    add("--explain", action="store_true", help="say why each kernel was placed and split as it was")
    add("--profile", action="store_true", help="dump each chunk's timings under profiling/dumps/")
    add("--report", type=Path, metavar="FILE", help="write an HTML page of where the time went")
    outputs.add_chart_options(parser)
    add("--json", action="store_true", help="print a JSON summary, and nothing else, on standard output")


def execute(args: argparse.Namespace) -> int:
    start_s = time.perf_counter()
    with _importing():
        from runtime.devices.loading import begin_loading

        begin_loading()
        from runtime.api.jobs import run_job
        from runtime.api.selectors import DEFAULT
        from runtime.cli.progress import show_progress
        from runtime.report import dumps, explain, runs, tables
        from runtime.report.summary import summarise

    job = (setup := options.read_setup(args)).job()
    outputs.check_outputs(outputs.report_paths(args), job.files)
    measured = bool(args.profile or outputs.report_paths(args))
    if args.profile:
        options.make_folder(dumps.FOLDER, "--profile")
    if args.out:
        options.check_out(args.out, job)
    sys.path.append(os.getcwd())  # so that `tandem` finds a selector's module as `python -m` does
    with (
        outputs.stdout_to_stderr() if args.json else contextlib.nullcontext(),
        setup.runtime(
            select=args.select or DEFAULT, select_options=options.selector_options(args), reproducible=args.reproducible
        ) as rt,
    ):
        startup_s = time.perf_counter() - start_s
        try:
            save = partial(_save, args.out) if args.out else None
            result = run_job(rt, job, args.seed, args.verify, show_progress, save, timed=measured)
        except KeyboardInterrupt:  # nothing is written yet, and a running kernel cannot be stopped any other way
            print("interrupted", file=sys.stderr, flush=True)
            os._exit(130)
        for name, array in result.outputs.items() if args.out else ():
            _save(args.out, name, array)
        result.seconds["startup"] = startup_s
        summary = summarise(rt, job, result, measured)
    summary.explain = explain.explain(rt, result) if args.explain else None
    written = [f"timings are in {dumps.write_dump(summary)}"] if args.profile else []
    summary.notes += written + (outputs.write_reports(args, [dumps.as_profile(summary)]) if measured else [])

    if args.json:
        sys.stdout.buffer.write(to_json(summary))
    else:
        tables.show(*explain.describe_explanations(summary.explain or ()), *runs.describe_run(summary))
    failed = [comparison for comparison in result.comparisons or () if not comparison.passed]
    for each in failed:
        print(
            f"error: verification failed: {each.mismatches} of {each.elements} differ; {each.example}", file=sys.stderr
        )
    return 1 if failed else 0


@contextlib.contextmanager
def _importing() -> Iterator[None]:
    """Looking for garbage among what the imports make, now and at exit, would take a fifth of a short run."""
    if "runtime.api.jobs" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _save(folder: Path, name: str, array: "NDArray[Any]") -> None:
    import numpy as np

    with replacing(folder / f"{name}.npy") as file:
        np.save(file, array)
