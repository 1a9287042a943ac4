"""Seeded random layered graphs, to compare selectors on."""

import math
import random

from runtime.engine.estimates import Part
from runtime.simulate.model import BUS_BYTES_PER_S, Graph, Step, Usage

GROUPS = 1024


def layered_graph(seed: int, splittable: bool = True) -> Graph:
    """Each kernel writes an array of its own. docs/simulator.md gives the distributions."""
    rng = random.Random(seed)
    count = rng.randint(20, 200)
    mean_width = math.sqrt(count) * 2 ** rng.uniform(-1, 1)
    array_bytes: list[int] = []
    steps: list[Step] = []
    layers: list[list[int]] = []  # the arrays that each wrote

    def new_array(kernel_s: float) -> int:
        array_bytes.append(int(rng.uniform(0.1, 2) * kernel_s * BUS_BYTES_PER_S))
        return len(array_bytes) - 1

    while len(steps) < count:
        earlier, layer = [array for each in layers[-3:] for array in each], []
        for _ in range(min(count - len(steps), rng.randint(1, round(2 * mean_width) - 1))):
            cpu_s = rng.uniform(0.005, 0.05)
            gpu_s = cpu_s / (0.5 * 40 ** rng.random())
            mean_s = (cpu_s + gpu_s) / 2
            inputs = {rng.choice(layers[-1]) if layers else new_array(mean_s)}
            inputs.update(rng.sample(earlier, min(len(earlier), rng.randint(0, 2))))
            usages = [
                Usage(array, Part(0, array_bytes[array], 1, rng.random() < 0.5), None) for array in sorted(inputs)
            ]
            layer.append(output := new_array(mean_s))
            usages.append(Usage(output, None, Part(0, array_bytes[output])))
            items = array_bytes[output] // 4
            steps.append(
                Step(f"k{len(steps)}", {"cpu": cpu_s, "gpu": gpu_s}, usages, GROUPS if splittable else 1, items)
            )
        layers.append(layer)
    consumed = {usage.array for step in steps for usage in step.usages if usage.read}
    return Graph(
        array_bytes,
        [step._replace(usages=[u._replace(homeward=u.array not in consumed) for u in step.usages]) for step in steps],
    )
