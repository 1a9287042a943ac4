"""A kernel's source as one self-contained text.

Defines and included files are written into the text, so the parser, every driver and every cache
key see the same thing. `#line` keeps the user's own file names and line numbers in messages.
"""

import hashlib
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from runtime.errors import InputError
from runtime.files import read_text

MAX_SOURCE_CHARS = 16 << 20

_COMMENT = r"//(?:\\\n|[^\n])*|/\*.*?\*/"
_STRING = r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'"""
# Comments and strings are matched only so that nothing inside them passes for a directive.
_DIRECTIVE = re.compile(
    rf"^[ \t]*(?:/\*[^\n]*?\*/[ \t]*)?#[ \t]*(?P<name>\w+)(?P<rest>(?:{_COMMENT}|{_STRING}|\\\n|[^\n])*)"
    rf"|{_COMMENT}|{_STRING}",
    re.MULTILINE | re.DOTALL,
)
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
        for match in _DIRECTIVE.finditer(self.text):
            names = _NAME.findall(re.sub(f"{_COMMENT}|{_STRING}", " ", match["rest"] or "", flags=re.DOTALL))
            if match["name"] in ("if", "ifdef", "ifndef", "elif", "elifdef", "elifndef"):
                tested.update(names)
            elif match["name"] == "define" and names:
                bodies.setdefault(names[0], set()).update(names[1:])
        while reached := tested & bodies.keys():
            tested.update(*(bodies.pop(name) for name in reached))
        return frozenset(name for name in tested - _PREPROCESSOR_NAMES if not name.startswith("__has_"))


def load_source(
    source: str | Path, defines: Mapping[str, object] | None = None, options: str | Sequence[str] = ()
) -> Source:
    """`source` is a file if it is a Path. Relative -I folders start at that file's folder."""
    folder = source.parent if isinstance(source, Path) else Path()
    macros = dict(defines or {})
    search, kept = [folder], []
    try:
        listed = shlex.split(options) if isinstance(options, str) else options or ()
        # In a list, only an entry such as "-D N=4" is split: "my folder" is one word.
        words = iter(
            [
                word
                for entry in listed
                for word in (shlex.split(entry) if re.match(r"-\S+\s+-|-[DI]\s", entry) else [entry])
            ]
        )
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
    header = "".join(_define(name, value) for name, value in macros.items())
    if isinstance(source, Path):
        return Source(source.name, header + _flatten_file(source, search, ()), tuple(kept))
    if not isinstance(source, str) or re.fullmatch(r"[^\n;{}]*\.cl", source):
        raise InputError(f"a source is OpenCL C as a str, or a file as a pathlib.Path, not {source!r:.80}")
    text = source.removeprefix("\ufeff").replace("\r\n", "\n")
    return Source("<source>", header + _flatten(text, "<source>", search, ()), tuple(kept))


def _define(name: str, value: object) -> str:
    body = "" if value is None else str(int(value) if isinstance(value, bool) else value)
    if not re.fullmatch(r"[A-Za-z_]\w*(\([\w, ]*\))?", name, re.ASCII):
        raise InputError(f"define {name!r} is not a C identifier")
    if "\n" in body or "\r" in body or body.endswith("\\"):
        raise InputError(f"define {name} must fit on one line")
    return f"#define {name} {body}\n"


def _flatten_file(path: Path, search: list[Path], parents: tuple[Path, ...]) -> str:
    # Only comments can hold bytes that are not UTF-8, so replacing those loses nothing.
    text = read_text(path, errors="replace")
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8")
    return _flatten(text, path.name, [path.parent, *search], (*parents, path.resolve()))


def _flatten(text: str, label: str, search: list[Path], parents: tuple[Path, ...]) -> str:
    label = re.sub(r'["\\\n]', "_", label)
    length, inlined, once = len(text), False, False

    def rewrite(match: re.Match[str]) -> str:
        nonlocal length, inlined, once
        replacement = match[0]
        if match["name"] == "pragma" and match["rest"].split()[:1] == ["once"]:
            once = True
            return "\n" * replacement.count("\n")
        if match["name"] == "include" and (named := re.match(r'\s*["<]([^">]+)[">]', match["rest"])):
            path = next((folder / named[1] for folder in search if (folder / named[1]).is_file()), None)
            if path:
                inlined = True
                replacement = "" if path.resolve() in parents else _flatten_file(path, search, parents)
                length += len(replacement)
                if length > MAX_SOURCE_CHARS:
                    raise InputError(f"{label}: with its includes it is over {MAX_SOURCE_CHARS >> 20} MiB")
        # A `#line` in a branch that is not taken has no effect, so say it again after each branch.
        if inlined and match["name"] in ("include", "else", "elif", "endif"):
            line = text.count("\n", 0, match.end()) + 2
            return f'{replacement}\n#line {line} "{label}"'
        return replacement

    flat = f'#line 1 "{label}"\n{_DIRECTIVE.sub(rewrite, text)}\n'
    if once:
        guard = f"TANDEM_ONCE_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
        return f"#ifndef {guard}\n#define {guard}\n{flat}#endif\n"
    return flat
