"""A user's own loop: its place in the data, its checkpoints, and its progress."""

import operator
import os
import signal
import time
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch

from lockstep import _core
from lockstep._agreement import digest_of
from lockstep._callbacks import progress_style
from lockstep._core import Checkpoints, Error, Mode
from lockstep._data import DataLoader, Feed, Reader
from lockstep._errors import wrong_setting
from lockstep._seeding import generators_preserved, reseed, stream_for
from lockstep._states import decode, encode
from lockstep._torch_tensors import digest
from lockstep.torch._determinism import explain_kernels_at_exit, make_deterministic, platform_of
from lockstep.torch._evaluation import EvaluationLoop
from lockstep.torch._finite import not_finite
from lockstep.torch._loader import TorchReader
from lockstep.torch._prepared import Prepared, Tensors
from lockstep.torch._step import Context, Shard, Step


@dataclass
class _Cursor:
    """Counts are of what is finished."""

    epochs: int = 0
    steps: int = 0
    steps_in_epoch: int = 0
    steps_per_epoch: int = 0
    epoch_seconds: list[float] = field(default_factory=list)

    # Of the latest epoch that has begun.
    seconds: float = 0
    totals: Any = None  # Σ weight · loss, and Σ weight.
    digest: int | None = None
    sampler: object = None  # As it was before that was planned.

    @property
    def latest_epoch(self) -> int:
        return self.epochs - (self.steps_in_epoch == 0)

    def is_beyond(self, epochs: int, steps: int) -> bool:
        return self.steps > steps or self.epochs + (self.steps_in_epoch > 0) > epochs


def _count(name: str, value: Any, least: int) -> int:
    if not hasattr(value, "__index__") or not least <= operator.index(value) <= _core.no_limit:
        raise wrong_setting(f"{name} is {value!r}, but must be an int of at least {least}")
    return operator.index(value)


