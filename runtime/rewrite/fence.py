"""Hides from the compiler how a stored float was made, so that a later stage's sum is not contracted with a product.

A GPU's compiler contracts across statements, which would round once where two kernels round twice.
"""

import re

from runtime.access.syntax import Node
from runtime.rewrite.code import Code, Edits, assigned, stores, target

_VECTOR_STORE = re.compile(r"vstore\d+")
_BITS = {"float": "uint", "double": "ulong"}


def fence(code: Code) -> Code:
    edits = _edits(code, [function.body for function in (*code.helpers, code.kernel)])
    types = sorted(set(re.findall(r"tandem_rounded_(\w+)", " ".join(edits.values()))))
    prototypes = "".join(f"{name} tandem_rounded_{name}({name});\n" for name in types)
    return code.edited(edits, prototypes) if edits else code


def _edits(code: Code, nodes: list[Node]) -> Edits:
    edits, waiting = Edits(), nodes.copy()
    while waiting:
        node = waiting.pop()
        if (place := target(node)) and (value := _stored(code, node, place)):
            edits[code.span(node)] = f"{code.of(place)} = tandem_rounded_{place.type.name}(({value}))"
        elif _VECTOR_STORE.fullmatch(node.op) and not node.function and node.children[0].type.dtype in ("f4", "f8"):
            data = node.children[0]
            edits[code.span(data)] = f"tandem_rounded_{data.type.name}(({code.of(data)}))"
        else:
            waiting += node.children
    return edits


def _stored(code: Code, node: Node, place: Node) -> str:
    """The value, if it is a float that goes to memory and may be a product."""
    if place.root() is not None or place.type.dtype not in ("f4", "f8") or node.op not in ("=", "*"):
        return ""
    span = code.text.index("=", code.span(place)[1]) + 1, code.span(node)[1]
    value = code.spliced(span, _edits(code, node.children[1:]))
    if node.op == "=":
        return value
    return "" if assigned([place]) or stores(place) else f"{code.of(place)} * ({value})"


def header(text: str) -> str:
    """The functions that the text needs. The offset of a fused kernel is 0, which no compiler knows."""
    return "".join(
        f"{kind}{lanes} tandem_rounded_{kind}{lanes}({kind}{lanes} x) {{ return as_{kind}{lanes}("
        f"as_{_BITS[kind]}{lanes}(x) ^ ({_BITS[kind]})get_global_offset(0)); }}\n"
        for kind, lanes in sorted(set(re.findall(r"tandem_rounded_(float|double)(\d*)", text)))
    )
