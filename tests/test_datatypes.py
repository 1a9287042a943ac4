"""Arrays and values whose layout can, or cannot, be what the kernel's type means."""

import numpy as np
import pytest
from pyopencl import cltypes

from runtime import InputError

TYPES = """
typedef struct { float re, im; } Complex;
typedef struct { float x, y, z; } Point;
typedef struct { int id; float weight[2]; } Item;
typedef struct { float3 at; uchar4 colour; } Vertex;
typedef float Duo[2];
typedef union { int i; float f; } Either;
"""
ITEM = [("id", "i4"), ("weight", "f4", 2)]
VERTEX = {"names": ["at", "colour"], "formats": [("f4", 3), "u4"], "offsets": [0, 16], "itemsize": 32}


def first_byte(rt, kind, value, pointer="__global const"):
    declared, address = (
        (f"{pointer} {kind} *p", "(__global const uchar *)p") if pointer else (f"{kind} p", "(uchar *)&p")
    )
    kernel = rt.kernel(f"{TYPES} __kernel void k({declared}, __global uchar *o) {{ *o = *{address}; }}", "k")
    kernel(1, None, value, out := np.zeros(1, np.uint8)).result()
    return out[0]


def numbered(shape, dtype):
    array = np.zeros(shape, dtype)
    array.reshape(-1).view(np.uint8)[0] = 9
    return array


@pytest.mark.parametrize(
    ("kind", "shape", "dtype", "words"),
    [
        ("float3", (64, 3), "f4", "last axis of 4.*vload3"),
        ("float3", 63, "f4", "last axis of 4"),
        ("float3", (4, 9), "f4", "last axis of 4"),
        ("Item", 64, np.dtype([("id", "?"), ("weight", "f4", 2)], align=True), "id of Item is made of int32"),
        ("Duo", 64, cltypes.int2, "made of float32"),
        ("uchar3", (8, 8, 3), "u1", "last axis of 4"),
        ("float4", 64, cltypes.int4, "made of float32, but the records have int32"),
        ("int2", 64, cltypes.short4, "made of int32"),
        ("float2", 64, "c16", "convert it to complex64"),
        ("Complex", 64, "c16", "convert it to complex64"),
        ("Complex", (64, 2), "i8", "convert it to float32"),
        ("Point", (64, 4), "f4", "last axis of 3"),
        ("Item", 64, "f8", "structured dtype"),
        ("Item", 64, [("id", "f4"), ("weight", "f4", 2)], "id of Item is made of int32"),
        ("Item", 64, [("a", "i4"), ("b", "f8")], "weight of Item is made of float32"),
        ("Either", 64, "f8", "holds float64"),
    ],
)
def test_a_layout_that_cannot_be_meant_is_refused_with_the_fix(rt, kind, shape, dtype, words):
    for array in (numbered(shape, dtype), rt.zeros(shape, dtype)):
        with pytest.raises(InputError, match=words):
            first_byte(rt, kind, array)


@pytest.mark.parametrize(
    ("kind", "layouts"),
    [
        ("float3", [((64, 4), "f4"), (64, "f4"), (64, cltypes.float3), ((8, 64), "f4"), ((8, 5), "f4")]),
        ("float4", [((64, 3), "f4"), (64, "c8"), (64, [(name, "f4") for name in "rgba"])]),
        ("Complex", [(64, "c8"), ((64, 2), "f4"), (64, "u1"), (64, "u4"), (64, cltypes.float2), (64, "V8")]),
        ("Point", [((64, 3), "f4"), ((8, 30), "f4"), ((64, 12), "u1")]),
        ("Item", [(64, ITEM), ((64, 3), "i4"), (64, [("a", "u4"), ("b", "c8")])]),
        ("Vertex", [(64, VERTEX)]),
        ("Either", [(64, "i4"), (64, "f4")]),
        ("uchar", [(64, "f8"), (64, ITEM)]),
        ("void", [((5, 3), "f8")]),
    ],
)
def test_layouts_that_can_be_meant(rt, kind, layouts):
    assert {first_byte(rt, kind, numbered(*each)) for each in layouts} == {9}


def test_a_shape_is_checked_even_when_a_launch_is_repeated(rt):
    array = numbered((48, 4), "f4")
    for _ in range(100):
        first_byte(rt, "float3", array)
    with pytest.raises(InputError, match="last axis of 4"):
        first_byte(rt, "float3", np.zeros((64, 3), "f4"))


def test_values(rt):
    nine = np.uint32(0x3F800009).view("f4")
    for kind, value in (("Complex", complex(nine)), ("float2", np.complex64(nine)), ("Item", numbered(1, ITEM)[0])):
        assert first_byte(rt, kind, value, pointer="") == 9
    for kind, value, words in (
        ("int2", 1j, "not a pair of floats"),
        ("float", 1j, "takes a number"),
        ("Item", np.zeros(1, "f4,f4,f4")[0], "id of Item is made of int32"),
        ("Complex", np.ones(1, ">f4,>f4")[0], "byte order"),
        ("Either", {"i": 1, "f": 2}, "takes one of i, f"),
    ):
        with pytest.raises(InputError, match=words):
            first_byte(rt, kind, value, pointer="")
