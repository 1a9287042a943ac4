"""Parses a source and summarises one of its kernels. The only way into libclang."""

import re
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from runtime.access import libclang
from runtime.access.interpret import interpret
from runtime.access.source import Source
from runtime.access.summary import Analysis, Param, ParamKind, Summary
from runtime.access.syntax import NotUnderstood, Tree
from runtime.access.transform import NotEditable, transform


def read(source: Source, name: str, macros: Mapping[str, str | None]) -> Analysis:
    unit = libclang.parse(source.text, source.options, macros)
    error = libclang.first_error(unit)
    declarations = libclang.functions(unit)
    kernels = {f.spelling: f for f in declarations if f.is_definition() and libclang.is_kernel(f)}
    if name not in kernels:
        return Analysis(None, error, tuple(kernels))
    summary = _summarise(source, kernels[name], error, macros, declarations)
    required = libclang.required_local_size(kernels[name])
    summary = replace(summary, required_local=required, whole_reason=summary.whole_reason or _obstacle(summary))
    return Analysis(summary, error, tuple(kernels))


def _summarise(
    source: Source, cursor: Any, error: str, macros: Mapping[str, str | None], declarations: list[Any]
) -> Summary:
    tree = Tree(source.text)
    params = tuple(_param(param, tree.types) for param in cursor.get_arguments())
    try:
        if error:
            raise NotUnderstood(error)
        if any("++" in option for option in source.options):
            raise NotUnderstood("it is C++")
        if re.search(r"\b__has_\w+\s*\(", source.text):
            raise NotUnderstood("it tests the compiler's features")
        kernel = tree.function(cursor)
        summary = interpret(kernel, params)
    except (NotUnderstood, RecursionError) as problem:
        reason = "code nested too deeply" if isinstance(problem, RecursionError) else problem
        return Summary(cursor.spelling, params).opaque(f"its source is not understood ({reason})")

    def edited(coarse: bool) -> str:
        try:
            text = transform(source.text, kernel, params, declarations, coarse)
        except NotEditable:
            return ""
        return "" if libclang.first_error(libclang.parse(text, source.options, macros)) else text

    return replace(summary, chunk_source=edited(False), coarse_source="" if summary.tied else edited(True))


def _obstacle(summary: Summary) -> str:
    if any(param.kind in ("image", "sampler") for param in summary.params):
        return "it takes an image or a sampler"
    if summary.sees_launch and not summary.chunk_source:
        return "it asks for its group or the launch's size, and its source cannot be edited to restore those"
    return ""


def _param(cursor: Any, types: libclang.Types) -> Param:
    declared = types.of(cursor.type)
    kind: ParamKind = "value"
    if declared.kind in ("pointer", "array") and declared.element:
        canonical = cursor.type.get_canonical()
        words = (canonical.get_pointee() if declared.kind == "pointer" else canonical).spelling.split()
        kind = "local" if "__local" in words else "constant" if "__constant" in words else "global"
        return Param(cursor.spelling, kind, declared.element, "const" in words, declared.element.align)
    if declared.kind == "other" and declared.name.endswith("_t"):
        kind = "image" if "image" in declared.name else "sampler"
    return Param(cursor.spelling, kind, declared)
