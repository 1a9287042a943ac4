"""Parses a source once, and summarises or edits any of its kernels."""

import ast
import re
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

from msgspec.structs import replace

from runtime.access import libclang
from runtime.access.cached import Macros, Reading
from runtime.access.directives import code_only, directives, tested_macros
from runtime.access.interpret import interpret
from runtime.access.options import unknown
from runtime.access.prelude import definitions
from runtime.access.summary import Analysis, Param, ParamKind, Summary
from runtime.access.syntax import NotUnderstood, Tree
from runtime.access.transform import Edit, Editor, NotEditable, spliced

NOT_ASCII = "@"  # stands for any such character in an expansion

_KINDS: dict[str, ParamKind] = {"__local": "local", "__constant": "constant"}


class Parsed:
    def __init__(self, text: str, options: tuple[str, ...], macros: Macros) -> None:
        self.text, self.code = text, code_only(text)
        self.parser, unit, self.error = libclang.best_parse(text, options, dict(macros))
        self.doubt = ""  # why even the signatures may not be those that the driver sees
        if self.error and libclang.first_error(self.parser.parse(text, bodies=False)):
            self.doubt = self.error
        elif strange := unknown(options):
            self.doubt = "it is C++" if "++" in strange[0] else f"the build option {strange[0]} may change its meaning"
        elif re.search(r"\b__has_\w+\s*\(", self.code):
            self.doubt = "it tests the compiler's features"
        elif tested_macros(text).pasted:
            self.doubt = "it tests a macro whose name is made with ##"
        self._unit = unit
        self.functions = libclang.functions(unit)
        self.kernels = {f.name: f.cursor for f in self.functions if f.is_kernel and f.is_definition}
        self.tree = Tree(text)

    @cached_property
    def editor(self) -> Editor:
        return Editor(self.text, self.functions)

    @cached_property
    def has_state(self) -> bool:
        return libclang.has_state(self._unit, self.code)

    @cached_property
    def names(self) -> set[str]:
        return libclang.declared_names(self._unit)

    def params(self, name: str) -> tuple[Param, ...]:
        return tuple(_param(each, self.tree.types) for each in self.kernels[name].get_arguments())


parsed = lru_cache(maxsize=4)(Parsed)


def read(text: str, options: tuple[str, ...], macros: Macros, name: str) -> Analysis:
    source = parsed(text, options, macros)
    if name not in source.kernels or (source.error and source.doubt):
        return Analysis(None, source.error, source.doubt, source.has_state, tuple(source.kernels))
    cursor, params = source.kernels[name], source.params(name)
    try:
        if source.error or source.doubt:
            raise NotUnderstood(source.error or source.doubt)
        summary = interpret(source.tree.function(cursor), params)
    except (NotUnderstood, RecursionError) as problem:
        reason = "code nested too deeply" if isinstance(problem, RecursionError) else str(problem)
        summary = Summary.not_understood(name, params, reason, source.code)
    if any(param.kind in ("image", "sampler") for param in params):
        summary = replace(summary, whole_reason=summary.whole_reason or "it takes an image or a sampler")
    summary = replace(summary, required_local=libclang.required_local_size(cursor))
    return Analysis(summary, source.error, source.doubt, not summary.understood and source.has_state)


def edit(text: str, options: tuple[str, ...], macros: Macros, name: str, alone: bool) -> str:
    """For a kernel that is understood. Empty if it cannot be edited."""
    source = parsed(text, options, macros)
    try:
        edited = source.editor.transform(source.tree.function(source.kernels[name]), source.params(name), alone)
    except NotEditable:
        return ""
    return "" if libclang.first_error(source.parser.parse(edited)) else edited


def expand(operand: str, preambles: Sequence[str]) -> list[str]:
    return _expansions([(preamble, operand) for preamble in preambles], ())


def expanded(reading: Reading, edits: Sequence[Edit], spans: Sequence[tuple[int, int]]) -> list[str]:
    """What some stretches of a source come to, each on one line. The edits come first, and cross no stretch's end."""
    (text, options, macros), pairs, done = reading, list[tuple[str, str]](), 0

    def part(start: int, stop: int) -> str:
        own = [(a - start, b - start, new) for a, b, new in edits if start <= a < stop]
        return spliced(re.sub(r"[^\0-\x7f]", NOT_ASCII, code_only(text)[start:stop]).encode(), own)

    for start, stop in sorted(spans):
        before = part(done, start)
        kept = "".join(before[each.start : each.stop] + "\n" for each in directives(before))
        pairs.append((definitions(dict(macros)) * (not pairs) + kept, part(start, stop)))
        done = stop
    found = _expansions(pairs, [each for each in options if each.startswith(("-D", "-U"))])
    return [found[sorted(spans).index(span)] for span in spans]


def _expansions(pairs: Sequence[tuple[str, str]], flags: Sequence[str]) -> list[str]:
    """Each pair has directives, and a text to expand after them and those before."""
    text = "#define TANDEM_QUOTE(...) #__VA_ARGS__\n#define TANDEM_TEXT(...) TANDEM_QUOTE(__VA_ARGS__)\n" + "".join(
        f"{preamble}const char tandem_{index}[] = TANDEM_TEXT({operand});\n"
        for index, (preamble, operand) in enumerate(pairs)
    )
    # As in OpenCL C, `#if true` holds in this version of C.
    found = libclang.strings(libclang.Parser(("-x", "c", "-std=gnu2x", "-undef", *flags)).parse(text))
    literals = [found.get(f"tandem_{index}", '""') for index in range(len(pairs))]
    return [ast.literal_eval(f"b{literal}").decode(errors="replace") for literal in literals]


def _param(cursor: Any, types: libclang.Types) -> Param:
    declared, canonical = types.of(cursor.type), cursor.type.get_canonical()
    if declared.kind in ("pointer", "array") and declared.element:
        target = canonical.get_pointee() if declared.kind == "pointer" else canonical
        kind = _KINDS.get(libclang.address_space(target), "global")
        return Param(cursor.spelling, kind, declared.element, target.is_const_qualified(), declared.element.align)
    return Param(cursor.spelling, libclang.handle_kind(canonical) or "value", declared)
