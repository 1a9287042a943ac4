"""The one source transform: lets a chunk see the whole launch, and a device hold part of a buffer.

The kernel gains leading parameters: the whole launch's sizes, then for each global buffer the byte of it that
sits at the start of the device's memory object. Helpers that need the first are handed it too.

A coarse kernel goes one step further: it is told its ids as well, and a new kernel calls it for several in turn.
"""

import re
import struct
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from runtime.access.directives import code_only, directives
from runtime.access.grid import Chunk, Grid
from runtime.access.summary import Declaration, Param

if TYPE_CHECKING:
    from runtime.access.syntax import Function

# A global offset alone does not make these give the whole launch's values.
RESTORED_OF_GROUP = ("get_group_id", "get_num_groups", "get_enqueued_local_size")
RESTORED = (*RESTORED_OF_GROUP, "get_global_size", "get_global_offset", "get_global_linear_id")

# The launch is its sizes, its offsets, its counts of groups and the chunk's first group, each in a quarter. The last
# lanes of the first three hold its local size. Groups that are smaller than that run in an NDRange of their own.
# The constant is only for functions that this kernel never calls; a parameter hides it elsewhere.
# CPU compilers warn of passing so wide a vector, and NVIDIA's warns of being told not to.
_HEADER = """
#ifdef __has_warning
#if __has_warning("-Wpsabi")
#pragma clang diagnostic ignored "-Wpsabi"
#endif
#endif
__constant ulong16 tandem_launch = (ulong16)(0);
size_t tandem_pick(ulong3 v, uint d, size_t beyond) { return d == 0 ? v.s0 : d == 1 ? v.s1 : d == 2 ? v.s2 : beyond; }
size_t tandem_group_id(ulong16 launch, uint d) {
    bool uneven = get_local_size(d) != tandem_pick(launch.s37b, d, 1);
    return uneven ? tandem_pick(launch.s89a, d, 1) - 1 : get_group_id(d) + tandem_pick(launch.scde, d, 0);
}
#define get_global_size(d) tandem_pick(tandem_launch.s012, d, 1)
#define get_global_offset(d) tandem_pick(tandem_launch.s456, d, 0)
#define get_num_groups(d) tandem_pick(tandem_launch.s89a, d, 1)
#define get_enqueued_local_size(d) tandem_pick(tandem_launch.s37b, d, 1)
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
bool tandem_inside(ulong16 v) { return tandem_pick(v.scde, TANDEM_ALONG, 0) < tandem_pick(v.s89a, TANDEM_ALONG, 1); }
#define get_global_id(d) tandem_pick(tandem_launch.scde, d, 0)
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

_LOCAL_PRAGMAS = r"((no)?unroll|ivdep|clang (loop|fp)|(OPENCL|STDC) FP_CONTRACT)"  # they end with their function

Edit = tuple[int, int, str]  # start, stop, replacement


class NotEditable(Exception):
    """A macro produces a declaration that the transform would change, or hides a restored function."""


def coarsened(coarse_source: str, turns: int, along: int, strided: bool) -> str:
    """A work-item takes neighbouring ids along a dimension, or `strided`, ids that are a work-group's width apart."""
    values = {"TURNS": turns, "ALONG": along, "STRIDED": int(strided)}
    return "".join(f"#define TANDEM_{name} {value}\n" for name, value in values.items()) + coarse_source


