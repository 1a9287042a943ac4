"""Writes included files into the text. `#line` keeps the user's own names and line numbers."""

import hashlib
import re
from collections import ChainMap
from collections.abc import Iterable, Sequence
from pathlib import Path

from runtime.access.computed import Definitions
from runtime.access.directives import Directive, code_only, directives
from runtime.errors import InputError
from runtime.files import read_text

MAX_SOURCE_CHARS = 16 << 20
_MAX_RECURSION = 4  # of a file without a guard into itself
_OPENING = ("if", "ifdef", "ifndef")
_HAS_INCLUDE = re.compile(r'\b__has_include\s*\(\s*("[^"]+"|<[^>]+>)\s*\)')


def flatten(header: str, source: str | Path | None, search: Sequence[Path]) -> str:
    """`header` is lines of `#define`. Its part of the result does not depend on the source."""
    marked = set[str]()
    while True:
        flattener, marks = _Flattener(search, marked), ""
        for directive in directives(code_only(header)):
            marks += flattener.definitions.note(directive.name, directive.rest)
        flat = f'#line 1 "<defines>"\n{header}\n' + (marks and f"{marks}\n")
        if source is not None:
            flat += flattener.file(source) if isinstance(source, Path) else flattener.text(source, "<source>", Path())
        if flattener.definitions.tested <= marked:
            return flat
        marked |= flattener.definitions.tested


class _Flattener:
    """It evaluates no conditions: every include that names a file is written in, whatever its branch."""

    def __init__(self, search: Sequence[Path], marked: Iterable[str]) -> None:
        self._search, self.definitions = search, Definitions(marked)
        self._open: list[Path] = []
        # The guards of files that need not be written again, by the branches that enclose this point.
        self._guarded: ChainMap[Path, str] = ChainMap()
        self._length = 0

    def file(self, path: Path) -> str:
        key = path.resolve()
        if self._guarded.get(key):
            return ""
        if self._open.count(key) >= _MAX_RECURSION:
            return "#error this file includes itself too deeply\n"
        # Only comments can hold bytes that are not UTF-8, so replacing those loses nothing.
        text = read_text(path, errors="replace")
        if "\0" in text:
            raise InputError(f"{path} is not UTF-8 text; save it as UTF-8")
        self._open.append(key)
        flat = self.text(text, path.name, path.parent, key)
        self._open.pop()
        return flat

    def text(self, text: str, label: str, folder: Path, key: Path | None = None) -> str:
        self._length += len(text)
        if self._length > MAX_SOURCE_CHARS:
            raise InputError(f"{label}: with its includes the source is over {MAX_SOURCE_CHARS >> 20} MiB")
        label, code = re.sub(r'["\\\n]', "_", label), code_only(text)
        found, outer, once = directives(code), self._guarded, ""
        if (guard := _guard(code, found)) and key:
            self._guarded[key] = guard
        parts, done, inlined = [f'#line 1 "{label}"\n'], 0, False
        for directive in found:
            name, rest, start, stop = directive
            replacement, moves_lines = text[start:stop], False
            if name == "include" and (included := self._included(rest, folder)) is not None:
                replacement, moves_lines = included, True
            elif name == "include_next" and (path := self._find_next(rest, key)):
                replacement, moves_lines = self.file(path), True
            elif (name, rest) == ("pragma", "once"):
                once = f"TANDEM_ONCE_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
                replacement = f"#define {once}" + "\n" * replacement.count("\n")
                if key:
                    self._guarded[key] = once
            elif not (guard and directive in (found[0], found[-1])):
                self._follow(directive, outer)
            if name in ("define", "undef", "pragma") and (marks := self.definitions.note(name, rest)):
                replacement, moves_lines = replacement + marks, True
            if "__has_include" in rest:  # the driver is not told where to look
                replacement = _HAS_INCLUDE.sub(
                    lambda test: "1" if self._find(test[1], folder) else test[0], replacement
                )
            inlined |= moves_lines
            # A `#line` in a branch that is not taken has no effect, so say it again after each branch.
            if moves_lines or (inlined and name in ("include", "else", "elif", "endif")):
                line = text.count("\n", 0, stop) + 2
                replacement += f'\n#line {line} "{label}"'
            parts += [text[done:start], replacement]
            done = stop
        self._guarded = outer
        flat = "".join([*parts, text[done:], "\n"])
        return f"#ifndef {once}\n{flat}#endif\n" if once else flat

    def _follow(self, directive: Directive, outermost: ChainMap[Path, str]) -> None:
        name, rest, _, _ = directive
        if (name.startswith("el") or name == "endif") and len(self._guarded.maps) > len(outermost.maps):
            self._guarded = self._guarded.parents
        if name.startswith("el") or name in _OPENING:
            self._guarded = self._guarded.new_child()
        elif name == "undef":
            for guards in self._guarded.maps:
                guards.update({path: "" for path, guard in guards.items() if guard == rest})

    def _included(self, operand: str, folder: Path) -> str | None:
        """None leaves it to the driver, which may have headers of its own."""
        operand = self.definitions.only_file(operand) or operand
        if operand.startswith(('"', "<")):
            return self.file(path) if (path := self._find(operand, folder)) else None
        branches = []
        for named, condition in self.definitions.cases(operand).items():
            if path := self._find(named, folder):
                self._guarded = self._guarded.new_child()
                branches.append(f"if {condition}\n{self.file(path)}")
                self._guarded = self._guarded.parents
        return f"#{'#el'.join(branches)}#else\n#include {operand}\n#endif" if branches else None

    def _find_next(self, operand: str, own: Path | None) -> Path | None:
        """In the folders after the one that this file was found in."""
        found = list(dict.fromkeys(path.resolve() for each in self._search if (path := each / operand[1:-1]).is_file()))
        return next(iter(found[found.index(own) + 1 :] if own and own in found else found), None)

    def _find(self, operand: str, folder: Path) -> Path | None:
        if not (named := re.match(r'(["<])([^">]+)[">]', operand)):
            return None
        folders = [folder, *self._search] if named[1] == '"' else self._search
        return next((each / named[2] for each in folders if (each / named[2]).is_file()), None)


def _guard(code: str, found: Sequence[Directive]) -> str:
    """The macro of an include guard around the whole text."""
    if len(found) < 3 or (found[0].name, found[1].name) != ("ifndef", "define"):
        return ""
    if found[1].rest.split()[:1] != [found[0].rest] or (code[: found[0].start] + code[found[-1].stop :]).strip():
        return ""
    depth = 0
    for directive in found[:-1]:
        depth += (directive.name in _OPENING) - (directive.name == "endif")
        if depth == 0 or (depth == 1 and directive.name.startswith("el")):
            return ""
    return found[0].rest
