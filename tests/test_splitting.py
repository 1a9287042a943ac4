"""Particular kernels: that they split as they should, and give the whole run's result."""

import numpy as np
import pytest

from runtime import InputError, LocalMemory, Runtime, Sampler
from tests import plain

N = 512
SIGNATURE = "__kernel void k(__global const int *in, __global int *out, int n)"
ID = "int i = get_global_id(0);"


def numbers(*shape, high=N):
    return np.random.default_rng(sum(shape)).integers(0, high, shape, np.int32)


def run(rt, source, args, size=(N,), local=(16,), offset=None, partition=5):
    """Checks against a plain whole run, and returns the chunks."""
    expected = plain.run(source, "k", size, local, args, offset)
    task = rt.kernel(source, "k")(size, local, *args, global_offset=offset, partition=partition)
    task.result()
    for got, wanted in zip(args, expected, strict=True):
        if isinstance(got, np.ndarray):
            np.testing.assert_array_equal(got, wanted)
    return task.history


def gpu_bytes(history):
    assert {record.device[:3] for record in history} == {"cpu", "gpu"}
    on_gpu = [record for record in history if record.device.startswith("gpu")]
    return sum(record.bytes_in for record in on_gpu), sum(record.bytes_out for record in on_gpu)


HALF = N // 2


