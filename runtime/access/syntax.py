"""libclang's cursors as a small, regular tree that the interpreter can walk many times."""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from clang.cindex import Cursor, CursorKind

from runtime.access import libclang
from runtime.access.directives import code_only
from runtime.access.summary import Type

VOID = Type("void", "other")
UNFOLLOWED = -1  # in place of a variable's identity

_MAX_DEPTH = 200
_LONGEST_TABLE = 256  # whose entries are looked at
_PLAIN = {
    "COMPOUND_STMT": "block", "DECL_STMT": "block", "NULL_STMT": "block", "IF_STMT": "if",
    "DO_STMT": "do", "SWITCH_STMT": "switch", "BREAK_STMT": "break", "CONTINUE_STMT": "continue",
    "RETURN_STMT": "return", "CONDITIONAL_OPERATOR": "choose", "INIT_LIST_EXPR": "list",
    "FLOATING_LITERAL": "unknown", "STRING_LITERAL": "unknown",
}  # fmt: skip
_OPERATORS = {"BINARY_OPERATOR": "binary", "COMPOUND_ASSIGNMENT_OPERATOR": "update", "UNARY_OPERATOR": "unary"}
_CONSTANTS = ("INTEGER_LITERAL", "CHARACTER_LITERAL", "CXX_BOOL_LITERAL_EXPR", "CXX_UNARY_EXPR")


class NotUnderstood(Exception):
    """The source does something that the analysis cannot follow."""


@dataclass(slots=True, eq=False)
class Node:
    kind: str
    type: Type
    cursor: Any
    children: "list[Node]" = field(default_factory=list)
    op: str = ""  # an operator's symbol or a called function's name
    number: int = 0  # a constant's value, a member's byte offset or a variable's identity
    lanes: tuple[int, ...] = ()  # a swizzle's lanes, if known; the least and greatest entry of a table
    function: "Function | None" = None

    @property
    def place(self) -> str:
        return libclang.place(self.cursor.location)

    def walk(self) -> "Iterator[Node]":
        stack = [self]
        while stack:
            yield (node := stack.pop())
            stack.extend(node.children)

    def root(self) -> int | None:
        """The variable that this expression is, or is a member of."""
        if self.kind in ("member", "swizzle") or (self.kind == "index" and self.children[0].type.kind == "vector"):
            return self.children[0].root()
        return self.number if self.kind == "variable" else None


@dataclass(eq=False)
class Function:
    name: str
    start: int  # of its definition in the text, in bytes
    params: list[Node]
    body: Node
    cursor: Any


def reached(function: Function) -> list[Function]:
    """It and all its helpers, each after those that it calls."""
    helpers = dict.fromkeys(node.function for node in function.body.walk() if node.function)
    return list(dict.fromkeys([*(each for helper in helpers for each in reached(helper)), function]))


def jumps(node: Node) -> set[str]:
    """The kinds of jump that can take control out of this statement."""
    if node.kind in ("break", "continue", "return"):
        return {node.kind}
    caught = {"for": {"break", "continue"}, "do": {"break", "continue"}, "switch": {"break"}}.get(node.kind, set())
    return {jump for child in node.children for jump in jumps(child)} - caught


