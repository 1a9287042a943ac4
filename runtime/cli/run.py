"""Run a job."""

import argparse
import contextlib
import ctypes
import os
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runtime.cli.examples import job_path
from runtime.cli.options import add_device_options, add_job_options, add_selector_options, natural, selector_options
from runtime.errors import InputError
from runtime.files import replacing

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from runtime.job.model import Job


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("job", metavar="JOB", help="a job file, a PySchedCL spec, graph or .task list, or example:NAME")
    add(
        "--select",
        metavar="NAME",
        help="eft (the default), dynamic, baseline, lookahead, adbias, a plug-in, module:attr or file.py:attr",
    )
    add_selector_options(parser, "an option of the selector")
    add_device_options(parser)
    add_job_options(parser)
    add("--seed", type=natural, default=0, help="for random buffers (default 0)")
    add("--out", type=Path, metavar="DIR", help="write each output buffer as DIR/NAME.npy")
    add("--verify", action="store_true", help="also run whole on one device and compare")
    add("--reproducible", action="store_true", help="the same placement and local sizes on every run")
    add("--explain", action="store_true", help="say why each kernel was placed and split as it was")
    add("--profile", action="store_true", help="dump each chunk's timings under profiling/dumps/")
    add("--json", action="store_true", help="print a JSON summary, and nothing else, on standard output")


def execute(args: argparse.Namespace) -> int:
    start_s = time.perf_counter()
    from runtime.job import load_job

    job = load_job(job_path(args.job), dict(args.set), args.source_path)
    if args.out:
        _check_out(args.out, job)

    from runtime.api.jobs import run_job
    from runtime.api.runtime import Runtime
    from runtime.api.selectors import DEFAULT
    from runtime.cli.progress import show_progress
    from runtime.report import summary as summaries
    from runtime.report.explain import explain

    sys.path.append(os.getcwd())  # so that `tandem` finds a selector's module as `python -m` does
    with (
        _stdout_to_stderr() if args.json else contextlib.nullcontext(),
        Runtime(
            args.select or DEFAULT,
            select_options=selector_options(args),
            devices=args.devices,
            standin_gpu=args.standin_gpu,
            memory_cap=args.memory_cap,
            reproducible=args.reproducible,
        ) as rt,
    ):
        startup_s = time.perf_counter() - start_s
        try:
            watch = show_progress if sys.stderr.isatty() else None
            save = partial(_save, args.out) if args.out else None
            result = run_job(rt, job, args.seed, args.verify, watch, save, timed=args.profile)
        except KeyboardInterrupt:  # nothing is written yet, and a running kernel cannot be stopped any other way
            print("interrupted", file=sys.stderr, flush=True)
            os._exit(130)
    result.seconds = {"startup": startup_s} | result.seconds
    summary = summaries.summarise(rt, job, result)
    if args.explain:
        summary["explain"] = explain(rt, result)
    for name, array in result.outputs.items() if args.out else ():
        _save(args.out, name, array)
    if args.profile:
        summary["notes"].append(f"timings are in {summaries.dump_profile(summary, job)}")

    if args.json:
        sys.stdout.buffer.write(summaries.to_json(summary) + b"\n")
    else:
        from runtime.report import tables

        console = tables.plain_console()
        tables.print_explanations(console, summary.get("explain", []))
        tables.print_run(console, summary, result)
    failed = [comparison for comparison in result.comparisons or () if not comparison.passed]
    for each in failed:
        print(
            f"error: verification failed: {each.mismatches} of {each.elements} differ; {each.example}", file=sys.stderr
        )
    return 1 if failed else 0


def _save(folder: Path, name: str, array: "NDArray[Any]") -> None:
    import numpy as np

    with replacing(folder / f"{name}.npy") as file:
        np.save(file, array)


def _check_out(folder: Path, job: "Job") -> None:
    from runtime.job.loops import saved_buffers

    inputs = {buffer.contents.resolve() for buffer in job.buffers.values() if isinstance(buffer.contents, Path)}
    for name in job.buffers if job.outputs is None else job.outputs:
        if (target := folder / f"{name}.npy").resolve() in inputs:
            raise InputError(f"--out {folder} could overwrite the input file {target}; choose another folder")
    saved = {name for entry in job.steps for name in saved_buffers(entry)}
    for path in inputs:
        if path.parent == folder.resolve() and path.stem.rpartition("@")[0] in saved:
            raise InputError(f"--out {folder} could overwrite the input file {path}; choose another folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--out {folder}: cannot make this folder: {error.strerror}") from None


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """At the level of the file descriptor, because a kernel's printf is not Python's."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        if os.name == "posix":
            ctypes.CDLL(None).fflush(None)
        os.dup2(saved, 1)
        os.close(saved)
