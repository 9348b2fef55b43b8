"""Moves the gradients of each shard's backward pass into the step engine's buckets."""

import functools
import math
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

from lockstep import _core
from lockstep._core import Type
from lockstep._errors import wrong_argument
from lockstep._torch_tensors import (
    SHARED_TYPES,
    as_real,
    copy_all,
    digest,
    is_on_host,
    lend,
    take_back,
    view,
)
from lockstep.torch._determinism import explaining_kernels

# A number, or one on a device that the host must not wait for.
Weight = float | torch.Tensor


def weight_from(given: Any) -> Weight:
    if isinstance(given, torch.Tensor) and given.numel() == 1 and not is_on_host(given):
        return given.detach().reshape(()).double()
    try:
        weight = float(given.detach() if isinstance(given, torch.Tensor) else given)
    except (TypeError, ValueError, RuntimeError):
        found = list(given.shape) if hasattr(given, "shape") else repr(given)
        raise wrong_argument(
            f"a weight is one number, such as mask.sum(), but this is {found}"
        ) from None
    if not 0 <= weight < math.inf:
        raise wrong_argument(f"the weight is {weight}, but must be finite and at least 0")
    return weight


def weighted(mean: torch.Tensor, weight: Weight) -> torch.Tensor:
    """[weight · mean, weight] in f64. A weight of 0 hides a NaN."""
    mean = mean.detach().double()
    count = weight if isinstance(weight, torch.Tensor) else torch.full_like(mean, weight)
    return torch.stack([torch.where(count == 0, 0, mean.to(count.device) * count), count])


class _Bucket(NamedTuple):
    flat: torch.Tensor
    views: list[torch.Tensor]  # By member.


