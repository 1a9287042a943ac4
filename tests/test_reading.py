"""The analysis reads what the driver compiles, and nothing stored outlives a change to that."""

import hashlib
import os
import signal
import subprocess
import sys
import threading

import msgspec
import numpy as np
import pytest

from runtime import InputError, LocalMemory, Sampler, cache
from runtime.access import libclang
from runtime.access.source import load_source
from tests.conftest import ROOT

N = 256
SET = "__kernel void k(__global int *out) { out[get_global_id(0)] = V; }"
UNPARSED_BODY = "int unused(void) { return CLK_UNORM_INT8; }\n"  # only the drivers know that name
HAS_TEST = "#if __has_builtin(__builtin_popcount)\n#endif\n"


def filled(rt, source, n=N, **how):
    out = np.full(2 * n, -1, np.int32)
    rt.kernel(source, "k", **how)(n, None, out, device="gpu").result()
    return out


@pytest.mark.parametrize("options", ["", "-cl-single-precision-constant", "-cl-std=CL1.1"])
@pytest.mark.parametrize(
    ("declaration", "shift"),
    [
        ("__constant int SHIFT = (int)(0.29 * 100);", "SHIFT"),  # 29 in float, 28 in double
        ("enum { FIRST = (int)(0.29 * 100), SHIFT };", "SHIFT"),
        ("__constant int T[2] = {(int)(0.29 * 100), (int)(0.29 * 100)};", "T[out[500] & 1]"),
        ("", "sizeof(1.0)"),
    ],
)
def test_constants_are_those_of_the_driver(rt, options, declaration, shift):
    out = filled(
        rt,
        f"{declaration} __kernel void k(__global int *out) {{ out[get_global_id(0) + {shift}] = {shift}; }}",
        options=options,
    )
    assert np.flatnonzero(out >= 0).tolist() == list(range(out.max(), out.max() + N))


WIDTH = """#ifndef W
#define W 1
#endif
__kernel void k(__global int *out) { for (int j = 0; j < W; j++) out[get_global_id(0) * W + j] = 1; }"""


def test_options_from_the_environment_count_from_when_the_kernel_is_read(rt, monkeypatch, write):
    monkeypatch.setenv("PYOPENCL_BUILD_OPTIONS", f"-DW=2 -I {write('forced/v.h', '#define V 9').parent}")
    wide, out = rt.kernel(WIDTH, "k", defines={"W": 3}), np.zeros(2 * N, np.int32)
    assert filled(rt, '#include "v.h"\n' + SET)[0] == 9
    monkeypatch.delenv("PYOPENCL_BUILD_OPTIONS")
    narrow = rt.kernel(WIDTH + "// another", "k")
    monkeypatch.setenv("PYOPENCL_BUILD_OPTIONS", "-DW=2")
    for kernel, ones in ((narrow, N), (wide, 2 * N)):
        kernel(N, None, out, device="gpu").result()
        assert out.sum() == ones


def test_options_that_pocl_adds_by_itself(rt, tmp_path):
    if "Portable" not in rt.hardware[-1].driver:
        pytest.skip("needs PoCL")
    code = f"""import numpy as np, runtime
with runtime.Runtime(standin_gpu=True) as rt:
    rt.kernel({WIDTH!r}, "k")({N}, None, out := np.zeros({2 * N}, "i4"), device=rt.devices[-2].id)
print(out.sum())"""
    for flags, ones in (("", N), ("-D W=2", 2 * N)):
        environment = os.environ | {"POCL_EXTRA_BUILD_FLAGS": flags, "POCL_CACHE_DIR": str(tmp_path / str(ones))}
        assert int(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=environment)) == ones


@pytest.mark.parametrize(
    "options",
    [["-I", '"{}"'], ['-I"{}"'], ['-I "{}"'], ["-I", "{}"], ['-I"{}" -DX=1'], [' -I"{}" ', ""], '-I "{}"'],
)
def test_a_folder_with_a_space(rt, write, options):
    folder = write("my headers/v.h", "#define V 7").parent
    given = options.format(folder) if isinstance(options, str) else [each.format(folder) for each in options]
    assert filled(rt, '#include "v.h"\n' + SET, options=given)[0] == 7


def test_a_define_can_be_taken_back(rt):
    assert (filled(rt, WIDTH, options="-DW=2 -U W") == 1).sum() == N


QUOTING = "#define QUOTE(x) #x\n#define TEXT(x) QUOTE(x)\n"