class Tree:
    """Converts functions as calls reach them."""

    def __init__(self, text: str) -> None:
        self.types = libclang.Types()
        self.functions: dict[str, Function] = {}
        self._text = text.encode()
        self._open: set[str] = set()
        self._variables: dict[int, int] = {}
        self._tables: dict[int, tuple[int, ...]] = {}  # both by declaration
        self._firm: dict[int, bool] = {}
        self._depth = 0

    def function(self, cursor: Cursor) -> Function:
        key = f"{cursor.spelling} {cursor.type.spelling}"
        if key in self._open:
            raise NotUnderstood(f"{cursor.spelling} calls itself")
        if key not in self.functions:
            self._open.add(key)
            try:
                params = [self._declaration(param, None) for param in cursor.get_arguments()]
                body = self._node(next(c for c in libclang.children(cursor) if c.kind == CursorKind.COMPOUND_STMT))
            finally:
                self._open.remove(key)
            for node in body.walk():
                if node.kind == "stray case":
                    raise NotUnderstood(f"a case label inside another statement at {node.place}")
            self.functions[key] = Function(cursor.spelling, cursor.extent.start.offset, params, body, cursor)
        return self.functions[key]

    def _declaration(self, cursor: Cursor, value: Cursor | None) -> Node:
        is_param = cursor.kind == CursorKind.PARM_DECL
        shared = not is_param and libclang.address_space(cursor.type) == "__local"  # other work-items change it
        if value and self._is_long_table(cursor, value):
            value = None
        # The address of clang's declaration: macros can put two variables at one location.
        number = self._variables.setdefault(cursor.data[0], UNFOLLOWED if shared else len(self._variables))
        kind = self.types.of(cursor.type)
        return Node(
            "declare", _decayed(kind) if is_param else kind, cursor, [self._node(value)] if value else [], number=number
        )

    def _node(self, cursor: Cursor) -> Node:
        if self._depth >= min(_MAX_DEPTH, sys.getrecursionlimit() // 5):
            raise NotUnderstood("code nested too deeply")
        self._depth += 1
        try:
            node = self._convert(cursor)
        finally:
            self._depth -= 1
        if node.kind in ("cast", "binary", "update", "choose", "call") or (node.kind == "unary" and node.op != "*"):
            node.type = _decayed(node.type)
        elif node.kind in ("index", "unary") and node.type.kind == "array":
            node.type = node.children[0].type.element or node.type
        elif node.kind == "switch":
            _adopt_cases(node.children[-1])
        return node

    def _convert(self, cursor: Cursor) -> Node:
        kind = cursor.kind.name
        if kind == "VAR_DECL":
            self._refuse_shared_variable(cursor)
            return self._declaration(cursor, libclang.initializer(cursor))
        if (category := _category(cursor.kind)) == "declaration":
            return Node("block", VOID, cursor)
        result = self.types.of(cursor.type) if category == "expression" else VOID
        if kind in _CONSTANTS:
            return self._constant(cursor, result)
        if kind == "DECL_REF_EXPR":
            return self._reference(cursor, result)
        if kind == "CALL_EXPR":
            return self._call(cursor, result)
        children = libclang.children(cursor)
        parts = [self._node(child) for child in children if _category(child.kind) != "other"]
        if kind in _PLAIN:
            return Node(_PLAIN[kind], result, cursor, parts)
        if kind in _OPERATORS and (symbol := libclang.operator(cursor)) != "?":
            return Node(_OPERATORS[kind], result, cursor, parts, symbol)
        if kind in ("PAREN_EXPR", "COMPOUND_LITERAL_EXPR") or (kind == "UNEXPOSED_STMT" and len(parts) == 1):
            return parts[-1]  # the statement is one with an attribute, such as `#pragma unroll`
        if kind == "CSTYLE_CAST_EXPR":
            return Node("cast", result, cursor, parts[-1:])
        if kind == "ARRAY_SUBSCRIPT_EXPR":
            return Node("index", result, cursor, parts[::-1] if parts[0].type.integer else parts)
        if kind == "MEMBER_REF_EXPR" and parts:
            return self._member(cursor, result, parts[0])
        if kind in ("CASE_STMT", "DEFAULT_STMT"):
            return Node("stray case", VOID, cursor, parts[-1:])
        if kind == "WHILE_STMT":
            return Node(
                "for", VOID, cursor, [Node("block", VOID, cursor), parts[0], Node("block", VOID, cursor), parts[1]]
            )
        if kind == "FOR_STMT":
            return self._for(cursor, parts)
        if (
            kind == "UNEXPOSED_EXPR"
            and (len(children) < 2 or not parts or result.name == "void")
            and (node := self._unexposed(cursor, result, parts))
        ):
            return node
        what = {"GOTO_STMT": "a goto", "LABEL_STMT": "a label", "ASM_STMT": "assembly"}.get(
            kind, "an unusual construct"
        )
        raise NotUnderstood(f"{what} at {libclang.place(cursor.location)}")

    def _constant(self, cursor: Cursor, result: Type) -> Node:
        value = self._value(cursor) if result.integer else None
        return Node("unknown" if value is None else "constant", result, cursor, number=value or 0)

    def _value(self, cursor: Cursor) -> int | None:
        value = libclang.constant(cursor)
        return value if value is not None and self._is_firm(cursor) else None

    def _is_firm(self, cursor: Cursor, follow: bool = True) -> bool:
        """Whether no `double` literal goes into a constant. A driver may read one as a float."""
        kind = cursor.kind.name
        if kind in ("INTEGER_LITERAL", "FLOATING_LITERAL"):
            return kind == "INTEGER_LITERAL" or self.types.of(cursor.type).dtype != "f8"
        if kind == "DECL_REF_EXPR" and follow:
            target = cursor.referenced
            target = target.semantic_parent if target.kind == CursorKind.ENUM_CONSTANT_DECL else target
            if (key := target.data[0]) not in self._firm:
                self._firm[key] = True  # for an enum's references to itself
                try:
                    self._firm[key] = self._is_firm(target.get_definition() or target)
                except RecursionError:
                    self._firm[key] = False
            return self._firm[key]
        follow &= kind != "CXX_UNARY_EXPR"  # `sizeof` needs no value
        return all(self._is_firm(child, follow) for child in libclang.children(cursor))

    def _refuse_shared_variable(self, variable: Cursor) -> None:
        if libclang.is_shared_variable(variable):
            raise NotUnderstood(f"the program-scope variable {variable.spelling}, which work-groups share")

    def _reference(self, cursor: Cursor, result: Type) -> Node:
        target = cursor.referenced
        if target.kind == CursorKind.PARM_DECL:
            result = _decayed(result)
        elif target.kind == CursorKind.VAR_DECL:
            self._refuse_shared_variable(target)
        if target.data[0] in self._variables:
            number = self._variables[target.data[0]]
        elif result.integer and (node := self._constant(cursor, result)).kind == "constant":
            return node
        else:
            number = UNFOLLOWED  # at program scope
        if result.kind == "array" and target.data[0] not in self._tables:
            self._tables[target.data[0]] = self._table(target, result)
        return Node("variable", result, cursor, number=number, lanes=self._tables.get(target.data[0], ()))

    def _is_long_table(self, variable: Cursor, value: Cursor) -> bool:
        """Whether it starts as many plain numbers, which touch nothing and would take long to walk."""
        if (kind := self.types.of(variable.type)).kind != "array" or kind.size <= _LONGEST_TABLE:
            return False
        listed = code_only(self._text[value.extent.start.offset : value.extent.end.offset].decode(errors="replace"))
        plain = listed.startswith("{") and not re.search(r"(?<![\w.])[A-Za-z_]", listed)
        return plain or libclang.address_space(variable.type) == "__constant"

    def _table(self, variable: Cursor, array: Type) -> tuple[int, ...]:
        """The least and greatest entry of a constant array of small integers, such as a stencil's offsets."""
        fixed = {"const", "__constant"} & set(re.findall(r"\w+", variable.type.get_canonical().spelling))
        if not (fixed and array.element and array.element.integer and array.count <= _LONGEST_TABLE):
            return ()
        listed = libclang.initializer(variable)
        values = [self._value(entry) for entry in libclang.children(listed)] if listed else []
        known = [value for value in values if value is not None and abs(value) < 1 << (8 * array.element.size - 1)]
        signs_fit = array.element.dtype[0] == "i" or all(value >= 0 for value in known)
        return (min(known), max(known)) if len(known) == array.count > 0 and signs_fit else ()

    def _call(self, cursor: Cursor, result: Type) -> Node:
        target = cursor.referenced
        if target is None or target.kind != CursorKind.FUNCTION_DECL:
            raise NotUnderstood(f"an indirect call at {libclang.place(cursor.location)}")
        definition = target.get_definition()
        arguments = [self._node(argument) for argument in cursor.get_arguments()]
        return Node(
            "call", result, cursor, arguments, cursor.spelling, function=definition and self.function(definition)
        )

    def _member(self, cursor: Cursor, result: Type, base: Node) -> Node:
        record = base.cursor.type.get_canonical()
        if base.type.kind == "pointer":
            record = record.get_pointee() if record.kind.name == "POINTER" else record.get_array_element_type()
            base = _dereference(base)
        # By name, because libclang hides the anonymous struct or union that a field may be in.
        if not cursor.spelling or (bits := record.get_offset(cursor.spelling)) < 0:
            raise NotUnderstood(f"an anonymous member at {libclang.place(cursor.location)}")
        if all(name != cursor.spelling for name, _, _ in base.type.fields):
            base = Node("member", VOID, cursor, [base])  # as in a union, its value is not followed
        return Node("member", result, cursor, [base], number=bits // 8)

    def _for(self, cursor: Cursor, parts: list[Node]) -> Node:
        *header, body = parts
        slots = [Node("block", VOID, cursor), Node("unknown", VOID, cursor), Node("block", VOID, cursor)]
        # libclang leaves out the clauses that are empty, so tell the rest by the semicolons.
        positions = list(range(len(header)))
        if 0 < len(header) < 3:
            start, stop = cursor.extent.start.offset, body.cursor.extent.start.offset
            marks = [t.location.offset for t in cursor.get_tokens() if t.spelling == ";" and t.location.offset < stop]
            if len(marks) != 2 or not re.match(rb"for\b", self._text[start:stop]):
                raise NotUnderstood(f"a loop made by a macro at {libclang.place(cursor.location)}")
            positions = [sum(mark < part.cursor.extent.start.offset for mark in marks) for part in header]
        for position, part in zip(positions, header, strict=True):
            slots[position] = part
        return Node("for", VOID, cursor, [*slots, body])

    def _unexposed(self, cursor: Cursor, result: Type, parts: list[Node]) -> Node | None:
        """libclang gives one kind to implicit casts, swizzles and a few rarities."""
        if not parts:
            return self._constant(cursor, result)
        if result.name == "void":  # a designated initializer
            return Node("list", result, cursor, parts)
        base = parts[0]
        if base.type.kind == "pointer" and result.kind in ("number", "vector"):
            if base.type.element and base.type.element.kind == "vector":
                return Node("swizzle", result, cursor, [_dereference(base)])
        # Of the two, only a cast passes on what its operand refers to.
        elif base.type.kind == "vector" and cursor.referenced is None:
            accessor = self._text[base.cursor.extent.end.offset : cursor.extent.end.offset]
            literal = base.kind == "list" and self._text.startswith(b"(", cursor.extent.start.offset)
            if accessor or not literal:
                return Node("swizzle", result, cursor, [base], lanes=self._lanes(accessor.decode(errors="replace")))
        return Node("cast", result, cursor, parts)

    def _lanes(self, accessor: str) -> tuple[int, ...]:
        match = re.fullmatch(r"\s*\.\s*([xyzw]+|[sS][0-9a-fA-F]+)", accessor)
        if not match or re.search(rf"define\s+{match[1]}\b".encode(), self._text):
            return ()
        if match[1][0] in "sS":
            return tuple(int(digit, 16) for digit in match[1][1:])
        return tuple("xyzw".index(letter) for letter in match[1])


@cache
def _category(kind: CursorKind) -> str:
    if kind.is_reference() or kind.is_attribute():
        return "other"
    return "declaration" if kind.is_declaration() else "expression" if kind.is_expression() else "statement"


def _decayed(kind: Type) -> Type:
    """libclang reports a parameter written as an array, and what is computed from it, as that array."""
    return Type(kind.name, "pointer", 8, 8, element=kind.element) if kind.kind == "array" else kind


def _adopt_cases(body: Node) -> None:
    for statement in body.children if body.kind == "block" else [body]:
        while statement.kind == "stray case":
            statement.kind, statement = "case", statement.children[0]


def _dereference(pointer: Node) -> Node:
    return Node("unary", pointer.type.element or VOID, pointer.cursor, [pointer], "*")
