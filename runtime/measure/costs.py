"""The cost model of one machine: its kernels' timings and its devices' links."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from runtime import cache
from runtime.measure import store
from runtime.measure.curve import Curve, Prior, Sample
from runtime.measure.guess import Hardware, Size
from runtime.plan.validity import HOME

_TELLING_COPY_BYTES = 128 << 10
# A CPU's kernels and a GPU's copies compete for the host's memory, and staged copies for its cores too.
_CPU_CROWDING, _PINNED_CROWDING, _PAGEABLE_CROWDING = 1.5, 1.5, 3.0
_SAMPLED = 16
_COMPILING_S = 0.08
_SHARED_OVERRUN, _MOST_OVERRUN = 1.2, 4


def kernel_key(text: str, options: tuple[str, ...], name: str) -> str:
    return cache.fingerprint(text, options, name)


class CostModel:
    """Not thread-safe. With no `path` it is frozen: it knows only its guesses, and takes them for measured."""

    def __init__(self, hardware: Mapping[str, Hardware], path: Path | None) -> None:
        self.hardware, self._path = hardware, path
        self.frozen = path is None
        self.host_is_shared = len({each.is_gpu for each in hardware.values()}) > 1
        self._curves: dict[str, Curve] = {}
        self._changed: set[str] = set()
        self.links = {id: MeasuredLink(self, id) for id in hardware}

    def kernel(self, text: str, options: tuple[str, ...], name: str) -> "KernelCosts":
        return KernelCosts(self, kernel_key(text, options, name))

    def curve(self, key: str, prior: Prior) -> Curve:
        if key not in self._curves:
            self._curves[key] = Curve(prior, *store.load(self._path, key)) if self._path else Curve(prior)
        return self._curves[key]

    def changed(self, *keys: str) -> None:
        self._changed.update(keys)

    def save(self) -> None:
        changed, self._changed = self._changed, set()
        if self._path and changed:
            store.save(self._path, {key: self._curves[key] for key in changed})


class MeasuredLink:
    """Implements engine.estimates.Link."""

    def __init__(self, model: CostModel, device: str) -> None:
        hardware = model.hardware[device]
        self.place, self.command_s = HOME if hardware.in_place else device, hardware.command_s
        self._model, self._keys = model, [f"{hardware.key} {kind}" for kind in ("pageable", "pinned")]
        pageable = Prior(hardware.pageable_copy_s, _PAGEABLE_CROWDING if model.host_is_shared else 1, wary=True)
        pinned = Prior(hardware.pinned_copy_s, _PINNED_CROWDING if model.host_is_shared else 1, wary=True)
        self._guesses = pageable.guess, pinned.guess
        self._curves = [] if hardware.in_place else list(map(model.curve, self._keys, (pageable, pinned)))

    def copy_s(self, nbytes: float, pinned: bool, crowded: bool) -> float:
        if not self._curves:
            return 0.0
        if nbytes < _TELLING_COPY_BYTES:  # its time is mostly fixed, so a slow bus says nothing about it
            return self._guesses[pinned](Size(nbytes))
        return self._curves[pinned].seconds(Size(nbytes), crowded)

    def observe(self, nbytes: int, pinned: bool, crowded: bool, seconds: float) -> None:
        if self._curves and nbytes >= _TELLING_COPY_BYTES and not self._model.frozen:
            self._curves[pinned].observe(Sample(Size(nbytes), crowded, seconds), Size(nbytes))
            self._model.changed(self._keys[pinned])


class KernelCosts:
    """One kernel on every device. Like devices share a curve."""

    def __init__(self, model: CostModel, key: str) -> None:
        self.model, self.key = model, key
        self.keys = {id: f"{hardware.key} {key}" for id, hardware in model.hardware.items()}
        self.split_key = f"{' '.join(hardware.key for hardware in model.hardware.values())} {key} split"
        self.least_overrun = _SHARED_OVERRUN if model.host_is_shared else 1
        self.overruns = model.curve(self.split_key, Prior(lambda _: 1))  # its "seconds" are ratios
        self.curves = {}
        for id, hardware in model.hardware.items():
            crowding = _CPU_CROWDING if model.host_is_shared and not hardware.is_gpu else 1
            self.curves[id] = model.curve(self.keys[id], Prior(hardware.kernel_s, crowding))


class LaunchTiming:
    """Implements engine.estimates.Timing."""

    def __init__(self, costs: KernelCosts, size: Size) -> None:
        self._costs, self.size = costs, size
        self._launches: Counter[str] = Counter()

    def seconds(self, device: str, share: float, crowded: bool) -> float:
        items, operations, group = self.size
        return self._costs.curves[device].seconds(Size(items * share, operations, group), crowded)

    def measured(self, device: str) -> bool:
        return self._costs.model.frozen or self._costs.curves[device].measured(self.size)

    def is_untried(self, device: str) -> bool:
        """It has not run there, nor elsewhere for as long as compiling it there would take."""
        return not self.measured(device) and self._costs.curves[device].starved_s < _COMPILING_S

    def observe(self, device: str, items: int, crowded: bool, kernel_s: float, occupied_s: float) -> None:
        """`occupied_s` includes the copies."""
        if not self._costs.model.frozen:
            self._costs.curves[device].observe(Sample(Size(items, *self.size[1:]), crowded, kernel_s), self.size)
            self.starve(device, occupied_s)

    def stands_for(self, device: str) -> int:
        """Counts a whole launch. Of many alike only some are worth learning from; for the others this is 0."""
        count = self._launches[device] = self._launches[device] + 1
        return 1 if count <= _SAMPLED else 0 if count % _SAMPLED else _SAMPLED

    def overrun(self) -> float:
        return max(self._costs.least_overrun, self._costs.overruns.seconds(self.size, False))

    def observe_overrun(self, ratio: float) -> None:
        # A large one is more likely a driver compiling than anything that will happen again.
        if not self._costs.model.frozen and ratio < _MOST_OVERRUN:
            self._costs.overruns.observe(Sample(self.size, False, ratio), self.size)
            self._costs.model.changed(self._costs.split_key)

    def starve(self, device: str, occupied_s: float) -> None:
        """The other devices, by running on this one."""
        costs = self._costs
        for curve in set(costs.curves.values()) - {costs.curves[device]}:
            curve.starved_s += occupied_s
        costs.overruns.starved_s += occupied_s
        costs.model.changed(costs.split_key, *costs.keys.values())