@pytest.mark.parametrize(
    ("prefix", "body", "elements_in", "elements_out"),
    [
        ("", "out[i] = in[i];", HALF, HALF),
        ("", "out[i] += in[i];", 2 * HALF, HALF),
        ("", "out[n - 1 - i] = in[i];", HALF, HALF),
        ("", "if (i == 0 || i >= n - 1) return; out[i] = in[i - 1] + in[i + 1];", HALF + 1, HALF - 1),
        ("", "if (in[i] & 1) out[i] = 1; else out[i] = 2;", HALF, HALF),
        ("", "if (in[i] & 1) out[i] = 1;", 2 * HALF, HALF),
        ("", "out[i] = in[clamp(i + 3, 0, n - 1)] + in[max(i - 2, 0)];", HALF + 3, HALF),
        ("", "out[i] = in[i > 0 ? i - 1 : 0];", HALF - 1, HALF),
        ("", "out[i] = in[in[i]];", N, HALF),
        ("", "uint j = i - 1; if (j < n) out[j] = 7;", 0, HALF - 1),
        ("", "out[(uchar)(i + 256) + i / 256 * 256] = 1;", 0, HALF),
        ("", "int row = i / 10, col = i % 10; out[row * 10 + col] = 1;", 0, HALF),
        ("", "out[i] = 0; for (int j = 0; j < 3; j++) out[i] += in[j];", 3, HALF),
        ("", "if (i < n / 4) vstore4(vload4(i, in), i, out);", N, N),
        ("", "if (i % 2 == 0) ((__global int2 *)out)[i / 2] = ((__global const int2 *)in)[i / 2];", None, None),
        ("", "__global int *p = out + i * 2; for (int j = 0; j < 2; j++) *p++ = j;", 0, N),
        ("", "int j = i; for (int k = 0; k < n; k += 256) j++; out[j] = 1;", 0, HALF),
        ("", "for (int j = i; j < 2 * n; j += get_global_size(0)) out[j] = j;", 0, N),
        ("", "if (get_local_id(0) == 0) out[get_group_id(0)] = get_num_groups(0);", 0, HALF // 16),
        ("#define AT(p, j) (p)[(j) + 1]\ntypedef __global int *ints;", "ints o = out; AT(o, i) = 3;", 0, HALF),
        ("void put(__global int *p, int j) { p[j] = j; }", "put(out + 4, i);", 0, HALF),
        ("typedef struct { int a, b; } P;", "__global P *p = (__global P *)out; p[i].a = 1; (p + i)->b = 2;", 0, N),
        ("void put(__global int a[], int j) { (a + 1)[j] = j; }", "put(out, i);", 0, HALF),
        ("void put(__global int a[][2], int j) { a[j][0] = a[j][1] = j; }", "put((__global void *)out, i);", 0, N),
        ("typedef struct { int a; } P; void put(__global P p[]) { p->a = 1; }", "put((__global P *)out + i);", 0, HALF),
        ("struct L { __global struct L *next; };", "((__global int2 *)((__global struct L *)out + i))[0] = i;", 0, N),
        ("enum { S = (int)(M_PI_F - 1) };", "for (int j = 0; j != S; j++) out[i * S + j] = j;", 0, N),
        ("", "int j = 2; while (j--) out[2 * i + j] = j;", 0, N),
        ("", "int2 at = (int2)(i, 5); out[at.x + at.y] = 1;", 0, HALF),
        (
            "",
            "__local int t[16]; event_t e = async_work_group_copy(t, in + get_group_id(0) * 16, 16, 0);"
            "wait_group_events(1, &e); out[i] = t[15 - get_local_id(0)];",
            HALF,
            HALF,
        ),
    ],
)
def test_a_chunk_moves_only_what_it_touches(rt, prefix, body, elements_in, elements_out):
    moved = gpu_bytes(run(rt, f"{prefix}\n{SIGNATURE} {{ {ID} {body} }}", [numbers(N), numbers(2 * N), N]))
    assert elements_in is None or moved == (4 * elements_in, 4 * elements_out)


@pytest.mark.parametrize(
    ("prefix", "body"),
    [
        ("", "out[(i * 37) % n] = in[i];"),
        ("", "if (in[i] & 1) ((__global uchar *)out)[(i * 37) % n] = 200;"),
        ("", "__global int *both[2] = {out, out + n}; both[in[i] & 1][i] = i;"),
        ("", "*(__global int *)((ulong)out + 4 * i) = i;"),
        ("", "((__global int *)in)[i] = 5;"),
        ("", "__global int *p = in[i] & 1 ? out : (__global int *)in; p[i] = 9;"),
        (
            "",
            "__global int *a = out, *b = (__global int *)in, *t; for (int j = 0; j < 3; j++) { a[i] = b[i] + 1; t = a; a = b; b = t; }",
        ),
        ("void bump(int *j) { *j += 512; }", "bump(&i); out[i] = 1;"),
        (
            "",
            "volatile __local int at; at = 0; barrier(1); if (get_local_id(0) == 3) at = n; barrier(1); out[at + i] = 1;",
        ),
        ("", "union { int a; uint b; } u; u.a = 0; u.b = n; out[u.a + i] = 1;"),
        ("typedef struct { union { int a; float f; }; } S;", "S s, t; s.a = 0; t.a = i; s = t; out[s.a] = in[i];"),
        ("typedef struct { union { __global int *p; long l; }; } S;", "S s; s.p = out; S t = s; t.p[i] = 1;"),
        ("", "int c = 0;" + "if (in[(i + c) % n] > 256) c++;" * 30 + "if (c == 13 || c == 14) out[i] = 1;"),
        ("", "__global const int *p = n > 0 ? in : out;" + "if (in[i] > *p) p++;" * 30 + "out[i] = *p;"),
        ("", "((__global int2 *)out)[i].yx.x = i;"),
        ("", "int c = in[i] & 1; switch (c) { case 0:; __global int *p = out + i; default: if (c == 0) *p = 7; }"),
        ("", "int j = 0; int2 v = (int2)(-1, 0) ? (j++, (int2)1) : (j++, (int2)2); out[i + j * 256] = v.x;"),
        (
            "/* a\n b */ # /* c */ ifdef __ENDIAN_LITTLE__ \\\n\n#define AT n\n#else\n#define AT 0\n#endif",
            "out[AT + i] = 1;",
        ),
        ("", "bool b = n > 0; int2 m = (int2)b; out[i + 1 + m.x] = 1;"),
        ("", "out[as_uchar4(n).y * 256 + i] = 1;"),
        ("", "int j = 0; for (;;) { if (++j > in[i] % 2) break; } out[(j - 1) * n + i] = j;"),
        ("#define FLIP(v) v.yx", "int2 at = (int2)(0, n); int2 other = FLIP(at); out[other.x + i] = 1;"),
        ("", "if (i < n / 2) ((__global int3 *)out)[i].xz = i;"),
        ("", "if (i < n / 2) ((__global int4 *)out + i)->z = i;"),
        ("", "out[i] = (int)sqrt((float)(i * i) + 0.5f); out[(int)(i + 512.0f)] = 2;"),
        (
            "#if defined(cl_khr_fp64) && __OPENCL_VERSION__ >= 120\n#define AT n\n#else\n#define AT 0\n#endif",
            "out[AT + i] = 1;",
        ),
    ],
)
def test_what_cannot_be_bounded_still_splits_rightly(rt, prefix, body):
    history = run(rt, f"{prefix}\n{SIGNATURE} {{ {ID} {body} }}", [numbers(N), numbers(2 * N), N])
    assert len({record.device for record in history}) == 2


@pytest.mark.parametrize(
    "update",
    [
        "atomic_inc(&out[in[i] % 9]);",
        "atomic_add(out, in[i]); atomic_sub(out + 1, 3); atomic_dec(out + 2);",
        "atomic_min(&out[i % 5], in[i] - 99);",
        "atomic_max((__global uint *)out + i % 5, (uint)(in[i] - 9));",
        "atomic_and(&out[i % 50], ~(1 << in[i] % 30));",
        "atomic_or(&out[i % 50], 1 << in[i] % 30);",
        "(void)atomic_xor(&out[i % 5], in[i]);",
    ],
)
def test_commutative_atomics_split(rt, update):
    assert len(run(rt, f"{SIGNATURE} {{ {ID} {update} }}", [numbers(N), numbers(64), N])) == 2


@pytest.mark.parametrize(
    ("prefix", "body", "reason"),
    [
        ("", "out[1 + atomic_inc(out) % 2] = 1;", "result is used"),
        ("int take(__global int *p) { return atomic_add(p, 1); }", "if (take(out) < 0) out[1] = 1;", "result is used"),
        ("#define SWAP atomic_xchg", "SWAP(out, 4);", "cannot be combined"),
        ("", "atomic_add(out, 1); atomic_max(out + 1, i);", "another way"),
        ("", "atomic_add(out, 1); out[1 + i] = i;", "another way"),
        ("", "out[i] = 1; mem_fence(CLK_GLOBAL_MEM_FENCE);", "communicate"),
        ("", "volatile __global int *v = out; v[i] = v[i] + 1;", "communicate"),
        ("", "out[1 + as_uint(atomic_inc(out))] = 1;", "result is used"),
        ("", "switch (in[i] & 1) { case 0: { out[i] = 1; break; case 1: out[n + i] = 2; } }", "case label"),
        ("#define get_group_id(d) ((int)get_group_id(d))", "out[i] = get_group_id(0);", "cannot be edited"),
        ("#if __has_builtin(__builtin_popcount)\n#endif", "out[i] = 1;", "compiler's features"),
        ("typedef struct { int a[4]; } S;", "out[i + __builtin_offsetof(S, a[2])] = 1;", "not understood"),
        ("", "out[i] = " + " + ".join(["in[i]"] * 600) + ";", "nested too deeply"),
        ("", "if (i > 9) goto end; out[i] = 1; end: ;", "not understood"),
    ],
)
def test_what_cannot_be_split_runs_whole(rt, prefix, body, reason):
    source = f"{prefix}\n{SIGNATURE} {{ {ID} {body} }}"
    assert len(run(rt, source, [numbers(N), np.zeros(2 * N, np.int32), N])) == 1
    request = rt.kernel(source, "k").checker.check(N, 16, [numbers(N), numbers(2 * N), N], None, None, None)
    assert reason in request.shape.layout.whole_reason


@pytest.mark.parametrize("body", ["out[i] = out[i + 1];", "out[i] = 1; out[i + 1] = 2;"])
def test_a_kernel_whose_groups_surely_race_runs_whole(rt, body):
    task = rt.kernel(f"{SIGNATURE} {{ {ID} {body} }}", "k")((N,), None, numbers(N), numbers(N + 1), N, partition=5)
    task.result()
    assert len(task.history) == 1


def test_atomics_in_comments_and_on_local_memory_do_not_count(rt):
    body = "__local int c; c = 0; barrier(1); int t = atomic_inc(&c); barrier(1); out[i] = c + (t < 0); /* atomic_xchg(out, 1); */"
    assert len(run(rt, f"{SIGNATURE} {{ {ID} {body} }}", [numbers(N), numbers(N), N])) == 2


@pytest.mark.parametrize(
    ("size", "local", "offset"), [((35,), (5,), (7,)), ((6, 20), (3, 2), (0, 4)), ((4, 6, 18), (2, 3, 2), (1, 2, 3))]
)
def test_chunks_see_the_whole_launch_in_helpers_too(rt, size, local, offset):
    source = """
    uint inner(uint d);
    uint unused(void) { return get_group_id(0); }
    static inline uint outer(void) { return inner(0) * 3 + inner(1) * 5 + inner(2) * 7; }
    uint inner(uint d) { return get_group_id(d) + 9 * get_num_groups(d) + 99 * get_global_size(d) + 999 * get_global_offset(d); }
    #define POSITION(d) (get_global_id(d) - get_global_offset(d))
    __kernel void k(__global uint *const restrict out) {  // é
        out[(POSITION(2) * get_global_size(1) + POSITION(1)) * get_global_size(0) + POSITION(0)] = outer();
    }"""
    assert len(run(rt, source, [np.zeros(size, np.uint32)], size, local, offset)) == 2


def test_the_global_linear_id_is_restored(rt):
    source = "__kernel void k(__global int *out) { out[get_global_linear_id()] = get_global_linear_id(); }"
    out = np.zeros(12 * 20, np.int32)
    kernel = rt.kernel(source, "k", options="-cl-std=CL3.0")
    kernel((12, 20), None, out, global_offset=(2, 3), partition=5).result()
    np.testing.assert_array_equal(out, np.arange(out.size))


def test_a_kernel_that_a_macro_declares(rt):
    macro = "#define DEFINE(name, index) __kernel void name(__global int *out) { out[get_global_id(0)] = index; }\n"
    assert len(run(rt, macro + "DEFINE(k, get_global_id(0))", [numbers(N)])) == 2
    assert len(run(rt, macro + "DEFINE(k, get_group_id(0))", [numbers(N)])) == 1


def test_parameters_written_as_arrays_and_a_leading_pragma(rt):
    body = "#pragma OPENCL FP_CONTRACT OFF\n out[get_global_id(0)] = in[get_group_id(0)];"
    source = f"__kernel void k(__global const int in[], __global int out[]) {{\n{body} }}"
    assert gpu_bytes(run(rt, source, [numbers(N), numbers(N, 1)])) == (4 * HALF // 16, 4 * HALF)


def test_pointers_compare_as_they_would_on_the_host(rt):
    source = "__kernel void k(__global int *none, __global int *a, __global int *b, __global int *out) {"
    source += f"{ID} out[i] = (none ? none[i] : 10) + (a == b) + a[i] - b[i]; }}"
    same, out = numbers(N), np.zeros(N, np.int32)
    rt.kernel(source, "k")(N, None, None, same, same, out, partition=5).result()
    assert set(out) == {11}


def test_atomics_on_bytes_of_an_odd_length(rt):
    source = (
        f"__kernel void k(__global int *in, __global uchar *h) {{ {ID} atomic_inc((__global int *)h + in[i] / 2); }}"
    )
    assert len(run(rt, source, [numbers(N), np.zeros(1027, np.uint8)])) == 2


def test_one_local_size_is_chosen_for_all_devices(rt):
    out = np.zeros(3000, np.int32)
    rt.kernel("__kernel void k(__global int *o) { o[get_global_id(0)] = get_local_size(0); }", "k")(
        3000, None, out, partition=3
    ).result()
    assert len(set(out)) == 1


def test_the_split_dimension_keeps_regions_contiguous(rt):
    source = "__kernel void k(__global int *out) { out[get_global_id(%d) * 64 + get_global_id(%d)] = 1; }"
    for rows, size in ((0, (32, 64)), (1, (64, 32))):
        history = run(rt, source % (rows, 1 - rows), [numbers(64, 64)], (64, 64), None)
        assert [record.size for record in history] == [size, size]


def test_a_triangle_and_its_mirror_image_need_no_merge(rt):
    body = "for (int j = i; j < n; j++) out[i * n + j] = out[j * n + i] = i + j;"
    layout = (
        rt.kernel(f"{SIGNATURE} {{ {ID} {body} }}", "k")
        .checker.check(64, None, [numbers(1), numbers(64, 64), 64], None, 5, None)
        .shape.layout
    )
    assert not layout.must_merge(layout.chunk(0, layout.groups // 2), storage=1)
    run(rt, f"{SIGNATURE} {{ {ID} {body} }}", [numbers(1), numbers(64, 64), 64], (64,), None)


@pytest.mark.parametrize("partition", [5, 10])
@pytest.mark.parametrize("along", [0, 1])
def test_one_column_that_stores_otherwise_than_the_rest(rt, partition, along):
    source = f"""__kernel void k(__global int *out) {{
        int x = get_global_id({along}), row = get_global_id({1 - along}) * 8;
        if (x == 0) out[row] = 1; else {{ out[row + 2 * x] = 2; out[row + 2 * x + 1] = 3; }}
    }}"""
    run(rt, source, [out := np.full((64, 8), -1, np.int32)], (4, 64)[:: 1 - 2 * along], (4, 4), partition=partition)
    assert (out == [1, -1, 2, 3, 2, 3, 2, 3]).all()


def test_the_interior_of_a_grid_is_not_uploaded_and_its_border_is_kept(rt):
    source = """__kernel void k(__global const int *in, __global int *out, int n) {
        int x = get_global_id(0), y = get_global_id(1), z = get_global_id(2), i = (z * n + y) * n + x;
        if (x < 1 || y < 1 || z < 1 || x > n - 2 || y > n - 2 || z > n - 2) return;
        out[i] = in[i - 1] + in[i + n] + in[i + n * n] + in[i - n * n];
    }"""
    bytes_in, bytes_out = gpu_bytes(run(rt, source, [numbers(20, 20, 20), numbers(20, 20, 20), 20], (20, 20, 20), None))
    assert bytes_in <= 4 * 11 * 20 * 20
    assert bytes_out == 4 * 9 * 18 * 18


@pytest.mark.parametrize("partition", [0, 5, 10])
def test_the_same_array_twice_and_overlapping_views(rt, partition):
    kernel = rt.kernel(f"{SIGNATURE} {{ {ID} out[2 * i] = 7; out[2 * i] += in[2 * i + n]; }}", "k")
    both = np.arange(2 * N + 2, dtype=np.int32)
    kernel((N,), None, both, both, 0, partition=partition).result()
    np.testing.assert_array_equal(both[: 2 * N : 2], 14)
    np.testing.assert_array_equal(both[1::2], np.arange(1, 2 * N + 2, 2))
    both = np.arange(2 * N + 2, dtype=np.int32)
    kernel((N,), None, both, both[1:], 1, partition=partition).result()
    np.testing.assert_array_equal(both[1 : 2 * N : 2], 14)
    np.testing.assert_array_equal(both[::2], np.arange(0, 2 * N + 2, 2))


@pytest.mark.parametrize("partition", [0, 5])
def test_wide_vectors_in_a_misaligned_array(rt, partition):
    memory = np.ones(16 * N + 16, np.float32)
    array = memory[(4 - memory.ctypes.data // 4) % 16 :][: 16 * N]
    assert array.ctypes.data % 64 == 16
    rt.kernel("__kernel void k(__global float16 *v) { v[get_global_id(0)] *= 3; }", "k")(
        N, None, array, partition=partition
    ).result()
    np.testing.assert_array_equal(array, 3)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("out[i + 1] = 0;", r"kernel k: <source>:2 writes out\[512\].* 512 elements"),
        ("out[i] = in[i - 1];", r"<source>:2 reads in\[-1\]"),
        ("for (int j = 0; j <= 2; j++) if (i < n / 2) out[2 * i + j] = 0;", r"writes out\[512\]"),
        ("out[i] = in[(i / 32 + 1) * 32 + clamp(i % 32 - 1, 0, 31)];", r"reads in\[512\]"),
        ("if (i <= n) vstore2((int2)(0), i, out);", r"writes out\[1023\]"),
    ],
)
def test_a_certain_overrun_is_refused(rt, body, message):
    with pytest.raises(InputError, match=message):
        rt.kernel(f"{SIGNATURE} {{ {ID}\n{body} }}", "k")((N,), (16,), numbers(N), numbers(N), N)


def test_an_overrun_of_local_memory_is_refused(rt):
    kernel = rt.kernel("__kernel void k(__local int *t) { t[get_local_id(0)] = 1; }", "k")
    with pytest.raises(InputError, match=r"writes t\[15\]"):
        kernel((N,), (16,), LocalMemory(60))


def test_an_overrun_that_data_may_prevent_is_allowed(rt):
    run(rt, f"{SIGNATURE} {{ {ID} if (in[i] < 0) out[i + n] = 0; out[i] = 1; }}", [numbers(N), numbers(N), N])


def test_a_large_kernel_on_one_gpu_is_cut_so_that_copies_overlap(rt):
    n = 8 << 20
    history = run(
        rt, f"{SIGNATURE} {{ {ID} out[i] = in[i] + n; }}", [numbers(n), numbers(n), n], (n,), None, partition=10
    )
    assert len(history) >= 3
    assert sum(record.bytes_in for record in history) == sum(record.bytes_out for record in history) == 4 * n


CAP = 64 << 10


@pytest.fixture(scope="module")
def capped():
    with Runtime("baseline", standin_gpu=True, memory_cap=CAP) as runtime:
        yield runtime


@pytest.mark.parametrize(
    "statement",
    [
        "out[y * n + x] = in[y * n + x];",
        "if (y > 0 && y < n - 1) out[y * n + x] += in[(y - 1) * n + x] + in[(y + 1) * n + x];",
        "out[x * n + y] = in[y * n + x];",
        "atomic_add(&out[in[y * n + x] & 63], 1);",
    ],
)
def test_a_job_larger_than_the_device_streams_through_it(capped, statement):
    source = f"{SIGNATURE} {{ int x = get_global_id(0), y = get_global_id(1); {statement} }}"
    history = run(capped, source, [numbers(256, 256), numbers(256, 256), 256], (256, 256), (8, 8), partition=10)
    assert {record.device[:3] for record in history} == {"gpu"}
    assert 0 < max(device.resources.buffers.peak_bytes for device in capped.hardware) <= CAP


def test_what_cannot_fit_goes_elsewhere_or_is_refused(capped):
    source = f"{SIGNATURE} {{ {ID} out[i] = in[in[i]]; }}"
    args = [numbers(1 << 16), numbers(N), N]
    assert {record.device for record in run(capped, source, args, partition=10)} == {"cpu0"}
    with pytest.raises(InputError, match=r"needs [\d,]+ bytes.*has 65,536"):
        capped.kernel(source, "k")((N,), None, *args, device="gpu")


def test_one_group_that_cannot_fit_is_found(capped):
    source = f"{SIGNATURE} {{ {ID} out[(i + 1000) % n] = 1; }}"
    n = 1 << 20
    assert [record.device for record in run(capped, source, [numbers(1), numbers(n), n], (n,), partition=10)] == [
        "cpu0"
    ]


def test_buffers_beyond_the_largest_allocation_are_cut():
    with Runtime("baseline", standin_gpu=True) as runtime:
        for device in runtime.hardware:
            device.largest_allocation = 4096
        history = run(runtime, f"{SIGNATURE} {{ {ID} out[i] += in[i]; }}", [numbers(8192), numbers(8192), N], (8192,))
    assert max(record.size[0] for record in history) <= 1024


@pytest.mark.parametrize("partition", [4, 6])
def test_images_and_samplers_run_whole(rt, partition):
    source = """__kernel void k(__read_only image2d_t in, __write_only image2d_t out, sampler_t edge) {
        int2 at = (int2)(get_global_id(0), get_global_id(1));
        write_imagef(out, at, 2 * read_imagef(in, edge, at + (int2)(1, 0)));
    }"""
    image = np.random.default_rng(0).random((6, 8, 4), np.float32)
    out = np.zeros_like(image)
    task = rt.kernel(source, "k")((8, 6), None, image, out, Sampler(), partition=partition)
    task.result()
    assert len(task.history) == 1
    np.testing.assert_array_equal(out, 2 * image[:, [1, 2, 3, 4, 5, 6, 7, 7]])
