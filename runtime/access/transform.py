"""The one source transform: lets a chunk see the whole launch, and a device hold part of a buffer.

The kernel gains leading parameters: the whole launch's sizes, then for each global buffer the byte of it that
sits at the start of the device's memory object. Helpers that need the first are handed it too.

A coarse kernel goes one step further: it is told its ids as well, and a new kernel calls it for several in turn.
"""

import re
import struct
from typing import TYPE_CHECKING, Any

from runtime.access.directives import code_only
from runtime.access.grid import Chunk, Grid
from runtime.access.summary import Param

if TYPE_CHECKING:
    from runtime.access.syntax import Function

# A global offset alone does not make these give the whole launch's values.
RESTORED = ("get_group_id", "get_num_groups", "get_global_size", "get_global_offset", "get_global_linear_id")

# The constant is only for functions that this kernel never calls; a parameter hides it elsewhere.
_HEADER = """
__constant ulong16 tandem_launch = (ulong16)(0);
size_t tandem_pick(ulong4 v, uint d) { return d == 0 ? v.s0 : d == 1 ? v.s1 : d == 2 ? v.s2 : v.s3; }
size_t tandem_group_id(ulong16 launch, uint d) { return get_group_id(d) + tandem_pick(launch.scdef, d); }
#define get_global_size(d) tandem_pick(tandem_launch.s0123, d)
#define get_global_offset(d) tandem_pick(tandem_launch.s4567, d)
#define get_num_groups(d) tandem_pick(tandem_launch.s89ab, d)
#define get_group_id(d) tandem_group_id(tandem_launch, d)
#define get_global_linear_id() (((get_global_id(2) - tandem_launch.s6) * tandem_launch.s1 \\
    + get_global_id(1) - tandem_launch.s5) * tandem_launch.s0 + get_global_id(0) - tandem_launch.s4)
"""

# Here the launch's last two quarters are where the chunk stops and starts; the loop turns the latter into the ids.
_COARSE_HEADER = """
#ifndef TANDEM_TURNS
#define TANDEM_TURNS 2
#define TANDEM_ALONG 0
#define TANDEM_STRIDED 0
#endif
size_t tandem_id(uint d, uint turn) {
    if (d != TANDEM_ALONG) return get_global_id(d);
    if (!TANDEM_STRIDED) return get_global_id(d) * TANDEM_TURNS + turn;
    return get_global_id(d) + ((get_global_id(d) - get_local_id(d)) * (TANDEM_TURNS - 1) + turn * get_local_size(d));
}
ulong16 tandem_turned(ulong16 launch, uint turn) {
    launch.sc += tandem_id(0, turn);
    launch.sd += tandem_id(1, turn);
    launch.se += tandem_id(2, turn);
    return launch;
}
bool tandem_inside(ulong16 v) { return tandem_pick(v.scdef, TANDEM_ALONG) < tandem_pick(v.s89ab, TANDEM_ALONG); }
#define get_global_id(d) tandem_pick(tandem_launch.scdef, d)
"""
_COARSE_KERNEL = """
__kernel void {name}(ulong16 tandem_chunk{declared}) {{
    for (uint tandem_turn = 0; tandem_turn < TANDEM_TURNS; tandem_turn++) {{
        ulong16 tandem_launch = tandem_turned(tandem_chunk, tandem_turn);
        {copies}
        if (tandem_inside(tandem_launch))
            tandem_item(tandem_launch{passed});
    }}
}}
"""

Edit = tuple[int, int, str]  # start, stop, replacement


class NotEditable(Exception):
    """A macro produces a declaration that the transform would change, or hides a restored function."""


def coarsened(coarse_source: str, turns: int, along: int, strided: bool) -> str:
    """A work-item takes neighbouring ids along a dimension, or `strided`, ids that are a work-group's width apart."""
    values = {"TURNS": turns, "ALONG": along, "STRIDED": int(strided)}
    return "".join(f"#define TANDEM_{name} {value}\n" for name, value in values.items()) + coarse_source


