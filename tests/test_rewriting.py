"""Specialised, jammed and fused kernels in a Runtime: the same bits, and what is said of them."""

import subprocess
import sys
import time
from functools import partial

import numpy as np
import pytest

from runtime import DataLost, LocalMemory, RunError, Runtime
from runtime.devices.programs import BuildError, Programs
from runtime.execute import rewriter, subjects
from runtime.plan.calls import Setting
from runtime.plan.variants import Launches, coarsened, variant
from runtime.rewrite.recipe import MEMORY, steering
from runtime.tune import rewriting, trials
from tests import plain
from tests.conftest import ROOT
from tests.faults import Fault
from tests.rewriting import settle
from tests.test_applications import SIZES, ByTandem, applications
from tests.test_faults import by_class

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


def after_a_look(rt, wait, *args):
    rt.session.locked(rt.session.rewriter.look, 0.1)
    return wait(*args)


@pytest.mark.parametrize("reference", SIZES)
def test_the_applications_keep_their_bits(rt, eager, reference):
    name, results = reference.__name__, []
    for tuning in (True, False):
        with Runtime(devices=rt.devices[0].kind, standin_gpu=rt.devices[0].standin, tuning=tuning) as fresh:
            host = ByTandem(fresh, applications.SOURCES / f"{name}.cl")
            if tuning:
                host.wait, host.read = (partial(after_a_look, fresh, each) for each in (host.wait, host.read))
            run = getattr(applications, name)(host, **SIZES[reference])
            if tuning:
                turns = settle(fresh, run)
                assert any(each.source for each in fresh.rewrites)
            results.append([run().copy() for _ in range(1 if tuning else turns + 1)][-1])
    np.testing.assert_array_equal(*results)


STEPS = """
typedef int Number;
__constant Number ONE = 1;
__kernel void add(__global Number *x, Number by) { x[get_global_id(0)] += by * ONE; }
"""
OTHER = """
typedef float Number;
__constant int ONE = 2;
__kernel void add(__global const int *x, __global int *y, Number by) { y[get_global_id(0)] = ONE * x[get_global_id(0)] + by; }
"""


class Chain:
    """Two kernels of one name, from sources whose types and constants clash."""

    def __init__(self, rt, **hints):
        self.rt, self.hints, self.count = rt, hints, 0
        self.first, self.second = rt.kernel(STEPS, "add"), rt.kernel(OTHER, "add")
        self.x, self.y = rt.zeros(1000, np.int32), rt.zeros(1000, np.int32)

    def __call__(self, pause_s=0):
        self.count += 1
        first = self.first((1000,), None, self.x, 1, **self.hints)
        time.sleep(pause_s) if pause_s else None
        return first, self.second((1000,), None, self.x, self.y, float(self.count), **self.hints)

    def is_right(self):
        return (self.x.numpy() == self.count).all() and (self.y.numpy() == 3 * self.count).all()

    def is_fused(self):
        return any(each.kernels == ("add", "add") and each.source for each in self.rt.rewrites)


def test_fused_launches_keep_their_own_history(eager):
    with Runtime() as rt:
        settle(rt, chain := Chain(rt))
        rt.session.executor.always_timed = True
        rt.session.tidy_up()
        for _ in range(3):
            first, second = chain()
            second.result()
            (one,), (other,) = first.history, second.history
            assert (one.kernel, other.kernel, one.size) == ("add", "add", (1000,))
            assert one.phases["kernel"].end_s <= other.phases["kernel"].start_s
        assert chain.is_fused() and chain.is_right()


def test_a_launch_does_not_wait_for_a_call_that_never_comes(eager):
    with Runtime(devices="cpu") as rt:
        add, x = rt.kernel(STEPS, "add"), np.zeros(64, np.int32)
        turns = settle(rt, lambda: [add((64,), None, x, 1) for _ in range(2)])
        assert any(each.kernels == ("add", "add") and each.source for each in rt.rewrites)
        add((64,), None, x, 1)
        until_s = time.perf_counter() + 60
        while x[-1] != 2 * turns + 1:
            assert time.perf_counter() < until_s
            time.sleep(0.001)


