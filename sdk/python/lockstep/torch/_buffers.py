"""Every shard starts from the step's buffers, and what shard 0 makes of them is kept."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from lockstep import _core
from lockstep._core import Tensor
from lockstep._errors import wrong_argument
from lockstep._torch_tensors import copy_all, lend, take_back, view

Values = dict[str, torch.Tensor]

_ALIGNMENT = 16  # The size of the widest element.


def check_like(name: str, now: torch.Tensor | None, before: torch.Tensor) -> None:
    if now is None or (now.shape, now.dtype) != (before.shape, before.dtype):
        found = "None" if now is None else f"{now.dtype} {list(now.shape)}"
        raise wrong_argument(
            f'"{name}" was {before.dtype} {list(before.shape)}, but has become {found}. '
            "Parameters and buffers must keep their shape and type."
        )


class Buffers:
    """A shard works on copies. Those are used again, since a CUDA graph keeps their addresses."""

    def __init__(self) -> None:
        self.originals: Values = {}
        # Where each is registered. One tensor may be in several modules.
        self.slots: list[tuple[dict[str, Any], str, str]] = []
        self._spare: Values | None = None
        self._packed: Tensor | None = None  # Carries shard 0's to the other ranks.
        self._pieces: list[torch.Tensor] = []
        self._generation = 0

    def find(self, modules: Mapping[str, torch.nn.Module]) -> None:
        """Looks for the buffers of these modules, whose keys go in front of the names."""
        earlier, names = self.originals, dict[int, str]()
        self.originals, self.slots = {}, []
        for prefix, module in modules.items():
            for path, part in module.named_modules(prefix=prefix):
                for key, values in part._buffers.items():
                    if values is not None:
                        name = names.setdefault(id(values), f"{path}.{key}".lstrip("."))
                        self.originals[name] = values
                        self.slots.append((part._buffers, key, name))
        if _layout_of(earlier) != _layout_of(self.originals):
            self._spare = self._packed = None

    def registered(self) -> Values:
        return {name: buffers[key] for buffers, key, name in self.slots}

    def register(self, values: Values) -> None:
        for buffers, key, name in self.slots:
            buffers[key] = values[name]

    @torch.inference_mode(False)  # An evaluation may make them, and training use them again.
    def copies(self) -> Values:
        now, spare, self._spare = self.registered(), self._spare, None
        if spare is None or _layout_of(spare) != _layout_of(now):
            return {name: values.detach().clone() for name, values in now.items()}
        copy_all(list(spare.values()), list(now.values()))
        return spare

    def recycle(self, copies: Values) -> None:
        self._spare = copies

    @contextmanager
    def replaced_by(self, copies: Values) -> Iterator[Values]:
        """Gives a dict that afterwards has what the modules have left."""
        outer, left = self.registered(), Values()
        self.register(copies)
        try:
            yield left
            left.update(self.registered())
        finally:
            self.register(outer)

    @contextmanager
    def isolated(self, keeps: bool = False) -> Iterator[None]:
        """With `keeps`, what the block makes of them is noted."""
        copies = self.copies()
        with self.replaced_by(copies) as left:
            yield
        if keeps:
            self.note(left)
        self.recycle(copies)

    def note(self, of_shard_zero: Values) -> None:
        for name, values in of_shard_zero.items():
            check_like(name, values, self.originals[name])
        if self.originals:
            self._pack()
            copy_all(self._pieces, list(of_shard_zero.values()))

    def share_noted(self) -> None:
        """All ranks call this together. Rank 0 has noted them, as it has shard 0."""
        if self.originals and _core.world.size > 1:
            packed = [self._pack()]
            take_back(packed)
            _core.world.broadcast(packed[0])
            lend(packed)

    def keep_noted(self) -> None:
        copy_all(list(self.originals.values()), self._pieces)

    @torch.inference_mode(False)
    def _pack(self) -> Tensor:
        if self._packed is None or self._generation != _core.generation():
            self._generation = _core.generation()  # A broadcast that has failed leaves its mark.
            originals = self.originals.values()
            sizes = [-(-each.nbytes // _ALIGNMENT) * _ALIGNMENT for each in originals]
            self._packed = _core.zeros(sum(sizes), dtype=_core.Type.u8)
            lend([self._packed])
            self._pieces = [
                piece[: like.nbytes].view(like.dtype).view(like.shape)
                for piece, like in zip(view(self._packed).split(sizes), originals, strict=True)
            ]
        return self._packed


def _layout_of(buffers: Values) -> list[object]:
    """A buffer that is part of a graph can be no copy's target."""
    return [
        (name, each.shape, each.dtype, each.requires_grad) if each is not None else None
        for name, each in buffers.items()
    ]
