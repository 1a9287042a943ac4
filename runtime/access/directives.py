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
