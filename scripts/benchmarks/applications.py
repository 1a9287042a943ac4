"""Six applications as a scientist would write them. Each is written once, and run by any `Host`.

An application sets itself up, and returns one pass: from host arrays to the host array that it returns.
"""

from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

SOURCES = Path(__file__).parents[2] / "kernels" / "applications"

Pass = Callable[[], NDArray[Any]]


class Host(Protocol):
    def bind(self, name: str, size: tuple[int, ...], *args: Any) -> Callable[..., Any]:
        """A launch of the application's kernel. The arguments that are `...` are given when it is called."""

    def keep(self, array: NDArray[Any]) -> Any:
        """An array that stays with the kernels."""

    def share(self, array: NDArray[Any]) -> Any:
        """An array that the host has too. It starts as a copy."""

    def home(self, shared: Any) -> NDArray[Any]:
        """The host's side of it."""

    def send(self, *shared: Any) -> None:
        """Kernels are about to read these."""

    def fetch(self, *shared: Any) -> None:
        """Kernels have written these, and they are wanted after the next wait."""

    def wait(self) -> None: ...

    def read(self, kept: Any) -> NDArray[Any]: ...


def noise(*shape: int, seed: int = 0) -> NDArray[np.float32]:
    return np.random.default_rng(seed).random(shape, np.float32)


def _finished(on: Host, shared: Any) -> NDArray[Any]:
    on.fetch(shared)
    on.wait()
    return on.home(shared)


def gradients(on: Host, n: int = 2048, most_steps: int = 60) -> Pass:
    count, lanes = n * n, min(n * n, 16384)
    b, x = on.share(noise(count)), on.share(noise(count))
    r, p, q, parts = (on.keep(np.zeros(size, np.float32)) for size in (count, count, count, lanes))
    start, apply = on.bind("start", (count,), b, x, r, p), on.bind("apply", (n, n), p, q, 0.1, n)
    curvature, residue = (on.bind("inner", (lanes,), *pair, parts, count) for pair in ((p, q), (r, r)))
    advance, correct = (on.bind("add_scaled", (count,), *pair, ...) for pair in ((x, p), (r, q)))
    redirect = on.bind("redirect", (count,), p, r, ...)

    def total(inner: Callable[[], Any]) -> float:
        inner()
        return float(on.read(parts).sum())

    def run() -> NDArray[Any]:
        on.send(b)
        start()
        first = last = total(residue)
        for _ in range(most_steps):
            apply()
            alpha = last / total(curvature)
            advance(alpha)
            correct(-alpha)
            if (now := total(residue)) < 1e-10 * first:
                break
            redirect(now / last)
            last = now
        return _finished(on, x)

    return run


def edges(on: Host, width: int = 1920, height: int = 1080, count: int = 16) -> Pass:
    """Returns the last frame's."""
    frames = [on.share((256 * noise(height, width, 4, seed=each)).astype(np.uint8)) for each in range(count)]
    masks = [on.share(np.zeros((height, width), np.uint8)) for _ in frames]
    grey, soft, across, down, strength = (on.keep(np.zeros((height, width), np.float32)) for _ in range(5))
    size = (width, height)
    middle = [
        on.bind("blur", size, grey, soft, *size),
        on.bind("sobel", size, soft, across, down, *size),
        on.bind("strength", size, across, down, strength, width),
    ]
    steps = [
        [on.bind("grey", size, frame, grey, width), *middle, on.bind("threshold", size, strength, mask, 0.25, width)]
        for frame, mask in zip(frames, masks, strict=True)
    ]

    def run() -> NDArray[Any]:
        for frame, mask, launches in zip(frames, masks, steps, strict=True):
            on.send(frame)
            for launch in launches:
                launch()
            on.fetch(mask)
        on.wait()
        return on.home(masks[-1])

    return run


