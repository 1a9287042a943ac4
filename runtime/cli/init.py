"""Write a starting job from the signatures of a source's kernels."""

import argparse
import json
import os
import shlex
from pathlib import Path

from runtime.cli import options
from runtime.errors import InputError
from runtime.files import replacing


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", type=Path, metavar="FILE.cl")
    add("--kernel", action="append", default=[], metavar="NAME", help="only this kernel; repeat it for more")
    add("-D", "--define", action="append", default=[], metavar="K=V", help="a macro that the source needs")
    add("-I", "--include", type=Path, action="append", default=[], metavar="DIR", help="a folder of included files")
    add("-o", "--out", type=Path, metavar="FILE", help="the job (default FILE.json); nothing is overwritten")


def execute(args: argparse.Namespace) -> int:
    from runtime.api.runtime import Runtime
    from runtime.jobrun.starter import starting_job

    if not args.source.is_file():
        raise InputError(f"there is no file {args.source}")
    if os.path.lexists(target := args.out or args.source.with_suffix(".json")):
        raise InputError(f"{target} exists already; name another file with -o")
    defines = {name: value if equals else 1 for name, equals, value in (each.partition("=") for each in args.define)}
    folders = [word for each in args.include for word in ("-I", os.path.relpath(each, args.source.parent))]
    with Runtime() as rt:
        src = os.path.relpath(args.source.resolve(), target.resolve().parent)
        try:
            job, remarks = starting_job(rt, args.source, src, args.kernel, defines, folders)
        except InputError as error:
            raise InputError(f"{error}\nGive any macros that it needs with -D, and folders with -I.") from None
    options.make_folder(target.parent, str(target))
    with replacing(target) as file:
        file.write(_laid_out(job).encode())
    print(*(f"note: {remark}" for remark in remarks), sep="\n")
    print(f"wrote {target}; try: tandem run {shlex.quote(str(target))} --verify")
    return 0


def _laid_out(job: dict[str, object]) -> str:
    """A line for each buffer and each kernel."""

    def section(key: str, value: object) -> str:
        if key == "buffers" and isinstance(value, dict) and value:
            return "{\n" + ",\n".join(f"    {json.dumps(k)}: {json.dumps(v)}" for k, v in value.items()) + "\n  }"
        if key == "kernels" and isinstance(value, list):
            return "[\n" + ",\n".join(f"    {json.dumps(each)}" for each in value) + "\n  ]"
        return json.dumps(value)

    return "{\n" + ",\n".join(f'  "{key}": {section(key, value)}' for key, value in job.items()) + "\n}\n"
