"""The border to a backend's code: whatever it raises reaches the program as a NetDevError."""

from collections.abc import Callable, Iterable
from typing import NoReturn, ParamSpec, TypeVar

from netdev.backend.loader import describe
from netdev.model.errors import DeviceError, NetDevError

P = ParamSpec("P")
T = TypeVar("T")


def guarded(what: str, call: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    try:
        return call(*args, **kwargs)
    except Exception as error:
        reraise(what, error)


def reraise(what: str, error: Exception) -> NoReturn:
    if isinstance(error, NetDevError):
        raise error
    raise DeviceError(f"{what}: {describe(error)}") from error


def release_all(what: str, steps: Iterable[Callable[[], object]]) -> None:
    """Take every step, whichever fail; then raise the first failure."""
    failures = []
    for step in steps:
        try:
            guarded(f"closing {what}", step)
        except NetDevError as error:
            failures.append(error)
    if failures:
        for later in failures[1:]:
            failures[0].add_note(f"also: {later}")
        raise failures[0]
