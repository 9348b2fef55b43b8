"""Seeds the global generators of `random`, NumPy and PyTorch from Lockstep's streams."""

import operator
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from lockstep import _core
from lockstep._core import RandomStream
from lockstep._errors import wrong_setting
from lockstep._life_cycle import pass_on_seed


def seed_libraries(seed: int) -> None:
    random.seed(seed)
    # `random` has the same generator, and would give the same words for [low, high].
    np.random.seed([seed & 0xFFFFFFFF, seed >> 32, 1])
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)  # torch.manual_seed takes far longer.
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed(seed)


def reseed(stream: RandomStream) -> None:
    """Also for Lockstep's `uniform` and `normal`. Call it within `generators_preserved`."""
    seed_libraries(_core.seed_from(stream))
    _core.draw_on(stream)


def stream_for(purpose: str, index: int = 0) -> RandomStream:
    return RandomStream(_core.env.seed, purpose, index)


@contextmanager
def generators_preserved() -> Iterator[None]:
    """So that what the program draws afterwards does not depend on the shards that it has had."""
    torch = sys.modules.get("torch")
    cuda = torch.cuda if torch and torch.cuda.is_initialized() else None
    of_python, of_numpy = random.getstate(), np.random.get_state()
    of_torch, of_cuda = (each.get_rng_state() if each else None for each in (torch, cuda))
    of_lockstep = _core.draw_on(None)
    try:
        yield
    finally:
        _core.draw_on(of_lockstep)
        random.setstate(of_python)
        np.random.set_state(of_numpy)
        for each, state in ((torch, of_torch), (cuda, of_cuda)):
            if each:
                each.set_rng_state(state)


def seed_everything(seed: int | None = None, per_rank: bool = True) -> int:
    """Seeds Lockstep, `random`, NumPy and, if it is imported, PyTorch. Returns the job's seed.

    All ranks call it together. With no seed it takes the setting, or else rank 0 draws one. With
    `per_rank`, each rank then draws values of its own. PyTorch is also set to one thread.
    """
    if seed is not None and not 0 <= (seed := operator.index(seed)) < 2**64:
        raise wrong_setting(f"the seed is {seed}, but must be from 0 to 2**64 - 1")
    seed = _core.reseed(seed, bool(per_rank))
    pass_on_seed(seed)
    own = _core.seed_from(stream_for("libraries", _core.world.rank if per_rank else 0))
    seed_libraries(own)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(own)  # Also for the devices that it has not opened yet.
        torch.set_num_threads(1)  # Else even initial weights could depend on the number of ranks.
    return seed
