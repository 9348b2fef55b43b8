"""A queue and a pool whose background threads copy a huge item in slices.

Those of multiprocessing copy it in one go, and keep the GIL for seconds. No other thread could
keep to a timeout meanwhile.
"""

import io
import pickle
from multiprocessing import pool, queues
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any

from lockstep.multiprocessing._transfer import PROTOCOL

_SLICE = 2**22


class _SlicedFile(io.BytesIO):
    """Other threads get their turn between the slices, since the loops are Python's."""

    def write(self, data: Any) -> int:
        view = pickle.PickleBuffer(data).raw()
        for start in range(0, len(view), _SLICE):
            super().write(view[start : start + _SLICE])
        return len(view)

    def readinto(self, buffer: Any) -> int:
        view, count = memoryview(buffer), 0
        for start in range(0, len(view), _SLICE):
            count += super().readinto(view[start : start + _SLICE])
        return count


def _pickled(value: object) -> memoryview:
    file = _SlicedFile()
    ForkingPickler(file, PROTOCOL).dump(value)
    return file.getbuffer()


class _Item:
    """Pickles as a token, and leaves its value's pickle for the same thread to send instead."""

    def __init__(self, value: object, outbox: list[memoryview]) -> None:
        self._value = value
        self._outbox = outbox

    def __reduce__(self) -> tuple[Any, ...]:
        self._outbox.append(_pickled(self._value))
        return tuple, ()


class SlicingQueue(queues.Queue):  # type: ignore[type-arg]
    _writer: Connection

    def _reset(self, after_fork: bool = False) -> None:
        super()._reset(after_fork)  # type: ignore[misc]
        # The feeder thread must not refer to the queue, whose collection ends it.
        outbox: list[memoryview] = []
        writer = self._writer
        self._outbox = outbox
        self._send_bytes = lambda _token: writer.send_bytes(outbox.pop())

    def put(self, obj: Any, block: bool = True, timeout: float | None = None) -> None:
        super().put(_Item(obj, self._outbox), block, timeout)


class SlicingPool(pool.Pool):
    _inqueue: Any
    _outqueue: Any

    def _setup_queues(self) -> None:
        super()._setup_queues()  # type: ignore[misc]
        tasks, results = self._inqueue._writer, self._outqueue._reader
        self._quick_put = lambda task: tasks.send_bytes(_pickled(task))
        self._quick_get = lambda: pickle.load(_SlicedFile(results.recv_bytes()))
