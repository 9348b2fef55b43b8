"""A rank of `spawn`, and the report that it leaves for the caller.

Each rank has a file: a head, and then its pickled result or `Failure`. The head says so only once
all of that is there, since a rank can be killed at any time.
"""

import enum
import multiprocessing
import os
import pickle
import struct
import time
import traceback
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple

from lockstep import _core
from lockstep.multiprocessing._transfer import PROTOCOL

# It opens the work anew, since ranks that inherit a descriptor share its position too.
PROGRAM = (
    "import pickle, sys; work = open('/proc/self/fd/{0}', 'rb'); sys.path = pickle.load(work); "
    "from lockstep.multiprocessing._rank import main; main(work, {0})"
)

_HEAD = struct.Struct("ii")


class State(enum.IntEnum):
    ABSENT = 0
    STARTED = 1
    RETURNED = 2
    RAISED = 3


class Failure(NamedTuple):
    is_consequence: bool  # Of another rank's.
    time: float
    rank: int
    summary: str
    traceback: str
    exception: bytes  # Pickled apart, since that or the reverse may fail.


class Report:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        head = os.pread(file.fileno(), _HEAD.size, 0).ljust(_HEAD.size, b"\0")
        self.attempt, self.state = _HEAD.unpack(head)

    def read(self) -> Any:
        with self._file:  # Its memory is free before the next one's is read.
            self._file.seek(_HEAD.size)
            return pickle.load(self._file)

    def write(self, state: State, value: object = None) -> None:
        self._mark(State.STARTED)
        self._file.seek(_HEAD.size)
        pickle.dump(value, self._file, PROTOCOL)
        self._file.truncate()
        self._mark(state)

    def _mark(self, state: State) -> None:
        os.pwrite(self._file.fileno(), _HEAD.pack(self.attempt, state), 0)


def main(work: BinaryIO, inherited: int) -> None:
    rank = int(os.environ["LOCKSTEP_RANK"])
    preparation, descriptors = pickle.load(work)
    own = descriptors.pop(rank)
    os.set_inheritable(own, False)
    for descriptor in inherited, *descriptors:
        os.close(descriptor)
    with os.fdopen(own, "wb") as file:
        report = Report(file)
        report.attempt = int(os.environ["LOCKSTEP_RESTART_COUNT"])
        report.write(State.STARTED)
        try:
            function, args = _load(work, preparation)
            result = function(*args)
            if _core.env.has_started:
                _core.env.wait()  # At exit, a failed instruction would only be printed.
            report.write(State.RETURNED, result)
        except SystemExit:
            raise
        except BaseException as error:
            report.write(State.RAISED, _failure_of(error, rank))
            raise


def _load(work: BinaryIO, preparation: dict[str, Any]) -> Any:
    from multiprocessing import spawn

    # While this is set, nothing can start a process.
    marks = vars(multiprocessing.current_process())
    marks["_inheriting"] = True
    try:
        with work:
            spawn.prepare(preparation)
            return pickle.load(work)
    finally:
        del marks["_inheriting"]


def _failure_of(error: BaseException, rank: int) -> Failure:
    now = time.monotonic()
    pickled = b""
    with suppress(Exception):
        pickled = pickle.dumps(error, PROTOCOL)
    return Failure(
        is_consequence=isinstance(error, _core.Error) and error.code == "peer_failed",
        time=now,
        rank=rank,
        summary="".join(traceback.format_exception_only(error)).rstrip(),
        traceback="".join(traceback.format_exception(error)).rstrip(),
        exception=pickled,
    )
