"""Finds weights that are not finite, and the first loss that was not, with no wait in a step."""

from collections.abc import Mapping

import torch

from lockstep._torch_tensors import as_real

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_SHARD_BITS = 24
_NEVER = 2**63 - 1


class LossHistory:
    def __init__(self) -> None:
        self._first: torch.Tensor | None = None  # The step, and the shard in the low bits.

    def note(self, step: int, shard: int, loss: torch.Tensor) -> None:
        own = torch.where(loss.isfinite(), _NEVER, step << _SHARD_BITS | shard)
        self._first = own if self._first is None else torch.minimum(self._first, own)

    def first_not_finite(self) -> tuple[int, int] | None:
        first = _NEVER if self._first is None else int(self._first)
        return None if first == _NEVER else divmod(first, 1 << _SHARD_BITS)


def not_finite(parameters: Mapping[str, torch.Tensor]) -> dict[str, bool]:
    """For each that is not: whether it has a NaN, or else only infinities."""
    real = {name: as_real(each.detach()) for name, each in parameters.items()}
    # A sum needs no copy of a tensor, and an infinity or a NaN anywhere reaches it.
    sums = {name: each.sum() for name, each in real.items() if each.dtype in _FLOATS}
    return {
        name: bool(real[name].isnan().any())
        for name, total in sums.items()
        if not total.isfinite() and not real[name].isfinite().all()
    }
