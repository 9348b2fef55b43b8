"""Tensors from the arrays of other libraries."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lockstep import _core
from lockstep._core import Tensor, Type

_core.prepare_numpy()

_DLPACK_VERSION = (1, 1)

# By kind and size: the narrowest type of a tensor that holds every value.
_HELD_AS = {
    "b1": np.uint8,
    "u1": np.uint8,
    "i1": np.int32,
    "i2": np.int32,
    "u2": np.int32,
    "i4": np.int32,
    "u4": np.int64,
    "i8": np.int64,
    "f2": np.float16,
    "f4": np.float32,
    "f8": np.float64,
}


def is_torch_tensor(value: object) -> bool:
    torch = sys.modules.get("torch") if sys.modules else None
    return torch is not None and isinstance(value, torch.Tensor)


def as_numpy(values: Any) -> NDArray[Any]:
    """Of any array, on any device. bf16 becomes float32."""
    if not is_torch_tensor(values):
        return np.asarray(values)
    wide = values.float() if str(values.dtype) == "torch.bfloat16" else values
    return np.asarray(wide.numpy(force=True))


def tensor(values: Any, dtype: Type | None = None) -> Tensor:
    """A copy of an array, a number or nested lists, on the Env's device.

    An array keeps its type, or gets the next wider one. Python's floats become f32, and ints i64.
    """
    if isinstance(values, Tensor):
        return _core.copy(values) if dtype in (None, values.dtype) else _core.cast(values, dtype)
    array = as_numpy(values)
    if dtype is None and str(getattr(values, "dtype", "")) == "torch.bfloat16":
        dtype = Type.bf16
    if dtype is None and array.dtype == np.float64 and not hasattr(values, "dtype"):
        dtype = Type.f32
    held = _HELD_AS.get(array.dtype.str[1:])
    if held is None:
        raise TypeError(f"a tensor cannot hold elements of type {array.dtype}")
    # NumPy can export only what is writable, aligned and in the host's byte order.
    made = _core.upload(np.require(array, held, ["C", "A", "W"]))
    return made if dtype in (None, made.dtype) else _core.cast(made, dtype)


def from_dlpack(array: Any) -> Tensor:
    """A tensor of the array's own memory, which must be on the Env's device.

    Instructions run later, so call `env.wait()` before the array is used again.
    """
    if not hasattr(array, "__dlpack__"):
        raise TypeError(f"a {type(array).__name__} has no __dlpack__. Use lockstep.tensor.")
    theirs = tuple(int(number) for number in array.__dlpack_device__())
    if theirs != _core.dlpack_device():
        raise BufferError(
            f"the array is on DLPack's device {theirs}, but the Env, on {_core.env.backend}, has "
            f"{_core.dlpack_device()}. lockstep.tensor(array) makes a copy."
        )
    stream = _core.compute_stream()
    try:
        capsule = array.__dlpack__(stream=stream, max_version=_DLPACK_VERSION)
    except TypeError:  # A producer from before DLPack 1.0.
        capsule = array.__dlpack__(stream=stream)
    return _core.from_capsule(capsule)
