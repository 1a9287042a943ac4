"""Walks a kernel's statements once, for all work-items and all loop iterations together."""

from dataclasses import dataclass, field
from functools import reduce

from runtime.access.effects import Effects
from runtime.access.expressions import Expressions, State
from runtime.access.summary import Param, Summary, Type
from runtime.access.syntax import UNFOLLOWED, VOID, Function, Node, NotUnderstood, jumps
from runtime.access.values import BOOL, LOST, NULL, OFFSET, PRIVATE, Pointer, Value, Values, assemble

Slot = tuple[int, int]


@dataclass
class Exits:
    """The jumps out of the code being walked."""

    returns: list[tuple[State, Value]] = field(default_factory=list)
    continues: list[State] = field(default_factory=list)
    breaks: list[State] = field(default_factory=list)


class Interpreter(Expressions):
    def __init__(self, effects: Effects) -> None:
        super().__init__(effects)
        self._exits = Exits()

    def call(self, function: Function, args: list[Value], result: Type) -> Value:
        caller, exits = self.state, self._exits
        self.state, self._exits = State({}, caller.path), Exits()
        self.unfollowed.update(n.children[0].root() for n in function.body.walk() if (n.kind, n.op) == ("unary", "&"))
        for param, arg in zip(function.params, args, strict=True):
            self.store(self.variable(param), arg, param)
        self._run(function.body)
        value: Value = None
        for order, (state, returned) in enumerate(reversed(self._exits.returns)):
            condition = self.values.all_of(state.path[len(caller.path) :])
            value = self.values.select(condition, returned, value) if order else returned
        self.state, self._exits = caller, exits
        return self.values.unknown(result) if value is None else value

    def _run(self, node: Node) -> bool:
        """Whether control can reach the statement's end."""
        match node.kind:
            case "block":
                return all(self._run(child) for child in node.children)
            case "declare":
                self._declare(node)
            case "if":
                return self._if(node)
            case "for":
                self._run(node.children[0])
                self._loop(*node.children[1:])
            case "do":
                return self._do(node)
            case "switch":
                self._switch(node)
            case "return":
                value = self.value(node.children[0]) if node.children else None
                self._exits.returns.append((self.state, value))
                return False
            case "continue":
                self._exits.continues.append(self.state)
                return False
            case "break":
                self._exits.breaks.append(self.state)
                return False
            case _:
                self.value(node, used=False)
        return True

    def _declare(self, node: Node) -> None:
        self.effects.sees_groups |= node.number == UNFOLLOWED  # a __local variable
        place = self.variable(node)
        self.store(
            place, assemble(node.type, lambda _, leaf: self.values.unknown(leaf) if leaf.integer else NULL), node
        )
        if node.children:
            if node.type.kind == "array" and node.children[0].type.kind == "pointer":
                raise NotUnderstood(f"a pointer with an array's type at {node.place}")
            self.store(place, self.value(node.children[0]), node)

    def _if(self, node: Node) -> bool:
        condition = self.values.truth(self.value(node.children[0]))
        entry, ends = self.state, []
        for holds, branch in ((condition, node.children[1:2]), (self.values.negate(condition), node.children[2:])):
            self.state = entry.under(holds)
            if all(self._run(statement) for statement in branch):
                ends.append(self.state)
        if ends:
            self.state = reduce(self.join, ends)
        return bool(ends)

    def _do(self, node: Node) -> bool:
        body, test = node.children
        if (test.kind, test.number) == ("constant", 0) and not jumps(body) - {"return"}:
            return self._run(body)
        self._loop(Node("unknown", VOID, node.cursor), test, body)
        return True

    def _loop(self, test: Node, step: Node, body: Node) -> None:
        enclosing = self.effects.loop
        entry, outer, leaving = self.state, self._exits, jumps(body)
        changing = self._assigned([test, step, body])
        accesses = dict(self.effects.accesses)
        while True:
            self._exits = Exits()
            counter = self.values.symbol(OFFSET)
            start = self._forgetting(entry, changing)
            self.state = start.under()
            condition = self.values.truth(self.value(test))
            tested, steps = self.state, {}
            self._exits.breaks.append(tested)
            self.state = tested.under(self.values.term("loop", BOOL, counter, condition))
            self.effects.loop = self.state.path
            if leaving & {"break", "return"}:  # an earlier iteration may have left
                self.state.path += (self.values.symbol(BOOL),)
            if self._run(body):
                self._exits.continues.append(self.state)
            if ends := self._exits.continues:
                self.state = reduce(lambda later, earlier: self.join(earlier, later), reversed(ends)).under()
                self._run(step)
                steps = self._steps_taken(counter, changing, start)
            if not self._lose_wandering_pointers(entry, changing, [self.state, *self._exits.breaks]):
                break
            self.effects.accesses = dict(accesses)
        outer.returns += self._exits.returns
        self._exits, self.effects.loop = outer, enclosing
        self._leave(entry, changing, "return" in leaving)
        trips = self.values.term("trips", OFFSET, counter, condition)
        for slot, (current, amount) in steps.items():
            if (first := _integer(before := entry.slots[slot])) is None:
                continue
            self.values.terms[current] = self.values.terms[self.values.stepped(first, amount, counter)]
            if "break" not in leaving and tested.slots[slot] == start.slots[slot]:
                last = self.values.stepped(first, amount, trips)
                self.state.slots[slot] = Pointer(before.param, last) if isinstance(before, Pointer) else last

    def _steps_taken(self, counter: int, changing: list[Slot], start: State) -> dict[Slot, tuple[int, int]]:
        """For each variable that moves by a fixed step: the term for it within the loop, and the step."""
        steps: dict[Slot, tuple[int, int]] = {}
        for slot in changing:
            current, following = _integer(start.slots[slot]), _integer(self.state.slots[slot])
            if current is not None and following is not None:
                amount = self.values.step(following, current, counter)
                steps |= {} if amount is None else {slot: (current, amount)}
        return steps

    def _switch(self, node: Node) -> None:
        self.value(node.children[0])
        body = node.children[1]
        entry, outer = self.state, self._exits
        changing = self._assigned([body])
        accesses = dict(self.effects.accesses)
        while True:
            self._exits, reachable = Exits(), False
            for statement in body.children if body.kind == "block" else [body]:
                while statement.kind == "case":
                    for slot in self.state.slots.keys() - entry.slots.keys():  # declared under an earlier label
                        self.values.escape(self.state.slots[slot])
                    if reachable:
                        self._exits.breaks.append(self.state)
                    self.state = self._forgetting(entry, changing).under(self.values.symbol(BOOL))
                    statement, reachable = statement.children[0], True
                reachable = reachable and self._run(statement)
            if not self._lose_wandering_pointers(entry, changing, [self.state, *self._exits.breaks]):
                break
            self.effects.accesses = dict(accesses)
        outer.returns += self._exits.returns
        outer.continues += self._exits.continues
        self._exits = outer
        self._leave(entry, changing, bool(jumps(body) - {"break"}))

    def _assigned(self, statements: list[Node]) -> list[Slot]:
        variables = {
            node.children[0].root()
            for statement in statements
            for node in statement.walk()
            if node.kind == "update" or node.op in ("=", "pre+", "pre-", "post+", "post-")
        }
        return [slot for slot in self.state.slots if slot[0] in variables]

    def _forgetting(self, entry: State, changing: list[Slot]) -> State:
        """`entry` with unknown values in the changing slots. A pointer is taken to stay in its buffer."""
        state = entry.under()
        for slot in changing:
            value = entry.slots[slot]
            if isinstance(value, int):
                state.slots[slot] = self.values.symbol(self.values.terms[value].dtype)
            elif isinstance(value, Pointer) and value.param >= 0:
                state.slots[slot] = Pointer(value.param, self.values.symbol(OFFSET))
            elif value is not None and value != PRIVATE:
                self.values.escape(value)
                state.slots[slot] = LOST
        return state

    def _lose_wandering_pointers(self, entry: State, changing: list[Slot], ends: list[State]) -> bool:
        """Give up on pointers that left their buffer. If any did, the code must be walked again."""
        again = False
        for slot in changing:
            before, afters = entry.slots[slot], [end.slots[slot] for end in ends]
            followed = isinstance(before, Pointer) and before not in (LOST, NULL)
            homes = {target.param for value in (before, *afters) for target, _ in self.values.targets(value)}
            if followed and len(homes) == 1 and None not in afters:
                continue
            for value in (before, *afters):
                self.values.escape(value)
            if followed:
                entry.slots[slot], again = LOST, True
        return again

    def _leave(self, entry: State, changing: list[Slot], may_not_arrive: bool) -> None:
        self.state = self._forgetting(entry, changing)
        if may_not_arrive:
            self.state.path += (self.values.symbol(BOOL),)


def _integer(value: Value) -> int | None:
    if isinstance(value, Pointer):
        return value.offset if value.param >= 0 else None
    return value if isinstance(value, int) else None


def interpret(kernel: Function, params: tuple[Param, ...]) -> Summary:
    values = Values()

    def argument(index: int, param: Param) -> Value:
        if param.kind == "value":
            return assemble(param.type, lambda offset, leaf: values.term("arg", leaf.dtype, data=(index, offset)))
        return None if param.kind == "sampler" else Pointer(index, values.constant(0))

    effects = Effects(values, params)
    Interpreter(effects).call(kernel, [argument(*each) for each in enumerate(params)], VOID)
    return effects.summary(kernel.name)
