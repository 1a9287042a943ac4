"""The launches that a program spends its time in, alone or in a row, and which of them to rewrite next."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from runtime.execute.fusing import pattern_of
from runtime.execute.scouting import Seen, period_of, stretches
from runtime.execute.tickets import Line
from runtime.tune.outcomes import Outcomes
from runtime.tune.rewriting import Member, Search

_LAUNCH_S, _WORTH_REWRITING_S = 5e-6, 30e-6
_LEAST_HEAT, _LEAST_SIGHTINGS = 0.03, 3
_MOST_SUBJECTS, _MOST_A_KERNEL = 256, 8


class Rewrite(NamedTuple):
    """What has become of some launches in a row, or of one."""

    kernels: tuple[str, ...]
    device: str
    description: str
    source: str  # empty if they run as they are

    def __str__(self) -> str:
        names = " + ".join(self.kernels[: (period := period_of(self.kernels))])
        rounds = f", {len(self.kernels) // period} times," * (period < len(self.kernels))
        return f"{names}{rounds} on {self.device}: {self.description}"


class Subject:
    def __init__(self, line: Line, seen: Sequence[Seen], outcomes: Outcomes) -> None:
        self.line, self.shapes, self.is_fusion = line, [each.shape for each in seen], len(seen) > 1
        members = [Member(each.shape.program, each.shape.tuning, each.tokens) for each in seen]
        self.search = Search(line.device, members, pattern_of(each.buffers for each in seen), outcomes)
        self.heat_s, self.sightings, self.last_id = 0.0, 0, -1
        self.in_use = False  # its best, that is
        if not self.is_fusion:
            members[0].tuning.outcomes[line.device.id] = self.search.outcome

    @property
    def seconds(self) -> list[float]:
        return [shape.timing.seconds(self.line.device.id, 1, False) + _LAUNCH_S for shape in self.shapes]

    @property
    def promise(self) -> float:
        outcome, kind = self.search.outcome, 2 if self.is_fusion else 4 if self.search.heavy else 1
        return self.heat_s * kind / outcome.gain / (1 + len(outcome.tried)) ** 2


class Subjects:
    def __init__(self, outcomes: Outcomes) -> None:
        self._outcomes, self._known, self._total_s = outcomes, dict[Hashable, Subject](), 0.0

    def __iter__(self) -> Iterator[Subject]:
        return iter(list(self._known.values()))

    def of(self, line: Line, seen: Sequence[Seen]) -> Subject:
        key = (line, *[each.shape for each in seen], pattern_of(each.buffers for each in seen))
        if key not in self._known:
            if len(self._known) >= _MOST_SUBJECTS:
                del self._known[min(self._known, key=lambda each: self._known[each].heat_s)]
            self._known[key] = Subject(line, seen, self._outcomes)
        return self._known[key]

    def note(self, line: Line, seen: Sequence[Seen], seconds: float) -> float:
        """A glance that stands for so long. Returns the seconds that rewritten kernels have saved in it."""
        own_s = {shape: shape.timing.seconds(line.device.id, 1, False) for shape in {each.shape for each in seen}}
        scale, saved_s = seconds / max(_LAUNCH_S, sum([own_s[each.shape] + _LAUNCH_S for each in seen])), 0.0
        self._total_s += seconds
        for run, fusable in stretches(seen):
            alone = [each for each in run if own_s[each.shape] > _WORTH_REWRITING_S and not each.fused]
            groups = [([each], [each]) for each in alone if not each.shape.tuning.is_asked]
            for members, timed in groups + [(fusable, run)] * (len(fusable) > 1):
                subject, heat_s = self.of(line, members), scale * sum([own_s[each.shape] + _LAUNCH_S for each in timed])
                subject.heat_s += heat_s
                subject.sightings += members[0].id > subject.last_id
                subject.last_id = members[0].id
                saved_s += heat_s * (subject.search.outcome.gain - 1) * (members[0].fused == subject.is_fusion)
        return saved_s

    def candidates(self) -> list[Subject]:
        """Heavy kernels are jammed before they are fused, and no kernel has more than a few sets of variants."""
        hot = [
            each
            for each in self
            if each.heat_s >= _LEAST_HEAT * self._total_s and each.sightings >= _LEAST_SIGHTINGS
            if not (each.search.outcome.finished or each.line.device.health.retired)
        ]
        fused = {shape for each in self if each.is_fusion and each.in_use for shape in each.shapes}
        unjammed = {each.shapes[0] for each in hot if each.search.heavy and not each.is_fusion} - fused
        begun = [each.shapes[0].costs for each in self if each.search.outcome.tried]
        return [
            each
            for each in hot
            if not (unjammed if each.is_fusion else fused).intersection(each.shapes)
            if each.search.outcome.tried or begun.count(each.shapes[0].costs) < _MOST_A_KERNEL
        ]

    def rewrites(self) -> list[Rewrite]:
        return [
            Rewrite(tuple([shape.name for shape in each.shapes]), each.line.device.id, *each.search.describe())
            for each in self
            if each.search.outcome.tried or each.search.outcome.finished
        ]
