"""Options that more than one command takes, and the parsers of their values."""

import argparse
import contextlib
import json
import re
from pathlib import Path


def add_device_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--devices",
        metavar="LIST",
        help="ids or kinds, such as gpu0,cpu; cpu:N cuts the CPU into N sub-devices, cpu:12+4 by cores",
    )
    parser.add_argument(
        "--standin-gpu", action="count", default=0, help="part of the CPU plays a GPU; repeat it for more"
    )
    parser.add_argument(
        "--memory-cap", type=byte_count, metavar="SIZE", help="the most to hold on each GPU, such as 512M"
    )


def add_job_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--set", type=assignment, action="append", default=[], metavar="K=V", help="override a param")
    add(
        "--source-path",
        type=Path,
        action="append",
        default=[],
        metavar="DIR",
        help="also look here for sources and specs",
    )


def add_selector_options(parser: argparse.ArgumentParser, help: str) -> None:
    parser.add_argument("--select-option", type=assignment, action="append", default=[], metavar="K=V", help=help)


def selector_options(args: argparse.Namespace) -> dict[str, object]:
    """A value that is not JSON stays text."""
    options = dict(args.select_option)
    for name, text in args.select_option:
        with contextlib.suppress(ValueError):
            options[name] = json.loads(text)
    return options


def decimal(text: str) -> float:
    if not re.fullmatch(r"\d{1,9}(\.\d{1,9})?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number such as 12.5")
    return float(text)


def byte_count(text: str) -> int:
    if not (match := re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([KMGT])i?)?B?", text, re.IGNORECASE)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 65536, 512M or 1.5G")
    return int(float(match[1]) * 1024 ** " KMGT".index((match[2] or " ").upper()))


def assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name.strip(), value


def natural(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 0")
    return int(text)
