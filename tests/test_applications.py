"""The bundled applications against NumPy."""

import sys

import numpy as np
import pytest

from tests.conftest import ROOT

sys.path.append(str(ROOT / "scripts"))
from benchmarks import applications
from benchmarks.applications import noise
from benchmarks.hosts import ByTandem


def shifted(image, dx, dy, mode):
    return np.pad(image, 2, mode)[2 + dy :, 2 + dx :][: image.shape[0], : image.shape[1]]


def gradients(n):
    line = 2 * np.eye(n) - np.eye(n, k=1) - np.eye(n, k=-1)
    return np.linalg.solve(np.kron(line, np.eye(n)) + np.kron(np.eye(n), line) + 0.1 * np.eye(n * n), noise(n * n))


def edges(width, height, count):
    grey = (256 * noise(height, width, 4, seed=count - 1)).astype(np.uint8) @ [0.299, 0.587, 0.114, 0] / 255
    bell = dict(zip(range(-2, 3), np.array([1, 4, 6, 4, 1]) / 16, strict=True))
    soft = sum(a * b * shifted(grey, dx, dy, "edge") for dx, a in bell.items() for dy, b in bell.items())
    around = [(dx, dy, shifted(soft, dx, dy, "edge")) for dx in (-1, 0, 1) for dy in (-1, 0, 1)]
    across = sum(dx * (2 - abs(dy)) * each for dx, dy, each in around)
    down = sum(dy * (2 - abs(dx)) * each for dx, dy, each in around)
    return 255 * (np.hypot(across, down) > 0.25)


def fdtd(n, steps):
    ex, ey, hz = (noise(n, n, seed=seed).astype(float) for seed in range(3))
    for ey[0] in noise(steps):
        ey[1:] -= 0.5 * np.diff(hz, axis=0)
        ex[:, 1:] -= 0.5 * np.diff(hz, axis=1)
        hz[:-1, :-1] -= 0.7 * (np.diff(ex, axis=1)[:-1] + np.diff(ey, axis=0)[:, :-1])
    return hz


def lattice(n, steps):
    ways = [(0, 0), (1, 0), (0, 1), (-1, 0), (0, -1), (1, 1), (-1, 1), (-1, -1), (1, -1)]
    weights = np.array([4 / 9 / 4 ** (x * x + y * y) for x, y in ways])[:, None, None]
    f, (y, x) = 0.1 + 0.02 * noise(9, n, n).astype(float), np.indices((n, n))
    for _ in range(steps):
        speed = np.tensordot(np.transpose(ways), f, 1) / f.sum(0)
        along = np.tensordot(ways, speed, 1)
        g = f + 1.2 * (weights * f.sum(0) * (1 + 3 * along + 4.5 * along**2 - 1.5 * (speed**2).sum(0)) - f)
        g = np.where(np.hypot(x - n / 3, y - n / 2) < n / 8, f[[ways.index((-a, -b)) for a, b in ways]], g)
        f = np.array([np.roll(plane, way, (1, 0)) for plane, way in zip(g, ways, strict=True)])
    return f


def network(rows, widths):
    values = noise(rows, widths[0])
    for outputs in widths[1:]:
        inputs = values.shape[1]
        values = np.maximum(values, 0) @ ((noise(inputs, outputs, seed=inputs) - 0.5) / inputs**0.5) + noise(outputs)
    return values


def calibration(count):
    level = (noise(count) - 0.1 * noise(count, seed=1)) / (0.8 + 0.4 * noise(count, seed=2))
    level = np.clip(1.7 * (level + 0.03 * level**2) + 0.05, 0, 1.5)
    return 0.7 * np.sqrt(level) + 0.3 * level


SIZES = {
    gradients: {"n": 19},
    edges: {"width": 53, "height": 31, "count": 2},
    fdtd: {"n": 37, "steps": 9},
    lattice: {"n": 21, "steps": 5},
    network: {"rows": 13, "widths": (17, 40, 9, 3)},
    calibration: {"count": 5003},
}


@pytest.mark.parametrize("reference", SIZES)
def test_matches_numpy(rt, reference):
    name, sizes = reference.__name__, SIZES[reference]
    run = getattr(applications, name)(ByTandem(rt, applications.SOURCES / f"{name}.cl"), **sizes)
    np.testing.assert_allclose(run(), reference(**sizes), rtol=1e-3, atol=1e-4)
