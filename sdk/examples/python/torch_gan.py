"""A GAN for Fashion-MNIST, which goes through each step twice: once for each network.

lockstep run -n 2 -- python torch_gan.py --output gan.pt
"""

import argparse
from pathlib import Path

import fashion_data
import torch
from torch import nn
from torch.nn.functional import softplus
from torch.utils.data import DataLoader, Dataset

import lockstep
import lockstep.torch

NOISE = 32


class ImagesWithNoise(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    """The noise follows from the seed, the epoch and the sample, whatever the shards."""

    def __init__(self, folder: Path, limit: int | None) -> None:
        self.images = torch.tensor(fashion_data.read(folder, "train", limit)[0])

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.images[index].flatten() / 127.5 - 1, torch.randn(NOISE)


def networks() -> tuple[nn.Module, nn.Module]:
    generator = nn.Sequential(nn.Linear(NOISE, 256), nn.GELU(), nn.Linear(256, 784), nn.Tanh())
    return generator, nn.Sequential(nn.Linear(784, 256), nn.GELU(), nn.Linear(256, 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=fashion_data.FOLDER)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--train-limit", type=int)
    parser.add_argument("--checkpoint-dir", type=Path)
    parser.add_argument("--output", type=Path, help="for the two state_dicts")
    flags = parser.parse_args()

    lockstep.seed_everything(0, per_rank=False)
    generator, critic = networks()
    generating = torch.optim.Adam(generator.parameters(), 2e-4, betas=(0.5, 0.999))
    judging = torch.optim.Adam(critic.parameters(), 2e-4, betas=(0.5, 0.999))
    loader = DataLoader(ImagesWithNoise(flags.data, flags.train_limit), 64, shuffle=True)

    run = lockstep.torch.prepare(
        generator, critic, generating, judging, loader, checkpoints=flags.checkpoint_dir
    )
    for step in run.steps(flags.epochs):
        judging.zero_grad()
        for real, noise in step:
            fake = generator(noise).detach()
            step.backward(softplus(-critic(real)).mean() + softplus(critic(fake)).mean())
        judging.step()

        generating.zero_grad()
        for _, noise in step:  # The same shards, and a new sum.
            step.backward(softplus(-critic(generator(noise))).mean())
        generating.step()

    if flags.output and lockstep.world.rank == 0:
        torch.save([generator.state_dict(), critic.state_dict()], flags.output)


if __name__ == "__main__":
    main()
