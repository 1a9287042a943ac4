"""Every operation on boxes and on valid ranges, against plain sets of bytes."""

import itertools
import random

import numpy as np
import pytest

from runtime.access import boxes
from runtime.access.boxes import Box
from runtime.devices import copies
from runtime.plan import validity
from runtime.plan.validity import HOME, Validity
from tests import generate

CASES = 1500
seeds = pytest.mark.parametrize("seed", range(2 * generate.ROUNDS))


def listed(start, width, steps):
    counts = [range(0, stride * count, stride) for stride, count in steps]
    return [start + sum(each) for each in itertools.product(*reversed(counts), range(width))]


def held(*region):
    return {byte for box in region for byte in listed(*box)}


def can_be_copied(box):
    """As one OpenCL rectangle: rows that do not touch, and planes a whole number of rows apart."""
    pitch, extent = 1, box.width
    for stride, count in box.steps:
        if stride % pitch or stride < extent or count < 2:
            return False
        pitch, extent = stride, stride * count
    return box.width > 0 and len(box.steps) <= 2


def random_box(rng):
    width, steps = rng.randint(1, 4), []
    if rng.random() < 0.85:
        steps.append((width + rng.randint(1, 5), rng.randint(2, 4)))
        if rng.random() < 0.6:
            steps.append((steps[0][0] * (steps[0][1] + rng.randint(1, 2)), rng.randint(2, 3)))
    return Box(rng.randint(0, 40), width, tuple(steps))


def random_region(rng):
    """Like a kernel's accesses: most are another one moved a little, or have one of its strides."""
    region = [random_box(rng)]
    for _ in range(rng.randint(0, 5)):
        like = rng.choice(region)
        start = max(0, like.start + rng.choice([-1, 1]) * rng.choice([like.width, rng.randint(0, 12)]))
        steps = rng.choice([like.steps, like.steps, like.steps[1:], like.steps[:1]])
        region.append(random_box(rng) if rng.random() < 0.15 else Box(start, like.width, steps))
    return region


def test_a_box_before_a_fused_pair_is_kept():
    column, pair = Box(0, 4, ((32, 64),)), [Box(start, 4, ((8, 3), (32, 64))) for start in (8, 12)]
    assert held(*boxes.union([column, *pair])) == held(column, *pair)


@seeds
def test_operations_on_a_region(seed):
    rng = random.Random(seed)
    for _ in range(CASES):
        region, other = random_region(rng), random_region(rng)
        everything, joined, covering = held(*region), boxes.union(region), boxes.cover(region)
        assert held(*joined) == everything and len(joined) <= len(region), region
        assert held(*covering) >= everything and boxes.hull(covering) == boxes.hull(region), region
        assert all(map(can_be_copied, joined + covering)), region
        assert held(boxes.hull(region)) == set(range(min(everything), max(everything) + 1))
        assert boxes.total_bytes(region) == sum(len(held(box)) for box in region)
        assert not boxes.contains(region, other[0]) or held(other[0]) <= everything
        assert not boxes.apart(region, other) or everything.isdisjoint(held(*other)), (region, other)


@seeds
def test_operations_on_a_box(seed):
    rng, memory, told_apart = random.Random(seed), np.arange(1024).astype(np.uint8), 0
    for _ in range(CASES):
        box, *others = random_region(rng)
        own, (low, high) = listed(*box), sorted(rng.randint(0, box.stop + 4) for _ in range(2))
        assert (box.nbytes, box.stop) == (len(set(own)), max(own) + 1)
        assert held(box.shifted(7)) == {byte + 7 for byte in own}
        assert held(box.repeated(1000, 2)) == {*own, *(byte + 1000 for byte in own)}
        assert held(box.aligned(8)) == set(range(min(own) // 8 * 8, max(own) // 8 * 8 + 8))
        parts = box.clipped(low, high)
        assert sorted(byte for part in parts for byte in listed(*part)) == [b for b in own if low <= b < high]
        blocks = list(box.blocks(limit := rng.randint(1, 20)))
        assert [byte for block in blocks for byte in listed(*block)] == own
        assert max(block.nbytes for block in blocks) <= limit and all(map(can_be_copied, parts + blocks))
        assert copies.view(memory, box).tobytes() == memory[own].tobytes()
        assert listed(*copies.packed(box)) == list(range(len(own)))
        for other in others:
            if boxes.disjoint(box, other):
                assert held(box).isdisjoint(held(other)), (box, other)
                told_apart += box.start < other.stop and other.start < box.stop
    assert told_apart > CASES // 10


@seeds
def test_a_sweep_holds_every_sum_and_says_whether_it_holds_more(seed):
    rng = random.Random(seed)
    for _ in range(CASES):
        steps = [
            (rng.choice([1, 2, 3, 4, 6, 8, 12, 24, 25, 48, 96]), rng.randint(1, 4)) for _ in range(rng.randint(0, 4))
        ]
        start, width = rng.randint(-9, 9), rng.randint(1, 4)
        box, exact = boxes.sweep(start, width, steps)
        sums = set(listed(start, width, steps))
        assert held(box) == sums if exact else held(box) >= sums, (width, steps)
        assert can_be_copied(box) and (box.start, box.stop) == (start, max(sums) + 1)


def within(ranges):
    """They must be in order, with gaps between them."""
    ends = [end for each in ranges for end in each]
    assert all(a < b for a, b in itertools.pairwise(ends)), ranges
    return {byte for start, stop in ranges for byte in range(start, stop)}


def random_ranges(rng):
    given = [sorted(rng.randint(0, 40) for _ in range(2)) for _ in range(rng.randint(0, 3))]
    given = [(start, min(stop, start + rng.choice([3, 40]))) for start, stop in given]
    ranges = validity.merged(given)
    assert within(ranges) == {byte for each in given for byte in range(*each)}
    return ranges


@seeds
def test_operations_on_ranges(seed):
    rng = random.Random(seed)
    for _ in range(CASES):
        first, second, region = random_ranges(rng), random_ranges(rng), random_region(rng)
        assert within(validity.without(first, second)) == within(first) - within(second)
        assert within(validity.shared(first, second)) == within(first) & within(second)
        assert validity.length(first) == len(within(first))
        assert within(validity.spanned(region)) == {byte for box in region for byte in range(box.start, box.stop)}


@seeds
def test_validity_follows_copies_and_writes(seed):
    rng, valid = random.Random(seed), Validity({HOME: ((0, 40),)})
    model = {HOME: set(range(40)), "gpu0": set(), "gpu1": set()}
    for _ in range(CASES):
        place, ranges = rng.choice(list(model)), random_ranges(rng)
        assert within(valid.missing(place, ranges)) == within(ranges) - model[place]
        away = [(source, within(part)) for source, part in valid.away(ranges)]
        assert sorted(byte for _, part in away for byte in part) == sorted(within(ranges) - model[HOME])
        assert all(part <= model[source] for source, part in away)
        if rng.random() < 0.5:
            valid.written(place, ranges)
            model = {each: had - within(ranges) for each, had in model.items()}
        else:
            valid.copied(place, ranges)
        model[place] |= within(ranges)
        assert {each: within(valid.places.get(each, ())) for each in model} == model
