"""List the bundled jobs, or copy them to a folder."""

import argparse
import json
import shutil
from pathlib import Path

from runtime.errors import InputError

_PACKAGE = Path(__file__).parent.parent
# A wheel carries the examples inside the package; a checkout has them beside it.
_ROOT = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parent
_PREFIX = "example:"


def _examples() -> dict[str, Path]:
    return {path.stem: path for path in (_ROOT / "kernels.json", *sorted(_ROOT.glob("kernels/*.json")))}


def job_path(argument: str) -> Path:
    if not argument.startswith(_PREFIX):
        return Path(argument)
    if (name := argument.removeprefix(_PREFIX)) not in _examples():
        raise InputError(f"there is no example {name!r}; the examples are {', '.join(_examples())}")
    return _examples()[name]


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", type=Path, metavar="DIR", help="copy them here; nothing is overwritten")


def execute(args: argparse.Namespace) -> int:
    if args.folder is None:
        for name, path in _examples().items():
            print(f"{_PREFIX}{name:12} {json.loads(path.read_bytes())['description']}")
        return 0
    if args.folder.is_file():
        raise InputError(f"{args.folder} is a file, not a folder")
    for name in ("kernels", "kernels.json"):
        if (args.folder / name).exists():
            raise InputError(f"{args.folder / name} exists already")
    shutil.copytree(_ROOT / "kernels", args.folder / "kernels")
    shutil.copy(_ROOT / "kernels.json", args.folder)
    print(f"copied; try: tandem run {args.folder / 'kernels.json'}")
    return 0
