"""Compares a buffer with what a whole run left in it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime.job.model import Buffer

# By the bytes of a float. Devices round their mathematics differently, and long sums add that up.
_RTOL = {2: 1e-2, 4: 1e-4, 8: 1e-10}
_BLOCK = 1 << 20


@dataclass(frozen=True)
class Comparison:
    buffer: str
    passed: bool
    mismatches: int
    elements: int
    example: str = ""  # the first mismatch


def compare(buffer: Buffer, actual: NDArray[Any], expected: NDArray[Any]) -> Comparison:
    got, wanted = actual.reshape(-1), expected.reshape(-1)
    blocks = [slice(start, start + _BLOCK) for start in range(0, got.size, _BLOCK)]
    floating = got.dtype.kind in "fc"
    rtol, atol = buffer.tolerance.rtol, buffer.tolerance.atol
    if rtol is None:
        rtol = _RTOL[got.real.itemsize] if floating else 0
    if atol is None and floating:
        # Where terms cancel, the error follows the size of the terms, not of the result.
        atol = (
            rtol
            / 10
            * max((float(np.abs(wanted[b]).max(initial=0, where=np.isfinite(wanted[b]))) for b in blocks), default=0)
        )
    mismatches, example = 0, ""
    for block in blocks:
        if floating or rtol or atol:
            wrong = ~np.isclose(got[block], wanted[block], rtol, atol or 0, equal_nan=True)
        else:
            wrong = got[block] != wanted[block]
        mismatches += int(wrong.sum())
        if mismatches and not example:
            first = block.start + int(wrong.argmax())
            index = [int(each) for each in np.unravel_index(first, actual.shape)]
            example = f"{buffer.name}{index} is {got[first]}, not {wanted[first]}"
    return Comparison(buffer.name, mismatches <= buffer.tolerance.mismatches * got.size, mismatches, got.size, example)
