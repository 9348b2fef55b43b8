"""Takes a torch.nn.Module through the trainer's steps."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from lockstep import _core
from lockstep._batches import Step, inputs_and_targets
from lockstep._callbacks import Callback
from lockstep._core import Gradients, Mode, Tensor, Type
from lockstep._errors import wrong_argument
from lockstep._models import Outputs, Parts, SteppingDriver
from lockstep._seeding import reseed
from lockstep._states import decode, encode
from lockstep._tensors import tensor
from lockstep.torch._exchange import env_device, on_device, share, view_like
from lockstep.torch._memory import ModuleMemory
from lockstep.torch._optimizer import Stepping, TorchOptimizer

if TYPE_CHECKING:
    from lockstep._trainer import Trainer

_AUTOCAST = {Type.f16: torch.float16, Type.bf16: torch.bfloat16}


@dataclass(frozen=True)
class TorchModel:
    """A module whose `forward` gives predictions, and `loss(predictions, targets)` for those.

    A module that computes its own loss needs no such wrapper.
    """

    module: torch.nn.Module
    loss: Callable[[Any, Any], torch.Tensor] | None = None


def _make_deterministic(device: torch.device) -> None:
    torch.set_num_threads(1)
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.backends.cudnn.benchmark = False
    if not torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(True)
    if device.type == "cuda":
        torch.cuda.set_device(device)


@contextmanager
def _evaluating(module: torch.nn.Module) -> Iterator[None]:
    """Afterwards each part has its own mode again, so that one which is frozen stays so."""
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for part, is_training in modes:
            part.training = is_training


class TorchDriver(SteppingDriver):
    def __init__(self, model: TorchModel, match_names: bool) -> None:
        self._device = env_device()
        _make_deterministic(self._device)
        self._loss = model.loss
        self.memory = memory = ModuleMemory(model.module.to(self._device))
        stored = {n: shared for n, shared in memory.shared.items() if n not in memory.transient}
        super().__init__(model.module, stored, match_names)
        self.steppers: list[Stepping] = []
        self._version = self._passes = 0
        self._of_shard_zero: dict[str, torch.Tensor] | None = None
        # For each parameter: whether any shard has given it a gradient since the last update.
        self._has_gradient = np.zeros(len(memory.parameters), np.uint8)
        self._have_ranks_compared = False

    def deliver(self, batch: Any) -> Any:
        return on_device(batch, self._device)

    def adopt(self, optimizer: Any) -> _core.Optimizer:
        if isinstance(optimizer, torch.optim.Optimizer):
            optimizer = TorchOptimizer(optimizer)
        if not isinstance(optimizer, TorchOptimizer):
            raise TypeError(
                f"a torch module needs a torch optimiser, not {type(optimizer).__name__}"
            )
        self.steppers.append(Stepping(optimizer, self.memory))
        return self.steppers[-1].native

    def callbacks(self) -> list[Any]:
        return [_Adapter(self)]

    def hand_over(self) -> None:
        _core.env.wait()
        self._version = self.memory.version()

    def take_back(self) -> None:
        if self.memory.version() != self._version:
            self.memory.claim()
        self._finish_device_work()

    def settle(self) -> None:
        self.memory.settle()
        self._finish_device_work()

    def _finish_device_work(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def fallback(self, mode: Mode) -> Callable[[Any], Any]:
        call, loss = Step(self.model, self.model.forward, self.match_names), self._loss
        if loss is None:
            return call

        def with_loss(batch: Any) -> Outputs:
            inputs, targets = inputs_and_targets(batch)
            if targets is None and mode is not Mode.predict:
                raise wrong_argument(
                    'for a `loss`, samples must be (inputs, targets), or dicts with "targets"'
                )
            predictions = call(inputs)
            return Outputs(
                None if mode is Mode.predict else loss(predictions, targets), predictions
            )

        return with_loss

    def forward(self, batch: Any, current: _core.Pass) -> Parts:
        _core.env.wait()
        trains = current.mode is Mode.train
        narrow = _AUTOCAST.get(current.precision)
        self._passes += 1
        is_thorough = self._passes.bit_count() == 1  # So that its cost fades.
        before = self.memory.fingerprints(is_thorough)
        with (
            torch.enable_grad() if trains else _evaluating(self.model),
            torch.autocast(self._device.type, narrow, enabled=narrow is not None),
            self.memory.buffers_replaced() as buffers,
        ):
            parts = super().forward(batch, current)
        for name, after in self.memory.fingerprints(is_thorough).items():
            if after != before[name]:
                raise wrong_argument(
                    f'the forward pass has changed the parameter "{name}", so the bits would '
                    "depend on the ranks. Make it a buffer, or change it at after_optimizers_step."
                )
        parts[0]._buffers = buffers
        if trains and current.shard == 0:
            self._of_shard_zero = {name: values.clone() for name, values in buffers.items()}
        return parts

    def losses_of(self, outputs: Outputs) -> Tensor:
        losses, samples = outputs.losses, outputs._pass.samples
        if not isinstance(losses, torch.Tensor) or losses.shape not in ((), (samples,)):
            found = list(losses.shape) if hasattr(losses, "shape") else type(losses).__name__
            raise wrong_argument(
                f"the loss of {samples} samples must be their mean or have one value for each, "
                f"but is {found}. If those are predictions, use TorchModel(module, loss)."
            )
        return share(losses.detach().float().expand(samples).clone())

    def backward(self, outputs: Outputs, factor: float, gradients: Gradients) -> None:
        losses, parameters = outputs.losses, self.memory.parameters
        weight = factor * (outputs._pass.samples if losses.ndim == 0 else 1)
        reseed(outputs._pass.random.derive("backward"))
        self.drop_gradients()
        # A checkpointed block runs its forward pass again.
        with self.memory.buffers_replaced(outputs._buffers):
            wide = losses.to(torch.promote_types(losses.dtype, torch.float32))
            wide.backward(torch.full_like(wide, weight))
        trained = {name for stepper in self.steppers for name in stepper.names}
        for place, (name, parameter) in enumerate(parameters.items()):
            if parameter.grad is not None and name in trained:
                gradients.add(name, share(parameter.grad.to_dense()))
                self._has_gradient[place] = 1
        self.drop_gradients()

    def drop_gradients(self) -> None:
        for parameter in self.memory.parameters.values():
            parameter.grad = None

    def set_gradients(self, gradients: dict[str, Tensor]) -> None:
        self._compare_ranks()
        for place, (name, parameter) in enumerate(self.memory.parameters.items()):
            if self._has_gradient[place] and name in gradients:
                parameter.grad = view_like(parameter, gradients[name])
        self._has_gradient[:] = 0

    def _compare_ranks(self) -> None:
        if not self._have_ranks_compared and _core.world.size > 1:
            anywhere = tensor(self._has_gradient)
            _core.world.all_reduce(anywhere, "max")
            self._has_gradient = anywhere.numpy()
        self._have_ranks_compared = True

    def end_step(self) -> None:
        self._compare_ranks()
        self._have_ranks_compared = False
        self.memory.check_nothing_is_new()
        self.memory.settle()
        self.memory.keep_buffers(self._of_shard_zero)
        self._of_shard_zero = None
        self._finish_device_work()

    def save(self) -> object:
        self.settle()
        extra = {
            key: value
            for key, value in self.model.state_dict().items()
            if key.endswith("_extra_state")
        }
        pending = [
            n for n, has in zip(self.memory.parameters, self._has_gradient, strict=True) if has
        ]
        transient = {name: self.memory.buffers[name] for name in self.memory.transient}
        return encode({"extra": extra, "have_gradients": pending, "transient": transient})

    def load(self, saved: object) -> None:
        state = decode(saved)
        _core.env.wait()
        for key, value in state["extra"].items():
            self.model.get_submodule(key.rpartition(".")[0]).set_extra_state(value)
        self._has_gradient[:] = [name in state["have_gradients"] for name in self.memory.parameters]
        for name in state["transient"].keys() & self.memory.transient:
            self.memory.buffers[name].copy_(state["transient"][name])


class _Adapter(Callback):
    """What the driver does at the trainer's events."""

    def __init__(self, driver: TorchDriver) -> None:
        self.name = "lockstep.torch"
        self._driver = driver

    def on_train_begin(self, trainer: "Trainer") -> None:
        if not any(part.training for part in self._driver.model.modules()):
            self._driver.model.train()
        if not trainer._validation and any(each.needs_metrics for each in self._driver.steppers):
            raise wrong_argument("ReduceLROnPlateau needs the trainer to have validation")

    def on_before_optimizers_step(self, trainer: "Trainer") -> None:
        self._driver.set_gradients(trainer.gradients())

    def on_after_zero_grad(self, trainer: "Trainer") -> None:
        self._driver.drop_gradients()

    def on_train_epoch_end(self, trainer: "Trainer") -> None:
        for stepper in self._driver.steppers:
            stepper.schedule("epoch")

    def on_evaluate_end(self, trainer: "Trainer") -> None:
        for stepper in self._driver.steppers:
            stepper.schedule("evaluation", trainer.state.metrics)
