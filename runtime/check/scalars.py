"""Python values -> the bytes of a kernel's value parameter, typed by the kernel's source."""

import struct
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np

from runtime.access.summary import Type
from runtime.check.datatypes import check_record, numbers_in
from runtime.errors import InputError, located

FORMATS = {
    "i1": "b",
    "u1": "B",
    "i2": "h",
    "u2": "H",
    "i4": "i",
    "u4": "I",
    "i8": "q",
    "u8": "Q",
    "f2": "e",
    "f4": "f",
    "f8": "d",
}


def describe(value: object) -> str:
    if isinstance(value, np.ndarray):
        return f"an array of {value.dtype}"
    text = repr(value)
    return text if len(text) <= 60 else f"a {type(value).__name__}"


def packer(kind: Type) -> Callable[[Any], bytes]:
    """Like `pack` but quicker, with poorer errors."""
    return struct.Struct("<" + FORMATS[kind.dtype]).pack if kind.kind == "number" else partial(pack, kind)


def pack(kind: Type, value: object) -> bytes:
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if kind.kind in ("number", "bool"):
        return _number(kind, value)
    if isinstance(value, np.void) and value.dtype.names and kind.kind == "vector":
        value = value.item()[: kind.count] if value.nbytes == kind.size else value  # a pyopencl.cltypes vector
    if isinstance(value, complex | np.complexfloating):
        return _complex(kind, value)
    if isinstance(value, np.void) and value.dtype.names and kind.kind != "vector":
        check_record(kind, value.dtype)
    if isinstance(value, np.void | bytes):
        if len(raw := value if isinstance(value, bytes) else value.tobytes()) != kind.size:
            raise InputError(f"{kind.name} has {kind.size} bytes, but the value has {len(raw)}")
        return raw
    parts: list[tuple[str, int, Type]] = list(kind.fields)
    if kind.kind in ("vector", "array") and kind.element:
        parts = [(f"element {index}", index * kind.element.size, kind.element) for index in range(kind.count)]
    if kind.members:
        return _union(kind, value).ljust(kind.size, b"\0")
    names = [name for name, _, _ in parts]
    if isinstance(value, Mapping) and kind.fields:
        if set(value) != set(names):
            raise InputError(f"{kind.name} has the fields {', '.join(names)}, not {', '.join(map(str, value))}")
        value = [value[name] for name in names]
    if isinstance(value, str) or not isinstance(value, Sequence | np.ndarray) or len(value) != len(parts) or not parts:
        raise InputError(f"{kind.name} takes {f'{len(parts)} values' if parts else 'bytes'}, not {describe(value)}")
    packed = bytearray(kind.size)
    for (name, offset, part), item in zip(parts, value, strict=True):
        with located(name):
            packed[offset : offset + part.size] = pack(part, item)
    return bytes(packed)


def _union(kind: Type, value: object) -> bytes:
    """As in C, a value that names no member is the first one's. The fields of an anonymous struct count as names."""
    if not isinstance(value, Mapping):
        return pack(kind.members[0][1], value)
    choices = [([name] if name else [field for field, _, _ in part.fields], name, part) for name, part in kind.members]
    for names, name, part in choices:
        if set(names) == set(value):
            return pack(part, value[name] if name else value)
    raise InputError(f"{kind.name} takes one of {', '.join(' with '.join(names) for names, _, _ in choices)}")


def _complex(kind: Type, value: Any) -> bytes:
    code = f"f{kind.size // 2}"
    if list(numbers_in(kind)) != [(0, code), (kind.size // 2, code)]:
        raise InputError(f"{kind.name} is not a pair of floats, so it cannot take {describe(value)}")
    part = Type(kind.name, "number", kind.size // 2, dtype=code)
    return _number(part, float(value.real)) + _number(part, float(value.imag))


def _number(kind: Type, value: object) -> bytes:
    if isinstance(value, np.bool_):
        value = int(value)
    if not isinstance(value, (int, Integral) if kind.integer else (float, Real)):
        raise InputError(f"{kind.name} takes {'an integer' if kind.integer else 'a number'}, not {describe(value)}")
    try:
        return struct.pack("<" + FORMATS[kind.dtype], value)
    except (struct.error, OverflowError):
        raise InputError(f"{describe(value)} does not fit in {kind.name}") from None
