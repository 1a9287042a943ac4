"""Random kernels, cut at random over devices with separate memories, against plain whole runs."""

import math
import random
from itertools import pairwise

import numpy as np
import pytest

from runtime import Runtime
from runtime.plan.calls import Setting
from runtime.plan.variants import Launches, coarsened, variant
from schedulers import Placement
from tests import generate, plain

KERNELS = 6


class Scatter:
    """Cuts each task at random places and deals the parts out at random."""

    def __init__(self):
        self.random = random.Random(0)

    def __call__(self, view):
        for task in view.ready:
            cuts = sorted({0, task.groups, *(self.random.randint(0, task.groups) for _ in range(4))})
            devices = [device for device in view.devices if device.id in task.devices]
            for start, stop in pairwise(cuts):
                yield Placement(task, start, stop, self.random.choice(devices))


@pytest.fixture(scope="module")
def scattering():
    selector = Scatter()
    with Runtime(selector, standin_gpu=2) as runtime:
        yield runtime, selector


@pytest.mark.parametrize("seed", range(3 * generate.ROUNDS))
def test_any_split_gives_the_whole_result_bit_for_bit(scattering, seed, invariants):
    rt, selector = scattering
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    selector.random.seed(seed)
    chunks = 0
    for _ in range(KERNELS):
        size, local, offset = generate.launch(rng)
        text, count, cells = generate.race_free(rng, "k", size)
        kernel = rt.kernel(generate.HELPERS + text, "k")
        for _ in range(4):
            source, out = (numbers.integers(0, 2**32, n, np.uint32) for n in (math.prod(size), count * cells))
            order, data = numbers.permutation(count).astype(np.int32), numbers.integers(-20, 20, 8, np.int32)
            args = [source, out, order, data, rng.randint(0, 14), rng.randint(-4, 40)]
            expected = plain.run(generate.HELPERS + text, "k", size, local, args, offset)[1]
            task = kernel(size, local, *args, global_offset=offset)
            task.result()
            np.testing.assert_array_equal(out, expected, f"{text}\n{size} {local} {offset} {args[4:]}")
            assert sum(math.prod(record.size) for record in task.history) == math.prod(size)
            chunks += len(task.history)
    assert chunks > 4 * KERNELS


def coarsening(rng, layout, device):
    group = rng.choice([None, tuple(rng.choice([1, 2, 4, 6]) for _ in layout.grid.size)])
    return coarsened(layout, device.id, device.traits, group, rng.choice([1, 2, 3, 8]))


def jamming(rng, layout, device):
    factors = [[f for f in (1, 2, 3, 4) if not (layout.tied and width % f)] for width in layout.grid.local]
    wish = Setting(None, (*map(rng.choice, factors[:2]), 1, 1)[:3], True, rng.random() < 0.5)
    return variant(Launches.of(layout), device.id, device.traits._replace(lock_step=rng.random() < 0.5), wish)


@pytest.mark.parametrize("seed", range(3 * generate.ROUNDS))
@pytest.mark.parametrize("rewriting", [coarsening, jamming])
def test_any_rewriting_gives_the_same_whole_or_split(scattering, rewriting, seed, invariants):
    rt, selector = scattering
    rng, numbers, tried = random.Random(seed), np.random.default_rng(seed), 0
    selector.random.seed(seed)
    while tried < KERNELS:
        size, local, offset = generate.launch(rng)
        text, count, cells = generate.race_free(rng, "k", size)
        kernel = rt.kernel(generate.HELPERS + text, "k")
        source, out = (numbers.integers(0, 2**32, n, np.uint32) for n in (math.prod(size), count * cells))
        order, data = numbers.permutation(count).astype(np.int32), numbers.integers(-20, 20, 8, np.int32)
        args = [source, out, order, data, rng.randint(0, 14), rng.randint(-4, 40)]
        shape = kernel.checker.check(size, local, args, offset, None, None).shape
        if shape.layout.tied if rewriting is coarsening else shape.layout.whole_reason:
            continue
        for device in rt.hardware:
            setting, obstacle = rewriting(rng, shape.layout, device)
            assert setting, f"{obstacle}\n{text}"
            shape.tuning.settings[device.id] = setting
        settings, tried = dict(shape.tuning.settings), tried + 1
        expected = plain.run(generate.HELPERS + text, "k", size, local, args, offset)[1]
        kernel(size, local, *args, global_offset=offset).result()
        np.testing.assert_array_equal(out, expected, f"{text}\n{size} {local} {offset} {args[4:]} {settings}")
        assert shape.tuning.settings == settings


AWKWARD = """
typedef struct { int add; } Step;
#define ID(d) get_global_id(d)
int index_of(void) { return (ID(1) - get_global_offset(1)) * get_global_size(0) + ID(0) - get_global_offset(0); }
__kernel void k(__global int out[], Step step, int n, __constant int *restrict table) {
    if (index_of() % 5 == 0) return;
    out += index_of();
    while (n-- > 0) *out += step.add++ + table[ID(0) % 2] * ID(1);
}"""


@pytest.mark.parametrize("coarsen", [3, {"cpu": 64, "gpu": 2}])
@pytest.mark.parametrize("size", [(1000, 1), (37, 53)])
def test_coarsening_keeps_returns_helpers_and_changed_parameters_apart(rt, coarsen, size):
    kernel, out = rt.kernel(AWKWARD, "k", coarsen=coarsen), np.zeros(size[::-1], np.int32)
    args = out, {"add": 0}, 2, np.int32([1, 3])
    assert not kernel.checker.check(size, None, args, (5, 2), None, None).shape.tuning.uncoarsened
    for add, partition in enumerate([0, 10, 5, 0, 0, 10, 10]):
        out[...] = 0
        kernel(size, None, out, {"add": add}, 2, np.int32([1, 3]), global_offset=(5, 2), partition=partition).result()
        y, x = np.indices(out.shape)
        wanted = (2 * add + 1 + 2 * np.where((x + 5) % 2, 3, 1) * (y + 2)) * ((y * size[0] + x) % 5 != 0)
        np.testing.assert_array_equal(out, wanted)