def test_host_work_between_fused_launches_changes_nothing(eager, invariants):
    with Runtime() as rt:
        settle(rt, chain := Chain(rt))
        for pause_s in (0.001, 0.05, 0.01, 0.05, 0.05, 0.05, 0.05, 0):
            chain(pause_s)
        assert chain.is_fused() and chain.is_right()


@pytest.mark.parametrize("after", range(3))
@pytest.mark.parametrize("kind", ["hiccup", "full", "dead", "skips a kernel", "dies in a kernel"])
def test_a_device_that_fails_among_fused_launches(rt, eager, monkeypatch, invariants, kind, after):
    with Runtime(by_class(10**6), standin_gpu=rt.devices[0].standin) as fresh:
        settle(fresh, chain := Chain(fresh, partition=10))
        assert chain.is_fused()
        fresh.session.rewriter.close()
        fault = Fault(monkeypatch, fresh.hardware[0], kind, after)
        try:
            for _ in range(6):
                chain()
            assert chain.is_right()
        except DataLost:
            assert kind not in ("hiccup", "full")
            with pytest.raises(RunError):
                chain()[1].result()
        assert fault.struck
        for _ in range(20):  # the failures that nothing has raised
            try:
                fresh.wait()
            except RunError:
                assert kind not in ("hiccup", "full")


def test_the_next_runtime_starts_with_what_was_found(eager, monkeypatch):
    with Runtime(devices="cpu") as rt:
        settle(rt, Chain(rt))
    monkeypatch.setattr(trials.Trials, "open", None)
    with Runtime(devices="cpu") as rt:
        chain = Chain(rt)
        while not chain.is_fused():
            chain()
            rt.session.locked(rt.session.rewriter.look, 0)
            rt.wait()
            assert chain.count < 10_000
        chain()
        assert chain.is_right()


@pytest.mark.parametrize("flaw", ["does not build", "other bits", "too large"])
def test_a_bad_variant_costs_only_time(eager, monkeypatch, flaw):
    real = Programs._build

    def build(programs, text, *args):
        if "tandem_given" in text and flaw == "does not build":
            raise BuildError("error: no")
        return real(programs, text.replace("ONE = 1", "ONE = 5") if "tandem_given" in text else text, *args)

    monkeypatch.setattr(Programs, "_build", build)
    monkeypatch.setattr(trials, "MEMORY_SHARE", 1 << 40 if flaw == "too large" else 16)
    with Runtime() as rt:
        settle(rt, chain := Chain(rt))
        (fusion,) = [each for each in rt.rewrites if each.kernels == ("add", "add")]
        why = {"does not build": "error: no", "other bits": "other bits", "too large": "device's memory"}[flaw]
        assert why in fusion.description and not fusion.source and chain.is_right() and not rt.retired


def test_what_makes_the_program_slower_is_taken_back_for_good(eager, monkeypatch):
    monkeypatch.setattr(subjects, "_SLOWER", -1)  # any pace is
    monkeypatch.setattr(subjects, "_LEAST_SIGHTINGS", 12)
    with Runtime(devices="cpu") as rt:
        chain = Chain(rt)
        for _ in range(12):
            settle(rt, chain)
        said = [each.description for each in rt.rewrites if each.kernels[1:]]
        assert said == ["not fused: it has made the program slower"] and chain.is_right()
    with Runtime(devices="cpu") as rt:
        settle(rt, chain := Chain(rt))
        assert not chain.is_fused() and chain.is_right()


def test_a_kernel_that_has_counted_on_a_steady_index_or_size_is_left_when_that_changes(eager, invariants):
    source = (
        "__kernel void k(__global int *x, __global int *t, int step, int gap) { x[get_global_id(0)] += t[step * gap]; }"
    )
    with Runtime() as rt:
        kernel, x, table = rt.kernel(source, "k"), rt.zeros(64, np.int32), rt.array(np.arange(999, dtype=np.int32))
        wanted = np.zeros(64)

        def launches(size=64, gap=2):
            for step in range(12):
                kernel((size,), None, x, table, step, gap)
                wanted[:size] += step * gap

        settle(rt, launches)
        assert any(each.kernels[1:] and each.source for each in rt.rewrites)
        for changes in ({}, {"gap": 3}, {}, {"size": 40}, {}):
            launches(**changes)
            assert (x.numpy() == wanted).all()


