"""Parses a source once, and summarises or edits any of its kernels. The only way into libclang."""

import ast
import re
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

from msgspec.structs import replace

from runtime.access import libclang
from runtime.access.cached import Macros
from runtime.access.directives import code_only, tested_macros
from runtime.access.interpret import interpret
from runtime.access.options import unknown
from runtime.access.summary import Analysis, Param, ParamKind, Summary
from runtime.access.syntax import NotUnderstood, Tree
from runtime.access.transform import Editor, NotEditable

_KINDS: dict[str, ParamKind] = {"__local": "local", "__constant": "constant"}


class _Parsed:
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

    def params(self, name: str) -> tuple[Param, ...]:
        return tuple(_param(each, self.tree.types) for each in self.kernels[name].get_arguments())


_parsed = lru_cache(maxsize=4)(_Parsed)


def read(text: str, options: tuple[str, ...], macros: Macros, name: str) -> Analysis:
    parsed = _parsed(text, options, macros)
    if name not in parsed.kernels or (parsed.error and parsed.doubt):
        return Analysis(None, parsed.error, parsed.doubt, parsed.has_state, tuple(parsed.kernels))
    cursor, params = parsed.kernels[name], parsed.params(name)
    try:
        if parsed.error or parsed.doubt:
            raise NotUnderstood(parsed.error or parsed.doubt)
        summary = interpret(parsed.tree.function(cursor), params)
    except (NotUnderstood, RecursionError) as problem:
        reason = "code nested too deeply" if isinstance(problem, RecursionError) else str(problem)
        summary = Summary.not_understood(name, params, reason, parsed.code)
    if any(param.kind in ("image", "sampler") for param in params):
        summary = replace(summary, whole_reason=summary.whole_reason or "it takes an image or a sampler")
    summary = replace(summary, required_local=libclang.required_local_size(cursor))
    return Analysis(summary, parsed.error, parsed.doubt, not summary.understood and parsed.has_state)


def edit(text: str, options: tuple[str, ...], macros: Macros, name: str, coarse: bool, alone: bool) -> str:
    """For a kernel that is understood. Empty if it cannot be edited."""
    parsed = _parsed(text, options, macros)
    try:
        edited = parsed.editor.transform(parsed.tree.function(parsed.kernels[name]), parsed.params(name), coarse, alone)
    except NotEditable:
        return ""
    return "" if libclang.first_error(parsed.parser.parse(edited)) else edited


def expand(operand: str, preambles: Sequence[str]) -> list[str]:
    text = "#define TANDEM_QUOTE(...) #__VA_ARGS__\n#define TANDEM_TEXT(x) TANDEM_QUOTE(x)\n" + "".join(
        f"{preamble}const char tandem_{index}[] = TANDEM_TEXT({operand});\n" for index, preamble in enumerate(preambles)
    )
    found = libclang.strings(libclang.Parser(("-x", "c", "-undef")).parse(text))
    literals = [found.get(f"tandem_{index}", '""') for index in range(len(preambles))]
    return [ast.literal_eval(f"b{literal}").decode(errors="replace") for literal in literals]


def _param(cursor: Any, types: libclang.Types) -> Param:
    declared, canonical = types.of(cursor.type), cursor.type.get_canonical()
    if declared.kind in ("pointer", "array") and declared.element:
        target = canonical.get_pointee() if declared.kind == "pointer" else canonical
        kind = _KINDS.get(libclang.address_space(target), "global")
        return Param(cursor.spelling, kind, declared.element, target.is_const_qualified(), declared.element.align)
    return Param(cursor.spelling, libclang.handle_kind(canonical) or "value", declared)
