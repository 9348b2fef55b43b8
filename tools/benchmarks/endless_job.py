"""A job for faults.py to kill: endless_job.py MODEL lockstep|ddp FOLDER.

It trains until it is ended, and saves every 10 steps. Each process adds a line for each step to
FOLDER/steps: the step's number, the time, its own id, and the number of ranks.
"""

import itertools
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from networks import workload
from torch import nn

BATCH, SHARDS, SAVE_EVERY = 32, 4, 10

Note = Callable[[int, int], None]


class Small(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))

    def forward(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(self.layers(inputs), targets)


def with_lockstep(model: nn.Module, data: list[torch.Tensor], folder: Path, note: Note) -> None:
    import lockstep.torch

    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*data), BATCH, shuffle=True)
    saving = lockstep.Checkpoints(folder / "saved", every_steps=SAVE_EVERY, every_epochs=0)
    run = lockstep.torch.prepare(
        model, optimizer, loader, shards=SHARDS, checkpoints=saving, progress="none"
    )
    for step in run.steps(max_steps=10**9):
        for inputs, targets in step:
            step.backward(model(inputs, targets))
        optimizer.step()
        optimizer.zero_grad()
        note(step.number, lockstep.world.size)


def with_ddp(model: nn.Module, data: list[torch.Tensor], folder: Path, note: Note) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)
    # A store of its own for each attempt, so that none reads the addresses of the one before.
    store = f"file://{folder}/store-{os.environ['TORCHELASTIC_RESTART_COUNT']}"
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", store, rank=rank, world_size=ranks)
    first, path = 0, folder / "saved.pt"
    if path.exists():
        first, weights, moments = torch.load(path)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    parallel = nn.parallel.DistributedDataParallel(model)
    for step in itertools.count(first):
        own = torch.randperm(len(data[0]))[: BATCH // ranks]
        parallel(*(each[own] for each in data)).backward()
        optimizer.step()
        optimizer.zero_grad()
        note(step, ranks)
        if rank == 0 and (step + 1) % SAVE_EVERY == 0:
            torch.save((step + 1, model.state_dict(), optimizer.state_dict()), folder / "draft.pt")
            (folder / "draft.pt").rename(path)


def main() -> None:
    name, runner, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])
    torch.manual_seed(0)
    if name == "small":
        model: nn.Module = Small()
        data = [torch.rand(100 * BATCH, 784), torch.randint(10, [100 * BATCH])]
    else:
        model, *data = workload(name, 100 * BATCH)
    with (folder / "steps").open("a", buffering=1) as log:

        def note(step: int, ranks: int) -> None:
            log.write(f"{step} {time.monotonic()} {os.getpid()} {ranks}\n")

        {"lockstep": with_lockstep, "ddp": with_ddp}[runner](model, data, folder, note)


main()
