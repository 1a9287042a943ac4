"""libclang: parsing, types, and the calls that its Python binding leaves out."""

import ctypes
import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from clang import cindex
from clang.cindex import Cursor, CursorKind, TypeKind

from runtime.access.prelude import prelude
from runtime.access.summary import Type

_MAIN, _PRELUDE = "/tandem/kernel.cl", "/tandem/prelude.h"
_DTYPES = {
    "CHAR_S": "i1", "SCHAR": "i1", "SHORT": "i2", "INT": "i4", "LONG": "i8",
    "CHAR_U": "u1", "UCHAR": "u1", "USHORT": "u2", "UINT": "u4", "ULONG": "u8",
    "HALF": "f2", "FLOAT": "f4", "DOUBLE": "f8",
}  # fmt: skip
_HALF_KIND = 31  # the binding has no name for it
# In the order of CXBinaryOperatorKind and CXUnaryOperatorKind.
_BINARY = "? ? ? * / % + - << >> ? < > <= >= == != & ^ | && || = * / % + - << >> & ^ | ,"
_UNARY = "? post+ post- pre+ pre- & * + - ~ ! ? ? + ?"


@cache
def _call(name: str, result: Any, *params: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *params)((name, cindex.conf.lib))


def parse(text: str, options: tuple[str, ...], macros: Mapping[str, str | None]) -> Any:
    # A version that libclang does not know is for the driver to accept or refuse.
    standard = [option for option in options if re.fullmatch(r"-cl-std=(CL(1\.[012]|[23]\.0)|CLC\+\+)", option)]
    flags = "-x cl -target x86_64-unknown-linux-gnu -cl-no-stdinc -nostdinc -Xclang -fdeclare-opencl-builtins -w"
    # Drivers built on older compilers accept these, and real kernels rely on that.
    lenient = ["-Wno-int-conversion", "-Wno-implicit-int"]
    return cindex.Index.create().parse(
        _MAIN,
        [*flags.split(), *lenient, "-cl-std=CL3.0", *standard, "-include", _PRELUDE],
        [(_MAIN, text), (_PRELUDE, prelude(macros))],
    )


def first_error(unit: Any) -> str:
    for diagnostic in unit.diagnostics:
        if diagnostic.severity >= cindex.Diagnostic.Error:
            return f"{place(diagnostic.location)}: {diagnostic.spelling}"
    if any(include.include.name != _PRELUDE for include in unit.get_includes()):
        return "an #include names its file through a macro"
    return ""


def functions(unit: Any) -> list[Cursor]:
    """Every declaration and definition of a function in the user's text."""
    return [
        cursor
        for cursor in unit.cursor.get_children()
        if cursor.kind == CursorKind.FUNCTION_DECL and cursor.location.file.name == _MAIN
    ]


def is_kernel(function: Cursor) -> bool:
    # Kernels have a calling convention of their own, which libclang reports as "unexposed".
    return bool(_call("clang_getFunctionTypeCallingConv", ctypes.c_int, cindex.Type)(function.type) == 200)


def required_local_size(kernel: Cursor) -> tuple[int, ...]:
    printed = _call("clang_getCursorPrettyPrinted", cindex._CXString, Cursor, ctypes.c_void_p)(kernel, None)
    match = re.search(r"reqd_work_group_size\((\d+), (\d+), (\d+)\)", cindex._CXString.from_result(printed))
    return tuple(map(int, match.groups())) if match else ()


def place(location: Any) -> str:
    """The user's own file and line, as `#line` gives them."""
    name, line = cindex._CXString(), ctypes.c_uint()
    pointers = (ctypes.c_void_p,) * 3
    _call("clang_getPresumedLocation", None, cindex.SourceLocation, *pointers)(
        location, ctypes.byref(name), ctypes.byref(line), None
    )
    return f"{cindex._CXString.from_result(name)}:{line.value}"


def operator(cursor: Cursor) -> str:
    """An operator's symbol. A compound assignment gives the symbol without its `=`."""
    if cursor.kind == CursorKind.UNARY_OPERATOR:
        return _UNARY.split()[int(_call("clang_getCursorUnaryOperatorKind", ctypes.c_int, Cursor)(cursor))]
    return _BINARY.split()[int(_call("clang_getCursorBinaryOperatorKind", ctypes.c_int, Cursor)(cursor))]


def initializer(variable: Cursor) -> Cursor | None:
    found = _call("clang_Cursor_getVarDeclInitializer", Cursor, Cursor)(variable)
    return next((child for child in variable.get_children() if child == found), None)


def constant(cursor: Cursor) -> int | None:
    """The value of an integer constant expression, as 64 signed bits."""
    result = _call("clang_Cursor_Evaluate", ctypes.c_void_p, Cursor)(cursor)
    if not result:
        return None
    try:
        if _call("clang_EvalResult_getKind", ctypes.c_int, ctypes.c_void_p)(result) != 1:
            return None
        return int(_call("clang_EvalResult_getAsLongLong", ctypes.c_longlong, ctypes.c_void_p)(result))
    finally:
        _call("clang_EvalResult_dispose", None, ctypes.c_void_p)(result)


class Types:
    """Converts one translation unit's types, each once."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, bool], Type] = {}

    def of(self, clang_type: Any, in_struct: bool = False) -> Type:
        key = (clang_type.data[0], in_struct)
        if key not in self._known:
            self._known[key] = self._convert(clang_type.get_canonical(), in_struct)
        return self._known[key]

    def _convert(self, source: Any, in_struct: bool) -> Type:
        qualifiers = {"const", "volatile", "restrict", "__private", "__global", "__local", "__constant", "__generic"}
        name = " ".join(word for word in source.spelling.split() if word not in qualifiers)
        try:
            kind = "HALF" if source._kind_id == _HALF_KIND else source.kind.name
        except ValueError:
            kind = "UNNAMED"
        if kind in ("VOID", "INVALID", "FUNCTIONPROTO", "FUNCTIONNOPROTO"):
            return Type(name, "other")
        size, align = max(source.get_size(), 1), max(source.get_align(), 1)
        if kind in _DTYPES:
            return Type(name, "number", size, align, _DTYPES[kind])
        if kind == "BOOL":
            return Type(name, "bool", size, align, "u1")
        if kind == "ENUM":
            return self.of(source.get_declaration().enum_type)
        if kind == "POINTER":  # a field may point to its own struct; an expression that uses it has the full type
            return Type(name, "pointer", size, align, element=None if in_struct else self.of(source.get_pointee()))
        if kind == "EXTVECTOR":
            lane, count = self.of(source.element_type), source.element_count
            return Type(f"{lane.name.replace('unsigned ', 'u')}{count}", "vector", size, align, lane.dtype, count, lane)
        if kind in ("CONSTANTARRAY", "INCOMPLETEARRAY"):
            element = self.of(source.get_array_element_type(), in_struct)
            return Type(name, "array", size, align, count=max(source.get_array_size(), 0), element=element)
        if source._kind_id == TypeKind.RECORD.value and source.get_declaration().kind == CursorKind.STRUCT_DECL:
            fields = tuple(
                (f.spelling, f.get_field_offsetof() // 8, self.of(f.type, in_struct=True)) for f in source.get_fields()
            )
            return Type(name, "struct", size, align, fields=fields)
        return Type(name, "other", size, align)
