"""The settings under which PyTorch's bits repeat, and what to do where they cannot."""

import functools
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import TracebackType

import torch
import torch.utils.deterministic

from lockstep import _core
from lockstep._errors import wrong_setting


def make_deterministic(device: torch.device) -> None:
    torch.set_num_threads(1)
    torch.backends.cudnn.benchmark = False
    if not torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(True)
    elif torch.is_deterministic_algorithms_warn_only_enabled() and _core.world.rank == 0:
        _core.log("with warn_only=True, the bits may differ once PyTorch warns of an operation")
    # It only helps code that reads memory before writing it, and costs a GPU 11 to 18% of a step.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    if device.type == "cuda":
        torch.cuda.set_device(device)


def platform_of(device: torch.device) -> dict[str, str]:
    """What decides PyTorch's bits, besides the job."""
    platform = {"version of PyTorch": str(torch.__version__), "device": "the CPU"}
    if device.type == "cuda":
        return platform | {"device": torch.cuda.get_device_name(device)}
    return platform | {"instruction set": torch.backends.cpu.get_cpu_capability()}


def _advice_on(error: BaseException) -> str | None:
    found = re.match(r"(.*) does not have a deterministic implementation", str(error))
    if not isinstance(error, RuntimeError) or not found:
        return None
    if "adaptive" in found[1]:
        cure = "Pool with a fixed size, as AvgPool2d does, or with x.mean((2, 3))"
    elif "nll_loss2d" in found[1]:
        cure = "Flatten it: cross_entropy(logits.movedim(1, -1).flatten(0, -2), labels.flatten())"
    else:
        cure = "Put another operation in its place"
    return (
        f"PyTorch has no deterministic kernel for {found[1]}, so the bits would not repeat. "
        f"{cure}. To go on without that promise, call torch.use_deterministic_algorithms(True, "
        "warn_only=True) first."
    )


@contextmanager
def explaining_kernels() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if advice := _advice_on(error):
            raise wrong_setting(advice) from error
        raise


@functools.cache
def explain_kernels_at_exit() -> None:
    """For the forward pass of a user's own loop, whose exception passes no code of Lockstep's."""
    earlier = sys.excepthook

    def show(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if advice := _advice_on(error):
            error.add_note(f"lockstep: {advice}")
        earlier(kind, error, trace)

    sys.excepthook = show


def begin_shard(device: torch.device) -> None:
    """A CUDA graph may now overwrite what it gave for the shard before."""
    if device.type == "cuda":
        torch.compiler.cudagraph_mark_step_begin()
