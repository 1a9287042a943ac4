"""Random kernels, cut at random over devices with separate memories, against plain whole runs."""

import math
import random
from itertools import pairwise

import numpy as np
import pytest

from runtime import Runtime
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
def test_any_split_gives_the_whole_result_bit_for_bit(scattering, seed):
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
