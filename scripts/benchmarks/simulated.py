"""`eft` beside textbook HEFT and `lookahead`, over seeded random graphs. It needs no hardware."""

import statistics
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

from benchmarks.plain import Plain
from runtime import Runtime
from runtime.simulate.compare import Comparison, compare
from runtime.simulate.layered import layered_graph
from runtime.simulate.model import Machine

_NAMES, _GRAPHS = ("eft", "heft", "lookahead"), 200


def _one(machine: str, splittable: bool, seed: int) -> Comparison:
    return compare([layered_graph(seed, splittable)], Machine.parse(machine), _NAMES, {})


def simulated(rt: Runtime, plain: dict[str, Plain]) -> Iterator[str]:
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        for machine, splittable in (
            ("gpu:4,cpu:2", True),
            ("gpu,cpu", True),
            ("gpu:4,cpu:2", False),
            ("gpu,cpu", False),
        ):
            results = list(pool.map(partial(_one, machine, splittable), range(_GRAPHS), chunksize=4))
            medians = {name: statistics.median(each.median_s(name) for each in results) for name in _NAMES}
            medians["heft's own plan"] = statistics.median(each.heft_planned_s[0] for each in results)
            medians["the bound"] = statistics.median(each.bounds_s[0] for each in results)
            eft_s = medians.pop("eft")
            ratios = ", ".join(f"{eft_s / seconds:.2f} of {name}" for name, seconds in medians.items())
            yield f"{machine}{'' if splittable else ', unsplit'}: eft {eft_s * 1e3:.0f} ms, {ratios}"
