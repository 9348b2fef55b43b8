"""Passes tensors between PyTorch and Lockstep. It is imported only once PyTorch is needed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import dlpack

from lockstep import _core
from lockstep._core import Tensor, Type
from lockstep._errors import wrong_argument, wrong_setting
from lockstep._tensors import from_dlpack, tensor

_DLPACK_CPU = 1
SHARED_TYPES = {
    torch.float32: Type.f32,
    torch.float64: Type.f64,
    torch.float16: Type.f16,
    torch.bfloat16: Type.bf16,
    torch.int32: Type.i32,
    torch.int64: Type.i64,
    torch.uint8: Type.u8,
}
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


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


def is_on_host(values: torch.Tensor) -> bool:
    """Whether reading it waits for no device."""
    return values.device.type == "cpu"


def is_aligned(values: torch.Tensor) -> bool:
    """from_pretrained maps a file, in which a tensor may start at any byte."""
    return values.data_ptr() % values.element_size() == 0


def check_dense(module: torch.nn.Module) -> None:
    for name, values in (*module.named_parameters(), *module.named_buffers()):
        if torch.nn.parameter.is_lazy(values) or values.layout != torch.strided:
            raise wrong_argument(
                f'"{name}" must be a dense tensor with its shape. '
                "Call a lazy module once before it is trained."
            )


def as_bytes(values: torch.Tensor) -> torch.Tensor:
    return values.detach().contiguous().reshape(-1).view(torch.uint8)


def as_real(values: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(values) if values.is_complex() else values


def checksum(values: torch.Tensor) -> torch.Tensor:
    """The sum of its elements' bits, which takes no copy."""
    real = as_real(values.detach())
    bits = real.view(_BITS[real.element_size()])
    return bits.sum(dtype=bits.dtype)


def digest(values: torch.Tensor) -> int:
    return _core.digest_of_bytes(as_bytes(as_real(values)).cpu().numpy())


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    if targets:
        with torch.no_grad():
            torch._foreach_copy_(targets, sources)


def _in_shared_type(values: torch.Tensor) -> torch.Tensor:
    plain = as_real(values)
    if plain.dtype in SHARED_TYPES:
        return plain
    return plain.view(torch.uint8) if plain.element_size() == 1 else as_bytes(plain)


def share(values: torch.Tensor) -> Tensor:
    """The same memory if it is contiguous, and else a copy. What is not aligned may only be copied,
    sent and saved."""
    plain = _in_shared_type(values.detach().resolve_conj().contiguous())
    if is_aligned(plain):
        return from_dlpack(plain)
    return _core.retyped(from_dlpack(as_bytes(plain)), plain.shape, SHARED_TYPES[plain.dtype])


def _stream() -> int:
    return 0 if _core.dlpack_device()[0] == _DLPACK_CPU else torch.cuda.current_stream().cuda_stream


def lend(tensors: Sequence[Tensor]) -> None:
    """PyTorch may now read and write them. On a GPU its stream waits for them, not the host."""
    _core.lend(tensors, _stream())


def take_back(tensors: Sequence[Tensor]) -> None:
    """What Lockstep does with them from now on follows what PyTorch has begun."""
    _core.take_back(tensors, _stream())


def view(lent: Tensor) -> torch.Tensor:
    return dlpack.from_dlpack(lent.__dlpack__(stream=-1))


def view_like(original: torch.Tensor, lent: Tensor) -> torch.Tensor:
    """Undoes `share`, for any tensor like the one that it gave."""
    values = view(lent)
    return torch.view_as_complex(values) if original.is_complex() else values.view(original.dtype)


def encode_tensor(values: torch.Tensor, copies: bool) -> dict[str, object]:
    """PyTorch changes its tensors behind the scheduler's back, so only a copy lasts."""
    dense = values.detach().to_dense().resolve_conj().contiguous()
    is_part = dense.nbytes != dense.untyped_storage().nbytes()  # Another may overlap it.
    can_share = not copies and not is_part and dense.device == env_device()
    return {
        "value": share(dense) if can_share else tensor(_in_shared_type(dense)),
        "dtype": str(values.dtype).removeprefix("torch."),
        "shape": list(values.shape),
        "on_host": values.device.type == "cpu",
    }


def decode_tensor(state: dict[str, Any]) -> torch.Tensor:
    dtype = getattr(torch, state["dtype"], None)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"this PyTorch has no type {state['dtype']!r}")
    values = torch.empty(state["shape"], dtype=dtype)
    saved = torch.from_numpy(state["value"].numpy())
    if state["value"].dtype == Type.u8:
        as_bytes(values).copy_(saved.reshape(-1))
    else:
        as_real(values).copy_(saved)
    return values if state["on_host"] else values.to(env_device())
