"""Variants of ordinary kernels, made directly: their results, their obstacles, and what steers them."""

import numpy as np
import pytest

from runtime import LocalMemory, Runtime
from runtime.plan.calls import Setting
from runtime.plan.variants import Launches, variant
from runtime.rewrite.recipe import MEMORY, steering
from tests import plain

N = 48
HEAD = """
#define I get_global_id(1)
#define J get_global_id(0)
#define NEGATIVE -j
typedef struct { int scale; int table[2]; } Pair;
int plus(int a, int b) { return a + b; }
void put(__global int *to, int at, int value) { to[at] = value; }
__kernel void k(__global const int *a, __global const int b[], __global int *c, __local int *spare, int n) {
"""
BODIES = {
    "a sum in global memory": """
        int i = I, j = J, k;
        if (i < n && j < n) { c[i * n + j] *= 3; for (k = 0; k < n; k++) c[i * n + j] += a[i * n + k] * b[k * n + j]; }""",
    "a loop of no rounds": "for (int k = n; k < n; k++) c[I * n + J + (1 << 28)] += 1; c[I * n + J] = 1;",
    "a loop as a branch": """
        if (n < 0) for (int k = 0; k < n; k++) c[I * n + J] += k; else for (int k = 0; k < 5; k++) c[I * n + J] -= k;""",
    "an early return": """
        int i = I, j = J, sum = 0;
        if (j > i) return;
        #pragma unroll 2
        for (int k = 0; k < n; k++) sum = plus(sum, a[i * n + k] * a[j * n + k]);
        put(c, i * n + j, sum);""",
    "a late return": "c[I * n + J] = 1; for (int k = 0; k < n; k++) { if (k > J) return; c[I * n + J] += b[k]; }",
    "breaks": "int s = 0; for (int k = 0; k < n; k++) { if (k == I) continue; if (k > J) break; s += a[k]; } c[I * n + J] = s;",
    "loops of many lengths": """
        int k, s = 0;
        for (k = J; k < n; k += 5) { int t = 1; for (int m = 0; m < 3; m++) t += b[m * n + k]; s += t; }
        for (int m = 0, twice = 0; m < I; m++, twice += 2) c[I * n + J] += twice;
        while (k < n + I) s += a[k++];
        c[I * n + J] += s + k;""",
    "moving pointers": "a += I * n; c += I * n + J; while (n--) *c += *a++ * (int)sizeof(*a);",
    "private memory": """
        int own[4] = {0}, j = J, *p = &j; Pair pair = {2, {1, 2}}; *p += 1;
        for (int k = 0; k < 4; k++) { own[k] += a[I + k]; pair.table[k % 2] += j; }
        c[I * n + J] = own[3] * pair.scale + pair.table[1] + as_int((float)j) + (int)((float4)(j + 1) * 2).y;""",
    "tiles": """
        __local int left[8][8], right[8][8];
        int x = get_local_id(0), y = get_local_id(1), sum = 0;
        int i = get_group_id(1) * get_local_size(1) + y, j = J;
        for (int t = 0; t < get_num_groups(0); t++) {
            left[y][x] = a[i * n + t * 8 + x];
            right[y][x] = b[(t * 8 + y) * n + j];
            barrier(CLK_LOCAL_MEM_FENCE);
            for (int k = 0; k < 8; k++) sum += left[y][k] * right[k][x];
            barrier(CLK_LOCAL_MEM_FENCE);
        }
        if (i == 5) return;
        c[i * n + j] = sum;""",
    "a tree": """
        int own = get_local_id(1) * 8 + get_local_id(0);
        spare[own] = a[I * n + J];
        for (int half_way = 32; half_way; half_way /= 2) {
            barrier(CLK_LOCAL_MEM_FENCE);
            if (own < half_way) spare[own] += spare[own + half_way];
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        c[I * n + J] = spare[0] + own;""",
    "a word through global memory": """
        c[I * n + J] = a[I * n + J];
        barrier(CLK_GLOBAL_MEM_FENCE);
        int other = c[I * n + (J ^ 1)];
        barrier(CLK_GLOBAL_MEM_FENCE);
        c[I * n + J] += other;""",
    "a fence": "c[I * n + J] = 1; mem_fence(CLK_LOCAL_MEM_FENCE); c[I * n + J] += a[J];",
    "atomics": "atomic_add(c + 3, 2); atomic_add(c + I, b[J]);",
}
UNFIT = {
    "int j = J; c[I * n + J] = -NEGATIVE;": "macros cannot be expanded",
    "volatile int v = 1; c[I * n + J] = v;": "volatile",
    "if (get_local_id(1) < n) barrier(CLK_LOCAL_MEM_FENCE); c[I * n + J] = 1;": "barrier in different ways",
}


