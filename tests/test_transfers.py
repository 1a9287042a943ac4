"""Boxes of bytes: their algebra, and copying them to a device and back."""

from itertools import chain

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime.access.boxes import Box, cover, disjoint, span, sweep, union
from runtime.devices import transfers

steps = st.lists(st.tuples(st.sampled_from([1, 2, 3, 4, 8, 12, 16, 48, 96, 100, 384]), st.integers(1, 5)), max_size=4)
sweeps = st.tuples(st.integers(0, 400), st.integers(1, 12), steps)
boxes = sweeps.map(lambda arguments: sweep(*arguments)[0])


def members(*given_boxes):
    found = set()
    for start, width, repeats in given_boxes:
        offsets = set(range(start, start + width))
        for stride, count in repeats:
            offsets = {offset + stride * index for offset in offsets for index in range(count)}
        found |= offsets
    return found


@settings(max_examples=400)
@given(sweeps)
def test_a_sweep_holds_every_sum_once(arguments):
    box, exact = sweep(*arguments)
    assert members(box) >= members(arguments)
    assert not exact or members(box) == members(arguments)
    assert len(members(box)) == box.nbytes
    assert len(box.steps) <= 2


@given(boxes, st.integers(0, 900), st.integers(0, 900), st.integers(1, 50))
def test_clipping_and_blocks_keep_exactly_their_bytes(box, low, high, limit):
    assert members(*box.clipped(low, high)) == {offset for offset in members(box) if low <= offset < high}
    blocks = list(box.blocks(limit))
    assert [offset for block in blocks for offset in sorted(members(block))] == sorted(members(box))
    assert max(block.nbytes for block in blocks) <= limit


@settings(max_examples=400)
@given(boxes, boxes, st.integers(0, 12))
def test_set_operations_are_sound(a, b, shift):
    assert not disjoint(a, b) or not members(a) & members(b)
    assert members(*union([a, b, a.shifted(shift)])) == members(a, b, a.shifted(shift))
    assert members(*cover([a, b])) >= members(a, b)


def test_columns_of_a_matrix_are_disjoint():
    assert disjoint(Box(0, 40, ((100, 9),)), Box(40, 60, ((100, 9),)))


@pytest.mark.parametrize("staged", [False, True])
@given(box=boxes, first_byte=st.sampled_from([0, 128]))
def test_a_box_reaches_the_device_and_comes_back(rt, staged, box, first_byte):
    resources = rt.hardware[0].resources
    box = box.shifted(first_byte)
    inside = sorted(members(box))
    source = np.random.default_rng(0).integers(1, 256, box.stop, np.uint8)
    expected = np.zeros_like(source)
    expected[inside] = source[inside]
    buffer = resources.buffers.take(box.stop - first_byte)

    def copy(host, region, upload):
        blocks = resources.staging.blocks(0, first_byte, host, (region,), staged)
        resources.sender.announce(blocks if upload else [])
        events = [resources.sender.send(resources.up, buffer, block) for block in blocks if upload]
        reads, jobs = resources.receiver.receive(resources.down, {0: buffer}, [] if upload else blocks)
        for waitable in chain(jobs, reads, *events):
            waitable.wait()
        return host

    with pytest.MonkeyPatch.context() as patch:
        resources.staging.warm()
        patch.setattr(transfers, "SLOT_BYTES", 40)
        everything = span(first_byte, box.stop)
        copy(np.zeros_like(source), everything, upload=True)
        copy(source, box, upload=True)
        np.testing.assert_array_equal(copy(np.zeros_like(source), everything, upload=False), expected)
        copy(source, everything, upload=True)
        np.testing.assert_array_equal(copy(np.zeros_like(source), box, upload=False), expected)
    resources.buffers.give(buffer)
