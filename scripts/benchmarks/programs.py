"""Ordinary programs of several kernels, pass by pass. Each is written once, and run by Tandem and by plain PyOpenCL."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from benchmarks.plain import Plain, cl
from benchmarks.workload import Run, seconds_of
from runtime import Runtime

_SOURCE = """
#define X get_global_id(0)
#define AT (get_global_id(1) * n + X)
#define INSIDE (X > 0 && X < n - 1 && get_global_id(1) > 0 && get_global_id(1) < n - 1)
__kernel void drive(__global float *e, __global const float *h, __global const float *wave, int step, int n) {
    e[AT] = get_global_id(1) == 0 ? wave[step] : e[AT] - 0.5f * (h[AT] - h[AT - n]);
}
__kernel void across(__global float *f, __global const float *h, int n) {
    if (X > 0) f[AT] -= 0.5f * (h[AT] - h[AT - 1]);
}
__kernel void curl(__global float *h, __global const float *e, __global const float *f, int n) {
    if (INSIDE) h[AT] -= 0.35f * (f[AT + 1] - f[AT] + e[AT + n] - e[AT]);
}
__kernel void blur(__global const float *a, __global float *b, int n) {
    b[AT] = INSIDE ? 0.25f * (a[AT - 1] + a[AT + 1] + a[AT - n] + a[AT + n]) : a[AT];
}
__kernel void react(__global const float *b, __global float *c, int n) { c[AT] = 0.9f * c[AT] + 0.1f * b[AT] * b[AT]; }
__kernel void mix2(__global float *a, __global const float *b, __global const float *c, int n) {
    a[AT] = b[AT] - 0.01f * c[AT];
}
__kernel void scale(__global const float *x, __global float *y, float by) { y[X] = by * x[X]; }
__kernel void add(__global const float *x, __global float *y) { y[X] += x[X]; }
__kernel void damp(__global float *y) { y[X] = 0.25f * y[X] + 1; }
__kernel void sums(__global const float *x, __global float *out, int each) {
    float sum = 0;
    for (int i = 0; i < each; i++) sum += x[i * get_global_size(0) + X];
    out[X] = sum;
}
__kernel void row(__global float *x, int at) { x[at * 64 + X] += 1; }"""
_SCALARS: dict[str, list[Any]] = {
    "drive": [None, None, None, np.int32, np.int32],
    "across": [None, None, np.int32],
    "curl": [None, None, None, np.int32],
    "blur": [None, None, np.int32],
    "react": [None, None, np.int32],
    "mix2": [None, None, None, np.int32],
    "scale": [None, None, np.float32],
    "add": [None, None],
    "damp": [None],
    "sums": [None, None, np.int32],
    "row": [None, np.int32],
}
PASSES, SECONDS = 200, 10.0
_UNJUDGED, _SLACK, _SLACK_S = 3, 1.1, 30e-6

Host = NDArray[np.float32]


class Backend(Protocol):
    @property
    def kernels(self) -> Mapping[str, Callable[..., Any]]: ...

    def keep(self, array: Host) -> Any:
        """An array that stays with the kernels from pass to pass."""

    def take(self, array: Host) -> Any:
        """An array for one pass."""

    def give(self, taken: Any, array: Host) -> None: ...

    def read(self, kept: Any, like: Host) -> Host: ...

    def wait(self) -> None: ...


class ByTandem:
    def __init__(self, rt: Runtime) -> None:
        self.kernels, self.wait = {name: rt.kernel(_SOURCE, name) for name in _SCALARS}, rt.wait
        self.keep = rt.array

    def take(self, array: Host) -> Any:
        return array

    def give(self, taken: Any, array: Host) -> None:
        self.wait()

    def read(self, kept: Any, like: Host) -> Host:
        return kept.numpy()  # type: ignore[no-any-return]


class ByHand:
    """Built beforehand, with its scalars typed. A GPU reuses its buffers; a CPU works in place."""

    def __init__(self, plain: Plain) -> None:
        self._plain, self.wait, program = plain, plain.queue.finish, cl.Program(plain.context, _SOURCE).build()
        self.kernels, self._turn = dict[str, Any](), 0
        self._buffers: dict[tuple[int, int], Any] = {}
        for name, scalars in _SCALARS.items():
            (kernel := cl.Kernel(program, name)).set_scalar_arg_dtypes(scalars)
            self.kernels[name] = partial(kernel, plain.queue)

    def keep(self, array: Host) -> Any:
        return cl.Buffer(self._plain.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=array)

    def take(self, array: Host) -> Any:
        plain, self._turn = self._plain, (self._turn + 1) % 4
        if plain.in_place:
            return cl.Buffer(plain.context, cl.mem_flags.USE_HOST_PTR, hostbuf=array)
        if (buffer := self._buffers.get(key := (array.nbytes, self._turn))) is None:
            buffer = self._buffers[key] = cl.Buffer(plain.context, cl.mem_flags.READ_WRITE, array.nbytes)
        cl.enqueue_copy(plain.queue, buffer, array)
        return buffer

    def give(self, taken: Any, array: Host) -> None:
        self.wait() if self._plain.in_place else cl.enqueue_copy(self._plain.queue, array, taken)

    def read(self, kept: Any, like: Host) -> Host:
        cl.enqueue_copy(self._plain.queue, out := np.empty_like(like), kept)
        return out


# Each program is set up, and then gives a function that prepares one pass. A pass returns its result.
Prepare = Callable[[], Callable[[], Host]]


def _field(*shape: int) -> Host:
    return np.random.default_rng(0).random(shape, np.float32)


def waves(on: Backend, n: int, steps: int = 100) -> Prepare:
    drive, across, curl = (on.kernels[name] for name in ("drive", "across", "curl"))
    first, wave = _field(n, n), on.keep(_field(steps))
    e, f, h = (on.keep(first) for _ in range(3))

    def run() -> Host:
        for step in range(steps):
            drive((n, n), None, e, h, wave, step, n)
            across((n, n), None, f, h, n)
            curl((n, n), None, h, e, f, n)
        return on.read(h, first)

    return lambda: run


def reaction(on: Backend, n: int, steps: int = 60) -> Prepare:
    blur, react, mix = (on.kernels[name] for name in ("blur", "react", "mix2"))
    first = _field(n, n)
    b = on.keep(first)

    def run(state: Host, rate: Host) -> Host:
        a, c = on.take(state), on.take(rate)
        for _ in range(steps):
            blur((n, n), None, a, b, n)
            react((n, n), None, b, c, n)
            mix((n, n), None, a, b, c, n)
        on.give(c, rate)
        on.give(a, state)
        return state

    return lambda: partial(run, first.copy(), first.copy())


def solver(on: Backend, n: int, rounds: int = 100) -> Prepare:
    scale, add, damp, sums = (on.kernels[name] for name in ("scale", "add", "damp", "sums"))
    x, y, partial_sums = on.keep(_field(n)), on.keep(_field(n)), on.keep(small := _field(4096))

    def run() -> Host:
        by = 0.5
        for _ in range(rounds):
            scale((n,), None, x, y, by)
            add((n,), None, y, x)
            damp((n,), None, x)
            sums((4096,), None, x, partial_sums, n // 4096)
            by = float((out := on.read(partial_sums, small))[0]) / n
        return out

    return lambda: run


def tiny(on: Backend, rounds: int = 500) -> Prepare:
    scale, add, damp = (on.kernels[name] for name in ("scale", "add", "damp"))
    x, y = on.keep(first := _field(256)), on.keep(first)

    def run() -> Host:
        for _ in range(rounds):
            scale((256,), None, x, y, 0.5)
            add((256,), None, y, x)
            damp((256,), None, x)
        return on.read(x, first)

    return lambda: run


def waited(on: Backend, changing: str) -> Prepare:
    row, first, turns = on.kernels["row"], _field(1000, 64), iter(range(10**9))
    kept = on.keep(first) if changing != "array" else None
    small = first[:4].copy()

    def run(size: int, at: int, new: Host) -> Host:
        row((size,), None, on.take(new) if kept is None else kept, at)
        on.wait()
        return small

    def prepare() -> Callable[[], Host]:
        turn = next(turns)
        size, at = 64 * (1 + turn % 15) if changing == "size" else 64, turn * 37 % 900 if changing == "index" else 0
        return partial(run, size, at, small.copy())

    return prepare


def passes(prepare: Callable[[], Run], seconds: float) -> list[float]:
    """Preparing is not timed."""
    times, end_s = list[float](), time.perf_counter() + seconds
    while len(times) < PASSES and (time.perf_counter() < end_s or len(times) < 2 * _UNJUDGED):
        times.append(seconds_of(prepare()))
    return times


def judged(own: Sequence[float], plain: Mapping[str, Sequence[float]]) -> str:
    """Against the plain program with the lower median, whose own share of slow passes shows the machine's noise."""
    kind = min(plain, key=lambda each: statistics.median(plain[each]))
    limit_s = _SLACK * (usual_s := statistics.median(plain[kind])) + _SLACK_S
    slow, noisy = (statistics.mean([each > limit_s for each in times[_UNJUDGED:]]) for times in (own, plain[kind]))
    firsts = " ".join(f"{each * 1e3:.3g}" for each in own[:_UNJUDGED])
    return (
        f"plain {usual_s * 1e3:.3f} ({kind}), Tandem {statistics.median(own) * 1e3:.3f}, first {firsts}, "
        f"then at worst {max(own[_UNJUDGED:]) * 1e3:.3g}; slow {slow:.1%} of {len(own)}, plain's own {noisy:.1%}"
    )