@pytest.mark.parametrize(
    ("top", "options"),
    [
        ('#ifdef FINE\n#define H "other.h"\n#else\n#define H "v.h"\n#endif\n#include H', ""),
        ('#define H "other.h"\n#undef H\n#define H <v.h>\n#include H', ""),
        ('#ifdef __ENDIAN_LITTLE__\n#define H "v.h"\n#else\n#define H "other.h"\n#endif\n#define G H\n#include G', ""),
        (QUOTING + "#ifndef MODEL\n#define MODEL other\n#endif\n#include TEXT(MODEL.h)", "-DMODEL=v"),
        ('#define H1 "other.h"\n#define H2 "v.h"\n#define PICK(n) H##n\n#include PICK(2)', ""),
        (
            '#define H "v.h"\n#pragma push_macro("H")\n#undef H\n#define H "no.h"\n#pragma pop_macro("H")\n#include H',
            "",
        ),
        ('#if __has_include("v.h")\n#include "v.h"\n#else\n#define V 0\n#endif', ""),
    ],
)
def test_a_header_that_a_macro_names_is_read_anew(rt, write, top, options):
    path = write("k.cl", f"{top}\n{SET.replace('= V', '= V + 1000 * __LINE__')}")
    write("other.h", "#define V 0")
    for value in (1, 2):
        write("v.h", f"#define V {value}")
        assert filled(rt, path, options=options)[0] == value + 1000 * (top.count("\n") + 2)
        assert rt.kernel(path, "k", options=options).summary.understood


def test_a_header_in_the_working_folder_is_read_anew(rt, write, monkeypatch):
    path = write("kernels/k.cl", '#include "v.h"\n' + SET)
    for value in (3, 4):
        monkeypatch.chdir(write("work/v.h", f"#define V {value}").parent)
        assert filled(rt, path)[0] == value


@pytest.mark.parametrize(
    "top",
    [
        '%:include "{}"',
        '#define H "v.h"\n#if __has_include(H)\n#include H\n#endif',
        QUOTING + "#define CAT(a, b) a##b\n#define JOIN(a, b) CAT(a, b)\n#include TEXT(JOIN(v, __ENDIAN_LITTLE__).h)",
    ],
)
def test_a_header_that_only_the_driver_follows_is_read_anew(rt, write, top):
    for value in (5, 6):
        header, _ = (write(f"inc/{name}.h", f"typedef int T;\n#define V {value}") for name in ("v", "v1"))
        source = f"{top.replace('{}', str(header))}\n{SET.replace('int', 'T')}"
        assert filled(rt, source, options=["-I", header.parent])[0] == value


def test_a_header_that_wraps_another_of_its_name(rt, write):
    first = write("a/v.h", "#pragma once\n#include_next <v.h>\n#define V (W + 1)")
    second = write("b/v.h", "#define W 4")
    assert filled(rt, "#include <v.h>\n" + SET, options=["-I", first.parent, "-I", second.parent])[0] == 5


@pytest.mark.parametrize(
    ("top", "value"),
    [
        ('#define V 1\nvoid f(void) {\n#pragma push_macro("V")\n#undef V\n#define V 9\n#pragma pop_macro("V")\n}', 1),
        ("void f(void) {\n#pragma pack(1)\n}\ntypedef struct { char a; int b; } S;\n#define V sizeof(S)", 5),
        ('void f(void) { _Pragma("pack(1)") }\ntypedef struct { char a; int b; } S;\n#define V sizeof(S)', 5),
        ("void f(__global int *p) {\n#pragma unroll\nfor (int j = 0; j < 2; j++) p[j] = 0; }\n#define V 2", 2),
    ],
)
def test_what_another_function_leaves_behind_holds_in_a_split(rt, top, value):
    kernel, out = (
        rt.kernel(f"{top}\n{SET.replace('= V', '= V + 0 * get_group_id(0)')}", "k", options="-Werror"),
        np.zeros(N, np.int32),
    )
    task = kernel(N, 16, out, partition=5)
    task.result()
    assert len(task.history) == 2 and set(out) == {value}


def test_a_test_of_a_macro_whose_name_is_pasted(rt):
    top = "#define HAS(x) cl_khr_##x\n#if !HAS(subgroup_rotate) || !HAS(extended_bit_ops)\n#define W 2\n#endif\n"
    out = filled(rt, top + WIDTH.replace("= 1;", "= W;"))
    assert (out > 0).sum() == N * out[0]


