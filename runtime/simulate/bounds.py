"""Times that no schedule can beat. They leave out copies."""

from runtime.engine.estimates import together_s
from runtime.engine.outlook import price_devices
from runtime.simulate.model import Graph, Machine, kernel_seconds


def lower_bound_s(graph: Graph, machine: Machine) -> float:
    """The larger of the critical path, with kernels split perfectly where they can be, and the total work."""
    kernels = [kernel_seconds(step, machine) for step in graph.steps]
    ends_s: list[float] = []
    for step, seconds, leaders in zip(graph.steps, kernels, graph.leaders(), strict=True):
        least_s = (together_s if step.groups > 1 else min)(seconds.values())
        ends_s.append(least_s + max([ends_s[leader] for leader in leaders], default=0))
    prices = price_devices(kernels, machine.devices)
    return max(*ends_s, sum(min(prices[id] * each for id, each in seconds.items()) for seconds in kernels))
