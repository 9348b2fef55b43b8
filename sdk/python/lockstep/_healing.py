"""Lets a program go on when a rank dies, under `lockstep run --heal`."""

from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any, TypeVar

from lockstep import _core
from lockstep._core import Error, Outcome
from lockstep._states import decode, encode

Item = TypeVar("Item")
Result = TypeVar("Result")


def yielding_transaction(
    attempt: Callable[[], Generator[Item, None, None]],
) -> Generator[Item, None, None]:
    """Gives the items of each attempt in turn."""
    if not _core.heals():
        yield from attempt()
        return
    with closing(_core.Transaction()) as attempts:
        while True:
            try:
                attempts.begin()
                yield from attempt()
                attempts.commit()
                return
            except Error as error:
                outcome = attempts.recover(error, ascii(str(error))[1:-1])
                if outcome is Outcome.failed:
                    raise
                if outcome is Outcome.committed:
                    return


def transaction(function: Callable[[], Result]) -> Result:
    """Calls the function until it has come to its end on all ranks, and returns its last result.

    If a rank is lost meanwhile, the others call it again, with a new `world.rank` and `world.size`.
    So it must ask for those anew, and change no state. Without `--heal` it is called once.
    """
    results = []

    def attempt() -> Generator[None, None, None]:
        results.append(function())
        yield

    for _ in yielding_transaction(attempt):
        pass
    return results[-1]


def resize(shards: int, save: Callable[[], Any], load: Callable[[Any], object]) -> None:
    """Before each step: lets ranks join, up to `shards` of them, or leave by `Stopped`.

    A replacement waits in its first call, in which `load` gets what `save` gives on rank 0.
    """
    _core.world.shards_held(shards)
    _core.resize("resize", "", shards, 0, lambda: encode(save()), lambda saved: load(decode(saved)))
