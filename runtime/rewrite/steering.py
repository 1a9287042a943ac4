"""Which inputs could make a kernel run for ever, or go astray in its private or local arrays.

A kernel may be tried on made-up data only if the data has no say in that.
"""

import re
from collections import defaultdict

from runtime.access.cached import Macros
from runtime.access.libclang import address_space
from runtime.access.reader import parsed
from runtime.access.syntax import UNFOLLOWED, Function, Node, jumps, reached
from runtime.rewrite.code import loads, pointed_at, target, uncast
from runtime.rewrite.recipe import MEMORY

Inputs = frozenset[int]
Control = tuple[Inputs, ...]  # what decides whether a node is reached: one entry for each branch on the way

_COLLECTIVE = re.compile(r"barrier|(?<!get_)(work|sub)_group_|wait_group")
_IDS = MEMORY - 1
_NONE: Inputs = frozenset()


def steering(text: str, options: tuple[str, ...], macros: Macros, name: str) -> list[int]:
    source = parsed(text, options, macros)
    return sorted(_Flow(source.tree.function(source.kernels[name])).steering() - {_IDS})


class _Flow:
    """Follows the inputs into variables, through values and through branches alike."""

    def __init__(self, kernel: Function) -> None:
        self._kernel = self._function = kernel
        self._steering = set[int]()
        # By variable; by helper for its result; and by loop for its length.
        self._inputs = defaultdict[object, Inputs](frozenset)
        self._inputs.update((param.number, frozenset([index])) for index, param in enumerate(kernel.params))
        for function in reached(kernel):
            self._inputs.update(dict.fromkeys([UNFOLLOWED, *pointed_at(function.body)], frozenset([MEMORY])))
        self._depths: dict[int | None, int] = {}  # the branches around a variable's declaration cannot change it

    def steering(self) -> set[int]:
        before = None
        while before != self._inputs:
            before = dict(self._inputs)
            self._visit(self._kernel.body, ())
        return self._steering

    def _visit(self, node: Node, control: Control) -> Inputs:
        """Returns what its value depends on, or whether a statement jumps."""
        if node.kind in ("for", "do"):
            return self._loop(node, control)
        if node.kind in ("block", "case"):
            inner = control
            for child in node.children:
                found = self._visit(child, inner)
                inner += (found,) if jumps(child) else ()
            return _NONE.union(*inner[len(control) :])
        if node.kind in ("if", "switch", "choose") or node.op in ("&&", "||"):
            test = self._visit(node.children[0], control)
            return test.union(*(self._visit(child, (*control, test)) for child in node.children[1:]))
        parts = [self._visit(child, control) for child in node.children]
        if node.kind == "return":
            self._inputs[self._function] |= _NONE.union(*parts, *control)
        return self._value(node, control, parts)

    def _loop(self, node: Node, control: Control) -> Inputs:
        test, body = node.children[1], node.children[3 if node.kind == "for" else 0]
        start = node.children[0] if node.kind == "for" else None
        inner = (*control, self._inputs[node])
        found = {child: self._visit(child, control if child is start else inner) for child in node.children}
        self._inputs[node] |= found[test] | (found[body] if jumps(body) - {"continue"} else _NONE)
        self._steering |= self._inputs[node].union(*(() if _is_counted(test) else control))
        return self._inputs[node]

    def _value(self, node: Node, control: Control, parts: list[Inputs]) -> Inputs:
        found = _NONE.union(*parts)
        if node.kind == "variable":
            return _NONE if node.type.kind == "array" or _is_table(node) else self._inputs[node.number]
        if node.kind == "declare":
            self._depths[node.number] = len(control)
            self._inputs[node.number] |= found
        elif place := target(node):
            self._inputs[place.root()] |= found.union(*control[self._depths.get(place.root(), 0) :])
        if node.op in ("/", "%") and node.type.dtype[:1] in "iu":
            self._steering |= parts[1]
        if node.function:
            return found | self._call(node.function, parts, control)
        if _COLLECTIVE.search(node.op):  # all must reach it, and a broadcast must name one of them
            self._steering |= _NONE.union(*control, *parts[1:])
        if node.kind == "index" and node.children[0].type.kind == "vector":
            self._steering |= parts[1].union(*control) if parts[1] else _NONE
            return found
        memories = [each for each in node.children if each.type.kind in ("pointer", "array")]
        if not (loads(node) or (node.kind == "call" and memories)):
            return found | {_IDS} if node.op.startswith("get_") else found
        in_table = bool(memories) and all(_is_table(uncast(each)) for each in memories)
        if not all(map(_is_global, memories)) and (found or not in_table):
            self._steering |= found.union(*control)  # a branch may be all that keeps the index within bounds
        return found if in_table or node.type.kind == "array" else found | {MEMORY}

    def _call(self, function: Function, arguments: list[Inputs], control: Control) -> Inputs:
        for param, inputs in zip(function.params, arguments, strict=True):
            self._inputs[param.number] |= inputs
        caller, self._function = self._function, function
        self._visit(function.body, control)
        self._function = caller
        return self._inputs[function]


def _is_global(pointer: Node) -> bool:
    kind = pointer.cursor.type.get_canonical()
    return address_space(kind.get_pointee() if kind.kind.name == "POINTER" else kind) == "__global"


def _is_counted(test: Node) -> bool:
    """Otherwise a branch may be all that keeps the loop from running for ever."""
    test = uncast(test)
    return test.op in ("<", "<=", ">", ">=") or (test.kind, test.number) == ("constant", 0)


def _is_table(node: Node) -> bool:
    """A constant of the source."""
    constant = "__constant" in node.cursor.type.get_canonical().spelling
    return node.kind == "variable" and node.number == UNFOLLOWED and constant
