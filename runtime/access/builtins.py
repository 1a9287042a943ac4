"""What OpenCL's built-in functions read, write and return."""

import re
from dataclasses import dataclass

from msgspec.structs import replace

from runtime.access.effects import Effects
from runtime.access.prelude import GLOBAL_MEM_FENCE
from runtime.access.summary import AccessKind, Type
from runtime.access.syntax import VOID, Node, NotUnderstood
from runtime.access.transform import RESTORED, RESTORED_OF_GROUP
from runtime.access.values import BOOL, NULL, OFFSET, Value

_OF_GROUP = ("get_local_id", "get_local_size", "get_local_linear_id", *RESTORED_OF_GROUP)
_WORK_ITEM = {"get_global_id", "get_work_dim", *RESTORED, *_OF_GROUP}
_COMMUTATIVE: dict[str, AccessKind] = {
    "add": "add", "sub": "add", "inc": "add", "dec": "add",
    "min": "min", "max": "max", "and": "and", "or": "or", "xor": "xor",
}  # fmt: skip
_COSTLY = re.compile(r"(exp|log|pow|a?sin|a?cos|a?tan|erf|[lt]gamma|cbrt|rootn|hypot).*")
_COSTLY_OPERATIONS = 100
_NO_ARITHMETIC = re.compile("convert_|as_|vstore|shuffle|select|is")
_STORES_RESULT = ("sincos", "fract", "modf", "frexp", "remquo", "lgamma_r")
_VECTOR_MOVE = re.compile(r"v(load|store)(a?)(?:_half)?(\d*)(?:_rt[eznp])?")