@pytest.mark.parametrize(
    "end", ["\n#define real double\n#define out 1", "\nstruct Never; __kernel void other(__global struct Never *p) {}"]
)
def test_what_follows_a_kernel_does_not_change_its_types(rt, end):
    source = HAS_TEST + "typedef float real; typedef void Any; __kernel void k(__global float *y, real v%s) { *y = v; }"
    for more, args in (("", []), (", __global Any *p", [None])):
        rt.kernel(source % more + end, "k")(1, None, y := np.zeros(1, np.float32), 1.5, *args).result()
        assert y[0] == 1.5


def test_a_missing_header_is_named(rt):
    with pytest.raises(InputError, match=r"(?s)nowhere\.h.*not found"):
        rt.kernel('#define A "nowhere.h"\n#define B A\n#include B\n' + SET, "k")


def test_pyopencls_own_headers(rt):
    source = """#include <pyopencl-complex.h>
    __kernel void k(__global cfloat_t *z, cfloat_t w) { z[get_global_id(0)] = cfloat_mul(z[get_global_id(0)], w); }"""
    z = np.arange(N).astype(np.complex64)
    for w in (2j, np.complex64(2j), np.complex64(2j).tobytes(), [0, 2], {"real": 0, "imag": 2}):
        task = rt.kernel(source, "k")(N, None, z, w, partition=5)
    task.result()
    assert len(task.history) == 2 and np.array_equal(z, np.arange(N) * 32j)
    with pytest.raises(InputError, match="complex128; convert it to complex64"):
        rt.kernel(source, "k")(N, None, z.astype(complex), 1j)


@pytest.mark.parametrize("name", ["val_t", "image_t", "my_sampler_t"])
def test_a_type_is_not_what_its_name_suggests(rt, name):
    source = f"typedef union {{ int i; float f; }} {name}; __kernel void k(__global int *y, {name} v) {{ *y = v.i; }}"
    for value, wanted in ((np.int32(3).tobytes(), 3), ({"i": 4}, 4), ({"f": 1.0}, 0x3F800000)):
        rt.kernel(source, "k")(1, None, y := np.zeros(1, np.int32), value).result()
        assert y[0] == wanted


TYPED = """
typedef struct { int a; float b; } Pair;
__attribute__((reqd_work_group_size(2, 1, 1)))
__kernel void k(__global real *out, __constant const real *in, real by, duo v, Pair p,
                __local int *t, __global void *n) {
    if (get_global_id(0) == 0) out[0] = in[0] * by + v.y + p.b;
}"""


@pytest.mark.parametrize(
    ("top", "pair"),
    [
        ("typedef double real;" + UNPARSED_BODY, {"a": 0, "b": 0.5}),
        ("typedef double real;\n" + HAS_TEST, {"a": 0, "b": 0.5}),
        ('%:include "{}"\n', np.float32([0, 0.5]).tobytes()),
    ],
)
def test_types_that_the_parser_is_not_sure_of(rt, write, top, pair):
    top = top.replace("{}", str(write("real.h", "typedef double real;")))
    kernel, out = rt.kernel(f"{top}\ntypedef short2 duo;{TYPED}", "k"), np.zeros(1)
    kernel(2, None, out, np.array([3.0]), 2, (0, 10), pair, LocalMemory(4), None).result()
    assert out[0] == 16.5 and not kernel.summary.understood and kernel.summary.required_local == (2, 1, 1)
    with pytest.raises(InputError, match="points to double, but the array holds int32"):
        kernel(2, None, np.zeros(2, np.int32), np.array([3.0]), 2, (0, 10), pair, LocalMemory(4), None)


@pytest.mark.parametrize("obstacle", ["void skip(void) { goto end; end: ; }", HAS_TEST + "void skip(void) {}"])
def test_pixels_of_a_kernel_that_is_not_understood(rt, obstacle):
    source = f"""{obstacle}
    __kernel void k(__read_only image2d_t in, sampler_t s, __global float *out) {{
        skip(); *out = read_imagef(in, s, (int2)(0)).x;
    }}"""
    image, out = np.full((2, 2, 4), 51, np.uint8), np.zeros(1, np.float32)
    rt.kernel(source, "k")(1, None, image, Sampler(), out).result()
    assert out[0] == pytest.approx(0.2)
    mixed = source + "__kernel void other(__write_only image2d_t o) { write_imageui(o, (int2)(0), (uint4)(1)); }"
    with pytest.raises(InputError, match="as integers or as floats"):
        rt.kernel(mixed, "k")(1, None, image, Sampler(), out)