class Run:
    """What `prepare` returns. All ranks make the same calls."""

    start_epoch: int
    """Where a loop over epochs begins: at that of the checkpoint's last step, or else 0."""

    def __init__(
        self, prepared: Prepared, shards: int, saving: Checkpoints | None, progress: str
    ) -> None:
        self._style = progress_style(progress)
        self._periods = _periods_of(saving)
        _core.world.shards_held(shards)
        self._prepared = prepared
        self._context = context = Context(prepared, shards)
        make_deterministic(context.batches.device)
        explain_kernels_at_exit()
        # A kernel that is compiled for any shape, once a second one has come, has other bits. It
        # would then matter which shards a process has had.
        torch._dynamo.config.automatic_dynamic_shapes = False
        prepared.set_up(context.batches.device)
        self._feed = Feed(self._reader_of(prepared.loader), saving is not None)
        self._check_agreement()
        self._evaluated: tuple[Any, Feed] | None = None
        self._cursor = _Cursor()
        self.start_epoch, self._has_skipped = 0, False
        self._loop: Callable[[], Generator[Step, None, None] | None] = lambda: None
        self._store = None
        if saving is not None:
            self._store = _core.CheckpointStore(saving._folder, saving._values["keep_last"], 0)

        self._never_finite: set[str] | None = None

        # The rest of it waits until the program has come as far, in case that does something
        # between two calls of steps().
        self._newest = self._store.load_latest() if self._store else None
        if self._newest is None:
            prepared.take_rank_zeros_tensors()
            return
        with _resuming_from(self._newest[0]):
            saved = self._newest[3]
            if "prepared" not in saved:
                raise wrong_setting("no loop of prepare has saved it. Use another folder.")
            _core.take_over_settings(
                context.control, self._settings(), saved["job"], int(saved["seed"])
            )
            prepared.check_kinds(saved["prepared"])
            _core.compare_platforms(platform_of(context.batches.device), saved.get("platform"))
            prepared.load_modules(saved["prepared"])
            self.start_epoch = _Cursor(**decode(saved["cursor"])).latest_epoch

    def steps(self, epochs: int | None = None, max_steps: int | None = None) -> Iterator[Step]:
        """The steps that are still to do, up to these counts since the very start: by default one
        epoch. It goes on from the newest checkpoint, or from the call before.

        With checkpoints, SIGINT, SIGTERM and SIGUSR1 make it save and raise `Stopped`.
        """
        most = _core.no_limit if max_steps is None else _count("max_steps", max_steps, 0)
        if epochs is None:
            epochs = 1 if max_steps is None else _core.no_limit
        epochs = _count("epochs", epochs, 0)
        self._context.check_outside_shard("run.steps")
        if (earlier := self._loop()) is not None:
            earlier.close()
        self._prepared.note_start()
        if self._newest is not None:
            path, _, _, saved = self._newest
            cursor = _Cursor(**decode(saved["cursor"]))
            if cursor.is_beyond(epochs, most):
                _log(f"no steps to do: {path} is beyond the end that was asked for")
                self._has_skipped = True
                return iter(())
            with _resuming_from(path), generators_preserved():
                self._restore(saved, cursor)
            self._newest, self._has_skipped = None, False
            _log(f"resuming from {path}")
        if self._store and self._never_finite is None:
            # An infinity that is there from the start is meant, as in a mask.
            self._never_finite = set(not_finite(self._prepared.parameters()))
        loop = self._go(epochs, most)
        self._loop = weakref.ref(loop)
        return loop

    def evaluate(self, loader: Any) -> EvaluationLoop:
        """A loop over this loader's shards. It leaves no trace in the training."""
        self._context.check_outside_shard("run.evaluate")
        self._context.control.enter_collective("run.evaluate")
        if self._has_skipped:
            self._prepared.warn_once(
                "this evaluates the checkpoint's weights, which are later than the steps that were "
                "asked for. Begin a loop over epochs at run.start_epoch."
            )
        if self._evaluated is None or self._evaluated[0] is not loader:
            self._evaluated = loader, Feed(self._reader_of(loader))
        return EvaluationLoop(self._context, self._evaluated[1])

    def _reader_of(self, data: Any) -> Reader:
        batches = self._context.batches
        if isinstance(data, torch.utils.data.DataLoader):
            return TorchReader(data, batches)
        return Reader(data if isinstance(data, DataLoader) else DataLoader(data), batches)

    def _settings(self) -> dict[str, int]:
        loader = self._feed.reader.loader
        return {
            "batch": loader.batch,
            "dataset size": len(loader.dataset),
            "shards": self._context.shards,
        }

    def _check_agreement(self) -> None:
        tensors = [f"{list(x.shape)} {x.dtype}" for x in self._prepared.parameters().values()]
        own = self._settings() | self._periods | {"seed": str(_core.env.seed)}
        own |= {"whether there is a record": self._context.record is not None}
        own |= {"the number of parameters": len(tensors)}
        own |= {f"parameter {place}": look for place, look in enumerate(tensors)}
        everyone = [decode(each) for each in _core.gather(encode(own))]
        for rank, theirs in enumerate(everyone):
            for name, first in everyone[0].items():
                if theirs.get(name) != first:
                    raise wrong_setting(
                        f"ranks disagree on {name}: rank 0 has {first}, but rank {rank} has "
                        f"{theirs.get(name)}"
                    )

    def _restore(self, saved: dict[str, Any], cursor: _Cursor) -> None:
        self._prepared.load(saved["prepared"])
        self._cursor = cursor
        self._feed.order.load(saved["sampler"])
        latest = cursor.latest_epoch
        self._feed.reader.set_epoch(latest)
        self._feed.reader.load(saved["dataset"])
        if self._plan_again(latest, 0).digest != cursor.digest:
            raise wrong_setting(
                "the sampler gives other batches than it did: their size or order differs"
            )

    def _plan(self, number: int, most: int) -> _core.Epoch:
        context, first = self._context, self._cursor.steps_in_epoch
        return _core.Epoch(
            context.control, self._feed.native, number, context.shards, Mode.train, first, most
        )

    def _plan_again(self, number: int, most: int) -> _core.Epoch:
        """The sampler must see the state that it had then, and keep the one that it has now."""
        order = self._feed.order
        now = order.save()
        order.load(self._cursor.sampler)
        epoch = self._plan(number, most)
        order.load(now)
        return epoch

    def _open_epoch(self, max_steps: int) -> _core.Epoch:
        cursor = self._cursor
        if cursor.steps_in_epoch > 0:
            return self._plan_again(cursor.epochs, max_steps - cursor.steps)
        self._feed.reader.set_epoch(cursor.epochs)
        cursor.sampler, cursor.totals, cursor.seconds = self._feed.order.save(), None, 0
        epoch = self._plan(cursor.epochs, max_steps - cursor.steps)
        cursor.steps_per_epoch, cursor.digest = epoch.batches, epoch.digest
        return epoch

    def _go(self, epochs: int, max_steps: int) -> Generator[Step, None, None]:
        cursor, first = self._cursor, self._cursor.steps
        shows = _core.world.rank == 0 and self._style is not _core.ProgressStyle.none
        display = _core.ProgressDisplay(self._style, epochs) if shows else None

        def is_over() -> bool:
            return cursor.steps >= max_steps or cursor.epochs >= epochs

        watch = self._prepared.watching_optimizers() if self._store else nullcontext()
        with self._heeding_signals(), watch, generators_preserved(), closing(self._feed.reader):
            while not is_over():
                began, epoch = time.monotonic(), self._open_epoch(max_steps)
                while batch := epoch.next():
                    step = self._step_of(*batch)
                    reseed(stream_for("step", step.number))
                    try:
                        yield step
                    except GeneratorExit:  # A break. It may be an exception, so nothing is saved.
                        step._is_over = True
                        if step._repetitions > 0:
                            self._count_in(step, time.monotonic() - began)
                        raise
                    stops = step._end()
                    if record := self._context.record:
                        _note_weights(record, self._prepared.trained(self._prepared.parameters()))
                        record.end_step(step.number)
                    self._count_in(step, time.monotonic() - began)
                    began = time.monotonic()
                    if display:
                        planned = min(max_steps, epochs * cursor.steps_per_epoch)
                        self._show(display, step, first, planned, stops or is_over())
                    self._close_step(step, stops, is_over())

    def _step_of(self, samples: int, shards: list[tuple[int, int, Any]]) -> Step:
        cursor = self._cursor
        is_last = cursor.steps_in_epoch + 1 == cursor.steps_per_epoch
        held = [Shard(*each) for each in shards]
        if record := self._context.record:
            if not record.has_started:
                _note_weights(record, self._prepared.parameters())
                record.start(cursor.steps)
            record.begin_step()
            for shard in held:
                record.note_data(shard.number, digest_of(shard.batch))
        return Step(self._context, cursor.steps, cursor.epochs, is_last, samples, held)

    def _count_in(self, step: Step, seconds: float) -> None:
        cursor = self._cursor
        cursor.steps += 1
        cursor.steps_in_epoch += 1
        cursor.seconds += seconds
        if step._totals is not None:
            cursor.totals = step._totals.double() + (0 if cursor.totals is None else cursor.totals)
        if step.ends_epoch:
            cursor.epochs, cursor.steps_in_epoch = cursor.epochs + 1, 0
            cursor.epoch_seconds.append(cursor.seconds)

    def _show(
        self, display: _core.ProgressDisplay, step: Step, first: int, planned: int, is_last: bool
    ) -> None:
        cursor = self._cursor
        if step.ends_epoch and cursor.totals is not None:
            display.show_epoch(cursor, float(cursor.totals[0] / cursor.totals[1]))
        elif is_last:
            display.erase_bar()
        elif step._totals is not None and display.is_step_due():
            display.show_step(cursor, float(step.loss), first, planned)

    def _close_step(self, step: Step, stops: bool, is_over: bool) -> None:
        cursor = self._cursor
        if step.ends_epoch or is_over:
            self._prepared.check_same_on_all_ranks()
        if self._store is None:
            return
        self._store.is_saving()  # It raises if a write has failed.
        steps, epochs = self._periods["every_steps"], self._periods["every_epochs"]
        is_due = steps > 0 and cursor.steps % steps == 0
        is_due |= step.ends_epoch and epochs > 0 and cursor.epochs % epochs == 0
        if is_due or stops or is_over:
            self._check_finite()
            if _core.world.rank == 0:
                self._save(self._store)
        if stops or is_over:
            self._store.wait()
            self._context.control.poll([0])  # No rank may end the job while rank 0 is saving.
        if stops and not is_over:
            message = (
                f"stopped on request after step {cursor.steps}. The same job goes on from there"
            )
            _log(message)  # Python prints nothing for a SystemExit.
            _core.throw_stopped(message)

    def _check_finite(self) -> None:
        context, prepared = self._context, self._prepared
        found = not_finite(prepared.trained(prepared.parameters()))
        meant = self._never_finite or set()
        name = next((each for each, has_nan in found.items() if has_nan or each not in meant), "")
        if context.control.poll([int(bool(name))])[0]:
            _core.refuse_to_save(self._cursor.steps, name, context.history.first_not_finite())

    def _save(self, store: _core.CheckpointStore) -> None:
        self._prepared.report_missing_schedulers()
        state = {
            "cursor": encode(vars(self._cursor)),
            "dataset": self._feed.reader.save(),
            "job": self._settings(),
            "platform": platform_of(self._context.batches.device),
            "prepared": self._prepared.save(),
            "sampler": self._feed.order.save(),
            "seed": str(_core.env.seed),
        }
        store.save(self._cursor.steps, state, None, waits=False)

    @contextmanager
    def _heeding_signals(self) -> Iterator[None]:
        if self._store is None:
            yield
            return
        signals = _core.StopSignals()
        self._context.wants_to_stop = lambda: signals.latest() != 0
        try:
            yield
            late = signals.latest()
        except BaseException:  # A break too, after which Python would swallow an error.
            try:
                self._store.wait()
            except Error as error:
                _core.warn(f"the latest save has failed: {error}")
                _core.fail_at_exit(1)
            raise
        finally:
            signals.close()
        if late:  # It came too late to matter here, but must act on the rest of the program.
            signal.raise_signal(late)


