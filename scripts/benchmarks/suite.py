"""Every bundled job, small and large, from host arrays to host arrays."""

import statistics
from collections.abc import Iterator

from benchmarks.plain import Plain
from benchmarks.workload import Workload, median_seconds, versus
from runtime import Runtime

# `n` for about 1 MiB, 16 MiB and 256 MiB in the largest buffer; for n-body, the bodies.
_LINE, _SQUARE = (1 << 18, 1 << 22, 1 << 26), (512, 2048, 8192)
SIZES = {
    "saxpy": _LINE,
    "options": _LINE,
    "matmul": _SQUARE,
    "atax": _SQUARE,
    "convolution": _SQUARE,
    "stencil": (64, 160, 400),
    "nbody": (4096, 32768, 131072),
    "mandelbrot": _SQUARE,
    "spmv": (1 << 14, 1 << 18, 1 << 22),
    "transpose": _SQUARE,
    "reduction": _LINE,
    "histogram": _LINE,
    "covariance": _SQUARE,
    "kmeans": (1 << 14, 1 << 18, 1 << 22),
}
_HOPELESS = 8  # a baseline this many times slower than the other is left out at the larger sizes


def suite(rt: Runtime, plain: dict[str, Plain]) -> Iterator[str]:
    """Tandem gets no hints. The baseline is the better of the two plain programs."""
    gains: dict[str, list[float]] = {"1 MiB": [], "16 MiB": [], "256 MiB": []}
    for name, sizes in SIZES.items():
        kinds = list(plain)
        for label, n in zip(gains, sizes, strict=True):
            workload = Workload.load(name, {"n": n} | ({"samples": 512} if name == "covariance" else {}))
            runs = {kind: plain[kind].prepare(workload, rt) for kind in kinds} | {"tandem": workload.tandem(rt)}
            workload.check(runs)
            seconds = median_seconds(runs, rounds=2 if label == "256 MiB" else 5)
            best = min(seconds[kind] for kind in kinds)
            kinds = [kind for kind in kinds if seconds[kind] < _HOPELESS * best]
            gains[label].append(best / seconds["tandem"])
            yield f"{name}, {label}, on {rt.history[-1].device}: {versus(seconds)}"
    for label, values in gains.items():
        yield f"geometric mean, {label}: {statistics.geometric_mean(values):.2f}x"
