"""PyTorch's modules, optimisers and loaders: in your own loop, or under the trainer."""

import torch

from lockstep.torch._driver import TorchModel
from lockstep.torch._evaluation import EvaluationLoop
from lockstep.torch._optimizer import TorchOptimizer
from lockstep.torch._run import Run, prepare
from lockstep.torch._step import Step

torch.set_num_threads(1)  # Its bits change with the number, even those of initial weights.

__all__ = ["EvaluationLoop", "Run", "Step", "TorchModel", "TorchOptimizer", "prepare"]
