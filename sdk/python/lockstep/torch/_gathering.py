"""Joins what each shard has given, in the order of the shards."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from lockstep import _core
from lockstep._batches import like
from lockstep._errors import wrong_argument
from lockstep._states import decode, encode


def from_all_ranks(value: Any) -> list[Any]:
    """Each rank's, without gradients. It waits for them."""
    return [decode(each) for each in _core.gather(encode(value, "what is gathered"))]


def _concatenated(items: Sequence[Any]) -> Any:
    first = items[0]
    if isinstance(first, Mapping):
        return {key: _concatenated([item[key] for item in items]) for key in first}
    if isinstance(first, tuple):
        return like(first, [_concatenated(field) for field in zip(*items, strict=True)])
    if isinstance(first, list):
        return [entry for item in items for entry in item]
    if not isinstance(first, torch.Tensor):
        return list(items)
    if len(shapes := {item.shape[1:] for item in items}) > 1:
        raise wrong_argument(
            f"gather: the shards' rows differ in shape: {', '.join(str(list(s)) for s in shapes)}. "
            "Pad them alike, or give each shard's as a list."
        )
    return torch.cat([torch.atleast_1d(item) for item in items])


def gather_in_order(
    places: Sequence[Any], given: Iterable[Any], generation: int
) -> tuple[list[Any], Any]:
    """`places` sort the items of all ranks, which have made them in that generation. An item whose
    place is None is left out. Returns all places too."""
    if generation != _core.generation():
        raise _core.Error("gather: the job's ranks have changed since the loop, and items are lost")
    if isinstance(given, torch.Tensor) or len(items := list(given)) != len(places):
        raise wrong_argument(
            f"gather takes a list with one item for each of the {len(places)} shards that the "
            "loop has given on this rank"
        )
    everyone = from_all_ranks(
        [pair for pair in zip(places, items, strict=True) if pair[0] is not None]
    )
    pairs = sorted((pair for theirs in everyone for pair in theirs), key=lambda pair: pair[0])
    return [place for place, _ in pairs], _concatenated([item for _, item in pairs])
