"""Print the JSON Schema of job files, for editors and validators."""

import argparse
import sys

from runtime.files import to_json


def add_options(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def execute(args: argparse.Namespace) -> int:
    from runtime.job.schema import json_schema

    sys.stdout.buffer.write(to_json(json_schema()))
    return 0
