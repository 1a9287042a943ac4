"""Looks down the graph: each task's longest path, where its consumers want its data, and what devices are worth."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter

from runtime.engine.estimates import Link
from runtime.engine.graph import Node
from runtime.engine.loop_estimate import crossing_s
from schedulers import Device


@dataclass(slots=True)
class Prospect:
    kernel_s: dict[str, float]  # on each device that can run it
    after_s: dict[str, float]  # the least that the tasks after it then take, copies included
    path_s: float
    worth_s: float = 0  # its part of the backlog
    path_worth_s: float = 0  # with that of the rest of its path


def price_devices(kernels: Collection[Mapping[str, float]], devices: Sequence[Device]) -> dict[str, float]:
    """Prices that sum to 1, at which the kernels' cheapest costs sum to a lower bound on their time together.

    Any prices give a bound. These give the best one, with each kind priced as a whole: the GPUs
    take the kernels that they speed up most, until both kinds would end together.
    """
    cpus, gpus = ([device.id for device in devices if device.kind == kind] for kind in ("cpu", "gpu"))
    ratio = 1.0  # of a GPU's price to a CPU's
    if cpus and gpus:
        pairs = [[min([each[id] for id in ids if id in each], default=1e9) for ids in (cpus, gpus)] for each in kernels]
        cpu_s, gpu_s = 0.0, sum(pair[1] for pair in pairs) / len(gpus)
        for on_cpu, on_gpu in sorted(pairs, key=lambda pair: pair[0] / pair[1]):
            ratio, cpu_s, gpu_s = on_cpu / on_gpu, cpu_s + on_cpu / len(cpus), gpu_s - on_gpu / len(gpus)
            if cpu_s >= gpu_s:
                break
    total = len(cpus) + ratio * len(gpus)
    return dict.fromkeys(cpus, 1 / total) | dict.fromkeys(gpus, ratio / total)


class Outlook:
    def __init__(self, devices: Sequence[Device], links: Mapping[str, Link]) -> None:
        self._devices, self._links = devices, links
        self.prospects: dict[int, Prospect] = {}
        self.prices = price_devices((), devices)
        self.backlog_s = 0.0
        self._unsurveyed = 0

    def add(self, node: Node) -> None:
        able = [device.id for device in self._devices if device.id in node.task.devices]
        kernel_s = {id: self._links[id].command_s + node.work.timing.seconds(id, 1, False) for id in able}
        self.prospects[node.task.id] = Prospect(kernel_s, dict.fromkeys(able, 0.0), min(kernel_s.values()))
        self._value(self.prospects[node.task.id])
        self._unsurveyed += not node.task.request  # those are placed by their deadlines

    def placed(self, node: Node) -> None:
        prospect = self.prospects[node.task.id]
        self.backlog_s, prospect.worth_s = max(0.0, self.backlog_s - prospect.worth_s), 0

    def remove(self, node: Node) -> None:
        self.placed(node)
        del self.prospects[node.task.id]

    def survey(self, nodes: Mapping[int, Node]) -> bool:
        """Only once half of the tasks are new, so that the time stays linear. Returns whether it did."""
        if 2 * self._unsurveyed < len(nodes) or not self._unsurveyed:
            return False
        unplaced = [node for node in nodes.values() if node.unplaced]
        self.prices = price_devices([self.prospects[node.task.id].kernel_s for node in unplaced], self._devices)
        self._unsurveyed, self.backlog_s = 0, 0.0
        for node in reversed(unplaced):
            prospect = self.prospects[node.task.id]
            self._value(prospect)
            prospect.after_s = dict.fromkeys(prospect.kernel_s, 0.0)
            for follower in node.followers:
                self._look_at(node, prospect, follower)
            if node.followers:
                longest = max([self.prospects[each.task.id] for each in node.followers], key=attrgetter("path_s"))
                prospect.path_s = min(prospect.kernel_s.values()) + longest.path_s
                prospect.path_worth_s += longest.path_worth_s
        return True

    def _value(self, prospect: Prospect) -> None:
        prospect.worth_s = min([self.prices[id] * seconds for id, seconds in prospect.kernel_s.items()])
        prospect.path_worth_s = prospect.worth_s
        self.backlog_s += prospect.worth_s

    def _look_at(self, node: Node, prospect: Prospect, follower: Node) -> None:
        """The follower either stays with the data that the two share, or has it moved through the host."""
        ours = {operand.data for operand in node.work.operands}
        passed = [operand for operand in follower.work.operands if operand.read and operand.data in ours]
        theirs = self.prospects[follower.task.id]
        moving_s = {id: crossing_s(passed, link) for id, link in self._links.items()}
        staying_s = {id: seconds + theirs.after_s[id] for id, seconds in theirs.kernel_s.items()}
        from_home_s = min([seconds + moving_s[id] for id, seconds in staying_s.items()])
        for id, before_s in prospect.after_s.items():
            moved_s = moving_s[id] + from_home_s
            prospect.after_s[id] = max(before_s, min(moved_s, staying_s.get(id, moved_s)))
