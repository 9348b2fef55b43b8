"""Checkpoints, and stopping on request, for a program that has no trainer."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from lockstep import _core
from lockstep._states import decode, encode


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    score: float | None
    state: Any


class CheckpointStore:
    """All ranks make it together. It locks the folder until `close` or the end of a `with`."""

    def __init__(
        self, folder: str | os.PathLike[str], *, keep_last: int = 2, keep_best: int = 0
    ) -> None:
        self._native = _core.CheckpointStore(folder, keep_last, keep_best)

    def load_latest(self) -> Checkpoint | None:
        """All ranks call this together, and get the newest one that is whole."""
        found = self._native.load_latest()
        return None if found is None else Checkpoint(*found[:3], decode(found[3]))

    def save(self, step: int, state: Any, score: float | None = None) -> None:
        """Returns once it is on the disk. On other ranks than 0, it does nothing."""
        self._save(step, state, score, True)

    def async_save(self, step: int, state: Any, score: float | None = None) -> None:
        """Returns once it has a copy in memory. It first waits for the save before."""
        self._save(step, state, score, False)

    def _save(self, step: int, state: Any, score: float | None, waits: bool) -> None:
        if _core.world.rank == 0:
            self._native.save(step, encode(state, copies=False), score, waits)

    def is_saving(self) -> bool:
        """Like `wait`, `close` and the next save, it raises the error of one that has failed."""
        return self._native.is_saving()

    def wait(self) -> None:
        self._native.wait()

    def close(self) -> None:
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class StopRequest:
    """Until `close` or the end of a `with`, SIGINT, SIGTERM and SIGUSR1 count as a request."""

    def __init__(self) -> None:
        self._native = _core.StopRequest()

    def request(self) -> None:
        self._native.request()

    def is_agreed(self) -> bool:
        """All ranks call this together. True on all of them once any has had a request."""
        return self._native.is_agreed()

    def close(self) -> None:
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
