"""Tandem beside plain PyOpenCL, in one run. docs/benchmarks.md holds the method and the figures."""

import argparse

from benchmarks import analysis, datapath
from benchmarks.plain import Plain

from runtime import Runtime

SECTIONS = {
    "analysis": analysis.analysis,
    "streaming": datapath.streaming,
    "staging": datapath.staging,
    "traffic": datapath.traffic,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    args = parser.parse_args()
    with Runtime() as rt:
        for device in rt.hardware:
            print(f"{device.id}: {device.info.name}, {device.units} units ({device.driver})")
        plain = {kind: Plain(kind) for kind in sorted({device.kind for device in rt.devices}, reverse=True)}
        for section in args.only:
            for line in SECTIONS[section](rt, dict(plain.items())):
                print(line, flush=True)


if __name__ == "__main__":
    main()
