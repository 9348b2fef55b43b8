"""Lets the trainer drive PyTorch's modules, optimisers and loaders. See docs/pytorch.md."""

from lockstep.torch._driver import TorchModel
from lockstep.torch._optimizer import TorchOptimizer

__all__ = ["TorchModel", "TorchOptimizer"]