def launch_arguments(grid: Grid, chunk: Chunk, bases: list[int], coarse: bool = False) -> list[bytes]:
    local = grid.local or (1,) * len(grid.size)
    ones, zeros = (1,) * (4 - len(local)), (0,) * (4 - len(local))
    groups = [size // width for size, width in zip(grid.size, local, strict=True)]
    first = [start // width for (start, _), width in zip(chunk, local, strict=True)]
    if coarse:
        first, groups = ([a + b for a, b in zip(grid.offset, ends, strict=True)] for ends in zip(*chunk, strict=True))
    launch = struct.pack("16Q", *grid.size, *ones, *grid.offset, *zeros, *groups, *ones, *first, *zeros)
    return [launch, *[base.to_bytes(8, "little", signed=True) for base in bases]]


def transform(text: str, kernel: "Function", params: tuple[Param, ...], declarations: list[Any], coarse: bool) -> str:
    replaced = (*RESTORED, "get_global_id") if coarse else RESTORED
    if re.search(rf"#\s*(define|undef)\s+({'|'.join(RESTORED)}|get_global_id)\b", code_only(text)):
        raise NotEditable
    if coarse and re.search(r"\b(__func__|__(PRETTY_)?FUNCTION__|_*asm_*)\b", code_only(text)):
        raise NotEditable
    source = text.encode()  # libclang counts bytes
    buffers = [index for index, param in enumerate(params) if param.kind == "global"]
    header, edits = _HEADER + _COARSE_HEADER * coarse, _rebase(source, kernel, params, buffers)
    helpers = _needing_launch(kernel, replaced)
    for function in {kernel.name: kernel, **helpers}.values():
        name, added = function.name, ["ulong16 tandem_launch"]
        if function is kernel:
            added += [f"long tandem_base_{index}" for index in buffers]
            name = "__attribute__((always_inline)) tandem_item" if coarse else name
        else:  # declarations get a new name; calls, which macros may have made, reach it through a macro
            name, given = f"tandem_with_{name}", [f"tandem_{n}" for n in range(len(function.params))]
            header += f"#define {function.name}({', '.join(given)}) {name}({', '.join(['tandem_launch', *given])})\n"
        opening = f"{name}({', '.join(added)}{',' if function.params else ''}"
        for cursor in declarations:
            if cursor.spelling == function.name:
                pattern = re.escape(function.name) + r"\s*\((\s*void\s*(?=\)))?"
                start, stop = _literal(source, cursor.location.offset, pattern)
                edits.append((start, stop, opening + "\n" * source.count(b"\n", start, stop)))
    for start, stop, replacement in sorted(edits, reverse=True):
        source = source[:start] + replacement.encode() + source[stop:]
    return header + source.decode() + (_coarse_kernel(kernel, len(buffers)) if coarse else "")


def _coarse_kernel(kernel: "Function", buffers: int) -> str:
    types = ["long"] * buffers + [param.cursor.type.spelling for param in kernel.params]
    declared = "".join(f", __typeof__({kind}) tandem_{index}" for index, kind in enumerate(types))
    # Some drivers let a kernel change its caller's copy of a struct.
    values = [index for index, param in enumerate(kernel.params, buffers) if param.type.kind != "pointer"]
    copies = " ".join(f"__typeof__(tandem_{index}) tandem_own_{index} = tandem_{index};" for index in values)
    passed = "".join(f", tandem_{'own_' * (index in values)}{index}" for index in range(len(types)))
    return _COARSE_KERNEL.format(name=kernel.name, declared=declared, copies=copies, passed=passed)


def _rebase(source: bytes, kernel: "Function", params: tuple[Param, ...], buffers: list[int]) -> list[Edit]:
    edits, prologue = [], ""
    for index in buffers:
        if name := params[index].name:  # renamed, not assigned to, because the pointer itself may be const
            given = f"tandem_buffer_{index}"
            edits.append((*_literal(source, kernel.params[index].cursor.location.offset, re.escape(name)), given))
            prologue += (
                f" __typeof__({given}) {name} = (__global void *)((__global char *){given} - tandem_base_{index});"
            )
    # Floating-point pragmas must stay first in the body.
    _, opened = _literal(
        source, kernel.body.cursor.extent.start.offset, r"\{(\s*#\s*pragma\s+(OPENCL|STDC|clang fp).*\n)*"
    )
    return [*edits, (opened, opened, prologue)]


def _literal(source: bytes, offset: int, pattern: str) -> tuple[int, int]:
    if match := re.compile(pattern.encode()).match(source, offset):
        return match.span()
    raise NotEditable


def _needing_launch(kernel: "Function", replaced: tuple[str, ...]) -> dict[str, "Function"]:
    """The helpers that call a replaced function, directly or not."""
    needs: dict[Function, bool] = {}

    def visit(function: "Function") -> bool:
        if function not in needs:
            calls = [node for node in function.body.walk() if node.kind == "call"]
            found = [visit(node.function) if node.function else node.op in replaced for node in calls]
            needs[function] = any(found)
        return needs[function]

    visit(kernel)
    return {function.name: function for function, needed in needs.items() if needed and function is not kernel}
