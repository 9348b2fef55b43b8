"""Finds ranks whose data differ, as they do if it is drawn after a seed for each rank."""

import sys
import zlib
from typing import Any

import numpy as np

from lockstep import _core
from lockstep._batches import is_array, map_leaves
from lockstep._errors import wrong_setting
from lockstep._tensors import as_numpy


def _witnesses(dataset: Any) -> list[Any]:
    """Only of the kinds that can be looked at without running the user's code."""
    if isinstance(dataset, _core.TensorDataset):
        return [_core.rows_at_ends(dataset)] if len(dataset) else []
    if type(dataset) in (list, tuple, np.ndarray):
        return [dataset[0], dataset[-1]] if len(dataset) else []
    data = sys.modules.get("torch.utils.data")
    if data and isinstance(dataset, data.Subset):
        return [np.asarray(dataset.indices), *_witnesses(dataset.dataset)]
    if data and isinstance(dataset, data.TensorDataset):
        return [(each[:1], each[-1:]) for each in dataset.tensors]
    return []


def check_same_on_all_ranks(dataset: Any) -> None:
    if _core.world.size == 1:
        return
    sums = []

    def note(leaf: Any) -> Any:
        if is_array(leaf) or isinstance(leaf, _core.Tensor | np.number | float):
            sums.append(zlib.crc32(as_numpy(leaf).tobytes()))
        return leaf

    map_leaves(_witnesses(dataset), note)
    everyone = _core.gather(sums)
    for rank, theirs in enumerate(everyone):
        if theirs != everyone[0]:
            raise wrong_setting(
                f"ranks 0 and {rank} have different samples in their {type(dataset).__name__}, but "
                "each needs the whole dataset. If it is drawn or split at random, call "
                "seed_everything(per_rank=False) first."
            )