def _log(message: str) -> None:
    if _core.world.rank == 0:
        _core.log(message)


def _note_weights(record: _core.Record, parameters: Tensors) -> None:
    if _core.world.rank == 0:
        for name, parameter in parameters.items():
            record.note_weight(name, digest(parameter))


def _periods_of(saving: Checkpoints | None) -> dict[str, int]:
    values = saving._values if saving else {}
    if values.get("keep_best") or values.get("on_exception"):
        raise wrong_setting("keep_best and on_exception are for the Trainer, and not for prepare")
    periods = {
        name: _count(name, values.get(name, 0), 0) for name in ("every_steps", "every_epochs")
    }
    return periods | {"whether there are checkpoints": saving is not None}


@contextmanager
def _resuming_from(path: Path) -> Iterator[None]:
    try:
        yield
    except Error as error:
        error.args = (f"cannot resume from {path}: {error}",)
        raise


def prepare(
    *things: Any,
    shards: int = 4,
    checkpoints: str | os.PathLike[str] | Checkpoints | None = None,
    progress: Literal["auto", "bar", "log", "json", "none"] = "auto",
) -> Run:
    """Takes, in any order: modules, optimisers, one DataLoader, and anything else with state_dict
    and load_state_dict. All ranks call it together, and get rank 0's or the checkpoint's weights.

    The loader's batch is the whole batch. It is cut into `shards`, the most ranks that the job may
    ever have. `checkpoints` is a folder, or a `Checkpoints`.
    """
    if checkpoints is not None and not isinstance(checkpoints, Checkpoints):
        checkpoints = Checkpoints(checkpoints)
    return Run(Prepared(things), _count("shards", shards, 1), checkpoints, progress)
