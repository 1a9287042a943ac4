"""The headline: every bundled job, with no hints, from host arrays to host arrays."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from benchmarks import programs
from benchmarks.plain import Plain
from benchmarks.workload import Workload, median_seconds, seconds_of, versus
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
GRAPHS = {"attention": {"heads": 16, "tokens": 2048, "width": 64}, "heat": {"n": 256, "steps": 200}}
_HOPELESS = 8  # a baseline this many times slower than the other is left out at the larger sizes
_STREAMING = ("saxpy", "transpose", "reduction", "histogram", "convolution", "stencil", "spmv", "atax", "kmeans")
_TRAINING = 4  # untimed runs


def params(name: str, n: int) -> dict[str, int]:
    return {"n": n} | ({"samples": 512} if name == "covariance" else {})


@dataclass
class Result:
    plain_s: dict[str, float]
    tandem_s: float
    new_arrays_s: float
    locked_s: float
    line: str

    @property
    def baseline_s(self) -> float:
        return min(self.plain_s.values())

    @property
    def contenders(self) -> list[str]:
        return [kind for kind, seconds in self.plain_s.items() if seconds < _HOPELESS * self.baseline_s]


def measure(workload: Workload, rt: Runtime, plain: dict[str, Plain], kinds: Sequence[str], label: str) -> Result:
    own, scratch = workload.copies(), workload.intermediates(rt)
    programs = {kind: plain[kind].prepare(workload, own, rt) for kind in kinds}
    runs = {kind: program.run for kind, program in programs.items()} | {"tandem": workload.tandem(rt, scratch)}
    for _ in range(_TRAINING):
        runs["tandem"]()
    workload.check(runs, dict.fromkeys(kinds, own))
    once_s = seconds_of(runs["tandem"])
    rounds, each = (2, 2) if once_s > 0.1 else (2, 5) if once_s > 0.003 else (5, 10)
    seconds = median_seconds(runs, rounds, each)
    plain_s, where = {kind: seconds[kind] for kind in kinds}, _placement(rt, workload)
    floor_s, bound = min((seconds[kind], "CPU") if kind == "cpu" else programs[kind].floor() for kind in kinds)
    locks = [program.lock() for program in programs.values()]
    locked_s = min(plain_s.values())
    if "gpu" in programs:
        locked_s = min(locked_s, median_seconds({"gpu": runs["gpu"]}, 1, each)["gpu"])
    del locks
    # These stay alive together, so that none is taken for another and page-locked.
    fresh = [workload.tandem(rt, workload.copies() | scratch) for _ in range(3 if once_s > 0.003 else 20)]
    new_arrays_s = statistics.median(map(seconds_of, fresh))
    line = f"{workload.name}, {label}: {versus(seconds)}; floor {floor_s * 1e3:.3f} ({bound}); "
    line += f"new arrays {new_arrays_s * 1e3:.3f}; plain, locked {locked_s * 1e3:.3f}; {where}"
    return Result(plain_s, seconds["tandem"], new_arrays_s, locked_s, line)


def _placement(rt: Runtime, workload: Workload) -> str:
    """Of the latest run's work-items."""
    shares, total = Counter[str](), sum(math.prod(step.size) for step in workload.steps)
    for record in reversed(rt.history):
        if shares.total() < total:
            shares[record.device] += math.prod(record.size)
    return ", ".join(f"{device} {items / total:.0%}" for device, items in sorted(shares.items()))


def _means(label: str, results: Sequence[Result]) -> str:
    same = statistics.geometric_mean(each.baseline_s / each.tandem_s for each in results)
    new = statistics.geometric_mean(each.baseline_s / each.new_arrays_s for each in results)
    locked = statistics.geometric_mean(each.locked_s / each.tandem_s for each in results)
    return f"geometric mean, {label}: {same:.2f}x; with new arrays {new:.2f}x; against plain, locked {locked:.2f}x"


def suite(rt: Runtime, plain: dict[str, Plain]) -> Iterator[str]:
    """The baseline is the better of the two plain programs."""
    small, large, parts = [], [], []
    everywhere = set(plain)
    for name, (least, _, most) in SIZES.items():
        parts += [Workload.load(name, params(name, n)) for n in (least, most)]
        small.append(measure(parts[-2], rt, plain, list(plain), "1 MiB"))
        large.append(measure(parts[-1], rt, plain, small[-1].contenders, "256 MiB"))
        everywhere &= set(small[-1].contenders)
        yield from (small[-1].line, large[-1].line)
    large.append(measure(Workload.together("batch", parts), rt, plain, sorted(everywhere or plain), "all 28"))
    yield large[-1].line
    for name, given in GRAPHS.items():
        kinds = measure(Workload.load(name, {}), rt, plain, list(plain), "").contenders
        large.append(measure(Workload.load(name, given), rt, plain, kinds, "graph"))
        yield large[-1].line
    yield _means("1 MiB", small)
    yield _means("256 MiB, the batch and the graphs", large)
    slow = [each.line.partition(":")[0] for each in small + large if each.tandem_s > 1.05 * each.baseline_s + 50e-6]
    yield f"slower than 1.05x the baseline plus 50 us: {'; '.join(slow) or 'none'}"