class GradientSum:
    """For one set of parameters. A bucket is filled as soon as the backward pass has finished with
    it, which frees its gradients, and after the rank's last shard it then sets off at once."""

    def __init__(
        self, control: _core.ControlChannel, shards: int, parameters: Mapping[str, torch.Tensor]
    ) -> None:
        self.names = list(reversed(list(parameters)))
        self.parameters = [parameters[name] for name in self.names]
        self._shapes = [as_real(each).shape for each in self.parameters]
        layout = [
            (name, list(shape), SHARED_TYPES.get(as_real(each).dtype, Type.f16))
            for name, shape, each in zip(self.names, self._shapes, self.parameters, strict=True)
        ]
        self.engine = _core.StepEngine(control, layout, shards, _core.bucket_bytes)
        *self._places, (last_bucket, self._totals_at) = self.engine.places()
        self._members: list[list[int]] = [[] for _ in range(last_bucket + 1)]
        for index, (bucket, _) in enumerate(self._places):
            self._members[bucket].append(index)
        self._partials: dict[int, tuple[list[_Bucket], torch.Tensor]] = {}
        self._scratch: list[_Bucket] = []
        self._last_shard = -1
        self._record: _core.Record | None = None
        self._audit: _core.Audit | None = None

        # A re-entrant checkpoint has a backward pass of its own, so a parameter's gradient can
        # come in several parts. Buckets are filled early only after a pass that had none.
        self._is_early = self._is_reentrant = False

        # Of the backward pass that is running.
        self._task: int | None = None
        self._awaited: list[int] = []  # By bucket: its parameters to come, or -1 once it is filled.
        self._shard = self._partial = self._sent = 0
        self._adds = self._sends = False
        self._ratio: Weight | None = None

        arrive = weakref.WeakMethod(self._arrive)
        handles = [
            each.register_post_accumulate_grad_hook(functools.partial(_notify, arrive, bucket))
            for each, (bucket, _) in zip(self.parameters, self._places, strict=True)
        ]
        weakref.finalize(self, _remove, handles)

    def begin(
        self, last_shard: int, record: _core.Record | None, audit: _core.Audit | None
    ) -> None:
        """Buckets set off during the backward pass of `last_shard`, if there is one."""
        self.engine.begin()
        self._record, self._audit = record, audit
        self._last_shard = last_shard if _core.world.size > 1 else -1

    def add_shard(
        self, shard: int, losses: torch.Tensor, samples: int, weight: Weight | None, factor: float
    ) -> torch.Tensor:
        """Adds the gradient of factor · weight · mean(losses), and returns that without the factor.
        Each `grad` must be None, and is left so. The weight is applied afterwards, in f32, so that
        it can overflow no f16."""
        wide = losses.to(torch.promote_types(losses.dtype, torch.float32))
        own = weighted(wide.detach().mean(), samples if weight is None else weight)
        seed = torch.full_like(wide, factor * samples / wide.numel())
        if self._audit and self._audit.open_shard(shard):
            self._audit_copy(self._audit, wide, seed)
            return own[0]
        self._shard = shard
        self._partial, self._adds = self.engine.open(shard)
        shared = self.engine.buckets(self._partial)
        lend(shared)
        totals = self._partial_sum(self._partial)[1]
        own = own.to(totals.device, totals.dtype, non_blocking=True)
        totals.add_(own) if self._adds else totals.copy_(own)
        is_plain = weight is None or isinstance(weight, float) and weight == samples
        self._ratio = None if weight is None or is_plain else weight / samples
        if not is_plain:
            self.engine.note_weight()

        self._awaited = [len(members) for members in self._members]
        self._sends, self._sent = shard == self._last_shard, 0
        try:
            if wide.requires_grad:
                with wide.register_hook(self._note_task), explaining_kernels():
                    wide.backward(seed)
        finally:
            self._task = None
        for bucket, members in enumerate(self._members):
            if self._awaited[bucket] >= 0:
                self._fill(bucket)
            elif late := [self.names[i] for i in members if self.parameters[i].grad is not None]:
                raise wrong_argument(
                    f'"{late[0]}" got a second gradient in one backward pass. Call '
                    "torch.utils.checkpoint with use_reentrant=False."
                )
        self._is_early = not self._is_reentrant
        take_back(shared[self._sent :])
        return own[0]

    def _audit_copy(self, audit: _core.Audit, losses: torch.Tensor, seed: torch.Tensor) -> None:
        if losses.requires_grad:
            with explaining_kernels():
                losses.backward(seed)
        for name, parameter in zip(self.names, self.parameters, strict=True):
            if parameter.grad is not None:
                audit.note(name, digest(_take_gradient(parameter)))

    def give_result(self) -> torch.Tensor:
        """Adds the finished sum to each `grad`, and returns a copy of its totals."""
        shared = self.engine.buckets(self.engine.result())
        lend(shared)
        buckets, totals = self._partial_sum(self.engine.result())
        summed = set(self.engine.with_gradients())
        with torch.no_grad():
            for members, bucket in zip(self._members, buckets, strict=True):
                targets, sources = [], []
                for index, values in zip(members, bucket.views, strict=True):
                    parameter = self.parameters[index]
                    if index in summed and parameter.grad is not None:
                        as_real(parameter.grad).add_(values)
                    elif index in summed:
                        dtype = getattr(parameter, "grad_dtype", None)
                        parameter.grad = torch.empty_like(parameter, dtype=dtype)
                        targets.append(as_real(parameter.grad))
                        sources.append(values)
                copy_all(targets, sources)
        totals = totals.clone()
        take_back(shared)
        return totals

    def _note_task(self, gradient: torch.Tensor) -> None:
        self._task = torch._C._current_graph_task_id()

    def _arrive(self, bucket: int) -> None:
        if self._task is None:
            return
        if torch._C._current_graph_task_id() != self._task:
            self._is_reentrant, self._is_early = True, False
        if not self._is_early:
            return
        self._awaited[bucket] -= 1
        if self._awaited[bucket] > 0:
            return
        self._fill(bucket)
        ready = self._sent
        while self._sends and ready < len(self._members) - 1 and self._awaited[ready] < 0:
            ready += 1
        if ready > self._sent:
            take_back(self.engine.buckets(self._partial)[self._sent : ready])
            self.engine.send(ready)
            self._sent = ready

    @torch.no_grad()
    def _fill(self, bucket: int) -> None:
        """A product is rounded before it is added, as it is where its shard is a rank's first."""
        self._awaited[bucket] = -1
        target = self._partial_sum(self._partial)[0][bucket]
        adds_directly = self._adds and self._ratio is None
        staging = self._scratch_for(bucket) if self._adds and not adds_directly else target
        present, views, gradients = [], [], []
        for index, place in zip(self._members[bucket], staging.views, strict=True):
            parameter = self.parameters[index]
            if parameter.grad is not None:
                present.append(index)
                views.append(place)
                gradients.append(_take_gradient(parameter))
            elif not adds_directly:
                place.fill_(-0.0)
        self.engine.note_gradients(present)
        if self._record:
            for index, gradient in zip(present, gradients, strict=True):
                self._record.note_gradient(self._shard, self.names[index], digest(gradient))
        if self._audit and self._audit.is_noting:
            for index, gradient in zip(present, gradients, strict=True):
                self._audit.note(self.names[index], digest(gradient))
        if adds_directly:
            if views:
                torch._foreach_add_(views, gradients)
            return
        copy_all(views, gradients)
        if isinstance(self._ratio, torch.Tensor):
            staging.flat.mul_(self._ratio).masked_fill_(self._ratio == 0, 0)
        elif self._ratio is not None:
            staging.flat.mul_(self._ratio) if self._ratio else staging.flat.zero_()
        if self._adds:
            target.flat.add_(staging.flat)

    def _cut(self, bucket: int, flat: torch.Tensor) -> _Bucket:
        spans = [(self._places[i][1], self._shapes[i]) for i in self._members[bucket]]
        return _Bucket(flat, [flat[at : at + shape.numel()].view(shape) for at, shape in spans])

    def _partial_sum(self, partial: int) -> tuple[list[_Bucket], torch.Tensor]:
        """Its buckets and its totals, which must have been lent."""
        if partial not in self._partials:
            *flats, last = map(view, self.engine.buckets(partial))
            flats.append(last[: self._totals_at])
            buckets = [self._cut(bucket, flat) for bucket, flat in enumerate(flats)]
            self._partials[partial] = buckets, last[self._totals_at : self._totals_at + 2]
        return self._partials[partial]

    def _scratch_for(self, bucket: int) -> _Bucket:
        """All buckets share its memory."""
        if not self._scratch:
            flats = [each.flat for each in self._partial_sum(self._partial)[0]]
            memory = flats[0].new_zeros(max(each.nbytes for each in flats), dtype=torch.uint8)
            self._scratch = [
                self._cut(number, memory[: flat.nbytes].view(flat.dtype))
                for number, flat in enumerate(flats)
            ]
        return self._scratch[bucket]


def _take_gradient(parameter: torch.Tensor) -> torch.Tensor:
    gradient, parameter.grad = parameter.grad, None
    assert gradient is not None
    return as_real(gradient.to_dense().resolve_conj())


def _notify(arrive: Any, bucket: int, parameter: torch.Tensor) -> None:
    if method := arrive():
        method(bucket)


def _remove(handles: list[RemovableHandle]) -> None:
    for handle in handles:
        handle.remove()


class GradientSums:
    """Keeps those of the latest two sets of parameters, between which a GAN takes turns."""

    def __init__(self, shards: int) -> None:
        self._shards = shards
        self._generation = 0
        self._latest: dict[tuple[object, ...], GradientSum] = {}

    def of(
        self, control: _core.ControlChannel, parameters: Mapping[str, torch.Tensor]
    ) -> GradientSum:
        if self._generation != _core.generation():  # They are for other ranks.
            self._generation, self._latest = _core.generation(), {}
        key = tuple((id(each), each.dtype, each.shape) for each in parameters.values())
        found = self._latest.pop(key, None)
        self._latest = dict(list(self._latest.items())[-1:])
        self._latest[key] = found or GradientSum(control, self._shards, parameters)
        return self._latest[key]
