"""What a rank can ask of its job, besides the collectives."""

import functools
import os
from collections.abc import Callable
from typing import NamedTuple, ParamSpec, TypeVar

from lockstep import _core

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class DevicePlacement(NamedTuple):
    rank: int
    host: str
    local_rank: int
    backend: str
    device: int
    name: str


def all_device_placement() -> list[DevicePlacement]:
    """Every rank's device, by rank. All ranks call this together."""
    everyone = _core.gather({"host": os.uname().nodename, **_core.own_placement()})
    return [DevicePlacement(rank, **theirs) for rank, theirs in enumerate(everyone)]


def rank_zero_call(function: Callable[Arguments, Result]) -> Callable[Arguments, Result | None]:
    """A decorator: the function runs on rank 0 alone. The others get None, and do not wait."""

    @functools.wraps(function)
    def on_rank_zero(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result | None:
        return function(*args, **kwargs) if _core.world.rank == 0 else None

    return on_rank_zero
