"""Reads PySchedCL's `dag.graph` files: a line for each kernel, then `---`, a line for each edge, and `---`."""

import ast
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from runtime.errors import InputError, located
from runtime.job.decoding import convert
from runtime.job.expressions import whole_number
from runtime.job.model import Job
from runtime.job.pyschedcl import Producer, Spec, job_of, listed_lines, load_spec
from runtime.job.schema import Expression

_KERNEL = re.compile(r"(\d{1,18})\s+([^{]+?)\s*(\{.*)?")
_EDGE = re.compile(r"(\d{1,18})\s+(\d{1,18})\s*->\s*(\d{1,18})\s+(\d{1,18})")


def read_dag(path: Path, text: str, settings: Mapping[str, str], search: Sequence[Path]) -> Job:
    specs: dict[str, Spec] = {}
    files: dict[str, Path] = {}
    section = 0
    for number, line in listed_lines(text):
        with located(f"line {number}"):
            if re.fullmatch(r"-{3,}", line):
                section += 1
            elif section == 0:
                if _EDGE.fullmatch(line):
                    raise InputError("a line of --- must come between the kernels and the edges")
                if not (match := _KERNEL.fullmatch(line)):
                    raise InputError(f'{line[:80]!r} is not `id spec.json {{"variable": value}}` or `---`')
                if (id := str(int(match[1]))) in specs:
                    raise InputError(f"id {id} is given twice")
                files[id], specs[id] = load_spec(match[2], path, search)
                _set_variables(specs[id], match[3] or "{}")
            elif section == 1:
                _add_edge(specs, line)
            else:
                raise InputError("nothing may follow the second ---")
    return job_of(path, specs, files, settings, search, graph=True)


def _set_variables(spec: Spec, text: str) -> None:
    """They are written as a Python dict, in which a key may repeat."""
    try:
        written = ast.literal_eval(text)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise InputError(f'{text[:80]!r} is not variables and their values, such as {{"n": 64}}') from None
    with located("the variables"):
        variables = convert(written, dict[str, Expression])
    spec.symbolic_variables = variables | {k: v for k, v in spec.symbolic_variables.items() if k not in variables}
    if "partition" in variables:
        with located("partition"):
            spec.partition = whole_number(convert(variables["partition"], float), 0)
    if "localWorkSize" in variables:
        with located("localWorkSize needs the spec's workDimension"):
            if (dimensions := convert(spec.work_dimension, int)) not in (1, 2, 3):
                raise InputError(f"{dimensions} is not 1, 2 or 3")
        spec.local_work_size = ["localWorkSize"] * dimensions
    spec.depends = []  # only the edges count
    for buffer in spec.buffers:
        buffer.producer = None


def _add_edge(specs: Mapping[str, Spec], line: str) -> None:
    if not (match := _EDGE.fullmatch(line)):
        raise InputError(f"{line[:80]!r} is not `id pos->id pos` or `---`")
    source, source_pos, target, target_pos = map(int, match.groups())
    for id, pos in ((source, source_pos), (target, target_pos)):
        if str(id) not in specs:
            raise InputError(f"no kernel has id {id}")
        if all(buffer.pos != pos for buffer in specs[str(id)].buffers):
            raise InputError(f"id {id} ({specs[str(id)].name}) has no buffer at pos {pos}")
    consumer = specs[str(target)]
    consumer.depends.append(source)
    for buffer in (*consumer.input_buffers, *consumer.io_buffers):  # an edge to an output only orders the two
        if buffer.pos == target_pos:
            buffer.producer = Producer(source, source_pos)
