"""A first job for a source, from what its kernels take and how far they reach into their buffers."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from runtime.access.cached import analyse
from runtime.access.footprint import Footprint
from runtime.access.grid import Grid
from runtime.access.source import load_source
from runtime.access.summary import Param, Summary, Type
from runtime.api.runtime import Runtime
from runtime.check.scalars import pack
from runtime.check.signature import reading_of
from runtime.errors import InputError
from runtime.job.schema import VERSION

_N = {1: 1024, 2: 256, 3: 32}  # by dimensions
_HUGE = 1 << 26  # bytes; only an index that is data reaches further
_LOCAL = {1: (64,), 2: (8, 8), 3: (4, 4, 4)}

Extent = tuple[int, int, int]  # a power of n, its factor, and what is added


def starting_job(
    rt: Runtime, path: Path, src: str, names: Sequence[str], defines: Mapping[str, object], options: Sequence[str]
) -> tuple[dict[str, Any], list[str]]:
    """And what is only a guess. Parameters of one name and type share a buffer. The job calls the file `src`."""
    source = load_source(path, defines, options)
    found = analyse(reading_of(source, rt.hardware[-1]), "")
    if not (names := names or found.kernels):
        raise InputError(f"{path} has no kernel" + (found.error and f" that can be read: {found.error}"))
    summaries = [rt.kernel(path, name, defines=defines, options=options).summary for name in names]
    n = math.lcm(_N[max(map(_dimensions, summaries))], *(width for each in summaries for width in each.required_local))
    buffers: dict[str, dict[str, Any]] = {}
    extents: dict[str, Extent] = {}
    entries, remarks = [], ["the sizes, scalars and contents are guesses from the source; check them"]
    for summary in summaries:
        dims = _dimensions(summary)
        local = summary.required_local[:dims] or (_LOCAL[dims] if summary.sees_groups else None)
        args = {param.name: _value(param.type, i in summary.shaping_params()) for i, param in enumerate(summary.params)}
        small, large = (_footprint(summary, Grid((each,) * dims, local, (0,) * dims)) for each in (n, 2 * n))
        gathers = not summary.understood or any(small.unbounded(index) for index in range(len(summary.params)))
        for index, param in enumerate(summary.params):
            if param.kind == "local":
                args[param.name] = {"local_bytes": small.reach(index) or math.prod(local or ()) * param.type.size}
            elif param.kind == "sampler":
                args[param.name] = {"sampler": {"addressing": "clamp_to_edge"}}
            elif param.kind != "value":
                name, dtype = param.name, _dtype(param)
                while name == "n" or buffers.get(name, {"dtype": dtype})["dtype"] != dtype:
                    name += "_"
                extent = _extent(small.reach(index), large.reach(index), n, np.dtype(dtype).itemsize)
                if gathers or small.is_rough(index):
                    extent = max(extent, (dims, max(1, param.type.size // np.dtype(dtype).itemsize), 0))
                extents[name] = max(
                    extents.get(name, extent), extent, key=lambda each: each[1] * n ** each[0] + each[2]
                )
                read = not summary.understood or any(a.param == index and a.kind == "read" for a in summary.accesses)
                # Random integers might be indices, and a wrong one can crash the run.
                init = (
                    {"init": "random"} if (read or param.kind == "image") and (dtype[0] == "f" or not gathers) else {}
                )
                buffers.setdefault(name, {"dtype": dtype, "shape": None} | init)["shape"] = _shape(param, extents[name])
                args[param.name] = name
        if gathers and any(param.kind == "global" and param.type.dtype[:1] in "iu" for param in summary.params):
            remarks.append(f"{summary.name} may index by its data, so its integer buffers start as zeros")
        entry = {"name": summary.name, "src": src, "global": ["n"] * dims, "local": local, "defines": defines}
        entries.append({key: value for key, value in (entry | {"options": options}).items() if value} | {"args": args})
    return {"version": VERSION, "params": {"n": n}, "buffers": buffers, "kernels": entries}, remarks


def _dimensions(summary: Summary) -> int:
    terms = summary.terms
    asked = [terms[term.args[0]] for term in terms if term.op.endswith("_id") and term.args]
    asked = [terms[term.args[0]] if term.op == "cast" else term for term in asked]
    required = [dim for dim, width in enumerate(summary.required_local) if width > 1]
    return 1 + min(2, max([0, *required, *(term.data[0] for term in asked if term.op == "const")]))


def _value(kind: Type, is_size: bool, n: object = "n") -> Any:
    if kind.fields:
        return {name: _value(part, is_size, n) for name, _, part in kind.fields}
    if kind.members:
        name, value = kind.members[0][0], _value(kind.members[0][1], is_size, n)
        return {name: value} if name else value
    if kind.kind in ("vector", "array") and kind.element:
        return [_value(kind.element, is_size, n)] * kind.count
    return (n if is_size and kind.size > 1 else 1) if kind.integer else 1.0


def _footprint(summary: Summary, grid: Grid) -> Footprint:
    scalars = {
        i: pack(kind := summary.params[i].type, _value(kind, True, grid.size[0])) for i in summary.shaping_params()
    }
    return Footprint(summary, grid, scalars, dict.fromkeys(range(len(summary.params)), _HUGE))


def _dtype(param: Param) -> str:
    if param.kind == "image":
        return {"i": "int32", "ui": "uint32"}.get(param.pixels, "float32")
    return np.dtype(param.type.dtype if param.type.kind in ("number", "vector") else "u1").name


def _extent(small: int, large: int, n: int, itemsize: int) -> Extent:
    """From the bytes reached at n, and at twice that."""
    power = round(math.log2(large / small)) if small and large else 1
    if power == 1 and large - small == n * itemsize:
        return 1, 1, max(0, -(-small // itemsize) - n)
    least = max(-(-nbytes // (itemsize * each**power)) for nbytes, each in ((small, n), (large, 2 * n)))
    return power, max(1, least), 0


def _shape(param: Param, extent: Extent) -> list[object]:
    if param.kind == "image":
        return [*["n"] * (3 if "3d" in param.type.name else 2), 4]
    power, factor, more = extent
    if more:
        return [f"n + {more}"]
    factor += -factor % 4 if param.type.kind == "vector" and param.type.count == 3 else 0
    return [*["n"] * power, *([factor] if factor > 1 or not power else [])]
