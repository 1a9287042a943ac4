"""What a kernel does to the world outside it, gathered while the interpreter walks it."""

from collections import Counter

from msgspec.structs import replace

from runtime.access.summary import Access, AccessKind, Param, Summary, Type
from runtime.access.syntax import VOID, Node
from runtime.access.values import LOST, OFFSET, Pointer, Value, Values


class Effects:
    def __init__(self, values: Values, params: tuple[Param, ...]) -> None:
        self.values = values
        self.params = list(params)
        self.accesses: dict[tuple[int, int, int], tuple[Access, ...]] = {}  # by param, offset and width
        self.whole_reason = ""
        self.sees_groups = any(param.kind == "local" for param in params)
        self.sees_launch = False
        self.loop: tuple[int, ...] = ()  # the path into the body of the innermost loop being walked
        self._operations: Counter[tuple[int, ...]] = Counter()
        self._flops: Counter[tuple[int, ...]] = Counter()
        self._volatile: dict[int, str] = {}
        self._lost_align = 1

    def keep_whole(self, reason: str) -> None:
        self.whole_reason = self.whole_reason or reason

    def count(self, operations: int, flops: int = 0, kind: Type = VOID) -> None:
        """The `flops` count once for each lane, if `kind` is made of floats."""
        self._operations[self.loop] += operations
        self._flops[self.loop] += flops * kind.count * kind.dtype.startswith("f")

    def may_be_global(self, pointer: Value) -> bool:
        return any(
            target == LOST or (target.param >= 0 and self.params[target.param].kind != "local")
            for target, _ in self.values.targets(pointer)
        )

    def assume_aligned(self, pointer: Value, align: int) -> None:
        for target, _ in self.values.targets(pointer):
            if target == LOST:
                self._lost_align = max(self._lost_align, align)
            elif target.param >= 0 and align > self.params[target.param].align:
                self.params[target.param] = replace(self.params[target.param], align=align)

    def record(
        self,
        kind: AccessKind,
        pointer: Value,
        width: int,
        full: bool,
        path: tuple[int, ...],
        node: Node,
        dtype: str = "",
    ) -> None:
        for target, conditions in self.values.targets(pointer):
            if target.param >= 0 or target == LOST:
                access = Access(target.param, kind, target.offset, width, path + conditions, full, node.place, dtype)
                if kind == "read" and node.cursor.type.is_volatile_qualified():
                    self._volatile.setdefault(target.param, access.place)
                self._add(access)

    def record_anywhere(self, kind: AccessKind, pointer: Value, path: tuple[int, ...], node: Node) -> None:
        self.record(kind, self.values.advance(pointer, None, 1), 1, False, path, node)

    def _add(self, new: Access) -> None:
        key = (new.param, new.offset, new.width)
        earlier = self.accesses.get(key, ())
        for old in earlier if new.param >= 0 else ():
            # A repeat adds nothing, nor does a read of what this work-item has just written.
            covers = (old.kind, old.dtype) == (new.kind, new.dtype) or (old.kind, new.kind) == ("write", "read")
            if covers and old.full and new.path[: len(old.path)] == old.path:
                return
            # The same access on both sides of a branch happens whichever side is taken.
            alike = (old.kind, old.dtype, old.full, old.path[:-1]) == (new.kind, new.dtype, new.full, new.path[:-1])
            if alike and old.path and new.path and self.values.opposite(old.path[-1], new.path[-1]):
                self.accesses[key] = tuple(access for access in earlier if access is not old)
                self._add(replace(old, path=old.path[:-1]))
                return
        self.accesses[key] = (*earlier, new)

    def summary(self, name: str) -> Summary:
        recorded = [access for group in self.accesses.values() for access in group]
        accesses = [access for access in recorded if access.param >= 0]
        anywhere = self.values.symbol(OFFSET)
        lost = {(access.kind, access.dtype): access for access in recorded if access.param < 0}
        for index in sorted(self.values.escaped):
            self.assume_aligned(Pointer(index), self._lost_align)
            accesses += [
                replace(access, param=index, offset=anywhere, path=(), full=False)
                for access in lost.values()
                if access.kind == "read" or self.params[index].kind != "constant"
            ]
        for index, param in enumerate(self.params):
            if param.kind == "global":
                self._check_sharing(index, [access for access in accesses if access.param == index])
        return Summary(
            name,
            tuple(self.params),
            terms=tuple(self.values.terms),
            accesses=tuple(accesses),
            written=frozenset(access.param for access in accesses if access.kind != "read"),
            whole_reason=self.whole_reason,
            sees_groups=self.sees_groups,
            sees_launch=self.sees_launch,
            operations=tuple((path, count, self._flops[path]) for path, count in self._operations.items()),
        )

    def _check_sharing(self, index: int, accesses: list[Access]) -> None:
        """Keep the kernel whole if its work-groups may talk to each other through this buffer."""
        name = self.params[index].name
        atomic = next((access for access in accesses if access.dtype), None)
        if atomic and any((access.kind, access.dtype) != (atomic.kind, atomic.dtype) for access in accesses):
            self.keep_whole(f"{name} is updated atomically at {atomic.place} and also used in another way")
        place = self._volatile.get(index) or (index in self.values.escaped and self._volatile.get(LOST.param))
        if place and any(access.kind != "read" for access in accesses):
            self.keep_whole(f"work-groups may communicate: {name} is written, and read as volatile at {place}")
