"""The bytes that one access touches over a domain of work-items and loop iterations."""

import contextlib
from collections import Counter

from runtime.access.boxes import Box, Step, sweep
from runtime.access.linear import Bounds, Domain, Empty, Form, Terms, factors


def touched(domain: Domain, offset: Form, width: int) -> tuple[list[Box], bool]:
    """Boxes that hold every touched byte, and whether they hold no other."""
    offset = domain.folded(offset)
    exact = domain.exact and not domain.is_opaque(offset)
    if not domain.constraints:
        box, gapless = _sweep(offset.const, width, [(c, domain.bounds[v]) for v, c in offset.terms])
        return [box], exact and gapless

    domain = _without_bystanders(domain, offset)
    rest, axes, seen = domain.folded(offset), [], set[int]()
    for terms, (low, high) in domain.constraints.items():
        # A bounded sum, such as `group * 256 + local < n`, acts as one variable where the offset
        # holds a multiple of it.
        coefficients, variables = dict(rest.terms), {variable for variable, _ in terms}
        multiples = factors(coefficients, terms) if variables <= coefficients.keys() else set()
        factor = min(multiples, key=abs, default=0)
        rest = rest.plus(Form(0, terms), -factor)
        least, most = domain.box(Form(0, terms))
        if max(low, least) > min(high, most):
            raise Empty
        axes.append((factor, (max(low, least), min(high, most))))
        alone = variables.isdisjoint(seen) and variables.isdisjoint(dict(rest.terms))
        sums, gapless = _sweep(0, 1, [(c, domain.bounds[v]) for v, c in terms])
        exact &= alone and gapless and not sums.steps
        seen |= variables

    box, gapless = _sweep(rest.const, width, axes + [(c, domain.bounds[v]) for v, c in rest.terms])
    if exact and gapless:
        return [box], True
    plain, _ = _sweep(offset.const, width, [(c, domain.bounds[v]) for v, c in offset.terms])
    least, most = domain.range(offset)
    # Of a rectangle and a sheared box as large, the rectangle is shorter, and easier to tell from others.
    return min(plain, box, key=lambda each: (each.nbytes, each.stop - each.start)).clipped(least, most + width), False


def _sweep(const: int, width: int, axes: list[tuple[int, Bounds]]) -> tuple[Box, bool]:
    steps: list[Step] = []
    for coefficient, (low, high) in axes:
        const += coefficient * (low if coefficient > 0 else high)
        steps.append((abs(coefficient), high - low + 1 if coefficient else 1))
    return sweep(const, width, steps)


def _without_bystanders(domain: Domain, offset: Form) -> Domain:
    """Project out each variable that only one constraint has, where that loses nothing."""
    domain, kept = domain.copy(), dict(offset.terms)
    while True:
        domain.propagate()
        uses = Counter(variable for terms in domain.constraints for variable, _ in terms)
        spare: tuple[Terms, int, int] | None = next(
            (
                (terms, variable, coefficient)
                for terms, (low, high) in domain.constraints.items()
                for variable, coefficient in terms
                if uses[variable] == 1 and variable not in kept and abs(coefficient) <= high - low + 1
            ),
            None,
        )
        if spare is None:
            return domain
        terms, variable, coefficient = spare
        low, high = domain.constraints.pop(terms)
        own = Form(0, ((variable, coefficient),))
        least, most = domain.box(own)
        domain.add(Form(0, terms).plus(own, -1), low - most, high - least)


def extreme_offset(domain: Domain, offset: Form, highest: bool) -> Bounds | None:
    """Bounds on one offset that is certainly accessed, as far out as a greedy search gets."""
    if not domain.exact:
        return None
    domain, coefficients = domain.copy(), dict(offset.terms)
    with contextlib.suppress(Empty):
        for variable in sorted(range(len(domain.bounds)), key=lambda v: -abs(coefficients.get(v, 0))):
            if variable not in domain.opaque:
                value = domain.bounds[variable][(coefficients.get(variable, 0) > 0) == highest]
                domain.narrow(variable, value, value)
                domain.propagate()
        return domain.box(offset)
    return None