def fdtd(on: Host, n: int = 2048, steps: int = 100) -> Pass:
    """Each pass goes on from the last."""
    ex, ey, hz = (on.share(noise(n, n, seed=seed)) for seed in range(3))
    update_ey = on.bind("update_ey", (n, n), ey, hz, on.keep(noise(steps)), ..., n)
    update_ex, update_hz = on.bind("update_ex", (n, n), ex, hz, n), on.bind("update_hz", (n, n), hz, ex, ey, n)

    def run() -> NDArray[Any]:
        on.send(ex, ey, hz)
        for step in range(steps):
            update_ey(step)
            update_ex()
            update_hz()
        on.fetch(ex, ey)
        return _finished(on, hz)

    return run


def lattice(on: Host, n: int = 1024, steps: int = 100) -> Pass:
    """Each pass goes on from the last."""
    f, g = on.share(0.1 + 0.02 * noise(9, n, n)), on.keep(np.zeros((9, n, n), np.float32))
    moments = [on.keep(np.zeros((n, n), np.float32)) for _ in range(3)]
    y, x = np.indices((n, n))
    solid = on.keep((np.hypot(x - n / 3, y - n / 2) < n / 8).astype(np.uint8))
    launches = [
        on.bind("moments", (n, n), f, *moments, n),
        on.bind("collide", (n, n), f, g, *moments, 1.2, n),
        on.bind("bounce", (n, n), f, g, solid, n),
        on.bind("stream", (n, n), g, f, n),
    ]

    def run() -> NDArray[Any]:
        on.send(f)
        for launch in steps * launches:
            launch()
        return _finished(on, f)

    return run


def network(on: Host, rows: int = 4096, widths: tuple[int, ...] = (1024, 2048, 1024, 16)) -> Pass:
    layers = [on.share(noise(rows, widths[0])), *(on.keep(np.zeros((rows, w), np.float32)) for w in widths[1:-1])]
    layers.append(on.share(np.zeros((rows, widths[-1]), np.float32)))
    launches = []
    for (source, target), (inputs, outputs) in zip(pairwise(layers), pairwise(widths), strict=True):
        weights = on.keep((noise(inputs, outputs, seed=inputs) - 0.5) / inputs**0.5)
        launches.append(on.bind("multiply", (outputs, rows), source, weights, target, inputs, outputs))
        launches.append(on.bind("add_bias", (outputs, rows), target, on.keep(noise(outputs)), outputs))
        launches += [on.bind("rectify", (outputs, rows), target, outputs)] if target is not layers[-1] else []

    def run() -> NDArray[Any]:
        on.send(layers[0])
        for launch in launches:
            launch()
        return _finished(on, layers[-1])

    return run


def calibration(on: Host, count: int = 1 << 24) -> Pass:
    raw, out = on.share(noise(count)), on.share(np.zeros(count, np.float32))
    dark, flat = on.keep(0.1 * noise(count, seed=1)), on.keep(0.8 + 0.4 * noise(count, seed=2))
    a, b = (on.keep(np.zeros(count, np.float32)) for _ in range(2))
    steps: dict[str, tuple[Any, ...]] = {
        "subtract": (raw, dark, a),
        "divide": (a, flat, b),
        "linearise": (b, a, 0.03),
        "scale": (a, b, 1.7),
        "shift": (b, a, 0.05),
        "limit": (a, b, 0.0, 1.5),
        "root": (b, a),
        "blend": (a, b, out, 0.7),
    }
    launches = [on.bind(name, (count,), *args) for name, args in steps.items()]

    def run() -> NDArray[Any]:
        on.send(raw)
        for launch in launches:
            launch()
        return _finished(on, out)

    return run


# Each with its arguments for a machine that has no GPU.
APPLICATIONS: dict[Callable[..., Pass], dict[str, Any]] = {
    gradients: {"n": 1024},
    edges: {"count": 2},
    fdtd: {"n": 1024, "steps": 50},
    lattice: {"n": 512, "steps": 10},
    network: {"rows": 256, "widths": (512, 1024, 512, 16)},
    calibration: {},
}