@dataclass
class Builtin:
    """One call of a function that the source does not define."""

    effects: Effects
    node: Node
    args: list[Value]
    path: tuple[int, ...]
    result_used: bool

    def call(self) -> Value:
        name, effects = self.node.op, self.effects
        effects.sees_launch |= name in RESTORED
        effects.sees_groups |= name in _OF_GROUP or bool(re.search("barrier|work_group|sub_group", name))
        if "sub_group" in name:
            effects.keep_whole(f"devices have sub-groups of different sizes: {name} at {self.node.place}")
        if name == "get_enqueued_num_sub_groups":  # which the transform cannot restore
            raise NotUnderstood(f"{name} at {self.node.place}")
        flops = 2 if name in ("mad", "fma", "dot") else not _NO_ARITHMETIC.match(name)
        operand = self.node.children[0].type if self.node.children else VOID
        effects.count(_COSTLY_OPERATIONS if _COSTLY.fullmatch(name) else 1, flops, operand)
        if name in _WORK_ITEM:
            dimension = [effects.values.truth(arg) for arg in self.args]
            return effects.values.term(name, self.node.type.dtype, *dimension)
        if (result := self._integer(name)) is not None:
            return result
        given_buffer = any(effects.may_be_global(arg) for arg in self.args)
        if name in ("to_global", "to_local", "to_private"):
            return effects.values.select(effects.values.symbol(BOOL), self.args[0], NULL)
        if match := _VECTOR_MOVE.fullmatch(name):
            self._vector_move(match[1] == "store", bool(match[2]), int(match[3] or 1))
        elif name.endswith("fence") and name != "get_fence":
            self._fence()
        elif name == "atomic_init":
            self._touch("write", self.args[0], self._pointee(0))
        elif match := re.fullmatch("atom(?:ic)?_(?:fetch_)?(.*?)(?:_explicit)?", name):
            self._atomic(match[1])
        elif name in ("async_work_group_copy", "async_work_group_strided_copy"):
            self._async_copy()
        elif match := re.fullmatch("(read|write)_image(f|h|i|ui)", name):
            self._image("read" if match[1] == "read" else "write", match[2].replace("h", "f"))
        elif name in _STORES_RESULT:
            self._touch("write", self.args[-1], self._pointee(-1))
        elif name not in ("prefetch", "printf", "get_fence") and not name.startswith("get_image_") and given_buffer:
            raise NotUnderstood(f"{name} is given a buffer at {self.node.place}")
        return effects.values.unknown(self.node.type)

    def _pointee(self, index: int) -> Type:
        return self.node.children[index].type.element or VOID

    def _touch(self, kind: AccessKind, pointer: Value, element: Type, count: int = 1, dtype: str = "") -> None:
        self.effects.assume_aligned(pointer, element.align)
        self.effects.record(kind, pointer, element.size * count, not element.padded, self.path, self.node, dtype)

    def _integer(self, name: str) -> int | None:
        """The integer functions that indices are usually made with."""
        values, dtype = self.effects.values, self.node.type.dtype
        args = [arg for arg in self.args if isinstance(arg, int)]
        if not self.node.type.integer or not args or len(args) != len(self.args):
            return None
        if name in ("min", "max"):
            return values.term(name, dtype, *args)
        if name == "clamp":
            return values.term("min", dtype, values.term("max", dtype, args[0], args[1]), args[2])
        if name == "abs":
            return values.term("abs", dtype, args[0])
        if name == "select":
            return values.term("select", dtype, args[2], args[1], args[0])
        if name in ("mul24", "mad24"):
            product = values.term("mul24", dtype, args[0], args[1])
            return values.term("add", dtype, product, args[2]) if name == "mad24" else product
        if re.fullmatch("convert_[a-z]+", name):
            return values.cast(args[0], dtype)
        return None

    def _vector_move(self, store: bool, aligned: bool, lanes: int) -> None:
        element = self._pointee(-1)
        stride = element.size * (4 if aligned and lanes == 3 else lanes)
        if aligned:
            self.effects.assume_aligned(self.args[-1], stride)
        pointer = self.effects.values.advance(self.args[-1], self.args[-2], stride)
        self._touch("write" if store else "read", pointer, element, lanes)

    def _fence(self) -> None:
        flags = self.node.children[0]
        while flags.kind == "cast":
            flags = flags.children[0]
        if flags.kind != "constant" or flags.number & GLOBAL_MEM_FENCE:
            self.effects.keep_whole(f"work-groups may communicate: {self.node.op} at {self.node.place}")

    def _atomic(self, op: str) -> None:
        pointer, element = self.args[0], self._pointee(0)
        if op in _COMMUTATIVE and element.integer and not self.result_used:
            self._touch(_COMMUTATIVE[op], pointer, element, dtype=element.dtype)
            return
        for arg, node in zip(self.args, self.node.children, strict=True):
            if node.type.kind == "pointer" and node.type.element:
                self.effects.record("read", arg, node.type.element.size, False, self.path, self.node)
                if op != "load":
                    self.effects.record("write", arg, node.type.element.size, False, self.path, self.node)
        if self.effects.may_be_global(pointer):
            problem = "its result is used" if op in _COMMUTATIVE and element.integer else "it cannot be combined"
            self.effects.keep_whole(f"the global atomic {self.node.op} at {self.node.place}: {problem}")

    def _async_copy(self) -> None:
        """The same as a loop over the elements; a stride applies to the global side."""
        values, element = self.effects.values, self._pointee(0)
        counter = values.symbol(OFFSET)
        count = values.cast(values.truth(self.args[2]), OFFSET)
        self.path += (values.term("loop", BOOL, counter, values.term("lt", BOOL, counter, count)),)
        sides: tuple[tuple[AccessKind, Value], ...] = (("read", self.args[1]), ("write", self.args[0]))
        for kind, pointer in sides:
            index = counter
            if "strided" in self.node.op and self.effects.may_be_global(pointer):
                index = values.term("mul", OFFSET, counter, values.cast(values.truth(self.args[3]), OFFSET))
            self._touch(kind, values.advance(pointer, index, element.size), element)

    def _image(self, kind: AccessKind, pixels: str) -> None:
        self.effects.record_anywhere(kind, self.args[0], self.path, self.node)
        for image, _ in self.effects.values.targets(self.args[0]):
            if image.param >= 0:
                self.effects.params[image.param] = replace(self.effects.params[image.param], pixels=pixels)
