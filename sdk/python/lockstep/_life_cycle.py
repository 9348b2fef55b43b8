"""When the module's Env starts and ends, and what child processes inherit of it."""

import atexit
import multiprocessing.util
import os
import sys
import threading
import traceback
from pathlib import Path

from lockstep import _core

COMMAND = Path(_core.__file__).parent / "bin" / "lockstep"


def set_backend(name: str) -> None:
    """Chooses the backend, for child processes too. It must come before the Env's first use."""
    _core.set_backend(name)
    os.environ["LOCKSTEP_BACKEND"] = name


def pass_on_seed(seed: int) -> None:
    os.environ["LOCKSTEP_SEED"] = str(seed)


def _after_start(backend: str, seed: int | None) -> None:
    os.environ["LOCKSTEP_BACKEND"] = backend
    if seed is not None:
        pass_on_seed(seed)
    # A child that multiprocessing has forked leaves by os._exit, past atexit but not past this.
    if multiprocessing.parent_process():
        multiprocessing.util.Finalize(None, _end, exitpriority=-sys.maxsize)


def _end() -> None:
    # At a prompt, last_value is of any earlier line.
    is_uncaught = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    is_unwinding = isinstance(sys.exception(), Exception | KeyboardInterrupt)
    failure = _core.end(is_uncaught or is_unwinding)
    if isinstance(failure, _core.Error):
        print(f"lockstep: {failure}", file=sys.stderr)
    elif failure is not None:
        traceback.print_exception(failure)


_core.on_start(_after_start)
if threading.current_thread() is threading.main_thread() and not threading.main_thread().is_alive():
    _end()  # The import is in an exit hook, and one that is registered now would never run.
else:
    atexit.register(_end)  # It runs before that of multiprocessing, which waits for children.