@pytest.mark.parametrize("partition", [0, 10])
def test_a_kernel_whose_indices_are_data_is_tried_on_a_copy_of_that(rt, eager, invariants, partition):
    """Any other data, or a second run on the same, would send it far out of bounds."""
    source = """__kernel void hop(__global int *at, __global const int *x, __global int *y) {
        int i = get_global_id(0);
        y[i] += x[at[i]];
        at[i] = 1 << 30;
    }
    __kernel void reset(__global int *at) { at[get_global_id(0)] = 63 - get_global_id(0); }"""
    with Runtime(by_class(10**6), standin_gpu=rt.devices[0].standin) as fresh:
        hop, reset = fresh.kernel(source, "hop"), fresh.kernel(source, "reset")
        at, x, y = fresh.zeros(64, np.int32), fresh.array(np.arange(64, dtype=np.int32)), fresh.zeros(64, np.int32)

        def launches():
            reset((64,), None, at, partition=partition)
            hop((64,), None, at, x, y, partition=partition)

        turns = settle(fresh, launches)
        launches()
        assert any("hop" in each.kernels and each.source for each in fresh.rewrites)
        assert (y.numpy() == (turns + 1) * np.arange(64)[::-1]).all() and (at.numpy() == 1 << 30).all()


@pytest.mark.parametrize("options", [{"tuning": False}, {"reproducible": True}])
def test_it_can_be_turned_off(eager, monkeypatch, options):
    monkeypatch.setattr(rewriter, "SHARE", 1e9)
    monkeypatch.setattr(rewriter, "LEAST_BUSY_S", 0)
    with Runtime(**options) as rt:
        chain, until_s = Chain(rt), time.perf_counter() + 0.3
        while time.perf_counter() < until_s:
            chain()
        assert chain.is_right() and not rt.rewrites


def test_run_explains_and_verifies_a_stored_variant(eager, tandem, write):
    write("k.cl", "__kernel void k(__global int *x, int n) { for (int i = 0; i < n; i++) x[get_global_id(0)] += i; }")
    entry = {"name": "k", "src": "k.cl", "global": [512], "args": ["x", 300]}
    job = write("job.json", {"buffers": {"x": {"dtype": "int32", "shape": [512]}}, "kernels": [entry]})
    assert "cpu0 not tried: it has not run for long" in tandem("run", job, "--devices", "cpu", "--explain").out
    with Runtime(devices="cpu") as rt:
        kernel, x = rt.kernel(job.with_name("k.cl"), "k"), rt.zeros(512, np.int32)
        settle(rt, lambda: kernel((512,), None, x, 300))
    done = tandem("run", job, "--devices", "cpu", "--explain", "--show-source", "--verify")
    assert not done.status and "rewriting: cpu0 specialised" in done.out and "restrict" in done.out
    assert "tuning is off" in tandem("run", job, "--devices", "cpu", "--explain", "--no-tuning").out


@pytest.fixture
def tiling(eager, monkeypatch):
    monkeypatch.setattr(subjects, "_WORTH_TILING_BYTES", 0)
    monkeypatch.setattr(rewriting, "_BAND_BYTES", 4096)


SMOOTH = """
__kernel void smooth(__global const uint *a, __global uint *b, int n) {
    int x = get_global_id(0), y = get_global_id(1), i = y * n + x;
    if (y > 0 && y < n - 2) b[i] = a[i - n] + 3 * a[i] + a[i + 2 * n];
}"""


