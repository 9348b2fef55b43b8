"""Loaders, and the datasets and samplers that are written in Python."""

import operator
import sys
from collections.abc import Callable, Generator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from lockstep import _batches, _core
from lockstep._agreement import check_same_on_all_ranks, digest_of, digest_of_dataset
from lockstep._core import RandomStream, Sampling
from lockstep._errors import one_of, wrong_argument, wrong_setting
from lockstep._healing import transaction
from lockstep._models import Driver, Parts
from lockstep._seeding import reseed, stream_for
from lockstep._states import decode, encode

Collate = Callable[[Sequence[Any]], Any]


@dataclass(frozen=True, init=False)
class DataLoader:
    """Cuts a dataset into batches of `batch_size` samples over all ranks, by default 128.

    The dataset is a `TensorDataset`, or has `__len__` and `__getitem__`. The order is by default
    random in training, and else sequential. `batch` and `collate` are other names.
    """

    dataset: Any
    batch: int = 128
    _: KW_ONLY
    drop_last: bool = False
    sampler: Any = None
    batch_sampler: Any = None
    collate: Collate | None = None

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = None,
        *,
        drop_last: bool = False,
        sampler: Any = None,
        batch_sampler: Any = None,
        collate_fn: Collate | None = None,
        batch: int | None = None,
        collate: Collate | None = None,
    ) -> None:
        size = one_of(batch_size=batch_size, batch=batch)
        vars(self).update(
            dataset=dataset,
            batch=128 if size is None else size,
            drop_last=drop_last,
            sampler=sampler,
            batch_sampler=batch_sampler,
            collate=one_of(collate_fn=collate_fn, collate=collate),
        )

    @property
    def batch_size(self) -> int:
        return self.batch

    @property
    def collate_fn(self) -> Collate | None:
        return self.collate


def _with_epochs(dataset: Any) -> list[Any]:
    """The datasets with a set_epoch: this one, or those in a Subset or a ConcatDataset."""
    if hasattr(type(dataset), "set_epoch"):
        return [dataset]
    if not type(dataset).__module__.startswith("torch.utils.data"):
        return []
    parts = [dataset.dataset] if hasattr(dataset, "dataset") else getattr(dataset, "datasets", [])
    return [found for part in parts for found in _with_epochs(part)]


def digest_of_sample(dataset: Any, index: int) -> int | None:
    reseed(RandomStream(0, "comparison", index))
    try:
        return digest_of(dataset[index])
    except Exception:  # The sampler may never ask for it. If it does, that raises this again.
        return None


class Reader:
    """Reads one shard's samples at a time. C++ calls expect, fetch, set_epoch, save and load."""

    def __init__(self, loader: DataLoader, driver: Driver) -> None:
        self.loader = loader
        self.with_epochs = _with_epochs(loader.dataset)
        self.driver = driver

    def set_epoch(self, number: int) -> None:
        self.load([number] * len(self.with_epochs))

    def save(self) -> list[int | None]:
        """The epoch that each has now, where it shows that. A callback may have set another."""
        shown = [getattr(x, "epoch", getattr(x, "_epoch", None)) for x in self.with_epochs]
        return [epoch if type(epoch) is int else None for epoch in shown]

    def load(self, epochs: list[int | None] | None) -> None:
        for dataset, epoch in zip(self.with_epochs, epochs or (), strict=False):
            if epoch is not None:
                reseed(stream_for("set_epoch", epoch % 2**64))
                dataset.set_epoch(epoch)

    def digests(self, indices: list[int]) -> Generator[int | None, None, None]:
        return (digest_of_sample(self.loader.dataset, index) for index in indices)

    def expect(self, shards: list[list[int]], epoch: RandomStream) -> None:
        """These will be fetched, in this order."""

    def fetch(self, indices: list[int], epoch: RandomStream) -> Parts:
        return self.driver.parts_of_batch(self.read(indices, epoch))

    def read(self, indices: list[int], epoch: RandomStream) -> Any:
        samples = []
        for index in indices:
            reseed(epoch.derive("sample", index))
            samples.append(self.loader.dataset[index])
        return (self.loader.collate or _batches.collate)(samples)

    def close(self) -> None:
        """No fetch comes for a while."""


