"""The work-item functions of a rewritten kernel, which answer for the user's work-item and not for the device's.

Each is given the launch, as `launch_arguments` packs it, and the work-item's coordinates. Those are its global ids,
or its local ids in a kernel that can tell its work-groups apart. Helpers that ask for any are given the same.
"""

import re

from runtime.access.syntax import Function, Node
from runtime.access.transform import QUIET_HEADER
from runtime.rewrite.code import Code, Edits, Unfit, builtin_calls
from runtime.rewrite.recipe import UNJAMMED, Triple

PLACE = "ulong16 tandem_launch, size_t tandem_0_0, size_t tandem_1_0, size_t tandem_2_0"
_KERNEL = re.compile(r"\b(__)?kernel\b")
_GIVEN = "tandem_launch, tandem_0_0, tandem_1_0, tandem_2_0"
_COORDINATE = "(d == 0 ? tandem_0_0 : d == 1 ? tandem_1_0 : d == 2 ? tandem_2_0 : 0)"


def _picked(lanes: str, beyond: int) -> str:
    return f"({''.join(f'd == {dim} ? tandem_launch.s{lane} : ' for dim, lane in enumerate(lanes))}{beyond})"


_SIZE, _OFFSET, _LOCAL = _picked("012", 1), _picked("456", 0), _picked("37b", 1)
_ANY = {"get_global_size": _SIZE, "get_global_offset": _OFFSET}
_UNGROUPED = _ANY | {"get_global_id": _COORDINATE}
_GROUPED = _ANY | {
    "get_global_id": f"{_OFFSET} + (get_global_id(d) - get_local_id(d)) * JAM + {_COORDINATE}",
    "get_local_id": _COORDINATE,
    "get_local_size": _LOCAL,
    "get_enqueued_local_size": _LOCAL,
    "get_num_groups": f"{_SIZE} / {_LOCAL}",
    "get_group_id": f"get_global_offset(d) * JAM / {_LOCAL} + get_group_id(d)",
}
_LINEAR = {
    "get_global_linear_id": "(({0}(2) - tandem_launch.s6) * tandem_launch.s1 + {0}(1) - tandem_launch.s5)"
    " * tandem_launch.s0 + {0}(0) - tandem_launch.s4",
    "get_local_linear_id": "(tandem_2_0 * tandem_launch.s7 + tandem_1_0) * tandem_launch.s3 + tandem_0_0",
}
OWN_TO_ITEM = ("get_global_id", "get_local_id", *_LINEAR)
_REPLACED = {*_GROUPED, *_LINEAR}


def header(within_groups: Triple | None, text: str) -> str:
    """The functions that the text needs. A kernel that can tell its work-groups apart is jammed `within_groups`."""
    jam = "(d == 0 ? {} : d == 1 ? {} : {})".format(*within_groups or UNJAMMED)
    own = _GROUPED if within_groups else _UNGROUPED
    bodies = {name: (", uint d", body.replace("JAM", jam)) for name, body in own.items()}
    for name, body in _LINEAR.items():
        bodies[name] = "", body.replace("{0}(", f"tandem_get_global_id({_GIVEN}, ")
    return QUIET_HEADER + "".join(
        f"__attribute__((always_inline)) size_t tandem_{name}({PLACE}{more}) {{ return {body}; }}\n"
        for name, (more, body) in bodies.items()
        if f"tandem_{name}(" in text or name == "get_global_id"
    )


def _needs_place(function: Function) -> bool:
    return any(call.op in _REPLACED for call in builtin_calls(function.body))


def _opening(code: Code, start: int, name: str, new_name: str, leading: str, more: bool) -> Edits:
    """For a call or a definition. `more` if it has arguments of its own."""
    stop = code.text.index("(", start) + 1
    if code.text[start : stop - 1].strip() != name:
        raise Unfit(f"{name} is called in an unusual way")
    stop = stop if more else code.text.index(")", stop)  # it may say `void`
    return {(start, stop): f"{new_name}({leading}{', ' * (bool(leading) and more)}"}


def call_edits(code: Code, node: Node, prefix: str, place: str = _GIVEN) -> Edits:
    """The helpers' names get the prefix."""
    if node.kind != "call" or not (node.function or node.op in _REPLACED):
        return {}
    leading = place if not node.function or _needs_place(node.function) else ""
    new_name = (prefix if node.function else "tandem_") + node.op
    return _opening(code, code.span(node)[0], node.op, new_name, leading, bool(node.children))


def helper_text(code: Code, helper: Function, prefix: str) -> str:
    start, name = code.name_span(helper)[0], helper.name
    edits = _opening(code, start, name, prefix + name, PLACE * _needs_place(helper), bool(helper.params))
    for found in _KERNEL.finditer(code.text, code.span(helper)[0], start):  # one kernel may call another
        edits[found.span()] = ""
    for node in helper.body.walk():
        edits |= call_edits(code, node, prefix)
    return code.spliced(code.span(helper), edits)
