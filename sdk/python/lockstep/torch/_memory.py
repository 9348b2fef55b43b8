"""A module's parameters and buffers, in memory that PyTorch and Lockstep share."""

from collections import Counter

import torch

from lockstep._errors import wrong_argument
from lockstep._torch_tensors import check_dense, checksum, is_aligned, lend, share
from lockstep.torch._buffers import Buffers, check_like


class ModuleMemory:
    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self.parameters: dict[str, torch.nn.Parameter] = dict(module.named_parameters())
        self.buffers = Buffers()
        check_dense(module)
        self.buffers.find({"": module})
        everything = self.parameters | self.buffers.originals
        storages = Counter(each.untyped_storage().data_ptr() for each in everything.values())
        for name, values in everything.items():
            if not values.is_contiguous() and storages[values.untyped_storage().data_ptr()] > 1:
                raise wrong_argument(
                    f'"{name}" shares its memory with another tensor, in another layout. '
                    "Register one parameter, and take the view in forward."
                )
            values.data = values.data.contiguous()
            if values.requires_grad and not is_aligned(values):
                values.data = values.data.clone()
        self._homes = {name: values.data for name, values in everything.items()}
        self.shared = {name: share(home) for name, home in self._homes.items()}
        self.transient = sorted(self.buffers.originals.keys() - module.state_dict().keys())

    def version(self) -> int:
        """It rises with most changes in place."""
        everything = *self.parameters.values(), *self.buffers.originals.values()
        return sum(each._version for each in everything)

    def fingerprints(self, with_values: bool) -> dict[str, tuple[int, ...]]:
        """Only the values, of those that are not frozen, show a change through `data`."""
        return {
            name: (
                each._version,
                each.data_ptr(),
                int(checksum(each)) if with_values and each.requires_grad else 0,
            )
            for name, each in self.parameters.items()
        }

    def check_nothing_is_new(self) -> None:
        known = {id(each) for each in self.parameters.values()}
        slots = {(id(buffers), key) for buffers, key, _ in self.buffers.slots}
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

    def settle(self) -> None:
        """Brings back whatever an assignment has moved to other memory."""
        now = self.parameters | self.buffers.registered()
        for name, home in self._homes.items():
            if now[name] is None or now[name].data_ptr() != home.data_ptr():
                check_like(name, now[name], home)
                lend([self.shared[name]])
                home.copy_(now[name].detach())
                self.parameters.get(name, self.buffers.originals.get(name, home)).data = home
        self.buffers.register(self.buffers.originals)
