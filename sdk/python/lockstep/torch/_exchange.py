"""Passes tensors between PyTorch and Lockstep."""

from typing import Any

import numpy as np
import torch
from torch.utils import dlpack

from lockstep import _core
from lockstep._batches import is_array, map_leaves
from lockstep._core import Tensor
from lockstep._errors import wrong_setting
from lockstep._tensors import from_dlpack, tensor

_DLPACK_CPU = 1
_SHARED_TYPES = (
    *(torch.float32, torch.float64, torch.float16, torch.bfloat16),
    *(torch.int32, torch.int64, torch.uint8),
)


def env_device() -> torch.device:
    """The Env's device, as PyTorch names it."""
    try:
        kind, number = _core.dlpack_device()
    except BufferError as error:
        raise wrong_setting(f"PyTorch cannot run on this backend: {error}") from None
    if kind == _DLPACK_CPU:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise wrong_setting(f"the backend is {_core.env.backend}, but this PyTorch sees no GPU")
    return torch.device("cuda", number)  # That is also its name for HIP.


def as_bytes(values: torch.Tensor) -> torch.Tensor:
    return values.detach().contiguous().reshape(-1).view(torch.uint8)


def _in_shared_type(values: torch.Tensor) -> torch.Tensor:
    plain = torch.view_as_real(values) if values.is_complex() else values
    if plain.dtype in _SHARED_TYPES:
        return plain
    return plain.view(torch.uint8) if plain.element_size() == 1 else as_bytes(plain)


def share(values: torch.Tensor) -> Tensor:
    """The same memory if it is contiguous, and else a copy."""
    return from_dlpack(_in_shared_type(values.detach().resolve_conj().contiguous()))


def view_like(original: torch.Tensor, shared: Tensor) -> torch.Tensor:
    """Undoes `share`, for any tensor like the one that it gave."""
    values = dlpack.from_dlpack(shared)
    return torch.view_as_complex(values) if original.is_complex() else values.view(original.dtype)


def on_device(batch: Any, device: torch.device) -> Any:
    def convert(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return dlpack.from_dlpack(leaf)
        if isinstance(leaf, np.ndarray):
            return torch.tensor(leaf, device=device) if is_array(leaf) else leaf
        return leaf.to(device) if callable(getattr(leaf, "to", None)) else leaf

    return map_leaves(batch, convert)


def encode_tensor(values: torch.Tensor) -> dict[str, object]:
    """A copy, since PyTorch changes its tensors behind the scheduler's back."""
    return {
        "value": tensor(_in_shared_type(values.detach().to_dense().resolve_conj().contiguous())),
        "dtype": str(values.dtype).removeprefix("torch."),
        "shape": list(values.shape),
        "on_host": values.device.type == "cpu",
    }


def decode_tensor(state: dict[str, Any]) -> torch.Tensor:
    dtype = getattr(torch, state["dtype"], None)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"this PyTorch has no type {state['dtype']!r}")
    values = torch.empty(state["shape"], dtype=dtype)
    _in_shared_type(values).copy_(torch.tensor(state["value"].numpy()))
    return values if state["on_host"] else values.to(env_device())
