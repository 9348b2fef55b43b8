"""Under `lockstep run`, a child's failure is its rank's. The launcher then checks the health."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from multiprocessing import synchronize, util
from pathlib import Path
from typing import Any, NoReturn

from lockstep.multiprocessing._command import ENDING_SIGNALS

_SECONDS_TO_TIDY = 2


@contextmanager
def signals_blocked(numbers: Iterable[int]) -> Iterator[None]:
    """In this thread, and so in a process that it starts."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Witness:
    """Knows which signals the launcher has sent to the rank's whole process group.

    They kill the children too, and to end the rank for that would keep it from saving. The rank's
    handlers are not ours to ask. So an idle process in the group blocks them, and leaves them
    pending where /proc shows them.
    """

    def __init__(self) -> None:
        with signals_blocked([*ENDING_SIGNALS, signal.SIGUSR1, signal.SIGUSR2]):
            self._process = subprocess.Popen(
                [sys.executable, "-S", "-c", "__import__('sys').stdin.read()  # lockstep witness"],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
        util.Finalize(None, self._dismiss, exitpriority=-100)

    def explains(self, status: int) -> bool:
        """Whether the job is ending anyway, or the child has died of a signal to all."""
        try:
            text = Path(f"/proc/{self._process.pid}/status").read_text()
            pending = int(text.split("ShdPnd:")[1].split()[0], 16)
        except (OSError, IndexError):
            return False
        numbers = [*ENDING_SIGNALS, -status] if status < 0 else ENDING_SIGNALS
        return any(pending >> (number - 1) & 1 for number in numbers)

    def _dismiss(self) -> None:
        with self._process:
            self._process.kill()


_witnesses: dict[int, Witness] = {}  # By process, for the sake of forks.


def witness_for(config: dict[str, Any]) -> Witness | None:
    """None unless under `lockstep run`, which the `config` of a process tells its descendants."""
    if os.environ.get("LOCKSTEP_STORE"):
        config["is_under_lockstep_run"] = True
    if not config.get("is_under_lockstep_run"):
        return None
    return _witnesses.get(os.getpid()) or _witnesses.setdefault(os.getpid(), Witness())


def end_this_process(failure: str, status: int) -> NoReturn:
    """With no exit hook, since those wait for other threads and for the other children."""
    try:
        os.write(2, f"lockstep: {failure}, which ends its parent\n".encode(errors="replace"))
        tidying = threading.Thread(target=_tidy)  # Another thread may hold a stream for good.
        tidying.start()
        tidying.join(_SECONDS_TO_TIDY)
    finally:
        os._exit(status if status > 0 else 128 - status)


def _tidy() -> None:
    util._flush_std_streams()  # type: ignore[attr-defined]
    # The launcher kills the resource tracker before that can take the semaphores out of /dev/shm.
    for finalizer in list(util._finalizer_registry.values()):  # type: ignore[attr-defined]
        if finalizer._callback is synchronize.SemLock._cleanup:  # type: ignore[attr-defined]
            finalizer()
