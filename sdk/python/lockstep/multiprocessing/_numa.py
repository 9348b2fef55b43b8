"""NUMA nodes: which one a device is on, and how a process is started on one."""

import operator
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from lockstep import _core
from lockstep._errors import wrong_argument
from lockstep.multiprocessing._command import accelerators_of, chosen_backend

Result = TypeVar("Result")


def which_numa(device: int) -> int | None:
    """The NUMA node of the backend's device with this number. It does not start the Env.

    None for the CPU, and for a device that is on no single node.
    """
    device = _number("the device", device)
    devices = accelerators_of(chosen_backend())
    if not devices:
        return None
    if device >= len(devices):
        raise wrong_argument(f"there is no device {device}. There are 0 to {len(devices) - 1}")
    node: int | None = devices[device]["numa_node"]
    return node


def _number(what: str, value: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{what} is {value!r}, but must be an integer")
    if value < 0:
        raise wrong_argument(f"{what} is {value}, but must not be negative")
    return operator.index(value)


class Binding:
    def __init__(self, node: int) -> None:
        self.node = _number("the NUMA node", node)
        self._native = _core.NumaBinding(min(self.node, 2**31 - 1))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # The child is bound already.

    def call(self, function: Callable[[], Result]) -> tuple[Result, list[str]]:
        """Returns what the function does, and what could not be bound for it.

        Linux binds threads, and a process inherits from the one that starts it. So a child that
        the function starts is bound from its first instruction on, and the caller stays free.
        """
        obstacles: list[str] = []
        results: list[Result] = []
        errors: list[Exception] = []

        def bound() -> None:
            native = self._native
            for what, bind in (
                ("processors", native.bind_processors),
                ("memory", native.bind_memory),
            ):
                if code := bind():
                    obstacles.append(f"its {what} to NUMA node {self.node}: {os.strerror(code)}")
            try:
                results.append(function())
            except Exception as error:
                errors.append(error)

        thread = threading.Thread(target=bound)
        thread.start()
        thread.join()
        if errors:
            raise errors.pop()
        return results[0], obstacles
