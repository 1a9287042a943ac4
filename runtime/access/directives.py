"""Finds a source's preprocessor directives without a parser, which a warm run must not load."""

import re
from typing import NamedTuple

_LEXEME = re.compile(
    r"""(?P<string>"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*')|//(?:\\\n|[^\n])*|/\*.*?\*/|\\\n""", re.DOTALL
)
_DIRECTIVE = re.compile(r"^[ \t\f\v]*#[ \t]*(\w+)(.*)", re.MULTILINE)


class Directive(NamedTuple):
    name: str
    rest: str  # without comments
    start: int
    stop: int


def code_only(text: str) -> str:
    """The text with spaces for its comments and line continuations, so that offsets stay."""
    return _LEXEME.sub(lambda match: match["string"] or " " * len(match[0]), text)


def directives(code: str) -> list[Directive]:
    return [Directive(match[1], match[2].strip(), *match.span()) for match in _DIRECTIVE.finditer(code)]
