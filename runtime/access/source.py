"""A kernel's source as one self-contained text.

Defines and included files are written into the text, so the parser, every driver and every cache
key see the same thing.
"""

import importlib.util
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from runtime.access.directives import code_only, tested_macros
from runtime.access.includes import flatten
from runtime.access.options import Options
from runtime.errors import InputError

_PREPROCESSOR_NAMES = {"defined", "__FILE__", "__LINE__", "__COUNTER__", "__DATE__", "__TIME__", "__VA_ARGS__"}
_LEFT_TO_DRIVER = re.compile(r"#\s*include\s+\w|\b__has_include\s*\(\s*\w")  # files that it may need the folders for


@dataclass(frozen=True)
class Source:
    label: str
    text: str
    options: tuple[str, ...]  # the build options other than -D and, as a rule, -I

    def compiler_macros(self) -> frozenset[str]:
        """Names whose definition by a device's compiler could change what this source means."""
        names = tested_macros(self.text).names - _PREPROCESSOR_NAMES
        return frozenset(name for name in names if not name.startswith("__has_"))


@dataclass(frozen=True)
class Flattened:
    """A file with its includes written in, for a machine that has none of them."""

    label: str
    text: str


def flattened(source: Path | Flattened, defines: Mapping[str, object], options: str | Sequence[str]) -> Flattened:
    whole, header = (load_source(each, defines, options) for each in (source, Flattened("", "")))
    return Flattened(whole.label, whole.text.removeprefix(header.text))


def load_source(
    source: str | Path | Flattened, defines: Mapping[str, object] | None = None, options: str | Sequence[str] = ()
) -> Source:
    """`source` is a file if it is a Path. Relative -I folders start at that file's folder.

    It takes in all that PyOpenCL would add to a build, since the drivers are given nothing but the result.
    """
    folder, parsed = source.parent if isinstance(source, Path) else Path(), Options(dict(defines or {}))
    parsed.add(options, folder)
    parsed.folders += [folder, Path(), *_pyopencl_headers()]
    parsed.add(os.environ.get("PYOPENCL_BUILD_OPTIONS", ""), Path())
    header, kept = "".join(_define(name, value) for name, value in parsed.macros.items()), tuple(parsed.kept)
    if isinstance(source, Flattened):
        return Source(source.label, flatten(header, None, parsed.folders) + source.text, kept)
    if isinstance(source, str) and not re.fullmatch(r"[^\n;{}]*\.cl", source):
        source = source.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    elif not isinstance(source, Path):
        raise InputError(f"a source is OpenCL C as a str, or a file as a pathlib.Path, not {source!r:.80}")
    text = flatten(header, source, parsed.folders)
    if "include" in text and _LEFT_TO_DRIVER.search(code_only(text)):
        folders = dict.fromkeys(str(each.absolute()) for each in parsed.folders if each != Path() and each.is_dir())
        kept += tuple(f'-I"{each}"' if " " in each else f"-I{each}" for each in folders)
    return Source(source.name if isinstance(source, Path) else "<source>", text, kept)


@cache
def _pyopencl_headers() -> list[Path]:
    """Without importing it, which a cluster's client has no need to."""
    spec = importlib.util.find_spec("pyopencl")
    return [Path(folder, "cl") for folder in (spec and spec.submodule_search_locations) or ()]


def _define(name: str, value: object) -> str:
    body = "" if value is None else str(int(value) if isinstance(value, bool) else value)
    if not re.fullmatch(r"[A-Za-z_]\w*(\([\w, ]*\))?", name, re.ASCII):
        raise InputError(f"define {name!r} is not a C identifier")
    if "\n" in body or "\r" in body or body.endswith("\\"):
        raise InputError(f"define {name} must fit on one line")
    return f"#define {name} {body}\n"