def launch_arguments(grid: Grid, chunk: Chunk, bases: list[int], coarse: bool = False) -> list[bytes]:
    local = grid.local or (1,) * len(grid.size)
    ones, zeros = (1,) * (3 - len(local)), (0,) * (3 - len(local))
    groups = [-(-size // width) for size, width in zip(grid.size, local, strict=True)]
    first = [start // width for (start, _), width in zip(chunk, local, strict=True)]
    if coarse:
        first, groups = ([a + b for a, b in zip(grid.offset, ends, strict=True)] for ends in zip(*chunk, strict=True))
    x, y, z = (*local, *ones)
    launch = struct.pack("16Q", *grid.size, *ones, x, *grid.offset, *zeros, y, *groups, *ones, z, *first, *zeros, 0)
    return [launch, *[base.to_bytes(8, "little", signed=True) for base in bases]]


class Editor:
    """Transforms any of the kernels of one source."""

    def __init__(self, text: str, declarations: Sequence[Declaration]) -> None:
        code, self._source = code_only(text), text.encode()  # libclang counts bytes
        self._redefines = bool(re.search(rf"#\s*(define|undef)\s+({'|'.join(RESTORED)}|get_global_id)\b", code))
        self._names_itself = bool(re.search(r"\b(__func__|__(PRETTY_)?FUNCTION__|_*asm_*)\b", code))
        self._has_order = bool(re.search(rf'__COUNTER__|_Pragma(?!\s*\(\s*"{_LOCAL_PRAGMAS})', code))
        self._declarations = defaultdict[str, list[Declaration]](list)
        for each in declarations:
            self._declarations[each.name].append(each)
        self._removals = {each.offsets[1:3]: self._removal(each) for each in declarations if each.is_definition}

    def transform(self, kernel: "Function", params: tuple[Param, ...], coarse: bool, alone: bool) -> str:
        """If it is to stand `alone`, the functions that it does not call are left out."""
        if self._redefines or (coarse and self._names_itself):
            raise NotEditable
        source, buffers = self._source, [index for index, param in enumerate(params) if param.kind == "global"]
        header, edits = _HEADER + _COARSE_HEADER * coarse, _rebase(source, kernel, params, buffers)
        called = _needs_launch(kernel, (*RESTORED, "get_global_id") if coarse else RESTORED)
        edits += self._without_others({function.start for function in called}) if alone else []
        for function in {each.name: each for each, needs in called.items() if needs or each is kernel}.values():
            name, added = function.name, ["ulong16 tandem_launch"]
            if function is kernel:
                added += [f"long tandem_base_{index}" for index in buffers]
                name = "__attribute__((always_inline)) tandem_item" if coarse else name
            else:  # declarations get a new name; calls, which macros may have made, reach it through a macro
                name, given = f"tandem_with_{name}", [f"tandem_{n}" for n in range(len(function.params))]
                passed = ", ".join(["tandem_launch", *given])
                header += f"#define {function.name}({', '.join(given)}) {name}({passed})\n"
            opening = f"{name}({', '.join(added)}{',' if function.params else ''}"
            for each in self._declarations[function.name]:
                start, stop = _literal(source, each.offsets[2], re.escape(function.name) + r"\s*\((\s*void\s*(?=\)))?")
                edits.append((start, stop, opening + "\n" * source.count(b"\n", start, stop)))
        parts, done = [header], 0
        for start, stop, replacement in sorted(edits):
            if start < done:
                raise NotEditable
            parts += source[done:start].decode(), replacement
            done = stop
        return "".join([*parts, source[done:].decode(), _coarse_kernel(kernel, len(buffers)) if coarse else ""])

    def _without_others(self, kept: set[int]) -> list[Edit]:
        """All or none, because one that stayed might call one that went."""
        edits = [edit for (start, _), edit in self._removals.items() if start not in kept]
        shared = len({start for start, _ in self._removals}) < len(self._removals)  # one macro makes several
        if None in edits or shared or self._has_order:
            raise NotEditable
        return list(filter(None, edits))

    def _removal(self, definition: Declaration) -> Edit | None:
        """Its lines stay. None unless it is all written out, with nothing before it that might belong to it."""
        before, start, _, stop = definition.offsets
        gap, own = (code_only(self._source[a:b].decode()) for a, b in ((before, start), (start, stop)))
        if re.sub(r"(?m)^\s*#.*|[\s;]", "", gap) or not own.endswith("}") or before > start:
            return None
        lines = [""] * (self._source.count(b"\n", start, stop) + 1)
        text = self._source[start:stop].decode()
        for directive in directives(own):
            if not (directive.name == "pragma" and re.match(_LOCAL_PRAGMAS, directive.rest)):
                first, kept = text.count("\n", 0, directive.start), text[directive.start : directive.stop].split("\n")
                lines[first : first + len(kept)] = kept
        return start, stop, "\n".join(lines)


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


def _needs_launch(kernel: "Function", replaced: tuple[str, ...]) -> dict["Function", bool]:
    """The kernel and all its helpers, each with whether it calls a replaced function, directly or not."""
    needs: dict[Function, bool] = {}

    def visit(function: "Function") -> bool:
        if function not in needs:
            calls = [node for node in function.body.walk() if node.kind == "call"]
            found = [visit(node.function) if node.function else node.op in replaced for node in calls]
            needs[function] = any(found)
        return needs[function]

    visit(kernel)
    return needs
