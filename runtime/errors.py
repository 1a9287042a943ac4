"""The errors that Tandem raises on purpose."""

from collections.abc import Iterator
from contextlib import contextmanager


class TandemError(Exception):
    """The base of all of Tandem's errors."""


class InputError(TandemError, ValueError):
    """A job, a kernel, an argument or an option is wrong. Nothing was launched for it."""


class RunError(TandemError, RuntimeError):
    """Work that was accepted could not be done."""


class SelectorError(RunError):
    """A selector raised, made an impossible placement, or stalled an idle machine."""


class DataLost(RunError):
    """A device failed while it had the only copy of some data, or had half written it."""


class Dropped(RunError):
    """A request could not keep its deadline, and was given up before it had written anything."""


@contextmanager
def located(place: object) -> Iterator[None]:
    """Put `place` in front of the message of an InputError raised inside."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{place}: {error}") from None
