"""`Process`, and the pool and the queue that go with it."""

from __future__ import annotations

import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterable, Mapping
from multiprocessing.context import SpawnContext
from typing import TYPE_CHECKING, Any

from lockstep import _core
from lockstep.multiprocessing._numa import Binding

if TYPE_CHECKING:
    from multiprocessing import pool, queues

    from lockstep.multiprocessing._child import Child


class Process(multiprocessing.Process):
    """A `multiprocessing.Process` that is always spawned, and whose failure does not go unnoticed.

    With `numa`, its processors and memory are those of that node.
    """

    verdict: dict[str, Any] | None = None
    """Once it has failed and the host has been checked: the report of `lockstep doctor --json`."""

    _start_method = "spawn"
    _popen: Child | None
    _config: dict[str, Any]
    _interruption: int  # An eventfd, by which the child says that Ctrl-C has ended it.

    def __init__(
        self,
        group: None = None,
        target: Callable[..., object] | None = None,
        name: str | None = None,
        args: Iterable[Any] = (),
        kwargs: Mapping[str, Any] = {},
        *,
        daemon: bool | None = None,
        numa: int | None = None,
    ) -> None:
        self._numa_binding = None if numa is None else Binding(numa)
        super().__init__(group, target, name, args, kwargs, daemon=daemon)

    def join(self, timeout: float | None = None) -> None:
        """Waits for the end, and after a failure for the verdict too, within the one timeout."""
        began, child = time.monotonic(), self._popen
        super().join(timeout)
        if child is not None and child.returncode is not None:
            child.judged.wait(None if timeout is None else timeout - (time.monotonic() - began))

    @staticmethod
    def _Popen(process: Process) -> Child:  # type: ignore[override]
        from lockstep.multiprocessing._child import Child

        return Child(process)

    @staticmethod
    def _after_fork() -> None:
        """There has been none."""

    def _bootstrap(self, parent_sentinel: int | None = None) -> int:
        # The base class turns an exception into a status. A subclass may have its own run().
        run = self.run

        def watched_run() -> None:
            vars(self)["run"] = run
            try:
                run()
            except BaseException as error:
                if isinstance(error, KeyboardInterrupt):
                    os.eventfd_write(self._interruption, 1)
                if not isinstance(error, SystemExit):
                    _core.env.abort()
                raise
            finally:  # It may yet have to wait for its queues and its children.
                if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                    signal.signal(signal.SIGINT, self._on_late_interruption)

        vars(self)["run"] = watched_run
        return super()._bootstrap(parent_sentinel)  # type: ignore[misc, no-any-return]

    def _on_late_interruption(self, *_: object) -> None:
        os.eventfd_write(self._interruption, 1)
        raise KeyboardInterrupt


class _Context(SpawnContext):
    Process = Process  # type: ignore[assignment]


def Pool(
    processes: int | None = None,
    initializer: Callable[..., object] | None = None,
    initargs: Iterable[Any] = (),
    maxtasksperchild: int | None = None,
) -> pool.Pool:
    """A `multiprocessing.Pool` whose workers are each a `Process`."""
    from lockstep.multiprocessing._queues import SlicingPool

    return SlicingPool(processes, initializer, initargs, maxtasksperchild, _Context())


def Queue(maxsize: int = 0) -> queues.Queue[Any]:
    """A `multiprocessing.Queue` that can be given to a `Process`."""
    from lockstep.multiprocessing._queues import SlicingQueue

    return SlicingQueue(maxsize, ctx=_Context())
