"""The parent's handle on a running `Process`: what multiprocessing calls its Popen."""

import os
import signal
import subprocess
import threading
import warnings
from contextlib import ExitStack, suppress
from multiprocessing import context, reduction, resource_tracker, synchronize, util
from typing import Any, BinaryIO, NamedTuple, Protocol

from lockstep._errors import wrong_argument
from lockstep.multiprocessing import _health, _supervision, _transfer
from lockstep.multiprocessing._command import STOPPED_STATUS, describe_ending
from lockstep.multiprocessing._numa import Binding
from lockstep.multiprocessing._variables import variables_of_child

# SIGINT is blocked until here, since it would make an interpreter that is starting exit with 1.
_PROGRAM = (
    "import signal, sys; from multiprocessing import resource_tracker, spawn; "
    "resource_tracker._resource_tracker._fd = {tracker}; "
    "signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT]); "
    "sys.exit(spawn._main({work}, {parent}))"
)
_NO_FAILURE = 0, STOPPED_STATUS, -signal.SIGINT, 128 + signal.SIGINT
_LOCKS = synchronize.Lock, synchronize.RLock, synchronize.Semaphore, synchronize.BoundedSemaphore


class _Process(Protocol):
    name: str
    verdict: dict[str, Any] | None
    _config: dict[str, Any]
    _interruption: int
    _numa_binding: Binding | None


class _Inherited(NamedTuple):
    descriptor: int

    def detach(self) -> int:
        return self.descriptor


class Child:
    """Starts the process, and a thread that awaits its end. Any thread may call any method."""

    DupFd = _Inherited

    def __init__(self, process: _Process) -> None:
        self.returncode: int | None = None
        self.judged = threading.Event()  # It has ended, and has its verdict if it gets one.
        self._ended = threading.Event()
        self._lock = threading.RLock()  # For reaping. A signal handler may come while it is held.
        self._parent = os.getpid()
        self._name = process.name
        self._was_told_to_end = False
        self._has_failed = False
        self._inherited: list[int] = []
        self._witness = _supervision.witness_for(process._config)
        self._variables = variables_of_child()

        with ExitStack() as kept, ExitStack() as passed:

            def owned(owner: ExitStack, descriptor: int) -> int:
                owner.callback(os.close, descriptor)
                return descriptor

            # Each side holds a pipe open, so that the other can see it end.
            self.sentinel, held_by_child = map(owned, (kept, passed), os.pipe())
            parent_sentinel, _ = map(owned, (passed, kept), os.pipe())
            self._interruption = process._interruption = owned(kept, os.eventfd(0))
            os.set_blocking(self._interruption, False)
            work = passed.enter_context(_transfer.memory_file())
            self._pickle(process, work)
            tracker = resource_tracker.getfd()
            assert tracker is not None
            self._inherited += held_by_child, parent_sentinel, self._interruption
            self._inherited += work.fileno(), tracker
            program = _PROGRAM.format(tracker=tracker, work=work.fileno(), parent=parent_sentinel)

            util._flush_std_streams()  # type: ignore[attr-defined]
            if binding := process._numa_binding:
                self._handle, obstacles = binding.call(lambda: self._launch(program))
            else:
                self._handle, obstacles = self._launch(program), []
            self.pid = self._handle.pid
            # This runs after multiprocessing has joined the children, so no verdict is cut off.
            self._at_exit = util.Finalize(None, self.judged.wait, exitpriority=-100)
            try:
                for obstacle in obstacles:
                    warnings.warn(f"{self._name} cannot bind {obstacle}", RuntimeWarning, 4)
                threading.Thread(
                    target=self._monitor, args=[process], name=f"{self._name} monitor", daemon=True
                ).start()
            except BaseException:
                self._at_exit.cancel()
                self.kill()
                self._handle.wait()
                raise
            self.close = util.Finalize(self, kept.pop_all().close)

    def _pickle(self, process: _Process, file: BinaryIO) -> None:
        context.set_spawning_popen(self)  # type: ignore[arg-type]
        try:
            for value in _transfer.preparation(process.name), process:
                pickler = reduction.ForkingPickler(file, _transfer.PROTOCOL)
                locks: dict[type, Any] = dict.fromkeys(_LOCKS, _reduce_lock)
                pickler.dispatch_table = {**pickler.dispatch_table, **locks}
                pickler.dump(value)
        finally:
            context.set_spawning_popen(None)
        file.seek(0)

    def _launch(self, program: str) -> subprocess.Popen[bytes]:
        with _supervision.signals_blocked([signal.SIGINT]):
            return subprocess.Popen(
                [*_transfer.interpreter(), "-c", program, "--multiprocessing-fork"],
                env=self._variables,
                pass_fds=self._inherited,
                restore_signals=False,
            )

    def _monitor(self, process: _Process) -> None:
        try:
            with suppress(ChildProcessError):  # Another thread has reaped it.
                os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
            self.poll()
            self._ended.set()
            if self._has_failed:
                process.verdict = _health.examine(self._variables)
                _health.report(self._describe(), process.verdict)
        finally:
            self.judged.set()
            self._at_exit.cancel()

    def _describe(self) -> str:
        ending = describe_ending(self._handle.returncode)
        return f"{self._name} (process {self.pid}) {ending}"

    def _is_failure(self, status: int) -> bool:
        if status in _NO_FAILURE or self._was_told_to_end:
            return False
        with suppress(BlockingIOError):
            os.eventfd_read(self._interruption)
            return False
        return not (self._witness and self._witness.explains(status))

    def poll(self) -> int | None:
        """Whoever sees a failure first acts on it, so that a rank cannot go on to succeed."""
        if self.returncode is None and os.getpid() == self._parent:
            with self._lock:
                if self.returncode is None and (status := self._handle.poll()) is not None:
                    self._has_failed = self._is_failure(status)
                    if self._has_failed and self._witness:
                        _supervision.end_this_process(self._describe(), status)
                    self.returncode = status
        return self.returncode

    def wait(self, timeout: float | None = None) -> int | None:
        # Not on the sentinel, which the child may close early or leave to its own children.
        if self.poll() is None:
            self._ended.wait(timeout)
        return self.poll()

    def terminate(self) -> None:
        self._end_with(signal.SIGTERM)

    def kill(self) -> None:
        self._end_with(signal.SIGKILL)

    def _end_with(self, number: int) -> None:
        if self.poll() is None:
            self._was_told_to_end = True
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def duplicate_for_child(self, descriptor: int) -> int:
        self._inherited.append(descriptor)
        return descriptor


def _reduce_lock(lock: Any) -> Any:
    if lock._semlock.name is None:  # Early releases of Python 3.11 let the child crash on it.
        raise wrong_argument(
            "a queue, lock or event that was made for the fork method cannot go to a spawned "
            'process. Use lockstep.multiprocessing.Queue, or multiprocessing.get_context("spawn").'
        )
    return lock.__reduce_ex__(_transfer.PROTOCOL)
