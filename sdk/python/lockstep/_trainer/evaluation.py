"""Measures a model on a dataset, or gathers its predictions."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from lockstep import _core
from lockstep._batches import inputs_and_targets
from lockstep._core import Evaluation, Mode, Type
from lockstep._data import Feed
from lockstep._errors import wrong_argument
from lockstep._models import Driver, Outputs, SteppingDriver, outputs_of
from lockstep._seeding import generators_preserved
from lockstep._states import decode, encode
from lockstep._tensors import as_numpy
from lockstep._trainer.dispatch import driver_of, reader_of


class Metric(ABC):
    """It keeps nothing itself. Each shard has a tally, and those are merged in their order."""

    @abstractmethod
    def reset(self) -> Any:
        """The tally of no samples."""

    @abstractmethod
    def update(self, tally: Any, batch: Any, outputs: Outputs) -> Any:
        """The tally with this batch in it."""

    @abstractmethod
    def merge(self, tally: Any, later: Any) -> Any:
        """The tally of both."""

    @abstractmethod
    def compute(self, tally: Any) -> Mapping[str, float]:
        """The results, by name."""


class _Accuracy(Metric):
    """Where the targets are labels, and the predictions are labels or a score for each."""

    def reset(self) -> list[int]:
        return [0, 0]

    def update(self, tally: list[int], batch: Any, outputs: Outputs) -> list[int]:
        targets = inputs_and_targets(batch)[1]
        if not hasattr(targets, "shape") or not hasattr(outputs.predictions, "shape"):
            return tally
        wanted, given = as_numpy(targets), as_numpy(outputs.predictions)
        if wanted.ndim == 1 and given.ndim == 2 and given.shape[1] > 1 and given.dtype.kind == "f":
            given = given.argmax(1)
        if given.shape != wanted.shape or {given.dtype.kind, wanted.dtype.kind} - set("iu"):
            return tally
        counts = wanted != -100  # PyTorch's default ignore_index.
        return self.merge(tally, [int((given == wanted)[counts].sum()), int(counts.sum())])

    def merge(self, tally: list[int], later: list[int]) -> list[int]:
        return [tally[0] + later[0], tally[1] + later[1]]

    def compute(self, tally: list[int]) -> dict[str, float]:
        return {"accuracy": tally[0] / tally[1]} if tally[1] else {}


class _Tallying:
    """C++ calls these."""

    def __init__(self, metric: Metric, driver: Driver) -> None:
        self._metric = metric
        self._driver = driver
        self._path = f"the tally of {type(metric).__qualname__}"

    def reset(self) -> object:
        return encode(self._metric.reset(), self._path)

    def update(self, tally: object, batch: Any, outputs: Any) -> object:
        later = self._metric.update(decode(tally), self._driver.deliver(batch), outputs_of(outputs))
        return encode(later, self._path)

    def merge(self, tally: object, later: object) -> object:
        return encode(self._metric.merge(decode(tally), decode(later)), self._path)

    def compute(self, tally: object) -> dict[str, float]:
        results = self._metric.compute(decode(tally))
        return {str(name): float(value) for name, value in results.items()}


@dataclass(frozen=True)
class Evaluator:
    """What to measure. With a name, each metric is called NAME/METRIC.

    There is always "loss" and, with no `metrics`, "accuracy" where the model predicts labels.
    """

    data: Any
    _: KW_ONLY
    name: str = ""
    mode: Literal["validate", "test", "predict"] = "validate"
    metrics: Sequence[Metric] = ()


class Measuring:
    """An evaluator as C++ has it, with all that this borrows."""

    def __init__(self, given: Any, driver: Driver, saves: bool = False) -> None:
        evaluator = given if isinstance(given, Evaluator) else Evaluator(given)
        if evaluator.mode not in ("validate", "test", "predict"):
            raise wrong_argument(f"the mode is {evaluator.mode!r}, not validate, test or predict")
        metrics = list(evaluator.metrics)
        if not metrics and isinstance(driver, SteppingDriver):
            metrics = [_Accuracy()]
        self.feed = Feed(reader_of(evaluator.data, driver), saves)
        self._metrics = [_Tallying(metric, driver) for metric in metrics]
        self.native = _core.NativeEvaluator(
            self.feed.native, evaluator.name, Mode[evaluator.mode], self._metrics
        )


def evaluate(
    model: Any, data: Any, *, shards: int = 4, precision: Type = Type.f32, match_names: bool = True
) -> Evaluation:
    """`data` is an `Evaluator`, a loader or a dataset. All ranks call this together, and all
    get rank 0's parameters."""
    driver = driver_of(model, match_names)
    measuring = Measuring(data, driver)
    driver.take_rank_zeros_parameters()
    try:
        with generators_preserved():
            return _core.evaluate(driver.native, measuring.native, shards, precision)
    finally:
        measuring.feed.reader.close()
