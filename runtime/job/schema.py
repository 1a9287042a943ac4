"""The job file's format. See docs/jobs.md."""

from typing import Annotated, Any

from msgspec import Meta, Struct, field, json

from runtime.job.model import Tolerance

VERSION = 1

Expression = int | float | str
Sizes = Expression | list[Expression]


class JobFile(Struct, forbid_unknown_fields=True):
    kernels: Annotated[list[Any], Meta(min_length=1)]
    buffers: dict[str, Any] = {}
    params: dict[str, Any] = {}
    outputs: list[str] | None = None
    version: Annotated[int, Meta(ge=VERSION, le=VERSION)] = VERSION
    description: str = ""
    schema: str = field(default="", name="$schema")  # for editors


class Init(Struct, forbid_unknown_fields=True):
    random: tuple[Expression, Expression] | None = None  # from, up to
    arange: tuple[Expression, Expression] | None = None  # start, step


class BufferEntry(Struct, forbid_unknown_fields=True):
    dtype: str | None = None
    shape: Sizes | None = None
    init: Expression | list[Any] | Init | None = None
    file: str | None = None
    tolerance: Tolerance = field(default_factory=Tolerance)


class KernelEntry(Struct, forbid_unknown_fields=True):
    name: str
    src: str
    size: Sizes = field(name="global")
    args: list[Any] | dict[str, Any]
    local: Sizes | None = None
    offset: Sizes | None = None
    defines: dict[str, Expression | bool | None] = {}
    options: str | list[str] = ""
    partition: Expression | None = None
    device: str | None = None
    flops: Expression | None = None
    coarsen: Expression | dict[str, Expression] | None = None
    tune: dict[str, Annotated[list[Expression], Meta(min_length=1)]] = {}


class Save(Struct, forbid_unknown_fields=True):
    buffers: Annotated[list[str], Meta(min_length=1)]
    every: Expression = 1


class LoopEntry(Struct, forbid_unknown_fields=True):
    repeat: Expression
    kernels: Annotated[list[Any], Meta(min_length=1)]
    index: str | None = None
    swap: list[Annotated[list[str], Meta(min_length=2)]] = []
    save: Save | None = None


def json_schema() -> dict[str, Any]:
    """The structs leave entries open, so that each can be read with its own place in any message."""
    (_, buffer, kernel, loop), parts = json.schema_components(
        [JobFile, BufferEntry, KernelEntry, LoopEntry], ref_template="#/$defs/{name}"
    )
    job: dict[str, Any] = parts.pop(JobFile.__name__)
    job["properties"]["buffers"]["additionalProperties"] = buffer
    job["properties"]["params"]["additionalProperties"] = json.schema(Expression)
    for holder in (job, parts[LoopEntry.__name__]):
        holder["properties"]["kernels"]["items"] = {"anyOf": [kernel, loop]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | job | {"title": "Tandem job", "$defs": parts}