class Smoothing:
    def __init__(self, rt):
        self.kernel, self.wanted = (
            rt.kernel(SMOOTH, "smooth"),
            np.random.default_rng(0).integers(0, 99, (2, 67, 67), np.uint32),
        )
        self.arrays = [rt.array(self.wanted[0]), self.wanted[1].copy()]

    def __call__(self, steps=8):
        tasks = [
            self.kernel((67, 67), None, self.arrays[step % 2], self.arrays[1 - step % 2], 67) for step in range(steps)
        ]
        for step in range(steps):
            a, b = self.wanted[step % 2], self.wanted[1 - step % 2]
            b[1:-2] = a[:-3] + 3 * a[1:-2] + a[3:]
        return tasks


@pytest.mark.parametrize("tuned_factor", [1, 2])
def test_a_stencil_s_steps_run_in_skewed_bands(tiling, invariants, monkeypatch, tuned_factor):
    monkeypatch.setattr(subjects, "_WORTH_REWRITING_S", 0 if tuned_factor == 1 else 1e9)
    with Runtime(devices="cpu") as rt:
        smoothing, (device,) = Smoothing(rt), rt.hardware
        shape = smoothing.kernel.checker.check((67, 67), None, [*smoothing.arrays, 67], None, None, None).shape
        shape.tuning.settings[device.id] = coarsened(shape.layout, device.id, device.traits, None, tuned_factor).setting
        settle(rt, smoothing)
        assert any("tiled in 8 bands" in each.description for each in rt.rewrites)
        rt.session.executor.always_timed = True
        rt.session.tidy_up()
        for steps in (3, 19, 8):
            first, *_, last = smoothing(steps)
            rt.wait()
            assert (np.array(smoothing.arrays) == smoothing.wanted).all()
        assert last.history[0].phases["kernel"].start_s < first.history[0].phases["kernel"].end_s


@pytest.mark.parametrize("kind", ["hiccup", "skips a kernel"])
def test_a_failure_among_the_bands_is_never_taken_for_a_result(tiling, invariants, monkeypatch, kind):
    rt = Runtime(devices="cpu")
    settle(rt, smoothing := Smoothing(rt))
    rt.session.rewriter.close()
    fault = Fault(monkeypatch, rt.hardware[0], kind, 20)
    with pytest.raises(RunError):
        smoothing()[-1].result()
    assert fault.struck
    rt.session.close()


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


def test_a_job_is_fused_from_its_first_launch_once_it_has_been_tuned(eager, tandem, write):
    write("k.cl", STEPS)
    entries = [{"name": "add", "src": "k.cl", "global": [4096], "args": ["x", by]} for by in (1, 2)]
    job = write(
        "job.json", {"buffers": {"x": {"dtype": "int32", "shape": [4096], "init": "random"}}, "kernels": entries}
    )
    with Runtime(devices="cpu") as rt:
        add, x = rt.kernel(job.with_name("k.cl"), "add"), rt.zeros(4096, np.int32)
        settle(rt, lambda: [add((4096,), None, x, by) for by in (1, 2)])
    done = tandem("run", job, "--devices", "cpu", "--explain", "--verify", "--json").json
    first, second = (row["phases"]["kernel"] for row in done["history"])
    assert done["verified"] and "add, 2 times, on cpu0: fused" in done["explain"][0]["rewriting"]
    assert first["end_s"] == second["start_s"]


AT_EXIT = """
import time, numpy as np, runtime
rt = runtime.Runtime()
kernel = rt.kernel("__kernel void k(__global int *x) { x[get_global_id(0)] += 1; }", "k")
x, own = rt.zeros(1 << 20, np.int32), rt.session.rewriter
own.hurry()
while not any(each.search.outcome.tried for each in own.subjects):
    kernel((1 << 20,), None, x)
"""


@pytest.mark.parametrize("ending", ["", "rt.wait(); del rt, kernel, x, own"])
def test_a_program_may_end_in_the_middle_of_a_trial(eager, ending):
    done = subprocess.run([sys.executable, "-c", AT_EXIT + ending], capture_output=True, cwd=ROOT, timeout=100)
    assert (done.returncode, done.stderr) == (0, b"")
