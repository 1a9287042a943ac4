"""Build options, as PyOpenCL's users write them."""

import os
import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from runtime.errors import InputError

# They change the code that a compiler makes, or only macros, about which each device is asked.
_HARMLESS = re.compile(
    r"-(w|g|I.+|O\w?|W[\w=-]+|cl-nv-[\w=-]+|cl-intel-[\w=-]+|cl-std=CL\d\.\d|cl-(opt-disable|mad-enable|no-signed-zeros"
    r"|unsafe-math-optimizations|finite-math-only|fast-relaxed-math|denorms-are-zero|strict-aliasing|kernel-arg-info"
    r"|fp32-correctly-rounded-divide-sqrt|uniform-work-group-size|no-subgroup-ifp))"
)
# The parser is given these too.
_MEANINGFUL = re.compile(r"-cl-single-precision-constant|-[DU].+")


@dataclass
class Options:
    macros: dict[str, object] = field(default_factory=dict)
    folders: list[Path] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)  # for the driver

    def add(self, given: str | Sequence[str], start: Path) -> None:
        """Relative folders begin at `start`."""
        words = iter(split(given))
        for word in words:
            if word[:2] not in ("-D", "-U", "-I"):
                self.kept.append(word)
                continue
            operand = word[2:] or next(words, "")
            if word.startswith("-I"):
                self.folders.append(start / operand.removeprefix('"').removesuffix('"'))
            elif word.startswith("-D"):
                name, equals, body = operand.partition("=")
                self.macros[name] = body if equals else 1
            elif operand in self.macros:
                del self.macros[operand]
            else:
                self.kept.append(f"-U{operand}")


def split(given: str | Sequence[str]) -> list[str]:
    try:
        if isinstance(given, str):
            return shlex.split(given)
        words = []
        for entry in ((os.fsdecode(each) if isinstance(each, bytes) else str(each)).strip() for each in given or ()):
            # Only an entry such as "-D N=4" is split: "my folder" is one word.
            words += shlex.split(entry) if re.match(r'-(\S|"[^"]*")+\s+-|-[DUI]\s', entry) else [entry]
        return list(filter(None, words))
    except ValueError as error:
        raise InputError(f"build options {given!r}: {error}") from None


def meaningful(options: Iterable[str]) -> list[str]:
    return list(filter(_MEANINGFUL.fullmatch, options))


def unknown(options: Iterable[str]) -> list[str]:
    """Those that may change what a source means in a way that the parser cannot follow."""
    return [each for each in options if not (_HARMLESS.fullmatch(each) or _MEANINGFUL.fullmatch(each))]


def language_version(options: Iterable[str]) -> str:
    """Such as "2.0", if it is asked for."""
    return ["", *(each.removeprefix("-cl-std=CL") for each in options if each.startswith("-cl-std=CL"))][-1]


def allow_uneven_groups(options: Sequence[str]) -> bool:
    """Whether a local size need not divide the global size."""
    return language_version(options) >= "2" and "-cl-uniform-work-group-size" not in options
