"""Starts a whole job from Python, and brings back its results or its first exception."""

import multiprocessing
import operator
import os
import pickle
import signal
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import Any, BinaryIO, Literal, TypeVar

from lockstep import _core
from lockstep._errors import wrong_argument
from lockstep.multiprocessing import _transfer
from lockstep.multiprocessing._command import STOPPED_STATUS, describe_ending
from lockstep.multiprocessing._launcher import run_launcher
from lockstep.multiprocessing._rank import PROGRAM, Failure, Report, State
from lockstep.multiprocessing._variables import variables_of_job

Result = TypeVar("Result")

_MOST_RANKS = 1024
_WRONG_USAGE = 2


class RankTraceback(Exception):
    """The cause of an exception that has come from a rank, so that both tracebacks are shown."""


def spawn(
    function: Callable[..., Result],
    ranks: int,
    args: Iterable[Any] = (),
    *,
    restart: Literal["hardware", "always", "never"] | None = None,
    max_restarts: int | None = None,
    health_check: str | None = None,
    stall_timeout: float | None = None,
    grace: float | None = None,
    numa: Literal["auto", "off"] | int | None = None,
    log_dir: str | os.PathLike[str] | None = None,
) -> list[Result]:
    """Calls `function(*args)` on each rank of a new job, and returns the results by rank.

    The function finds its rank in `lockstep.world.rank`. The exception of the rank that failed
    first is raised here. The keywords are the options of `lockstep run`, with its defaults.
    """
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        raise wrong_argument(
            "spawn() was called while a new process imported the main module, so it would start "
            'jobs without end. Put the call under `if __name__ == "__main__":`.'
        )
    if not callable(function):
        raise TypeError(f"the function is {function!r}, which cannot be called")
    if not hasattr(ranks, "__index__"):
        raise TypeError(f"ranks is {ranks!r}, but must be an integer")
    if not 1 <= (ranks := operator.index(ranks)) <= _MOST_RANKS:
        raise wrong_argument(f"ranks is {ranks}, but must be from 1 to {_MOST_RANKS}")
    options = {
        "restart": restart,
        "max-restarts": max_restarts,
        "health-check": health_check,
        "stall-timeout": stall_timeout,
        "grace": grace,
        "numa": numa,
        "log-dir": None if log_dir is None else os.fspath(log_dir),
    }
    flags = [
        word
        for name, value in options.items()
        if value is not None
        for word in (f"--{name}", str(value))
    ]

    with ExitStack() as stack:
        files = [stack.enter_context(_transfer.memory_file()) for _ in range(ranks)]
        descriptors = [file.fileno() for file in files]
        with _transfer.memory_file() as work:
            _write_work(work, descriptors, function, tuple(args))
            command = [*_transfer.interpreter(), "-c", PROGRAM.format(work.fileno())]
            for stream in filter(None, (sys.stdout, sys.stderr)):
                stream.flush()
            status, ending_signal = run_launcher(
                # In a Slurm step, the launcher would otherwise await one on each of its hosts.
                ["-n", str(ranks), "--hosts", "1", *flags, "--", *command],
                variables_of_job(),
                [work.fileno(), *descriptors],
            )
        if status == STOPPED_STATUS:
            stopped = _core.Stopped("the job has saved its state and stopped on request")
            stopped.code = STOPPED_STATUS
            raise stopped
        if ending_signal is not None:
            signal.raise_signal(ending_signal)
        reports = [Report(file) for file in files]
        if status == 0:
            return [_result_in(report) for report in reports]
        if status == _WRONG_USAGE and all(report.state == State.ABSENT for report in reports):
            raise wrong_argument(
                f"`lockstep run {' '.join(['-n', str(ranks), *flags])}` has refused to start the "
                "job, and has printed why"
            )
        raise _error_of(status, reports)


def _write_work(
    file: BinaryIO, reports: list[int], function: Callable[..., object], args: tuple[Any, ...]
) -> None:
    preparation = _transfer.preparation(multiprocessing.current_process().name)
    preparation["authkey"] = bytes(preparation["authkey"])
    main = preparation.get("init_main_from_path") or preparation.get("init_main_from_name", "")
    is_importable = main != "" and main.rpartition(".")[2] != "__main__"
    if getattr(function, "__module__", "") == "__main__" and not is_importable:
        raise wrong_argument(
            f"the ranks cannot import {function!r} from a prompt, a notebook or a package's "
            "__main__. Define it in a script or a module."
        )
    for value in preparation["sys_path"], (preparation, reports):
        pickle.dump(value, file)
    try:
        # Not multiprocessing's pickler, with which PyTorch would give all ranks the same memory.
        pickle.dump((function, args), file, _transfer.PROTOCOL)
    except Exception as error:
        error.add_note("lockstep: spawn() pickles the function and its arguments for the ranks")
        raise
    file.flush()


def _result_in(report: Report) -> Any:
    if report.state == State.RAISED:
        raise _exception_of(report.read())
    return report.read() if report.state == State.RETURNED else None


def _error_of(status: int, reports: list[Report]) -> BaseException:
    last = max(report.attempt for report in reports)
    raised = [each.read() for each in reports if (each.attempt, each.state) == (last, State.RAISED)]
    first = _exception_of(min(raised)) if raised else None
    if first is not None and status == 1:  # With any other, a rank has died without an exception.
        return first
    signalled = f", which stands for signal {status - 128}" if status > 128 else ""
    error = _core.Error(f"the job has failed: `lockstep run` {describe_ending(status)}{signalled}")
    error.__cause__ = first
    return error


def _exception_of(failure: Failure) -> BaseException:
    error: Any = None
    with suppress(Exception):
        error = pickle.loads(failure.exception)
    if not isinstance(error, BaseException):
        error = _core.Error(failure.summary)
    with suppress(AttributeError):
        if getattr(error, "rank", None) is None:
            error.rank = failure.rank
        error.add_note(f"lockstep: raised on rank {failure.rank}")
        error.__cause__ = RankTraceback(f"on rank {failure.rank}:\n{failure.traceback}")
    return error  # type: ignore[no-any-return]
