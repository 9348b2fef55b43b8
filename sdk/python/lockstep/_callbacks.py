"""How a program takes part in training. docs/callbacks.md has the order of the events."""

import difflib
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from lockstep import _core
from lockstep._batches import required_arguments
from lockstep._errors import wrong_argument, wrong_setting
from lockstep._models import Driver, OutputParts, Outputs, Parts, outputs_of
from lockstep._seeding import reseed, stream_for
from lockstep._states import decode, encode

Filter = Callable[[int], bool]

EVENTS = _core.event_names()


def progress_style(name: str) -> _core.ProgressStyle:
    if name not in _core.ProgressStyle.__members__:
        raise wrong_setting(f"progress is {name!r}, not auto, bar, log, json or none")
    return _core.ProgressStyle[name]


class EventSource(Protocol):
    """What the callbacks of this package need of the trainer."""

    _validation: list[Any]

    @property
    def state(self) -> _core.TrainState: ...

    def calls(self, event: str) -> int: ...


def number_of(event: str) -> int:
    if event in EVENTS:
        return EVENTS.index(event)
    nearest = difflib.get_close_matches(event, EVENTS, 1)
    hint = f'Did you mean "{nearest[0]}"?' if nearest else f"There are: {', '.join(EVENTS)}"
    raise wrong_argument(f'there is no event "{event}". {hint}')


def _check_positive(n: int) -> None:
    if n < 1:
        raise wrong_setting(f"a filter's n is {n}, but must be at least 1")


def every(n: int) -> Filter:
    """Calls n, 2n, 3n and so on."""
    _check_positive(n)
    return lambda call: call % n == 0


def once(n: int) -> Filter:
    """Call n alone. Calls count from 1."""
    _check_positive(n)
    return lambda call: call == n


def rate_schedule(
    warmup_steps: int, decay: Callable[[float], float] | None = None
) -> _core.BuiltInCallback:
    """Scales each rate: evenly up to 1, and then by `decay` of the progress from 0 to 1."""
    callback = _core.rate_schedule(warmup_steps, decay)
    vars(callback)["_decay"] = decay  # C++ only borrows it.
    return callback


def linear_decay(last: float = 0) -> Callable[[float], float]:
    """For `rate_schedule`: from 1 to `last`."""
    return lambda progress: 1 + (last - 1) * progress


def cosine_decay(last: float = 0) -> Callable[[float], float]:
    """For `rate_schedule`: from 1 to `last`, along half a cosine."""
    return lambda progress: last + (1 - last) * (1 + math.cos(math.pi * progress)) / 2


class _ByShard(list[Any]):
    """Going to an item reseeds the generators for its shard, wherever that is held."""

    def __init__(self, items: list[Any], shards: list[int], stream: _core.RandomStream) -> None:
        super().__init__(items)
        self._shards = shards
        self._stream = stream
        self._current: int | None = None

    def __getitem__(self, place: Any) -> Any:
        item = super().__getitem__(place)
        if not isinstance(place, slice) and self._shards[place] != self._current:
            self._current = self._shards[place]
            reseed(self._stream.derive("shard", self._shards[place]))
        return item

    def __iter__(self) -> Iterator[Any]:
        yield from (self[place] for place in range(len(self)))
        self._stream, self._current = self._stream.derive("again"), None
        reseed(self._stream)


@dataclass(frozen=True)
class EventInfo:
    """What comes with an event. The rest is empty."""

    event: str
    shards: list[int] = field(default_factory=list)
    """The numbers of the shards that `batches` or `outputs` are of."""
    indices: list[int] = field(default_factory=list)
    """At train_batch_begin: the samples of all ranks."""
    batches: list[Any] = field(default_factory=list)
    """At train_batch_begin: one for each shard on this rank. Each may be replaced."""
    outputs: list[Outputs] = field(default_factory=list)
    """At before_backward: one for each of those."""
    evaluation: _core.Evaluation | None = None
    """At evaluate_end."""
    error: BaseException | None = None
    """At exception."""


class Callback:
    """A callback with state. A method `on_EVENT` takes the trainer and, if it likes, the info."""

    filters: Mapping[str, Filter] = {}
    """By event: which calls to take."""

    @property
    def name(self) -> str:
        """For errors, and as the key of its state in a checkpoint."""
        return str(vars(self).get("name", type(self).__name__))

    @name.setter
    def name(self, name: str) -> None:
        vars(self)["name"] = name

    def save(self) -> Any:
        """A checkpoint holds what rank 0 gives."""
        return None

    def load(self, saved: Any) -> None:
        """Takes back what `save` gave. It is not called if the checkpoint has nothing for it."""


class Hook:
    """One function at one event. C++ calls admits and run."""

    def __init__(
        self,
        trainer: EventSource,
        driver: Driver,
        name: str,
        event: str,
        function: Callable[..., object],
        filter: Filter | None = None,
    ) -> None:
        self.event = number_of(event)
        self.filter = filter
        self._trainer = trainer
        self._driver = driver
        self._name = name
        self._function = function
        self._takes_info = required_arguments(function) > 1 or list(
            inspect.signature(function).parameters
        )[1:2] == ["info"]

    def admits(self, call: int) -> bool:
        return self.filter is None or bool(self.filter(call))

    def run(self, given: dict[str, Any]) -> list[Parts | OutputParts]:
        event = EVENTS[self.event]
        batches = [self._driver.deliver(batch) for batch in given.pop("batches", ())]
        outputs = [outputs_of(each) for each in given.pop("outputs", ())]
        stream = stream_for(event, self._trainer.calls(event)).derive(self._name)
        shards = given.pop("shards", [])
        given |= {
            "batches": _ByShard(batches, shards, stream),
            "outputs": _ByShard(outputs, shards, stream),
        }
        info = EventInfo(event, shards, **given)
        reseed(stream)
        if event not in ("exception", "train_end") or self._trainer.state.outcome != "failed":
            self._driver.hand_over()
        try:
            self._function(self._trainer, *([info] if self._takes_info else []))
        finally:
            self._driver.take_back()
        if len(info.batches) != len(batches):
            raise wrong_argument("a callback may replace a shard's batch, but not add or drop one")
        changed = [self._driver.parts_of_outputs(each) for each in outputs]
        return [*map(self._driver.parts_of_batch, info.batches[:]), *filter(None, changed)]


class Listening:
    """A Callback as C++ has it, which calls save and load."""

    def __init__(self, callback: Callback, trainer: EventSource, driver: Driver) -> None:
        self._callback = callback
        for event in callback.filters:
            number_of(event)
        methods = {n[3:]: getattr(callback, n) for n in dir(callback) if n.startswith("on_")}
        self.hooks = [
            Hook(trainer, driver, callback.name, event, method, callback.filters.get(event))
            for event, method in methods.items()
            if callable(method)
        ]
        # The first event comes before the Python trainer is whole, so that fires it itself.
        self.first_hooks = [hook for hook in self.hooks if hook.event == 0]
        later = [hook for hook in self.hooks if hook.event != 0]
        self.native = _core.CallbackBridge(self, callback.name, later)

    def save(self) -> object:
        return [encode(self._callback.save(), f"the state of {self._callback.name}")]

    def load(self, saved: list[object] | None) -> None:
        if saved is not None:
            self._callback.load(decode(saved[0]))
