"""Lets the trainer drive PyTorch's modules, optimisers and loaders. See docs/pytorch.md."""

import torch

from lockstep.torch._driver import TorchModel
from lockstep.torch._optimizer import TorchOptimizer

torch.set_num_threads(1)  # Its bits change with the number, even those of initial weights.

__all__ = ["TorchModel", "TorchOptimizer"]
