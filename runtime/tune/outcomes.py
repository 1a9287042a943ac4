"""What the search for a rewritten kernel has found, in the cache folder. Each first kernel has a file."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from msgspec import Struct, field

from runtime import cache
from runtime.plan.calls import Setting
from runtime.plan.variants import Launches, variant
from runtime.rewrite.recipe import UNJAMMED, Triple

if TYPE_CHECKING:
    from runtime.devices.device import Device

VERSION = 1
_MOST = 64  # in a file


class Wish(NamedTuple):
    jam: Triple = UNJAMMED
    local: tuple[int, ...] | None = None
    bounded: bool = False

    @property
    def setting(self) -> Setting:
        return Setting(self.local, self.jam, True, self.bounded)


class Outcome(Struct):
    """Of some launches with their very sizes and indices, on one device."""

    launches: int = 1
    best: Wish = Wish()
    digest: str = ""  # of the best's text, which has given the same bits. Empty if none has won.
    gain: float = 1  # times as fast
    tried: list[Wish] = field(default_factory=list)
    finished: bool = False
    obstacle: str = ""  # that a variant has met


class Outcomes:
    def __init__(self) -> None:
        self._files: dict[tuple[object, ...], dict[str, Outcome]] = {}

    def _file(self, device: "Device", kernel: str) -> tuple[tuple[object, ...], dict[str, Outcome]]:
        key = (VERSION, device.model, device.driver, device.added_options, kernel)
        if key not in self._files:
            self._files[key] = cache.load("variants", key, dict[str, Outcome]) or {}
        return key, self._files[key]

    def find(self, device: "Device", kernels: Sequence[str], launches: Launches) -> tuple[Outcome, Setting | None]:
        """With its best. `kernels` are the digests of their sources. Whether a variant is legal is never stored."""
        known, new = self._file(device, kernels[0])[1], Outcome(len(kernels))
        if not (known and (outcome := known.get(_signature(kernels, launches)))):
            return new, None
        setting = variant(launches, device.id, device.traits, outcome.best.setting).setting if outcome.digest else None
        return (outcome, setting) if outcome.digest == digest(setting) else (new, None)

    def fusions(self, device: "Device", kernel: str) -> set[int]:
        """Of how many launches there are some that begin with the kernel."""
        return {each.launches for each in self._file(device, kernel)[1].values() if each.digest} - {1}

    def keep(self, device: "Device", kernels: Sequence[str], launches: Launches, outcome: Outcome) -> None:
        key, known = self._file(device, kernels[0])
        latest = [*known.items(), (_signature(kernels, launches), outcome)][-_MOST:]
        self._files[key] = dict(latest)
        cache.store("variants", key, self._files[key])


def describe(outcome: Outcome, fused: bool = False) -> str:
    if not outcome.digest:
        return f"not {'fused' if fused else 'rewritten'}: {outcome.obstacle}"
    jam, local, _ = outcome.best
    steps = ["fused" if fused else "specialised"]
    steps += [f"jammed {'x'.join(map(str, jam)).removesuffix('x1').removesuffix('x1')}"] * (jam != UNJAMMED)
    steps += [f"local {'x'.join(map(str, local))}"] if local else []
    return f"{', '.join(steps)}: {outcome.gain:.1f} times as fast"


def digest(setting: Setting | None) -> str:
    return cache.fingerprint(setting.text) if setting else ""


def _signature(kernels: Sequence[str], launches: Launches) -> str:
    parts = [(each.grid, each.scalars, sorted(each.wide), each.sizes, each.bindings) for each in launches.layouts]
    return cache.fingerprint(list(kernels), parts, launches.pattern)