def _compare(label: str, program: Callable[[Backend], Prepare], hands: Mapping[str, Backend], **options: Any) -> str:
    """In a new Runtime. The first pass includes its builds, unless an earlier program has had the same kernels."""
    expected = {kind: program(on)()() for kind, on in hands.items()}
    plain = {
        kind: passes(program(on), SECONDS / (10 if kind == "cpu" and len(hands) > 1 else 1))
        for kind, on in hands.items()
    }
    with Runtime(**options) as rt:
        prepare, results = program(ByTandem(rt)), list[Host]()
        own = [seconds_of(partial(lambda run: results.append(run()), prepare())), *passes(prepare, SECONDS)]
        where = rt.history[-1].device
    if not np.allclose(results[0], next(iter(expected.values())), rtol=1e-3, atol=1e-3):
        raise SystemExit(f"{label} is wrong")
    return f"{label}, ms: {judged(own, plain)}; on {where}"


def programs(rt: Runtime, plain: dict[str, Plain]) -> Iterator[str]:
    hands, shrink = {kind: ByHand(each) for kind, each in plain.items()}, 1 if "gpu" in plain else 8
    for label, program in {
        "three tiny kernels, 500 times": tiny,
        "four kernels and a small read, 100 times": partial(solver, n=(1 << 20) // shrink),
        "100 steps of three stencils, one with the step's number": partial(waves, n=2048 // shrink),
        "60 steps of three kernels, on new arrays": partial(reaction, n=4096 // shrink),
    }.items():
        yield _compare(label, program, hands)  # type: ignore[arg-type]
    for changing in ("nothing", "index", "size", "array") if "cpu" in plain else ():
        program = partial(waited, changing=changing)
        yield _compare(
            f"a waited launch on the CPU, changing {changing}", program, {"cpu": hands["cpu"]}, devices="cpu"
        )
