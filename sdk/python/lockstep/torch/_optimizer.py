"""A torch optimiser, and its scheduler, as the trainer's own."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lockstep import _core
from lockstep._errors import wrong_argument, wrong_setting
from lockstep._seeding import reseed, stream_for
from lockstep._states import decode, encode
from lockstep.torch._memory import ModuleMemory


@dataclass(frozen=True)
class TorchOptimizer:
    """An optimiser with a scheduler, which steps after each epoch or update.

    ReduceLROnPlateau steps after each evaluation instead, on the metric `monitor`. An optimiser
    with no scheduler needs no such wrapper.
    """

    optimizer: torch.optim.Optimizer
    scheduler: Any = None
    _: KW_ONLY
    every: Literal["epoch", "update"] | None = None
    monitor: str = "loss"

    def __post_init__(self) -> None:
        needs_none = isinstance(self.scheduler, ReduceLROnPlateau | None)
        if self.every not in ("epoch", "update") and not (needs_none and self.every is None):
            raise wrong_setting('say when the scheduler steps: every="epoch" or every="update"')


class Stepping:
    """C++ calls step, save and load."""

    def __init__(self, given: TorchOptimizer, memory: ModuleMemory) -> None:
        self._given = given
        self._optimizer = given.optimizer
        self._memory = memory
        known = {id(parameter): name for name, parameter in memory.parameters.items()}
        if any(id(parameter) not in known for parameter in self._parameters()):
            raise wrong_argument("the optimiser has a tensor that is no parameter of the module")
        self.names = [known[id(parameter)] for parameter in self._parameters()]
        self._steps = 0
        self.needs_metrics = isinstance(given.scheduler, ReduceLROnPlateau)

        # Lockstep's callbacks set one rate. It stands for the first group's, and the others keep
        # their proportion to that.
        rates = [float(group.get("lr") or 0) for group in self._optimizer.param_groups]
        self._proportions = [rate / rates[0] if rates[0] else 1 for rate in rates]
        self._rate = rates[0]
        kind = f"torch {type(self._optimizer).__name__}"
        shared = {name: memory.shared[name] for name in self.names}
        self.native = _core.OptimizerBridge(self, kind, self._rate, shared)

    def _parameters(self) -> list[torch.Tensor]:
        return [each for group in self._optimizer.param_groups for each in group["params"]]

    def step(self) -> None:
        if len(self._parameters()) != len(self.names):
            raise wrong_argument(
                "the optimiser's parameters have changed. Give it all of them from the start, and "
                "freeze some with requires_grad."
            )
        if self.native.rate != self._rate:
            self._rate = self.native.rate
            for group, share in zip(self._optimizer.param_groups, self._proportions, strict=True):
                group["lr"] = self._rate * share
        _core.env.wait()
        self._memory.claim()
        reseed(stream_for("optimizer", self._steps).derive(self.names[0]))
        self._optimizer.step()
        self._steps += 1
        self.schedule("update")

    def schedule(self, after: str, metrics: Mapping[str, float] | None = None) -> None:
        scheduler, monitor = self._given.scheduler, self._given.monitor
        if not self.needs_metrics:
            if scheduler is not None and after == self._given.every:
                scheduler.step()
        elif metrics is not None:
            if monitor not in metrics:
                raise wrong_setting(
                    f'there is no metric "{monitor}". There are: {", ".join(metrics)}'
                )
            scheduler.step(metrics[monitor])

    def save(self) -> object:
        scheduler = self._given.scheduler
        state = {
            "names": self.names,
            "optimizer": self._optimizer.state_dict(),
            "rate": self._rate,
            "scheduler": None if scheduler is None else scheduler.state_dict(),
            "steps": self._steps,
        }
        return encode(state, "the optimiser's state")

    def load(self, saved: object) -> None:
        state, scheduler = decode(saved), self._given.scheduler
        if state["names"] != self.names:
            raise wrong_setting("the optimiser has other parameters than it had, or another order")
        if (state["scheduler"] is None) != (scheduler is None):
            had = "none" if state["scheduler"] is None else "one"
            raise wrong_setting(f"the optimiser's scheduler differs: the saved one had {had}")
        if scheduler is not None:
            scheduler.load_state_dict(state["scheduler"])
        self._optimizer.load_state_dict(state["optimizer"])
        self._rate, self._steps = state["rate"], state["steps"]
