"""What recording costs, and how well the cost model predicts."""

import math
import statistics
import time
from collections.abc import Iterator
from unittest import mock

from benchmarks.plain import Plain
from benchmarks.suite import SIZES, params
from benchmarks.workload import Run, Workload, seconds_of
from runtime import Runtime
from runtime.job.model import Step

_TRAINED, _BETWEEN = (0, 4, 8, 12), (1.3, 2.6, 5.4, 6.7, 9.2, 10.5)  # half-doublings of the bytes
_LONGEST_S = 0.02  # no size is trained beyond the first that takes this long


def recording(rt: Runtime, plain: dict[str, Plain]) -> Iterator[str]:
    """With every launch timed and learned from, against none. Each is on its own Runtime, and they take turns."""
    for kind in plain:
        with Runtime(devices=kind, tuning=False) as on, Runtime(devices=kind, tuning=False) as off:
            workload, kernel_s = _about_a_millisecond(on)
            step, on.session.executor.always_timed = workload.steps[0], True
            for label, count in (("50 launches, then a wait", 50), ("each launch waited for", 1)):
                workload.steps = [step] * count
                timed, untimed = (_resident(workload, each) for each in (on, off))
                ratios = []
                for _ in range(40):
                    timed_s = statistics.median(seconds_of(timed) for _ in range(50 // count))
                    with mock.patch("runtime.execute.executor._TIMED_S", math.inf):
                        ratios.append(timed_s / statistics.median(seconds_of(untimed) for _ in range(50 // count)))
                assert on.history[-1].phases and not off.history[-1].phases
                cost = statistics.median(ratios) - 1
                yield f"recording, {kind}, kernels of {kernel_s * 1e3:.2f} ms, {label}: {cost:+.1%}"


def _resident(workload: Workload, rt: Runtime) -> Run:
    return workload.tandem(rt, {name: rt.array(array) for name, array in workload.arrays.items()})


def _about_a_millisecond(rt: Runtime) -> tuple[Workload, float]:
    n = 256
    while (seconds := _kernel_s(workload := Workload.load("nbody", {"n": n}), rt)[0]) < 1e-3:
        n = 256 * math.ceil(n / 256 * min(2, max(1.05, (1e-3 / seconds) ** 0.5)))
    return workload, seconds


def _kernel_s(workload: Workload, rt: Runtime) -> list[float]:
    """Of each step: the median of the runs after the first."""
    rt.session.executor.always_timed = True
    run, laps, start_s = _resident(workload, rt), list[list[float]](), time.perf_counter()
    while len(laps) < 6 or (len(laps) < 16 and time.perf_counter() < start_s + 0.1):
        run()
        records = sorted(rt.history[-len(workload.steps) :], key=lambda record: record.task)
        laps.append([record.phases["kernel"].busy_s for record in records])
    return [statistics.median(each) for each in zip(*laps[1:], strict=True)]


def _predicted_s(workload: Workload, step: Step, rt: Runtime) -> float:
    args = workload.arguments(step, workload.arrays)
    request = rt.kernel(step.source, step.name).checker.check(step.size, step.local, args, None, None, None)
    return request.shape.timing.seconds(rt.devices[0].id, 1, False)


def prediction(rt: Runtime, plain: dict[str, Plain]) -> Iterator[str]:
    """Trained at sizes four times apart. Every prediction is made before any of the other sizes has run."""
    for kind in plain:
        errors: dict[str, list[float]] = {"between": [], "beyond": []}
        noise, long = list[float](), list[float]()
        with Runtime(devices=kind, tuning=False) as fresh:
            for name, (least, middle, _) in SIZES.items():
                sizes = {
                    at: params(name, round(least * (middle / least) ** (at / 8))) for at in (*range(15), *_BETWEEN)
                }
                for top in _TRAINED:
                    if max(_kernel_s(Workload.load(name, sizes[top]), fresh)) > _LONGEST_S and top:
                        break
                unseen = {at: Workload.load(name, sizes[at]) for at in (*(a for a in _BETWEEN if a < top), top + 2)}
                guesses = {at: [_predicted_s(each, step, fresh) for step in each.steps] for at, each in unseen.items()}
                truths = {at: _kernel_s(workload, fresh) for at, workload in unseen.items()}
                for at, workload in unseen.items():
                    errors["beyond" if at > top else "between"] += _errors(guesses[at], truths[at])
                    long += [e for e, s in zip(_errors(guesses[at], truths[at]), truths[at], strict=True) if s >= 1e-3]
                    noise += _errors(_kernel_s(workload, fresh), truths[at])
        errors |= {"all": errors["between"] + errors["beyond"], "kernels of 1 ms or more": long}
        medians = ", ".join(f"{label} {statistics.median(own):.1%} ({len(own)})" for label, own in errors.items())
        worst = f"nine in ten under {statistics.quantiles(errors['all'], n=10)[-1]:.0%}"
        yield f"cost model, {kind}: median error {medians}; {worst}; of timing again {statistics.median(noise):.1%}"


def _errors(guesses: list[float], truths: list[float]) -> list[float]:
    return [abs(guess / true - 1) for guess, true in zip(guesses, truths, strict=True)]
