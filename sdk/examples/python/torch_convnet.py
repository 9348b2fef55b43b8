"""A PyTorch network with dropout, batch norm and random crops, on Fashion-MNIST.

Its state_dict and its metrics are the same on 1 to 4 ranks, with any number of loader workers, and
however often it is killed and resumed.

lockstep run -n 2 -- python torch_convnet.py --workers 2 --checkpoint-dir saved --output model.pt
"""

import argparse
import random
from pathlib import Path

import fashion_data
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import lockstep
from lockstep.torch import TorchModel, TorchOptimizer


class Images(Dataset[tuple[torch.Tensor, int]]):
    def __init__(self, folder: Path, split: str, limit: int | None) -> None:
        images, labels = fashion_data.read(folder, split, limit)
        self.images, self.labels = torch.tensor(images), labels.tolist()
        self.is_augmented = split == "train"

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image = self.images[index] / 255
        if self.is_augmented:
            top, left = torch.randint(5, (2,)).tolist()
            image = nn.functional.pad(image, (2, 2, 2, 2))[top : top + 28, left : left + 28]
            if random.random() < 0.5:
                image = image.flip(1)
        return image[None], self.labels[index]


def block(inputs: int, outputs: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=fashion_data.FOLDER)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--train-limit", type=int)
    parser.add_argument("--test-limit", type=int)
    parser.add_argument("--checkpoint-dir", type=Path)
    parser.add_argument("--checkpoint-every", type=int, default=100, metavar="STEPS")
    parser.add_argument("--output", type=Path, help="for the state_dict and the metrics")
    flags = parser.parse_args()

    lockstep.seed_everything(0)
    network = nn.Sequential(
        block(1, 8), block(8, 16), nn.Flatten(), nn.Dropout(0.2), nn.Linear(16 * 7 * 7, 10)
    )
    optimizer = torch.optim.AdamW(network.parameters(), lr=0.005)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.5)
    training = Images(flags.data, "train", flags.train_limit)
    test = Images(flags.data, "t10k", flags.test_limit)
    saving = flags.checkpoint_dir and lockstep.Checkpoints(
        flags.checkpoint_dir, every_steps=flags.checkpoint_every
    )

    state = lockstep.Trainer(
        TorchModel(network, loss=nn.functional.cross_entropy),
        TorchOptimizer(optimizer, scheduler, every="epoch"),
        DataLoader(training, batch_size=128, shuffle=True, num_workers=flags.workers),
        epochs=flags.epochs,
        validation=DataLoader(test, batch_size=500, num_workers=flags.workers),
        checkpoints=saving,
    ).fit()
    if flags.output and lockstep.world.rank == 0:
        torch.save({"state_dict": network.state_dict(), "metrics": state.metrics}, flags.output)


if __name__ == "__main__":
    main()
