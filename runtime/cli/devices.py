"""List the devices that a run would use, and those left out."""

import argparse
import sys

from runtime.cli.options import add_device_options


def add_options(parser: argparse.ArgumentParser) -> None:
    add_device_options(parser)
    parser.add_argument("--retest", action="store_true", help="test-build again instead of trusting earlier verdicts")
    parser.add_argument("--json", action="store_true", help="print JSON")


def execute(args: argparse.Namespace) -> int:
    from runtime.devices.choice import choose
    from runtime.report import tables
    from runtime.report.summary import describe_device, to_json

    used, unused = choose(args.devices, args.standin_gpu, args.memory_cap, thorough=True, retest=args.retest)
    left_out = [{"name": each.handle.name.strip(), "driver": each.driver, "reason": each.left_out} for each in unused]
    if args.json:
        sys.stdout.buffer.write(to_json({"devices": list(map(describe_device, used)), "left_out": left_out}) + b"\n")
        return 0
    console = tables.plain_console()
    rows = [
        (
            each.id,
            each.info.name,
            each.driver,
            each.units,
            tables.size(each.memory_bytes),
            "in place" if each.in_place else "copied",
        )
        for each in used
    ]
    console.print(
        tables.table(("id", "name", "driver", "units", "memory", "data"), rows, ("units", "memory")), soft_wrap=False
    )
    for entry in left_out:
        console.print(f"left out: {entry['name']} ({entry['driver']}): {entry['reason']}")
    return 0
