"""A kernel's source as one self-contained text.

Defines and included files are written into the text, so the parser, every driver and every cache
key see the same thing.
"""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from runtime.access.directives import code_only, directives
from runtime.access.includes import Flattener
from runtime.errors import InputError

_NAME = re.compile(r"\b[A-Za-z_]\w*", re.ASCII)
_PREPROCESSOR_NAMES = {"defined", "__FILE__", "__LINE__", "__COUNTER__", "__DATE__", "__TIME__", "__VA_ARGS__"}


@dataclass(frozen=True)
class Source:
    label: str
    text: str
    options: tuple[str, ...]  # the build options other than -D and -I

    def compiler_macros(self) -> frozenset[str]:
        """Names whose definition by a device's compiler could change what this source means."""
        tested = set(re.findall(r"\b__[A-Z][A-Z0-9_]*__\b", self.text))
        bodies: dict[str, set[str]] = {}
        for directive in directives(code_only(self.text)):
            names = _NAME.findall(directive.rest)
            if directive.name.startswith(("if", "elif")):
                tested.update(names)
            elif directive.name == "define" and names:
                bodies.setdefault(names[0], set()).update(names[1:])
        while reached := tested & bodies.keys():
            tested.update(*(bodies.pop(name) for name in reached))
        return frozenset(name for name in tested - _PREPROCESSOR_NAMES if not name.startswith("__has_"))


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
    """`source` is a file if it is a Path. Relative -I folders start at that file's folder."""
    folder = source.parent if isinstance(source, Path) else Path()
    macros = dict(defines or {})
    search, kept = [], []
    try:
        words = iter(_words(options))
    except ValueError as error:
        raise InputError(f"build options {options!r}: {error}") from None
    for word in words:
        if word.startswith("-D"):
            name, equals, body = (word[2:] or next(words, "")).partition("=")
            macros[name] = body if equals else 1
        elif word.startswith("-I"):
            search.append(folder / (word[2:] or next(words, "")))
        else:
            kept.append(word)
    flattener = Flattener([*search, folder])
    header = flattener.text("".join(_define(name, value) for name, value in macros.items()), "<defines>", folder)
    if isinstance(source, Flattened):
        return Source(source.label, header + source.text, tuple(kept))
    if isinstance(source, Path):
        return Source(source.name, header + flattener.file(source), tuple(kept))
    if not isinstance(source, str) or re.fullmatch(r"[^\n;{}]*\.cl", source):
        raise InputError(f"a source is OpenCL C as a str, or a file as a pathlib.Path, not {source!r:.80}")
    text = source.removeprefix("\ufeff").replace("\r\n", "\n")
    return Source("<source>", header + flattener.text(text, "<source>", folder), tuple(kept))


def _words(options: str | Sequence[str]) -> list[str]:
    if isinstance(options, str):
        return shlex.split(options)
    words = []
    for entry in map(str, options or ()):
        # Only an entry such as "-D N=4" is split: "my folder" is one word.
        words += shlex.split(entry) if re.match(r"-\S+\s+-|-[DI]\s", entry) else [entry]
    return words


def _define(name: str, value: object) -> str:
    body = "" if value is None else str(int(value) if isinstance(value, bool) else value)
    if not re.fullmatch(r"[A-Za-z_]\w*(\([\w, ]*\))?", name, re.ASCII):
        raise InputError(f"define {name!r} is not a C identifier")
    if "\n" in body or "\r" in body or body.endswith("\\"):
        raise InputError(f"define {name} must fit on one line")
    return f"#define {name} {body}\n"
