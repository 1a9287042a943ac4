"""The job file's format. See docs/jobs.md."""

from typing import Annotated, Any

from msgspec import Meta, Struct, field, json

from runtime.job.model import Tolerance

VERSION = 1

# NumPy would take `float` and `int` for 64 bits; next to a kernel they mean what they do in C.
C_TYPES = {
    "char": "int8", "uchar": "uint8", "short": "int16", "ushort": "uint16", "int": "int32", "uint": "uint32",
    "long": "int64", "ulong": "uint64", "half": "float16", "float": "float32", "double": "float64",
}  # fmt: skip
DTYPES = [*C_TYPES.values(), "complex64", "complex128"]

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
    """An array: a .npy or .npz `file`, or a `dtype` and a `shape` with a raw `file` or `init` as its contents."""

    dtype: Annotated[str, Meta(extra_json_schema={"enum": [*DTYPES, *C_TYPES]})] | None = None
    shape: Sizes | None = None
    init: Expression | list[Any] | Init | None = None
    file: str | None = None
    tolerance: Tolerance = field(default_factory=Tolerance)


class KernelEntry(Struct, forbid_unknown_fields=True):
    """A launch of the kernel `name` in the file `src`. Sizes and scalars may be arithmetic over the params."""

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
    """Entries that are repeated. Expressions in them may use the `index`."""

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
    parts[BufferEntry.__name__] |= {"if": {"required": ["file"]}, "then": {"not": {"required": ["init"]}}}
    parts[BufferEntry.__name__] |= {"else": {"required": ["dtype", "shape"]}}
    for holder in (job, parts[LoopEntry.__name__]):
        holder["properties"]["kernels"]["items"] = {"if": {"required": ["repeat"]}, "then": loop, "else": kernel}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | job | {"title": "Tandem job", "$defs": parts}