class _Order:
    """For any iterable of indices, or of lists of them. C++ calls batches, save and load."""

    def __init__(self, loader: DataLoader, sampler: Any) -> None:
        self._loader = loader
        self._sampler = sampler

    def batches(self, epoch: int, stream: RandomStream, is_training: bool) -> list[list[int]]:
        reseed(stream)
        if hasattr(self._sampler, "set_epoch"):
            self._sampler.set_epoch(epoch)
        if self._loader.batch_sampler is not None:
            return [[operator.index(index) for index in batch] for batch in self._sampler]
        order, size = [operator.index(index) for index in self._sampler], self._loader.batch
        end = len(order) - (len(order) % size if self._loader.drop_last and is_training else 0)
        return [order[first : first + size] for first in range(0, end, size)]

    def save(self) -> object:
        keeps_state = hasattr(self._sampler, "state_dict")
        return encode(self._sampler.state_dict(), "the sampler's state") if keeps_state else None

    def load(self, saved: object) -> None:
        if saved is not None:
            self._sampler.load_state_dict(decode(saved))


def _sampling_of(sampler: Any, saves: bool) -> Sampling:
    declared = getattr(sampler, "sampling", None)
    if declared in ("repeatable", "per_rank"):
        return Sampling[declared]
    name = type(sampler).__qualname__
    if declared is not None:
        raise wrong_setting(f'{name}.sampling is {declared!r}, not "repeatable" or "per_rank"')
    if _core.world.size == 1 and not saves:
        return Sampling.undeclared
    raise wrong_setting(
        f"a job {'with checkpoints' if saves else 'of several ranks'} cannot use the custom "
        f"sampler {name}, which may not repeat its order. Leave it out: Lockstep shuffles and "
        "shards by itself. Or make its order follow from set_epoch, state_dict and the global "
        'generators, and set its attribute `sampling` to "repeatable". If it handles ranks and '
        'resuming itself, set that to "per_rank".'
    )


def is_loader(data: Any) -> bool:
    torch = sys.modules.get("torch")
    return isinstance(data, (DataLoader, torch.utils.data.DataLoader) if torch else DataLoader)


class Feed:
    """A loader as C++ has it, with all that this borrows."""

    def __init__(self, reader: Reader, saves: bool = False) -> None:
        self.reader, loader = reader, reader.loader
        dataset = loader.dataset
        if not isinstance(dataset, _core.NativeDataset):
            if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__"):
                raise TypeError(
                    f"a dataset needs __len__ and __getitem__, which {type(dataset).__qualname__} "
                    "lacks: samples are sharded and resumed by their index"
                )
            dataset = _core.DatasetBridge(self.reader, len(dataset))
        elif loader.collate is not None:
            raise wrong_argument(
                "a TensorDataset makes its batches itself, and takes no `collate_fn`"
            )
        elif reader.driver.keeps_integers and isinstance(dataset, _core.TensorDataset):
            dataset = _core.keeping_integers(dataset)

        sampler, batcher = loader.sampler, loader.batch_sampler
        if sampler is not None and batcher is not None:
            raise wrong_argument("give a sampler or a batch sampler, and not both")
        given = batcher if sampler is None else sampler
        self.order = _Order(loader, given)
        if given is not None and not isinstance(given, _core.Sampler | _core.BatchSampler):
            sampler, batcher = None, _core.SamplerBridge(self.order, _sampling_of(given, saves))
        self._dataset = dataset if isinstance(dataset, _core.TensorDataset) else loader.dataset
        if getattr(given, "sampling", None) != "per_rank":
            transaction(lambda: check_same_on_all_ranks(self._dataset, reader.digests))
        self.native = _core.Loader(dataset, loader.batch, loader.drop_last, sampler, batcher)

    def add_to_history(self) -> None:
        """So that a replacement with other data cannot join."""
        if _core.heals():
            _core.add_to_history(str(digest_of_dataset(self._dataset, self.reader.digests)))
