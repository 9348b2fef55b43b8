"""The errors that the package's Python raises in Lockstep's name."""

from lockstep._core import Error


def wrong_setting(message: str) -> Error:
    error = Error(message)
    error.code = "invalid_setting"
    return error


def wrong_argument(message: str) -> Error:
    error = Error(message)
    error.code = "invalid_argument"
    return error