ROWS = "__kernel void k(__global int *out) {" + "".join(f"out[{2 * row} + get_global_id(0)] = 1;" for row in range(N))


def test_ctrl_c_while_reading_is_raised_and_spoils_nothing(rt, monkeypatch):
    source, real, calls = ROWS + "}", libclang._collect, []

    def pressing(*args):
        calls.append(None)
        if len(calls) == 100:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return real(*args)

    monkeypatch.setattr(libclang, "_visitor", libclang._VISITOR(pressing))
    with pytest.raises(KeyboardInterrupt):
        rt.kernel(source, "k")
    rt.kernel(source, "k")(2, None, out := np.zeros(2 * N, np.int32), device="gpu").result()
    assert set(out) == {1}


def test_a_low_recursion_limit_spoils_nothing(rt):
    usual, deep = sys.getrecursionlimit(), "(" * 60 + "out[1] = 1, 1" + ")" * 60
    for limit in range(150, 162):
        source = f"__kernel void k(__global int *out) {{ out[0] = {deep}; }} // {limit}"
        try:
            sys.setrecursionlimit(limit)
            summary = rt.kernel(source, "k").summary
        finally:
            sys.setrecursionlimit(usual)
        assert not summary.understood or len(summary.accesses) == 2


def test_a_source_is_parsed_once_for_all_its_kernels(rt, monkeypatch):
    sizes, real = [], libclang.Parser.parse
    monkeypatch.setattr(libclang.Parser, "parse", lambda self, text: sizes.append(len(text)) or real(self, text))
    body = "(__global int *out) {\n#define K %d\n out[get_global_id(0)] = twice(get_group_id(0)) + K;\n#undef K\n}"
    source = "int twice(int v) { return 2 * v; }\n" + "".join(f"__kernel void k{n}{body % n}\n" for n in range(100))
    kernels = [rt.kernel(source, f"k{n}") for n in range(100)]
    assert len(sizes) == 1
    task = kernels[70](N, 16, out := np.zeros(N, np.int32), partition=5)
    task.result()
    assert len(task.history) == 2 and np.array_equal(out, np.arange(N) // 16 * 2 + 70)
    assert kernels[70].edits.chunk_source.count("__kernel") == 1


def test_a_kernel_that_another_calls_is_split_too(rt):
    source = """__kernel void k(__global int *out) { out[get_global_id(0)] = get_group_id(0); }
    __attribute__((reqd_work_group_size(1, 1, 1))) __kernel void outer(__global int *out) { k(out); }"""
    task = rt.kernel(source, "k")(N, 16, out := np.zeros(N, np.int32), partition=5)
    task.result()
    assert len(task.history) == 2 and np.array_equal(out, np.arange(N) // 16)


@pytest.mark.parametrize("place", ["__constant int T[] = {%s}; KERNEL {", "KERNEL { const int T[] = {%s};"])
def test_a_long_table(rt, place):
    table = np.arange(2000) * 7 % N
    start = (place % ",".join(map(str, table))).replace("KERNEL", "__kernel void k(__global int *out)")
    out = filled(rt, start + "out[T[get_global_id(0)]] = get_global_id(0); }")
    assert np.array_equal(out[table[:N]], np.arange(N))


def test_nothing_that_the_first_release_cached_is_used(tmp_path, monkeypatch):
    monkeypatch.setenv("TANDEM_CACHE_DIR", str(tmp_path))
    for section in ("summaries", "programs", "macros"):
        (tmp_path / section).mkdir()
        name = hashlib.sha256(msgspec.json.encode(["key"])).hexdigest()
        (tmp_path / section / name).write_bytes(hashlib.sha256(b"1").digest() + b"1")
        assert cache.load(section, ["key"], int) is None


def test_stored_timings_and_tuning_results_keep_their_keys(write):
    """They are found by this text, as the first release made it."""
    write("v.h", "#define V 1\n")
    source = load_source(write("k.cl", '#define H "v.h"\n#include H\nint x;\n'), {"A": 2}, "-DB -cl-mad-enable")
    assert source.options == ("-cl-mad-enable",) and source.text == (
        '#line 1 "<defines>"\n#define A 2\n#define B 1\n\n#line 1 "k.cl"\n#define H "v.h"\n'
        '#line 1 "v.h"\n#define V 1\n\n\n#line 3 "k.cl"\nint x;\n\n'
    )
