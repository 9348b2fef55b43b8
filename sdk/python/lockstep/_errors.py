"""The errors that the package raises in Lockstep's name, and those that Lockstep keeps."""

import traceback
from typing import Any, TypeVar

from lockstep._core import Error, on_retiring

Value = TypeVar("Value")


def wrong_setting(message: str) -> Error:
    error = Error(message)
    error.code = "invalid_setting"
    return error


def wrong_argument(message: str) -> Error:
    error = Error(message)
    error.code = "invalid_argument"
    return error


def _retire(kept: list[Any]) -> None:
    """Lets go of the frames of [an exception, its first traceback]."""
    error, first = kept
    if first is not None:
        error.add_note(
            "lockstep: it was raised at\n" + "".join(traceback.format_tb(first)).rstrip()
        )
    kept[1] = error.__traceback__ = None
    for earlier in (error.__cause__, error.__context__):
        if earlier is not None:
            earlier.__traceback__ = None


on_retiring(_retire)


def one_of(**names: Value | None) -> Value | None:
    """The value of an argument that has several names."""
    given = {name: value for name, value in names.items() if value is not None}
    if len(given) > 1:
        raise wrong_argument(f"{' and '.join(given)} are the same. Give only one.")
    return next(iter(given.values()), None)
