"""Learns which lower half of a Fashion-MNIST image belongs to which upper half.

The loss takes all other samples of the batch as negatives. So a step first embeds its shards
without gradients and gathers them, and then takes the whole batch's loss once for each shard.

lockstep run -n 2 -- python torch_contrastive.py --output encoders.pt
"""

import argparse
from pathlib import Path

import fashion_data
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import lockstep
import lockstep.torch


class Encoders(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.upper, self.lower = (
            nn.Sequential(nn.Linear(392, 128), nn.GELU(), nn.Linear(128, 32)) for _ in range(2)
        )
        self.log_scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        upper, lower = (images.flatten(1) / 255).chunk(2, dim=1)
        return functional.normalize(self.upper(upper)), functional.normalize(self.lower(lower))

    def loss(self, upper: torch.Tensor, lower: torch.Tensor) -> torch.Tensor:
        scores = upper @ lower.T * self.log_scale.exp()
        return functional.cross_entropy(scores, torch.arange(len(scores), device=scores.device))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=fashion_data.FOLDER)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--train-limit", type=int)
    parser.add_argument("--checkpoint-dir", type=Path)
    parser.add_argument("--output", type=Path, help="for the state_dict")
    flags = parser.parse_args()

    lockstep.seed_everything(0, per_rank=False)
    model = Encoders()
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    images = torch.tensor(fashion_data.read(flags.data, "train", flags.train_limit)[0])
    loader = DataLoader(TensorDataset(images), 256)

    run = lockstep.torch.prepare(model, optimizer, loader, checkpoints=flags.checkpoint_dir)
    for step in run.steps(flags.epochs):
        with torch.no_grad():
            uppers, lowers = step.gather([model(x) for (x,) in step])
        for (x,) in step:
            upper, lower = model(x)
            step.backward(model.loss(step.splice(uppers, upper), step.splice(lowers, lower)))
        optimizer.step()
        optimizer.zero_grad()

    if flags.output and lockstep.world.rank == 0:
        torch.save(model.state_dict(), flags.output)


if __name__ == "__main__":
    main()
