"""A module's parameters and buffers, in memory that PyTorch and Lockstep share."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lockstep import _core
from lockstep._errors import wrong_argument
from lockstep.torch._exchange import as_bytes, share


def _check_like(name: str, now: torch.Tensor | None, before: torch.Tensor) -> None:
    if now is None or (now.shape, now.dtype) != (before.shape, before.dtype):
        found = "None" if now is None else f"{now.dtype} {list(now.shape)}"
        raise wrong_argument(
            f'"{name}" was {before.dtype} {list(before.shape)}, but has become {found}. '
            "Parameters and buffers must keep their shape and type."
        )


class ModuleMemory:
    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self.parameters: dict[str, torch.nn.Parameter] = dict(module.named_parameters())
        self.buffers: dict[str, torch.Tensor] = dict(module.named_buffers())
        everything = self.parameters | self.buffers
        for name, values in everything.items():
            if torch.nn.parameter.is_lazy(values) or values.layout != torch.strided:
                raise wrong_argument(
                    f'"{name}" must be a dense tensor with its shape. '
                    "Call a lazy module once before it is trained."
                )
        storages = Counter(each.untyped_storage().data_ptr() for each in everything.values())
        for name, values in everything.items():
            if not values.is_contiguous() and storages[values.untyped_storage().data_ptr()] > 1:
                raise wrong_argument(
                    f'"{name}" shares its memory with another tensor, in another layout. '
                    "Register one parameter, and take the view in forward."
                )
            values.data = values.data.contiguous()
        self._homes = {name: values.data for name, values in everything.items()}
        self.shared = {name: share(home) for name, home in self._homes.items()}

        # Where each buffer is registered. One tensor may be in several modules.
        names = {id(values): name for name, values in self.buffers.items()}
        self._slots: list[tuple[dict[str, Any], str, str]] = [
            (part._buffers, key, names[id(values)])
            for part in module.modules()
            for key, values in part._buffers.items()
            if values is not None
        ]
        self.transient = sorted(self.buffers.keys() - module.state_dict().keys())

    def version(self) -> int:
        """It rises with most changes in place."""
        return sum(each._version for each in (*self.parameters.values(), *self.buffers.values()))

    def fingerprints(self, with_values: bool) -> dict[str, tuple[int, ...]]:
        """Of the parameters. Only their values show a change that has gone through `data`."""
        return {
            name: (each._version, each.data_ptr(), int(as_bytes(each).sum()) if with_values else 0)
            for name, each in self.parameters.items()
        }

    def check_nothing_is_new(self) -> None:
        known = {id(each) for each in self.parameters.values()}
        slots = {(id(buffers), key) for buffers, key, _ in self._slots}
        for path, part in self._module.named_modules():
            new = [
                k
                for k, each in part._parameters.items()
                if each is not None and id(each) not in known
            ]
            new += [
                key
                for key, each in part._buffers.items()
                if each is not None
                and key not in part._non_persistent_buffers_set
                and (id(part._buffers), key) not in slots
            ]
            if new:
                name = f"{path}.{new[0]}".lstrip(".")
                raise wrong_argument(
                    f'"{name}" has been added or replaced since the '
                    "trainer was made, so it would be neither trained nor saved"
                )

    def claim(self) -> None:
        """Waits until PyTorch may write them all, and tells Lockstep that they have changed."""
        for shared in self.shared.values():
            _core.wait_for_all_uses(shared)

    def settle(self) -> None:
        """Brings back whatever an assignment has moved to other memory."""
        now = self.parameters | self._registered()
        for name, home in self._homes.items():
            if now[name] is None or now[name].data_ptr() != home.data_ptr():
                _check_like(name, now[name], home)
                _core.wait_for_all_uses(self.shared[name])
                home.copy_(now[name].detach())
                (self.parameters | self.buffers)[name].data = home
        self._register(self.buffers)

    @contextmanager
    def buffers_replaced(
        self, by: dict[str, torch.Tensor] | None = None
    ) -> Iterator[dict[str, torch.Tensor]]:
        """The module works on copies, or on `by`. Afterwards the dict has what it has left."""
        outer = self._registered()
        own = {name: values.clone() for name, values in outer.items()} if by is None else by
        self._register(own)
        try:
            yield own
            own.update(self._registered())
        finally:
            self._register(outer)

    def keep_buffers(self, of_shard_zero: dict[str, torch.Tensor] | None) -> None:
        """All ranks call this together. Rank 0 has that shard."""
        if not self.buffers:
            return
        for name, values in (of_shard_zero or {}).items():
            _check_like(name, values, self._homes[name])
        packed = torch.cat([as_bytes((of_shard_zero or self.buffers)[n]) for n in self.buffers])
        if _core.world.size > 1:
            shared = share(packed)
            _core.world.broadcast(shared)
            shared.wait()
        pieces = packed.split([self._homes[name].nbytes for name in self.buffers])
        for name, piece in zip(self.buffers, pieces, strict=True):
            _core.wait_for_all_uses(self.shared[name])
            as_bytes(self._homes[name]).copy_(piece)

    def _registered(self) -> dict[str, torch.Tensor]:
        return {name: buffers[key] for buffers, key, name in self._slots}

    def _register(self, values: dict[str, torch.Tensor]) -> None:
        for buffers, key, name in self._slots:
            buffers[key] = values[name]
