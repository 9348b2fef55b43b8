"""What the tests of the adapter share. A process takes seconds to import PyTorch, so each job runs
many cases."""

import os
import signal
from pathlib import Path

import torch
from torch import nn
from torch.utils import data

import lockstep as ls
import lockstep.torch

HERE = Path(__file__).parent

_PROGRAM = """
import importlib, sys
sys.path += [{here!r}, {above!r}]
import torch, lockstep
result = importlib.import_module({module!r}).{function}(*{arguments!r})
if lockstep.world.rank == 0:
    torch.save(result, "result.pt")
"""


def source_of(function, *arguments):
    return _PROGRAM.format(
        here=str(HERE),
        above=str(HERE.parent),
        module=Path(function.__code__.co_filename).stem,
        function=function.__name__,
        arguments=arguments,
    )


def on_ranks(run, ranks, function, *arguments):
    """What the function returns on rank 0."""
    run.output(source_of(function, *arguments), ranks=ranks)
    return torch.load(run.folder / "result.pt")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)


def points(samples=22, dtype=torch.float32):
    x = torch.randn(samples, 4, generator=torch.Generator().manual_seed(0), dtype=dtype)
    return data.TensorDataset(x, torch.arange(samples) % 3)


def network(*middle, dtype=torch.float32):
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, 3)).to(dtype)


def gradient_of(module):
    return torch.cat([each.grad.flatten().double() for each in module.parameters()])


def prepare(*things, **options):
    return ls.torch.prepare(*things, progress="none", **options)


def fit(model, optimizer, loader, **options):
    return ls.Trainer(model, optimizer, loader, progress="none", **options).fit()


def first_step(model, loader, **options):
    """The trainer's gradient and state, at a rate of 0."""
    module, seen = getattr(model, "module", model), []
    optimizer = torch.optim.SGD(module.parameters(), 0)
    trainer = ls.Trainer(model, optimizer, loader, progress="none", max_steps=1, **options)
    trainer.on("before_optimizers_step", lambda _: seen.append(gradient_of(module)))
    state = trainer.fit()
    return seen[0], state
