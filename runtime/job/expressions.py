"""Arithmetic over a job's params. Nothing here runs the user's text as Python."""

import ast
import contextlib
import json
import math
import operator
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from runtime.errors import InputError, located

Number = int | float
Functions = Mapping[str, Callable[..., Any]]

MAX_CHARS = 500
MAX_BITS = 128


def _divide(a: Number, b: Number) -> Number:
    """Exact quotients of integers stay integers, so that `n / 2` can be a size."""
    return a // b if isinstance(a, int) and isinstance(b, int) and a % b == 0 else a / b


def _power(base: Number, exponent: Number) -> Number:
    if isinstance(base, int) and isinstance(exponent, int) and exponent >= 0:
        if (abs(base).bit_length() - 1) * exponent > MAX_BITS:
            raise OverflowError
        return int(base**exponent)
    return math.pow(base, exponent)


FUNCTIONS: Functions = {
    "Add": operator.add, "Sub": operator.sub, "Mult": operator.mul, "Div": _divide,
    "FloorDiv": operator.floordiv, "Mod": operator.mod, "Pow": _power,
    "LShift": lambda a, b: a << min(b, MAX_BITS + 1), "RShift": operator.rshift,
    "USub": operator.neg, "UAdd": operator.pos,
    "min": min, "max": max, "abs": abs, "int": int, "float": float,
    "ceil": math.ceil, "floor": math.floor, "sqrt": math.sqrt, "log2": math.log2,
    "round_up": lambda value, step: -(-value // step) * step,
    "sin": math.sin, "cos": math.cos, "exp": math.exp, "log": math.log,
}  # fmt: skip
CONSTANTS = {"pi": math.pi}  # a param of the same name comes first
_LEFT_TO_THE_COMPILER = {"sin", "cos", "exp", "log", "pi"}  # in a define, where they may be the kernel's own


class UnknownName(InputError):
    """An expression uses a name that has no value."""


def evaluate(expression: str | Number, params: Mapping[str, Number], functions: Functions = FUNCTIONS) -> Number:
    values = evaluate_all(expression, params, functions)
    if len(values) != 1:
        raise InputError(f"{expression!r} must be one number")
    return values[0]


def evaluate_all(
    expression: str | Number, params: Mapping[str, Number], functions: Functions = FUNCTIONS
) -> list[Number]:
    """The numbers of an expression that may be a list, such as `[n, n]`."""
    if isinstance(expression, int | float):
        return [expression]
    if not isinstance(expression, str):
        raise InputError(f"{json.dumps(expression)} is not a number")
    if len(expression) > MAX_CHARS:
        raise InputError(f"an expression may have at most {MAX_CHARS} characters")

    def walk(node: ast.expr) -> Number:
        match node:
            case ast.Constant(value=int() | float() as value):
                result = value
            case ast.Name(id=name):
                if name not in params and name not in CONSTANTS:
                    raise UnknownName(
                        f"{name!r} is not a param that can be used here (those are: {', '.join(params) or 'none'})"
                    )
                result = params[name] if name in params else CONSTANTS[name]
            case ast.UnaryOp(op=op, operand=operand) if type(op).__name__ in functions:
                result = functions[type(op).__name__](walk(operand))
            case ast.BinOp(left=left, op=op, right=right) if type(op).__name__ in functions:
                result = functions[type(op).__name__](walk(left), walk(right))
            case ast.Call(func=ast.Name(id=name), args=args, keywords=[]) if name in functions and name.islower():
                result = functions[name](*map(walk, args))
            case ast.Call(func=ast.Name() | ast.Attribute() as function, keywords=[]):
                known = ", ".join(sorted(filter(str.islower, functions)))
                raise InputError(f"there is no function {ast.unparse(function)!r} (the functions are: {known})")
            case _:
                raise InputError(f"{ast.unparse(node)!r} is not arithmetic over the params")
        if isinstance(result, int) and result.bit_length() > MAX_BITS:
            raise OverflowError
        return result

    try:
        tree = _parse(expression)
        return [walk(node) for node in (tree.elts if isinstance(tree, ast.List | ast.Tuple) else [tree])]
    except InputError:
        raise
    except OverflowError:
        raise InputError(f"{expression!r} is too large: the limit is 2**{MAX_BITS}") from None
    except (SyntaxError, RecursionError, MemoryError):
        raise InputError(f"{expression!r} is not an arithmetic expression") from None
    except (ArithmeticError, TypeError, ValueError) as error:
        raise InputError(f"{expression!r} cannot be evaluated: {error}") from None


@lru_cache(maxsize=1024)
def _parse(expression: str) -> ast.expr:
    return ast.parse(expression.strip(), mode="eval").body


def names_in(expression: object) -> set[str]:
    return set(re.findall(r"\b[A-Za-z_]\w*", expression)) if isinstance(expression, str) else set()


def as_define(value: object, params: Mapping[str, Number], functions: Functions = FUNCTIONS) -> object:
    """Arithmetic over the params is worked out; any other text goes to the compiler as it is."""
    names = names_in(value)
    if isinstance(value, str) and params.keys() & names and not _LEFT_TO_THE_COMPILER & (names - params.keys()):
        with contextlib.suppress(InputError):
            number = evaluate(value, params, functions)
            return f"({number})" if number < 0 else number
    return value


def whole_number(value: Number, least: int) -> int:
    if not (math.isfinite(value) and value == int(value) and value >= least):
        raise InputError(f"{value} is not a whole number of at least {least}")
    return int(value)


def resolve_params(declared: Mapping[str, str | Number], settings: Mapping[str, str]) -> dict[str, Number]:
    """Each param may use those before it."""
    for name in settings.keys() - declared.keys():
        raise InputError(f"{name}: there is no such param (the params are: {', '.join(declared) or 'none'})")
    params: dict[str, Number] = {}
    for name, expression in declared.items():
        with located(f"{name}={settings[name][:40]}" if name in settings else f"params.{name}"):
            params[name] = evaluate(settings.get(name, expression), params)
        # `--set n=1e6` means an integer where the job's own value is one.
        if isinstance(expression, int) and isinstance(value := params[name], float) and value.is_integer():
            params[name] = int(value)
    return params
