"""The `tandem` command: parsing and printing only. Commands import what they need when they run."""

import argparse
import os
import sys
from collections.abc import Sequence

from runtime.cli import devices, examples, pipeline, profile, report, run, serve, simulate, tune
from runtime.errors import InputError, TandemError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="tandem", description="Run OpenCL kernels on all of a machine's CPUs and GPUs."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (run, profile, tune, report, pipeline, serve, simulate, devices, examples):
        command = commands.add_parser(
            module.__name__.rpartition(".")[2], help=module.__doc__, description=module.__doc__
        )
        module.add_options(command)
        command.set_defaults(execute=module.execute)
    args = parser.parse_args(argv)
    try:
        status: int = args.execute(args)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # as in `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (TandemError, OSError, MemoryError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
