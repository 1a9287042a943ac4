"""Kernel source -> what a range of work-groups reads and writes.

`analyse` runs once for a source and is cached. `footprint.Footprint` evaluates its summary for
one launch, with no parser.
"""

from collections.abc import Mapping
from functools import cache as memoize
from pathlib import Path

from runtime import cache
from runtime.access.source import Source
from runtime.access.summary import Analysis


def analyse(source: Source, name: str, macros: Mapping[str, str | None]) -> Analysis:
    """`macros` says how a device's compiler defines `source.compiler_macros()`."""
    key = (_own_code(), source.text, source.options, name, sorted(macros.items()))
    analysis = cache.load("summaries", key, Analysis)
    if analysis is None:
        from runtime.access.reader import read  # loads libclang

        analysis = read(source, name, macros)
        cache.store("summaries", key, analysis)
    return analysis


@memoize
def _own_code() -> bytes:
    """Part of every key, so that no summary outlives the analysis that made it."""
    return cache.digest(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))