def _passes(workload: Workload, rt: Runtime, plain: dict[str, Plain], label: str) -> tuple[str, float, float]:
    """Also returns how many times faster Tandem is with the same arrays, and with new ones."""
    own, scratch, seconds = workload.copies(), workload.intermediates(rt), programs.SECONDS
    runs = {kind: plain[kind].prepare(workload, own, rt).run for kind in plain}
    if len(runs) > 1 and label != "1 MiB" and workload.name not in _STREAMING:
        del runs["cpu"]
    once_s = {kind: (run(), seconds_of(run))[1] for kind, run in runs.items()}
    contenders = [kind for kind in runs if once_s[kind] < 2 * min(once_s.values())]
    baselines = {kind: programs.passes(partial(runs.__getitem__, kind), seconds) for kind in contenders}
    run = workload.tandem(rt, scratch)
    same = programs.passes(lambda: run, seconds)
    where = _placement(rt, workload)
    new = programs.passes(lambda: workload.tandem(rt, workload.copies() | scratch), seconds)
    line = f"{workload.name}, {label}, ms: {programs.judged(same, baselines)}; {where}\n"
    line += f"  with new arrays: {programs.judged(new, baselines)}; {_placement(rt, workload)}"
    usual_s = min(map(statistics.median, baselines.values()))
    return line, usual_s / statistics.median(same), usual_s / statistics.median(new)


def _every_pass(rt: Runtime, plain: dict[str, Plain], label: str, workloads: Iterable[Workload]) -> Iterator[str]:
    gains = []
    for workload in workloads:
        line, *own = _passes(workload, rt, plain, label)
        gains.append(own)
        yield line
    same, new = map(statistics.geometric_mean, zip(*gains, strict=True))
    yield f"geometric mean, {label}: {same:.2f}x; with new arrays {new:.2f}x"


def small_passes(rt: Runtime, plain: dict[str, Plain]) -> Iterator[str]:
    workloads = (Workload.load(name, params(name, sizes[0])) for name, sizes in SIZES.items())
    return _every_pass(rt, plain, "1 MiB", workloads)


def large_passes(rt: Runtime, plain: dict[str, Plain]) -> Iterator[str]:
    given = {name: params(name, sizes[2]) for name, sizes in SIZES.items()} | GRAPHS
    return _every_pass(rt, plain, "large", (Workload.load(*pair) for pair in given.items()))


def tenfold(rt: Runtime, plain: dict[str, Plain]) -> Iterator[str]:
    """Ten times the suite's bytes, at sizes that are not round."""
    for name, n in (
        ("saxpy", 671_000_017),
        ("options", 671_000_017),
        ("convolution", 25_901),
        ("histogram", 671_000_017),
    ):
        workload = Workload.load(name, {"n": n})
        own, kinds = workload.copies(), list(plain) if name == "saxpy" else list(plain)[:1]
        runs = {kind: plain[kind].prepare(workload, own, rt).run for kind in kinds} | {"tandem": workload.tandem(rt)}
        first_s = seconds_of(runs["tandem"])
        workload.check(runs, dict.fromkeys(kinds, own))
        seconds = median_seconds(runs, rounds=3, each=1)
        yield f"{name}, 2.5 GiB: {versus(seconds)}; the first call {first_s * 1e3:.0f}; {_placement(rt, workload)}"


def between(rt: Runtime, plain: dict[str, Plain]) -> Iterator[str]:
    """Sizes outside the fixed suite."""
    for label, pick in (("64 KiB", 0), ("16 MiB", 1)):
        results = []
        for name, (least, middle, _) in SIZES.items():
            n = middle if pick else least * least // middle
            kinds = ["gpu"] if pick and name in ("matmul", "covariance", "nbody") and "gpu" in plain else list(plain)
            results.append(measure(Workload.load(name, params(name, n)), rt, plain, kinds, label))
            yield results[-1].line
        yield _means(label, results)
