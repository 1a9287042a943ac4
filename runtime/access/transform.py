"""Lets a chunk see the whole launch, and a device hold part of a buffer.

The kernel gains leading parameters: the whole launch's sizes, then for each global buffer the byte of it that
sits at the start of the device's memory object. Helpers that need the first are handed it too.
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

# CPU compilers warn of passing a ulong16, and NVIDIA's warns of being told not to.
QUIET_HEADER = """
#ifdef __has_warning
#if __has_warning("-Wpsabi")
#pragma clang diagnostic ignored "-Wpsabi"
#endif
#endif
"""
# The launch is its sizes, its offsets, its counts of groups and the chunk's first group, each in a quarter. The last
# lanes of the first three hold its local size. Groups that are smaller than that run in an NDRange of their own.
# The constant is only for functions that this kernel never calls; a parameter hides it elsewhere.
_HEADER = """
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

_LOCAL_PRAGMAS = r"((no)?unroll|ivdep|clang (loop|fp)|(OPENCL|STDC) FP_CONTRACT)"  # they end with their function

Edit = tuple[int, int, str]  # start, stop, replacement


class NotEditable(Exception):
    """A macro produces a declaration that the transform would change, or hides a restored function."""


def launch_arguments(grid: Grid, chunk: Chunk, bases: list[int], rewritten: bool = False) -> list[bytes]:
    """For a `rewritten` kernel, the launch's last two quarters are the ids at which the chunk stops and starts."""
    local = grid.local or (1,) * len(grid.size)
    ones, zeros = (1,) * (3 - len(local)), (0,) * (3 - len(local))
    groups = [-(-size // width) for size, width in zip(grid.size, local, strict=True)]
    first = [start // width for (start, _), width in zip(chunk, local, strict=True)]
    if rewritten:
        first, groups = ([a + b for a, b in zip(grid.offset, ends, strict=True)] for ends in zip(*chunk, strict=True))
    x, y, z = (*local, *ones)
    launch = struct.pack("16Q", *grid.size, *ones, x, *grid.offset, *zeros, y, *groups, *ones, z, *first, *zeros, 0)
    return [launch, *[base.to_bytes(8, "little", signed=True) for base in bases]]


class Editor:
    """Transforms any of the kernels of one source."""

    def __init__(self, text: str, declarations: Sequence[Declaration]) -> None:
        code, self._source = code_only(text), text.encode()  # libclang counts bytes
        self._redefines = bool(re.search(rf"#\s*(define|undef)\s+({'|'.join(RESTORED)})\b", code))
        self._has_order = bool(re.search(rf'__COUNTER__|_Pragma(?!\s*\(\s*"{_LOCAL_PRAGMAS})', code))
        self._declarations = defaultdict[str, list[Declaration]](list)
        for each in declarations:
            self._declarations[each.name].append(each)
        self._removals = {each.offsets[1:3]: self._removal(each) for each in declarations if each.is_definition}

    def transform(self, kernel: "Function", params: tuple[Param, ...], alone: bool) -> str:
        """If it is to stand `alone`, the functions that it does not call are left out."""
        if self._redefines:
            raise NotEditable
        source, buffers = self._source, [index for index, param in enumerate(params) if param.kind == "global"]
        header, edits = QUIET_HEADER + _HEADER, _rebase(source, kernel, params, buffers)
        called = _needs_launch(kernel)
        edits += self._without_others({function.start for function in called}) if alone else []
        for function in {each.name: each for each, needs in called.items() if needs or each is kernel}.values():
            name, added = function.name, ["ulong16 tandem_launch"]
            if function is kernel:
                added += [f"long tandem_base_{index}" for index in buffers]
            else:  # declarations get a new name; calls, which macros may have made, reach it through a macro
                name, given = f"tandem_with_{name}", [f"tandem_{n}" for n in range(len(function.params))]
                passed = ", ".join(["tandem_launch", *given])
                header += f"#define {function.name}({', '.join(given)}) {name}({passed})\n"
            opening = f"{name}({', '.join(added)}{',' if function.params else ''}"
            for each in self._declarations[function.name]:
                start, stop = _literal(source, each.offsets[2], re.escape(function.name) + r"\s*\((\s*void\s*(?=\)))?")
                edits.append((start, stop, opening + "\n" * source.count(b"\n", start, stop)))
        return header + spliced(source, edits)

    def without_functions(self) -> str:
        """As far as that can be done."""
        try:
            return spliced(self._source, self._without_others(set()))
        except NotEditable:
            return self._source.decode()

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


def spliced(source: bytes, edits: Sequence[Edit]) -> str:
    parts, done = list[str](), 0
    for start, stop, replacement in sorted(edits):
        if start < done:
            raise NotEditable
        parts += source[done:start].decode(), replacement
        done = stop
    return "".join([*parts, source[done:].decode()])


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


def _needs_launch(kernel: "Function") -> dict["Function", bool]:
    """The kernel and all its helpers, each with whether it calls a restored function, directly or not."""
    needs: dict[Function, bool] = {}

    def visit(function: "Function") -> bool:
        if function not in needs:
            calls = [node for node in function.body.walk() if node.kind == "call"]
            found = [visit(node.function) if node.function else node.op in RESTORED for node in calls]
            needs[function] = any(found)
        return needs[function]

    visit(kernel)
    return needs
