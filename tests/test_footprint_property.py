"""The analysis against what random kernels really touch."""

import random

import numpy as np
import pytest

from runtime.access.cached import analyse
from runtime.access.footprint import Footprint
from runtime.access.grid import Grid
from runtime.access.source import load_source
from tests import generate, plain

CELLS, KERNELS = 600, 25
SIGNATURE = "__global uchar *out, __global const int *data, int p, int q"
# Marks only for the work-items in a chunk, and notes an index out of bounds in the last cell.
TRACING = f"""
#define INSIDE(d) (get_global_id(d) - get_global_offset(d) - chunk[2 * d] < chunk[2 * d + 1] - chunk[2 * d])
#define TOUCH(i) {{ uint at = (i) + 20; if (INSIDE(0) && INSIDE(1) && INSIDE(2)) out[min(at, {CELLS}u)] = 1; }}
"""


def cells(boxes):
    marked = np.zeros(CELLS, bool)
    for box in boxes:
        offsets = np.arange(box.width) + box.start
        for stride, count in box.steps:
            offsets = np.add.outer(np.arange(count) * stride, offsets)
        marked[offsets] = True
    return marked


@pytest.mark.parametrize("seed", range(4 * generate.ROUNDS))
def test_regions_hold_every_access_and_sure_regions_hold_nothing_else(seed):
    rng = random.Random(seed)
    launches = [generate.launch(rng) for _ in range(KERNELS)]
    bodies = [generate.arbitrary(rng, len(size)) for size, _, _ in launches]
    traced = generate.HELPERS + TRACING
    traced += "".join(f"__kernel void k{i}({SIGNATURE}, __global int *chunk) {{ {b} }}\n" for i, b in enumerate(bodies))
    sure_cells = 0
    for index, (body, (size, local, offset)) in enumerate(zip(bodies, launches, strict=True)):
        text = f"{generate.HELPERS}#define TOUCH(i) out[(i) + 20] = 1\n__kernel void k({SIGNATURE}) {{ {body} }}"
        summary = analyse((load_source(text).text, (), ()), "k").summary
        assert summary.understood, summary.whole_reason
        for _ in range(4):
            p, q = rng.randint(0, 14), rng.randint(-4, 40)
            data = np.array([rng.randint(-20, 20) for _ in range(8)], np.int32)
            scalars = {2: np.int32(p).tobytes(), 3: np.int32(q).tobytes()}
            grid = Grid(size, local, offset)
            footprint = Footprint(summary, grid, scalars, {0: CELLS, 1: data.nbytes})
            for chunk in [grid.whole, *(random_chunk(rng, size, local) for _ in range(3))]:
                bounds = np.array([*chunk, (0, 1), (0, 1)], np.int32)
                args = [np.zeros(CELLS + 1, np.uint8), data, p, q, bounds]
                actual = plain.run(traced, f"k{index}", size, local, args, offset)[0].astype(bool)
                touches = [touch for touch in footprint.touches(chunk) if touch.access.param == 0]
                sure = cells(touch.box for touch in touches if touch.sure)
                case = f"{body}\n{grid} {chunk} p={p} q={q} {[touch[1:] for touch in touches]}"
                assert not (actual[:CELLS] & ~cells(touch.box for touch in touches)).any(), case
                assert not (sure & ~actual[:CELLS]).any(), case
                assert chunk != grid.whole or actual[CELLS] or not footprint.overrun(), case
                sure_cells += sure.sum()
    assert sure_cells > 0


@pytest.mark.parametrize("seed", range(2 * generate.ROUNDS))
def test_bounds_proven_for_a_range_of_launches_hold_for_each(seed):
    rng, proven, sizes = random.Random(seed), 0, {0: 90, 1: 32}
    for _ in range(2 * KERNELS):
        size, local, offset = generate.launch(rng)
        body = generate.arbitrary(rng, len(size))
        text = f"{generate.HELPERS}#define TOUCH(i) out[(i) + 20] = 1\n__kernel void k({SIGNATURE}) {{ {body} }}"
        summary = analyse((load_source(text).text, (), ()), "k").summary
        provable = {access for access in summary.accesses if not summary.follows_data(access)}
        spread = Footprint(
            summary, Grid(size, local, offset), {2: (0, 9), 3: (-4, 20)}, sizes, Grid(local, local, offset)
        )
        for _ in range(8 * spread.stays_inside(provable)):
            part = tuple(width * rng.randint(1, total // width) for total, width in zip(size, local, strict=True))
            scalars = {2: np.int32(rng.randint(0, 9)).tobytes(), 3: np.int32(rng.randint(-4, 20)).tobytes()}
            overrun = Footprint(summary, Grid(part, local, offset), scalars, sizes).overrun()
            assert not (overrun and overrun.access in provable), body
            proven += any(access.param == 0 for access in provable)
    assert proven


def random_chunk(rng, size, local):
    ranges = (sorted(rng.sample(range(total // width + 1), 2)) for total, width in zip(size, local, strict=True))
    return tuple((start * width, stop * width) for (start, stop), width in zip(ranges, local, strict=True))
