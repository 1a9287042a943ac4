"""Selectors side by side on the same graphs."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from runtime.errors import InputError
from runtime.execute.selectors import load_selector
from runtime.simulate.bounds import lower_bound_s
from runtime.simulate.clock import makespan_s
from runtime.simulate.heft import Heft
from runtime.simulate.model import Graph, Machine, kernel_seconds

HEFT = "heft"


@dataclass
class Comparison:
    """Each list has one entry for each graph."""

    bounds_s: list[float]
    makespans_s: dict[str, list[float]]  # by selector
    heft_planned_s: list[float]  # what HEFT's own model expects, in which copies never wait for each other

    def median_s(self, name: str) -> float:
        return statistics.median(self.makespans_s[name])

    def over(self, name: str, others_s: Sequence[float]) -> float:
        """The median ratio, graph by graph."""
        return statistics.median(a / b for a, b in zip(self.makespans_s[name], others_s, strict=True))


def compare(
    graphs: Iterable[Graph], machine: Machine, names: Sequence[str], options: Mapping[str, object], noise: float = 0
) -> Comparison:
    """The options are the first selector's."""
    result = Comparison([], {name: [] for name in names}, [])
    for graph in graphs:
        if homeless := [step.name for step in graph.steps if not kernel_seconds(step, machine)]:
            raise InputError(f"{homeless[0]} is pinned to a kind of device that the machine lacks")
        result.bounds_s.append(lower_bound_s(graph, machine))
        for name, makespans in result.makespans_s.items():
            if name == HEFT:
                result.heft_planned_s.append((heft := Heft(graph, machine)).planned_s)
            selector = heft if name == HEFT else load_selector(name, options if name == names[0] else {})[0]
            makespans.append(makespan_s(graph, machine, selector, name, noise))
    return result
