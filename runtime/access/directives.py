"""Finds a source's preprocessor directives without a parser, which a warm run must not load."""

import re
from functools import lru_cache
from typing import NamedTuple

NAME = re.compile(r"\b[A-Za-z_]\w*", re.ASCII)

_LEXEME = re.compile(
    r"""(?P<string>"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*')|//(?:\\\n|[^\n])*|/\*.*?\*/|\\\n""", re.DOTALL
)
_DIRECTIVE = re.compile(r"^[ \t\f\v]*#[ \t]*(\w+)(.*)", re.MULTILINE)


class Directive(NamedTuple):
    name: str
    rest: str  # without comments
    start: int
    stop: int


@lru_cache(maxsize=32)
def code_only(text: str) -> str:
    """The text with spaces for its comments and line continuations, so that offsets stay."""
    return _LEXEME.sub(lambda match: match["string"] or " " * len(match[0]), text)


@lru_cache(maxsize=32)
def directives(code: str) -> tuple[Directive, ...]:
    return tuple(Directive(match[1], match[2].strip(), *match.span()) for match in _DIRECTIVE.finditer(code))


class Tested(NamedTuple):
    """The macros that a text's conditions depend on."""

    names: frozenset[str]
    pasted: bool  # there may be more, whose names are made with `##`


@lru_cache(maxsize=8)
def tested_macros(text: str) -> Tested:
    """Names such as `__ENDIAN_LITTLE__` count wherever they are."""
    tested, pasted = set(re.findall(r"\b__[A-Z][A-Z0-9_]*__\b", text)), False
    bodies: dict[str, str] = {}
    for directive in directives(code_only(text)):
        if directive.name.startswith(("if", "elif")):
            tested.update(NAME.findall(directive.rest))
        elif directive.name == "define" and (name := NAME.match(directive.rest)):
            bodies[name[0]] = f"{bodies.get(name[0], '')} {directive.rest[name.end() :]}"
    while reached := " ".join(bodies.pop(name) for name in tested & bodies.keys()):
        tested.update(NAME.findall(reached))
        pasted |= bool(re.search(r"##(?!\s*[uUlL]+\b)", reached))  # a suffix makes only a number
    return Tested(frozenset(tested), pasted)
