"""Evaluates a kernel's expressions symbolically, recording the memory that they touch."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace

from runtime.access.builtins import Builtin
from runtime.access.effects import Effects
from runtime.access.summary import Type
from runtime.access.syntax import UNFOLLOWED, VOID, Function, Node, NotUnderstood
from runtime.access.values import BOOL, LOST, PRIVATE, Value, assemble, leaves, parts_of

MAX_STEPS = 200_000  # helpers are inlined, which can multiply without end

_INT = Type("int", "number", 4, 4, "i4")


@dataclass
class State:
    """The variables' values at a point of the program, and the conditions for getting there."""

    slots: dict[tuple[int, int], Value]  # by variable and byte offset in it
    path: tuple[int, ...]

    def under(self, *conditions: int) -> "State":
        return State(dict(self.slots), self.path + conditions)


@dataclass(frozen=True)
class Place:
    """What an lvalue names: part of a followed variable, or else memory."""

    type: Type
    variable: int | None = None
    offset: int = 0
    pointer: Value = PRIVATE
    partial: bool = False  # some lanes of the vector here, but it is not known which


class Expressions(ABC):
    def __init__(self, effects: Effects) -> None:
        self.effects = effects
        self.values = effects.values
        self.state = State({}, ())
        self.unfollowed: set[int | None] = {UNFOLLOWED}  # and variables whose address is taken
        self._steps = 0

    @abstractmethod
    def call(self, function: Function, args: list[Value], result: Type) -> Value: ...

    def join(self, a: State, b: State) -> State:
        """The state after two paths meet. No work-item takes both."""
        shared = next((i for i, (x, y) in enumerate(zip(a.path, b.path, strict=False)) if x != y), None)
        if shared is None:
            raise NotUnderstood("control flow that cannot be told apart")
        via_a, via_b = self.values.all_of(a.path[shared:]), self.values.all_of(b.path[shared:])
        slots = {
            key: self.values.select(via_a, value, b.slots[key]) for key, value in a.slots.items() if key in b.slots
        }
        rest = () if self.values.opposite(via_a, via_b) else (self.values.term("either", BOOL, via_a, via_b),)
        return State(slots, a.path[:shared] + rest)

    def value(self, node: Node, used: bool = True) -> Value:
        self._steps += 1
        if self._steps > MAX_STEPS:
            raise NotUnderstood("more code than the analysis will inline")
        arithmetic = node.kind in ("binary", "update") and node.op in ("+", "-", "*", "/")
        self.effects.count(node.kind in ("binary", "update", "unary", "index"), arithmetic, node.type)
        match node.kind:
            case "constant":
                return self.values.constant(node.number, node.type.dtype)
            case "unknown":
                return self.values.unknown(node.type)
            case "cast":
                operand = node.children[0]
                value = self.value(operand, node.type != VOID)
                if node.type.kind == "vector" and any(part.type.kind == "bool" for part in operand.walk()):
                    value = None  # `true` may become -1 in a vector, through what looks like a plain cast
                return self.values.convert(value, operand.type, node.type)
            case "variable" | "index" | "member" | "swizzle":
                return self._read(node)
            case "unary":
                return self._unary(node)
            case "binary":
                return self._binary(node, used)
            case "update":
                return self._update(node, node.op, self.value(node.children[1]), node.children[1].type)[1]
            case "choose":
                return self._choose(node)
            case "list":
                return self._list(node)
            case "call":
                args = [self.value(child) for child in node.children]
                if node.function:
                    return self.call(node.function, args, node.type)
                return Builtin(self.effects, node, args, self.state.path, used).call()
        raise NotUnderstood(f"an unusual construct at {node.place}")

    def _read(self, node: Node) -> Value:
        if node.kind == "index" and (table := _table(node)):
            self.value(node.children[1])
            return self.values.symbol(node.type.dtype, table)
        place = self._place(node)
        if node.type.kind == "array":
            return place.pointer
        value = self._load(place, node)
        return self.values.unknown(node.type) if place.partial else value

    def _place(self, node: Node) -> Place:
        if node.kind == "variable":
            return self.variable(node)
        if node.kind == "member":
            return self._within(self._place(node.children[0]), node.number, node.type)
        if node.kind == "swizzle" or (node.kind == "index" and node.children[0].type.kind == "vector"):
            vector = self._place(node.children[0])
            for index in node.children[1:]:
                self.value(index)
            if len(node.lanes) == 1 and not (vector.partial or node.children[0].kind == "swizzle"):
                return self._within(vector, node.lanes[0] * node.type.size, node.type)
            return replace(vector, partial=vector.partial or node.type != vector.type or vector.variable is not None)
        if node.kind == "index" or (node.kind, node.op) == ("unary", "*"):
            pointer = self.value(node.children[0])
            if node.kind == "index":
                pointer = self.values.advance(pointer, self.value(node.children[1]), node.type.size)
            self.effects.assume_aligned(pointer, node.type.align)
            return Place(node.type, pointer=LOST if pointer is None else pointer)
        self.values.escape(self.value(node))  # a temporary, such as a call's result
        return Place(node.type)

    def variable(self, node: Node) -> Place:
        return Place(node.type, None if node.number in self.unfollowed else node.number)

    def _within(self, whole: Place, offset: int, kind: Type) -> Place:
        if whole.variable is not None and whole.type.kind != "other":  # the members of a union overlap
            return Place(kind, whole.variable, whole.offset + offset)
        return Place(kind, pointer=self.values.advance(whole.pointer, self.values.constant(offset), 1))

    def _load(self, place: Place, node: Node) -> Value:
        if (variable := place.variable) is None:
            full = not (place.partial or place.type.padded)
            self.effects.record("read", place.pointer, place.type.size, full, self.state.path, node)
            return self.values.unknown(place.type)
        if place.type.kind == "other":  # an image is followed like a pointer
            return self.state.slots.get((variable, place.offset))

        def leaf(offset: int, kind: Type) -> Value:
            value = self.state.slots.get((variable, place.offset + offset))
            return self.values.unknown(kind) if value is None else value

        return assemble(place.type, leaf)

    def store(self, place: Place, value: Value, node: Node) -> None:
        if place.variable is None:
            self.values.escape(value)
            full = not (place.partial or place.type.padded)
            self.effects.record("write", place.pointer, place.type.size, full, self.state.path, node)
        elif place.type.kind == "other":
            self.state.slots[place.variable, place.offset] = value
        else:
            parts = parts_of(self.values.unknown(place.type) if place.partial else value)
            for offset, _ in leaves(place.type):
                self.state.slots[place.variable, place.offset + offset] = parts.get(offset)

    def _unary(self, node: Node) -> Value:
        operand = node.children[0]
        if node.op == "*":
            return self._read(node)
        if node.op == "&":
            return self._place(operand).pointer
        if node.op[:-1] in ("pre", "post"):
            before, after = self._update(node, node.op[-1], self.values.constant(1, "i4"), _INT)
            return after if node.op.startswith("pre") else before
        value = self.value(operand)
        if node.op == "+":
            return value
        if not node.type.integer:
            return self.values.unknown(node.type)
        if node.op == "!":
            return self.values.negate(self.values.truth(value))
        minuend = self.values.constant(0 if node.op == "-" else -1, node.type.dtype)
        return self.values.binary("-", minuend, value, (node.type, node.type), node.type)

    def _binary(self, node: Node, used: bool) -> Value:
        left, right = node.children
        if node.op == "=":
            if left.type.kind == "array":
                raise NotUnderstood(f"a pointer with an array's type at {node.place}")
            value = self.value(right)
            self.store(self._place(left), value, left)
            return value
        if node.op == ",":
            self.value(left, used=False)
            return self.value(right, used)
        first = self.value(left)
        if node.op in ("&&", "||") and node.type.integer:
            condition = self.values.truth(first)
            goes_on = condition if node.op == "&&" else self.values.negate(condition)
            second = self.values.truth(self._branch(goes_on, lambda: self.value(right), lambda: None)[0])
            return self.values.term("both" if node.op == "&&" else "either", BOOL, condition, second)
        return self.values.binary(node.op, first, self.value(right), (left.type, right.type), node.type)

    def _update(self, node: Node, symbol: str, operand: Value, kind: Type) -> tuple[Value, Value]:
        """`target symbol= operand`: the target's value before and after."""
        target = node.children[0]
        place = self._place(target)
        before = self._load(place, target)
        common = target.type
        if common.integer:
            candidates = (_INT, common) if symbol in ("<<", ">>") else (_INT, common, kind)
            common = max(candidates, key=lambda each: (not each.integer, each.size, each.dtype))
        if place.partial:
            before = self.values.unknown(target.type)
        after = self.values.binary(symbol, before, operand, (target.type, kind), common)
        after = self.values.convert(after, common, target.type)
        self.store(place, after, target)
        return before, after

    def _choose(self, node: Node) -> Value:
        test, then, otherwise = node.children
        condition = self.values.truth(self.value(test))
        if test.type.kind == "vector":  # both sides are evaluated, and each lane takes one
            self.value(then)
            self.value(otherwise)
            return self.values.unknown(node.type)
        chosen = self.values.select(
            condition, *self._branch(condition, lambda: self.value(then), lambda: self.value(otherwise))
        )
        return self.values.unknown(node.type) if chosen is None else chosen

    def _branch(self, condition: int, then: Callable[[], Value], otherwise: Callable[[], Value]) -> tuple[Value, Value]:
        entry = self.state
        self.state = entry.under(condition)
        first, after_first = then(), self.state
        self.state = entry.under(self.values.negate(condition))
        second = otherwise()
        self.state = self.join(after_first, self.state)
        return first, second

    def _list(self, node: Node) -> Value:
        """An initializer. It is followed if it gives each lane or field one plain value."""
        given = [self.value(child) for child in node.children]
        layout = [(offset, kind) for _, offset, kind in node.type.fields]
        if node.type.kind == "vector" and (lane := node.type.element):
            layout = [(index * lane.size, lane) for index in range(node.type.count)]
        types = [child.type for child in node.children] + [kind for _, kind in layout]
        if layout and len(layout) == len(given) and all(kind.kind in ("number", "pointer") for kind in types):
            converted = {
                offset: self.values.convert(value, child.type, kind)
                for (offset, kind), value, child in zip(layout, given, node.children, strict=True)
            }
            return assemble(node.type, lambda offset, _: converted[offset])
        for value in given:
            self.values.escape(value)
        return self.values.unknown(node.type)


def _table(index: Node) -> tuple[int, ...]:
    """The bounds of `index`, if it looks up a constant table."""
    decayed = index.children[0]
    array = decayed.children[0] if decayed.kind == "cast" else decayed
    return array.lanes if array.kind == "variable" and array.type.element == index.type else ()
