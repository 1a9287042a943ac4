"""Tuning: how near a fifth of the trials gets to all of them, beside Kernel Tuner; and what online tuning gains."""

import contextlib
import importlib
import io
import json
import random
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.plain import Plain
from benchmarks.workload import KERNELS, Workload, seconds_of
from runtime import Runtime
from runtime.jobrun.setup import Setup
from runtime.tune.bench import Bench
from runtime.tune.results import Candidate, Trial
from runtime.tune.session import Session

# `n` on a GPU and on a CPU. Each kernel takes from a tenth of a millisecond to a few.
SIZES = {
    "saxpy": (48 << 20, 12 << 20),
    "options": (24 << 20, 192 << 10),
    "atax": (6144, 3072),
    "nbody": (24576, 3072),
    "spmv": (3 << 20, 768 << 10),
    "kmeans": (768 << 10, 96 << 10),
    "matmul": (1536, 288),
    "transpose": (6144, 2304),
    "convolution": (6144, 768),
    "mandelbrot": (3072, 192),
    "covariance": (1536, 96),
    "stencil": (384, 0),  # on PoCL, its 700 candidates take minutes to compile
}
STRATEGIES = ("bayes_opt", "genetic_algorithm", "random_sample")
_SEEDS = 3
_HOUR_S = 3600


def tuning_gpu(rt: Runtime, plain: dict[str, Plain]) -> Iterator[str]:
    yield from _tuning("gpu") if "gpu" in plain else ()


def tuning_cpu(rt: Runtime, plain: dict[str, Plain]) -> Iterator[str]:
    yield from _tuning("cpu")


def _tuning(kind: str) -> Iterator[str]:
    """All the choices are timed afresh, in turns, because the least of many noisy timings is flattered."""
    gains, gaps = [], defaultdict[str, list[float]](list)
    for name, sizes in SIZES.items():
        if not (n := sizes[kind == "cpu"]):
            continue
        setup = Setup(KERNELS / f"{name}.json", {"n": str(n)}, options={"devices": kind})
        start_s = time.perf_counter()
        quick = list(Session(setup, _HOUR_S, fresh=True).run())
        quick_s = time.perf_counter() - start_s
        bench = Bench(setup)
        for ours, full in zip(quick, Session(setup, _HOUR_S, lambda size: size, fresh=True).run(), strict=True):
            target, trials, count = full.target, full.result.trials, len(ours.result.trials)
            picks = {"default": [trials[0].candidate], "exhaustive": [full.result.best], "tandem": [ours.result.best]}
            for strategy in STRATEGIES if count < len(trials) else ():
                with contextlib.suppress(ImportError):
                    picks[strategy] = [_kernel_tuner(trials, count, strategy, seed) for seed in range(_SEEDS)]
            runners = list(dict.fromkeys(each for own in picks.values() for each in own))
            bench.prepare(target.subject, target.device)
            times = bench.race(target.device, runners, range(15, 15), 0)
            medians = dict(zip(runners, map(statistics.median, times), strict=True))
            seconds = {label: statistics.median(medians[each] for each in own) for label, own in picks.items()}
            gains.append(seconds["default"] / seconds["tandem"])
            ratios = {label: each / seconds["exhaustive"] for label, each in seconds.items() if label != "exhaustive"}
            for label, ratio in ratios.items() if count < len(trials) else ():
                gaps[label].append(ratio)
            yield (
                f"{ours.result.kernel}, {kind}: {count} of {len(trials)} in {quick_s:.1f} s; {ours.result.best}; "
                f"default {seconds['default'] * 1e3:.3f} ms, gain {gains[-1]:.2f}x; over the exhaustive best "
                f"({full.result.best}): {', '.join(f'{label} {ratio:.2f}' for label, ratio in ratios.items())}"
            )
    mean = statistics.geometric_mean(gains)
    yield f"gain, {kind}: geometric mean {mean:.2f}x, from {min(gains):.2f}x to {max(gains):.2f}x"
    for label, own in gaps.items():
        within = f"within 5% on {sum(each <= 1.05 for each in own)} of {len(own)}"
        yield f"{label}, {kind}: {within}; geometric mean {statistics.geometric_mean(own):.3f}, worst {max(own):.2f}"


def _kernel_tuner(trials: Sequence[Trial], count: int, strategy: str, seed: int) -> Candidate:
    """Its choice after `count` trials, in its simulation mode, which looks up the exhaustive search's timings."""
    tuner: Any = importlib.import_module("kernel_tuner")
    names = ["x", "y", "z", "coarsen"]
    timed = {(*(*(t.candidate.local or ()), 0, 0, 0)[:3], t.candidate.coarsen): t for t in trials if t.seconds}
    values = {name: sorted({key[index] for key in timed}) for index, name in enumerate(names)}
    overheads = {
        "compile_time": 0,
        "verification_time": 0,
        "benchmark_time": 0,
        "strategy_time": 0,
        "framework_time": 0,
    }
    cache = {
        ",".join(map(str, key)): dict(zip(names, key, strict=True)) | {"time": 1e3 * (each.seconds or 0)} | overheads
        for key, each in timed.items()
    }
    header = {"device_name": "recorded", "kernel_name": "k", "problem_size": [1], "objective": "time"}

    def is_candidate(x: int, y: int, z: int, coarsen: int) -> bool:
        return (x, y, z, coarsen) in timed

    random.seed(seed)
    np.random.seed(seed)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        path = Path(folder, "cache.json")
        path.write_text(json.dumps(header | {"tune_params_keys": names, "tune_params": values, "cache": cache}))
        options = {"max_fevals": count} | ({"popsize": min(20, count // 2)} if strategy != "random_sample" else {})
        found, _ = tuner.tune_kernel(
            "k", "__kernel void k() {}", 1, [], values, lang="OpenCL", quiet=True,
            restrictions=is_candidate,
            strategy=strategy, strategy_options=options, cache=str(path), simulation_mode=True,
        )  # fmt: skip
    best = min(found, key=lambda result: result["time"])
    return timed[tuple(best[name] for name in names)].candidate


def online(rt: Runtime, plain: dict[str, Plain]) -> Iterator[str]:
    """A launch repeated on `rt.array`s in two Runtimes by turns, one of which does not tune."""
    cases = [("gpu", "atax", 5120, 2), ("gpu", "options", 20 << 20, 2), ("cpu", "mandelbrot", 320, 12)]
    for kind, name, n, seconds in (case for case in cases if case[0] in plain):
        workload = Workload.load(name, {"n": n})
        workload.steps = workload.steps[:1] * 50
        with Runtime(devices=kind) as tuned, Runtime(devices=kind, tuning=False) as untuned:
            runs = [
                workload.tandem(each, {k: each.array(v) for k, v in workload.arrays.items()})
                for each in (tuned, untuned)
            ]
            for run in runs:
                run()
            laps: list[list[float]] = []
            while sum(lap[1] for lap in laps) < seconds:
                laps.append(list(map(seconds_of, runs)))
        late = statistics.median(b / a for a, b in laps[-len(laps) // 5 :])
        overall = sum(b for _, b in laps) / sum(a for a, _ in laps)
        yield f"online, {name}, {kind}: over {seconds} s {overall:.3f}x, trials included; at the end {late:.3f}x"
