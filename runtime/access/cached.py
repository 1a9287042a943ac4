"""What the parser can tell of a source. Each answer is kept on disk, so that a warm run does not load it."""

import importlib
import threading
from collections.abc import Sequence
from functools import cache as memoize
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TypeVar

from runtime import cache
from runtime.access.summary import Analysis
from runtime.threads import in_threads

T = TypeVar("T")

Macros = tuple[tuple[str, str | None], ...]  # a compiler's own definitions; None stands for an undefined name
# A text, the options that a device's compiler has for it, and how that defines the macros that it tests.
Reading = tuple[str, tuple[str, ...], Macros]

_parsing = threading.Lock()  # libclang's trees are not thread-safe


def analyse(seen: Reading, name: str) -> Analysis:
    return _answer("read", Analysis, *seen, name)


def expansions(operand: str, preambles: Sequence[str]) -> list[str]:
    """What the operand of an `#include` comes to after each of the preambles, in turn."""
    return _answer("expand", list[str], operand, preambles)


class Edits:
    """A kernel's source after `transform`, made when a launch first needs it. Empty if it cannot be edited."""

    def __init__(self, readings: Sequence[Reading] = (), name: str = "") -> None:
        self._readings, self._name = readings, name

    @cached_property
    def chunk_source(self) -> str:
        return self._agreed(coarse=False)

    @cached_property
    def coarse_source(self) -> str:
        return self._agreed(coarse=True)

    def _agreed(self, coarse: bool) -> str:
        """One text for all devices. Leaving out the functions that it does not call makes it quicker to build."""
        for alone in (True, False):
            texts = {_answer("edit", str, *each, self._name, coarse, alone) for each in self._readings}
            if len(texts) == 1 and all(texts):
                return texts.pop()
        return ""


def _answer(question: str, kind: type[T], text: str, *args: object) -> T:
    key = (_own_code(), question, _digest(text), args)
    if (found := cache.load("summaries", key, kind)) is not None:
        return found

    def ask() -> T:
        with _parsing:
            found: T = getattr(importlib.import_module("runtime.access.reader"), question)(text, *args)
        cache.store("summaries", key, found)
        return found

    # Python raises what a signal handler raises in the main thread only. There it could strike inside a callback
    # from libclang, which would swallow it and go on with half a tree.
    return in_threads([ask], 1, "parser")[0]


@lru_cache(maxsize=8)
def _digest(text: str) -> bytes:
    return cache.digest(text.encode())


@memoize
def _own_code() -> bytes:
    """Part of every key, so that no summary outlives the analysis that made it."""
    return cache.digest(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))
