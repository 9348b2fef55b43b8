"""NUMA nodes: which one a device is on, and how a process is started on one."""

import ctypes
import operator
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from lockstep._errors import wrong_argument
from lockstep.multiprocessing._command import accelerators_of, chosen_backend

Result = TypeVar("Result")

_SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237, "riscv64": 237, "ppc64le": 261}
_MPOL_BIND = 2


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


def _processors_by_node() -> dict[int, set[int]]:
    for root in (os.environ.get("LOCKSTEP_HOST_ROOT") or "/", "/"):
        if files := list(Path(root).glob("sys/devices/system/node/node[0-9]*/cpulist")):
            return {int(file.parent.name[4:]): _members(file.read_text()) for file in files}
    return {0: os.sched_getaffinity(0)}  # Linux was built without NUMA.


def _members(ranges: str) -> set[int]:
    """Of a list such as 0-3,8."""
    bounds = (each.split("-") for each in ranges.strip().split(",") if each)
    return {number for each in bounds for number in range(int(each[0]), int(each[-1]) + 1)}


class Binding:
    def __init__(self, node: int) -> None:
        self.node = _number("the NUMA node", node)
        nodes = _processors_by_node()
        if self.node not in nodes:
            known = ", ".join(map(str, sorted(nodes)))
            raise wrong_argument(f"there is no NUMA node {node}. This host has: {known}")
        self._processors = nodes[self.node]

    def call(self, function: Callable[[], Result]) -> tuple[Result, list[str]]:
        """Returns what the function does, and what could not be bound for it.

        Linux binds threads, and a process inherits from the one that starts it. So a child that
        the function starts is bound from its first instruction on, and the caller stays free.
        """
        obstacles: list[str] = []
        results: list[Result] = []
        errors: list[Exception] = []

        def bound() -> None:
            for what, bind in ("processors", self._bind_processors), ("memory", self._bind_memory):
                try:
                    bind()
                except OSError as error:
                    obstacles.append(f"its {what} to NUMA node {self.node}: {error.strerror}")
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

    def _bind_processors(self) -> None:
        allowed = self._processors & os.sched_getaffinity(0)
        if not allowed:
            raise OSError(0, "the node has none that this process may use")
        os.sched_setaffinity(0, allowed)

    def _bind_memory(self) -> None:
        machine = os.uname().machine
        if machine not in _SET_MEMPOLICY:
            raise OSError(0, f"that is not supported on {machine}")
        word, bit = divmod(self.node, 64)
        mask = (ctypes.c_uint64 * (word + 1))()
        mask[word] = 1 << bit
        long = ctypes.c_long
        syscall = ctypes.CDLL(None, use_errno=True).syscall
        if syscall(long(_SET_MEMPOLICY[machine]), long(_MPOL_BIND), mask, long(64 * len(mask) + 1)):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