def prepared(rt, body):
    kernel = rt.kernel(HEAD + body + "\n}", "k")
    a, b, c = np.random.default_rng(0).integers(-9, 9, (3, N * N), np.int32)
    args = [rt.array(a), rt.array(b), c.copy(), LocalMemory(256), N]
    return kernel, args, kernel.checker.check((N, N), (8, 8), args, None, None, None).shape


@pytest.fixture(scope="module")
def untuned(rt):
    with Runtime("lookahead", standin_gpu=rt.devices[0].standin, tuning=False) as fresh:
        yield fresh


@pytest.mark.parametrize("body", BODIES)
def test_a_jammed_kernel_gives_the_plain_one_s_result(untuned, body):
    kernel, args, shape = prepared(untuned, BODIES[body])
    kernel((N, N), (8, 8), *args[:2], expected := args[2].copy(), *args[3:], partition=0).result()
    for jam, partition in ((1, 1, 1), 0), ((2, 4, 1), 5), ((1, 8, 1) if shape.layout.tied else (5, 7, 1), 10):
        for device in untuned.hardware:
            wish = Setting(None, jam, exact=True)
            setting, obstacle = variant(Launches.of(shape.layout), device.id, device.traits, wish)
            assert setting, obstacle
            shape.tuning.settings[device.id] = setting
        kernel((N, N), (8, 8), *args[:2], got := args[2].copy(), *args[3:], partition=partition).result()
        assert shape.tuning.settings[device.id] == setting and (got == expected).all(), setting.text


@pytest.mark.parametrize("body", UNFIT)
def test_what_cannot_be_jammed_is_named(untuned, body):
    layout, device = prepared(untuned, body)[2].layout, untuned.hardware[0]
    setting, obstacle = variant(Launches.of(layout), device.id, device.traits, Setting(None, (1, 2, 1), exact=True))
    assert not setting and UNFIT[body] in obstacle


@pytest.mark.parametrize(
    ("body", "safe"),
    [
        ("for (int k = 0; k < n; k++) if (a[k] > 0) c[I * n + J] += a[k];", True),
        ("if (a[J]) for (int k = 0; k < 4; k++) c[I * n + J] += k;", True),
        ("int own[4]; for (int k = 0; k < 4; k++) own[k] = a[k]; c[I * n + J] = own[J % 4];", True),
        ("__local int t[8][8]; t[I % 8][J % 8] = a[J]; c[I * n + J] = t[1][2];", True),
        ("for (int k = 0; k < a[J]; k++) c[I * n + J] += k;", False),
        ("int k = 0; for (;;) if (a[k++ % n] == 1) break; c[I * n + J] = k;", False),
        ("int k = 0; while (k < 4) k = plus(k, a[0]); c[I * n + J] = k;", False),
        ("int own[4] = {0}, k = 0; if (a[J]) k = 99; c[I * n + J] = own[k];", False),
        ("int own[4] = {0}; if (a[J]) return; c[I * n + J] = own[J];", False),
        ("c[I * n + J] = spare[a[J]];", False),
        ("c[I * n + J] = n / a[J];", False),
    ],
)
def test_no_kernel_is_tried_on_made_up_data_that_could_lead_it_astray(untuned, body, safe):
    edits = untuned.kernel(HEAD + body + "\n}", "k").edits
    assert (MEMORY not in steering(edits.readings["cpu0"], "k")) == safe


def test_fused_stages_round_their_floats_as_they_did_apart(untuned):
    """As they are written for a GPU, whose compiler would contract the product with the sum."""
    source = """
    void put(__global float *to, float value) { *to = value; }
    __kernel void scale(__global float *x, __global float2 *y, float by) {
        int i = get_global_id(0);
        (x[i]) *= by + 1; y[i] = (float2)(by) * x[i]; y[i].x = by * y[i].y; put(x + i, by * x[i]);
    }
    __kernel void shift(__global float *x, __global float2 *y, float by) { x[get_global_id(0)] += by; y[get_global_id(0)] += by; }"""
    x, y = np.random.default_rng(0).random(256, np.float32), np.zeros((256, 2), np.float32)
    checked = [
        untuned.kernel(source, name).checker.check((256,), None, [x, y, 0.3], None, None, None)
        for name in ("scale", "shift")
    ]
    device, launches = untuned.hardware[0], Launches(tuple(each.shape.layout for each in checked), (0, 1, 0, 1))
    setting, obstacle = variant(launches, device.id, device.traits._replace(is_gpu=True), Setting(exact=True))
    assert setting, obstacle
    first = x * (np.float32(0.3) + 1)
    wanted = np.float32(0.3) * first + np.float32(0.3)
    got = plain.run(setting.text, "scale", (256,), None, [x, y, np.float32(0.3)] * 2, optimised=True)
    assert (got[0] == wanted).all() and (got[1][:, 1] == wanted).all() and setting.text.count("rounded_float") == 6
