"""A model that is wrapped or compiled has other names for the same tensors."""

from collections.abc import Callable, Collection
from itertools import takewhile

import torch

# torch.compile's, DataParallel's and checkpoint_wrapper's.
_WRAPPERS = {"_orig_mod", "module", "_checkpoint_wrapped_module"}

Rename = Callable[[str], str]


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    parallel = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)
    while isinstance(module, parallel) or "_orig_mod" in module._modules:
        module = next(module.children())
    return module


def _without_wrappers(name: str) -> list[str]:
    return [word for word in name.split(".") if word and word not in _WRAPPERS]


def plain_name(name: str) -> str:
    return ".".join(_without_wrappers(name))


def _key_for(names: Collection[str], drops_prefix: bool) -> Rename:
    """The prefix that all names share is that of a wrapper of the user's own."""
    paths = [_without_wrappers(name)[:-1] for name in names] if drops_prefix else []
    shared = takewhile(lambda words: len(set(words)) == 1, zip(*paths, strict=False))
    prefix = [words[0] for words in shared]

    def key(name: str) -> str:
        words = _without_wrappers(name)
        return ".".join(words[len(prefix) :] if words[: len(prefix)] == prefix else ["", *words])

    return key


def names_in(module: torch.nn.Module) -> list[str]:
    everything = *module.named_modules(), *module.named_parameters(), *module.named_buffers()
    return [name for name, _ in everything]


def renaming(saved: Collection[str], own: Collection[str], targets: Collection[str]) -> Rename:
    """Finds a saved name among the targets, given the names of all saved tensors and own ones."""
    for drops_prefix in (False, True):
        theirs, ours = _key_for(saved, drops_prefix), _key_for(own, drops_prefix)
        if set(map(ours, own)) == set(map(theirs, saved)):
            break
    else:
        theirs = ours = _key_for((), False)  # So that the error names a real difference.
    by_key = {ours(name): name for name in targets}
    unchanged = set(targets) if set(saved) == set(own) else set()
    return lambda name: name if name in unchanged else by_key.get(theirs(name), name)
