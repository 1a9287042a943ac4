"""Tuning results on disk: one small file for each in the cache folder, or many in a file that ships."""

import contextlib
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from runtime import cache
from runtime.errors import InputError, located
from runtime.files import locking, read_text, replacing
from runtime.job.decoding import check_version, convert, decode_json
from runtime.job.model import Defines
from runtime.plan.calls import MOST_COARSENING

VERSION = 1

_Positive = Annotated[int, Meta(ge=1)]


class Candidate(Struct, frozen=True, omit_defaults=True):
    local: tuple[_Positive, ...] | None = None  # None: as the launch says
    coarsen: Annotated[int, Meta(ge=1, le=MOST_COARSENING)] = 1
    defines: Defines = ()  # none: as the job says

    def __str__(self) -> str:
        parts = [f"{name}={value}" for name, value in self.defines]
        parts += [f"local {'x'.join(map(str, self.local))}"] if self.local else []
        parts += [f"coarsen {self.coarsen}"] if self.coarsen > 1 else []
        return ", ".join(parts) or "default"


class Trial(Struct, frozen=True, omit_defaults=True):
    candidate: Candidate
    seconds: Annotated[float, Meta(gt=0)] | None = None  # None if it failed
    problem: str = ""


class Result(Struct):
    """Of one launch on one device."""

    kernel: str
    source: str  # a digest of its text, build options and name
    device: str  # the model
    driver: str
    launch: str  # a digest of its sizes and arguments; "online" and its size for online tuning
    size: tuple[_Positive, ...]
    operations: _Positive  # of one work-item
    best: Candidate = Candidate()
    best_s: float = 0
    default_s: float = 0
    finished: bool = False
    trials: list[Trial] = []
    # The source, size and operations with the best defines.
    variant: tuple[str, tuple[_Positive, ...], _Positive] | None = None

    @property
    def identity(self) -> tuple[str, ...]:
        return self.source, self.device, self.driver, self.launch

    @property
    def online(self) -> bool:
        return self.launch.startswith("online")

    def distance(self, size: Sequence[int], operations: int) -> float:
        """In doublings of the work."""
        if len(size) != len(self.size):
            return math.inf
        pairs = zip((*size, operations), (*self.size, self.operations), strict=True)
        return sum(abs(math.log2(a) - math.log2(b)) for a, b in pairs)


class _File(Struct):
    version: int
    results: list[Result]


def _folder(source: str) -> Path:
    return cache.folder() / "tuning" / source


def stored(source: str) -> list[Result]:
    """This machine's. A damaged file, or a later release's, counts as none."""
    found = []
    for path in sorted(_folder(source).glob("*.json")):
        with contextlib.suppress(InputError):
            found += read(path)
    return found


def store(result: Result) -> None:
    write(_folder(result.source) / f"{cache.fingerprint(*result.identity)}.json", [result])


def read(path: Path) -> list[Result]:
    text = read_text(path)
    with located(path):
        document = decode_json(text)
        if not (isinstance(document, dict) and "results" in document):
            raise InputError("it is not a file from `tandem tune --export`")
        check_version(document.get("version"), VERSION)
        return convert(document, _File).results


def add(path: Path, results: Iterable[Result]) -> None:
    """To those that the file has, even if other processes are adding theirs."""
    with locking(path.resolve().parent):
        known = read(path) if path.exists() and path.stat().st_size else []
        write(path, {each.identity: each for each in (*known, *results)}.values())


def write(path: Path, results: Iterable[Result]) -> None:
    with replacing(path) as file:
        file.write(msgspec.json.encode(_File(VERSION, list(results))))
